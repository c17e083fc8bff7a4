"""`publish` and `import` against an S3 server."""

import socket

import fsspec
import pytest

from kernwatch.cli.options import make_context
from kernwatch.errors import InputError, JobError
from kernwatch.formats.published import Destination, Place
from kernwatch.formats.sources import list_files
from kernwatch.history.export import whole_run
from kernwatch.store.ingest import ingest
from kernwatch.workflows.publish import publish_runs, require_publishable
from made_up import gemm, result, run, sha

URL = "s3://team/nights"


def test_a_cut_upload_is_skipped_and_then_finished_by_the_next_publish(cli, s3, runner, host):
    first = run("a", [result(gemm(64), status="build_failed", log="long " * 9000)], kind="built")
    second = run("b", [], 2, device="Another")
    ingest(runner, [first])
    s3.cut_at = "results_gemm"
    assert "1 run not published" in cli("publish", URL, status=3).err
    assert s3.dead
    s3.cut_at, s3.dead = None, False
    (folder,) = s3.system.ls("team/nights")
    assert folder == f"team/nights/2025-01-01.sha_{sha('a')}.timestamp_1735696800"
    arrived = {path.rpartition("/")[2].partition(".")[0] for path in s3.system.ls(folder)}
    assert arrived - {"results_gemm"} == {"run"}

    assert "half uploaded" in cli("import", URL, "--db", host.path).err
    assert not host.exists

    ingest(runner, [second])
    assert "Also sending 1 run" in cli("publish", URL).err
    s3.fetched()
    reports = cli("import", URL, "--db", host.path, "--format", "json").json()
    assert [report["runs"] for report in reports] == [[first.run.id], [second.run.id]]
    assert [name.partition(".")[0] for name in s3.fetched()] == ["manifest", "run"] * 2
    assert [part.measurements for part in whole_run(host, first.run.id)] == [first.measurements]

    assert "Nothing new" in cli("import", URL, "--db", host.path).err
    assert s3.fetched() == []
    again = cli("publish", URL).err
    assert "already in" in again and "Also" not in again
    assert "PUT" not in dict(s3.requests)


def limit_to(s3, folder, verbs=("GET", "HEAD", "PUT")):
    """A policy on FOLDER/*. A key that is no file's is refused too, and not called missing."""

    def allows(verb, path, query):
        if path.rstrip("/") == "/team":
            return verb == "GET" and f"prefix={folder}/" in query
        names_a_file = path.endswith((".csv", ".gz", ".html", ".json", ".png"))
        return verb in verbs and path.startswith(f"/team/{folder}/") and names_a_file

    s3.allows = allows


def test_a_login_that_is_limited_to_its_folder_will_do(cli, s3, runner, host):
    url, data = "s3://team/results", run("a", [result(gemm(64), status="built")], kind="built")
    limit_to(s3, "results")
    assert f"There is nothing at {url}" in cli("import", url, status=2).err
    ingest(runner, [data])
    cli("publish", url)
    limit_to(s3, "results", ("GET", "HEAD"))
    cli("import", f"{url}/", "--db", host.path)
    assert [part.measurements for part in whole_run(host, data.run.id)] == [data.measurements]
    assert "Nothing new" in cli("import", url, "--db", host.path).err

    ingest(runner, [run("b", [], 2)])
    assert "Access Denied" in cli("publish", url, status=3).err
    assert "Access Denied" in cli("import", "s3://team/elsewhere", status=3).err


def test_one_file_needs_no_right_to_list(s3):
    s3.system.pipe_file("team/one/night.csv", b"text")
    s3.allows = lambda verb, path, query: path == "/team/one/night.csv"
    (file,) = list_files("s3://team/one/night.csv")
    assert file.named and file.open().read() == b"text"


def test_each_file_has_its_content_type(s3):
    place = Place.of("a", [run("a", [])])
    types = {
        "run.jsonl.gz": "application/gzip",
        "report.html": "text/html; charset=utf-8",
        "results_gemm.csv": "text/csv; charset=utf-8",
        "roofline_f16.png": "image/png",
    }
    Destination("s3://team/typed").send(place, dict.fromkeys(types, b"data"))
    for name, expected in (types | {"manifest.json": "application/json"}).items():
        key = f"typed/{place.folder}/{place.name(name)}"
        found = s3.system.call_s3("head_object", Bucket="team", Key=key)
        # With an encoding, a browser would unpack the run file and keep its name.
        assert found["ContentType"] == expected and "gzip" not in found.get("ContentEncoding", "")


def test_a_missing_bucket_is_not_made(s3):
    with pytest.raises(JobError, match="Cannot write to s3://mistyped/x"):
        Destination("s3://mistyped/x").send(Place.of("a", [run("a", [])]), {})
    assert s3.system.ls("") == ["team"]


def test_a_silent_server_is_given_up_on_and_the_password_is_kept_nowhere(runner, monkeypatch):
    monkeypatch.setattr("kernwatch.formats.published.PATIENCE_SECONDS", 0.2)
    ingest(runner, [run("a", [])])
    with socket.create_server(("127.0.0.1", 0)) as silent:
        address = f"127.0.0.1:{silent.getsockname()[1]}/x"
        with pytest.raises(JobError, match=f"^ftp://{address} did not answer") as raised:
            publish_runs(runner, f"ftp://me:p@ss-w0rd@{address}", ["run-a-1"], make_context())
        # With a new password it is still the same place.
        with pytest.raises(JobError, match="1 run not published"):
            publish_runs(runner, f"ftp://me:another@{address}/", [], make_context())
    kept = [str(raised.value).encode()]
    kept += [bytes(f) + f.read_bytes() for f in runner.path.parent.rglob("*") if f.is_file()]
    assert not any(b"w0rd" in data for data in kept)


@pytest.mark.parametrize(
    ("url", "message"),
    [
        ("", "neither a folder nor a URL"),
        ("s3:/team", "neither a folder nor a URL"),
        ("s3://", "names no bucket"),
        ("s4://team", "protocol is not known"),
        ("https://127.0.0.1/team?sig=w0rd", "web address"),
        ("s3://id:pass/w0rd@team/x", "^s3://team/x takes no login"),
        ("ftp://me:w0rd/more@127.0.0.1/x", "write / as %2F"),
    ],
)
def test_a_bad_url_is_refused_before_the_job(url, message):
    with pytest.raises(InputError, match=message) as raised:
        require_publishable(url)
    assert "w0rd" not in str(raised.value)


def test_a_missing_package_is_named(monkeypatch):
    def missing(protocol):
        raise ImportError(protocol)

    monkeypatch.setattr(fsspec, "get_filesystem_class", missing)
    with pytest.raises(JobError, match="pip install gcsfs"):
        require_publishable("gs://team/x")


def test_a_file_is_no_place_to_publish(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(JobError, match="Cannot write into"):
        require_publishable(str(tmp_path / "file"))
