"""Hiding and amendments reach the stores that import. Runs that only built cost no drawing."""

import json
import shutil
from dataclasses import replace

import pytest

from kernwatch.formats.published import Destination, Place
from kernwatch.model.labels import Amendment
from kernwatch.model.run import now
from kernwatch.store.database import Store
from kernwatch.store.ingest import ingest
from kernwatch.store.logbook import Hiding, Notification, event_of
from kernwatch.workflows.corrections import as_files
from made_up import gemm, result, run, sha

pytestmark = pytest.mark.usefixtures("lazy_alerts")


def built(commit, day=1, pull_request=None, **header):
    data = run(commit, [result(gemm(8), status="built")], day, kind="built", **header)
    revision = replace(data.run.revision, pull_request=pull_request)
    return replace(data, run=replace(data.run, revision=revision))


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def runs(cli):
    return lambda store: cli("runs", "--db", store.path, "--format", "json").json()


def test_corrections_follow_their_runs_and_are_fetched_once(cli, s3, runner, host, runs):
    url = "s3://team/corrected"
    ingest(runner, [built("a"), built("b", 2), built("private", 3)])
    cli("publish", url, "--run", "run-a-1,run-b-2")
    cli("import", url, "--db", host.path)
    assert "not published yet" in cli("amend", "run-a-1", "--commit", sha("c")).err
    for name in ("run-b-2", "run-private-3"):
        assert "not published yet" in cli("hide", name).err
    assert "Published 2 corrections" in cli("publish", url).err
    s3.fetched()
    assert "Took 2 corrections" in cli("import", url, "--db", host.path).err
    assert [name.partition(".")[0] for name in s3.fetched()] == ["correction"] * 2
    assert runs(host) == runs(runner) and runs(host)[0]["commit"] == sha("c")
    assert "Nothing new" in cli("import", url, "--db", host.path).err
    assert s3.fetched() == []
    assert "correction" not in cli("publish", url).err


def test_a_run_of_2062_that_was_amended_arrives_right_in_any_order(cli, runner, host, out, runs):
    data = built("a")
    wrong = "2062-01-01T00:00:00Z"
    ingest(
        runner, [replace(data, run=replace(data.run, date=wrong, started=wrong), finished=wrong)]
    )
    cli("amend", "run-a-1", "--date", "2025-01-05")
    cli("publish", out)
    (folder,) = out.iterdir()
    assert folder.name.startswith("2025-01-05")
    cli("import", out, "--db", host.path)
    assert runs(host) == runs(runner) and runs(host)[0]["finished"] == "2025-01-05T00:00:00Z"

    shutil.copytree(out, early := out.with_name("early"), ignore=shutil.ignore_patterns("*.gz"))
    other = Store(out.with_name("other.duckdb"))
    for source in (early, out):
        cli("import", source, "--db", other.path)
    assert runs(other) == runs(runner)


def test_what_replaces_a_published_run_is_published_with_its_hiding(cli, runner, host, out, runs):
    def load(backend, status, *flags):
        file = out.with_name(f"{backend}.csv")
        file.write_text(f"problem,backend,status,time_us\n{gemm(8)},{backend},{status},\n")
        cli(
            "import",
            file,
            "--commit",
            sha("a"),
            "--device",
            "MI300X",
            "--date",
            "2025-01-01",
            *flags,
        )

    load("iree", "timeout")
    load("torch", "timeout")
    cli("publish", out)
    cli("import", out, "--db", host.path)
    load("iree", "wrong", "--replace")
    load("torch", "wrong", "--replace")
    ingest(runner, [built("b", 2, device="MI300X")])
    cli("publish", out)
    cli("import", out, "--db", host.path)
    assert runs(host) == runs(runner) and [one["kernels"] for one in runs(host)] == [2, 1]


def test_a_pull_requests_job_publishes_no_other_runs_corrections(cli, runner, out):
    ingest(runner, [built("a"), built("p", 2, pull_request=7)])
    cli("publish", out, "--run", "run-a-1")
    cli("amend", "run-a-1", "--branch", "release")
    cli("amend", "run-p-2", "--branch", "topic")
    cli("publish", out, "--run", "run-p-2")
    (file,) = out.rglob("correction.*")
    assert file.is_relative_to(out / "pull-requests/7")


def test_a_buckets_writer_corrects_only_what_is_in_its_part_of_it(cli, runner, host, out, runs):
    night, pull, local = built("a"), built("p", 2, pull_request=7), built("local", 3)
    ingest(runner, [night, pull])
    ingest(host, [local])
    cli("publish", out, "--run", "run-a-1,run-p-2")

    def put(beside, *facts):
        place = Place.of(beside.run.id, [beside])
        Destination(str(out)).send_corrections(place, as_files(map(event_of, facts)))

    put(pull, Hiding("run-a-1", now(), True, ""), Hiding("run-p-2", now(), True, ""))
    put(night, Hiding("run-local-3", now(), True, ""))
    ingest(runner, [local])
    cli("hide", "run-local-3")
    cli("export", "--output", out / "all.csv")
    assert "Skipped, as the run to correct" in cli("import", out, "--db", host.path).err
    before = runs(host)
    assert [one["run"] for one in before] == ["run-a-1", "run-local-3"]

    put(night, Amendment("run-a-1", now(), {"branch": "right"}))
    (file,) = (f for f in out.rglob("correction.*") if json.loads(f.read_text())["kind"] == "amend")
    file.write_text(file.read_text().replace("right", "wrong"))
    put(
        night,
        Notification("channel", "alert", now()),
        Hiding("run-a-1", "2062-01-01", True, ""),
        Amendment("run-a-1", now(), {"date": "2062-01-01T00:00:00Z"}),
        Amendment("run-a-1", now(), {"commit": 5}),
    )
    said = cli("import", out, "--db", host.path, status=2).err
    for why in ("is damaged", "neither hides nor amends", "It is dated 2062", "Its date", "commit"):
        assert why in said
    assert runs(host) == before
