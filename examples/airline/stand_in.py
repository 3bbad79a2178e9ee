"""Keyword rules that stand in for a language model, so that the desk runs offline."""

import json
import re

from handrail.testing import FunctionModel, call, handoff_to, say

TOPICS = {
    "supervisor": r"person|human|complain",
    "refunds": r"refund",
    "seats": r"seat|\b\d+[A-F]\b",
    "rebooking": r"move|later|earlier|\bHR\d+",
    "status": r"when|time|status",
}


def respond(request):
    text = [each.content for each in request.messages if each.role == "user" and each.kind == "said"][-1]
    topic = next((name for name, words in TOPICS.items() if re.search(words, text, re.IGNORECASE)), "triage")
    result = request.messages[-1].content
    seat, flight = re.search(r"\b\d+[A-F]\b", text), re.search(r"\bHR\d+", text)

    match request.agent, topic, request.step:
        case "triage", _, _ if request.messages[-1].kind == "note":  # The supervisor has released the thread.
            return say("Is there anything else?")
        case "triage", "triage", _:
            return say("I am keyword rules, not a model. Ask about your flight, a seat, a refund or a person.")
        case "triage", "refunds", 0:
            return call("my_booking")
        case "triage", "refunds", 1:
            return handoff_to(
                "refunds",
                next_objective="Refund the fare.",
                confirmed_state="ready",
                evidence=[{"kind": "check", "reference": "my_booking"}],
                acceptance=["The fare is refunded."],
            )
        case "triage", "refunds", _:
            return say("I can refund only a cancelled flight.")
        case "triage", _, _:
            return handoff_to(topic)
        case "status", "status", 0:
            return call("my_booking")
        case "status", "status", _:
            return say("{flight}, {route} at {departs}, is {status}.".format(**json.loads(result)))
        case "seats", "seats", 0:
            return call("change_seat", seat=seat[0]) if seat else say("Which seat?")
        case "rebooking", "rebooking", 0:
            return call("change_flight", flight=flight[0]) if flight else call("other_flights")
        case "rebooking", "rebooking", _ if not flight:
            return say("Other flights: " + (", ".join(each["number"] for each in json.loads(result)) or "none") + ".")
        case "refunds", "refunds", 0:
            return call("refund_fare")
        case agent, _, _ if agent == topic:
            return say(result)
    return handoff_to("triage")


stand_in = FunctionModel(respond, name="stand-in", record=False)
