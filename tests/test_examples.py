"""The files to copy are sound. tests/web/test_story.py runs the workflows' commands."""

import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from typer.main import get_command

import workflows
from fake_github import pull_request_variables
from kernwatch import paths
from kernwatch.cli.app import app

EXAMPLES = paths.ROOT / "examples"


def test_actionlint_accepts_the_workflows():
    tools = f"{os.environ['PATH']}:{paths.ROOT / '.test_cache/tools/bin'}"
    if not (actionlint := shutil.which("actionlint", path=tools)):
        pytest.skip("actionlint is not installed; `make test` says how to get it")
    files = sorted(EXAMPLES.glob("github/*.yml"))
    command = [actionlint, "-config-file", EXAMPLES / "github/actionlint.yaml", *files]
    done = subprocess.run(command, capture_output=True, text=True, env={"PATH": tools})
    assert (len(files), done.returncode) == (3, 0), done.stdout + done.stderr


@pytest.mark.parametrize(
    "file", ["crontab", "systemd/kernwatch-night.service", "systemd/kernwatch-dashboard.service"]
)
def test_the_commands_of_cron_and_systemd_parse(file):
    text = (EXAMPLES / file).read_text().replace("collector/run.py", "bin/kernwatch collect")
    lines = re.findall(r"bin/kernwatch ([^>\n]*)", text)
    assert lines
    for name, *arguments in map(shlex.split, lines):
        get_command(app).commands[name].make_context(name, arguments)


def test_the_actions_run_on_node_24():
    text = "".join(file.read_text() for file in EXAMPLES.glob("github/*.yml"))
    versions = re.findall(r"uses: \S+@v(\d+)", text)
    assert len(versions) == text.count("uses:") and min(map(int, versions)) >= 7


@pytest.mark.parametrize(
    "file",
    [
        "examples/github/pull-request.yml",
        "examples/github/code-check.yml",
        "docs/regressions.md",
    ],
)
def test_iree_is_built_from_source_with_amd_support(file):
    text = (paths.ROOT / file).read_text()
    assert re.search(r'IREE_TARGET_BACKEND_ROCM(=|: ")ON', text)
    assert bool(re.search(r'IREE_HAL_DRIVER_HIP(=|: ")ON', text)) == ("./runtime" in text)


@pytest.fixture(params=["branch", "fork", "deleted fork", "queue"])
def event(request, tmp_path):
    """Whether someone with write access stands behind its code, and its variables."""
    if request.param == "queue":
        return True, workflows.merge_group_variables(tmp_path, "a" * 40, "b" * 40)
    source = {"branch": workflows.REPOSITORY, "fork": "visitor/compiler"}.get(request.param)
    variables = pull_request_variables(tmp_path, "a" * 40, "b" * 40, source=source)
    return request.param == "branch", variables


def test_a_fork_fails_the_check_and_never_reaches_the_gpu_runner(event):
    trusted, variables = event
    _, job = workflows.load("pull-request.yml")
    runner = workflows.evaluate(job["runs-on"], variables)
    assert runner == (["self-hosted", "linux", "mi300"] if trusted else "ubuntu-latest")
    refusal = job["steps"][0]
    assert "if" not in job and workflows.evaluate(refusal["if"], variables) != trusted
    done = subprocess.run(["bash", "-e", "-c", refusal["run"]], capture_output=True, text=True)
    assert done.returncode == 1 and done.stdout.startswith("::error::Not timed")

    _, with_queue = workflows.load("pull-request.yml", lambda text: text.replace("# if:", "if:"))
    assert workflows.evaluate(with_queue["if"], variables) == trusted


@pytest.mark.parametrize("name", ["pull-request.yml", "code-check.yml"])
def test_both_checks_know_both_sides_of_every_event(name, event):
    workflow, _ = workflows.load(name)
    assert event[1]["GITHUB_EVENT_NAME"] in workflow[True]  # YAML reads `on` as true.
    sides = [workflows.evaluate(workflow["env"][side], event[1]) for side in ("HEAD", "BASE")]
    assert sides == ["a" * 40, "b" * 40]


def test_a_pull_requests_job_gets_no_secret():
    assert "secrets." not in str(workflows.load("pull-request.yml")[0])


def test_the_crontab_notifies_once():
    lines = (EXAMPLES / "crontab").read_text().splitlines()
    assert sum("notify" in line for line in lines if not line.startswith("#")) == 1


def test_the_code_check_has_all_it_needs_on_a_fork():
    workflow, job = workflows.load("code-check.yml")
    assert job["runs-on"] == "ubuntu-latest"
    assert not re.search(r"\b(vars|secrets)\.", str(workflow))


def test_the_reproducer_of_the_wrong_conv_finds_no_fault_on_a_cpu():
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    command = [sys.executable, EXAMPLES / "iree_faults/conv_1x1.py", "cpu", "--size", "4"]
    done = subprocess.run(command, env=os.environ | {"PATH": path}, capture_output=True, text=True)
    assert (done.returncode, done.stdout.count(": 0 of 1,024 values are wrong")) == (0, 4)
