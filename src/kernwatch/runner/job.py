"""Recording a build or a measurement as a run."""

import gzip
import json
import os
import platform
import re
import shutil
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path

from kernwatch.backends.iree.compiler import MODULE_FILE, PACKED_MODULE_FILE
from kernwatch.errors import InputError
from kernwatch.formats.records import from_record, to_record
from kernwatch.formats.runfile import RunWriter
from kernwatch.model.device import Card, vendor_of
from kernwatch.model.kernel import Kernel, digest
from kernwatch.model.run import Checkpoint, Measurement, Revision, Run, RunData, new_run_id, now
from kernwatch.ops import kernel_of
from kernwatch.runner.build.pool import Backlog, Build
from kernwatch.runner.measure.lane import Shared
from kernwatch.runner.progress import Budget, Progress
from kernwatch.runner.site import HERE, Site
from kernwatch.runner.toolchains import Toolchains

# Recording a build or a measurement as a run. Needs no store.


@dataclass(frozen=True)
class Job:
    """What the runs of one command have in common."""

    build: Build
    revision: Revision
    # Equal for all shards of one selection.
    plan_hash: str
    shard: tuple[int, int] = (1, 1)
    date: str | None = None
    origin: str | None = None
    # None is the profiler, or a fallback for a backend that it does not see.
    clock: str | None = None
    budget: Budget = field(default_factory=Budget)
    backlog: Backlog | None = None

    @property
    def unbuilt(self) -> list[Kernel]:
        """The kernels that `build` lacks so far, for want of time."""
        return self.backlog.kernels if self.backlog else []

    def build_more(self) -> Build:
        """The next batch, which also joins `build`."""
        assert self.backlog
        batch = self.backlog.build_next()
        self.build.entries.extend(batch.entries)
        return batch

    def new_run(self, cards: Sequence[Card], repeat: int = 0) -> Run:
        """Without cards, a run that only builds."""
        device = cards[0].device if cards else self.build.target
        revision, started = self.revision, now()
        # Another clock makes another job, which neither resumes nor joins this one.
        plan_hash = digest(self.plan_hash, self.clock) if self.clock else self.plan_hash
        same_job = (revision.project, revision.branch, revision.commit, device, plan_hash)
        workflow = os.environ.get("GITHUB_RUN_ID")
        return Run(
            id=new_run_id() + (f"-r{repeat + 1}" if repeat else ""),
            kind="measured" if cards else "built",
            revision=revision,
            device=device,
            date=self.date or started,
            started=started,
            target=self.build.target,
            host=platform.node(),
            planned=len(self.build.entries) + len(self.unbuilt),
            group=digest(same_job, self.shard[1], repeat, workflow) if self.shard[1] > 1 else None,
            shard=self.shard[0],
            shards=self.shard[1],
            cards=list(cards),
            plan_hash=plan_hash,
            origin=self.origin,
        )

    def made(self, earlier: Run, cards: Sequence[Card]) -> bool:
        """Whether `earlier` is a run of this very job."""

        def identity(run: Run) -> tuple[object, ...]:
            revision = run.revision
            where = (revision.project, revision.branch, revision.commit, run.device, run.method)
            return *where, run.plan_hash, run.shard, run.shards

        return identity(earlier) == identity(self.new_run(cards))

    def continues(self, data: RunData, cards: Sequence[Card], repeats: int = 1) -> bool:
        """Whether this job left off at `data`: within that run, or before its last repeat."""
        more = not data.complete or repeat_of(data.run) + 1 < repeats
        return more and self.made(data.run, cards)


def repeat_of(run: Run) -> int:
    """Counted from 0. The id of each repeat after the first ends in its number."""
    number = re.search(r"-r(\d+)$", run.id)
    return int(number[1]) - 1 if number else 0


def built_run(job: Job) -> RunData:
    """Kernels that had nothing to compile say nothing of the commit, and are left out."""
    entries = [entry for entry in job.build.entries if entry.status != "built" or entry.artifact]
    run = replace(job.new_run(cards=()), planned=len(entries))
    return RunData(run, entries, complete=True)


