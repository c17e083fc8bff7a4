"""Problems of ops whose code is absent, metrics, and what a code hash proves."""

from dataclasses import replace

import pytest

from kernwatch.errors import InputError
from kernwatch.formats.runfile import RunWriter, read_run_file, write_packed
from kernwatch.model.metric import Metric
from kernwatch.model.problem import ProblemRecord
from kernwatch.store.database import Store
from kernwatch.store.ingest import ingest
from kernwatch.store.queries import PROVEN_HASH, read_metrics, read_problem_records
from made_up import gemm, result, run

ODD = ProblemRecord(
    id="moe-odd",
    op="moe",
    family="=experts",
    params={"m": "wide", "n": 1.5, "k": 64, "batch": 2**40, "layout": 3, "a'\"b": "é"},
)
LARGE = ProblemRecord(
    id="moe-large", op="moe", family="moe", params={}, dtype="mx4", flops=2**70, bytes=2**60 + 1
)
PROBLEMS = {problem.id: problem for problem in (ODD, LARGE)}
SIZE, RATE = Metric("size", "B", exact=True), Metric("rate", "1/s", lower_is_better=False)


def made(name="a", problems=PROBLEMS, metrics=(SIZE, RATE)):
    results = [
        result(ODD.id, metrics={"size": 2.0**40 + 1, "rate": 0.1}, backend="own", code_hash="h"),
        result(LARGE.id, backend="own", code_hash="h", code_hash_kind="library"),
        result(gemm(8), metrics={"size": 8.0}, code_hash="h", code_hash_kind=None),
    ]
    header = {"metrics": list(metrics), "selection": {"op": ["moe"]}, "attributes": {"side": "b"}}
    return replace(run(name, results, **header), problems=problems)


def rows(store, query):
    with store.read() as connection:
        return connection.execute(query).fetchall()


def require_whole(store):
    with store.read() as connection:
        assert read_problem_records(connection, PROBLEMS) == PROBLEMS
        assert read_metrics(connection) == {"size": SIZE, "rate": RATE}
    assert rows(store, f"SELECT metrics, {PROVEN_HASH} FROM measurements ORDER BY problem") == [
        ({"size": 8}, None),
        ({}, "h"),
        ({"size": 2**40 + 1, "rate": 0.1}, None),
    ]


@pytest.fixture
def store(db, cli, tmp_path):
    write_packed(path := tmp_path / "a.jsonl.gz", made())
    cli("import", path)
    return Store(db)


def test_the_views_show_any_op_and_every_metric(store):
    require_whole(store)
    query = "SELECT m, n, k, batch, layout, dtype, tflops, family FROM measurements WHERE problem ="
    assert rows(store, f"{query} 'moe-odd'") == [
        (None, None, 64, None, "3", None, None, ODD.family)
    ]
    query = "SELECT metric, value, unit, lower_is_better FROM metric_measurements WHERE problem ="
    assert sorted(rows(store, f"{query} 'moe-odd'")) == [
        ("rate", 0.1, "1/s", False),
        ("size", 2**40 + 1, "B", True),
        ("time_us", 100, "µs", True),
    ]


@pytest.mark.parametrize("ending", ["csv", "json", "parquet"])
def test_an_export_carries_them(store, cli, tmp_path, ending):
    cli("export", "--output", path := tmp_path / f"all.{ending}")
    cli("import", path, "--db", other := tmp_path / "other.duckdb")
    require_whole(Store(other))


def test_an_exported_size_that_was_edited_is_refused(store, cli, tmp_path):
    (path := tmp_path / "all.csv").write_text(cli("export").out.replace(",64,", ",65,"))
    assert "k is 65" in cli("import", path, "--db", tmp_path / "other.duckdb", status=2).err


def test_an_exported_row_that_was_moved_to_another_branch_is_refused(store, cli, tmp_path):
    *others, last = cli("export").out.splitlines()
    (path := tmp_path / "all.csv").write_text("\n".join([*others, last.replace(",main,", ",dev,")]))
    other = Store(tmp_path / "other.duckdb")
    assert (
        "line 4: branch is 'dev', but 'main'"
        in cli("import", path, "--db", other.path, status=2).err
    )
    assert rows(other, "SELECT branch, kernels FROM run_summary") == [("main", 2)]


def test_a_rebuild_keeps_them_from_either_copy(store, cli):
    for lost in (store.path, *store.journal_folder.glob("*.gz")):
        lost.unlink()
        cli("rebuild")
        require_whole(store)
        wanted = [('{"op": ["moe"]}', '{"side": "b"}')]
        assert rows(store, "SELECT selection, attributes FROM run_summary") == wanted


@pytest.mark.parametrize(
    ("changed", "message"),
    [
        (replace(ODD, dtype="f16", flops=5), 'two definitions: dtype is null in one and "f16" in'),
        (replace(ODD, params=ODD.params | {"k": 65}), "two definitions: params"),
        (replace(SIZE, unit="KiB"), 'size has two definitions: unit is "B"'),
        (Metric("time_us", "ms"), "own time"),
    ],
)
def test_a_second_definition_is_refused_in_the_store_and_in_a_file(db, tmp_path, changed, message):
    ingest(store := Store(db), [first := made()])
    if isinstance(changed, Metric):
        second = made("b", metrics=[changed])
    else:
        second = made("b", PROBLEMS | {changed.id: changed})
    with pytest.raises(InputError, match=f"run-b-1.*{message}"):
        ingest(store, [second])
    require_whole(store)
    with RunWriter(tmp_path / "run.jsonl") as writer:
        writer.write(first.run, ODD, changed)
    with pytest.raises(InputError, match=f"line 5: .*{message}"):
        read_run_file(writer.path)


def test_an_op_may_gain_a_parameter_that_leaves_its_ids_alone(store):
    gained = replace(ODD, params=ODD.params | {"bias": 0})
    assert ingest(store, [made("b", PROBLEMS | {ODD.id: gained})])[0].added == 3


def test_a_later_run_corrects_a_count_of_flops_but_never_takes_it_away(store, cli, tmp_path):
    def counts():
        return rows(store, "SELECT DISTINCT flops, family FROM measurements WHERE k = 64")

    for name, flops, wanted in ("b", 5, 5), ("c", 7, 7), ("d", None, 7):
        problems = PROBLEMS | {ODD.id: replace(ODD, flops=flops, family="moe")}
        write_packed(path := tmp_path / f"{name}.jsonl.gz", made(name, problems))
        cli("import", path)
        assert counts() == [(wanted, "moe")]
    assert cli("check", "--format", "json").json() == []
    cli("rebuild")
    assert counts() == [(7, "moe")]


def test_a_file_with_a_second_definition_stops_no_other_file(store, cli, tmp_path):
    folder = tmp_path / "nights"
    write_packed(folder / "b.jsonl.gz", made("b", metrics=[replace(SIZE, unit="KiB")]))
    write_packed(folder / "c.jsonl.gz", made("c"))
    done = cli("import", folder, "--format", "json", status=2)
    assert [(row["stored"], bool(row["error"])) for row in done.json()] == [(0, True), (3, False)]
    assert "b.jsonl.gz: Cannot store the run run-b-1" in done.err
    assert rows(store, "SELECT run FROM runs ORDER BY run") == [("run-a-1",), ("run-c-1",)]
    assert cli("check", "--format", "json").json() == []
