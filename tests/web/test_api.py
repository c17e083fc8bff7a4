"""The routes under /api/. One real server; the server's own faults are staged in this process."""

import asyncio
import gzip
import shutil
import socket

import httpx
import pytest
from starlette.applications import Starlette
from starlette.middleware import Middleware
from streamlit.testing.v1 import AppTest

from kernwatch import paths
from kernwatch.alerts.listing import list_alerts
from kernwatch.alerts.update import update_alerts
from kernwatch.formats.runfile import write_packed
from kernwatch.history.runs import Scope
from kernwatch.settings import Settings
from kernwatch.store.database import Store
from kernwatch.store.ingest import ingest
from kernwatch.web import access, api
from made_up import DEVICE, gemm, result, run, sha
from web.story import NIGHTS, STEP

TOKEN = {"Authorization": "Bearer open-sesame"}
BEFORE, AFTER = (sha(f"night{day}") for day in (STEP - 1, STEP))


@pytest.fixture(scope="module")
def store(story_store, tmp_path_factory):
    copy = Store(shutil.copyfile(story_store.path, tmp_path_factory.mktemp("api") / "api.duckdb"))
    update_alerts(copy, settings=Settings())
    return copy


@pytest.fixture(scope="module")
def client(store, serve):
    settings = {"KERNWATCH_TOKEN": "open-sesame", "STREAMLIT_SERVER_BASE_URL_PATH": "kw"}
    with (
        serve(store, **settings) as address,
        httpx.Client(base_url=f"{address}/kw/api/", timeout=120) as client,
    ):
        yield client


def in_process(method, route, **options):
    app = Starlette(routes=api.routes(), middleware=[Middleware(access.HostCheck)])

    async def ask():
        transport = httpx.ASGITransport(app)
        async with httpx.AsyncClient(transport=transport) as client:
            return await client.request(method, f"http://127.0.0.1/api/{route}", **options)

    return asyncio.run(ask())


def packed(folder, name, time_us=100.0):
    data = run(name, [result(gemm(64), time_us), result(gemm(32))], branch="uploads")
    write_packed(folder / "run.jsonl.gz", data)
    return (folder / "run.jsonl.gz").read_bytes()


@pytest.mark.parametrize(
    ("route", "command"),
    [
        ("results?op=gemm,conv&op=attention&backend=iree", "results --backend iree"),
        (f"results?commit={BEFORE[:8]}&best", f"results --commit {BEFORE} --best"),
        (f"compare?head={AFTER}&dtype=f16", f"compare {BEFORE} {AFTER} --dtype f16"),
        ("alerts?all=true", "alerts --all"),
    ],
    ids=["results", "best", "compare", "alerts"],
)
def test_a_route_answers_as_its_command_does(client, store, cli, route, command):
    printed = cli(*command.split(), "--db", store.path, "--format", "json").json()
    assert printed and client.get(route).json() == printed


def test_the_parameters_of_the_pages_narrow_the_answer(client):
    (alert,) = client.get("alerts?kind=regression&state=open").json()
    assert client.get(f"alerts?id={alert['id'][:6]}").json() == [alert]
    assert client.get("alerts?state=accepted").json() == []
    rows = client.get(f"compare?base={BEFORE}&head={AFTER}&dtype=f16&verdict=slower").json()["rows"]
    assert [row["verdict"] for row in rows] == ["slower"] * 6


@pytest.mark.parametrize(
    ("route", "status", "words"),
    [
        ("results?devcie=x", 400, "Unknown parameter 'devcie'"),
        ("results?problems=shapes.csv", 400, "Unknown parameter 'problems'"),
        ("results?op=fft", 400, "Unknown op"),
        ("alerts?all=perhaps", 400, "Choose from"),
        ("compare?base_device=x", 400, "needs both"),
        (f"compare?commit={AFTER}&base_device={DEVICE}&head_device={DEVICE}", 400, "Both sides"),
        ("results?commit=ffff", 404, "Unknown commit"),
        ("results?device=x", 404, DEVICE),
        (f"compare?base=ffff&head={AFTER}", 404, "Unknown commit"),
        (f"compare?head={sha('night1')}&branch=main", 404, "no baseline"),
        ("alerts?id=zzz", 404, "Unknown alert"),
        ("result", 404, "Unknown route"),
        ("runs", 405, "takes POST"),
    ],
)
def test_a_bad_question_gets_a_json_error(client, route, status, words):
    answer = client.get(route)
    assert (answer.status_code, words in answer.json()["error"]) == (status, True), answer.text


def test_health_tells_the_newest_run_and_who_is_overdue(client):
    health = client.get("health").raise_for_status().json()
    assert health["newest"]["commit"] == sha(f"night{NIGHTS}")
    assert health["newest"]["age_seconds"] > 86_400
    assert health["overdue"] == [DEVICE]


