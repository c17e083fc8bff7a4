"""What goes into a folder, and what comes back. Runs that only built cost no drawing."""

import csv
import re
import shutil
from dataclasses import replace
from pathlib import Path

import pytest

from kernwatch.cli.options import make_context
from kernwatch.formats.foreign.sheet import Hints
from kernwatch.formats.published import RUN_FILE, Destination, Place
from kernwatch.formats.runfile import packed
from kernwatch.history.export import stored_parts, whole_run
from kernwatch.history.runs import Scope, list_runs
from kernwatch.model.device import Card, Peak
from kernwatch.model.kernel import digest
from kernwatch.model.problem import ProblemRecord
from kernwatch.model.run import Checkpoint
from kernwatch.settings import Settings
from kernwatch.store.database import Store
from kernwatch.store.ingest import ingest
from kernwatch.workflows.context import Context
from kernwatch.workflows.importing import Importer
from kernwatch.workflows.publish import Publish, publish, publish_runs
from made_up import gemm, result, run, sha

HOSTILE = "<script>alert(1)</script>"
CONV = "conv-1x34x34x64-3x3x64-s1p0-nhwc-f16-f32"


def built(commit, *sizes, **header):
    return run(commit, [result(gemm(n), status="built") for n in sizes], kind="built", **header)


def send(folder, data):
    """The run file alone, with no report to write."""
    place = Place.of(data.run.id, [data])
    Destination(str(folder)).send(place, {RUN_FILE: packed([data])})
    return place


def fetch(store, source):
    """The import alone, without the command's update of the alerts."""
    return list(Importer(store, Hints()).run([str(source)]))


def arrived(store, name):
    """Without the records of its problems, which the writer of a run file adds."""
    return [replace(part, problems={}) for part in whole_run(store, name)]


def plain_names(folder):
    return sorted(re.sub(r"\.[\w-]*\.kw-[\w-]+", "", file.name) for file in folder.iterdir())


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture(scope="module")
def published(tmp_path_factory):
    """Do not change it."""
    home = tmp_path_factory.mktemp("published")
    ingest(store := Store(home / "store.duckdb"), [built("a", 8, 16, planned=3, complete=False)])
    publish_runs(store, str(home / "out"), ["run-a-1"], make_context())
    return home / "out"


def test_a_night_has_its_files_and_a_report_with_the_verdict_first(cli, runner, host, out):
    def night(day):
        slow, luck = 1 + (day == 8), 1 + day % 3 / 500
        rows = [result(gemm(n), n * slow * luck, code_hash=f"h{slow}") for n in (512, 1024)]
        rows += [result(CONV, 50 * luck, samples_us=[50.5], toolchain={"iree": "3"})]
        rows += [result(gemm(64, "bf16"), status="build_failed", reason=HOSTILE)]
        rows += [result(gemm(n), status="wrong", reason=f"{n} values are off") for n in (8, 16)]
        extras = {"cards": [Card("x", "cpu")], "peaks": [Peak("f16", 600.0, 3000.0, "measured")]}
        data = run(f"c{day}", rows, day, ancestors=[f"c{day - 1}"] * (day == 8), **extras)
        data.checkpoints.append(Checkpoint(card="x", phase="start", time=data.run.date))
        return data

    ingest(runner, map(night, range(1, 9)))
    cli("publish", out)
    (folder,) = out.iterdir()
    rooflines = [f"roofline_{name}.png" for name in ("combined", "conv", "f16", "gemm")]
    assert plain_names(folder) == [
        *("compare.csv", "manifest.json", "report.html", "results_conv.csv", "results_gemm.csv"),
        *(*rooflines, "run.jsonl.gz"),
    ]
    assert all(file.read_bytes().startswith(b"\x89PNG") for file in folder.glob("*.png"))
    page = next(folder.glob("*.html")).read_text()
    assert re.search("<h1>Regression: 2 kernels slower", page)
    assert re.findall("<h2>(.*)</h2>", page) == [
        *("What changed", "Open alerts", "Failures", "Rooflines")
    ]
    assert "/alerts?id=" in page and "&lt;script&gt;" in page and "<script" not in page
    assert re.findall(r'src="(.{14})', page) == ["data:image/png"] * 3
    assert "Wrong answer: 2 kernels" in page and len(page) < 200_000

    (report,) = fetch(host, out)
    assert (report.format, report.stored) == ("run file", 6)
    assert arrived(host, "run-c8-8") == [night(8)]


def test_ops_whose_code_is_absent_are_published_whatever_their_names(runner, host, out):
    problems = [
        ProblemRecord(id="moe-1", op="moe", family="other", params={"experts": 8}),
        ProblemRecord(
            id="odd-1", op="../odd.x", family="other", params={}, dtype="f16", flops=10**9, bytes=99
        ),
    ]

    def night(day):
        data = run(f"c{day}", [result(problem.id, 100.0 * day) for problem in problems], day)
        return replace(data, problems={problem.id: problem for problem in problems})

    ingest(runner, map(night, (1, 2)))
    (sent,) = publish(Publish(str(out)), Context(Settings(), runner.path))
    assert (sent.run, sent.uploaded) == ("run-c2-2", True)
    folder = Path(sent.folder)
    odd = f"_odd_x-{digest('../odd.x')[:6]}"
    assert {"results_moe.csv", f"results_{odd}.csv", f"roofline_{odd}.png"} < {*plain_names(folder)}
    assert "moe-1" in next(folder.glob("*.html")).read_text()
    (report,) = fetch(host, out)
    assert (report.stored, whole_run(host, sent.run)[0].problems) == (2, night(2).problems)


