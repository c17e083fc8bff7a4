"""Comparisons and alerts as GitHub's Markdown, for a pull request's comment."""

import html
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any
from urllib.parse import quote

import pandas as pd

from kernwatch.history.as_of import AsOf
from kernwatch.model.alert import Alert
from kernwatch.model.commit import Commit
from kernwatch.model.kernel import DEFAULT_VARIANT
from kernwatch.model.metric import count_of
from kernwatch.model.workload import ONLY_TRACKED, WorkloadChange
from kernwatch.report import cells, suspects
from kernwatch.report.comparison import ComparisonReport
from kernwatch.report.links import alert_url, narrowed, reproduce_alert
from kernwatch.report.records import to_records
from kernwatch.report.release import Standing, side_labels
from kernwatch.settings import Settings

MAX_COMMENT = 65_536
# Leaves room for whatever is posted with it.
_BUDGET = MAX_COMMENT - 2_000
_MAX_FINDINGS, _MAX_NOTES, _MAX_TEXT, _MAX_URL = 10, 10, 300, 2_000
_MAX_NOT_RUN = _MAX_SUSPECTS = 20
# More than fit.
_MAX_ROWS = 3_000
_SIGNS = {"worse": "◆ ", "slower": "▲ ", "faster": "▼ ", "broken": "✖ "}
_TIME_HEADINGS = ("Base", "Head", "Change", "Noise", "95% interval", "Threshold")
_MARKUP = re.compile(r"([\\`*_\[\]|~$!])")
# GitHub finds mentions, references, emoji and addresses after it has read the escapes.
_TRIGGERS = re.compile(r"(@|#|:(?=\S)|www(?=\.)|GH(?=-))", re.IGNORECASE)


def inert(text: object) -> str:
    """One line that shows as typed: no markup, no link, and no mention of anyone."""
    line = "".join(char for char in " ".join(str(text).split()) if char.isprintable())
    if len(line) > _MAX_TEXT:
        line = f"{line[:_MAX_TEXT]}…"
    line = _TRIGGERS.sub("\\1\N{ZERO WIDTH SPACE}", line)
    return _MARKUP.sub(r"\\\1", html.escape(line, quote=False))


def comparison_markdown(comparison: ComparisonReport) -> str:
    """The verdict, then what fails the gate, and the rest folded. Mild rows are cut to fit."""
    rows, several = comparison.rows, comparison.rows["device"].nunique() > 1
    base, head = map(inert, side_labels(comparison))
    sides = f"Head {head}" + f" against base {base}" * bool(base)
    lines = [f"### {inert(comparison.verdict)}", "", f"{sides} · {_link(comparison.url)}", ""]
    lines += [*_standings(comparison), *_workloads(comparison.workloads)]
    failing = set(rows.loc[rows["regression"], "finding"])
    numbers = range(len(comparison.findings))
    lines += _findings(comparison, [number for number in numbers if number in failing], several)
    lines += _metric_findings(comparison, several)
    lines += _notes(comparison.caveats, "> ")
    rest = _findings(comparison, [number for number in numbers if number not in failing], several)
    notes = [note for note in comparison.notes if note not in comparison.caveats]
    rest += _notes([left_out_sentence(comparison), *notes], "")
    # A pull request may run a small part of the nightly suite. The verdict counts the rest.
    not_run = rows["head_status"] == "not_run"
    rows = rows[comparison.notable & ~(not_run & (not_run.sum() > _MAX_NOT_RUN))]
    return _with_fold(lines, rest, rows, several, comparison.url)


def unmeasured_markdown(commit: str) -> str:
    return f"### Not measured: there is no run of {commit[:12]}.\n\nThe workflow's log says why.\n"


