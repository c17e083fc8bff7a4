"""Injects faults into a store, and checks that nothing acknowledged is lost or doubled.

    python benchmarks/faults.py [--quick | --kills N] [--seed N] [FAULT...]

The commands are the real ones, forked from this process to save their start-up. Besides the rows,
it requires that nothing hangs, that there is no traceback, and that each refusal says what to do.
At the end the store's file is overwritten, and `rebuild` must give the same rows, notes and alert
ids. The seed fixes every choice, but not the scheduler. The exit status is 1 on any violation.
"""

import argparse
import gzip
import json
import math
import os
import resource
import shutil
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from faults_process import Command, drop_privileges
from faults_restore import damaged_bytes, kill_backup, kill_restore
from faults_world import Job, World

from kernwatch.cli.output import print_table
from kernwatch.store.connecting import DamagedError

_DISK_MB = 96
# A collector takes seconds to start, so only some of the killed runs are finished.
_RESUME_EVERY = 3
_HOLDER = """import duckdb, sys
connection = duckdb.connect(sys.argv[1], read_only=sys.argv[2] == "True")
print(flush=True)
input()"""


def kills(make: Callable[[World], Job], world: World, trials: int) -> str:
    """Each is aimed at a random moment of a random write, as timed so far. A miss is made up."""
    job = make(world)
    writes = world.must(*job.arguments).writes
    world.acknowledged[job.key] = job.rows
    # A journal has many short writes, and the store a few long ones. Each kind gets half.
    kinds = Counter(kind for kind, _ in writes)
    weights, landed = [1 / kinds[kind] for kind, _ in writes], Counter[str]()
    for trial in range(3 * trials + 10):
        if landed["killed"] == trials:
            break
        job, (index,) = make(world), world.random.choices(range(len(writes)), weights)
        delay = world.random.uniform(0, 1.1) * writes[index][1]
        done = Command(*job.arguments, "--db", world.db).kill_in_write(index, delay)
        world.require_orderly(done, job.arguments[0])
        for at, (known, seen) in enumerate(zip(writes, done.writes, strict=False)):
            writes[at] = known[0], min(known[1], seen[1])
        landed.update({"killed": int(done.status == -9), "mid-write": int(done.mid_write)})
        try:
            world.stored()
        except DamagedError:
            # A kill can leave a block half written. The message's advice must lose nothing.
            landed["torn"] += 1
            world.must("rebuild")
        if job.arguments[0] == "collect":
            world.must("runs")  # Any command stores a dead collector's journal.
        promised = job.rows if done.status == 0 else done.journaled
        world.require(world.stored()[job.key] >= promised, f"lost some of {promised} synced rows")
        if job.arguments[0] == "collect" and trial % _RESUME_EVERY:
            world.acknowledged[job.key] = min(world.stored()[job.key], job.rows)
            world.audit()
        else:
            world.finish(job)
    world.require(landed["killed"] == trials, "too many kills came after the command had ended")
    torn = f", {landed['torn']} left a file to rebuild" * bool(landed["torn"])
    return f"{landed['killed']} killed, {landed['mid-write']} in the middle of a write{torn}"


def full_disk(world: World, trials: int) -> str:
    def backup() -> Job:
        return Job(["backup", f"{world.db.parent}/backups/"], "", 0)

    makers = [world.any_import, world.triage, world.any_import, backup]
    makers += [lambda: Job(["rebuild"], "", 0), world.collect]
    refused = 0
    with _small_disk(world) as disk:
        for trial in range(trials):
            job = makers[trial % len(makers)]()
            room = 0 if trial == 0 else int(2 ** world.random.uniform(11, 22 if job.rows else 24))
            with _leaving(room, disk) as prepare:
                done = world.attempt(*job.arguments, prepare=prepare)
                world.must("results")
            if done.status:
                refused += 1
                world.must_refuse(done, "[Mm]ake room|free space")
            world.must("runs")
            promised = job.rows if done.status == 0 else done.journaled
            world.require(world.stored()[job.key] >= promised, f"{job.arguments[0]} lost rows")
            world.finish(job) if job.rows else world.audit()
            shutil.rmtree(world.db.parent / "backups", ignore_errors=True)
            world.tidy()
    world.require(refused, "the disk was never full")
    return f"{refused} refused, by {'a full tmpfs' if disk else 'RLIMIT_FSIZE'}"


@contextmanager
def _small_disk(world: World) -> Iterator[Path | None]:
    """Moves the store to a file system of its own, where this user may mount one."""
    disk = world.folder / "disk"
    disk.mkdir()
    mount = ["mount", "-t", "tmpfs", "-o", f"size={_DISK_MB}m", "tmpfs", disk]
    if not shutil.which("mount") or subprocess.run(mount, capture_output=True).returncode:
        yield None
        return
    try:
        world.move_to(disk)
        yield disk
    finally:
        try:
            world.move_to(world.folder)
        finally:
            subprocess.run(["umount", disk], check=True)


