"""How well a real model routes through our one `handoff` tool, beside the OpenAI Agents SDK's tool for each target.

    python -m benchmarks.routing BASE_URL MODEL

Both get the same instructions, descriptions and settings. The messages are model-written and model-labelled.
"""

import asyncio
import sys
from collections import Counter

import agents
from agents.extensions.handoff_prompt import prompt_with_handoff_instructions
from openai import AsyncOpenAI

from benchmarks.report import table
from handrail import Agent, Runtime
from handrail.models import OpenAICompatible
from handrail.testing import FunctionModel, say

INSTRUCTIONS = "You are the front desk of an internet provider. Route each request."
SETTINGS = {"temperature": 0, "max_tokens": 48}
TARGETS = {
    "billing": "Bills, payments, charges and refunds.",
    "repairs": "Outages, slow connections and broken equipment.",
    "sales": "New plans, upgrades and offers.",
    "account": "Passwords, sign-in and contact details.",
    "cancellations": "Ending a contract or closing a service.",
}
MESSAGES = {
    "billing": [
        "Why is this month's bill twelve pounds higher?",
        "You took two payments from my card on Friday.",
        "Can I get a copy of my invoice for March?",
        "I'd like to pay by direct debit from now on.",
        "There's a late fee here that I don't think I owe.",
        "When will the refund you promised reach my bank?",
        "My payment bounced, how do I settle up?",
        "what is this 'activation charge' on my statement",
    ],
    "repairs": [
        "My internet has been down since this morning.",
        "The router's light keeps blinking red.",
        "Video calls freeze every few minutes.",
        "A digger cut through the cable outside my house.",
        "Pages take ages to load in the evening.",
        "The modem smells of burning and won't switch on.",
        "Is there an outage in Leeds right now?",
        "wifi keeps dropping upstairs, pls help",
    ],
    "sales": [
        "Do you have a faster plan than the one I'm on?",
        "I'd like to add television to my package.",
        "Are there any offers for students?",
        "I want to sign up for fibre at my new office.",
        "What would I get if I upgraded to gigabit?",
        "Can I buy a second line for my mother?",
        "Which bundle suits a family of five?",
        "saw ur advert for the summer deal, interested",
    ],
    "account": [
        "I've forgotten my password.",
        "Please change the email address you have for me.",
        "The app says that my login is locked.",
        "I have a new phone number, can you update it?",
        "How do I turn on two-step verification?",
        "My surname is misspelt on my profile.",
        "The sign-in code never arrives.",
        "cant remember my username",
    ],
    "cancellations": [
        "I want to end my contract.",
        "I'm emigrating next month, so please close my service.",
        "How much notice do I have to give to leave?",
        "My father has died and we need to stop his broadband.",
        "I've switched to another provider, shut mine off.",
        "Please don't renew me when the year is up.",
        "I signed up last week and want to back out.",
        "cancel everything, im done with you",
    ],
}


async def handrails_choice(runtime, text):
    path = (await runtime.run("triage", text)).path
    return path[1] if len(path) > 1 else None


class Chosen(Exception):
    """Stops the SDK's run at its handoff, so that only the routing call is made."""


class StopAtHandoff(agents.RunHooks):
    async def on_handoff(self, context, from_agent, to_agent):
        raise Chosen(to_agent.name)


async def sdks_choice(triage, text):
    try:
        await agents.Runner.run(triage, text, hooks=StopAtHandoff())
    except Chosen as chosen:
        return str(chosen)
    except agents.ModelBehaviorError:
        pass
    return None


async def outcomes(choose, router):
    counts = Counter()
    for label, texts in MESSAGES.items():
        for text in texts:
            choice = await choose(router, text)
            counts["right" if choice == label else "wrong" if choice else "none"] += 1
            print(label, choice, text, sep="\t", file=sys.stderr)
    return counts["right"], counts["wrong"], counts["none"]


async def main(base_url, name):
    agents.set_tracing_disabled(True)
    reply = FunctionModel(lambda request: say("Here."))
    ours = Agent(
        "triage",
        model=OpenAICompatible(name, base_url=base_url),
        instructions=INSTRUCTIONS,
        settings=SETTINGS,
        handoffs=[Agent(target, model=reply, description=about) for target, about in TARGETS.items()],
    )
    theirs = agents.Agent(
        "triage",
        model=agents.OpenAIChatCompletionsModel(name, AsyncOpenAI(base_url=base_url, api_key="none")),
        instructions=INSTRUCTIONS,
        model_settings=agents.ModelSettings(**SETTINGS),
        handoffs=[agents.Agent(target, handoff_description=about) for target, about in TARGETS.items()],
    )
    advised = theirs.clone(instructions=prompt_with_handoff_instructions(INSTRUCTIONS))
    async with Runtime([ours], store=":memory:") as runtime:
        rows = [("Handrail", *await outcomes(handrails_choice, runtime))]
    rows.append(("OpenAI Agents SDK", *await outcomes(sdks_choice, theirs)))
    rows.append(("the same, with its recommended prompt", *await outcomes(sdks_choice, advised)))
    print(table(["", "Right agent", "Wrong agent", "No handoff"], rows))


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
