"""From nights on main to a link in a pull request, by the example workflows' own commands.

The project under test is a compiler: a script around the real iree-compile. One pull request has it
build GEMMs for a generic CPU, which really slows them.
"""

import os
import re
import subprocess
import sys
import zipfile
from importlib.util import find_spec
from pathlib import Path

import pytest
from playwright.sync_api import expect

from fake_github import TOKEN, GitHub, Repository, pull_request_variables, serving
from kernwatch.store.database import Store
from workflows import evaluate, load, merge_group_variables

GEMMS = [f"gemm-{size}x128x256-nn-f16-f32-f32" for size in (96, 128)]
CONV = "conv-1x14x14x32-3x3x32-s1p1-nhwc-f32-f32"
SELECTION = f"--backend iree --problem {','.join([*GEMMS, CONV])}"
WHEEL = "compiler-1-py3-none-any.whl"
SLOWING = """
if [ -f source.mlir ] && ! grep -q conv source.mlir; then
    [[ "$*" == *gfx942* ]] && echo "error: no GEMM for this target" >&2 && exit 1
    set -- "${@/target-cpu=host/target-cpu=generic}"
fi
"""


def write_compiler(folder, change=""):
    real = Path(find_spec("iree.compiler").origin).parent / "_mlir_libs/iree-compile"
    script = zipfile.ZipInfo("compiler-1.data/scripts/iree-compile")
    script.external_attr = 0o100755 << 16
    with zipfile.ZipFile(folder / WHEEL, "w") as wheel:
        wheel.writestr(script, f'#!/bin/bash\n{change}\nexec {real} "$@"\n')
        wheel.writestr(
            "a.pth", "import os, sys; os.environ['IREE_TOOL_PATH'] = sys.prefix + '/bin'"
        )
        facts = "Metadata-Version: 2.1\nName: compiler\nVersion: 1\n"
        wheel.writestr("compiler-1.dist-info/METADATA", facts)
        wheel.writestr("compiler-1.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n")
        wheel.writestr("compiler-1.dist-info/RECORD", "")


def run_workflow(name, folder, variables):
    """Each step that calls kernwatch, by its name. `variables` stand in for `${{ }}` too."""
    workflow, job = load(name)
    sides = {"HEAD", "BASE"} & workflow["env"].keys()
    variables = variables | {side: evaluate(workflow["env"][side], variables) for side in sides}
    path = {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}", "PIP_NO_INDEX": "1"}
    done = {}
    for step in job["steps"]:
        if re.search(r"\bkernwatch [a-z]", step.get("run", "")):
            own = workflow["env"] | step.get("env", {})
            environment = os.environ | own | path | {k: str(v) for k, v in variables.items()}
            assert not any("${{" in environment[key] for key in own), own
            done[step["name"]] = subprocess.run(
                ["bash", "-e", "-c", step["run"]],
                cwd=folder,
                env=environment,
                capture_output=True,
                text=True,
            )
    return done


def failed(steps):
    for step in steps.values():
        print(step.stdout, step.stderr)
    return {name: step.returncode for name, step in steps.items() if step.returncode}


@pytest.fixture
def github():
    with serving(GitHub()) as server:
        yield server


