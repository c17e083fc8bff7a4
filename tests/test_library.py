"""Each function gives what its command gives."""

import subprocess
import sys
from datetime import date

import pandas as pd
import pytest
import typer

import kernwatch
from kernwatch.cli.app import app
from kernwatch.store.database import Store
from kernwatch.store.ingest import ingest
from made_up import gemm, result, run, sha

SMALL = "gemm-8x8x8-nn-f32-f32-f32"


@pytest.fixture
def store(db):
    """Eight nights; on the last three the bf16 kernels take twice as long."""

    def night(day):
        wobble = 1 + 0.002 * (day % 3)
        return [
            result(gemm(size, dtype), size * wobble * (2 if dtype == "bf16" and day > 5 else 1))
            for size in range(100, 900, 100)
            for dtype in ("f16", "bf16", "f32")
        ]

    ingest(Store(db), [run(str(day), night(day), day) for day in range(1, 9)])
    return kernwatch.open_store(db)


def test_results_have_the_keys_of_the_command(store, cli):
    frame = store.results(dtype=["f16", "bf16"])
    records = cli("results", "--dtype", "f16,bf16", "--format", "json").json()
    assert list(frame.columns) == list(records[0])
    assert frame["time_us"].tolist() == [record["time_us"] for record in records]
    assert frame["date"].iloc[0] == pd.Timestamp("2025-01-08T02:00Z")
    assert len(store.results(None, problem=gemm(100))) == len(store.runs()) == 8
    assert store.results(op="conv")["time_us"].empty


def test_a_comparison_and_alerts(store):
    rows = store.compare(sha("5")[:8])
    assert set(rows.loc[rows["verdict"] == "slower", "dtype"]) == {"bf16"}
    assert (rows.attrs["base"], rows.attrs["head"]) == (sha("5"), sha("8"))
    alerts = store.alerts().query("kind == 'regression'")
    assert alerts["commit"].tolist() == [sha("6")]
    assert alerts["ratio"].iloc[0] == pytest.approx(2, rel=0.02)


def test_mistakes_raise_the_public_error(store, tmp_path):
    with pytest.raises(kernwatch.InputError, match="Unknown filter 'dtypes'"):
        store.results(dtypes="f16")
    with pytest.raises(kernwatch.InputError, match="no store at"):
        kernwatch.open_store(tmp_path / "absent.duckdb")
    with pytest.raises(kernwatch.InputError, match="dtype is not valid: Expected `str`"):
        store.alerts(dtype=16)
    with pytest.raises(kernwatch.InputError, match=r"Unknown flag 'repeats'.*repeat"):
        kernwatch.collect(repeats=2)
    with pytest.raises(kernwatch.InputError, match="Unknown flag 'lenient'"):
        kernwatch.import_files(tmp_path, lenient=True)


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda store: store.results(problem=[]), "problem is empty"),
        (lambda store: store.results(-1), "commit is not valid"),
        (lambda store: store.triage(store.alerts()["id"], "fixed"), "alert is not valid"),
        (lambda store: store.compare(None), "base is not valid"),
        (lambda _: kernwatch.import_files([]), "at least one file"),
        (lambda _: kernwatch.collect(device="MI300X"), "Choose from: cpu, gpu"),
        (lambda _: kernwatch.collect(problem=SMALL, time_budget=-5), "'-5' is not a length"),
        (
            lambda _: kernwatch.collect(problem=SMALL, device="cpu", toolchain={"torch": "nope"}),
            "nope",
        ),
    ],
)
def test_a_value_is_checked_by_its_type(store, call, words):
    with pytest.raises(kernwatch.InputError, match=words):
        call(store)


@pytest.mark.parametrize(
    "flag",
    [{"repeat": 0}, {"repeat": "two"}, {"jobs": 0}, {"timeout": float("nan")}, {"device": "tpu"}],
    ids=str,
)
def test_a_value_that_the_command_refuses_is_refused(db, flag):
    with pytest.raises(kernwatch.InputError, match=next(iter(flag))):
        kernwatch.collect(problem=SMALL, **flag)
    assert not db.exists()


