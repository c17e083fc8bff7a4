"""Only a regression is ever 1. Each test starts the real command in a process of its own."""

import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from kernwatch import paths
from kernwatch.ops import op_names
from kernwatch.store.database import Store
from kernwatch.store.ingest import ingest
from made_up import gemm
from nights import hashes, large_by, night

KERNWATCH = [sys.executable, "-m", "kernwatch"]
COLLECTORS = {
    "script": [Path(sys.executable).with_name("kernwatch"), "collect"],
    "module": [*KERNWATCH, "collect"],
    "cron": [sys.executable, paths.ROOT / "collector/run.py"],
}
WHERE = ["--commit", "abc1234", "--device", "MI300X", "--backend", "iree"]

pytestmark = pytest.mark.usefixtures("db")


def start(*command, **options):
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | options
    return subprocess.run([*map(str, command)], encoding="utf-8", check=False, **options)


@pytest.fixture
def closed_pipe():
    reader, writer = os.pipe()
    os.close(reader)
    yield writer
    os.close(writer)


@pytest.fixture
def full_disk():
    with Path("/dev/full").open("wb") as file:
        yield file


@pytest.fixture
def shadow(tmp_path, monkeypatch):
    """Puts other code in the place of a library."""

    def write(module, code):
        (tmp_path / f"{module}.py").write_text(f"import os, signal, sys\n{code}")
        monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)

    return write


# The first fails while it prints, and the second only at the last flush.
@pytest.mark.parametrize("command", ["problems --format json", "problems --suite quick"])
def test_a_closed_pipe_is_no_failure_and_a_full_disk_is(command, closed_pipe, full_disk):
    cut = start(*KERNWATCH, *command.split(), stdout=closed_pipe)
    assert (cut.returncode, "Error" in cut.stderr) == (0, False)
    full = start(*KERNWATCH, *command.split(), stdout=full_disk)
    assert (full.returncode, "No space left" in full.stderr) == (3, True)
    assert "Traceback" not in full.stderr


@pytest.mark.parametrize(("arguments", "status"), [("--suite quick", 0), ("--misspelt", 2)])
def test_a_broken_stderr_changes_no_status(arguments, status, closed_pipe, full_disk):
    command = [*KERNWATCH, "problems", *arguments.split()]
    for stream in (closed_pipe, full_disk):
        assert start(*command, stderr=stream).returncode == status
    without = start(*command, preexec_fn=lambda: os.close(2))
    assert without.returncode == status
    assert all(line.startswith(("problem ", *op_names())) for line in lines(without))


def lines(done):
    return done.stdout.splitlines()


def test_a_gate_keeps_its_verdict_when_its_reader_has_gone(db, closed_pipe):
    slower = night(7, large_by(2), hashes(lambda kernel: kernel.large))
    ingest(Store(db), [*(night(day, fields=hashes()) for day in range(1, 7)), slower])
    gate = [*KERNWATCH, "compare", "--fail-on-regression", "--format", "json"]
    gone = {"stdout": closed_pipe, "stderr": closed_pipe}
    assert start(*gate, "latest~1", "latest", **gone).returncode == 1
    assert start(*gate, "latest~2", "latest~1", **gone).returncode == 0
    assert start(*KERNWATCH, "export", "--format", "parquet", **gone).returncode == 0


def test_accents_survive_an_ascii_locale(tmp_path):
    file = tmp_path / "formes-é.csv"
    file.write_text("m,n,k,tag\n8,8,8,décodé\n16,16,16,other\n", encoding="utf-8")
    command = [*KERNWATCH, "problems", "--problems", file, "--tag", "décodé", "--format", "csv"]
    done = start(*command, env=os.environ | {"LC_ALL": "C", "PYTHONUTF8": "0"})
    assert (done.returncode, len(lines(done))) == (0, 2), done.stderr
    assert "décodé" in done.stdout
    assert start(*command, env=os.environ | {"PYTHONIOENCODING": "ascii"}).stdout == done.stdout


@pytest.mark.parametrize("entry", COLLECTORS.values(), ids=COLLECTORS)
@pytest.mark.parametrize(
    ("code", "words"),
    [
        ("import gone", "No module named 'gone'. Install kernwatch again"),
        ("1 / 0", "ZeroDivisionError"),
        ("signal.raise_signal(signal.SIGINT)", "Stopped by SIGINT."),
    ],
    ids=["missing", "broken", "signal"],
)
def test_a_failure_while_the_commands_load_is_3(entry, code, words, shadow):
    shadow("typer", code)
    done = start(*entry)
    assert (done.returncode, words in done.stderr) == (3, True), done.stderr


@pytest.mark.parametrize(
    "code",
    [
        "import typer; raise typer.Abort",
        "raise KeyboardInterrupt",
        "raise BrokenPipeError(32, 'a socket')",
        "sys.exit(1)",
        "sys.exit(0)",
        "import subprocess; subprocess.run('false', check=True)",
    ],
)
def test_whatever_else_ends_a_command_is_3(code, shadow):
    shadow("duckdb", code)
    done = start(*KERNWATCH, "runs")
    assert (done.returncode, "Error: " in done.stderr) == (3, True), done.stderr


def test_an_unexpected_error_shows_its_place_and_no_secret(shadow, monkeypatch):
    monkeypatch.setenv("GITHUB_TOKEN", "ghp_0123456789")
    shadow("duckdb", "raise ValueError(os.environ['GITHUB_TOKEN'])")
    error = start(*KERNWATCH, "runs").stderr
    assert 'duckdb.py", line 2' in error and "ValueError" in error and "ghp_" not in error


SIGNAL_IN_A_QUERY = """
import os, signal, threading, duckdb
from kernwatch.cli.main import main
import kernwatch.{module} as module

def long_query(*_, **__):
    connection = duckdb.connect()
    threading.Timer(0.1, os.kill, [os.getpid(), signal.{name}]).start()
    while True:
        connection.execute("CREATE OR REPLACE TABLE t AS SELECT sum(range) FROM range(1e8::INT)")

module.{function} = long_query
main()
"""


@pytest.mark.parametrize(
    ("name", "module", "function", "stored"),
    [
        ("SIGTERM", "workflows.importing", "add_runs", 0),
        ("SIGHUP", "alerts.update", "update_alerts", 1),
    ],
)
def test_a_signal_inside_a_query_is_3(name, module, function, stored, cli, tmp_path):
    (file := tmp_path / "times.csv").write_text(f"problem,time_us\n{gemm(64)},10\n")
    code = SIGNAL_IN_A_QUERY.format(name=name, module=module, function=function)
    done = start(sys.executable, "-c", code, "import", file, *WHERE)
    assert (done.returncode, done.stderr.splitlines()[-1]) == (3, f"Stopped by {name}.")
    assert "Traceback" not in done.stderr
    assert len(cli("runs", "--format", "json").json()) == stored


def test_the_dashboards_server_does_not_pass_on_its_own_status():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        where = ["--server.address=127.0.0.1", f"--server.port={taken.getsockname()[1]}"]
        done = start(sys.executable, "-m", "kernwatch.web", "run", paths.ROOT / "app.py", *where)
    assert (done.returncode, "not available" in done.stderr) == (3, True), done.stderr
