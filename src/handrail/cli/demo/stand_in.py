"""What the demo uses in place of a language model: a few rules over keywords.

Like a model, it knows only what its request holds, and acts only by asking for tools and handoffs.
"""

import json
import re
from collections.abc import Sequence
from typing import Any

from handrail.definitions.model import ModelRequest
from handrail.messages import Message
from handrail.testing.models import FunctionModel, Step, call, handoff_to, say

Order = dict[str, Any]

_TWICE = r"twice|double|duplicate|two (times|charges|payments)|2 ?(x|times)|over ?charg|(extra|second) charge"
_BACK = r"ref[ou]u?nd|money back|pay me back|reimburs|return|cancel|broke|damaged|defect|faulty|(not|n'?t) work"
_MONEY = r"charg|bill|invoice|receipt|pay|paid|price|cost|how much|money|card|\$"
_DELIVERY = (
    r"ship|deliver|arriv|track|parcel|package|where|when|how long|\blate\b|delay|lost|missing|status|coming"
    r"|gets? here|(show(ed|n)?|turn(ed)?) up|(not|never|n'?t) (come|came|got|receive)"
)
_ORDERS = r"order|bought|purchase|lamp|headphone|grinder|\b\d{4}\b"
_NO_REFUND = r"\b(no|not|don'?t)( (want|need))?( an?y?)? refund|thank\w*( \w+)? for (the|my) refund"
_QUESTION = r"^(did|has|have|was|is|where|when|what)\b(?! it (possible|ok))"
_YES = r"^(y|yes|yeah|yep|sure|ok|okay|please|do it|go ahead)\b"

_ORDINALS = {"first": 0, "second": 1, "third": -1, "last": -1}

_WHICH = "Which one shall I refund?"
_OFFER = "Shall I refund it?"
_ABILITIES = 'Try "I was charged twice", "Where are my headphones?" or "Refund the grinder".'
_SMALL_TALK = (
    (r"thank|\bthx\b|cheers|great|perfect", "You're welcome."),
    (r"\bbye\b|goodbye|that'?s all|^(q|quit|exit)$", "Goodbye. Ctrl-D or /quit leaves the demo."),
    (r"^(no|nope|never ?mind|ok|okay)\b", "All right. Anything else?"),
    (r"human|person|manager|are you", f"I am a few keyword rules, and there is nobody behind me. {_ABILITIES}"),
    (r"^(hi|hello|hey|good \w+)\b|help", f"Hello! I can help with charges, refunds and deliveries. {_ABILITIES}"),
    ("", f"I am only a few keyword rules, and none of them fits that. {_ABILITIES}"),
)


def stand_in() -> FunctionModel:
    return FunctionModel(_respond, name="stand-in", record=False)


def _respond(request: ModelRequest) -> Step:
    said = [at for at, message in enumerate(request.messages) if message.role == "user" and message.kind == "said"]
    before, latest, since = request.messages[: said[-1]], request.messages[said[-1]], request.messages[said[-1] + 1 :]
    text = latest.content.lower().replace("\N{RIGHT SINGLE QUOTATION MARK}", "'").strip()
    last_reply = next((message.content for message in reversed(before) if message.role == "assistant"), "")
    topic = _topic(text, last_reply)
    if topic is None:
        return say(next(reply for pattern, reply in _SMALL_TALK if re.search(pattern, text)))
    owner = {"delivery": "shipping", "orders": "shipping" if request.agent == "shipping" else "billing"}
    if (agent := owner.get(topic, "billing")) != request.agent:
        return handoff_to(agent)
    results = {message.tool: message for message in since if message.role == "tool"}
    if "refund" in results:
        outcome = results["refund"]
        return say(
            f"I'm sorry, I could not refund that. ({outcome.content})" if outcome.error else _first_line(outcome)
        )
    lookup = "track_order" if agent == "shipping" else "get_charges"
    if lookup not in results:
        return call(lookup)
    if results[lookup].error:
        return say("I cannot read the orders just now.")
    return _answer(topic, text, json.loads(_first_line(results[lookup])), before)


def _first_line(result: Message) -> str:
    return result.content.partition("\n")[0]


def _topic(text: str, last_reply: str) -> str | None:
    text = re.sub(_NO_REFUND, "", text)
    if re.search(_TWICE, text):
        return "refund"
    if re.search(_BACK, text):
        return "charges" if re.search(_QUESTION, text) else "refund"
    if last_reply.endswith(_OFFER) and re.search(_YES, text):
        return "refund"
    if last_reply.endswith(_WHICH) and re.search("|".join(_ORDINALS), text):
        return "refund"
    if re.search(_MONEY, text):
        return "charges"
    if re.search(_DELIVERY, text):
        return "delivery"
    if re.search(_ORDERS, text):
        return "refund" if last_reply.endswith(_WHICH) else "orders"
    return None


def _answer(topic: str, text: str, orders: list[Order], before: Sequence[Message]) -> Step:
    named = _named(text, orders)
    if not named and (number := re.search(r"\b\d{4,}\b", text)):
        return say(f"I find no order {number[0][:20]}. You have:\n{_listing(orders)}")
    if not named and re.search(rf"\b(it|them|that|they)\b|{_YES}", text):
        named = _last_discussed(orders, before)
    if topic != "refund":
        shown = named or orders
        is_owed = len(shown) == 1 and "price" in shown[0] and _kept(shown[0]) > 1
        return say(_listing(shown) + (f" One charge is too many. {_OFFER}" if is_owed else ""))
    if re.search(_TWICE, text):
        doubled = [order for order in named or orders if _kept(order) > 1]
        if not doubled and len(others := [order for order in orders if _kept(order) > 1]) == 1:
            return say(f"The only double charge is this one.\n{_listing(others)} {_OFFER}")
        if not doubled:
            return say(f"I find no double charge left to refund.\n{_listing(named or orders)}")
        named = doubled
    elif not named:
        named = [orders[place] for word, place in _ORDINALS.items() if re.search(rf"\b{word}( one)?\W*$", text)]
    if len(named) == 1:
        return call("refund", order_id=named[0]["order_id"])
    return say(f"{_listing(named or orders)}\n{_WHICH}")


def _named(text: str, orders: list[Order]) -> list[Order]:
    def words(order: Order) -> str:
        return "|".join(word.removesuffix("s") for word in (str(order["order_id"]), *order["item"].split()))

    return [order for order in orders if re.search(rf"\b({words(order)})s?\b", text)]


def _last_discussed(orders: list[Order], before: Sequence[Message]) -> list[Order]:
    mentions = (_named(message.content.lower(), orders) for message in reversed(before) if message.role != "tool")
    return next(filter(None, mentions), [])


def _kept(order: Order) -> int:
    return int(order["times_charged"] - order["times_refunded"])


def _listing(orders: list[Order]) -> str:
    return "\n".join(f"Order {order['order_id']}, {order['item']}: {_facts(order)}." for order in orders)


def _facts(order: Order) -> str:
    if "delivery" in order:
        return str(order["delivery"])
    times = {1: "once", 2: "twice"}
    refunded = f", refunded {times[order['times_refunded']]}" if order["times_refunded"] else ""
    return f"{order['price']}, charged {times[order['times_charged']]}{refunded}"