@contextmanager
def _leaving(room: int, disk: Path | None) -> Iterator[Callable[[], None] | None]:
    if disk is None:
        # The limit holds for the file that takes the command's messages too.
        yield partial(resource.setrlimit, resource.RLIMIT_FSIZE, (room + 2048, room + 2048))
        return
    with (disk / "filler").open("wb") as filler:
        os.posix_fallocate(filler.fileno(), 0, max(1, shutil.disk_usage(disk).free - room))
    try:
        yield None
    finally:
        (disk / "filler").unlink()


def read_only(world: World, trials: int) -> str:
    """The first trials have the lock files that a writer has left, and the later ones have none."""
    jobs = [world.any_import(), world.triage(), world.collect()]
    others = [["hide", "latest"], ["rebuild"]]
    for trial in range(trials):
        for ending in ("lock", "gate") if trial else ():
            Path(f"{world.db}.{ending}").unlink(missing_ok=True)
        modes = {p: p.stat().st_mode for p in (world.db.parent, *world.db.parent.rglob("*"))}
        for path, mode in modes.items():
            path.chmod(mode & ~0o222)
        try:
            for arguments in (*(job.arguments for job in jobs), *others):
                done = world.attempt(*arguments, prepare=drop_privileges)
                world.must_refuse(done, "permissions|may write to")
            for arguments in (["alerts"], ["check"], ["backup", f"{world.folder}/backups/"]):
                world.must(*arguments, prepare=drop_privileges)
        finally:
            for path, mode in modes.items():
                path.chmod(mode)
        world.audit()
    return f"{5 * trials} writing commands refused, {3 * trials} reading ones answered"


def damaged_run_file(world: World, trials: int) -> str:
    """A damaged copy is imported, and then the intact one."""
    outcomes = Counter[str]()
    for trial in range(trials):
        job, damaged = world.run_file(), world.folder / "damaged.jsonl"
        packed = Path(str(job.arguments[1])).read_bytes()
        text = gzip.decompress(packed)
        at, lines = world.random.randrange(1, len(text)), text.splitlines(keepends=True)
        line = world.random.randrange(1, len(lines) - 1)
        versions = [
            text[:at],
            text[:at] + b"\0" * 40 + text[at + 40 :],
            packed[: at % len(packed) or 1],
            b"".join(lines[: line + 1] + lines[line:]),
            text[:at] + world.random.randbytes(200) + text[at:],
        ]
        damaged.write_bytes(versions[trial % len(versions)])
        done, found = world.attempt("import", damaged), world.stored()[job.key]
        if done.status:
            world.must_refuse(done, "[Cc]opy it again|import --help|Save it")
            world.require(not found, "a refused file left rows")
        outcomes["refused" if done.status else "in part" if found < job.rows else "whole"] += 1
        world.must(*job.arguments)
        world.acknowledged[job.key] = job.rows
        world.audit()
    return ", ".join(f"{number} {outcome}" for outcome, number in sorted(outcomes.items()))


def crowd(world: World, readers: int) -> str:
    """Two collectors and an import, with a wave of readers whenever one of them writes."""
    jobs = [world.collect(), world.collect(), world.any_import()]
    writers = [Command(*job.arguments, "--db", world.db) for job in jobs]
    sizes = world.acknowledged + Counter({job.key: job.rows for job in jobs})
    questions = [["runs"], ["results"], ["alerts"], ["check"], ["runs"]]
    waves = 0
    while not waves or any(writer.running for writer in writers):
        if waves and not sum(writer.has_written_since_asked() for writer in writers):
            time.sleep(0.01)
            continue
        asked = [questions[index % len(questions)] for index in range(readers)]
        wave = [Command(*question, "--format", "json", "--db", world.db) for question in asked]
        for (name,), reader in zip(asked, wave, strict=True):
            world.require_orderly(done := reader.wait(), name)
            world.require(done.status == 0, f"{name} failed: {done.err[-400:]}")
            for row in json.loads(done.out) if name == "runs" and not done.status else ():
                world.require(row["kernels"] == sizes[row["commit"]], "a reader saw half a run")
        waves += 1
    for job, writer in zip(jobs, writers, strict=True):
        world.require_orderly(done := writer.wait(), job.arguments[0])
        world.require(done.status == 0, f"{job.arguments[0]} failed: {done.err[-400:]}")
        world.acknowledged[job.key] = job.rows
    world.audit()
    return f"2 collectors, 1 import and {waves} waves of {readers} readers"


def held_open(world: World, trials: int) -> str:
    """First read-only. Then for writing, when readers are refused too and a collector ends."""
    longest, advice = 0.0, r"PID \d+.*Close it"
    for trial in range(trials):
        jobs = [world.triage(), *([world.any_import(), world.collect()] if trial else [])]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        command = [sys.executable, "-c", _HOLDER, str(world.db), str(not trial)]
        with subprocess.Popen(command, **pipes) as holder:
            holder.stdout.readline()
            for job in jobs:
                start = time.monotonic()
                world.must_refuse(world.attempt(*job.arguments), advice)
                longest = max(longest, time.monotonic() - start)
            if trial:
                world.must_refuse(world.attempt("rebuild"), advice)
                world.must_refuse(world.attempt("runs"), advice)
            holder.communicate(b"\n")
        world.must("runs")
        if trial:
            world.require(world.stored()[jobs[-1].key] == jobs[-1].rows, "the run was not kept")
            world.acknowledged[jobs[-1].key] = jobs[-1].rows
        for job in jobs:
            world.finish(job)
    return f"writers refused, naming the holder; the slowest took {longest:.0f} s"


