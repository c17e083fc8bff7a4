"""Messages for Slack and other webhooks, and posting them.

A message is Slack's blocks, or JSON whose `text` a workflow or chat can show. A webhook's address
is a secret, so no error holds any part of it.
"""

import html
import json
import logging
import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime
from email.utils import parsedate_to_datetime
from time import sleep
from typing import Any, cast
from urllib.parse import quote, urlsplit

import httpx
import tenacity

from kernwatch import secrecy
from kernwatch.errors import InputError, JobError
from kernwatch.model.alert import Alert
from kernwatch.model.kernel import digest
from kernwatch.model.metric import count_of
from kernwatch.model.workload import ONLY_TRACKED
from kernwatch.report.links import alert_url, source_url
from kernwatch.report.style import KIND_WORDS, counted
from kernwatch.settings import Settings

Message = dict[str, Any]
_Link = Callable[[str, str], str]

MOST_SHOWN = 20
_MOST_WORKLOADS = 2
# Slack has refused blocks of about 13,000 characters, though it documents 40,000.
_SLACK_BYTES = 10_000
# Other chats stop at about 4,000 characters.
_TEXT_BYTES = 3_200
_LONGEST_WORD = 120
# Emphasis, mentions, channels, Markdown's links, emoji and addresses; not a time of day.
_ACTIVE = re.compile(r"[*_~`@#\[\]\\]|:(?!\d\d$)\S|\w\.[^\W\d]")
_TRIGGERS = re.compile(r"@|:(?=//)")

TIMEOUT_SECONDS = 15.0
LONGEST_WAIT_SECONDS = 60.0
# Before the second and the third try. Slack takes one message a second.
_PAUSES = (1.0, 3.0)
_SLACK_HOSTS = ("hooks.slack.com", "hooks.slack-gov.com")
_SLACK_PATH = re.compile(r"/services/T\w+/B\w+/")
_WORKFLOW_PATH = re.compile(r"/(triggers|workflows)/[TE][A-Z0-9]+/")

logging.getLogger("httpx").setLevel(logging.WARNING)  # It logs each request's address.


def inert(text: str, room: int = 400) -> str:
    """One line that shows as typed. Slack has no escape for markup, so such words become code."""
    words: list[str] = []
    for word in text.split():
        word = "".join(filter(str.isprintable, word))
        if len(word) > _LONGEST_WORD:
            word = f"{word[:_LONGEST_WORD]}…"
        shown = html.escape(word, quote=False)
        if _ACTIVE.search(word):
            shown = _TRIGGERS.sub("\\g<0>\N{ZERO WIDTH SPACE}", shown.replace("`", "'"))
            shown = f"`{shown}`"
        if (room := room - len(shown) - 1) < 0:
            return " ".join([*words, "…"])
        words.append(shown)
    return " ".join(words)


def slack_digest(alerts: list[Alert], inbox_url: str, settings: Settings) -> Message:
    """One message, however many alerts there are: the first are shown and the rest counted."""
    summary = f"kernwatch: {counted(alerts)}"
    parts = [f"*{summary}*", *_entries(alerts, inbox_url, settings, _slack_link, _SLACK_BYTES)]
    first = [alerts[0].title, *(own.sentence for own in alerts[0].workloads[:1])]
    return _slack_message(". ".join([summary, *map(inert, first)]), parts)


def text_digest(alerts: list[Alert], inbox_url: str, settings: Settings) -> Message:
    """Only strings: a Slack workflow's variables can be neither lists nor objects."""
    parts = [
        f"kernwatch: {counted(alerts)}",
        *_entries(alerts, inbox_url, settings, _plain_link, _TEXT_BYTES),
    ]
    return {"event": "alerts", "text": "\n\n".join(parts)}


def json_digest(
    alerts: list[Alert], records: list[dict[str, Any]], inbox_url: str, settings: Settings
) -> Message:
    """`records` are the alerts' JSON. Their kernels, which may be thousands, are left out."""
    brief = [{key: record[key] for key in record if key != "kernels"} for record in records]
    return text_digest(alerts, inbox_url, settings) | {"alerts": brief}


def failure_message(host: str, error: str, *, slack: bool) -> Message:
    text = f"kernwatch: the collection on {inert(host)} failed. {inert(error, 1_000)}"
    if slack:
        return _slack_message(text, [text])
    error = error[:2_000].encode(errors="replace").decode()
    return {"event": "failure", "text": text, "host": host, "error": error}


def _slack_message(notice: str, sections: Iterable[str]) -> Message:
    """`verbatim` keeps Slack from finding mentions and addresses by itself."""
    blocks = [
        {"type": "section", "text": {"type": "mrkdwn", "text": text, "verbatim": True}}
        for text in sections
    ]
    return {"text": notice, "blocks": blocks, "unfurl_links": False, "unfurl_media": False}


def _entries(
    alerts: list[Alert], inbox_url: str, settings: Settings, link: _Link, room: int
) -> list[str]:
    entries = []
    for alert in alerts[:MOST_SHOWN]:
        entry = _entry(alert, alert_url(alert, settings=settings), link)
        if (room := room - len(json.dumps(entry))) < 0:
            break
        entries.append(entry)
    if more := len(alerts) - len(entries):
        entries.append(f"And {count_of(more, 'more alert')} · {link('all alerts', inbox_url)}")
    return entries


