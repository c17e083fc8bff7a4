"""What became of each imported file, and of every row of it."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from kernwatch.errors import InputError, JobError, KernwatchError
from kernwatch.formats.foreign.labels import Labelled
from kernwatch.model.metric import count_of
from kernwatch.model.run import FAILURES, Measurement
from kernwatch.store.ingest import Ingested
from kernwatch.store.joining import Placed

FIRST_RESULTS = 5
_FAILED = {*FAILURES, "invalid"}
_RECORD_KEYS = (
    *("file", "format", "read", "stored", "known", "summaries", "refused", "results", "suspect"),
    *("failed", "runs", "assumptions", "refusals", "replaced", "omitted"),
)
_SOME_REFUSED = (
    "The rows named above were refused, and only those. Fix them and import again; no row is "
    "stored twice."
)


class Refusal(NamedTuple):
    # Such as "line 4".
    where: str
    reason: str


class SuspectResult(NamedTuple):
    """A time that was stored, but is left out of means and alerts."""

    run: str
    problem: str
    backend: str
    variant: str
    time_us: float | None
    reason: str


class FirstResult(NamedTuple):
    """One of a file's first results, by which a person can see that it was read right."""

    problem: str
    backend: str
    variant: str
    status: str
    time_us: float | None
    tflops: float | None
    suspect: str | None


@dataclass
class Report:
    """What became of one file. Each row read is stored, known, a summary, omitted or refused."""

    file: str
    format: str | None = None
    read: int = 0
    stored: int = 0
    known: int = 0
    summaries: int = 0
    refused: int = 0
    # Repeats of a kernel make one result, and a row with two backends makes two.
    results: int = 0
    failed: int = 0
    runs: list[str] = field(default_factory=list)
    assumptions: list[str] = field(default_factory=list)
    refused_rows: list[Refusal] = field(default_factory=list)
    # By reason, the sound rows that are not to be stored, such as another device's.
    omitted_rows: Counter[str] = field(default_factory=Counter)
    suspects: list[SuspectResult] = field(default_factory=list)
    first_results: list[FirstResult] = field(default_factory=list)
    error: KernwatchError | None = None
    # Why it was not read: a file in a folder holds no results, or a published run is already in
    # the store, or only half uploaded.
    skipped: Literal["no_results", "known", "incomplete", "correction"] | None = None
    why_incomplete: str = ""
    # What became of it, if it hides or amends a published run.
    correction: Literal["new", "known", "foreign"] | None = None
    # The runs that --replace hid for it.
    replaced: list[str] = field(default_factory=list)

    @property
    def suspect(self) -> int:
        return len(self.suspects)

    @property
    def omitted(self) -> int:
        return self.omitted_rows.total()

    @property
    def refusals(self) -> list[str]:
        return [f"{where}: {reason}" for where, reason in self.refused_rows]

    @property
    def is_skipped_upload(self) -> bool:
        return self.skipped in ("known", "incomplete", "correction")

    def record(self) -> dict[str, Any]:
        """As in JSON output."""
        values = {key: getattr(self, key) for key in _RECORD_KEYS}
        first = [result._asdict() for result in self.first_results]
        return values | {"error": self.error and str(self.error), "first_results": first}


@dataclass
class Imported:
    """What could be read is stored, whatever else was refused."""

    sources: list[str]
    files: list[Report] = field(default_factory=list)
    # Where a journal's decisions could not be read.
    damaged_lines: list[str] = field(default_factory=list)
    # The results are stored even so, and the next reader updates the alerts.
    alerts_error: JobError | None = None

    def require_success(self) -> None:
        """Raises if anything was refused, or if there was nothing to read."""
        if self.alerts_error:
            raise self.alerts_error
        _require_no_refusal(self.files)
        if not any(f.runs or f.stored or f.known or f.is_skipped_upload for f in self.files):
            raise InputError(f"There are no results in {_list_of(self.sources, 3)}.")
        if damaged := self.damaged_lines:
            raise InputError(
                f"{damaged[0]} is damaged, so the store lacks {count_of(len(damaged), 'decision')}"
                "; all else is stored. Fix or delete such lines, and import again."
            )


def _require_no_refusal(reports: list[Report]) -> None:
    errors: dict[str, list[str]] = {}
    for report in reports:
        if report.error:
            errors.setdefault(str(report.error), []).append(report.file)
        elif report.refused:
            why = _SOME_REFUSED if report.stored + report.known else "Every row was refused."
            errors.setdefault(why, []).append(report.file)
    if errors:
        kinds = (type(r.error) for r in reports if r.error and not isinstance(r.error, InputError))
        kind: type[KernwatchError] = next(kinds, InputError)
        raise kind("\n".join(f"{_list_of(files, 3)}: {why}" for why, files in errors.items()))


