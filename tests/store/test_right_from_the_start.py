"""Runs with wrong labels, amended or hidden, leave the store that right ones would have made."""

import random
from dataclasses import replace

import duckdb
import pytest

from kernwatch.formats.runfile import packed_name, write_packed
from kernwatch.history.runs import Scope, list_runs
from kernwatch.model.selection import Selection
from kernwatch.report.records import comparison_record
from kernwatch.settings import load_settings
from kernwatch.store.database import Store
from kernwatch.store.events import set_hidden
from kernwatch.store.ingest import add_runs, ingest
from kernwatch.store.labels import apply_labels
from kernwatch.store.logbook import Hiding, add_events, event_of
from kernwatch.store.upgrade import initialise
from kernwatch.workflows.amend import Amend, amend
from kernwatch.workflows.compare import Compare, compare
from kernwatch.workflows.context import Context
from made_up import gemm, result, run, sha

pytestmark = pytest.mark.usefixtures("lazy_alerts")

COMMITS, DEVICES = 7, ("Card A", "Card B")


def right_runs(chance):
    """Nights in any order of arrival. Some have git's ancestry, and some share a commit."""
    runs = []
    for index, n in enumerate([*range(COMMITS), *chance.choices(range(COMMITS), k=3)]):
        rows = [result(gemm(size), chance.choice([100, 150]) + index / 100) for size in (8, 16)]
        line = [f"c{earlier}" for earlier in reversed(range(n))] * (chance.random() < 0.3)
        labels = {"branch": "main", "device": DEVICES[0]}
        if index >= COMMITS:
            labels = {"branch": chance.choice(["main", "next"]), "device": chance.choice(DEVICES)}
        day = 10 + 3 * n + index // COMMITS
        runs.append(run(f"c{n}", rows, day, ancestors=line, id=f"run{index}", **labels))
    chance.shuffle(runs)
    return runs


def wrong_labels(data, chance):
    """Without a checkout, `amend` cannot give a run the commit and date that git would."""
    other = sha(f"c{chance.randrange(COMMITS)}")
    wrong = {
        "project": "other",
        "branch": chance.choice(["master", "main", "next"]),
        "device": chance.choice([*DEVICES, "Card C"]),
        "commit": chance.choice([other, other[:4], data.run.revision.commit[:5], sha("none")]),
        "date": chance.choice(["2062-01-01T00:00:00Z", "2019-01-01T00:00:00Z"]),
    }
    names = list(wrong)[: 3 if data.run.revision.ancestors else None]
    return {name: wrong[name] for name in chance.sample(names, chance.randint(1, 3))}


def labelled(data, **labels):
    own = {name: labels.pop(name) for name in ("date", "device") if name in labels}
    labels |= {"commit_date": own["date"]} if "date" in own else {}
    return replace(
        data, run=replace(data.run, revision=replace(data.run.revision, **labels), **own)
    )


def bad_run(index, chance):
    """It contradicts the others in all that a run says of its commit."""
    names = [f"c{n}" for n in chance.sample(range(COMMITS + 1), 4)]
    data = run(
        names[0], [result(gemm(8), 1), result(gemm(32))], ancestors=names[1:], id=f"bad{index}"
    )
    return labelled(data, date=chance.choice(["2062-01-01T00:00:00Z", "2019-01-01T00:00:00Z"]))


def store_runs(store, runs):
    for data in runs:
        write_packed(store.journal_folder / packed_name(data.run.id), data)
    ingest(store, runs)


def answers(store):
    """The order of history, every result, and comparisons."""
    context = Context(load_settings(), store.path)
    keys = ["run", "project", "branch", "commit", "device", "date", "commit_date", "order_source"]
    with store.read() as connection:
        rows = connection.execute("SELECT * EXCLUDE (run_key, kernel_key) FROM measurements")
        results = sorted(map(str, rows.fetchall()))
    comparisons = [
        comparison_record(compare(Compare(*sides, None, Scope(), Selection()), context))
        | {"url": None}  # It is pinned to what each store was given.
        for sides in (("latest~1", "latest"), (sha("c0"), sha("c3")))
    ]
    return list_runs(store, Scope())[keys].to_dict("records"), results, comparisons


@pytest.mark.parametrize("seed", range(2))
def test_a_corrected_store_is_one_that_was_right_from_the_start(seed, cli, db):
    chance = random.Random(seed)
    right, corrected = Store(db.with_name("right.duckdb")), Store(db)
    ingest(right, runs := right_runs(chance))
    mistakes = {data.run.id: wrong_labels(data, chance) for data in chance.sample(runs, 5)}
    arriving = [labelled(data, **mistakes.get(data.run.id, {})) for data in runs]
    for index in range(2):
        arriving.insert(chance.randrange(len(runs)), bad_run(index, chance))
    store_runs(corrected, arriving[:8])
    backup = cli("backup", db.with_name("backup.duckdb")).out.strip()
    store_runs(corrected, arriving[8:])
    set_hidden(corrected, "bad0", hidden=True)
    for data in (data for data in runs if data.run.id in mistakes):
        true = vars(data.run) | vars(data.run.revision)
        flags = {name: true[name] for name in mistakes[data.run.id]}
        amend(Amend(data.run.id, **flags), Context(load_settings()))
    set_hidden(corrected, "bad1", hidden=True)

    expected = answers(right)
    assert answers(corrected) == expected
    cli("rebuild")
    assert answers(corrected) == expected
    cli("restore", backup)
    assert answers(corrected) == expected
    cli("export", "--output", file := db.with_name(f"all.{('csv', 'parquet')[seed % 2]}"))
    cli("import", file, "--db", copy := db.with_name("copy.duckdb"))
    assert answers(Store(copy)) == expected


def test_storing_night_by_night_gives_the_order_that_all_the_labels_do():
    chance = random.Random(0)
    connection = initialise(duckdb.connect())
    add_events(connection, [event_of(Hiding(f"run{n}", "2025-01-01", True, "")) for n in (3, 11)])

    def history():
        return [set(connection.execute(f"FROM {t}").fetchall()) for t in ("commits", "ancestry")]

    for index in range(30):
        n = max(index // 2 + chance.choice([1, 0, 0, 0, -3]), 0)
        line = [f"c{k}" for k in reversed(range(2 * n))][: chance.choice([0, 1, 3, 99])]
        day = 10 + 2 * n + chance.choice([0, 0, -5, 1])
        data = run(f"c{2 * n}", [], day, ancestors=line, id=f"run{index}")
        short = {"commit": data.run.revision.commit[:8]} if index % 7 == 6 else {}
        add_runs(connection, [labelled(data, **short)])
        before = history()
        apply_labels(connection)
        assert history() == before
