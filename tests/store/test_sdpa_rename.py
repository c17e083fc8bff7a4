"""The first release's torch attention on NVIDIA reads as the pinned variant, and nothing else."""

import gzip
import json
import shutil
from dataclasses import replace

import duckdb
import pytest

from kernwatch.formats.format1 import true_variant
from kernwatch.formats.runfile import RunWriter, read_run_file
from kernwatch.formats.suites import MODEL_SUITES, suite_problems
from kernwatch.history.runs import Scope, list_runs
from kernwatch.history.trends import backend_pairs, load_commit_times
from kernwatch.model.selection import Selection
from kernwatch.runner.plan import make_plan
from kernwatch.runner.toolchains import Toolchains
from kernwatch.store.database import Store
from kernwatch.store.ingest import ingest
from kernwatch.workflows.importing import sample_store
from made_up import result, run
from released import FIXTURES, HISTORY, IDS, NVIDIA, PINNED, TOLD, require_rows

OLD_RUNS = HISTORY / "runs.jsonl.gz"
FLASH = next(iter(PINNED))


def rows(db, query):
    with Store(db).read() as connection:
        return connection.execute(query).fetchall()


def torch_attention(db):
    query = """SELECT run, problem, variant, time_us FROM measurements
               WHERE backend = 'torch' AND op = 'attention' ORDER BY ALL"""
    return rows(db, query)


def new_night(day, slower=1.0):
    """Night 16 again, with a `default` beside each pinned kernel that takes 60% of its time."""
    (last,) = (data for data in read_run_file(OLD_RUNS) if data.run.id == "nvidia-16")
    chosen = [
        result(problem, 60 * (place + 1) * slower, backend="torch", code_hash=f"cudnn{slower}")
        for place, problem in enumerate(PINNED)
    ]
    names = {name: getattr(last.run, name) for name in ("device", "target", "host", "cards")}
    results = last.measurements + chosen
    return run(f"c{day}", results, day, ancestors=[f"c{day - 1}"], project="made-up", **names)


def store_nights(cli, folder, *nights):
    with RunWriter(folder / "new.jsonl") as writer:
        for data in nights:
            writer.write(data.run, *data.measurements)
            writer.end(complete=True)
    cli("import", writer.path)


def alerts(cli):
    return {
        alert["id"]: (alert["state"], [kernel["variant"] for kernel in alert["kernels"]])
        for alert in cli("alerts", "--all", "--format", "json").json()
    }


def test_a_store_is_backed_up_and_renamed_once_and_its_run_files_stay(cli, released):
    def run_files():
        return {path: path.read_bytes() for path in Store(released).journal_folder.glob("*.jsonl*")}

    before, files = released.read_bytes(), run_files()
    assert "Upgraded" in cli("runs").err
    assert ": 0 stored" in cli("import", OLD_RUNS).err
    require_rows(Store(released), HISTORY)
    assert run_files() == files
    store_nights(cli, released.parent, new_night(18))
    assert "Upgraded" not in cli("runs").err
    (backup,) = released.parent.glob("*.before-upgrade-*")
    assert backup.read_bytes() == before


def test_a_store_with_nothing_to_rename_keeps_new_defaults(db):
    shutil.unpack_archive(FIXTURES / "format1/store.zip", db.parent)
    ingest(Store(db), [new_night(18)])
    assert ("run-c18-18", FLASH, "default", 60) in torch_attention(db)


def test_the_first_new_nights_raise_no_alert_and_send_nothing_again(cli, released):
    before = alerts(cli)
    for day in (18, 19, 20):
        store_nights(cli, released.parent, new_night(day))
        assert alerts(cli) == before
    news = cli("notify", "--dry-run", "--style", "json", "--unconfirmed", TOLD["webhook"]).json()
    assert [alert["id"] for alert in news["alerts"]] == [IDS["unsent"]]
    assert before[IDS["flash"]] == ("acknowledged", ["sdpa=flash"])

    sides = "nvidia-16", "run-c18-18"
    compared = cli("compare", *sides, "--device", NVIDIA, "--format", "json", status=None).json()
    moved = {(r["variant"], r["verdict"]) for r in compared["rows"] if r["verdict"] != "same"}
    assert moved == {("default", "added")}


