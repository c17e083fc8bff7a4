"""A webhook's messages: Slack's blocks, or JSON whose `text` a workflow or chat can show."""

import html
import json
import re
from collections.abc import Callable, Iterable
from typing import Any
from urllib.parse import quote

from kernwatch.model.alert import Alert
from kernwatch.model.units import count_of
from kernwatch.query.alerts import alert_url
from kernwatch.report.source_host import source_url
from kernwatch.report.style import KIND_WORDS, counted

Message = dict[str, Any]
_Link = Callable[[str, str], str]

MOST_SHOWN = 20
# Slack has refused blocks of about 13,000 characters, though it documents 40,000.
_SLACK_BYTES = 10_000
# Other chats stop at about 4,000 characters.
_TEXT_BYTES = 3_200
_LONGEST_WORD = 120
# Emphasis, mentions, channels, Markdown's links, emoji and addresses; not a time of day.
_ACTIVE = re.compile(r"[*_~`@#\[\]\\]|:(?!\d\d$)\S|\w\.[^\W\d]")
_TRIGGERS = re.compile(r"@|:(?=//)")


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


def slack_digest(alerts: list[Alert], inbox_url: str) -> Message:
    """One message, however many alerts there are: the first are shown and the rest counted."""
    summary = f"kernwatch: {counted(alerts)}"
    parts = [f"*{summary}*", *_entries(alerts, inbox_url, _slack_link, _SLACK_BYTES)]
    return _slack_message(f"{summary}. {inert(alerts[0].title)}", parts)


def text_digest(alerts: list[Alert], inbox_url: str) -> Message:
    """Only strings: a Slack workflow's variables can be neither lists nor objects."""
    parts = [
        f"kernwatch: {counted(alerts)}",
        *_entries(alerts, inbox_url, _plain_link, _TEXT_BYTES),
    ]
    return {"event": "alerts", "text": "\n\n".join(parts)}


def json_digest(alerts: list[Alert], records: list[dict[str, Any]], inbox_url: str) -> Message:
    """`records` are the alerts' JSON. Their kernels, which may be thousands, are left out."""
    brief = [{key: record[key] for key in record if key != "kernels"} for record in records]
    return text_digest(alerts, inbox_url) | {"alerts": brief}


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


def _entries(alerts: list[Alert], inbox_url: str, link: _Link, room: int) -> list[str]:
    entries = []
    for alert in alerts[:MOST_SHOWN]:
        entry = _entry(alert, link)
        if (room := room - len(json.dumps(entry))) < 0:
            break
        entries.append(entry)
    if more := len(alerts) - len(entries):
        entries.append(f"And {count_of(more, 'more alert')} · {link('all alerts', inbox_url)}")
    return entries


def _entry(alert: Alert, link: _Link) -> str:
    lines = [f"{KIND_WORDS[alert.kind].sign} {inert(alert.title)}"]
    facts = [inert(f"{alert.project} {alert.branch} on {alert.device}", 200)]
    if alert.kind == "stale":
        lines.append(inert(alert.evidence[0]))
    else:
        facts += [f"since {_since(alert, link)}", f"cause: {alert.cause}"]
    if not alert.confirmed:
        facts.append("unconfirmed")
    if alert.explanation:
        lines.append(f"In the code: {inert(alert.explanation)}")
    return "\n".join([*lines, " · ".join([*facts, link("open the alert", alert_url(alert))])])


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
