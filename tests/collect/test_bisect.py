"""Bisecting a real git repository, whose commits change what the real IREE compiles."""

import runpy
import subprocess
from pathlib import Path

import pytest

from kernwatch.backends import Kernel
from kernwatch.ops import parse_problem
from kernwatch.runner.measure import host
from kernwatch.runner.measure.interleave import Interleaver
from kernwatch.workflows.bisect.revisions import GitLine
from kernwatch.workflows.bisect.search import TimeBisection
from kernwatch.workflows.bisect.state import Bisection, summarize

SCRATCH = runpy.run_path(str(Path(__file__).parents[2] / "benchmarks/bisect_scratch.py"))
PROBLEM, INSTALL, make_repository = (
    SCRATCH[name] for name in ("PROBLEM", "BUILD_COMMAND", "make_repository")
)
ON_HASH = ("--codegen", "code_hash", "--target", "cpu")
NEVER = 99


@pytest.fixture
def repo(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return tmp_path / "a compiler"


@pytest.fixture
def bisect(cli, repo):
    def run(commits, *arguments, command=INSTALL, status=0):
        where = ("--repo", repo, "--build-command", command, "--problem", PROBLEM)
        ends = commits[0], commits[-1]
        return cli("bisect", *ends, *where, *arguments, "--format", "json", status=status)

    return run


def test_the_slow_commit_is_named_and_equal_code_is_timed_once(bisect, repo, tmp_path):
    commits = make_repository(repo, 6, harmless={3, 4}, slow=1)
    found = bisect(commits, "--device", "cpu").json()
    assert (found["outcome"], found["commit"]) == ("found", commits[1])
    assert found["ratio"] > 2
    assert len({step["code_hash"] for step in found["steps"]}) == 4
    assert commits[2] not in [step["revision"] for step in found["steps"] if step["time_us"]]
    assert found["binaries_timed"] <= 4
    state = subprocess.check_output(["git", "-C", repo, "status", "--short", "--branch"], text=True)
    assert state == "## main\n"
    assert not list(tmp_path.glob("cache/kernwatch/bisections/*/"))


@pytest.mark.slow
def test_fewest_builds_halves_the_range_whatever_the_code_does(bisect, repo):
    commits = make_repository(repo, 6, harmless={3, 4}, slow=1)
    found = bisect(commits, "--device", "cpu", "--fewest-builds").json()
    assert (found["outcome"], found["commit"]) == ("found", commits[1])
    assert [step["revision"] for step in found["steps"]] == [*commits[:3], commits[5]]
    assert found["binaries_timed"] == 3


@pytest.mark.slow
def test_ends_that_measure_the_same_blame_no_commit(bisect, repo, tmp_path, monkeypatch):
    settings = tmp_path / "kernwatch.toml"
    # Wide enough for a machine that runs other tests meanwhile.
    settings.write_text("[alerts]\nmin_change = 0.9")
    monkeypatch.setenv("KERNWATCH_CONFIG", str(settings))
    found = bisect(make_repository(repo, 5, harmless={2}, slow=NEVER), "--device", "cpu").json()
    assert (found["outcome"], found["commit"], found["suspects"]) == ("not_reproduced", None, [])
    assert found["summary"].startswith("Does not reproduce")
    assert len(found["steps"]) == 2


@pytest.mark.slow
def test_a_timeout_counts_as_slow_and_a_broken_commit_is_skipped(repo, tmp_path):
    commits = make_repository(repo, 4, harmless={2}, slow=3, broken={1})
    hang = tmp_path / "hang.pth"
    hang.write_text(
        "import sys, time; sys.addaudithook(lambda event, given: event == 'open' and "
        "given[1] == 'r' and '.vmfb.gz' in str(given[0]) and __import__('time').sleep(999))"
    )
    command = (
        f"{INSTALL} && if [ $KERNWATCH_COMMIT = {commits[2]} ]; then "
        f"cp '{hang}' \"$KERNWATCH_TOOLCHAIN\"/lib/*/site-packages; fi"
    )
    line = GitLine(repo, commits[0], commits[-1], command, timeout=300)
    kernel = Kernel(parse_problem(PROBLEM), "iree")
    with (
        Bisection(line, kernel, "cpu", None, 120, print) as session,
        Interleaver(host.cpu_card(), timeout=5) as timer,
    ):
        result = TimeBisection(session, timer, min_change=0.1).run()
    assert (result.outcome, result.places) == ("range", (0, 2))
    assert "ok → timeout" in summarize(result)
    assert "SyntaxError" in session.steps[1].remark


def test_an_interrupted_bisection_resumes(cli_process, repo, tmp_path):
    commits = make_repository(repo, 3, harmless={1}, slow=NEVER)
    log, once = tmp_path / "log", tmp_path / "once"
    command = (
        f"echo $KERNWATCH_COMMIT >> '{log}'; if [ $KERNWATCH_COMMIT = {commits[1]} ] && "
        f"mkdir '{once}'; then kill -TERM $PPID; sleep 60; fi; {INSTALL}"
    )
    arguments = ["bisect", commits[0], "main", "--repo", repo, "--build-command", command]
    arguments += ["--problem", PROBLEM, *ON_HASH]
    assert "Stopped by SIGTERM" in cli_process(*arguments, status=3).err
    done = cli_process(*arguments)
    assert f"The commit {commits[1][:12]} (Commit 1) changed" in done.out
    assert log.read_text().split() == [commits[0], commits[2], commits[1], commits[1]]


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("echo no ninja; exit 7", "no ninja"),
        ("true", "put nothing into $KERNWATCH_TOOLCHAIN"),
        ("sleep 60", "took over 1 s"),
    ],
)
def test_an_end_that_does_not_build_stops_it(bisect, repo, command, cause):
    commits = make_repository(repo, 3, harmless={1}, slow=NEVER)
    limit = ("--build-timeout", 1) if "sleep" in command else ()
    assert cause in bisect(commits, *ON_HASH, *limit, command=command, status=3).err


def test_the_older_commit_comes_first(bisect, repo):
    commits = make_repository(repo, 2, harmless={1}, slow=NEVER)
    assert "not an ancestor" in bisect(commits[::-1], *ON_HASH, status=2).err