def destroyed(world: World, _trials: int) -> str:
    world.audit_journal()
    events = sum(key.startswith(("note", "branch")) for key in world.acknowledged)
    return f"{world.acknowledged.total() - events:,} results and {events} events after the rebuild"


# Each fault, with its trials in full and with --quick.
FAULTS: dict[str, tuple[Callable[[World, int], str], int, int]] = {
    "kill-collect": (partial(kills, World.collect), 24, 0),
    "kill-import": (partial(kills, World.any_import), 38, 2),
    "kill-triage": (partial(kills, World.triage), 38, 2),
    "kill-amend": (partial(kills, World.amend), 38, 1),
    "kill-backup": (kill_backup, 20, 1),
    "kill-restore": (kill_restore, 24, 1),
    "damaged-bytes": (damaged_bytes, 30, 1),
    "full-disk": (full_disk, 12, 1),
    "read-only": (read_only, 2, 1),
    "damaged-run-file": (damaged_run_file, 15, 2),
    "crowd": (crowd, 20, 0),
    "held-open": (held_open, 2, 0),
    "destroyed": (destroyed, 1, 1),
}
# Of each 1,000 kills. A collector takes seconds to start.
_SHARES = {
    **{"kill-collect": 10, "kill-import": 150, "kill-triage": 200},
    **{"kill-amend": 280, "kill-backup": 200, "kill-restore": 160},
}
# After so many kills a store is destroyed and rebuilt, and a new one keeps the next kills cheap.
_KILLS_OF_A_STORE = 50


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("faults", nargs="*", metavar="FAULT", help=", ".join(FAULTS))
    parser.add_argument("--quick", action="store_true", help="The few trials that CI makes.")
    parser.add_argument("--trials", type=int, help="For each fault, in place of its own number.")
    parser.add_argument("--kills", type=int, help="So many kills in all, and the damaged bytes.")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    if odd := set(arguments.faults) - set(FAULTS):
        parser.error(f"unknown fault {min(odd)}; choose from {', '.join(FAULTS)}")
    rows = []
    with tempfile.TemporaryDirectory(prefix="kernwatch-faults-") as name:
        _isolate(Path(name))
        for number, plan in enumerate(_plans(arguments)):
            (folder := Path(name, str(number))).mkdir()
            world, before = World(folder, arguments.seed + number), 0
            for fault, trials in plan:
                seen = FAULTS[fault][0](world, trials)
                rows.append((fault, trials, len(world.violations) - before, seen))
                print(f"{fault}: {seen}", file=sys.stderr, flush=True)
                for violation in world.violations[before:]:
                    print(f"  VIOLATION: {violation}", file=sys.stderr, flush=True)
                before = len(world.violations)
            shutil.rmtree(folder)
    headings = ("fault", ">trials", ">violations", "seen")
    columns = {heading: lambda row, key=heading: row[key] for heading in headings}
    print_table([dict(zip(headings, row, strict=True)) for row in rows], columns)
    killed = sum(trials for fault, trials, *_ in rows if fault in _SHARES)
    violations = sum(row[2] for row in rows)
    print(f"{killed:,} kills, {violations:,} violations")
    return int(bool(violations))


def _plans(arguments: argparse.Namespace) -> Iterator[list[tuple[str, int]]]:
    """For each store, its faults and their trials."""
    chosen = [fault for fault in FAULTS if fault in (arguments.faults or FAULTS)]
    if not arguments.kills:
        sizes = {fault: arguments.trials or FAULTS[fault][1 + arguments.quick] for fault in chosen}
        yield [(fault, trials) for fault, trials in sizes.items() if trials]
        return
    shares = {fault: _SHARES[fault] for fault in chosen if fault in _SHARES}
    for fault, share in shares.items():
        total = math.ceil(arguments.kills * share / sum(shares.values()))
        for done in range(0, total, _KILLS_OF_A_STORE):
            yield [(fault, min(_KILLS_OF_A_STORE, total - done)), ("destroyed", 1)]
    if "damaged-bytes" in chosen:
        yield [("damaged-bytes", math.ceil(arguments.kills / 15))]


def _isolate(folder: Path) -> None:
    """The user's own settings could send a notice, or publish these made-up runs."""
    for name in [name for name in os.environ if name.startswith(("KERNWATCH_", "GITHUB_"))]:
        del os.environ[name]
    (folder / "kernwatch.toml").touch()
    os.environ["KERNWATCH_CONFIG"] = str(folder / "kernwatch.toml")
    # It stops and kills collectors, which must not keep the machine's own waiting.
    os.environ["KERNWATCH_LOCK_DIR"] = str(folder.absolute())


if __name__ == "__main__":
    sys.exit(main())
