"""Messages for Slack and other webhooks, and posting them.

A message is Slack's blocks, or JSON whose `text` a workflow or chat can show. A webhook's address
is a secret, so no error holds any part of it.
"""

import html
import json
import logging
import re
from bisect import bisect_right
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime
from email.utils import parsedate_to_datetime
from itertools import accumulate
from time import sleep
from types import MappingProxyType
from typing import Any, NamedTuple, cast
from urllib.parse import quote, urlsplit

import httpx
import tenacity

from kernwatch import secrecy
from kernwatch.alerts.endings import RECOVERED, Ending
from kernwatch.alerts.notices import CLOSED_IN_BRIEF
from kernwatch.errors import InputError, JobError
from kernwatch.history.as_of import AsOf
from kernwatch.model.alert import Alert
from kernwatch.model.kernel import digest
from kernwatch.model.metric import count_of
from kernwatch.model.workload import ONLY_TRACKED
from kernwatch.report import suspects
from kernwatch.report.links import alert_url
from kernwatch.report.style import counted, kind_words
from kernwatch.settings import Settings

Message = dict[str, Any]
_Link = Callable[[str, str], str]

MOST_SHOWN = 20
_MOST_WORKLOADS = 2
SUSPECTS_IN_TEXT, SUSPECTS_IN_JSON, _MOST_AUTHORS = 5, 20, 8
# Slack has refused blocks of about 13,000 characters, though it documents 40,000.
_SLACK_BYTES = 10_000
# Other chats stop at about 4,000 characters.
_TEXT_BYTES = 3_200
# The characters in one of Slack's sections.
_SECTION = 3_000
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


class News(NamedTuple):
    """What has become of a message's alerts. By default, they have opened."""

    # By id, the title under which one was sent before.
    grown: Mapping[str, str] = MappingProxyType({})
    # By id. A message has only recoveries, or none.
    endings: Mapping[str, Ending] = MappingProxyType({})
    # What their links are pinned to.
    as_of: AsOf | None = None

    @property
    def event(self) -> str:
        reasons = {own.reason for own in self.endings.values()}
        return "alerts" if not reasons else "recovered" if reasons == {RECOVERED} else "closed"


_OPENED = News()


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


def slack_digest(
    alerts: list[Alert], inbox_url: str, settings: Settings, news: News = _OPENED
) -> Message:
    """One message, however many alerts there are: the first are shown and the rest counted."""
    summary = _summary(alerts, news)
    entries = _entries(alerts, news, inbox_url, settings, _slack_link, _SLACK_BYTES)
    parts = [f"*{summary}*", *entries]
    first = [alerts[0].title, *(own.sentence for own in alerts[0].workloads[:1])]
    if ending := news.endings.get(alerts[0].id):
        first[1:] = [" ".join(ending.sentences)]
    return _slack_message(". ".join([summary, *map(inert, first)]), parts)


def text_digest(
    alerts: list[Alert], inbox_url: str, settings: Settings, news: News = _OPENED
) -> Message:
    """Only strings: a Slack workflow's variables can be neither lists nor objects."""
    entries = _entries(alerts, news, inbox_url, settings, _plain_link, _TEXT_BYTES)
    text = "\n\n".join([_summary(alerts, news), *entries])
    return {"event": news.event, "text": text}


def json_digest(
    alerts: list[Alert],
    records: list[dict[str, Any]],
    inbox_url: str,
    settings: Settings,
    news: News = _OPENED,
) -> Message:
    """`records` are the alerts' JSON. Their kernels, which may be thousands, are left out."""
    brief = [
        {key: record[key] for key in record if key not in ("kernels", "issue_url")}
        | {"suspects": record["suspects"][:SUSPECTS_IN_JSON]}
        for record in records
    ]
    grown = [alert.id for alert in alerts if alert.id in news.grown]
    message = text_digest(alerts, inbox_url, settings, news) | {"alerts": brief, "grown": grown}
    if news.event == "closed":
        message["reasons"] = {alert.id: news.endings[alert.id].reason for alert in alerts}
    return message


