"""Pinning a sweep's winners. Every time is made up."""

import pytest

from kernwatch.model.kernel import KernelKey
from kernwatch.store.database import Store
from kernwatch.store.ingest import ingest
from kernwatch.workflows.pins import load_pins
from made_up import DEVICE, gemm, result, run, sha

A, B = "stages=2", "stages=3"
FIRST, SECOND = KernelKey(gemm(64), "iree", A), KernelKey(gemm(128), "iree", B)
WINNERS = {64: {"default": 100, A: 70, B: 90}, 128: {"default": 100, A: 120, B: 80}}


def sweep(day, times=WINNERS, **header):
    results = [
        result(gemm(size), time_us, variant=variant, tags=[f"tag{size}"], code_hash=variant)
        for size, variants in times.items()
        for variant, time_us in variants.items()
    ]
    return run(f"c{day}", results, day, **header)


@pytest.fixture
def store(db):
    ingest(Store(db), [sweep(1, target="gfx942")])
    return Store(db)


def pins(store, device=DEVICE, project="iree"):
    return set(load_pins(store, project, device))


def test_only_a_clear_winner_is_pinned(cli, db):
    others = {192: {"default": 100, A: 101}, 256: {"default": 100, A: 99}, 320: {A: 50, B: 90}}
    data = sweep(1, WINNERS | others | {384: {"default": 100}})
    same_code = {"variant": A, "code_hash": "default"}
    data.measurements += [
        result(gemm(384), 70, **same_code),
        result(gemm(64), 5, variant="stages=4", suspect="above the peak"),
    ]
    ingest(Store(db), [data])
    done = cli("pin", "--format", "json")
    assert [(pin["variant"], pin["ratio"]) for pin in done.json()] == [(B, 0.8), (A, 0.7)]
    assert pins(Store(db)) == {FIRST, SECOND}
    for words in ("1 sweep whose default is", "2 sweeps whose winner is", "default has no time"):
        assert words in done.err
    again = cli("pin", "--format", "json")
    assert again.json() == done.json() and "2 already pinned" in again.err


def test_a_newer_pin_replaces_the_older_even_if_the_clock_went_back(cli, store, monkeypatch):
    cli("pin")
    ingest(store, [sweep(2, {64: {"default": 100, A: 70, B: 50}, 128: {"default": 60, B: 80}})])
    monkeypatch.setattr("kernwatch.workflows.pins.now", lambda: "2020-01-01T00:00:00Z")
    cli("pin")
    assert pins(store) == {FIRST._replace(variant=B), SECOND}
    cli("pin", "--commit", sha("c1"))
    assert pins(store) == {FIRST, SECOND}


def test_a_selection_pins_lists_and_removes(cli, store):
    cli("pin", "--variant", B, "--problem", gemm(64))
    assert pins(store) == {FIRST._replace(variant=B)}
    cli("pin")
    listed = cli("pin", "--list", "--tag", "tag128").out
    assert gemm(128) in listed and gemm(64) not in listed
    assert "Ended 1 pin" in cli("pin", "--remove", "--problem", gemm(64)).err
    assert pins(store) == {SECOND}
    cli("pin")
    assert pins(store) == {FIRST, SECOND}


def test_pins_are_by_project_and_device_and_a_target_has_its_devices(cli, store):
    other = {64: {"default": 100, B: 70}}
    ingest(store, [sweep(1, other, id="b", device="MI300X", kind="imported")])
    ingest(store, [sweep(2, other, project="wave")])
    assert "Which project" in cli("pin", status=2).err
    cli("pin", "--project", "iree")
    assert pins(store) == {FIRST, SECOND}
    assert pins(store, "MI300X") == {FIRST._replace(variant=B)}
    assert pins(store, "gfx942") == pins(store) | pins(store, "MI300X")
    assert not pins(store, "gfx950") and not pins(store, project="wave")
    cli("pin", "--remove", "--device", "mi300x")
    assert pins(store, "gfx942") == {FIRST, SECOND}


def test_what_collect_cannot_run_is_not_pinned(cli, db, tmp_path):
    files = {"name": "llama", "problem": gemm(64)}
    for (column, name), variant in zip(files.items(), (A, "my best"), strict=True):
        rows = f"{column},variant,time_us\n{name},default,100\n{name},{variant},20"
        (tmp_path / f"{column}.csv").write_text(rows)
    where = ("--commit", "abc1234", "--device", DEVICE, "--backend", "iree")
    cli("import", *tmp_path.glob("*.csv"), *where)
    assert "2 sweeps whose imported winner" in cli("pin").err
    assert not pins(Store(db))


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("--remove", "Say which pins"),
        ("--remove --op conv", "No pin fits"),
        ("--remove --list", "only one of"),
        ("--list --branch main", "every branch"),
        ("--list --op gem", "Unknown op"),
        ("--commit abc1234", "Unknown commit"),
    ],
)
def test_a_mistake_changes_no_pin(cli, store, arguments, words):
    cli("pin")
    assert words in cli("pin", *arguments.split(), status=2).err
    assert pins(store) == {FIRST, SECOND}


def test_with_no_store_nothing_is_written(cli, db):
    assert not pins(Store(db))
    assert cli("pin", "--list", "--format", "json").json() == []
    assert "there are no runs" in cli("pin", status=2).err
    assert not list(db.parent.iterdir())


def test_pins_survive_export_backup_and_rebuild(cli, db, tmp_path, lazy_alerts):
    source, first = Store(tmp_path / "source.duckdb"), tmp_path / "first.csv"
    ingest(source, [sweep(1)])
    first.write_text(cli("export", "--db", source.path, "--format", "csv").out)
    cli("import", first)
    cli("pin")
    cli("pin", "--remove", "--problem", gemm(64))
    (tmp_path / "all.csv").write_text(cli("export", "--format", "csv").out)
    cli("import", tmp_path / "all.csv", "--db", tmp_path / "copy.duckdb")
    cli("import", Store(db).journal_folder, "--db", tmp_path / "joined.duckdb")
    cli("backup", tmp_path / "backup.duckdb")
    db.unlink()
    cli("rebuild")
    cli("check")
    for name in ("copy", "joined", "backup", db.stem):
        assert pins(Store(tmp_path / f"{name}.duckdb")) == {SECOND}
