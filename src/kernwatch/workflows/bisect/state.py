"""What a bisection has found so far, and where to look next."""

import json
import shutil
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import pairwise
from typing import Literal, Self

from kernwatch import files, paths
from kernwatch.errors import JobError
from kernwatch.formats.records import from_record, to_record
from kernwatch.model.kernel import Kernel, digest
from kernwatch.model.metric import count_of
from kernwatch.model.run import Measurement
from kernwatch.runner.build.pool import build_kernels
from kernwatch.runner.measure.interleave import Binary
from kernwatch.runner.progress import Progress
from kernwatch.runner.toolchains import Toolchains
from kernwatch.workflows.bisect.revisions import Revisions

# Where to look next. Places are positions in a line of revisions, the oldest first.


# Which end a revision is like. None if it cannot tell, and is skipped.
Side = Literal["old", "new"] | None


def narrow(places: Sequence[int], side: Callable[[int], Side]) -> tuple[int, int]:
    """The last old and the first new place, given that the first is old and the last new.

    Any places between the two were skipped.
    """
    low, high = 0, len(places) - 1
    skipped: set[int] = set()
    while (middle := _untried(low, high, skipped)) is not None:
        found = side(places[middle])
        if found is None:
            skipped.add(middle)
        elif found == "old":
            low = middle
        else:
            high = middle
    return places[low], places[high]


def code_changes(low: int, high: int, code: Callable[[int], str | None]) -> list[tuple[int, int]]:
    """Each pair of neighbours whose code differs, passing over places that have no code.

    A stretch with the same code at both ends is not opened: whatever happened in it was undone.
    """
    if code(low) == code(high):
        return []
    skipped: set[int] = set()
    while (middle := _untried(low, high, skipped)) is not None:
        if code(middle) is not None:
            return code_changes(low, middle, code) + code_changes(middle, high, code)
        skipped.add(middle)
    return [(low, high)]


def _untried(low: int, high: int, skipped: set[int]) -> int | None:
    """The middle of the widest untried gap: commits that do not build come in stretches."""
    tried = sorted({low, high, *(place for place in skipped if low < place < high)})
    start, end = max(pairwise(tried), key=lambda gap: gap[1] - gap[0])
    return (start + end) // 2 if end - start > 1 else None


# What one bisection has learnt so far. It is saved after every step, so that it can resume.


@dataclass
class BisectStep:
    """One revision that was looked at."""

    # None if the revision gave no toolchain.
    entry: Measurement | None = None
    side: Side = None
    # Why it was skipped, or how it failed.
    remark: str | None = None
    # What came of running it; None if it was not run.
    status: str | None = None
    time_us: float | None = None

    @property
    def code(self) -> str | None:
        return self.entry.code_hash if self.entry else None


@dataclass(frozen=True)
class BisectResult:
    # `found`; `range` if skipped revisions may be the cause too; `not_reproduced`; `unclear`.
    outcome: str
    summary: str
    # The places of the last revision before the change and of the first after it.
    step: tuple[int, int] | None = None
    ratio: float | None = None
    statistic: str | None = None