def alert_markdown(
    alert: Alert, kernels: pd.DataFrame, as_of: AsOf | None = None, *, settings: Settings
) -> str:
    """`kernels` are the alert's rows of `alert_kernels`."""
    url = alert_url(alert, as_of, settings=settings)
    facts = " · ".join([*_facts(alert, alert.state), *map(inert, suspects.people(alert))])
    lines = [f"### {inert(alert.title)}", "", f"{facts} · {_link(url)}", ""]
    lines += _workloads(alert.workloads)
    lines += _fitting((f"- {inert(line)}" for line in alert.evidence), _BUDGET // 3)
    lines += [*_suspects(alert, _MAX_SUSPECTS), *_reproducer(kernels)]
    return _with_fold([*lines, ""], [], kernels, False, url)


def issue_markdown(
    alert: Alert, kernels: pd.DataFrame, most_suspects: int, most_kernels: int, most_sentences: int
) -> str:
    """An issue may be public, so it has no link to the dashboard, and no note."""
    lines = [inert(alert.title), "", " · ".join(_facts(alert, f"{alert.project} {alert.branch}"))]
    if records := to_records(kernels.head(most_kernels)):
        headings = [name for name in _headings(records) if name not in ("Verdict", "Cause")]
        rows = (_line(_cells(row, False)[name] for name in headings) for row in records)
        lines += ["", _line(headings), "|---" * len(headings) + "|", *rows]
        if rest := len(kernels) - len(records):
            lines += ["", f"And {count_of(rest, 'more kernel')}."]
    sentences = [*(own.sentence for own in alert.workloads[:1]), *alert.evidence]
    sentences = [line for line in sentences if line != alert.remark][:most_sentences]
    lines += [*[""] * bool(sentences), *(f"- {inert(line)}" for line in sentences)]
    lines += [*_suspects(alert, most_suspects), *_reproducer(kernels)]
    return "\n".join([*lines, "", f"From the kernwatch alert {alert.id}.", ""])


def _facts(alert: Alert, more: str) -> list[str]:
    sure = "confirmed" if alert.confirmed else "unconfirmed"
    facts = [f"{alert.base_commit[:12]}..{alert.commit[:12]}", alert.device, more, sure]
    return [*map(inert, facts), f"cause: {alert.cause}"]


def _suspects(alert: Alert, most: int) -> list[str]:
    if not alert.suspects:
        return []
    own = zip(alert.suspects[:most], suspects.suspect_records(alert), strict=False)
    lines = list(_fitting((_suspect(*pair) for pair in own), _BUDGET // 4))
    if rest := inert(suspects.left_out(alert, len(lines))):
        url = suspects.range_url(alert)
        lines += ["", f"{rest} {_link(url, 'The whole range')}." if url else rest]
    return ["", f"**{suspects.heading(alert)}**", "", *lines]


def _suspect(commit: Commit, record: dict[str, Any]) -> str:
    name, pull = f"`{commit.commit[:8]}`", record["pull_request_url"] or ""
    parts = [_link(record["url"], name) if record["url"] else name]
    parts += [inert(suspects.bare_subject(commit)), inert(commit.author)]
    if commit.pull_request:
        # Any other link to a pull request would put a mention on its page.
        quiet = pull.replace("https://github.com/", "https://redirect.github.com/", 1)
        words = f"PR {commit.pull_request}"
        parts.append(_link(quiet, words) if quiet != pull else words)
    return f"- {' · '.join(filter(None, parts))}"


def _reproducer(kernels: pd.DataFrame) -> list[str]:
    if (command := reproduce_alert(kernels)) and len(command) < _MAX_URL and command.isprintable():
        return ["", "To run the worst kernel again:", "", f"    {command}"]
    return []


def left_out_sentence(comparison: ComparisonReport) -> str:
    if comparison.rows["clock"].isna().all():
        return ""
    counts = ", ".join(f"{count:,} {why}" for why, count in comparison.left_out.items())
    return counts and f"Left out of the geomean: {counts}."


def _link(url: str, text: str = "open in kernwatch") -> str:
    """Comparisons of files have no page."""
    if not url or len(url) > _MAX_URL:
        return "`--format csv` lists every kernel"
    return f"[{text}]({quote(url, safe=':/?&=%+#')})"


def _workloads(changes: Sequence[WorkloadChange]) -> list[str]:
    lines = (f"- {inert(line)}" for line in cells.workload_sentences(changes))
    return ["**Workloads**", "", *lines, "", ONLY_TRACKED, ""] if changes else []


def _standings(comparison: ComparisonReport) -> list[str]:
    def line(own: Standing) -> str:
        name = _link(own.url, f"`{own.alert}`") if own.url else own.alert
        return " ".join(filter(None, [f"- **{own.heading}**", own.lead, name, inert(own.details)]))

    lines = list(_fitting(map(line, comparison.standings[: 2 * _MAX_FINDINGS]), _BUDGET // 8))
    if more := len(comparison.standings) - len(lines):
        lines.append(f"- And {count_of(more, 'more alert')}.")
    return lines + [""] * bool(lines)


def _findings(comparison: ComparisonReport, numbers: list[int], with_device: bool) -> list[str]:
    blocks = (_finding(comparison, number, with_device) for number in numbers[:_MAX_FINDINGS])
    lines = list(_fitting(blocks, _BUDGET // 5))
    if more := len(numbers) - len(lines):
        lines.append(f"- And {count_of(more, 'smaller group')}.")
    return lines + [""] * bool(lines)


def _finding(comparison: ComparisonReport, number: int, with_device: bool) -> str:
    finding, rows = comparison.findings[number], comparison.rows
    where = f" on {inert(finding.device)}" if with_device else ""
    title = f"{_SIGNS.get(finding.verdict, '')}**{inert(finding.title)}**{where}"
    line = f"- {title} ({comparison.cause_words(number)})"
    if comparison.url:
        own = rows[rows["finding"] == number]
        filters = {name: own[name].unique().tolist() for name in ("backend", "op")}
        if with_device and comparison.kind == "commits":
            filters["device"] = [finding.device]
        url = narrowed(comparison.url, {**filters, "verdict": finding.verdict})
        line += f" · {_link(url, 'see them')}"
    return f"{line}<br>{' '.join(map(inert, finding.evidence))}".removesuffix("<br>")


def _metric_findings(comparison: ComparisonReport, with_device: bool) -> list[str]:
    lines = []
    for finding, fails in comparison.metric_findings[:_MAX_FINDINGS]:
        title = f"**{inert(finding.title)}**" if fails else inert(finding.title)
        where = f" on {inert(finding.device)}" if with_device else ""
        line = f"- {_SIGNS[finding.verdict]}{title}{where} ({cells.gate_words(fails)})"
        if comparison.url:
            url = narrowed(comparison.url, {"metric": finding.metric_name})
            line += f" · {_link(url, 'see them')}"
        lines.append(line + f"<br>{' '.join(map(inert, finding.evidence))}" * fails)
    lines = list(_fitting(lines, _BUDGET // 10))
    if more := len(comparison.metric_findings) - len(lines):
        lines.append(f"- And {count_of(more, 'more group')}.")
    return ["**Other metrics**", "", *lines, ""] if lines else []


def _notes(notes: list[str], lead: str) -> list[str]:
    lines = (f"{lead}{inert(note)}\n" for note in list(filter(None, notes))[:_MAX_NOTES])
    return list(_fitting(lines, _BUDGET // 10))


def _fitting(lines: Iterable[str], room: int) -> Iterator[str]:
    """The first lines that fit. Bytes are counted, which are never fewer than characters."""
    for line in lines:
        room -= len(line.encode()) + 1
        if room < 0:
            return
        yield line


def _with_fold(
    lines: list[str], folded: list[str], rows: pd.DataFrame, with_device: bool, url: str
) -> str:
    if len(rows):
        records = to_records(rows.head(_MAX_ROWS))
        headings = _headings(records)
        aligned = "|".join("--:" if heading in _TIME_HEADINGS else "---" for heading in headings)
        folded = [*folded, _line(headings), f"|{aligned}|"]
        room = _BUDGET - len("\n".join([*lines, *folded]).encode()) - 3 * _MAX_URL
        texts = (_cells(row, with_device) for row in records)
        table = list(_fitting((_line(own[name] for name in headings) for own in texts), room))
        folded += [*table, ""]
        if cut := len(rows) - len(table):
            folded += [f"{count_of(cut, 'milder row')} cut to fit a comment: {_link(url)}.", ""]
    if folded:
        label = f"Details of {count_of(len(rows), 'kernel')}" if len(rows) else "Details"
        lines = [*lines, f"<details><summary>{label}</summary>", "", *folded, "</details>"]
    return "\n".join(lines).rstrip() + "\n"


def _headings(rows: list[dict[str, Any]]) -> list[str]:
    """Runs that only built get no columns for times."""
    remarks = ["Remark"] * any(map(cells.remark_text, rows))
    if any(map(cells.is_of_metric, rows)):
        spread = "Threshold"
    elif all(row["clock"] is None for row in rows):
        return ["Kernel", "Verdict", "What changed", *remarks]
    else:
        spread = "95% interval" if any(map(cells.interval_text, rows)) else "Noise"
    code = ["In the code"] * any(row["explanation"] for row in rows)
    return ["Kernel", "Base", "Head", "Change", spread, "Verdict", "Cause", *code, *remarks]


def _code(text: str) -> str:
    """An id from a run file may hold what would end the code, the cell or the row."""
    return f"`{text}`" if re.fullmatch(r"[\w.=+-]+", text) else inert(text)


def _line(cells: Iterable[str]) -> str:
    return f"| {' | '.join(cells)} |"


def _cells(row: cells.Row, with_device: bool) -> dict[str, str]:
    names = [row["backend"], *[row["variant"]] * (row["variant"] != DEFAULT_VARIANT)]
    names += [row["device"]] * with_device
    reason, code = (inert(row[name] or "") for name in ("reason", "explanation"))
    verdict: str = row["verdict"]
    sign = _SIGNS.get(verdict, "")
    only_built = row["clock"] is None and not cells.is_of_metric(row)
    words = {"worse": "worse code", "unclear": "new code"} if only_built else {}
    if row.get("gate") == "unchecked":
        words = {verdict: "unchecked"}
    elif own := cells.metric_verdict(row):
        words, sign = {verdict: inert(own)}, sign if cells.is_of_metric(row) else _SIGNS["slower"]
    return {
        "Kernel": " ".join([_code(row["problem"]), *map(inert, names)]),
        "Base": inert(cells.side_text(row, "base")),
        "Head": inert(cells.side_text(row, "head")),
        "Change": inert(cells.change_text(row)) or reason,
        "Noise": cells.noise_text(row),
        "95% interval": cells.interval_text(row),
        "Threshold": inert(cells.threshold_text(row)),
        "Verdict": sign + words.get(verdict, verdict),
        "Cause": row["cause"] if verdict in _SIGNS else "",
        "In the code": code,
        "What changed": reason or code,
        "Remark": inert(cells.remark_text(row)),
    }
