"""The command: where files come from, which run they join, and what the user is told."""

import gzip
import io
import zipfile
from concurrent.futures import ThreadPoolExecutor

import fsspec
import pytest

from kernwatch.errors import InputError
from kernwatch.formats import sources
from kernwatch.formats.foreign.sheet import Hints
from kernwatch.formats.runfile import read_run_file, write_packed
from kernwatch.settings import Settings
from kernwatch.workflows.context import Context
from kernwatch.workflows.importing import Import, import_files
from kernwatch.workflows.result_files import open_files
from made_up import gemm, result, run, sha

HEADER = "vmfb_hash,M,N,K,dtype,tA,tB,mean_microseconds,ok\n"
MONDAY = "2024-10-14.sha_aaaa111.timestamp_1728871200"
TUESDAY = "2024-10-15.sha_aaaa111.timestamp_1728957600"
WEDNESDAY = "2024-10-16.sha_bbbb222.timestamp_1729044000"


def csv(*sizes, time=100 / 3):
    return HEADER + "".join(f"beef,{n},{n},{n},f16,N,T,{time},True\n" for n in sizes)


def zipped(members):
    data = io.BytesIO()
    with zipfile.ZipFile(data, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return data.getvalue()


@pytest.fixture
def runs(cli):
    return lambda *arguments: cli("runs", "--format", "json", *arguments).json()


@pytest.fixture
def run_file(tmp_path):
    path = tmp_path / "run.jsonl.gz"
    write_packed(path, run("a", [result(gemm(64), codegen={"x": [{}, {"kernwatch": 1}]})]))
    return path


def test_files_of_one_commit_add_up_to_one_run(load, write, stored, runs):
    load(write("iree_gemm.csv", csv(8, 16)), write("wave_gemm.csv", csv(8)))
    load(write("iree_more.csv", csv(32)))
    assert [(r["kind"], r["state"], r["kernels"]) for r in runs()] == [("imported", "complete", 4)]
    assert {(r["clock"], r["code_hash"]) for r in stored()} == {("iree-kernel-benchmark", "beef")}


def test_a_renamed_or_saved_or_mended_file_adds_nothing_twice(load, write, stored, runs):
    (first,) = load(write("iree_gemm.csv", csv(8, 16) + "beef,3x,32,32,f16,N,T,5,True\n"), status=2)
    assert (first["read"], first["stored"], first["refused"]) == (3, 2, 1)
    assert first["refusals"] == ["line 4: m must be a number, not '3x'."]
    before = stored()
    saved = csv(16, 8, time=33.33333333).replace(",", ";").replace(".", ",")
    (again,) = load(write("iree copy.txt", saved.encode("utf-16")))
    assert (again["stored"], again["known"], stored()) == (0, 2, before)
    (mended,) = load(write("iree_gemm.csv", csv(8, 16, 32)))
    assert (mended["stored"], mended["known"]) == (1, 2)
    assert [r["kernels"] for r in runs()] == [3]


def test_new_times_for_a_commit_are_a_further_run(load, write, runs):
    files = write("iree_1.csv", csv(8, 16)), write("iree_2.csv", csv(8, 16, time=40))
    load(*files)
    load(*reversed(files))
    assert [r["kernels"] for r in runs()] == [2, 2]


def test_a_library_call_returns_what_it_stored_refused_and_doubted(write, db, capsys):
    file = write("iree.csv", csv(8) + csv(8192, "x", time=1).removeprefix(HEADER))
    request = Import([str(file)], Hints(commit="ABC1234", device="MI300X"))
    with ThreadPoolExecutor(1) as thread:
        first = thread.submit(import_files, request, Context(Settings(), db)).result()
    (report,), (again,) = first.files, import_files(request, Context(Settings(), db)).files
    assert (report.stored, again.stored, again.known) == (2, 0, 2)
    assert report.refused_rows == [("line 4", "m must be a number, not 'x'.")]
    (suspect,) = report.suspects
    assert (suspect.problem, suspect.time_us) == (gemm(8192), 1) and "peak" in suspect.reason
    assert capsys.readouterr() == ("", "")
    with pytest.raises(InputError, match="refused, and only those"):
        first.require_success()


def test_repeated_rows_are_all_counted(load, write):
    (report,) = load(write("iree.csv", csv(8, 8, 8, 16)))
    assert (report["read"], report["stored"], report["results"]) == (4, 4, 2)


@pytest.mark.parametrize("way", ["folder", "zip", "zip in a zip", "file://", "memory://"])
def test_a_bucket_of_nights(way, cli, write, runs, tmp_path):
    files = {f"{night}/iree_gemm.csv": csv(8) for night in (WEDNESDAY, MONDAY, TUESDAY)}
    files |= {f"{MONDAY}/wave.csv.gz": gzip.compress(csv(8).encode()), "notes.txt": "hello"}
    paths = {name: write(f"bucket/{name}", content) for name, content in files.items()}
    folder = paths["notes.txt"].parent
    memory = f"memory://{tmp_path.name}"
    for name, path in paths.items():
        fsspec.filesystem("memory").pipe(f"{memory}/{name}", path.read_bytes())
    source = {
        "folder": folder,
        "zip": write("artifact.zip", zipped(files)),
        "zip in a zip": write("all.zip", zipped({"artifact.zip": zipped(files)})),
        "file://": folder.as_uri(),
        "memory://": memory,
    }[way]
    for _ in range(2):
        assert "notes.txt" in cli("import", source, "--device", "AMD Instinct MI300X").err
        assert [(r["commit"], r["date"], r["device"], r["kernels"]) for r in runs()] == [
            ("aaaa111", "2024-10-14T02:00:00Z", "MI300X", 2),
            ("aaaa111", "2024-10-15T02:00:00Z", "MI300X", 1),
            ("bbbb222", "2024-10-16T02:00:00Z", "MI300X", 1),
        ]
    refused = cli("import", source, "--device", "MI300X", "--commit", "abcd123", status=2)
    assert "--commit" in refused.err


def test_a_short_and_a_full_sha_in_one_import_are_one_commit(cli, write, runs):
    lines = "commit,m,n,k,time_us\naaaa111,8,8,8,5\naaaa111222,8,8,8,6\n"
    cli("import", write("iree_mi300x.csv", lines))
    assert [(r["commit"], r["device"]) for r in runs()] == [("aaaa111222", "MI300X")] * 2


def test_a_plain_table_never_takes_a_measuring_clock(load, write, stored):
    load(write("x.csv", f'problem,backend,clock,time_us,tags\n{gemm(8)},mine,profiler,5,"a,b"\n'))
    (row,) = stored()
    assert (row["clock"], row["backend"], row["tags"]) == ("imported-profiler", "mine", ["a", "b"])


def test_dates_of_a_plain_table(load, write, stored):
    days = "14.03.2025", "2025/03/14 00:00", "03/04/2025"
    rows = "".join(f"{day},{8 + number},8,8,5\n" for number, day in enumerate(days))
    (report,) = load(write("iree.csv", f"date,m,n,k,time_us\n{rows}"), status=2)
    assert [row["date"] for row in stored()] == ["2025-03-14T00:00:00Z"] * 2
    assert report["refusals"][0].startswith("line 4: '03/04/2025' is not a date")


def test_a_number_too_large_for_the_store(cli, tmp_path, runs):
    write_packed(tmp_path / "x.gz", run("a", [result(gemm(8), samples_us=[1e300])]))
    assert "too large" in cli("import", tmp_path / "x.gz", status=2).err
    assert runs() == []


def test_missing_flags_are_named_and_other_files_go_in(cli, write, db, runs):
    done = cli("import", write("iree.csv", csv(8)), status=2)
    assert "--commit SHA and --device NAME" in done.err
    assert not db.exists()
    cli("import", write("iree.csv", csv(8)), write(f"{MONDAY}/iree_mi300x.csv", csv(8)), status=2)
    assert len(runs()) == 1


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "empty"),
        ("a,b\n1,2\n", "no format"),
        (HEADER, "no results"),
        (csv(8).replace("dtype", "kind"), "lacks the column dtype"),
        (HEADER + "1,2\n", "Every row was refused"),
        ('{"context": {', "cut short"),
        (b"PK\x03\x04junk", "Cannot unpack"),
        (b"PAR1junk", "damaged Parquet"),
        (zipped({"xl/workbook.xml": ""}), "Save the sheet as CSV"),
    ],
)
def test_nothing_readable_is_status_2(content, message, cli, write, db):
    where = "--commit", "abcd123", "--device", "MI300X"
    assert message in cli("import", write("iree.csv", content), *where, status=2).err
    assert not db.exists()


