"""A link's `as_of` gives the store as it was, also after a backup, a restore and a rebuild."""

import shutil
from dataclasses import replace

import pytest

from kernwatch.errors import NotFoundError
from kernwatch.formats.runfile import packed, packed_name
from kernwatch.history.as_of import load_as_of, open_as_of
from kernwatch.model.run import Checkpoint
from kernwatch.settings import Settings
from kernwatch.store.backup import back_up
from kernwatch.store.database import Store
from kernwatch.store.ingest import ingest
from kernwatch.store.queries import INTO
from kernwatch.store.rebuild import rebuild_store, restore_store
from made_up import gemm, result, run

QUERIES = (
    "SELECT * EXCLUDE (finished) FROM run_summary",
    "SELECT * EXCLUDE (kernel_key) FROM measurements",
    "SELECT run_key, card, phase FROM checkpoints",
    "SELECT problem FROM kernels",
    "FROM ancestry",
)


def shard(number, done):
    rows = [result(gemm(64 * number + n), status="ok" if n else "wrong") for n in range(done)]
    labels = {"id": f"shard-{number}", "group": "night", "shard": number, "shards": 3, "planned": 3}
    data = run("c", rows, 3, complete=done == 3, **labels)
    for phase in ("start", "middle", "end")[:done]:
        data.checkpoints.append(Checkpoint(card=f"{number}", phase=phase, time=data.run.date))
    return data


def imported(name, size):
    return run("i", [result(gemm(size))], 4, id=f"files.{name}", group=f"{INTO}files")


ARRIVALS = [
    run("a", [result(gemm(64))]),
    shard(1, done=1),
    shard(2, done=3),
    imported("first", 8),
    shard(1, done=2),
    # A backfill, which also gives the ancestors of a stored commit.
    run("b", [result(gemm(32))], 2, ancestors=["a"]),
    run("c", [result(gemm(32))], 5, ancestors=["b", "a"]),
    imported("second", 16),
    shard(1, done=3),
    shard(3, done=3),
]


def content(store):
    with store.read() as connection:
        return [connection.execute(f"{query} ORDER BY ALL").fetchall() for query in QUERIES]


@pytest.fixture(scope="module")
def grown(tmp_path_factory):
    """The store, a backup from half-way, and each state's link and content."""
    folder, states = tmp_path_factory.mktemp("past"), []
    store = Store(folder / "store.duckdb")
    store.journal_folder.mkdir()
    for data in ARRIVALS:
        (store.journal_folder / packed_name(data.run.id)).write_bytes(packed([data]))
        ingest(store, [data])
        states.append((load_as_of(store, Settings()), content(store)))
        if len(states) == 4:
            backup = back_up(store, folder / "backup.duckdb").path
    return store, backup, states


def assert_has(store, states):
    for as_of, was in states:
        past = open_as_of(store, as_of)
        assert content(past) == was
        assert load_as_of(past, Settings()) == as_of


def test_every_earlier_state_is_as_it_was(grown):
    store, _, states = grown
    assert_has(store, states)
    _, new_runs, grown_runs = open_as_of(store, states[2][0]).snapshot
    assert (new_runs, grown_runs) == (3, 1)


def test_they_survive_a_rebuild_from_the_journal_and_a_restore(grown, tmp_path):
    store, backup, states = grown
    copy = Store(tmp_path / "copy.duckdb")
    shutil.copytree(store.journal_folder, copy.journal_folder)
    rebuild_store(copy)
    assert_has(copy, states)
    restore_store(copy, backup)
    assert_has(copy, states)


def test_a_store_that_never_had_the_state_says_so(grown):
    store, backup, states = grown
    assert_has(Store(backup), states[:4])
    for other, as_of in (Store(backup), states[4][0]), (store, replace(states[0][0], mark="0" * 8)):
        with pytest.raises(NotFoundError, match="never had exactly"):
            open_as_of(other, as_of)
