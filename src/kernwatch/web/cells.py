"""Values as people say them, and the columns that several tables have."""

from datetime import UTC, datetime

import pandas as pd
from markupsafe import Markup

from kernwatch.model.units import format_duration, format_ratio, format_time
from kernwatch.report.source_host import source_url
from kernwatch.report.style import implementation
from kernwatch.web.markup import link, muted, outside_link, tag
from kernwatch.web.tables import Column, Row, number, text

VERDICT_NAMES = {
    "broken": "✕ Broken",
    "worse": "◆ Worse code",
    "slower": "▲ Slower",
    "faster": "▼ Faster",
    "fixed": "✓ Fixed",
    "unclear": "Too noisy to tell",
    # Not a verdict of its own: `unclear`, where the kernel was only built.
    "rebuilt": "New code",
    "removed": "Removed",
    "added": "Added",
    "same": "No change",
    # Not a verdict of its own: `same`, where neither side has a time.
    "untimed": "No time on either side",
}
CAUSE_NAMES = {"code": "Code", "machine": "Machine", "noise": "Noise", "unknown": "Not known"}

PROBLEM = Column("Problem", lambda row: link(row["problem"], row["href"]), ("problem",))
BACKEND = Column(
    "Backend", lambda row: implementation(row["backend"], row["variant"]), ("backend", "variant")
)


def time_column(heading: str, key: str) -> Column:
    return number(heading, key, format_time)


def sha(commit: str) -> Markup:
    return tag("code", commit[:8])


def moment(time: pd.Timestamp) -> str:
    return f"{time:%Y-%m-%d %H:%M} UTC"


def age(time: pd.Timestamp) -> str:
    seconds = (datetime.now(UTC).replace(tzinfo=None) - time).total_seconds()
    return f"{format_duration(seconds)} ago" if seconds >= 0 else moment(time)


def change(ratio: float, *, certain: bool = True) -> Markup:
    """A word and a shape as well as a colour. One that may be noise is grey."""
    words = format_ratio(ratio)
    direction = words.rpartition(" ")[2]
    if not certain or direction not in ("slower", "faster"):
        return muted(words)
    return tag("span", "▲ " if direction == "slower" else "▼ ", words, css=f"kw-{direction}")


def plus_minus(noise: float) -> str:
    return f"±{noise:.1%}" if noise >= 0.0005 else "under ±0.1%"


def source_link(project: str, commit: str, base: str | None = None) -> Markup:
    """A commit or a range, which leads to the source host where that is known."""
    words = sha(commit) if base in (None, commit) else sha(base or "") + " → " + sha(commit)
    url = source_url(project, commit, base)
    return outside_link(words, url) if url else words


def verdict_label(verdict: str) -> Markup:
    tone = dict.fromkeys(("broken", "worse", "slower"), "slower")
    tone |= dict.fromkeys(("fixed", "faster"), "faster")
    return tag("span", VERDICT_NAMES[verdict], css=f"kw-{tone.get(verdict, 'muted')}")


def _verdict(row: Row) -> object:
    verdict, ratio = row["verdict"], row["ratio"]
    if verdict in ("slower", "faster") and ratio:
        return change(ratio)
    if row.get("gate") == "unchecked":
        return muted(f"Unchecked: {row['unchecked']}")
    if verdict == "same" and not ratio:
        return verdict_label("untimed")
    if verdict == "unclear" and row["explanation"] and not row["clock"]:
        return verdict_label("rebuilt")
    size = f" ({ratio - 1:+.1%})".replace("-", "−") if ratio else ""
    return verdict_label(verdict) + muted(size)


def _cause(row: Row) -> str | None:
    return CAUSE_NAMES.get(row["cause"]) if row["verdict"] in ("slower", "faster") else None


# For the rows of a comparison and of an alert.
CHANGE_COLUMNS = (
    PROBLEM,
    BACKEND,
    time_column("Base", "base_us"),
    time_column("Head", "head_us"),
    Column("Change", _verdict, ("ratio", "verdict")),
    number("Usual noise", "noise", plus_minus),
    Column("Cause", _cause, ("cause",)),
    text("Reason", "reason", prose=True),
    text("In the code", "explanation", prose=True),
)
