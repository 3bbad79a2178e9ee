import pytest

from handrail.cli.demo.desk import build_desk
from handrail.cli.demo.shop import Shop


@pytest.mark.parametrize(
    ("lines", "agent", "answer", "refunded"),
    [
        (["hi"], "triage", "Hello", []),
        (["tell me a joke"], "triage", "only a few keyword rules", []),
        (["wheres my order"], "shipping", "coffee grinder: being packed", []),
        (["My headphones haven't shown up"], "shipping", "due on Friday", []),
        (["I don't want a refund, just where is the lamp"], "shipping", "delivered on Monday", []),
        (["i got billed two times!!"], "billing", "Refunded $39.00", [1001]),
        (["charged twice", "charged twice"], "billing", "no double charge left", [1001]),
        (["charged twice", "thanks for the refund", "did my refund go through?"], "billing", "refunded once", [1001]),
        (["charged twice for the headphones", "yes"], "billing", "Refunded $39.00", [1001]),
        (["How much was the lamp?", "no"], "billing", "All right", []),
        (["I want my money back", "the second one"], "billing", "Refunded $89.00", [1002]),
        (["where is the grinder", "cancel it"], "billing", "Refunded $54.00", [1003]),
        (["refund #1002", "refund 1002"], "billing", "already been refunded", [1002]),
        (["refund 9999"], "billing", "no order 9999", []),
    ],
)
async def test_the_stand_in_copes_with_what_people_type(tmp_path, lines, agent, answer, refunded):
    async with build_desk(Shop(tmp_path)) as runtime:
        for line in lines:
            result = await runtime.send("t", line, default="triage")
            if result.waiting:
                result = await runtime.approve(result.waiting[0].id, by="supervisor")
    assert result.agent == agent and answer in result.output
    assert [order for order, _, _ in Shop(tmp_path).refunds()] == refunded
