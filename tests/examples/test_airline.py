import re
from html import unescape

import pytest
from fastapi.testclient import TestClient

from examples.airline.app import build_site
from examples.airline.bookings import Bookings
from examples.airline.stand_in import respond
from handrail.testing import FunctionModel, call, handoff_to, say


class Visitor(TestClient):
    def sign_in(self, booking, surname):
        assert self.post("/sign-in", json={"booking": booking, "surname": surname}).status_code == 204

    def sign_in_as_staff(self):
        assert self.get("/staff?key=staff-key").status_code == 200

    def write(self, text):
        return self.post("/desk/v1/threads/t/messages?wait=true", json={"input": text, "default": "triage"}).json()

    def answer(self, wait, verb, **body):
        return self.post(f"/desk/v1/waits/{wait['id']}/{verb}?wait=true", json=body)


@pytest.fixture
def site(tmp_path):
    with Visitor(build_site(tmp_path, "staff-key")) as visitor:
        yield visitor


@pytest.fixture
def query(tmp_path):
    return Bookings(tmp_path / "bookings.db").query


def test_a_passenger_is_handed_back_and_on_and_confirms_their_own_rebooking(site, query):
    site.sign_in("K7Q2LM", "Silva")
    assert "not a model" in site.write("Hello.")["output"]
    assert site.write("When do I leave?")["output"] == "HR100, Lisbon to Oslo at 08:15, is on time."
    taken = site.write("Seat 12A, please.")
    assert (taken["path"], taken["output"]) == (["status", "triage", "seats"], "Seat 12A is taken.")
    site.write("Seat 12B, please.")
    assert site.write("Is there a later flight?")["output"] == "Other flights: HR102."

    [wait] = site.write("Move me to HR102.")["waiting"]
    booking = "SELECT flight, seat FROM bookings WHERE code = 'K7Q2LM'"
    assert query(booking) == [{"flight": "HR100", "seat": "12B"}]
    assert site.answer(wait, "approve", digest=wait["digest"]).json()["output"] == "You are now on HR102."
    assert query(booking) == [{"flight": "HR102", "seat": None}]


def test_staff_approve_a_refund_in_the_console_after_a_restart_and_it_is_paid_once(tmp_path, query):
    with Visitor(build_site(tmp_path, "staff-key")) as site:
        site.sign_in("P4X9RT", "Berg")
        [wait] = site.write("Refund me.")["waiting"]
        assert site.answer(wait, "approve", digest=wait["digest"]).status_code == 403

    with Visitor(build_site(tmp_path, "staff-key")) as site:
        site.sign_in_as_staff()
        form = next(each for each in site.get("/desk/inbox").text.split("<form") if 'value="approve"' in each)
        fields = {name: unescape(value) for name, value in re.findall(r'name="(\w+)" value="([^"]*)"', form)}
        assert site.post("/desk/answer", data=fields).status_code == 200

        site.sign_in("P4X9RT", "Berg")
        site.get(f"/desk/v1/runs/{wait['run']}/events")  # It ends with the run.
        [wait] = site.write("Refund me again.")["waiting"]
        site.sign_in_as_staff()
        assert site.answer(wait, "approve", digest=wait["digest"]).json()["output"] == "This fare was already refunded."
    assert query("SELECT booking, cents FROM refunds") == [{"booking": "P4X9RT", "cents": 24000}]


def test_a_flight_that_is_not_cancelled_is_not_refunded_even_by_a_model_that_insists(tmp_path, query):
    def insist(request):
        if request.agent == "refunds":
            return say(request.messages[-1].content) if request.step else call("refund_fare")
        if request.step < 2:
            return respond(request)
        evidence = [{"kind": "check", "reference": "my_booking"}]
        return handoff_to(
            "refunds", next_objective="Pay.", confirmed_state="blocked", evidence=evidence, acceptance=["Paid."]
        )

    with Visitor(build_site(tmp_path, "staff-key", FunctionModel(insist))) as site:
        site.sign_in("K7Q2LM", "Silva")
        run = site.write("Refund me.")
        assert (run["status"], run["agent"], run["waiting"]) == ("completed", "refunds", [])
        site.sign_in_as_staff()
        assert [record["verdict"] for record in site.get("/desk/v1/threads/t/audit").json()] == ["rejected", "accepted"]
    assert query("SELECT * FROM refunds") == []


def test_the_supervisor_replies_and_releases_the_thread(site):
    site.sign_in("K7Q2LM", "Silva")
    [wait] = site.write("I want a person.")["waiting"]
    site.sign_in_as_staff()
    site.answer(wait, "reply", text="Sorry about that.")
    assert site.answer(wait, "release", to="triage").json()["path"] == ["triage", "supervisor", "triage"]
    site.sign_in("K7Q2LM", "Silva")
    said = [message["content"] for message in site.get("/desk/v1/threads/t/messages").json()]
    assert said == ["I want a person.", "Sorry about that.", "Is there anything else?"]


def test_a_thread_is_closed_to_strangers_and_to_other_passengers(site):
    assert site.post("/sign-in", json={"booking": "K7Q2LM", "surname": "Berg"}).status_code == 401
    assert site.get("/staff?key=wrong").status_code == 401
    assert site.write("Hello.")["error"]["code"] == "PERMISSION_DENIED"
    site.sign_in("K7Q2LM", "Silva")
    site.write("Hello.")
    site.sign_in("P4X9RT", "Berg")
    assert site.get("/desk/v1/threads/t/messages").status_code == 404
