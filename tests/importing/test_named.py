"""Times that have a name and no shape.

The files in data/ are what Google Benchmark 1.9.5 and pytest-benchmark 5.3.1 wrote for benchmarks
that only sleep, less the machine's description and with other dates. All other times are made up.
"""

import csv
import io
import json
import shlex
from pathlib import Path

import pytest

from importing.test_readers import GEMM, entry, results_of, sheet_of
from kernwatch.errors import InputError
from kernwatch.formats.foreign.named import named_problem
from kernwatch.model.selection import Selection
from kernwatch.store.database import Store
from kernwatch.store.ingest import ingest
from made_up import DEVICE, sha
from nights import large_by, night

DATA = Path(__file__).parent / "data"
GOOGLE, PYTEST = ((DATA / f"{tool}_benchmark.json").read_text() for tool in ("google", "pytest"))
COMMIT = json.loads(PYTEST)["commit_info"]["id"]
NAMES = [
    *("llama decode", "Llama decode", "llama  decode", "llama_decode", "llama,decode", "a/b", "+"),
    *('say "hi"', "it's", "<script>alert(1)</script>", "=cmd()", "解码", "🙂", "a\nb", GEMM, "007"),
    *("x" * 500, "x" * 499 + "y", "flags=a,b", "a&b=c#d%2C?", "name"),
    named_problem("llama decode").id.removeprefix("model-"),
    named_problem("+").id.removeprefix("model-"),
]


def table(times, unit="ms"):
    text = io.StringIO()
    csv.writer(text).writerows([("name", f"time_{unit}"), *times.items()])
    return text.getvalue()


def by_name(rows):
    return {row["problem_definition"]["params"]["name"]: row for row in rows}


def with_commit_info(**values):
    whole = json.loads(PYTEST)
    return json.dumps(whole | {"commit_info": whole["commit_info"] | values})


@pytest.mark.parametrize(
    ("name", "problem"),
    [
        ("BM_decode/8/threads:4", "model-BM_decode/8/threads:4"),
        ("Llama 3,\N{NO-BREAK SPACE}decode", "model-Llama_3_decode-050bf7dd"),
        ("cafe\N{COMBINING ACUTE ACCENT} ", "model-café"),
        ("🙂", "model-eaf1ba94"),
    ],
)
def test_ids_never_change(name, problem):
    assert named_problem(name).id == problem


def test_each_name_has_its_own_id_which_a_flag_can_take():
    ids = [named_problem(name).id for name in NAMES]
    assert Selection.parse(problem=[",".join(ids)]).problem == tuple(ids)
    assert shlex.split(" ".join(ids)) == ids and max(map(len, ids)) < 100


@pytest.mark.parametrize(
    "text",
    [
        "name,time_us\nllama,1500",
        "Nightly\nName;Time (ms)\n\nllama;1,5",
        "name,batch,dtype,time_s\nllama,8,f16,0.0015",
        "name,run,time_ms\nllama,1,1\nllama,2,1.5\nllama,3,9",
        '[{"name": "llama", "time_ms": 1.5}]',
    ],
)
def test_a_table_of_names(text):
    (result,) = results_of("torch_models.txt", text)
    assert (*result.key, result.time_us) == ("model-llama", "imported", "default", 1500)


