"""From a file's rows to runs: their project, commit, branch, date and device, and their results.

A flag comes first, then what the file states, then the names of the file and its folders.
"""

import contextlib
import re
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from typing import Any, Literal

from kernwatch.errors import InputError
from kernwatch.formats.foreign.checks import checked
from kernwatch.formats.foreign.devices import ceilings, device_in, usual_device
from kernwatch.formats.foreign.sheet import Hints, MissingFlagError, Row, Sheet, Stated
from kernwatch.formats.records import add_problem
from kernwatch.model.kernel import DEFAULT_VARIANT, digest
from kernwatch.model.problem import ProblemRecord
from kernwatch.model.run import (
    DEFAULT_BRANCH,
    DEFAULT_PROJECT,
    Measurement,
    Revision,
    Run,
    RunData,
    is_future,
    is_now,
    iso,
    now,
    parse_commit,
    parse_date,
    parse_new_date,
)

UNKNOWN_DEVICE = "unknown device"
_LABELS = ("project", "commit", "branch", "date", "device")
_ABOUT_ROWS = ("backend", "problem", "dtype", "head_dim", "causal", "equal_seqlens", "unit")
_NIGHT = re.compile(
    r"\d{4}-?\d\d-?\d\d\.sha_([0-9a-f]{4,64})\.timestamp_(\d{13}|\d{1,10})(?!\d)", re.I
)
_COMMIT = re.compile(
    r"(?:(?:@|(?<![a-z])(?:sha|commit)[_-])([0-9a-f]{7,64})|(?<![a-z0-9])([0-9a-f]{40}))(?![a-z0-9])",
    re.I,
)


@dataclass(frozen=True)
class Labelled:
    """A run of kernwatch's has its id. Another tool's results have none until they are stored.

    A project or branch that neither a flag nor the file gives is empty.
    """

    data: RunData
    rows: list[Row] = field(default_factory=list)
    dated: bool = True
    # Where a run is from, if that is a store's own record of it.
    copied_from: Literal["journal", "export"] | None = None


def label(sheet: Sheet, path: str, near: str, any_commit: str | None = None) -> list[Labelled]:
    """`near` is the end of `path`: the part whose names are taken to describe this file.

    `any_commit` stands in where a file that is only looked at names none.
    """
    _account_for_flags(sheet)
    groups: dict[Stated, list[Row]] = {}
    for row in sheet.rows:
        groups.setdefault(row.stated or sheet.stated, []).append(row)
    _require_one_each(sheet.hints, [*groups, *map(_stated_by, sheet.runs)])
    named = _from_names(path, near) if groups else Stated()
    source: Literal["export"] | None = "export" if sheet.is_export else None
    return [
        *(Labelled(_relabelled(sheet, data), copied_from=source) for data in sheet.runs),
        *(_labelled(sheet, rows, stated, named, any_commit) for stated, rows in groups.items()),
    ]


def _account_for_flags(sheet: Sheet) -> None:
    """No flag is silently ignored."""
    backends = {result.backend for data in sheet.runs for result in data.measurements}
    if sheet.hints.lenient or backends == {sheet.hints.backend}:
        sheet.used.add("backend")
    for name in _ABOUT_ROWS:
        if getattr(sheet.hints, name) and name not in sheet.used:
            if sheet.runs:
                raise InputError(
                    f"{_flag(name)} cannot relabel a run of kernwatch's, whose rows say that "
                    "themselves. Import it without that flag."
                )
            sheet.assume(
                f"{_flag(name)} is not used: the file states that itself, or has no use for it."
            )


def _flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def _stated_by(data: RunData) -> Stated:
    """The runs of one commit may all take one --date, so the commit stands in for the date."""
    revision = data.run.revision
    return Stated(
        "", revision.project, revision.commit, revision.branch, revision.commit, data.run.device
    )