@pytest.mark.parametrize(
    ("command", "function"), [("collect", "collect"), ("import", "import_files")]
)
def test_every_flag_of_the_command_is_a_keyword(db, command, function):
    parameters = typer.main.get_command(app).commands[command].params
    flags = {one.name for one in parameters} - {"sources", "output_format"}
    with pytest.raises(kernwatch.InputError, match="Unknown flag 'zzz'"):
        getattr(kernwatch, function)(**dict.fromkeys(flags), zzz=1)


def test_a_decision_closes_the_alert_for_the_commands_too(store, cli):
    assert store.decisions().empty
    (alert,) = store.alerts(dtype="bf16").query("kind == 'regression'")["id"]
    store.triage(alert[:6], "acknowledged", note=None)
    made = store.triage(alert, "accepted", note="Rounds correctly now.")
    assert (set(made["alert"]), list(made["state"])) == ({alert}, ["acknowledged", "accepted"])
    assert store.decisions().equals(made)
    assert alert not in set(store.alerts()["id"])
    (listed,) = cli("alerts", alert, "--format", "json").json()
    assert (listed["state"], listed["note"]) == ("accepted", "Rounds correctly now.")
    with pytest.raises(kernwatch.InputError, match="wontfix"):
        store.triage(alert, "wontfix")


def test_a_store_stays_the_same_when_the_folder_changes(store, db, monkeypatch):
    monkeypatch.chdir(db.parent)
    relative = kernwatch.open_store(db.name)
    monkeypatch.chdir("/")
    assert len(relative.runs()) == 8


def test_collecting_gives_its_own_runs_alone(tmp_path, db, cli, capsys):
    own = tmp_path / "own.duckdb"
    flags = {"db": own, "problem": SMALL, "backend": ["torch"], "device": "cpu"}
    kernwatch.collect(**flags, commit="aaaa1111", date=date(2025, 3, 1))
    rows = kernwatch.collect(**flags, commit="bbbb2222", repeat=2)
    assert capsys.readouterr().out == ""
    assert rows[["commit", "status"]].values.tolist() == [["bbbb2222", "ok"]] * 2
    stored = cli("results", "--db", own, "--format", "json").json()
    assert rows["time_us"].tolist() == [record["time_us"] for record in stored]
    assert kernwatch.open_store(own).runs()["commit_date"][0] == pd.Timestamp("2025-03-01T00:00Z")
    assert not db.exists()


def test_a_run_in_which_nothing_works_raises_and_is_stored(db, faulty):
    with pytest.raises(kernwatch.JobError, match="No kernel is ok"):
        kernwatch.collect(
            problem=SMALL, backend="faulty", variant="fault=build_error", commit="abcd1234"
        )
    assert kernwatch.open_store().results()["status"].tolist() == ["build_failed"]


def table(path, *times):
    rows = (f"{gemm(100 * place)},iree,{time}" for place, time in enumerate(times, 1))
    path.write_text("\n".join(["problem,backend,time_us", *rows]))
    return path


def test_importing_stores_what_it_can_and_raises_for_the_rest(db, tmp_path, caplog):
    labels = {"device": "MI300X", "commit": "aaaa1111", "date": "2025-01-01"}
    good = table(tmp_path / "good.csv", 100, 200)
    assert kernwatch.import_files(good, dry_run=True, **labels)["stored"].tolist() == [2]
    assert not db.exists()
    assert kernwatch.import_files(good, **labels)["stored"].tolist() == [2]
    assert kernwatch.import_files(tmp_path.glob("*.csv"), **labels)["known"].tolist() == [2]
    labels["commit"] = "bbbb2222"
    with pytest.raises(kernwatch.InputError, match="refused"):
        kernwatch.import_files(table(tmp_path / "bad.csv", 100, "soon"), **labels)
    assert "line 3" in caplog.text
    assert len(kernwatch.open_store().results("bbbb2222")) == 1


def test_two_files_are_compared_with_no_store(db, tmp_path, cli):
    base, head = table(tmp_path / "a.csv", 100, 200), table(tmp_path / "b.csv", 100, 600)
    rows = kernwatch.compare(base, head)
    record = cli("compare", base, head, "--format", "json").json()
    assert rows["ratio"].tolist() == [row["ratio"] for row in record.pop("rows")] == [3, 1]
    assert rows.attrs == record
    assert not db.exists()


def test_importing_the_package_loads_nothing_heavy():
    code = "import sys, kernwatch; print(*{'pandas', 'duckdb', 'numpy'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == ""
