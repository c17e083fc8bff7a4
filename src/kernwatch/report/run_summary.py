"""A run's summary: the facts, and the sentences that a command prints about them."""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from kernwatch.model.metric import NO_REFERENCE, count_of
from kernwatch.model.run import STATUSES, RunData

_NO_PROFILER = (
    ", since the profiler crashes or does not see it; `kernwatch doctor --measure` tests it"
)


@dataclass(frozen=True, kw_only=True)
class RunSummary:
    id: str
    kind: str
    device: str
    shard: int
    shards: int
    planned: int
    complete: bool
    # How many kernels have each status that occurs.
    counts: dict[str, int]
    unsettled: int
    suspect: int
    no_reference: int
    # The commonest reason of the unsupported kernels, of all others, and of the suspect times.
    unsupported_reason: str | None
    other_reason: str | None
    suspect_reason: str | None
    # Each backend that a GPU did not time with the profiler, and its clock.
    other_clocks: list[tuple[str, str]]

    @property
    def wanted_status(self) -> str:
        return "built" if self.kind == "built" else "ok"

    @property
    def failed(self) -> bool:
        """Nothing worked, which must fail a cron job. A shard may have had nothing to do."""
        idle_shard = self.shards > 1 and self.counts.keys() <= {"unsupported"}
        return self.wanted_status not in self.counts and not idle_shard


def summarise(data: RunData) -> RunSummary:
    run, results = data.run, data.measurements
    counts = Counter(result.status for result in results)
    suspects = [result.suspect for result in results if result.suspect]
    clocks = {(r.backend, r.clock) for r in results if r.clock and r.clock != "profiler"}
    return RunSummary(
        id=run.id,
        kind=run.kind,
        device=run.device,
        shard=run.shard,
        shards=run.shards,
        planned=run.planned,
        complete=data.complete,
        counts={status: counts[status] for status in STATUSES if counts[status]},
        unsettled=sum(result.settled is False for result in results),
        suspect=len(suspects),
        no_reference=sum(result.checked is False for result in results),
        unsupported_reason=_commonest(r.reason for r in results if r.status == "unsupported"),
        other_reason=_commonest(r.reason for r in results if r.status != "unsupported"),
        suspect_reason=_commonest(suspects),
        other_clocks=[] if run.target == "cpu" else sorted(clocks),
    )


def _commonest(reasons: Iterable[str | None]) -> str | None:
    return next((reason for reason, _ in Counter(reasons).most_common(1)), None)


def summary_text(run: RunSummary, chosen_clock: str | None = None) -> str:
    return "\n".join(_sentences(run, chosen_clock))


def _sentences(run: RunSummary, chosen_clock: str | None) -> Iterator[str]:
    # Shards join under the id of the first one stored, so a shard's own id may name no run.
    name = f"Shard {run.shard}/{run.shards}" if run.shards > 1 else f"Run {run.id}"
    listing = ", ".join(f"{count:,} {status}" for status, count in run.counts.items())
    yield f"{name} on {run.device}: {listing or 'no kernels'}."
    if "unsupported" in run.counts and run.counts.keys() & {"ok", "built"}:
        reason = run.unsupported_reason
        yield f"Most often unsupported: {reason}. `kernwatch results` gives each reason."
    if not run.complete:
        yield f"It is partial, of {run.planned:,} kernels; --resume finishes it."
    if count := run.unsettled:
        yield f"{count:,} of the times did not settle within 1%; each is stored with its noise."
    if run.suspect:
        yield f"Suspect: {count_of(run.suspect, 'kernel')}. Most often: {run.suspect_reason}."
    if count := run.no_reference:
        yield f"{count_of(count, 'kernel')} with {NO_REFERENCE}; add `reference` to the file."
    for backend, clock in run.other_clocks:
        yield f"{backend} was timed with the {clock} clock{'' if chosen_clock else _NO_PROFILER}."


def failure_text(run: RunSummary) -> str:
    """For a run that `failed`. Kernels that were never tried must not hide why the others did."""
    tried = run.counts.keys() - {"unsupported"}
    if not tried:
        reason, fix = run.unsupported_reason, "Change the selection."
    elif tried == {"build_failed"}:
        reason = run.other_reason
        fix = "The compiler's logs are in the store, and on the dashboard's Runs page."
    else:
        reason = run.other_reason
        fix = "The dashboard's Runs page has the logs, and `kernwatch doctor` checks this machine."
    why = f" The commonest reason: {reason}." if run.counts else ""
    return f"No kernel is {run.wanted_status}.{why} {fix}"