def _require_one_each(hints: Hints, stated: list[Stated]) -> None:
    for name in _LABELS:
        if getattr(hints, name) and len({getattr(one, name) for one in stated} - {None}) > 1:
            if hints.lenient:
                continue
            raise InputError(
                f"--{name} would give one {name} to runs that have several. Leave the flag out."
            )


def _from_names(path: str, near: str) -> Stated:
    named = night_in(path) or Stated(commit=commit_in(near), date=date_in(near))
    return named._replace(device=device_in(near))


def commit_in(path: str) -> str | None:
    """`results@709e3fdbf.csv`, `sha_709e3fd` or a whole SHA; the innermost counts."""
    found = _COMMIT.findall(path)
    return parse_commit("".join(found[-1])) if found else None


def date_in(path: str) -> str | None:
    for day in reversed(re.findall(r"(?<!\d)20\d\d-\d\d-\d\d(?!\d)", path, re.ASCII)):
        with contextlib.suppress(InputError):
            return parse_date(day)
    return None


def night_in(path: str) -> Stated | None:
    """From the innermost folder or archive that is named `DATE.sha_SHA.timestamp_EPOCH`."""
    if not (found := _NIGHT.findall(path)):
        return None
    commit, epoch = found[-1]
    seconds = int(epoch) // (1000 if len(epoch) > 10 else 1)
    return Stated(commit=parse_commit(commit), date=iso(datetime.fromtimestamp(seconds, UTC)))


def _chosen(sheet: Sheet, name: str, stated: Stated, named: Stated) -> str | None:
    flag, own, by_name = (getattr(source, name) for source in (sheet.hints, stated, named))
    if name == "device":
        flag, own = flag and usual_device(flag), own and usual_device(own)
    if sheet.hints.lenient and own:
        return str(own)
    other = own or by_name
    if name == "commit" and flag and other and other.startswith(flag):
        return str(other)
    if flag and other and not flag.startswith(other):
        sheet.assume(f"The {name} is {flag}, by --{name}; the file or its name says {other}.")
    if not flag and not own and by_name:
        sheet.assume(f"The {name} is the one in the name of the file or its folder.")
    return flag or other or None


def _labelled(
    sheet: Sheet, rows: list[Row], stated: Stated, named: Stated, any_commit: str | None
) -> Labelled:
    project, commit, branch, date, device = (_chosen(sheet, n, stated, named) for n in _LABELS)
    commit, date = commit or any_commit, None if is_now(date) else date
    if sheet.hints.lenient:
        project, branch = project or DEFAULT_PROJECT, branch or DEFAULT_BRANCH
        device = device or UNKNOWN_DEVICE
    if not commit or not device:
        lacking = {"--commit SHA": commit, "--device NAME, such as --device MI300X": device}
        flags = " and ".join(flag for flag, value in lacking.items() if not value)
        what = " or ".join(["its commit"] * (not commit) + ["its device"] * (not device))
        nights = " For several nights, name each folder DATE.sha_SHA.timestamp_EPOCH." * (
            not commit
        )
        raise MissingFlagError(f"Neither the file nor its name gives {what}. Give {flags}.{nights}")
    if device != UNKNOWN_DEVICE and not ceilings(device) and any(row.problem.flops for row in rows):
        sheet.assume(f"The peaks of {device} are not known, so no time is checked against them.")
    # A date that the tool wrote is when it measured, which says less of the commit's place.
    placed = date and (date != stated.date or rows[0].stated is not None)
    moment = date or now()
    revision = Revision(
        project=project or "",
        branch=branch or "",
        commit=commit,
        commit_date=moment,
        order_source="date" if placed else "measured",
    )
    run = Run(
        id="",
        kind="imported",
        revision=revision,
        device=device,
        date=moment,
        started=moment,
        origin=sheet.name,
    )
    rows = [checked(row, device) for row in rows]
    data = RunData(run, to_results(rows, stated.clock), finished=moment, complete=True)
    for row in rows:
        if isinstance(row.problem, ProblemRecord):
            add_problem(data.problems, row.problem)
    return Labelled(data, rows, dated=date is not None)