class Bisection:
    """Its folder holds the state, and a checkout's clone and toolchains, until `finish`."""

    def __init__(
        self,
        line: Revisions,
        kernel: Kernel,
        target: str,
        question: object,
        timeout: float,
        say: Callable[[str], None],
    ) -> None:
        self.line, self.kernel, self.target, self.say = line, kernel, target, say
        self.timeout, self.last = timeout, len(line.names) - 1
        key = digest(line.names, line.identity, str(kernel), target, question, timeout)
        self._folder = paths.cache_folder() / "bisections" / key[:16]
        self.steps: dict[int, BisectStep] = {}

    def __enter__(self) -> Self:
        self._folder.parent.mkdir(parents=True, exist_ok=True)
        path = self._folder.with_suffix(".lock")
        with ExitStack() as held:
            if not files.lock(held.enter_context(path.open("w")).fileno(), path):
                raise JobError("This very bisection is already running. Let it finish.")
            self._lock = held.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._lock.close()

    def resume(self) -> None:
        try:
            saved = json.loads((self._folder / "steps.json").read_text())
            for place, values in saved.items():
                entry = values["entry"] and from_record(Measurement, values["entry"])
                self.steps[int(place)] = BisectStep(**values | {"entry": entry})
        except (OSError, ValueError, KeyError, TypeError):
            self.steps.clear()
        if self.steps:
            done = count_of(len(self.steps), self.line.noun)
            self.say(f"Resuming after {done}; --restart begins anew.")

    def save(self) -> None:
        state = {
            place: vars(step) | {"entry": step.entry and to_record(step.entry)}
            for place, step in self.steps.items()
        }
        self._folder.mkdir(exist_ok=True)
        unfinished = self._folder / "steps.tmp"
        unfinished.write_text(json.dumps(state))
        unfinished.replace(self._folder / "steps.json")

    def finish(self) -> None:
        shutil.rmtree(self._folder, ignore_errors=True)

    def label(self, place: int) -> str:
        return self.line.label(self.line.names[place])

    def build(self, place: int) -> BisectStep:
        """Make the revision's toolchain and compile the kernel with it, once."""
        if place not in self.steps:
            self.say(f"Building with {self.label(place)}.")
            try:
                entry = self.binary(place).entry
                step = BisectStep(entry, remark=entry.reason)
            except JobError as error:
                step = BisectStep(remark=str(error))
            if step.code is None:
                self.say(f"  It does not build: {step.remark}")
            self.steps[place] = step
            self.save()
        return self.steps[place]

    def require_ends(self, usable: Callable[[BisectStep], object]) -> None:
        for place in (0, self.last):
            if not usable(step := self.build(place)):
                # Forgotten, since the fault may be the machine's and be mended by the next try.
                del self.steps[place]
                self.save()
                raise JobError(
                    f"Both ends must build, and {self.label(place)} does not: "
                    f"{step.remark or 'its backend gives no hash of the code'}\n"
                    "Choose another end; `--codegen builds` finds where a kernel stops building."
                )

    def binary(self, place: int) -> Binary:
        """Quick for a revision that was built before."""
        name = self.line.names[place]
        toolchain = self.line.toolchain(name, self._folder)
        root = self.line.builds(name, self._folder)
        entry = self.steps[place].entry if place in self.steps else None
        if not (entry and entry.artifact and (root / entry.artifact).is_dir()):
            chosen = Toolchains({self.kernel.backend: toolchain.name}, self.say)
            (entry,) = build_kernels(
                [self.kernel], self.target, chosen, Progress(), timeout=self.timeout, root=root
            ).entries
        return Binary(entry, root, toolchain)

    def blame(
        self,
        step: tuple[int, int],
        what: str,
        *,
        ratio: float | None = None,
        statistic: str | None = None,
    ) -> BisectResult:
        """`what` says how the kernel changed over the step."""
        low, high = step
        noun, subject = self.line.noun, f"{self.kernel}: {what}"
        if high - low == 1:
            summary = f"The {noun} {self.label(high)} changed {subject}."
            return BisectResult("found", summary, step, ratio, statistic)
        summary = (
            f"One of the {high - low:,} {noun}s from {self.label(low + 1)} to {self.label(high)} "
            f"changed {subject}. All but the last had to be skipped."
        )
        return BisectResult("range", summary, step, ratio, statistic)

    def not_reproduced(self, what: str, ratio: float | None = None) -> BisectResult:
        summary = (
            f"Does not reproduce: {self.kernel} {what} with {self.label(0)} and "
            f"{self.label(self.last)}. No {self.line.noun} is blamed."
        )
        return BisectResult("not_reproduced", summary, ratio=ratio)
