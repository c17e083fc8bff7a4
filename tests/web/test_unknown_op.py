"""A machine without an op's code reads and shows its results."""

import pytest

from kernwatch.model.metric import Metric
from kernwatch.model.problem import ProblemRecord
from kernwatch.store.database import Store
from kernwatch.store.ingest import ingest
from made_up import gemm, result, run, sha
from web.test_pages import Visit


def sort(rows):
    """It has no type, FLOPs or bytes, and a parameter that is a number for the GEMMs."""
    params = {"rows": rows, "density": rows / 4096, "k": "top"}
    return ProblemRecord(id=f"sort-{rows}", op="sort", family="other", params=params)


SORTS = [sort(128 * step) for step in range(1, 13)]
SCAN = ProblemRecord(
    id="scan-1", op="scan", family="other", params={}, dtype="fx6", flops=10**6, bytes=10**5
)
SLOWED = SORTS[-1].id


def night(day):
    results = [result(gemm(64), 10 + day / 100), result(SCAN.id, 20 + day / 100)]
    for place, problem in enumerate(SORTS):
        slow = day > 5 and problem.params["rows"] >= 1024
        time_us = (50 + place + (day + place) % 3 / 10) * (1.5 if slow else 1)
        values = {"code_hash": f"{place}{slow}", "metrics": {"passes": 3, "spread": 0.125}}
        results += [result(problem.id, time_us, **values), result(problem.id, 60, backend="torch")]
    data = run(f"c{day}", results, day, metrics=[Metric("spread", "ms")])
    data.problems = {problem.id: problem for problem in (*SORTS, SCAN)}
    return data


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    store = Store(tmp_path_factory.mktemp("unknown") / "store.duckdb")
    ingest(store, map(night, range(1, 8)))
    return store


@pytest.fixture
def db(stored, monkeypatch):
    monkeypatch.setenv("KERNWATCH_DB", str(stored.path))
    return stored.path


def test_commands_read_it(cli, tmp_path):
    row, *_ = cli("results", "--problem", SLOWED, "--format", "json").json()
    assert (row["op"], row["family"], row["rows"], row["flops"]) == ("sort", "other", 1536, None)
    assert (row["params"], row["metrics"]) == (SORTS[-1].params, {"passes": 3, "spread": 0.125})
    headings, first, *_ = cli("results", "--problem", SLOWED).out.splitlines()
    assert headings.split()[-2:] == ["spread", "passes"]
    assert first.split()[-3:] == ["0.125", "ms", "3"]

    title = "IREE sort with rows ≥ 1024: 5 of 5 kernels, 1.50× slower"
    sides = sha("c5"), sha("c6")
    assert title in cli("compare", *sides, "--op", "sort", "--fail-on-regression", status=1).out
    alerts = cli("alerts", "--op", "sort", "--format", "json").json()
    (alert,) = (own for own in alerts if own["kind"] != "stale")
    assert alert["title"] == title and alert["kernels"][0]["density"] == 0.375

    said = cli("roofline", "--plot", tmp_path / "roofline.html").err
    assert "Left out 24 kernels" in said and "Drew 2 kernels" in said


@pytest.mark.parametrize("command", ["results", "alerts", "compare latest~1 latest"])
def test_a_misspelt_op_or_problem_is_refused(cli, command):
    error = cli(*command.split(), "--op", "srot", status=2).err
    assert "Unknown op 'srot'" in error and "gemm" in error and "sort" in error
    assert "sort-128" in cli(*command.split(), "--problem", "sort-129", status=2).err


@pytest.mark.parametrize(
    ("address", "words"),
    [
        ("", "sort with rows"),
        (f"compare?base={sha('c5')}&head={sha('c6')}&op=sort", "5 kernels slower"),
        ("kernel?q=sort", "12 problems"),
        (f"kernel?problem={SLOWED}", "spread 0.125 ms"),
        ("roofline", "24 left out"),
        ("roofline?op=sort", "No timed kernel with a FLOP count"),
        ("backends", "sort iree 12"),
        ("backends?op=srot", "Unknown op 'srot'"),
    ],
)
def test_pages_show_it(db, address, words):
    assert words in Visit(address).text


def test_its_alert_has_a_page(db):
    assert SLOWED in Visit(Visit("alerts").link("IREE sort")).text