def _entry(alert: Alert, url: str, link: _Link) -> str:
    lines = [f"{KIND_WORDS[alert.kind].sign} {inert(alert.title)}"]
    facts = [inert(f"{alert.project} {alert.branch} on {alert.device}", 200)]
    if alert.kind == "stale":
        lines.append(inert(alert.evidence[0]))
    else:
        facts += [f"since {_since(alert, link)}", f"cause: {alert.cause}"]
    if not alert.confirmed:
        facts.append("unconfirmed")
    if costs := [own.sentence for own in alert.workloads[:_MOST_WORKLOADS]]:
        lines += [*map(inert, costs), ONLY_TRACKED]
    if alert.remark:
        lines.append(inert(alert.remark))
    if alert.explanation:
        lines.append(f"In the code: {inert(alert.explanation)}")
    return "\n".join([*lines, " · ".join([*facts, link("open the alert", url)])])


def _since(alert: Alert, link: _Link) -> str:
    if not alert.blames_commits:
        return alert.date[:10]
    commits = f"{alert.base_commit[:8]}..{alert.commit[:8]}"
    url = source_url(alert.project, alert.commit, alert.base_commit)
    return link(commits, url) if url else commits


def _slack_link(text: str, url: str) -> str:
    return f"<{html.escape(_quoted(url))}|{text}>" if url else "see `kernwatch alerts`"


def _plain_link(text: str, url: str) -> str:
    return f"{text}: {_quoted(url)}" if url else "see `kernwatch alerts`"


def _quoted(url: str) -> str:
    return quote(url, safe=":/?&=%+#[]")


class _Busy(JobError):
    """The message did not arrive, so another try after `seconds` cannot post it twice."""

    def __init__(self, reason: str, seconds: float = 0) -> None:
        super().__init__(reason)
        self.seconds = seconds


@dataclass(frozen=True)
class Webhook:
    url: str = field(repr=False)

    def __post_init__(self) -> None:
        secrecy.hide(self.url)
        with suppress(ValueError, httpx.InvalidURL):
            parts = urlsplit(self.url)
            secrecy.hide(parts.path)
            secrecy.hide(parts.query)
            host = httpx.URL(self.url).raw_host.decode().encode("idna")
            if parts.scheme in ("http", "https") and host and parts.port != 0:
                return
        raise InputError("The webhook is not an http or https address. Copy it again, whole.")

    @property
    def channel(self) -> str:
        return digest("webhook", self.url)

    @property
    def is_slack(self) -> bool:
        """An incoming webhook, or a relay to one."""
        parts = urlsplit(self.url)
        own = parts.hostname in _SLACK_HOSTS and parts.path.startswith("/services/")
        return own or bool(_SLACK_PATH.search(parts.path))

    @property
    def is_slack_workflow(self) -> bool:
        """The trigger of a workflow from Slack's Workflow Builder, or a relay to one."""
        return bool(_WORKFLOW_PATH.search(urlsplit(self.url).path))

    def post(self, message: Message) -> None:
        tenacity.Retrying(
            retry=tenacity.retry_if_exception_type(_Busy),
            stop=tenacity.stop_after_attempt(len(_PAUSES) + 1),
            wait=_pause,
            sleep=sleep,
            reraise=True,
        )(self._post_once, message)

    def _post_once(self, message: Message) -> None:
        """httpx's own errors may quote the address or what was sent, so none is chained."""
        try:
            with httpx.stream("POST", self.url, json=message, timeout=TIMEOUT_SECONDS) as response:
                if not response.is_success:
                    raise _refusal(response)
        except (httpx.ConnectError, httpx.ConnectTimeout, httpx.ProxyError) as error:
            why = secrecy.redact(str(error))
            raise _Busy(f"Cannot reach the webhook: {why}. Check its address.") from None
        except httpx.TimeoutException:
            raise JobError(f"The webhook did not answer within {TIMEOUT_SECONDS:g} s.") from None
        except httpx.HTTPError as error:
            raise JobError(f"The webhook gave no proper answer ({type(error).__name__}).") from None


def _pause(state: tenacity.RetryCallState) -> float:
    busy = cast(_Busy, state.outcome and state.outcome.exception())
    return max(tenacity.wait_chain(*map(tenacity.wait_fixed, _PAUSES))(state), busy.seconds)


def _refusal(response: httpx.Response) -> JobError:
    status = response.status_code
    answered = secrecy.redact(f"The webhook answered {status}{_error_code(response)}")
    if 300 <= status < 400:
        return JobError(f"{answered}, a redirect, which is not followed. Give the final address.")
    if status < 500 and status not in (408, 429):
        return JobError(f"{answered}. Check that it still exists, and that --style fits it.")
    wait = _retry_after(response.headers.get("retry-after", ""))
    if wait > LONGEST_WAIT_SECONDS:
        return JobError(f"{answered}, and asks for a pause of {wait:,.0f} s.")
    return _Busy(f"{answered}.", wait)


def _error_code(response: httpx.Response) -> str:
    """Slack answers with a word such as `no_service`. Other servers' pages may quote the path."""
    with suppress(httpx.HTTPError):
        start = next(response.iter_raw(), b"").strip()
        if re.fullmatch(rb"[a-z_]{1,60}", start) and start.decode() not in str(response.url):
            return f" ({start.decode()})"
    return ""


def _retry_after(header: str) -> float:
    """It holds seconds or a date."""
    if re.fullmatch(r"\d{1,9}(\.\d+)?", header):
        return float(header)
    try:
        return (parsedate_to_datetime(header) - datetime.now(UTC)).total_seconds()
    except (ValueError, TypeError):
        return 0
