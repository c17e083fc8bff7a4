"""For faults.py: killing `backup` and `restore`, and changing single bytes of a store."""

import gzip
import re
import shutil
from collections import Counter
from collections.abc import Callable
from functools import partial
from pathlib import Path

from faults_process import Command, Done, die_before_step
from faults_world import World

from kernwatch.errors import KernwatchError
from kernwatch.store.database import Store

# The store gains a run or an event before every so many kills.
_GROW_EVERY = 8


def _grow(world: World) -> None:
    job = world.random.choice([world.any_import, world.triage, world.amend])()
    world.must(*job.arguments)
    world.acknowledged[job.key] = job.rows


def _kill(world: World, arguments: list[object], whole: Done) -> Done:
    """At a random moment, or else at a random step, of a command that went as `whole` did."""
    arguments = [*arguments, "--db", world.db]
    if world.random.random() < 0.5:
        done = Command(*arguments).kill_in_write(0, world.random.uniform(0, whole.writes[0][1]))
    else:
        step = world.random.randrange(whole.steps)
        done = Command(*arguments, prepare=partial(die_before_step, step)).wait()
    world.require_orderly(done, arguments[0])
    world.require(done.status in (0, -9), f"{arguments[0]} failed: {done.err[-400:]}")
    return done


def _until_killed(world: World, trials: int, attempt: Callable[[int], Done]) -> str:
    landed = Counter[str]()
    for trial in range(3 * trials + 10):
        if landed["killed"] < trials:
            done = attempt(trial)
            landed.update({"killed": int(done.status == -9), "mid-write": int(done.mid_write)})
    world.require(landed["killed"] == trials, "too many kills came after the command had ended")
    return f"{landed['killed']} killed, {landed['mid-write']} in the middle of a write"


def kill_backup(world: World, trials: int) -> str:
    """The store is as it was, and a backup that has a name is whole."""
    folder = world.folder / "backups"
    arguments: list[object] = ["backup", f"{folder}/"]
    world.must("check")
    whole = world.must(*arguments)

    def attempt(trial: int) -> Done:
        shutil.rmtree(folder, ignore_errors=True)
        if trial % _GROW_EVERY == 1:
            _grow(world)
        done = _kill(world, arguments, whole)
        world.audit()
        backups = [*folder.glob("*.duckdb")]
        world.require(backups or done.status, "a backup was acknowledged, and is not there")
        for backup in backups:
            _require_whole(world, backup)
        return done

    return _until_killed(world, trials, attempt)


def _require_whole(world: World, backup: Path) -> None:
    checked = Command("check", "--db", backup).wait()
    world.require(checked.status == 0, f"a backup is damaged: {checked.err[-400:]}")
    world.require(world.stored(backup) == world.acknowledged, "a backup differs from the store")


def kill_restore(world: World, trials: int) -> str:
    """A half-restored store refuses to answer or has it all, and a second try finishes it."""
    world.must("backup", path := world.folder / "backup.duckdb")
    backup, arguments = Store(path), ["restore", path]
    _grow(world)
    whole = world.must(*arguments)

    def attempt(trial: int) -> Done:
        if trial % _GROW_EVERY == 1:
            _grow(world)
        _harm(world, backup)
        done = _kill(world, arguments, whole)
        try:
            Store(world.db).require_history()
        except KernwatchError:
            world.require(done.status, "a restore was acknowledged, and the store does not answer")
        else:
            world.audit()
        if done.status:
            world.must(*arguments)
        world.audit()
        world.tidy()
        return done

    return _until_killed(world, trials, attempt)


def _harm(world: World, backup: Store) -> None:
    """Each leaves a copy of everything, in the store or in the backup."""
    store = Store(world.db)
    old_files = [store.journal_folder / path.name for path in backup.journal_folder.glob("*.gz")]
    match world.random.randrange(5):
        case 0:
            shutil.rmtree(store.journal_folder)
        case 1:
            shutil.copyfile(backup.path, store.path)
        case 2:
            store.path.write_bytes(world.random.randbytes(20_000))
            world.random.choice(sorted(old_files)).write_bytes(b"rot")
        case 3:
            for path in (store.path, *old_files):
                path.unlink()
        case _:
            _change_a_digit(world, world.random.choice(sorted(old_files)))


def _change_a_digit(world: World, path: Path) -> None:
    """A packed file is packed again, so that gzip's own checksum is no help."""
    is_packed = path.suffix == ".gz"
    text = bytearray(gzip.decompress(path.read_bytes()) if is_packed else path.read_bytes())
    text[world.random.choice([digit.start() for digit in re.finditer(rb"\d", text)])] ^= 1
    path.write_bytes(gzip.compress(text) if is_packed else text)


def _change_a_byte(world: World, path: Path) -> None:
    """One that is in use, as far as not being zero says so."""
    content = bytearray(path.read_bytes())
    while not content[at := world.random.randrange(len(content))]:
        pass
    content[at] ^= world.random.randrange(1, 256)
    path.write_bytes(content)


def damaged_bytes(world: World, trials: int) -> str:
    """A change is noticed or harmless, and neither a backup nor a rebuild takes it over."""
    for job in (world.triage(), world.amend()):
        world.finish(job)
    store, folder, outcomes = Store(world.db), world.folder / "backups", Counter[str]()
    logs = [store.logbook_folder / name for name in ("events.jsonl", "arrivals.jsonl")]
    right = world.values()
    for trial in range(trials):
        run_file = world.random.choice(sorted(store.journal_folder.glob("*.jsonl*")))
        change, path = [
            (_change_a_digit, run_file),
            (_change_a_byte, store.path),
            (_change_a_digit, world.random.choice(logs)),
            (_change_a_byte, run_file),
            (_change_a_byte, world.random.choice(logs)),
        ][trial % 5]
        change(world, path)
        done = world.attempt("backup", f"{folder}/")
        outcomes["noticed" if done.status else "harmless"] += 1
        if done.status:
            world.must_refuse(done, "kernwatch rebuild")
        else:
            world.require(change is _change_a_byte, f"a changed digit in {path.name} got past")
            world.require(world.values() == right, f"a changed byte in {path.name} got past")
        saved = [world.values(backup) for backup in folder.glob("*.duckdb")]
        world.require(saved == [right], f"after a change in {path.name}, no right backup was made")
        world.must("rebuild")
        world.require(world.values() == right, f"a change in {path.name} won")
        shutil.rmtree(folder, ignore_errors=True)
        world.tidy()
    world.must("check")
    return ", ".join(f"{number} {outcome}" for outcome, number in sorted(outcomes.items()))