def test_a_dry_run_tells_the_same_and_changes_nothing(load, write, db):
    load(write("iree.csv", csv(8)))

    def kept():
        files = db, *db.parent.glob("store*/**/*")
        return {path: path.read_bytes() for path in files if path.is_file()}

    before = kept()
    file = write("iree.csv", csv(8, 16))
    foretold = load(file, "--dry-run")
    assert before == kept()
    assert foretold == load(file)
    assert foretold[0]["stored"] == 1


def test_the_journal_rebuilds_the_store(cli, load, write, stored, run_file, db, tmp_path):
    load(write("iree.csv", csv(8, 8)), write("wave.csv", csv(8, time=0)))
    cli("import", run_file)
    journal, other = db.with_suffix(".runs"), tmp_path / "other.duckdb"
    for target in (other, other, db):
        cli("import", journal, "--db", target)
    assert len(stored()) == 3
    assert stored("--db", other) == stored()


def test_flags_relabel_a_run_file_or_are_refused(cli, run_file, runs):
    for flag in (("--backend", "torch"), ("--dtype", "f32"), ("--causal",)):
        assert flag[0] in cli("import", run_file, *flag, status=2).err
    cli("import", run_file, "--commit", sha("a")[:8], "--backend", "iree")
    for _ in range(2):
        cli("import", run_file, "--commit", "abcd123", "--branch", "try", "--device", "mi210")
    assert [(r["commit"], r["branch"], r["device"], r["kind"]) for r in runs()] == [
        (sha("a"), "main", read_run_file(run_file)[0].run.device, "measured"),
        ("abcd123", "try", "MI210", "measured"),
    ]