def account(
    report: Report, part: Labelled, place: Placed, stored_as: Ingested, is_run_file: bool
) -> None:
    run, added, results = stored_as.run, stored_as.added, part.data.measurements
    rows, stored = len(results), added
    if part.rows:
        rows = stored = len({row.line for row in part.rows})
        if added < len(results):
            new = place.part.measurements if place.part else []
            kernels = {result.key for result in new}
            stored = len({row.line for row in part.rows if row.key in kernels})
    report.stored += stored
    report.known += rows - stored - place.differing
    report.results += added
    report.suspects += [
        SuspectResult(run, one.problem, one.backend, one.variant, one.time_us, one.suspect)
        for one in results
        if one.suspect
    ]
    shown = results[: FIRST_RESULTS - len(report.first_results)]
    report.first_results += (_first_result(result, part) for result in shown)
    report.failed += len([result for result in results if result.status in _FAILED])
    if run not in report.runs:
        report.runs.append(run)
    if place.differing:
        report.refused += place.differing
        fix = "Delete the run column to import them as a new run."
        if is_run_file:
            fix = "One copy was edited or damaged; `kernwatch check` tests the store's."
        where = f"{count_of(place.differing, 'row')} of the run {run}"
        why = f"the store has other results for those kernels, and keeps them. {fix}"
        report.refused_rows.append(Refusal(where, why))
    if place.repeats:
        report.assumptions.append(
            "It has new times for kernels that its commit already has, so it is a further run."
        )


def _first_result(result: Measurement, part: Labelled) -> FirstResult:
    problem = next((row.problem for row in part.rows if row.key == result.key), None)
    problem = problem or part.data.problems.get(result.problem)
    tflops = (problem.flops or 0) / result.time_us / 1e6 if problem and result.time_us else None
    return FirstResult(*result.key, result.status, result.time_us, tflops or None, result.suspect)


def remarks(reports: Sequence[Report], most_refusals: int = 20) -> list[str]:
    """What was assumed, skipped and refused. What holds for several files is said once."""
    sentences: dict[str, list[str]] = {}
    for report in reports:
        for sentence in report.assumptions:
            sentences.setdefault(sentence, []).append(report.file)
    lines = [f"{_list_of(files)}: {sentence}" for sentence, files in sentences.items()]
    if others := [report.file for report in reports if report.skipped == "no_results"]:
        others.sort(key=lambda name: not name.lower().endswith(".csv"))
        lines.append(f"Skipped, as not results: {_list_of(others, 5)}.")
    if known := sum(report.skipped == "known" for report in reports):
        lines.append(f"Not read again, as the store has them: {count_of(known, 'published run')}.")
    if new := sum(report.correction == "new" for report in reports):
        lines.append(f"Took {count_of(new, 'correction')}: runs that were hidden or amended.")
    if foreign := [report.file for report in reports if report.correction == "foreign"]:
        lines.append(f"Skipped, as the run to correct is not published there: {_list_of(foreign)}.")
    if replaced := [*dict.fromkeys(run for report in reports for run in report.replaced)]:
        rest = f" and {len(replaced) - 5:,} more" * (len(replaced) > 5)
        lines.append(
            f"Hidden, as replaced: {', '.join(replaced[:5])}{rest}. What other files gave them is "
            "kept, under new ids."
        )
    for report in reports:
        if why := report.why_incomplete:
            lines.append(
                f"Skipped {report.file}: it is half uploaded ({why}). An import takes it once "
                "`kernwatch publish` has finished it."
            )
        for why, count in report.omitted_rows.most_common(most_refusals):
            lines.append(f"Omitted {count_of(count, 'row')} of {report.file}: {why.rstrip('.')}.")
        lines += [f"Refused {report.file}, {why}" for why in report.refusals[:most_refusals]]
        if (more := len(report.refusals) - most_refusals) > 0:
            lines.append(f"Refused {count_of(more, 'more row')} of {report.file}.")
    return lines


def _list_of(files: Sequence[str], shown: int = 1) -> str:
    more = f" and {count_of(len(files) - shown, 'more file')}" if len(files) > shown else ""
    return ", ".join(files[:shown]) + more