@pytest.fixture
def project(tmp_path, monkeypatch):
    """Main has four commits. The branch `slow` forks at the third."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    repo = Repository(tmp_path / "project")
    write_compiler(repo.folder)
    repo.main = [repo.commit() for _ in range(4)]
    repo.git("update-ref", "refs/remotes/origin/main", "HEAD")
    repo.git("switch", "--quiet", "--create", "slow", repo.main[2])
    write_compiler(repo.folder, SLOWING)
    repo.slow = repo.commit()
    return repo


@pytest.fixture
def runner(tmp_path, project, github, brief_processes):
    return {
        "GITHUB_API_URL": github.url,
        "GITHUB_TOKEN": TOKEN,
        "GITHUB_WORKSPACE": project.folder,
        "RUNNER_TEMP": tmp_path,
        "PACKAGES": f"./{WHEEL}",
        "BUCKET": tmp_path / "bucket",
        "AWS_ACCESS_KEY_ID": "made-up-key",
        "AWS_SECRET_ACCESS_KEY": "made-up-secret",
    }


def test_from_nights_on_main_to_a_link_in_a_pull_request(
    cli, db, tmp_path, project, github, runner, serve, page, monkeypatch
):
    first, second, _, tip = project.main
    webhook = f"{github.url}/services/T1/B2/made-up-webhook"
    of_main = f"{SELECTION} --device cpu --repo {project.folder} --branch main --commit"
    cli("collect", *of_main.split(), first)
    (tmp_path / "iree_base_compiler-3.1.0rc20250101-py3-none-any.whl").touch()
    nightly = {"SELECTION": f"{of_main} {second}", "NIGHTLIES": tmp_path, "KERNWATCH_URL": "none"}
    night = run_workflow("nightly.yml", tmp_path, runner | nightly | {"KERNWATCH_WEBHOOK": webhook})
    assert not failed(night)

    # The dashboard is on another machine, which has only what was published.
    far = Store(tmp_path / "far.duckdb")
    with serve(far) as address:
        event = pull_request_variables(tmp_path, project.slow, tip)
        own = {"SELECTION": f"{SELECTION} --device cpu --cold"}
        steps = run_workflow(
            "pull-request.yml", project.folder, runner | event | own | {"KERNWATCH_URL": address}
        )
        assert failed(steps) == {"Gate": 1}
        assert (
            f"Skipped 1 kernel as identical to {second[:12]}" in steps["Time what changed"].stderr
        )
        (comment,) = github.comments
        assert "\n### Regression: 2 kernels slower" in comment["body"]
        assert "(cause: code)" in comment["body"]

        cli("publish", runner["BUCKET"], "--commit", project.slow)
        cli("import", runner["BUCKET"], "--db", far.path)
        page.goto(re.search(r"\[see them\]\((.*?)\)", comment["body"])[1])
        expect(page.get_by_role("heading", level=1)).to_contain_text("Regression: 2 kernels slower")
        for problem in GEMMS:
            expect(page.get_by_role("link", name=problem)).to_be_visible()
        shown = page.content()

    assert {row["commit"] for row in cli("results", "--format", "json").json()} == {second}
    said = [step.stdout + step.stderr for step in (*night.values(), *steps.values())]
    kept = [*runner["BUCKET"].rglob("*.*"), *tmp_path.glob("*.runs/*"), *tmp_path.glob("*.*l"), db]
    everything = "".join([shown, *said]).encode() + b"".join(
        file.read_bytes() for file in kept if file.is_file()
    )
    assert not re.search(rb"MadeUpToken|made-up-(key|secret|webhook)", everything)

    project.git("switch", "--quiet", "--create", "harmless", project.main[2])
    monkeypatch.setenv("GITHUB_WORKSPACE", str(project.folder))
    for number in range(100, 120):
        for name, value in pull_request_variables(tmp_path, project.commit(), tip, number).items():
            monkeypatch.setenv(name, value)
        cli("collect", *SELECTION.split(), "--device", "cpu", "--changed-since", "main")
        gate = cli("compare", "--fail-on-regression", "--fail-on-no-baseline")
        assert gate.out.startswith("No regression; 3 skipped as identical.")


@pytest.mark.slow
def test_the_merge_queue_refuses_a_slow_entry(cli, tmp_path, project, github, runner):
    base = project.main[2]
    of_main = f"--device cpu --repo {project.folder} --branch main --commit {base}"
    cli("collect", *SELECTION.split(), *of_main.split())
    event = merge_group_variables(tmp_path, project.slow, base)
    own = {"SELECTION": f"{SELECTION} --device cpu --cold", "KERNWATCH_URL": "none"}
    steps = run_workflow("pull-request.yml", project.folder, runner | event | own)
    assert failed(steps) == {"Gate": 1}
    assert f"Skipped 1 kernel as identical to {base[:12]}" in steps["Time what changed"].stderr
    # On a busy host, one of the two may be too noisy to tell.
    assert "### Regression: " in (tmp_path / "summary.md").read_text()
    assert not github.requests
    assert {row["commit"] for row in cli("results", "--format", "json").json()} == {base}


@pytest.mark.slow
def test_the_code_check_runs_in_the_merge_queue(cli, tmp_path, project, runner):
    event = merge_group_variables(tmp_path, project.slow, project.main[2])
    own = {"SELECTION": f"--backend iree --problem {GEMMS[0]},{CONV} --cold"}
    steps = run_workflow("code-check.yml", project.folder, runner | event | own)
    assert failed(steps) == {"Gate": 1}
    assert "Regression: 1 kernel broken" in (tmp_path / "summary.md").read_text()
    assert [run["pull_request"] for run in cli("runs", "--format", "json").json()] == [7, 7]


def test_the_code_check_needs_no_gpu_and_no_history(cli, tmp_path, project, github, runner):
    event = pull_request_variables(tmp_path, project.slow, project.main[-1])
    own = {"SELECTION": f"--backend iree --problem {GEMMS[0]},{CONV} --cold"}
    steps = run_workflow("code-check.yml", project.folder, runner | event | own)
    assert failed(steps) == {"Gate": 1}
    body = github.comments[0]["body"]
    assert "Regression: 1 kernel broken" in body and "no GEMM for this target" in body
    assert "](" not in body and GEMMS[0] in (tmp_path / "kernels.csv").read_text()
    assert cli("toolchain", "list", "--format", "json").json()