def test_devices_repeats_and_shards_from_several_machines_share_a_folder(host, out):
    shards = [built("a", 8 * n, id=f"s{n}", shard=n, shards=2, group="g") for n in (1, 2)]
    for data in (*shards, built("a", 8), built("a", 8, id="elsewhere", device="B/../x")):
        send(out, data)
    (folder,) = out.iterdir()
    assert len(list(folder.glob("manifest.*"))) == 4
    fetch(host, out)
    runs = list_runs(host, Scope()).set_index("run")
    assert sorted(runs["kernels"]) == [1, 1, 2] and set(runs["state"]) == {"complete"}
    joined = arrived(host, runs["kernels"].idxmax())
    assert sorted(joined, key=lambda part: part.run.shard) == shards
    assert [report.skipped == "known" for report in fetch(host, out)] == [True] * 4


def test_a_resumed_run_replaces_its_partial_upload_and_never_the_reverse(host, out):
    partial, whole = built("a", 8, complete=False), built("a", 8, 16, plan_hash="p")
    early = send(out, partial)
    fetch(host, out)
    assert not Destination(str(out)).has(Place.of(whole.run.id, [whole]))
    send(out, whole)
    assert len(list(out.glob("*/run.*"))) == 1 and Destination(str(out)).has(early)
    (report,) = fetch(host, out)
    assert (report.stored, report.known) == (1, 1)
    # Only the journal knows the plan.
    assert arrived(host, whole.run.id) == [whole]


def test_a_partial_run_says_so(published):
    assert "2 of 3 kernels" in next(published.glob("*/report.*")).read_text()


def test_a_pull_request_stays_one_by_folder_run_file_and_csv(cli, runner, host, out):
    data = run("p", [result(gemm(8), status="built", code_hash="h")], 2)
    revision = replace(data.run.revision, pull_request=12, base_line=[sha("a"), sha("before")])
    data.run = replace(data.run, revision=revision)
    ingest(runner, [run("a", [result(gemm(8), code_hash="h")]), data])
    cli("publish", out)
    assert [path.name for path in out.iterdir()] == ["pull-requests"]
    (folder,) = (out / "pull-requests/12").iterdir()
    page = next(folder.glob("report.pr-12-*")).read_text()
    assert "pull request 12" in page and "Skipped as identical" in page and sha("a")[:12] in page
    fetch(host, out)
    assert arrived(host, data.run.id) == [data]

    (table,) = folder.glob("results_gemm.*")
    fetch(by_csv := Store(out.with_name("csv.duckdb")), table)
    (row,) = list_runs(by_csv, Scope()).itertuples()
    assert (row.pull_request, row.merge_base, row.kind) == (12, sha("a"), "measured")
    (row,) = csv.DictReader(table.read_text().splitlines())
    cut_down = out.with_name("cut.csv")
    columns = ("problem", "backend", "time_us", "commit", "device", "pull_request")
    cut_down.write_text(f"{','.join(columns)}\n{','.join(row[name] for name in columns)}\n")
    assert "A pull request's row" in fetch(host, cut_down)[0].refusals[0]
    exported = cli("export", "--format", "iree-kernel-benchmark")
    assert "Left out 1 run of pull requests" in exported.err


def _only_a_csv(folder):
    for file in folder.iterdir():
        if file.suffix != ".csv":
            file.unlink()


def _halve(file):
    file.write_bytes(file.read_bytes()[: file.stat().st_size // 2])


def _reverse(file):
    file.write_bytes(file.read_bytes()[::-1])


@pytest.mark.parametrize(
    "damage",
    [
        _only_a_csv,
        lambda folder: next(folder.glob("run.*")).unlink(),
        lambda folder: _halve(next(folder.glob("manifest.*"))),
        lambda folder: _halve(next(folder.glob("report.*"))),
        lambda folder: _reverse(next(folder.glob("run.*"))),
    ],
)
def test_a_folder_that_is_not_whole_is_skipped(runner, published, out, damage):
    shutil.copytree(published, out)
    damage(next(out.iterdir()))
    (report,) = fetch(runner, out)
    assert report.skipped == "incomplete" and not report.error and not runner.exists


def test_another_tools_nights_import_beside_it_and_can_be_published(
    cli, runner, host, published, out
):
    shutil.copytree(published, out)
    night = out / "2024-10-15.sha_709e3fd.timestamp_1728950400"
    night.mkdir()
    for size in (8, 16):
        (night / f"iree_{size}.csv").write_text(f"problem,status,time_us\n{gemm(size)},built,\n")
    archive = shutil.make_archive(str(out), "zip", out)
    done = cli("import", archive, "--device", "MI300X")
    assert "keeps its own labels" in done.err and "read from 3 files" in done.err
    runs = list_runs(runner, Scope()).set_index("kind")
    assert runs["device"].to_dict() == {"imported": "MI300X", "built": "Made-up device"}

    from_journals = whole_run(runner, name := runs["run"]["imported"])
    shutil.rmtree(runner.journal_folder)
    assert [part.run for part in whole_run(runner, name)] == [part.run for part in from_journals]
    cli("publish", back := out.with_name("back"), "--commit", "709e3fd")
    assert next(back.iterdir()).name == night.name
    fetch(host, back)
    assert stored_parts(host) == {name: stored_parts(runner)[name]}


def test_choosing_nothing_is_bad_input(cli, published, out):
    assert "no run to publish" in cli("publish", out, status=2).err
    store = published.with_name("store.duckdb")
    assert "run-a-1" in cli("publish", out, "--run", "run-a-2", "--db", store, status=2).err
    assert "not both" in cli("publish", out, "--run", "x", "--commit", "abcd", status=2).err
    assert not out.exists()
