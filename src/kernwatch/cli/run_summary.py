"""What a run came to, in words and as an exit status."""

from collections import Counter
from collections.abc import Iterable

from kernwatch.cli.output import say
from kernwatch.errors import JobError
from kernwatch.model.metric import count_of
from kernwatch.model.run import STATUSES, Measurement, RunData

_NO_PROFILER = (
    ", since the profiler crashes or does not see it; `kernwatch doctor --measure` tests it"
)


def summarise(data: RunData, chosen_clock: str | None = None) -> None:
    counts = Counter(result.status for result in data.measurements)
    listing = ", ".join(f"{counts[status]:,} {status}" for status in STATUSES if counts[status])
    # Shards join under the id of the first one stored, so a shard's own id may name no run.
    run = data.run
    name = f"Shard {run.shard}/{run.shards}" if run.shards > 1 else f"Run {run.id}"
    say(f"{name} on {run.device}: {listing or 'no kernels'}.")
    if counts["unsupported"] and counts["ok"] + counts["built"]:
        reason = _commonest_reason(r for r in data.measurements if r.status == "unsupported")
        say(f"Most often unsupported: {reason}. `kernwatch results` gives each reason.")
    if not data.complete:
        say(f"It is partial, of {data.run.planned:,} kernels; --resume finishes it.")
    if unsettled := sum(result.settled is False for result in data.measurements):
        say(f"{unsettled:,} of the times did not settle within 1%; each is stored with its noise.")
    if doubts := Counter(result.suspect for result in data.measurements if result.suspect):
        reason = doubts.most_common(1)[0][0]
        say(f"Suspect: {count_of(doubts.total(), 'kernel')}. Most often: {reason}.")
    fallbacks = {
        (r.backend, r.clock) for r in data.measurements if r.clock not in (None, "profiler")
    }
    for backend, clock in sorted(fallbacks) if data.run.target != "cpu" else ():
        why = "" if chosen_clock else _NO_PROFILER
        say(f"{backend} was timed with the {clock} clock{why}.")


def require_results(data: RunData, status: str) -> None:
    """A run in which nothing worked must fail its cron job. An empty shard has nothing to do."""
    results = data.measurements
    if any(result.status == status for result in results):
        return
    unsupported = all(result.status == "unsupported" for result in results)
    if data.run.shards > 1 and unsupported:
        return
    # Kernels that were never tried must not hide why the others failed.
    tried = [result for result in results if unsupported or result.status != "unsupported"]
    why = f" The commonest reason: {_commonest_reason(tried)}." if tried else ""
    fix = "Change the selection." if unsupported else "`kernwatch doctor` checks this machine."
    if tried and all(result.status == "build_failed" for result in tried):
        fix = "The compiler's logs are in the store, and on the dashboard's Runs page."
    raise JobError(f"No kernel is {status}.{why} {fix}")


def _commonest_reason(results: Iterable[Measurement]) -> str | None:
    return Counter(result.reason for result in results).most_common(1)[0][0]
