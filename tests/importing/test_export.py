"""What is exported comes back the same."""

import csv
import io
import shutil
from dataclasses import replace
from itertools import count

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from kernwatch.alerts.listing import triage_records
from kernwatch.model.alert import Triage
from kernwatch.model.run import STATUSES, Measurement
from kernwatch.store.database import Store
from kernwatch.store.events import add_triage
from kernwatch.store.ingest import ingest
from made_up import gemm, result, run

CONV = "conv-2x30x30x8-3x3x4-s2p0-nchw-f32-f32"
ATTENTION = "attention-b2-h1x1-s100x200-d64x32-f16"
GROUPED = "attention-b2-h8x2-s100x200-d64x64-f16"
PROBLEMS = [gemm(64), "gemm-8x4x2-tn-f16-f32-f32", CONV, ATTENTION, GROUPED]
AWKWARD = ["=1+1", "'=x", "@a", "-1", " =b ", "\ta", 'a"\r,\n;', "'", "null", "1,5", "é\N{ROCKET}"]

texts = st.sampled_from(AWKWARD) | st.text(st.characters(exclude_categories=["Cs"]), min_size=1)
names = texts.filter(str.strip)
times = st.floats(1e-3, 1e9)
measurements = st.builds(
    Measurement,
    problem=st.sampled_from(PROBLEMS),
    backend=names,
    variant=names,
    tags=st.lists(texts, max_size=2),
    status=st.sampled_from(STATUSES),
    **dict.fromkeys(("reason", "note", "suspect", "clock", "code_hash"), st.none() | texts),
    time_us=times,
    samples_us=st.lists(times, max_size=3),
    noise=st.none() | st.floats(0, 1),
    settled=st.none() | st.booleans(),
    events=st.none() | st.integers(0, 9),
    toolchain=st.dictionaries(texts, texts, max_size=2),
    codegen=st.none() | st.just({"vgprs": 1, "spills": 0}),
)
kernels = st.lists(measurements, min_size=1, max_size=12, unique_by=lambda m: m.key)
numbers = count()


@pytest.mark.slow
@settings(max_examples=3, suppress_health_check=list(HealthCheck))
@given(st.lists(st.tuples(kernels, names, st.booleans()), min_size=5, max_size=6))
def test_export_then_import_gives_the_same_results(cli, stored, tmp_path, runs):
    folder = tmp_path / str(next(numbers))
    first = folder / "first.duckdb"
    made = [
        run(f"c{day}", results, day, branch=name, device=name, complete=complete)
        for day, (results, name, complete) in enumerate(runs, 1)
    ]
    ingest(Store(first), made)
    expected = stored("--db", first)
    assert len(expected) == sum(len(data.measurements) for data in made)
    for ending in ("csv", "json", "parquet"):
        file, second = folder / f"all.{ending}", folder / f"{ending}.duckdb"
        cli("export", "--db", first, "--output", file)
        cli("import", file, "--db", second)
        assert stored("--db", second) == expected
    shutil.rmtree(folder)


@pytest.fixture
def filled(db):
    results = [result(problem, 10.5, tags=["t"], code_hash="beef") for problem in PROBLEMS]
    others = [
        result(gemm(8), status="wrong", reason="=cmd()"),
        result(gemm(64), variant="stages=3"),
        result("conv-1x8x8x8-3x3x4-s1p1-nhwc-f16-f32"),
    ]
    ingest(Store(db), [run("a", results + others), run("b", results[:1], day=2)])


def test_filters_and_formulas(cli, filled, stored):
    assert [len(stored(*flags)) for flags in ((), ("--op", "conv"), ("--commit", "latest"))] == [
        9,
        2,
        1,
    ]
    assert "'=cmd()" in [row["reason"] for row in csv.DictReader(io.StringIO(cli("export").out))]


@pytest.mark.parametrize("kind", ["csv", "json"])
def test_what_results_prints_imports(kind, cli, filled, write, tmp_path):
    printing = "results", "--commit", "latest~1", "--format"
    file, other = write("x", cli(*printing, kind).out), tmp_path / "other.duckdb"
    assert "8 already in the store" in cli("import", file).err
    cli("import", file, "--db", other)
    assert cli("results", "--format", "json", "--db", other).json() == cli(*printing, "json").json()


def test_parts_of_an_export_add_up_and_edits_are_refused(cli, filled, stored, write, tmp_path):
    other = tmp_path / "other.duckdb"
    for flags in (("--op", "conv"), ()):
        cli("import", write("x.csv", cli("export", *flags).out), "--db", other)
    assert stored("--db", other) == stored()
    edited = write("x.csv", cli("export").out.replace("10.5", "11.5"))
    assert "6 refused" in cli("import", edited, "--db", other, status=2).err
    assert stored("--db", other) == stored()


def test_iree_kernel_benchmarks_columns(cli, filled, stored, tmp_path):
    exporting = "export", "--format", "iree-kernel-benchmark"
    assert cli(*exporting, "--commit", "latest").out.splitlines() == [
        "index,tag,name,vmfb_hash,M,N,K,dtype,tA,tB,mean_microseconds,arithmetic_intensity,tflops,ok",
        "0,t,gemm_64_64_64_f16_f32_tB,beef,64,64,64,f16,N,T,10.5,21.3333,0.0499,True",
    ]
    assert "--output a folder" in cli(*exporting, status=2).err
    folder, other = tmp_path / "nights", tmp_path / "other.duckdb"
    assert cli(*exporting, "--output", folder).err.count("Left out 1 result") == 3
    cli("import", folder, "--device", "x", "--db", other)

    def sound(rows):
        keys = "commit", "date", "problem", "backend", "time_us", "suspect"
        return [[row[key] for key in keys] for row in rows if row["tags"]]

    assert sound(stored("--db", other)) == sound(stored())


@pytest.mark.parametrize("ending", ["csv", "json"])
def test_triage_notes_travel_too(ending, cli, filled, db, tmp_path):
    note = Triage("a1b2", "2025-01-03T00:00:00Z", "accepted", "=x\n y", "https://example.com/1")
    add_triage(Store(db), [note, replace(note, alert="c3d4", link="javascript:x()")])
    assert "--notes" in cli("export").err
    folder, other = tmp_path / "backup", tmp_path / "other.duckdb"
    cli("export", "--output", folder / "results.parquet", "--notes", folder / f"notes.{ending}")
    for _ in range(2):
        assert "http or https" in cli("import", folder, "--db", other, status=2).err
    assert triage_records(Store(other)) == triage_records(Store(db))[:1]


def test_a_failed_export_harms_no_file(cli, filled, db, write):
    older = write("older.csv", "kept")
    cli("export", "--output", older, "--backend", "nope", status=2)
    cli("export", "--output", db, "--format", "csv", status=2)
    assert [path.read_text() for path in older.parent.iterdir()] == ["kept"]
    assert len(cli("runs", "--format", "json").json()) == 2


def test_an_empty_store_exports_a_header(cli, stored):
    assert stored() == []
    assert cli("export").out.startswith("problem,op,")
