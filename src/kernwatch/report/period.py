"""The report on a period, such as a week: as a document, and as JSON."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import UTC, date, datetime
from typing import Any

from kernwatch.alerts.notices import mute_sentence
from kernwatch.alerts.period import DatedAlert
from kernwatch.analysis.gate import NO_BASELINE, PASSED, REGRESSION, UNCHECKED, geomean
from kernwatch.history.as_of import AsOf
from kernwatch.history.nights import DeviceNights
from kernwatch.model.alert import Alert
from kernwatch.model.alert_settings import Mute
from kernwatch.model.metric import count_of, format_duration
from kernwatch.model.run import iso
from kernwatch.model.workload import ONLY_TRACKED
from kernwatch.report import suspects
from kernwatch.report.comparison import ComparisonReport
from kernwatch.report.document import (
    Document,
    Line,
    Section,
    Words,
    cells_of,
    change_words,
    note_words,
    plain_lines,
)
from kernwatch.report.links import Parameters, alert_url, page_path, page_url, pinned
from kernwatch.report.markdown import left_out_sentence
from kernwatch.report.style import kind_words
from kernwatch.settings import Settings

MOST_ALERTS = 20
_MOST_DAYS = 14
_HEADINGS = {
    "opened": "Opened",
    "fixed": "Fixed or recovered",
    "accepted": "Accepted",
    "false_alarms": "False alarms",
    "closed": "Closed with no fix",
    "ageing": "Ageing",
}
_ALERT_KEYS = ("id", "kind", "state", "confirmed", "title", "project", "device", "date", "ratio")


@dataclass(frozen=True)
class PeriodReport:
    # In UTC, with no zone. `until` is just after the period.
    since: datetime
    until: datetime
    # By `alerts.period.GROUPS`.
    alerts: dict[str, list[DatedAlert]]
    # Those that opened before its end and still need attention.
    open_count: int
    # The other open ones.
    improvement_count: int
    # Each with what `compare` gives for its sides.
    devices: list[tuple[DeviceNights, ComparisonReport | None]]
    mutes: Sequence[Mute]
    has_owners: bool
    # The scope and the selection, as a link's parameters.
    filters: Parameters
    as_of: AsOf

    @property
    def pins(self) -> dict[str, str]:
        return {"since": _iso(self.since), "until": _iso(self.until)}

    @property
    def has_runs(self) -> bool:
        return any(nights.run_count for nights, _ in self.devices)

    @property
    def gates(self) -> set[str | None]:
        """None for a device with nothing to compare. One that lacks a selection is left out."""
        every = [comparison for _, comparison in self.devices]
        relevant = [own for own in every if not (own and own.rows.empty)] or every
        return {own.gate if own else None for own in relevant}

    @property
    def counts(self) -> dict[str, int]:
        counts = {name: len(own) for name, own in self.alerts.items()}
        missing = sum(len(nights.missing) for nights, _ in self.devices)
        still = {"open": self.open_count, "open_improvements": self.improvement_count}
        return counts | still | {"missing_nights": missing}

    @property
    def summary(self) -> str:
        counts = self.counts
        moved = [count_of(counts["opened"], "alert") + " opened"]
        closed = (name for name in ("fixed", "accepted", "closed") if counts[name])
        moved += [f"{counts[name]:,} {_HEADINGS[name].lower()}" for name in closed]
        moved += [count_of(counts["false_alarms"], "false alarm")] * bool(counts["false_alarms"])
        parts = ["no runs in this period"] * (not self.has_runs)
        if counts["opened"] or len(moved) > 1:
            parts.append(", ".join(moved))
        elif self.has_runs:
            compared = any(comparison for _, comparison in self.devices)
            parts.append("no alert opened" if compared else "no baseline yet")
        ageing = f", {counts['ageing']:,} of them ageing" * bool(counts["ageing"])
        parts += [f"{counts['open']:,} still open{ageing}"] * bool(counts["open"])
        if count := self.improvement_count:
            parts.append(count_of(count, "open improvement") + " besides" * bool(counts["open"]))
        if REGRESSION in self.gates and not counts["open"]:
            parts.append("the net change has a regression")
        if not self.gates.isdisjoint((UNCHECKED, NO_BASELINE)):
            parts.append("the net change is not fully checked")
        if counts["missing_nights"]:
            parts.append(f"{count_of(counts['missing_nights'], 'night')} missing")
        line = "; ".join(parts)
        return line[0].upper() + line[1:]


def period_record(report: PeriodReport, *, settings: Settings) -> dict[str, Any]:
    def alert_record(dated: DatedAlert) -> dict[str, Any]:
        alert = dated.alert
        return {key: getattr(alert, key) for key in _ALERT_KEYS} | {
            "time": _iso(dated.time),
            "remark": dated.remark or None,
            "owner": alert.owner or None,
            "assignee": alert.assignee or None,
            "by": (dated.decision and dated.decision.by) or None,
            "note": alert.note or None,
            "link": alert.link or None,
            "suspects": suspects.suspect_records(alert),
            "url": alert_url(alert, settings=settings),
        }

    return {
        **report.pins,
        "summary": report.summary,
        "url": page_url(
            "report", {**report.filters, **report.pins, **pinned(report.as_of)}, settings=settings
        ),
        "counts": report.counts,
        **{name: list(map(alert_record, own)) for name, own in report.alerts.items()},
        "devices": [_device_record(*own) for own in report.devices],
        "mutes": [
            {"kernels": list(mute.kernels), "reason": mute.reason or None}
            | {"until": mute.until and str(mute.until), "ended": mute.has_ended}
            for mute in report.mutes
        ],
    }


def _device_record(nights: DeviceNights, comparison: ComparisonReport | None) -> dict[str, Any]:
    keys = ("base", "head", "verdict", "gate", "geomean_ratio", "compared", "left_out", "url")
    change = comparison and {key: getattr(comparison, key) for key in keys} | {
        "families": _net_changes(comparison, "family"),
        "backends": _net_changes(comparison, "backend"),
        "workloads": list(map(vars, comparison.workloads)),
    }
    return vars(nights.scope) | {
        "runs": nights.run_count,
        "newest_run": _iso(nights.newest_run),
        "missing_nights": list(map(str, nights.missing)),
        "partial_nights": list(map(str, nights.partial)),
        "net_change": change,
    }


def _net_changes(comparison: ComparisonReport, key: str) -> list[dict[str, Any]]:
    rows = comparison.rows.assign(family=[record.family for record in comparison.rows["record"]])
    return [
        {"name": name, "geomean_ratio": geomean(own), "compared": int((own["ratio"] > 0).sum())}
        | {word: int((own["verdict"] == word).sum()) for word in ("slower", "faster", "broken")}
        for name, own in rows.groupby(key)
    ]


def period_document(report: PeriodReport) -> Document:
    scopes = [nights.scope for nights, _ in report.devices]
    places = dict.fromkeys(f"{scope.project} {scope.branch}" for scope in scopes)
    chosen = (
        f"{name} {own if isinstance(own, str) else ', '.join(own)}"
        for name, own in report.filters.items()
        if own and name not in ("project", "branch")
    )
    length = format_duration((report.until - report.since).total_seconds())
    period = f"{length}, {report.since:%Y-%m-%d %H:%M} to {report.until:%Y-%m-%d %H:%M} UTC"
    sections = [_alert_section(report, name) for name in _HEADINGS if report.alerts[name]]
    sections += [own for device in report.devices for own in _net_sections(report, *device)]
    sections.append(Section("Missing nights", list(_gaps(report))))
    if report.mutes:
        sections.append(Section("Mutes", plain_lines(*map(mute_sentence, report.mutes))))
    mood = "good" if report.gates == {PASSED} and not report.counts["missing_nights"] else "unknown"
    mood = "bad" if report.open_count or REGRESSION in report.gates else mood
    subject = " · ".join(filter(None, [", ".join(places), *chosen, period]))
    return Document(report.summary, subject, mood, sections, report.as_of)


def _alert_section(report: PeriodReport, name: str) -> Section:
    every, is_open = report.alerts[name], name in ("opened", "ageing")
    several = len(report.devices) > 1
    rows = []
    for dated in every[:MOST_ALERTS]:
        alert, age = dated.alert, (report.until - dated.time).total_seconds()
        when = {"Open for": format_duration(age)} if name == "ageing" else {}
        row = {
            "<Alert": Words(alert.title, page_path("alerts", {"id": alert.id})),
            "Id": Words(alert.id, style="code"),
            "Kind": "{} {}".format(*kind_words(alert)),
            "Device": alert.device * several,
            **(when or {"Date": f"{dated.time:%Y-%m-%d}"}),
            "State": _state(dated),
            "Owner": ", ".join(alert.owners) or "unowned" * report.has_owners,
            "Assignee": alert.assignee,
            "<Suspects": _suspects(alert) * is_open,
            "<Note": note_words(alert.note, alert.link),
        }
        rows.append(cells_of(row))
    rest = len(every) - len(rows)
    closing = f"And {count_of(rest, 'more alert')}, which the JSON lists." * bool(rest)
    about = "These opened before the period, and are still open." * (name == "ageing")
    heading = f"{_HEADINGS[name]}: {len(every):,}"
    return Section(heading, plain_lines(about, style="muted"), rows, closing)


def _state(dated: DatedAlert) -> str:
    alert, by = dated.alert, dated.decision and dated.decision.by
    state = alert.state.replace("_", " ") + f" by {by}" * bool(by)
    if dated.remark:
        return dated.remark
    return state + ", unconfirmed" * (not alert.confirmed and not dated.decision)


def _suspects(alert: Alert) -> str:
    if alert.suspect_count == len(alert.suspects) == 1 and (only := alert.suspects[0]).subject:
        return only.subject + f", by {only.author}" * bool(only.author)
    return suspects.authors(alert)


def _net_sections(
    report: PeriodReport, nights: DeviceNights, comparison: ComparisonReport | None
) -> Iterator[Section]:
    heading = f"Net change on {_place(report, nights)}"
    if comparison is None:
        why = f"No new commit or run. The newest run is of {nights.newest_run:%Y-%m-%d}."
        why = "Only one run, so there is nothing to compare." if nights.run_count == 1 else why
        yield Section(heading, plain_lines(why))
        return
    sides = f"{comparison.base_label} → {comparison.head_label}"
    parameters = {**report.filters, "owner": None, **comparison.pins}
    link = Words(sides, page_path("compare", parameters), style="code")
    rows = [
        {
            "Family or backend": f"{own['name']} {key}",
            ">Geomean": change_words(
                ratio := own["geomean_ratio"],
                is_clear=bool(ratio and own["slower" if ratio > 1 else "faster"]),
            ),
            ">Kernels": f"{own['compared']:,}",
            **{
                f">{word.capitalize()}": f"{own[word]:,}" * bool(own[word])
                for word in ("slower", "faster", "broken")
            },
        }
        for key in ("family", "backend")
        for own in _net_changes(comparison, key)
    ]
    lines: list[Line] = [[Words(comparison.verdict), link]]
    lines += plain_lines(*comparison.unfinished, left_out_sentence(comparison), style="muted")
    yield Section(heading, lines, list(map(cells_of, rows)))
    if comparison.workloads:
        sentences = (f"{own.sentence}." for own in comparison.workloads)
        yield Section("", plain_lines(*sentences), closing=ONLY_TRACKED)


def _place(report: PeriodReport, nights: DeviceNights) -> str:
    scope = nights.scope
    lines = {(own.scope.project, own.scope.branch) for own, _ in report.devices}
    return f"{scope.device}" + f" ({scope.project} {scope.branch})" * (len(lines) > 1)


def _gaps(report: PeriodReport) -> Iterator[Line]:
    sentences = []
    for nights, _ in report.devices:
        place = _place(report, nights)
        if nights.missing:
            count = count_of(len(nights.missing), "night")
            sentences.append(f"{place} has no results for {count}: {_days(nights.missing)}.")
        elif not nights.run_count:
            newest = f"{nights.newest_run:%Y-%m-%d %H:%M} UTC"
            sentences.append(f"{place} has no run in this period. Its newest is of {newest}.")
        elif not nights.has_schedule:
            sentences.append(f"{place} has run too seldom to tell which nights it is due.")
        if nights.partial:
            sentences.append(f"{place} has only partial runs on {_days(nights.partial)}.")
    yield from plain_lines(*sentences or ["None." if report.devices else "There are no runs."])


def _days(days: list[date]) -> str:
    if len(days) > 2 and (days[-1] - days[0]).days == len(days) - 1:
        return f"{days[0]} to {days[-1]}"
    more = f" and {len(days) - _MOST_DAYS:,} more" * (len(days) > _MOST_DAYS)
    return ", ".join(map(str, days[:_MOST_DAYS])) + more


def _iso(time: datetime) -> str:
    return iso(time.replace(tzinfo=UTC, microsecond=0))
