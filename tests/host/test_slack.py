"""Against a loopback stand-in for Slack, with Slack's retries and limits. It has not met Slack itself."""

import hmac
import itertools
import json
import time

import pytest
from fastapi import FastAPI, Request
from fastapi.responses import HTMLResponse, JSONResponse

from handrail import HandrailError
from handrail.host.channels import round as rounds
from handrail.host.channels import slack
from handrail.host.channels.slack import Slack
from tests.host.serving import eventually, hosted, listening

TOKEN, SIGNING_SECRET = "xoxb-test-token", "signing-secret"


class Workspace:
    """Delivers an event up to three more times unless it gets a 2xx. Takes one message a second in a channel, and
    answers more with 429 and Retry-After. Cuts a message at 40,000 characters."""

    def __init__(self):
        self.app, self.site = FastAPI(), None
        self.posts, self.failures, self.limited, self.seconds_between_posts = [], [], 0, 0
        self._last_post, self._clock = {}, itertools.count(1)
        self.app.post("/api/chat.postMessage")(self._post_message)

    async def _post_message(self, request: Request):
        post = await request.json()
        if self.failures:
            return self.failures.pop(0)
        if request.headers["authorization"] != f"Bearer {TOKEN}":
            return {"ok": False, "error": "invalid_auth"}
        if time.monotonic() < self._last_post.get(post["channel"], -9) + self.seconds_between_posts:
            self.limited += 1
            return JSONResponse({"ok": False, "error": "ratelimited"}, 429, {"Retry-After": "1"})
        self._last_post[post["channel"]] = time.monotonic()
        self.posts.append(post | {"text": post["text"][:40_000]})
        return {"ok": True}

    async def request(self, payload, age=0, secret=SIGNING_SECRET, headers=None):
        body, at = json.dumps(payload).encode(), str(int(time.time()) - age)
        signature = hmac.new(secret.encode(), b"v0:%s:%s" % (at.encode(), body), "sha256").hexdigest()
        signed = {"X-Slack-Request-Timestamp": at, "X-Slack-Signature": f"v0={signature}"}
        headers = {"Content-Type": "application/json"} | signed | (headers or {})
        return await self.site.http.post("/channels/slack", content=body, headers=headers)

    async def event(self, text, lose_answers=False, **fields):
        """Returns the status of each attempt."""
        number, statuses = next(self._clock), []
        event = {"type": "message", "user": "U1", "channel": "D1", "channel_type": "im", "ts": f"{number}.0"}
        payload = {
            "type": "event_callback",
            "team_id": "T1",
            "event_id": f"Ev{number}",
            "authorizations": [{"team_id": "T1", "user_id": "UBOT", "is_bot": True}],
            "event": event | {"text": text} | fields,
        }
        for retry in range(4):
            headers = {"X-Slack-Retry-Num": str(retry), "X-Slack-Retry-Reason": "http_timeout"} if retry else {}
            statuses.append((await self.request(payload, headers=headers)).status_code)
            if statuses[-1] == 200 and not lose_answers:
                break
        return statuses

    async def texts(self, count):
        await eventually(lambda: len(self.posts) >= count)
        return [post["text"] for post in self.posts]


@pytest.fixture
async def workspace(tmp_path, monkeypatch):
    monkeypatch.setattr(slack, "POST_EVERY_SECONDS", 0)
    monkeypatch.setattr(rounds, "FIRST_RETRY_SECONDS", 0.01)
    workspace = Workspace()
    async with listening(workspace.app) as url:
        channel = Slack("triage", bot_token=TOKEN, signing_secret=SIGNING_SECRET, api_url=f"{url}/api/")
        async with hosted(tmp_path, str(tmp_path / "desk.db"), channels=[channel]) as workspace.site:
            yield workspace