def start_run(job: Job, cards: Sequence[Card], repeat: int = 0, site: Site = HERE) -> RunData:
    if job.build.target != cards[0].target:
        raise InputError(
            f"These kernels were built for {job.build.target}, and {cards[0].device} is "
            f"{cards[0].target}. Build with --target {cards[0].target}."
        )
    dtypes = {kernel_of(entry).problem.dtype for entry in job.build.entries}
    dtypes |= {kernel.problem.dtype for kernel in job.unbuilt}
    return RunData(replace(job.new_run(cards, repeat), peaks=site.peaks(cards[0], dtypes)))


def measure_run(
    data: RunData,
    job: Job,
    cards: Sequence[Card],
    writer: RunWriter,
    toolchains: Toolchains,
    progress: Progress,
    timeout: float,
    site: Site = HERE,
    batches: Iterable[Build] | None = None,
) -> None:
    """Measure what `data` still lacks, adding each result to it and to the run file.

    `batches` replaces the job's build, and is asked for the next when one has been measured.
    """

    def record(item: Measurement | Checkpoint) -> None:
        writer.write(item)
        if isinstance(item, Measurement):
            data.measurements.append(item)

    clocks = {result.backend: result.clock for result in data.measurements if result.clock}
    try:
        for build in batches or [job.build]:
            done = {result.key for result in data.measurements}
            waiting = [entry for entry in build.entries if entry.key not in done]
            not_built = [entry for entry in waiting if entry.status != "built"]
            ready = [entry for entry in waiting if entry.status == "built"]
            writer.write(*not_built)
            data.measurements += not_built
            shared = Shared(toolchains, build.root, timeout, clocks, clock=job.clock)
            site.preload(ready, cards[0], shared, progress, job.budget.left / 2)
            site.measure(ready, cards, shared, record, progress)
        data.complete = True
    finally:
        writer.end(complete=data.complete)


# A built folder: what `build --out` writes and `measure` reads, perhaps on another machine.


_MANIFEST = "build.json"
_FORMAT = 1


def require_usable(folder: Path) -> None:
    """Checked before a long build, not after it."""
    if folder.exists() and not folder.is_dir():
        raise InputError(f"--out {folder} is a file. Give a folder.")
    folder.mkdir(parents=True, exist_ok=True)


def write_folder(folder: Path, job: Job) -> None:
    build = job.build
    for artifact in {entry.artifact for entry in build.entries if entry.artifact}:
        shutil.copytree(build.root / artifact, folder / "kernels" / artifact, dirs_exist_ok=True)
        _unpack_module(folder / "kernels" / artifact)
    manifest = {
        "format": _FORMAT,
        "target": build.target,
        "revision": asdict(job.revision),
        "plan_hash": job.plan_hash,
        "shard": job.shard,
        "date": job.date,
        "kernels": [to_record(entry) for entry in build.entries],
    }
    unfinished = folder / f"{_MANIFEST}.tmp"
    unfinished.write_text(json.dumps(manifest, indent=1), encoding="utf-8")
    unfinished.replace(folder / _MANIFEST)


def _unpack_module(kernel: Path) -> None:
    """So that IREE's own tools can run it too."""
    if (packed := kernel / PACKED_MODULE_FILE).exists():
        (kernel / MODULE_FILE).write_bytes(gzip.decompress(packed.read_bytes()))
        packed.unlink()


def read_folder(folder: Path) -> Job:
    path = folder / _MANIFEST
    if not path.is_file():
        raise InputError(
            f"{folder} is not a built folder: it has no {_MANIFEST}. Make one with "
            "`kernwatch build --target TARGET --out DIR`."
        )
    try:
        manifest = json.loads(path.read_text(encoding="utf-8"))
        if manifest["format"] > _FORMAT:
            raise InputError("a newer kernwatch wrote it")
        vendor_of(manifest["target"])
        entries = [from_record(Measurement, record) for record in manifest["kernels"]]
        revision = from_record(Revision, manifest["revision"])
        plan_hash, (index, count), date = (manifest[key] for key in ("plan_hash", "shard", "date"))
    except (ValueError, KeyError, TypeError, InputError) as error:
        raise InputError(f"Cannot read {path}: {error}. Build the folder again.") from error
    root = folder.absolute() / "kernels"
    for name in (entry.artifact for entry in entries if entry.artifact):
        if not (re.fullmatch(r"\w+", name) and (root / name).is_dir()):
            raise InputError(
                f"{folder} lacks kernels/{name}. Copy the whole folder, or build again."
            )
    return Job(Build(manifest["target"], entries, root), revision, plan_hash, (index, count), date)
