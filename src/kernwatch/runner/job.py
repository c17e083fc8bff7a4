"""A job's kernels, the runs that record them, and the folder that carries them. Needs no store."""

import json
import os
import platform
import re
import shutil
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, TypeVar

from kernwatch import files
from kernwatch.backends.registry import get_backend
from kernwatch.errors import InputError
from kernwatch.formats.records import describe, from_record, to_record
from kernwatch.formats.runfile import RunWriter
from kernwatch.formats.workloads import as_attributes
from kernwatch.model.device import vendor_of
from kernwatch.model.kernel import Kernel, digest
from kernwatch.model.metric import Metric, count_of
from kernwatch.model.problem import ProblemRecord
from kernwatch.model.run import Checkpoint, Measurement, Revision, Run, RunData, new_run_id, now
from kernwatch.model.workload import Workload
from kernwatch.runner.build.backlog import Backlog
from kernwatch.runner.build.pool import Build, has_source
from kernwatch.runner.measure.lane import LaneContext
from kernwatch.runner.progress import NO_LIMIT, Budget, Progress
from kernwatch.runner.site import PRELOADED, Machine
from kernwatch.runner.timings import Part, timed

_MANIFEST = "build.json"
_FORMAT = 1
# Leaves the cards to others for the length of a block.
Pause = Callable[[], AbstractContextManager[None]]
_Keyed = TypeVar("_Keyed", Kernel, Measurement)


@dataclass(frozen=True)
class Job:
    """What the runs of one command have in common."""

    # What is built so far.
    build: Build
    revision: Revision
    # Equal for all shards of one selection.
    plan_hash: str
    shard: tuple[int, int] = (1, 1)
    date: str | None = None
    selection: dict[str, Any] | None = None
    metrics: list[Metric] = field(default_factory=list)
    # Those of users' kernel files, by id.
    problems: dict[str, ProblemRecord] = field(default_factory=dict)
    # Its runs carry them to whichever store they reach.
    workloads: Sequence[Workload] = ()
    origin: str | None = None
    budget: Budget = NO_LIMIT
    backlog: Backlog | None = None
    # The results of the built kernels that need no timing, and how to find those of a new batch.
    skipped: list[Measurement] = field(default_factory=list)
    find_skipped: Callable[[Build], list[Measurement]] = lambda _: []
    pause: Pause = nullcontext

    @property
    def unbuilt(self) -> list[Kernel]:
        return self.backlog.kernels if self.backlog else []

    def is_building(self) -> bool:
        return bool(self.backlog and self.backlog.is_building)

    def problem_records(self) -> list[ProblemRecord]:
        keys = (kernel.key for kernels in (self.build.entries, self.unbuilt) for kernel in kernels)
        return [describe(name, self.problems) for name in {key.problem for key in keys}]

    @timed(Part.BUILD)
    def build_next(self) -> Build:
        """The backlog's next batch, which also joins `build`."""
        assert self.backlog
        with nullcontext() if self.backlog.is_ready else self.pause():
            batch = self.backlog.build_next()
        self.build.entries.extend(batch.entries)
        self.skipped.extend(self.find_skipped(batch))
        return batch

    def new_run(self, machine: Machine, repeat: int = 0) -> Run:
        revision, started = self.revision, now()
        # Another clock makes another job, which neither resumes nor joins this one.
        plan_hash = digest(self.plan_hash, machine.clock) if machine.clock else self.plan_hash
        same_job = (revision.project, revision.branch, revision.commit, machine.device, plan_hash)
        workflow = os.environ.get("GITHUB_RUN_ID")
        return Run(
            id=new_run_id() + (f"-r{repeat + 1}" if repeat else ""),
            kind="measured" if machine.cards else "built",
            revision=revision,
            device=machine.device,
            date=self.date or started,
            started=started,
            target=self.build.target,
            host=platform.node(),
            planned=len(self.build.entries) + len(self.unbuilt),
            group=digest(same_job, self.shard[1], repeat, workflow) if self.shard[1] > 1 else None,
            shard=self.shard[0],
            shards=self.shard[1],
            cards=list(machine.cards),
            plan_hash=plan_hash,
            origin=self.origin,
            metrics=self.metrics,
            selection=self.selection,
            attributes=as_attributes(self.workloads),
        )

    def owns(self, earlier: Run, machine: Machine) -> bool:
        """Whether `earlier` is a run of this job."""

        def identity(run: Run) -> tuple[object, ...]:
            revision = run.revision
            where = (revision.project, revision.branch, revision.commit, run.device, run.method)
            return *where, run.plan_hash, run.shard, run.shards

        return identity(earlier) == identity(self.new_run(machine))

    def continues(self, data: RunData, machine: Machine, repeats: int = 1) -> bool:
        """Whether this job left off at `data`: within that run, or before its last repeat."""
        more = not data.complete or repeat_of(data.run) + 1 < repeats
        return more and self.owns(data.run, machine)


def repeat_of(run: Run) -> int:
    """Counted from 0. The id of each repeat after the first ends in its number."""
    number = re.search(r"-r(\d+)$", run.id)
    return int(number[1]) - 1 if number else 0


def built_run(job: Job, machine: Machine) -> RunData:
    """Kernels that had nothing to compile say nothing of the commit, and are left out."""
    entries = [
        entry
        for entry in job.build.entries
        if entry.status != "built" or (entry.artifact and has_source(entry.backend))
    ]
    run = replace(job.new_run(machine), planned=len(entries))
    return RunData(run, entries, complete=True, problems=job.problems)


