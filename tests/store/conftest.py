"""One history that was stored night by night, and a copy of it for each test."""

import shutil
from dataclasses import replace

import pytest

from kernwatch.alerts.listing import set_triage
from kernwatch.alerts.pending import record_confirmation
from kernwatch.alerts.update import update_alerts
from kernwatch.formats.runfile import packed_name, write_packed
from kernwatch.settings import load_settings
from kernwatch.store.database import Store
from kernwatch.store.events import set_hidden
from kernwatch.store.ingest import ingest
from nights import alerts, kernels, large_by, mark_sent, night
from released import HISTORY

FEW = [kernel for kernel in kernels() if kernel.size % 256 == 0]


def arrive(store, runs):
    for data in runs:
        write_packed(store.journal_folder / packed_name(data.run.id), data)
    ingest(store, runs)
    update_alerts(store, settings=load_settings())


@pytest.fixture
def copied_empty_stores():
    """Not here, where making a store is under test."""


@pytest.fixture(scope="session")
def first_history(tmp_path_factory):
    """A slowdown from night 9, which was first seen on night 11: its id comes from that night."""

    def made(day, **header):
        return night(day, large_by(1.3 if day >= 9 else 1), of=FEW, **header)

    def shard(name, index):
        data = made(14, id=name, group="night", shard=index, shards=2)
        return replace(data, measurements=data.measurements[index - 1 :: 2])

    store = Store(tmp_path_factory.mktemp("history") / "store.duckdb")
    arrive(store, [made(day) for day in (*range(1, 8), 11)])
    (alert,) = alerts(store)
    set_triage(
        store,
        alert.id,
        "acknowledged",
        "on it\n“µ”",
        "https://example.com/1",
        settings=load_settings(),
    )
    record_confirmation(store, alert, "code", ["Made up."], settings=load_settings())
    mark_sent(store, "channel", alert)
    arrive(store, [made(12), made(13), shard("z-first", 2), shard("a-second", 1)])
    write_packed(store.journal_folder / "spare.jsonl.gz", spare := made(8, id="spare"))
    ingest(store, [spare])
    set_hidden(store, "spare", hidden=True, reason="a hot card")
    arrive(store, [made(8), made(9), made(10)])
    return store.path.parent


@pytest.fixture
def history(first_history, db):
    shutil.copytree(first_history, db.parent, dirs_exist_ok=True)
    return Store(db)


@pytest.fixture
def released(db, monkeypatch):
    """The path of a store that c90b2d2 wrote, and that nothing has opened since."""
    monkeypatch.setenv("KERNWATCH_CONFIG", str(HISTORY / "settings.toml"))
    shutil.unpack_archive(HISTORY / "store.zip", db.parent)
    return db


@pytest.fixture
def contents():
    """Every row of a store that a rebuild must bring back."""

    def read(store):
        queries = [
            "SELECT * EXCLUDE (kernel_key) FROM all_measurements",
            *(f"FROM {name}" for name in ("all_runs", "parts", "events")),
            *(f"FROM {name}" for name in ("triage", "confirmations", "hiding", "notifications")),
        ]
        with store.read() as connection:
            return {query: sorted(map(str, connection.sql(query).fetchall())) for query in queries}

    return read