def test_a_table_may_label_its_rows_and_loses_none():
    sheet = sheet_of(
        "times.csv",
        "name,time_s,backend,tags,status,commit,owner",
        *("a,2,vllm,llm,,abc1234,me", "b,,,,timeout,,", ",1,,,,,", "c,fast,,,,,", "Total,2,,,,,"),
    )
    a, b, _ = sheet.rows
    assert (a.backend, a.tags, a.stated.commit, a.time_us) == ("vllm", ("llm",), "abc1234", 2e6)
    assert (b.status, b.time_us) == ("timeout", None)
    assert sheet.refused == [(4, "name is empty."), (5, "time_s must be a number, not 'fast'.")]
    assert list(sheet.assumptions) == [
        "The row Total is stored as a benchmark, like the others.",
        "These columns are not read: owner.",
    ]


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("name,time_us,time_ms\na,1000,1", "time_us and time_ms. Keep one"),
        ("name,batch,time_ms\na,1,5\na,8,20", "line 2 and line 3, which differ in batch"),
        ("name time_ms\nllama 5\n7 b", "Save it as CSV"),
        (GOOGLE.replace('"executable"', '"dry_run": "true", "executable"'), "dry run"),
        (GOOGLE.replace("./bench", "bin/iree-benchmark-module"), "--problem model-NAME"),
        (PYTEST[:100], "cut short"),
    ],
)
def test_what_would_give_a_wrong_number_is_refused(text, words):
    with pytest.raises(InputError, match=words):
        sheet_of("times", text)


def test_a_kernel_stays_a_kernel():
    for text in (
        f"name,problem,time_us\nqkv,{GEMM},5",
        "name,m,n,k,trans_b,time_us\nq,64,32,16,1,5",
    ):
        assert results_of("iree.csv", text)[0].problem == GEMM
    module = {"context": {"executable": "./any"}, "benchmarks": [entry(2)]}
    assert results_of("any.json", json.dumps(module), problem=GEMM)[0].problem == GEMM


def test_iree_benchmark_module_times_a_whole_model_under_a_given_name():
    (result,) = results_of("a.json", json.dumps({"benchmarks": [entry(2)]}), problem="model-sdxl")
    assert (*result.key, result.time_us) == ("model-sdxl", "iree", "default", 2000)


def test_google_benchmark(load, stored):
    (report,) = load(DATA / "google_benchmark.json", status=2)
    counts = [report[key] for key in ("format", "read", "stored", "summaries", "refused")]
    assert counts == ["google-benchmark", 33, 18, 14, 1]
    assert "also called 'BM_twice'" in report["refusals"][0]
    rows = by_name(stored())
    assert {name: round(row["time_us"]) for name, row in rows.items() if row["time_us"]} == {
        "BM_sleep/repeats:3": 2095,
        "BM_threads/real_time/threads:1": 2107,
        "BM_threads/real_time/threads:4": 2086,
        "BM_only_sums/repeats:3": 2121,
        "BM_own/process_time/real_time": 2106,
        "BM_manual/1/manual_time": 1000,
        "BM_manual/2/manual_time": 2000,
        "BM_flaky/iterations:2/repeats:4": 168,
        "BM_twice": 2084,
    }
    assert {name: (r["status"], r["reason"]) for name, r in rows.items() if not r["time_us"]} == {
        "BM_nan/iterations:1/manual_time": ("invalid", "nan µs cannot be a time"),
        "BM_error/repeats:2": ("run_failed", "out of memory"),
        "BM_skip": ("unsupported", "needs two GPUs"),
    }
    assert "1 of 4 repeats are left out" in rows["BM_flaky/iterations:2/repeats:4"]["note"]


def test_google_benchmark_before_it_marked_aggregates():
    times = {"BM_a_mean": 5, "BM_a_median": 4, "BM_a_stddev": 1}
    entries = [
        {"name": n, "real_time": t, "time_unit": "us", "skipped": 2} for n, t in times.items()
    ]
    (result,) = results_of("old.json", json.dumps({"benchmarks": entries}))
    assert (result.problem, result.time_us) == ("model-BM_a", 4)


def test_pytest_benchmark(cli, stored):
    cli("import", DATA / "pytest_benchmark.json", "--device", "MI300X")
    rows = stored()
    assert {name: (round(row["time_us"]), row["tags"]) for name, row in by_name(rows).items()} == {
        "test_llama.py::test_decode[1]": (1081, ["llama"]),
        "test_llama.py::test_decode[8]": (8152, ["llama"]),
        "test_llama.py::test_load": (2107, []),
        "test_llama.py::test_wrong": (1098, []),
        "test_sdxl.py::test_load": (4123, []),
    }
    labels = [rows[0][key] for key in ("project", "commit", "commit_date", "op", "clock")]
    assert labels == ["iree", COMMIT, "2025-03-13T10:00:00Z", "model", "pytest-benchmark"]