def test_an_archive_writes_nothing(load, write, tmp_path):
    outside = tmp_path / "iree_outside.csv"
    members = {"../../iree_outside.csv": csv(8), str(outside): csv(16)}
    assert [report["stored"] for report in load(write("x.zip", zipped(members)))] == [1, 1]
    assert not list(tmp_path.rglob("iree_outside.csv"))


def test_limits(load, write, monkeypatch):
    huge = write("huge.csv", "")
    with huge.open("wb") as file:
        file.truncate(sources.MAX_FILE_BYTES + 1)
    assert "limit of 512 MiB" in load(huge, status=2)[0]["error"]
    monkeypatch.setattr(sources, "MAX_FILE_BYTES", 5000)
    monkeypatch.setattr(sources, "MAX_UNPACKED_BYTES", 9000)
    for content in (
        gzip.compress(b"0" * 5001),
        zipped({"a.csv": "0" * 4600, "b.csv": "0" * 4600}),
        zipped({"a.zip": zipped({"b.zip": zipped({"iree.csv": csv(8)})})}),
    ):
        assert "limit" in load(write("packed", content), status=2)[0]["error"]


def test_open_files_keeps_arguments_apart(write, run_file):
    one, two = write(f"{MONDAY}/iree.csv", csv(8)), write(f"{MONDAY}/wave.csv", csv(8, 16))
    with open_files([one, two, write("x.csv", csv(8)), run_file, one.parent]) as files:
        assert [runs["kernels"].tolist() for runs in files.runs] == [[1], [2], [1], [1], [3]]
        assert any("x.csv: The backend is iree" in note for note in files.notes)
    assert not files.store.path.exists()
    with pytest.raises(InputError, match="Line 2"), open_files([write("x.csv", HEADER + "1\n")]):
        pass