def _summary(alerts: list[Alert], news: News) -> str:
    if news.endings:
        count, endings = count_of(len(alerts), "alert"), [news.endings[own.id] for own in alerts]
        if news.event == "closed":
            reasons = ", ".join(dict.fromkeys(CLOSED_IN_BRIEF[own.reason] for own in endings))
            return f"kernwatch: {count} closed with no recovery seen ({inert(reasons)})"
        if any(own.is_partial for own in endings):
            return f"kernwatch: your kernels recovered in {count}"
        return f"kernwatch: {count} recovered"
    grown = sum(alert.id in news.grown for alert in alerts)
    which = f", of which {grown:,} grew" if len(alerts) > 1 else " grew"
    return f"kernwatch: {counted(alerts)}{which * bool(grown)}"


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
    alerts: list[Alert], news: News, inbox_url: str, settings: Settings, link: _Link, room: int
) -> list[str]:
    """Suspects give way before any alert does."""

    def written(alert: Alert, most_suspects: int) -> str:
        url, was = alert_url(alert, news.as_of, settings=settings), news.grown.get(alert.id)
        if news.endings:
            return _ending(alert, news.endings[alert.id], url, link)
        return _entry(alert, was, most_suspects, url, link)

    for most in range(SUSPECTS_IN_TEXT, -1, -1):
        entries = [written(alert, most) for alert in alerts[:MOST_SHOWN]]
        sizes = [len(json.dumps(entry)) for entry in entries]
        if sum(sizes) <= room and max(map(len, entries), default=0) <= _SECTION:
            break
    entries = entries[: bisect_right([*accumulate(sizes)], room)]
    if more := len(alerts) - len(entries):
        entries.append(f"And {count_of(more, 'more alert')} · {link('all alerts', inbox_url)}")
    return entries


def _place(alert: Alert) -> str:
    return inert(f"{alert.project} {alert.branch} on {alert.device}", 200)


def _ending(alert: Alert, ending: Ending, url: str, link: _Link) -> str:
    sign = "✓" if ending.reason == RECOVERED else "○"
    facts = " · ".join([_place(alert), link("open the alert", url)])
    return "\n".join([f"{sign} {inert(alert.title)}", *map(inert, ending.sentences[:5]), facts])


def _entry(alert: Alert, was: str | None, most_suspects: int, url: str, link: _Link) -> str:
    lines, facts = [f"{kind_words(alert).sign} {inert(alert.title)}"], [_place(alert)]
    if was:
        lines.append(f"It has grown from: {inert(was, 200)}")
    if alert.kind == "stale":
        lines.append(inert(alert.evidence[0]))
    else:
        facts += [f"since {_since(alert, link)}", f"cause: {alert.cause}"]
    if not alert.confirmed:
        facts.append("unconfirmed")
    if alert.state != "open":
        facts.append(alert.state)
    if costs := [own.sentence for own in alert.workloads[:_MOST_WORKLOADS]]:
        lines += [*map(inert, costs), ONLY_TRACKED]
    if alert.remark:
        lines.append(inert(alert.remark))
    if alert.explanation:
        lines.append(f"In the code: {inert(alert.explanation)}")
    facts += [inert(words, 100) for words in suspects.people(alert)]
    lines += _suspects(alert, most_suspects, link)
    return "\n".join([*lines, " · ".join([*facts, link("open the alert", url)])])


def _suspects(alert: Alert, most: int, link: _Link) -> list[str]:
    lines = []
    for one, record in zip(alert.suspects[:most], suspects.suspect_records(alert), strict=False):
        name, url = one.commit[:8], record["pull_request_url"] or record["url"]
        name += f" (PR {one.pull_request})" * bool(one.pull_request)
        words = inert(suspects.bare_subject(one), 100), inert(one.author, 60)
        lines.append("• " + " · ".join(filter(None, [*words, link(name, url) if url else name])))
    rest = suspects.left_out(alert, most) if lines else ""
    # The cause may be among those that are left out, so their authors are named too.
    first = suspects.authors(alert, _MOST_AUTHORS if rest or not lines else 0)
    return list(filter(None, [inert(first, 250), *lines, rest]))


def _since(alert: Alert, link: _Link) -> str:
    if not (alert.blames_commits or alert.bisected):
        return alert.date[:10]
    commits = "..".join(commit[:8] for commit in suspects.ends(alert))
    url = suspects.range_url(alert)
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
