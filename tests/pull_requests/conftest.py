import shutil
from dataclasses import replace

import pytest

import quiet_main
from kernwatch.model.run import Checkpoint
from kernwatch.store.database import Store
from kernwatch.store.ingest import ingest
from made_up import sha
from nights import KERNELS, hashes, large_by, night

MAIN = [f"c{day}" for day in range(1, 14)]


def with_canaries(data, factor=1):
    times = {"compute": 30.0 * factor, "memory": 50.0 * factor, "launch": 2.0}
    data.checkpoints.append(
        Checkpoint(card="0", phase="start", time=data.run.date, canaries_us=times)
    )
    return data


@pytest.fixture(scope="session")
def main_store(tmp_path_factory):
    """Main ran at c1 to c10, not at c11, and at c12 and c13, where the large GEMMs got faster."""
    store = Store(tmp_path_factory.mktemp("main") / "main.duckdb")
    nights = [
        night(
            day,
            large_by(0.5 if day > 11 else 1),
            hashes(lambda kernel, day=day: kernel.large and day > 11),
            ancestors=MAIN[: day - 1][::-1],
        )
        for day in (*range(1, 11), 12, 13)
    ]
    ingest(store, map(with_canaries, nights))
    return store


@pytest.fixture
def store(main_store, db):
    shutil.copy(main_store.path, db)
    return Store(db)


@pytest.fixture
def push(store):
    """Stores a head of #7, which forked at c11. As with --changed-since, it times what changed."""

    def add(name, ratio=1.0, changed=lambda kernel: kernel.large, *, day=20, after=(), **more):
        def fields(kernel):
            if changed(kernel):
                return {"code_hash": f"{kernel}{name}"} | more.get("values", {})
            return hashes(status="built", clock=None)(kernel)

        line = MAIN[:11][::-1]
        data = night(
            day, lambda _: ratio, fields, of=KERNELS, commit=name, ancestors=[*after, *line]
        )
        revision = replace(
            data.run.revision,
            branch=more.get("branch", "topic"),
            pull_request=7,
            base_line=[sha(commit) for commit in line],
        )
        data.run = replace(data.run, revision=revision)
        ingest(store, [with_canaries(data, more.get("machine", 1))])
        return sha(name)

    return add


@pytest.fixture(scope="session")
def quiet_store(tmp_path_factory):
    store = Store(tmp_path_factory.mktemp("quiet") / "main.duckdb")
    ingest(store, map(quiet_main.made, range(1, 13)))
    return store


@pytest.fixture
def gate(quiet_store, db, cli):
    """Adds runs to twelve quiet nights, gates #7, and gives the JSON."""
    shutil.copy(quiet_store.path, db)

    def run(*runs, status, flags=()):
        ingest(Store(db), runs)
        done = cli(
            "compare", "--pr", 7, "--fail-on-regression", "--format", "json", *flags, status=status
        )
        return done.json() if done.out else done.err

    return run
