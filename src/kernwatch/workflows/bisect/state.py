"""What a bisection has found so far. It is saved after every step, so that it can resume."""

import json
import shutil
from collections.abc import Callable, Collection
from contextlib import ExitStack
from typing import Any, Self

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
from kernwatch.workflows.bisect.result import BisectResult, BisectStep, Outcome
from kernwatch.workflows.bisect.revisions import Revisions


class Bisection:
    """Its folder holds the state, and a checkout's clone and toolchains, until `finish`.

    Only a bisection with the same revisions, kernel, target, `question` and timeout resumes it.
    """

    def __init__(
        self,
        line: Revisions,
        kernel: Kernel,
        target: str,
        question: object,
        timeout: float,
        say: Callable[[str], None],
        pass_env: Collection[str] = (),
    ) -> None:
        self.line, self.kernel, self.target, self.say = line, kernel, target, say
        self.timeout, self.pass_env, self.last = timeout, pass_env, len(line.names) - 1
        key = digest(line.names, line.identity, str(kernel), target, question, timeout)
        self._folder = paths.cache_folder() / "bisections" / key[:16]
        self.steps: dict[int, BisectStep] = {}

    def __enter__(self) -> Self:
        self._folder.parent.mkdir(parents=True, exist_ok=True)
        path = self._folder.with_suffix(".lock")
        with ExitStack() as held:
            if not files.lock(held.enter_context(path.open("w")).fileno(), path):
                raise JobError("The same bisection is already running. Let it finish.")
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
            self.say(f"Resuming after {done}; --restart starts over.")

    def save(self) -> None:
        state = {
            place: vars(step) | {"entry": step.entry and to_record(step.entry)}
            for place, step in self.steps.items()
        }
        files.write_whole(self._folder / "steps.json", json.dumps(state).encode())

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
                # Forgotten, since the fault may be the machine's and be fixed before the next try.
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
            chosen = Toolchains({self.kernel.backend: toolchain.name}, self.say, self.pass_env)
            (entry,) = build_kernels(
                [self.kernel], self.target, chosen, Progress(), timeout=self.timeout, root=root
            ).entries
        return Binary(entry, root, toolchain)

    def conclude(self, outcome: Outcome, places: tuple[int, int], **facts: Any) -> BisectResult:
        return BisectResult(
            outcome, places, self.line, self.kernel, self.target, self.steps, **facts
        )
