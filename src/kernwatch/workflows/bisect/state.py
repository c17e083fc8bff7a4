"""A bisection's steps, which are saved so that it can resume, and its result."""

import json
import re
import shutil
from collections.abc import Callable, Collection
from contextlib import ExitStack
from dataclasses import dataclass
from math import log
from typing import Any, Literal, Self

from kernwatch import files, paths
from kernwatch.errors import JobError
from kernwatch.formats.records import from_record, to_record
from kernwatch.model.kernel import Kernel, digest
from kernwatch.model.metric import BINARY_SIZE, count_of, format_ratio, format_time
from kernwatch.model.run import Measurement
from kernwatch.runner.build.pool import build_kernels, has_source
from kernwatch.runner.measure.interleave import Binary, Ratio
from kernwatch.runner.progress import Progress
from kernwatch.runner.toolchains import Toolchains
from kernwatch.workflows.bisect.revisions import GitLine, Revisions

# Which end a revision is like. None if that is unknown, and the revision is skipped.
Side = Literal["old", "new"] | None
# `range` if skipped revisions may be the cause too.
Outcome = Literal["found", "range", "not_reproduced", "unclear"]

# For these statistics, None is a value and not a lack of one.
_MAY_BE_NONE = ("matrix_kind", "pipeline", "tile", "reduction_tile")
# A step with less than this share of the whole change is not its only cause.
_MOST = 0.8


@dataclass
class BisectStep:
    """One revision that was looked at."""

    # None if the revision gave no toolchain.
    entry: Measurement | None = None
    side: Side = None
    # Why it was skipped, or how it failed.
    remark: str | None = None
    # The status of its run; None if it was not run.
    status: str | None = None
    time_us: float | None = None
    # For code that has no hash before it runs: a hash of its source and its toolchain's revision.
    stand_in: str | None = None

    @property
    def code(self) -> str | None:
        return self.code_hash or self.stand_in

    @property
    def code_hash(self) -> str | None:
        return self.entry.code_hash if self.entry else None

    def value(self, statistic: str) -> Any:
        """None if it is unknown for this revision."""
        entry = self.entry
        if statistic == "builds":
            # A compiler that ran out of time has given no verdict on the source.
            return entry.status == "built" if entry and entry.status != "timeout" else None
        if statistic == "code_hash":
            return self.code_hash
        if statistic == BINARY_SIZE.name:
            size = entry and entry.metrics.get(statistic)
            return int(size) if size else None
        if not (entry and entry.codegen and statistic in entry.codegen):
            return None
        value = entry.codegen[statistic]
        return "none" if value is None and statistic in _MAY_BE_NONE else value


class Bisection:
    """Its folder holds the state, and a checkout's clone and toolchains, until `finish`.

    Only a bisection with the same revisions, kernel, target, `setup` and timeout resumes it.
    `setup` is the device and the clock, where it times, and the content of the user's files.
    """

    def __init__(
        self,
        line: Revisions,
        kernel: Kernel,
        target: str,
        setup: object,
        timeout: float,
        say: Callable[[str], None],
        pass_env: Collection[str] = (),
    ) -> None:
        self.line, self.kernel, self.target, self.say = line, kernel, target, say
        self.timeout, self.pass_env, self.last = timeout, pass_env, len(line.names) - 1
        key = digest(line.names, line.identity, str(kernel), target, setup, timeout)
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
            builds = has_source(self.kernel.backend)
            self.say(f"{'Building with' if builds else 'Preparing'} {self.label(place)}.")
            try:
                entry = self.binary(place).entry
                step = BisectStep(entry, remark=entry.reason)
                if entry.status == "built" and not entry.code_hash:
                    revision = self.line.installs and self.line.names[place]
                    step.stand_in = digest(entry.source_hash, revision)
            except JobError as error:
                step = BisectStep(remark=str(error))
            if step.code is None:
                self.say(f"  It {'does not build' if builds else 'is unusable'}: {step.remark}")
            self.steps[place] = step
            self.save()
        return self.steps[place]

    def require_ends(self, usable: Callable[[BisectStep], object]) -> None:
        for place in (0, self.last):
            if not usable(step := self.build(place)):
                # Not saved, since the fault may be the machine's and be fixed before the next try.
                del self.steps[place]
                self.save()
                if step.stand_in:
                    why = step.remark or "its backend gives no hash of the code"
                    raise JobError(f"Only its time can be bisected, without --target: {why}.")
                if not has_source(self.kernel.backend):
                    raise JobError(f"Both ends are needed, and {self.label(place)} is unusable.")
                raise JobError(
                    f"Both ends must build, and {self.label(place)} does not: {step.remark}\n"
                    "Choose another end; `--codegen builds` finds where a kernel stops building."
                )

    def binary(self, place: int) -> Binary:
        """Quick for a revision that was built before."""
        name = self.line.names[place]
        toolchain = self.line.toolchain(name, self._folder)
        root = self.line.builds(name, self._folder)
        entry = self.steps[place].entry if place in self.steps else None
        if not (entry and entry.artifact and (root / entry.artifact).is_dir()):
            chosen = Toolchains({self.kernel.backend: toolchain}, self.say, self.pass_env)
            kernel = self.kernel
            if isinstance(self.line, GitLine) and (own := self.line.own_files):
                source = self.line.check_out(name, self._folder)
                kernel = own.kernel_in(source, self.target, chosen, self.timeout)
            (entry,) = build_kernels(
                [kernel], self.target, chosen, Progress(), timeout=self.timeout, root=root
            ).entries
        return Binary(entry, root, toolchain)


