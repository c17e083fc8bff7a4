"""Messages stay within Slack's limits and inert, and posting copes with what a server answers."""

import json
import re
import socket
import threading
from datetime import UTC, datetime, timedelta
from email.utils import format_datetime

import pytest

from kernwatch.errors import InputError, JobError
from kernwatch.model.alert import Alert
from kernwatch.report.webhook import Webhook, failure_message, inert, json_digest, slack_digest
from kernwatch.settings import Settings

INBOX = "http://localhost:8501/alerts"
HOSTILE = "<!channel> <@U1> @here #general *b* _i_ ~s~ `c` :x: <http://a.test|y> [z](//a.test)\n>q"


def alert_with(text):
    texts = dict.fromkeys(("title", "explanation", "project", "branch", "device"), text)
    places = dict.fromkeys(("base_commit", "commit", "base_run", "run"), "abcdef12")
    return Alert(kind="regression", confirmed=True, cause="code", date="2025", **texts, **places)


def test_names_mention_nobody_and_format_nothing():
    alerts = [alert_with(HOSTILE)]
    slack = slack_digest(alerts, INBOX, Settings())
    assert all(block["text"]["verbatim"] for block in slack["blocks"])
    for text in (
        slack["text"],
        slack["blocks"][1]["text"]["text"],
        json_digest(alerts, [], INBOX, Settings())["text"],
        failure_message(HOSTILE, HOSTILE, slack=True)["text"],
    ):
        text = re.sub(rf"<?{INBOX}(\|open the alert>)?", "", text)
        assert "channel" in text
        assert not re.search(r"[<>]|@\w|://", text)
        assert not re.search(r"[*_~`#\[@]|:x:|a\.test", re.sub(r"`[^`\s]+`", "", text))


def test_an_ordinary_title_is_left_as_it_is():
    title = "IREE GEMM with m ≥ 1024: 9 of 9 kernels, 1.40× slower, after triton 3.5 → 3.6"
    assert inert(title) == title


@pytest.mark.parametrize("text", ["short", "& " * 9_000, "é" * 9_000, "😀😀 " * 9_000], ids=len)
def test_a_digest_fits_slack(text):
    message = slack_digest([alert_with(text)] * 500, INBOX, Settings())
    texts = [block["text"]["text"] for block in message["blocks"]]
    assert 2 < len(texts) <= 50
    assert max(map(len, texts)) <= 3_000
    assert len(json.dumps(message["blocks"])) < 13_000
    assert texts[-1].startswith(f"And {500 - (len(texts) - 2)} more alerts")


def test_a_busy_server_is_tried_again_when_it_says(hook):
    soon = format_datetime(datetime.now(UTC) + timedelta(seconds=50), usegmt=True)
    hook.answers += [(429, {"Retry-After": 7}, ""), (503, {"Retry-After": soon}, "")]
    Webhook(hook.url).post({})
    assert len(hook.messages) == 3
    assert hook.pauses[0] == 7 and 7 < hook.pauses[1] <= 50


@pytest.mark.parametrize(
    ("status", "headers", "tries", "reason"),
    [
        (500, {"Retry-After": "soon"}, 3, "answered 500"),
        (429, {"Retry-After": 3600}, 1, "a pause of 3,600 s"),
        (403, {}, 1, "answered 403"),
        (307, {"Location": "/elsewhere"}, 1, "not followed"),
    ],
)
def test_a_refusal_is_explained_without_the_address(hook, status, headers, tries, reason):
    hook.answers += [(status, headers, f"Cannot POST {hook.secret}")] * 3
    with pytest.raises(JobError, match=reason) as raised:
        Webhook(hook.url).post({})
    assert len(hook.messages) == tries
    assert hook.secret not in str(raised.value)


def test_a_message_that_may_have_arrived_is_not_posted_again_at_once(hook, monkeypatch):
    monkeypatch.setattr("kernwatch.report.webhook.TIMEOUT_SECONDS", 0.3)
    over = threading.Event()
    hook.answers.append(lambda: over.wait() and (200, {}, "ok"))
    with pytest.raises(JobError, match="did not answer"):
        Webhook(hook.url).post({})
    over.set()
    assert not hook.pauses


def test_a_server_that_is_down_is_tried_three_times(hook):
    with socket.socket() as closed, pytest.raises(JobError, match="Cannot reach"):
        closed.bind(("127.0.0.1", 0))
        Webhook(f"http://127.0.0.1:{closed.getsockname()[1]}/hook").post({})
    assert hook.pauses == [1, 3]


@pytest.mark.parametrize(
    "start", ["", "ftp://127.0.0.1", "http://", "http://127.0.0.1:99999", "http://[", "http://a..b"]
)
def test_a_bad_address_is_refused_and_not_repeated(start):
    with pytest.raises(InputError) as raised:
        Webhook(f"{start}/sEcReT")
    assert "sEcReT" not in str(raised.value)
