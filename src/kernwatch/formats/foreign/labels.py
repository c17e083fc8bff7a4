"""Whose results these are: the project, commit, branch, date and device of a file's rows.

A flag comes first, then what the file states, then the names of the file and its folders.
"""

from dataclasses import dataclass, field, replace

from kernwatch.errors import InputError
from kernwatch.formats.foreign import sheet as names
from kernwatch.formats.foreign.doubt import ceilings, checked, to_results
from kernwatch.formats.foreign.sheet import Hints, MissingFlagError, Row, Sheet, Stated
from kernwatch.model.kernel import digest
from kernwatch.model.run import DEFAULT_BRANCH, DEFAULT_PROJECT, Revision, Run, RunData, now

UNKNOWN_DEVICE = "unknown device"
_LABELS = ("project", "commit", "branch", "date", "device")
_ABOUT_ROWS = ("backend", "problem", "dtype", "head_dim", "causal", "equal_seqlens", "unit")


@dataclass(frozen=True)
class Defaults:
    """What stands where neither a flag nor the file says."""

    project: str = DEFAULT_PROJECT
    branch: str = DEFAULT_BRANCH
    commit: str | None = None


@dataclass(frozen=True)
class Labelled:
    """A run of kernwatch's has its id. Another tool's results have none until they are stored."""

    data: RunData
    rows: list[Row] = field(default_factory=list)
    dated: bool = True


def label(sheet: Sheet, path: str, near: str, defaults: Defaults) -> list[Labelled]:
    """`near` is the end of `path`: the part whose names are taken to speak of this file."""
    _account_for_flags(sheet)
    groups: dict[Stated, list[Row]] = {}
    for row in sheet.rows:
        groups.setdefault(row.stated or sheet.stated, []).append(row)
    _require_one_each(sheet.hints, [*groups, *map(_stated_by, sheet.runs)])
    named = _from_names(path, near) if groups else Stated()
    return [
        *(Labelled(_relabelled(sheet, data)) for data in sheet.runs),
        *(_labelled(sheet, rows, stated, named, defaults) for stated, rows in groups.items()),
    ]


def _account_for_flags(sheet: Sheet) -> None:
    """No flag is passed over in silence."""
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
            sheet.assume(f"{_flag(name)} does not apply to this kind of file.")


def _flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def _stated_by(data: RunData) -> Stated:
    """The runs of one commit may all take one --date, so theirs is not held against it."""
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
    night = names.night_in(path)
    return Stated(
        commit=night.commit if night else names.commit_in(near),
        date=night.date if night else names.date_in(near),
        device=names.device_in(near),
    )


def _chosen(sheet: Sheet, name: str, stated: Stated, named: Stated) -> str | None:
    flag, own, by_name = (getattr(source, name) for source in (sheet.hints, stated, named))
    if name == "device":
        flag, own = flag and names.usual_device(flag), own and names.usual_device(own)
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
    sheet: Sheet, rows: list[Row], stated: Stated, named: Stated, defaults: Defaults
) -> Labelled:
    project, commit, branch, date, device = (_chosen(sheet, n, stated, named) for n in _LABELS)
    commit = commit or defaults.commit
    if sheet.hints.lenient:
        device = device or UNKNOWN_DEVICE
    if not commit or not device:
        lacking = {"--commit SHA": commit, "--device NAME, such as --device MI300X": device}
        flags = " and ".join(flag for flag, value in lacking.items() if not value)
        what = " or ".join(["its commit"] * (not commit) + ["its device"] * (not device))
        nights = " For several nights, name each folder DATE.sha_SHA.timestamp_EPOCH." * (
            not commit
        )
        raise MissingFlagError(f"Neither the file nor its name gives {what}. Give {flags}.{nights}")
    if not sheet.hints.lenient:
        _tell_defaults(sheet, defaults, project, branch, date)
    if device != UNKNOWN_DEVICE and not ceilings(device):
        sheet.assume(f"The peaks of {device} are not known, so no time is checked against them.")
    # A date that the tool wrote is when it measured, which says less of the commit's place.
    placed = date and (date != stated.date or rows[0].stated is not None)
    moment = date or now()
    revision = Revision(
        project=project or defaults.project,
        branch=branch or defaults.branch,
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
    return Labelled(data, rows, dated=date is not None)


def _tell_defaults(
    sheet: Sheet, defaults: Defaults, project: str | None, branch: str | None, date: str | None
) -> None:
    if not project:
        sheet.assume(f"The project is taken to be {defaults.project}; --project sets it.")
    if not branch:
        sheet.assume(f"The branch is {defaults.branch}; --branch names another.")
    if not date:
        sheet.assume("A new commit takes its place in history as of now; --date gives another.")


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
        )
    if hints.date:
        revision = replace(revision, commit_date=hints.date, order_source="date")
    revision = replace(
        revision, project=hints.project or revision.project, branch=hints.branch or revision.branch
    )
    device = names.usual_device(hints.device) if hints.device else run.device
    changed = replace(run, revision=revision, device=device, date=hints.date or run.date)
    if changed == run:
        return data
    mark = digest(revision.project, revision.commit, revision.branch, device, hints.date)[:4]
    sheet.assume("The flags relabel its runs, which are stored under new ids.")
    changed = replace(changed, id=f"{run.id}-{mark}", group=run.group and f"{run.group}-{mark}")
    return replace(data, run=changed)