def _relabelled(sheet: Sheet, data: RunData) -> RunData:
    """Under other labels it is another run, with an id of its own."""
    hints, run = sheet.hints, data.run
    if hints.lenient:
        return data
    revision = run.revision
    if hints.commit and not revision.commit.startswith(hints.commit):
        revision = replace(
            revision,
            commit=hints.commit,
            commit_date=run.date,
            order_source="measured",
            ancestors=[],
            git_tags={},
            log=[],
        )
    if date := hints.date and parse_new_date(hints.date):
        source = "measured" if is_now(hints.date) else "date"
        revision = replace(revision, commit_date=date, order_source=source)
        if is_future(run.started):  # Its machine's clock was wrong.
            run = replace(run, started=date)
            data = replace(data, finished=data.finished and date)
    revision = replace(
        revision, project=hints.project or revision.project, branch=hints.branch or revision.branch
    )
    device = usual_device(hints.device) if hints.device else run.device
    changed = replace(run, revision=revision, device=device, date=date or run.date)
    if changed == run:
        return data
    mark = digest(revision.project, revision.commit, revision.branch, device, hints.date)[:4]
    sheet.assume("The flags relabel its runs, which are stored under new ids.")
    changed = replace(changed, id=f"{run.id}-{mark}", group=run.group and f"{run.group}-{mark}")
    return replace(data, run=changed)


class _Sparse(Measurement):
    """A result that holds only the fields that are set, and reads the others from its class.

    An imported row sets a third of them. Setting, storing and journaling all would double the
    time of an import.
    """

    samples_us: list[float] = []  # noqa: RUF012
    device_kernels: list[str] = []  # noqa: RUF012
    toolchain: dict[str, str] = {}  # noqa: RUF012
    metrics: dict[str, float] = {}  # noqa: RUF012

    def __init__(self, values: dict[str, Any]) -> None:
        object.__setattr__(self, "__dict__", values)


def to_results(rows: Sequence[Row], clock: str) -> list[Measurement]:
    """One result for each kernel, from checked rows."""
    keys = [row.key for row in rows]
    if len(set(keys)) == len(keys):
        return [_result(row, clock) for row in rows]
    kernels: dict[tuple[str, str, str], list[Row]] = {}
    for key, row in zip(keys, rows, strict=True):
        kernels.setdefault(key, []).append(row)
    return [
        _result(repeats[0], clock) if len(repeats) == 1 else _joined(repeats, clock)
        for repeats in kernels.values()
    ]


def _result(row: Row, clock: str) -> Measurement:
    values = {
        "problem": row.problem.id,
        "backend": row.backend,
        "tags": list(row.tags),
        "status": row.status,
        "clock": clock,
        "time_us": row.time_us,
    }
    if row.variant != DEFAULT_VARIANT:
        values["variant"] = row.variant
    if row.code_hash:
        values["code_hash"] = row.code_hash
    if row.reason or row.suspect:
        values |= {"reason": row.reason, "suspect": row.suspect}
    return _Sparse(values)


def _joined(repeats: list[Row], clock: str) -> Measurement:
    """The median, less suspect repeats. A wrong output in any repeat makes the kernel wrong."""
    timed = [row for row in repeats if row.status == "ok"]
    wrong = [row for row in repeats if row.status == "wrong"]
    counted = wrong or [row for row in timed if not row.suspect] or timed or repeats
    samples = [row.time_us for row in counted if row.time_us is not None]
    note = None
    if len(counted) < len(repeats):
        lines = {row.line for row in counted}
        other = next((row for row in repeats if row.line not in lines), repeats[0])
        why = other.suspect or other.reason or "another repeat's output was wrong"
        note = f"{len(repeats) - len(counted)} of {len(repeats)} repeats are left out: {why}"
    row = counted[0]._replace(
        tags=tuple(sorted({tag for row in repeats for tag in row.tags})),
        time_us=statistics.median(samples) if samples else None,
    )
    return _Sparse(vars(_result(row, clock)) | {"samples_us": samples, "note": note})
