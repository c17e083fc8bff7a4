"""Where two copies of one part of a run differ, as far as both go."""

from array import array
from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import astuple, fields
from operator import attrgetter
from typing import Any, NamedTuple

from kernwatch.model.run import Measurement, RunData, key_of, same_commit

# The store fills in a hash's kind, and rounds the samples.
_RESULT = [f.name for f in fields(Measurement) if f.name not in ("code_hash_kind", "samples_us")]
_RUN = (
    *("kind", "device", "date", "target", "method", "group", "shard"),
    *("started", "host", "planned", "origin", "cards"),
)
_REVISION = ("project", "branch", "pull_request", "commit_date", "order_source")


class Mismatch(NamedTuple):
    what: str
    one: Any
    other: Any

    def swapped(self) -> "Mismatch":
        return Mismatch(self.what, self.other, self.one)


def differences(short: RunData, long: RunData, ignored: Collection[str]) -> Iterator[Mismatch]:
    """`ignored` names the fields that one of the copies does not have exactly."""
    ours, theirs = short.run.revision, long.run.revision
    if ours.order_source == theirs.order_source == "git":
        ignored = set(ignored) - {"commit_date"}
    for one, other, names in ((short.run, long.run, _RUN), (ours, theirs, _REVISION)):
        for name in names:
            if name not in ignored and getattr(one, name) != getattr(other, name):
                yield Mismatch(name, getattr(one, name), getattr(other, name))
    if "commit" not in ignored and not same_commit(ours.commit, theirs.commit):
        yield Mismatch("commit", ours.commit, theirs.commit)
    for name in ("ancestors", "base_line"):
        pairs = zip(getattr(ours, name), getattr(theirs, name), strict=False)
        if name not in ignored and (pair := next((p for p in pairs if not same_commit(*p)), None)):
            yield Mismatch("an ancestor", *pair)
    if short.complete and long.complete and short.finished != long.finished:
        yield Mismatch("finished", short.finished, long.finished)
    yield from _of_results(short, long, [name for name in _RESULT if name not in ignored])
    for index, point in enumerate(short.checkpoints):
        if point not in long.checkpoints:
            same_place = map(astuple, long.checkpoints[index:])
            yield Mismatch("a checkpoint", astuple(point), next(same_place, None))
    # The store has the peaks of all of a run's parts.
    mine, yours = ({astuple(peak)[:3] for peak in data.run.peaks} for data in (short, long))
    if mine - yours and yours - mine:
        yield Mismatch("a peak", min(mine - yours), min(yours - mine))


def _of_results(short: RunData, long: RunData, names: list[str]) -> Iterator[Mismatch]:
    exact = attrgetter(*names)

    def values(result: Measurement) -> tuple[Any, ...]:
        return *exact(result), array("f", result.samples_us).tolist()

    theirs = defaultdict(list)
    for result in long.measurements:
        theirs[key_of(result)].append(values(result))
    for result in short.measurements:
        if (own := values(result)) not in (others := theirs[key_of(result)]):
            kernel = f"{result.problem} on {result.backend} ({result.variant})"
            if not others:
                yield Mismatch(f"the result of {kernel}", result.time_us or result.status, None)
                continue
            for name, one, other in zip((*names, "samples_us"), own, others[0], strict=True):
                if one != other:
                    yield Mismatch(f"{name} of {kernel}", one, other)