def test_a_new_default_keeps_its_name_and_its_alert_through_a_rebuild(cli, released):
    nights = (new_night(day, 1.5 if day > 23 else 1) for day in range(18, 27))
    store_nights(cli, released.parent, *nights)
    before = torch_attention(released), alerts(cli)
    assert ("open", ["default"] * len(PINNED)) in before[1].values()
    released.unlink()
    cli("rebuild")
    assert (torch_attention(released), alerts(cli)) == before

    # Its run files are now written from the tables.
    for path in Store(released).journal_folder.glob("*.jsonl*"):
        path.unlink()
    cli("rebuild")
    assert (torch_attention(released), alerts(cli)) == before


def test_an_old_journal_in_a_new_store_keeps_its_decisions(cli, released):
    other = released.with_name("other.duckdb")
    cli("import", Store(released).journal_folder, "--db", other)
    (alert,) = cli("alerts", IDS["flash"], "--db", other, "--format", "json").json()
    assert alert["state"] == "acknowledged"


@pytest.mark.parametrize("name", ["all.csv", "all.json", "all.parquet", "results.json", "bucket"])
def test_both_variants_come_back_from_what_kernwatch_writes(cli, released, name):
    store_nights(cli, released.parent, new_night(18))
    path, other = released.with_name(name), released.with_name("other.duckdb")
    night = "--commit", "run-c18-18"
    if name == "bucket":
        cli("publish", path, *night)
    elif name == "results.json":
        path.write_text(cli("results", *night, "--format", "json").out)
    else:
        cli("export", "--output", path, *night)
    cli("import", path, "--db", other)
    wanted = [row for row in torch_attention(released) if row[0] == "run-c18-18"]
    assert torch_attention(other) == wanted
    assert {row[2] for row in wanted if row[1] == FLASH} == {"default", "sdpa=flash"}


def test_an_old_export_adds_nothing_to_the_upgraded_store(cli, released):
    records = cli("export", "--device", NVIDIA, "--format", "json").json()
    for record in records:
        del record["naming"]
        record["variant"] = "default"
    (path := released.with_name("old.json")).write_text(json.dumps(records))
    assert ": 0 stored" in cli("import", path).err
    require_rows(Store(released), HISTORY)


def test_a_run_that_is_resumed_has_old_and_new_results(tmp_path):
    lines = gzip.decompress(OLD_RUNS.read_bytes()).splitlines(keepends=True)
    start = next(n for n, line in enumerate(lines) if b'"id":"nvidia-17"' in line)
    (path := tmp_path / "partial.jsonl").write_bytes(b"".join(lines[start : start + 2]))
    with RunWriter(path) as writer:
        writer.write(result(FLASH, 60, backend="torch"))
    (data,) = read_run_file(path)
    assert [(r.problem, r.variant) for r in data.measurements] == [
        (FLASH, "sdpa=flash"),
        (FLASH, "default"),
    ]


def test_another_tools_results_stay_as_they_are(released, tmp_path):
    with duckdb.connect(released) as connection:
        connection.execute("UPDATE runs SET kind = 'imported' WHERE run = 'nvidia-1'")
    assert {row[2] for row in torch_attention(released) if row[0] == "nvidia-1"} == {"default"}

    text = gzip.decompress(OLD_RUNS.read_bytes()).replace(b'"measured"', b'"imported"')
    (path := tmp_path / "imported.jsonl").write_bytes(text)
    assert {r.variant for data in read_run_file(path) for r in data.measurements} == {"default"}


def test_the_samples_torch_attention_is_flash():
    query = """SELECT DISTINCT variant FROM measurements
               WHERE backend = 'torch' AND op = 'attention' AND device = 'H100-SXM'"""
    assert rows(sample_store().path, query) == [("sdpa=flash",)]


@pytest.mark.parametrize("suite", ["nightly", "quick"])
def test_every_renamed_series_of_the_suites_is_still_measured(suite):
    chosen = Selection.parse(suite=[suite], backend=["torch"])
    kernels = set(make_plan(chosen, "sm_90", Toolchains({}, print)).kernels)
    later = suite_problems(MODEL_SUITES)
    old = (k for k in kernels if k.problem not in later)
    assert {replace(k, variant=true_variant(k.problem.id)) for k in old} <= kernels


def test_backends_are_held_against_torchs_default_where_there_is_one(released):
    ingest(store := Store(released), [new_night(18)])
    runs = list_runs(store, Scope())

    def torchs_time(name):
        times = load_commit_times(store, runs[runs["run"] == name])
        pairs = backend_pairs(times, Selection.parse(problem=[FLASH]), "torch")
        return pairs["reference_us"].item()

    assert torchs_time("run-c18-18") == pytest.approx(60)
    assert torchs_time("nvidia-16") == pytest.approx(130, rel=0.01)