@dataclass(frozen=True)
class BisectResult:
    session: Bisection
    outcome: Outcome
    # Positions in the line: the last revision before the change and the first after it, or
    # the two that showed no clear difference.
    places: tuple[int, int]
    # None for a bisection on time.
    statistic: str | None = None
    # In time: between `places`, and over the whole range. None if one side does not run.
    ratio: Ratio | None = None
    overall: Ratio | None = None

    @property
    def blames(self) -> bool:
        return self.outcome in ("found", "range")


def summarize(result: BisectResult) -> str:
    line, kernel, (low, high) = result.session.line, result.session.kernel, result.places
    old, first_suspect, new = map(result.session.label, (low, low + 1, high))
    if result.outcome == "found":
        return f"The {line.noun} {new} changed {kernel}: {_change(result)}."
    if result.outcome == "range":
        return (
            f"One of the {high - low:,} {line.noun}s from {first_suspect} to {new} changed "
            f"{kernel}: {_change(result)}. All but the last had to be skipped."
        )
    if result.outcome == "not_reproduced":
        return (
            f"Does not reproduce: {kernel} {_sameness(result)} with {old} and {new}. No "
            f"{line.noun} is blamed."
        )
    if result.overall:
        return (
            f"Unclear: {kernel} is {format_ratio(result.overall.value)} over the whole range, but "
            f"no single {line.noun} shows the change. It may come in small steps, or be noise."
        )
    ratio = result.ratio
    seen = f" (their ratio lies between {ratio.low:.3f} and {ratio.high:.3f})" if ratio else ""
    return (
        f"Unclear: {old} and {new} do not differ beyond the noise{seen} on {kernel}. No "
        f"{line.noun} is blamed. Try again on a quiet machine."
    )


def _change(result: BisectResult) -> str:
    steps, ratio, overall = result.session.steps, result.ratio, result.overall
    before, after = (steps[place] for place in result.places)
    if statistic := result.statistic:
        ends = steps[0], steps[result.session.last]
        here, whole = ([step.value(statistic) for step in pair] for pair in ((before, after), ends))
        text = f"{statistic} {' → '.join(map(value_text, here))}"
        if here != whole:
            text += f" (over the whole range {' → '.join(map(value_text, whole))})"
        return text
    if ratio is None:
        text = f"{before.status} → {after.status} ({after.remark or before.remark})"
    else:
        times = " → ".join(format_time(step.time_us or 0) for step in (before, after))
        text = f"{format_ratio(ratio.value)}, {times}"
        if overall and log(ratio.value) / log(overall.value) < _MOST:
            text += f" (over the whole range {format_ratio(overall.value)})"
    if before.code == after.code:
        text += "; its code is the same, so look at the runtime"
    return text


def _sameness(result: BisectResult) -> str:
    if result.statistic is None:
        return "measures the same"
    value = result.session.steps[0].value(result.statistic)
    if result.statistic == "builds":
        return "builds both" if value else "fails to build both"
    return f"has {result.statistic} {value_text(value)} both"


def value_text(value: Any) -> str:
    if isinstance(value, str) and re.fullmatch("[0-9a-f]{32}", value):
        return value[:8]
    if isinstance(value, bool):
        return "yes" if value else "no"
    return f"{value:g}" if isinstance(value, float) else str(value)


def bisect_record(result: BisectResult) -> dict[str, Any]:
    session, (low, high) = result.session, result.places
    line, kernel = session.line, session.kernel
    steps = {
        place: {
            "revision": line.names[place],
            "commit": line.commit(line.names[place], step.entry),
            "code_hash": step.code_hash,
            "side": step.side,
            "value": step.value(result.statistic) if result.statistic and result.blames else None,
            "status": step.status or (step.entry.status if step.entry else "build_failed"),
            "time_us": step.time_us,
            "remark": step.remark,
        }
        for place, step in sorted(session.steps.items())
    }
    return {
        "outcome": result.outcome,
        "summary": summarize(result),
        "problem": kernel.problem.id,
        "backend": kernel.backend,
        "variant": kernel.variant,
        "target": session.target,
        "statistic": result.statistic if result.blames else None,
        "ratio": result.ratio.value if result.ratio else None,
        "base_commit": steps[low]["commit"] if result.blames else None,
        "commit": steps[high]["commit"] if result.blames else None,
        "suspects": line.names[low + 1 : high + 1] if result.blames else [],
        "revisions": len(line.names),
        "binaries_timed": len({step.code for step in session.steps.values() if step.status}),
        "steps": list(steps.values()),
    }