def test_an_empty_store_is_healthy_and_a_bad_one_does_not_name_its_file(db, caplog):
    assert in_process("GET", "health").json()["newest"] is None
    assert in_process("GET", "results").json() == []
    db.write_text("problem,time\n" * 9)
    for route in ("health", "alerts"):
        answer = in_process("GET", route)
        assert answer.status_code == 503 and db.name not in answer.text
    assert "not a kernwatch store" in caplog.text


def test_a_request_loads_the_settings_once(db, monkeypatch):
    loads = []

    def load():
        loads.append(settings := Settings(allowed_hosts=["gpu-1", "proxy"]))
        return settings

    monkeypatch.setattr(access, "load_settings", load)
    names = {"Host": "proxy", "X-Forwarded-Host": "gpu-1"}
    for count in (1, 2):
        in_process("GET", "health", headers=names).raise_for_status()
        assert len(loads) == count


def test_an_upload_is_stored_once_and_journaled(client, store, tmp_path):
    body = packed(tmp_path, "sent")
    first = client.post("runs", content=body, headers=TOKEN).json()
    again = client.post("runs", content=gzip.decompress(body), headers=TOKEN).json()
    assert (first["runs"], first["stored"]) == (["run-sent-1"], 2)
    assert (again["stored"], again["known"]) == (0, 2)
    assert len(client.get("results?branch=uploads").json()) == 2
    assert list(store.journal_folder.glob("run-sent-1*"))


def test_a_server_with_no_token_takes_no_decision(db):
    answer = in_process("POST", "triage", json={"id": "a", "state": "accepted"}, headers=TOKEN)
    assert answer.status_code == 403 and "KERNWATCH_TOKEN" in answer.json()["error"]


def test_an_upload_with_refused_rows_is_no_success(db, tmp_path, monkeypatch):
    monkeypatch.setenv("KERNWATCH_TOKEN", "open-sesame")
    first = packed(tmp_path, "twice")
    in_process("POST", "runs", content=first, headers=TOKEN).raise_for_status()
    other = packed(tmp_path, "twice", 200.0)
    answer = in_process("POST", "runs", content=other, headers=TOKEN)
    assert (answer.status_code, answer.json()["refused"]) == (422, 1), answer.text


def test_a_refused_upload_changes_nothing(client, store, tmp_path):
    body, before = packed(tmp_path, "refused"), client.get("health").json()["runs"]
    plain = gzip.decompress(body)
    for headers, content, status in [
        ({}, body, 401),
        ({"Authorization": "Bearer open-sesam"}, body, 401),
        ({"Authorization": "Bearer é".encode()}, body, 401),
        (TOKEN, b"", 400),
        (TOKEN, f"problem,time_us\n{gemm(64)},1\n".encode(), 400),
        (TOKEN, body[:-20], 400),
        (TOKEN, gzip.compress(body), 400),
        (TOKEN, plain + b"{damaged\n", 400),
        (TOKEN, plain.replace(b'"planned":2', b'"planned":' + b"9" * 30), 400),
    ]:
        answer = client.post("runs", content=content, headers=headers)
        assert answer.status_code == status, answer.text
        assert "upload.jsonl" not in answer.json()["error"]
    assert client.get("health").json()["runs"] == before


def test_an_upload_that_says_it_is_too_large_is_refused_unread(client):
    head = (
        f"POST /kw/api/runs HTTP/1.1\r\nHost: localhost\r\nAuthorization: {TOKEN['Authorization']}"
        f"\r\nContent-Length: {api.MAX_BYTES + 1}\r\n\r\n"
    )
    with socket.create_connection(("127.0.0.1", client.base_url.port), 60) as connection:
        connection.sendall(head.encode())
        assert connection.recv(100).startswith(b"HTTP/1.1 413")


def test_the_limit_holds_while_streaming_and_after_unpacking(db, tmp_path, monkeypatch):
    async def endless():
        while True:
            yield b" " * 1_000

    monkeypatch.setenv("KERNWATCH_TOKEN", "open-sesame")
    monkeypatch.setattr(api, "MAX_BYTES", 5_000)
    for body in (endless(), packed(tmp_path, "padded") + gzip.compress(b"\n" * 5_000)):
        assert in_process("POST", "runs", content=body, headers=TOKEN).status_code == 413
    assert not db.exists()


def test_uploads_are_off_without_a_token(db, tmp_path):
    body, headers = packed(tmp_path, "off"), {"Authorization": "Bearer "}
    assert in_process("POST", "runs", content=body, headers=headers).status_code == 403
    assert not db.exists()


def test_the_link_of_an_overdue_run_explains_itself_once_late_runs_fill_the_gap(db):
    def nights(days):
        return [run(f"c{day}", [result(gemm(64))], day) for day in days]

    ingest(Store(db), nights(range(1, 7)))
    (stale,) = list_alerts(Store(db), Scope(), settings=Settings())
    ingest(Store(db), nights([7, 8]))
    page = AppTest.from_file(paths.ROOT / "pages/alerts.py")
    page.query_params["id"] = stale.id
    page.run(timeout=120)
    assert not page.exception
    assert "have filled the gap" in "".join(part.proto.body for part in page.get("html"))
