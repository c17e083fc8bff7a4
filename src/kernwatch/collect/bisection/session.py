"""What one bisection has learnt so far. It is saved after every step, so that it can resume."""

import json
import shutil
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Self

from kernwatch import flock, paths
from kernwatch.collect.bisection.lines import Line
from kernwatch.collect.bisection.search import Side
from kernwatch.collect.build import build_kernels
from kernwatch.collect.interleave import Binary
from kernwatch.collect.progress import Progress
from kernwatch.collect.toolchains import Toolchains
from kernwatch.errors import JobError
from kernwatch.formats.records import from_record, to_record
from kernwatch.model.hashing import digest
from kernwatch.model.kernel import Kernel
from kernwatch.model.run import Measurement
from kernwatch.model.units import count_of


@dataclass
class Step:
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
class Finding:
    # `found`; `range` if skipped revisions may be the cause too; `not_reproduced`; `unclear`.
    outcome: str
    summary: str
    # The places of the last revision before the change and of the first after it.
    step: tuple[int, int] | None = None
    ratio: float | None = None
    statistic: str | None = None


class Session:
    """Its folder holds the state, and a checkout's clone and toolchains, until `finish`."""

    def __init__(
        self,
        line: Line,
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
        self.steps: dict[int, Step] = {}

    def __enter__(self) -> Self:
        self._folder.parent.mkdir(parents=True, exist_ok=True)
        path = self._folder.with_suffix(".lock")
        with ExitStack() as held:
            if not flock.lock(held.enter_context(path.open("w")).fileno(), path):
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
                self.steps[int(place)] = Step(**values | {"entry": entry})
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

    def build(self, place: int) -> Step:
        """Make the revision's toolchain and compile the kernel with it, once."""
        if place not in self.steps:
            self.say(f"Building with {self.label(place)}.")
            try:
                entry = self.binary(place).entry
                step = Step(entry, remark=entry.reason)
            except JobError as error:
                step = Step(remark=str(error))
            if step.code is None:
                self.say(f"  It does not build: {step.remark}")
            self.steps[place] = step
            self.save()
        return self.steps[place]

    def require_ends(self, usable: Callable[[Step], object]) -> None:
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
    ) -> Finding:
        """`what` says how the kernel changed over the step."""
        low, high = step
        noun, subject = self.line.noun, f"{self.kernel}: {what}"
        if high - low == 1:
            summary = f"The {noun} {self.label(high)} changed {subject}."
            return Finding("found", summary, step, ratio, statistic)
        summary = (
            f"One of the {high - low:,} {noun}s from {self.label(low + 1)} to {self.label(high)} "
            f"changed {subject}. All but the last had to be skipped."
        )
        return Finding("range", summary, step, ratio, statistic)

    def not_reproduced(self, what: str, ratio: float | None = None) -> Finding:
        summary = (
            f"Does not reproduce: {self.kernel} {what} with {self.label(0)} and "
            f"{self.label(self.last)}. No {self.line.noun} is blamed."
        )
        return Finding("not_reproduced", summary, ratio=ratio)