async def test_it_answers_slacks_challenge_and_refuses_a_bad_or_old_signature(workspace):
    challenge = {"type": "url_verification", "challenge": "abc"}
    assert (await workspace.request(challenge)).json() == {"challenge": "abc"}
    for wrong in ({"age": 400}, {"secret": "other"}, {"headers": {"X-Slack-Request-Timestamp": "now"}}):
        assert (await workspace.request(challenge, **wrong)).status_code == 401
    headers = {"X-Slack-Request-Timestamp": str(int(time.time())), "X-Slack-Signature": "v0=0"}
    for sent in ({}, headers):
        assert (await workspace.site.http.post("/channels/slack", content=b"{\xff", headers=sent)).status_code == 401
    assert (await workspace.request({"type": "app_rate_limited"})).status_code == 200


async def test_an_event_is_acknowledged_before_its_turn_ends_and_its_retries_start_nothing(workspace):
    assert await workspace.event("parcel slowly", lose_answers=True) == [200] * 4
    assert workspace.posts == []
    workspace.site.desk.gate.touch()
    await workspace.event("thanks")
    assert await workspace.texts(2) == ["shipping heard: parcel slowly", "shipping heard: thanks"]
    assert (len(workspace.site.desk.model.requests), "thread_ts" in workspace.posts[0]) == (3, False)


async def test_an_event_that_could_not_be_stored_is_not_acknowledged(workspace):
    async def down(old, new):
        del store.swap_document
        raise HandrailError("STORAGE_UNAVAILABLE", "down")

    store = workspace.site.runtime.store
    store.swap_document = down
    assert await workspace.event("hi") == [503, 200]
    assert await workspace.texts(1) == ["triage heard: hi"]


async def test_in_a_channel_it_answers_only_those_who_mentioned_it_and_in_their_thread(workspace):
    room = {"channel": "C1", "channel_type": "channel"}
    await workspace.event("lunch?", **room)
    await workspace.event("<@UBOT> hello", **room, ts="7.1")
    await workspace.event("<@UBOT> hello", **room, ts="7.1", type="app_mention")
    for ignored in ({"user": "U2"}, {"bot_id": "B1"}, {"subtype": "message_changed"}, {"type": "reaction_added"}):
        assert await workspace.event("not for it", **room, thread_ts="7.1", **ignored) == [200]
    await workspace.event("more", **room, thread_ts="7.1")
    assert await workspace.texts(2) == ["triage heard: hello", "triage heard: more"]
    assert {(post["channel"], post["thread_ts"]) for post in workspace.posts} == {("C1", "7.1")}
    (thread,) = await workspace.site.runtime.threads()
    assert thread.principal.subject == "slack:T1:U1"


async def test_text_stays_text_in_both_directions(workspace):
    await workspace.event("&lt;!channel&gt; *a* &amp;lt; <mailto:a@b.co|a@b.co> <https://b.co/?a&amp;b|here>")
    (text,) = await workspace.texts(1)
    heard = workspace.site.desk.model.requests[0].messages[-1].content
    assert heard == "<!channel> *a* &lt; a@b.co here (https://b.co/?a&b)"
    assert text == "triage heard: &lt;!channel&gt; *a* &amp;lt; a@b.co here (https://b.co/?a&amp;b)"
    assert [workspace.posts[0][name] for name in ("mrkdwn", "parse", "unfurl_links")] == [False, "none", False]


async def test_a_long_answer_is_split_and_waits_out_the_rate_limit_in_order(workspace):
    workspace.seconds_between_posts, words = 1, " ".join(f"w{number}" for number in range(1500))
    await workspace.event(words)
    pieces = await workspace.texts(2)
    assert ("".join(pieces), max(map(len, pieces)) <= 4000) == (f"triage heard: {words}", True)
    assert workspace.limited <= 1


async def test_an_outage_is_retried_and_a_lost_channel_is_not(workspace, caplog):
    outage = [HTMLResponse("<h1>Down</h1>", 503), JSONResponse({"ok": False, "error": "internal_error"})]
    workspace.failures += [*outage, JSONResponse({"ok": False, "error": "channel_not_found"})]
    await workspace.event("one")
    await workspace.event("two")
    assert await workspace.texts(1) == ["triage heard: two"]
    assert ("channel_not_found" in caplog.text, TOKEN in caplog.text) == (True, False)