def start_run(job: Job, machine: Machine, repeat: int = 0) -> RunData:
    """A run with no results yet, and with the device's peaks."""
    if job.build.target != machine.target:
        raise InputError(
            f"These kernels were built for {job.build.target}, and {machine.device} is "
            f"{machine.target}. Build with --target {machine.target}."
        )
    dtypes = {problem.dtype for problem in job.problem_records() if problem.dtype}
    run = job.new_run(machine, repeat)
    peaks = machine.site.peaks(machine.cards[0], dtypes, machine.toolchains)
    return RunData(replace(run, peaks=peaks))


def write_header(data: RunData, job: Job, writer: RunWriter, *, resumed: bool) -> None:
    """A run that is resumed has its first line, but may have begun without the job's metrics."""
    if resumed:
        writer.write(*(metric for metric in job.metrics if metric not in data.run.metrics))
    else:
        writer.write(data.run)


def measure_run(
    data: RunData, job: Job, machine: Machine, writer: RunWriter, progress: Progress
) -> None:
    """Build and measure what `data` still lacks, adding each result to it and to the run file."""

    @timed(Part.JOURNAL)
    def record(*items: Measurement | Checkpoint) -> None:
        writer.write(*items)
        data.measurements.extend([item for item in items if isinstance(item, Measurement)])

    def lacking(items: Sequence[_Keyed]) -> list[_Keyed]:
        done = {result.key for result in data.measurements}
        return [item for item in items if item.key not in done]

    def measure(build: Build) -> None:
        record(*lacking(job.skipped))
        record(*(entry for entry in lacking(build.entries) if entry.status != "built"))
        ready = lacking(build.entries)
        shared = LaneContext(
            machine.toolchains,
            build.root,
            machine.timeout,
            clocks,
            clock=machine.clock,
            spares=machine.spares,
            is_building=job.is_building,
        )
        machine.site.measure(ready, machine.cards, shared, record, progress, job.budget.left / 2)

    clocks = {result.backend: result.clock for result in data.measurements if result.clock}
    try:
        measure(job.build)
        while lacking(job.unbuilt):
            if job.budget.is_limited:
                unbuilt = count_of(len(job.unbuilt), "unbuilt kernel")
                progress.say(f"There is time left for the {unbuilt}.")
            machine.expect(kernel.backend for kernel in job.unbuilt)
            measure(job.build_next())
        data.complete = True
    finally:
        writer.end(complete=data.complete)


# A built folder: what `build --out` writes and `measure` reads, perhaps on another machine.


@dataclass(frozen=True)
class _Manifest:
    target: str
    revision: Revision
    plan_hash: str
    shard: tuple[int, int]
    date: str | None
    kernels: list[Measurement]
    selection: dict[str, Any] | None = None
    problems: list[ProblemRecord] = field(default_factory=list)
    workloads: list[Workload] = field(default_factory=list)


def prepare_folder(folder: Path) -> None:
    """Before a long build, so that a bad folder is refused at once."""
    if folder.exists() and not folder.is_dir():
        raise InputError(f"--out {folder} is a file. Give a folder.")
    folder.mkdir(parents=True, exist_ok=True)


def write_folder(folder: Path, job: Job) -> None:
    build = job.build
    for artifact, backend in {e.artifact: e.backend for e in build.entries if e.artifact}.items():
        copy, local = folder / "kernels" / artifact, shutil.ignore_patterns(f"{PRELOADED}*")
        shutil.copytree(build.root / artifact, copy, ignore=local, dirs_exist_ok=True)
        get_backend(backend).export(copy)
    manifest = {
        "format": _FORMAT,
        "target": build.target,
        "revision": asdict(job.revision),
        "plan_hash": job.plan_hash,
        "shard": job.shard,
        "date": job.date,
        "selection": job.selection,
        "problems": [vars(problem) for problem in job.problems.values()],
        "kernels": [to_record(entry) for entry in build.entries],
        **as_attributes(job.workloads),
    }
    files.write_whole(folder / _MANIFEST, json.dumps(manifest, indent=1).encode())


def read_folder(folder: Path) -> Job:
    path = folder / _MANIFEST
    if not path.is_file():
        raise InputError(
            f"{folder} is not a built folder: it has no {_MANIFEST}. Make one with "
            "`kernwatch build --target TARGET --out DIR`."
        )
    try:
        record = json.loads(path.read_text(encoding="utf-8"))
        if record["format"] > _FORMAT:
            raise InputError("a newer kernwatch wrote it")
        manifest = from_record(_Manifest, record)
        vendor_of(manifest.target)
    except (ValueError, KeyError, TypeError, InputError) as error:
        raise InputError(f"Cannot read {path}: {error}. Build the folder again.") from error
    root = folder.absolute() / "kernels"
    for name in (entry.artifact for entry in manifest.kernels if entry.artifact):
        if not (re.fullmatch(r"\w+", name) and (root / name).is_dir()):
            raise InputError(
                f"{folder} lacks kernels/{name}. Copy the whole folder, or build again."
            )
    build = Build(manifest.target, manifest.kernels, root)
    return Job(
        build,
        manifest.revision,
        manifest.plan_hash,
        manifest.shard,
        manifest.date,
        manifest.selection,
        problems={problem.id: problem for problem in manifest.problems},
        workloads=manifest.workloads,
    )