@pytest.mark.parametrize(
    ("info", "flags", "labels"),
    [
        ({"branch": "tiles"}, [], (COMMIT, "tiles", 13)),
        ({"branch": "(detached head)"}, [], (COMMIT, "main", 13)),
        ({"dirty": True}, ["--commit", COMMIT[:7]], (COMMIT, "main", 13)),
        ({"branch": "tiles"}, ["--commit", "abc1234"], ("abc1234", "main", 14)),
        ({"id": "unversioned", "time": None}, ["--commit", "abc1234"], ("abc1234", "main", 14)),
    ],
)
def test_pytest_benchmark_labels_its_own_commit(
    cli, write, stored, lazy_alerts, info, flags, labels
):
    cli("import", write("a.json", with_commit_info(**info)), "--device", "MI300X", *flags)
    row = stored()[0]
    assert (row["commit"], row["branch"], int(row["commit_date"][8:10])) == labels


def test_uncommitted_changes_are_compared_but_not_stored_unasked(cli, write):
    dirty = write(f"0002_{COMMIT}_uncommitted-changes.json", with_commit_info(dirty=True))
    assert "uncommitted changes to" in cli("import", dirty, "--device", "MI300X", status=2).err
    rows = cli("compare", write("clean.json", PYTEST), dirty, "--format", "json").json()["rows"]
    assert [row["ratio"] for row in rows] == [1] * 5


@pytest.mark.parametrize("form", ["csv", "json"])
def test_any_name_survives_an_export(cli, load, write, stored, tmp_path, lazy_alerts, form):
    times = {name: number + 1 for number, name in enumerate(NAMES)}
    load(write("times.csv", table(times)))
    rows, other = stored(), tmp_path / "other.duckdb"
    assert {name: row["time_us"] / 1000 for name, row in by_name(rows).items()} == times
    cli("import", write("export", cli("export", "--format", form).out), "--db", other)
    assert stored("--db", other) == rows


def test_models_sit_beside_measured_kernels(cli, db, write):
    ingest(Store(db), [night(day, large_by(1.3 if day > 7 else 1)) for day in range(1, 10)])
    compare = ("compare", sha("c7"), sha("c8"), "--format", "json")
    alone, order = cli(*compare).json()["rows"], cli("results", "--format", "json").json()

    def times(day):
        return f"{sha(f'c{day}')},Llama decode,{(30 if day > 7 else 20) + day / 100}"

    nights = "\n".join(["commit,name,time_ms", *map(times, range(9, 0, -1))])
    cli("import", write("models.csv", nights), "--device", DEVICE)
    rows = cli(*compare).json()["rows"]
    assert [row for row in rows if row["op"] != "model"] == alone
    assert [(r["name"], r["verdict"]) for r in rows if r["op"] == "model"] == [
        ("Llama decode", "slower")
    ]
    (latest,) = cli(
        "results", "--problem", named_problem("Llama decode").id, "--format", "json"
    ).json()
    assert (latest["family"], latest["tflops"], latest["time_us"]) == ("other", None, 30090)
    assert cli("results", "--op", "gemm", "--format", "json").json() == order
    cli(*compare, "--op", "model", "--fail-on-regression", status=1)
    alerts = cli("alerts", "--op", "model", "--format", "json").json()
    (alert,) = (own for own in alerts if own["kind"] == "regression")
    assert (alert["commit"], alert["kernels"][0]["name"]) == (sha("c8"), "Llama decode")
    assert "Left out 1 kernel" in cli("roofline", "--plot", db.with_suffix(".html")).err
