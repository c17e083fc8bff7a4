"""`confirm` and `diff` on real CPU binaries. Only the stored nights around them are made up.

The slow binary takes some thirty times as long as the fast one, and the made-up levels lie far from
both, so a loaded machine changes no verdict.
"""

import os
import re
import subprocess
import sys
import zipfile
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import pytest

from kernwatch.alerts.pending import new_suspects, record_confirmation
from kernwatch.cli.options import make_context
from kernwatch.errors import JobError
from kernwatch.history.runs import Scope
from kernwatch.model.kernel import Kernel
from kernwatch.model.run import Measurement
from kernwatch.ops import parse_problem
from kernwatch.report.run_summary import summarise
from kernwatch.runner.build.cache import cache_root
from kernwatch.runner.build.pool import Build, build_kernels
from kernwatch.runner.job import Job
from kernwatch.runner.measure.host import cpu_card
from kernwatch.runner.measure.interleave import Binary, Interleaver
from kernwatch.runner.progress import Budget, Progress
from kernwatch.runner.releases import Releases, parse_release
from kernwatch.runner.site import Machine
from kernwatch.runner.toolchains import Toolchains
from kernwatch.settings import Settings, load_settings
from kernwatch.store.database import Store
from kernwatch.store.ingest import ingest
from kernwatch.workflows import confirm
from kernwatch.workflows.collect import confirm_slowdowns
from kernwatch.workflows.confirm.judge import Basis, Suspect, explain, overall
from kernwatch.workflows.context import Context
from kernwatch.workflows.recording import Recorder
from made_up import run, sha
from nights import alerts

PROBLEM = "gemm-128x128x256-nn-f16-f32-f32"
SLOW = "flags=--iree-llvmcpu-target-cpu=generic"
CARD = cpu_card()
SECOND = 1e6


def build(variants, toolchain="default"):
    wanted = [Kernel(parse_problem(PROBLEM), "iree", variant) for variant in variants]
    toolchains = Toolchains({"iree": toolchain}, print)
    return build_kernels(wanted, "cpu", toolchains, Progress(), timeout=300).entries


@pytest.fixture(scope="module")
def binaries():
    """The fast and the slow one, as if they were one kernel at two commits."""
    fast, slow = build(["default", SLOW])
    return replace(fast, variant=SLOW, flags_hash=slow.flags_hash), slow


@pytest.fixture
def store(db):
    return Store(db)


def timed(entry, time_us):
    """Without its build's metrics, which would raise alerts of their own."""
    values = {"status": "ok", "clock": "host", "noise": 0.002, "card": CARD.uuid, "metrics": {}}
    return replace(entry, time_us=time_us, **values)


def add_nights(store, entry, time_us, days, **header):
    header = {"device": CARD.device, "target": "cpu"} | header
    ingest(store, [run(f"c{d}", [timed(entry, time_us + d / 100)], d, **header) for d in days])


def slowdown(store, old, new, nights=1, levels=(SECOND, 10 * SECOND), **header):
    add_nights(store, old, levels[0], range(1, 9), **header)
    add_nights(store, new, levels[1], range(9, 9 + nights), **header)
    (alert,) = alerts(store)
    return alert


def test_collect_confirms_a_real_regression_the_same_night(store, cli, binaries):
    add_nights(store, binaries[0], 100, range(1, 9))
    kernel = "--problem", PROBLEM, "--backend", "iree", "--variant", SLOW, "--device", "cpu"
    done = cli("collect", *kernel, "--commit", sha("new"), "--confirm-seconds", 500)
    (alert,) = alerts(store)
    assert f"{alert.id}: the code is the cause" in done.err
    assert (alert.kind, alert.cause, alert.confirmed) == ("regression", "code", True)
    assert "interleaved" in alert.evidence[1] and "Unconfirmed" not in str(alert.evidence)
    assert new_suspects(store, Scope(), [alert.run], settings=Settings()) == []

    add_nights(store, binaries[0], 100, [9])  # Has the alerts worked out again.
    (later,) = alerts(store)
    assert (later.id, later.confirmed, later.evidence[1]) == (alert.id, True, alert.evidence[1])


def test_one_binary_that_is_fast_again_was_noise_until_later_runs_disagree(store, cli, binaries):
    fast = binaries[0]
    alert = slowdown(store, replace(fast, artifact="evicted"), fast, nights=4)
    found = cli("confirm", alert.id[:6], "--format", "json").json()
    assert (found["cause"], found["state"], found["confirmed"]) == ("noise", "recovered", False)
    assert found["kernels"][0]["head_us"] < SECOND and not alerts(store)
    add_nights(store, fast, 10 * SECOND, [13])
    (back,) = alerts(store)
    assert back.id == alert.id and back.evidence[-1] == "Later runs show the move again."


@pytest.mark.slow
def test_verdicts_and_an_old_binary_in_its_own_runtime(binaries):
    toolchain = Releases((), print).toolchain(parse_release("3.1.0"))
    (old_and_slow,) = build([SLOW], toolchain.name)

    def settle(old, new, base_us, head_us):
        sides = (Binary(timed(e, t), cache_root()) for e, t in ((old, base_us), (new, head_us)))
        return judge.settle(Suspect(*sides, base_us, head_us))

    fast, slow = binaries
    toolchains, context = Toolchains({}, print), Context(Settings())
    confirmer = confirm.Confirmer(confirm.Confirm(""), None, [], toolchains, context, deadline=0)
    with closing(confirmer):
        judge = confirmer.judge(CARD, "host")
        cleared = settle(slow, fast, 0.1, 1)
        assert cleared.cause == "machine" and cleared.ratio.value < 1
        gain = settle(old_and_slow, fast, 1000, 100)
        assert gain.cause == "code" and "its own runtime" in explain(gain)
        assert settle(fast, fast, 0.1, 1).cause == "machine"
        library = Measurement(problem=PROBLEM, backend="torch", status="ok", toolchain={"x": "1"})
        upgraded = settle(library, library, 0.1, 1)
        assert (upgraded.cause, upgraded.basis) == ("unknown", Basis.OTHER_VERSION)
        installed = replace(library, toolchain=upgraded.timed[0].runtime)
        assert settle(installed, installed, SECOND, 10 * SECOND).cause == "noise"


@pytest.mark.parametrize(
    ("causes", "cause"),
    [("noise code", "code"), ("noise machine", "machine"), ("noise unknown", "unknown")],
)
def test_one_kernel_blames_the_code_and_it_takes_all_to_clear_it(causes, cause):
    assert overall(causes.split()) == cause


@pytest.mark.parametrize(("flag", "used"), [(None, ["profiler", "host"]), ("events", ["events"])])
def test_each_kernel_is_confirmed_on_the_clock_of_its_series(monkeypatch, flag, used):
    made = []

    def timer(*arguments, **options):
        made.append(options["clock"])
        return Interleaver(*arguments, **options)

    monkeypatch.setattr(confirm, "Interleaver", timer)
    request, context = confirm.Confirm("", clock=flag), Context(Settings(clock="events"))
    with closing(confirm.Confirmer(request, None, [], Toolchains({}, print), context)) as confirmer:
        for clock in ("profiler", "profiler", "host"):
            confirmer.judge(replace(CARD, target="gfx942"), clock)
    assert made == used


def test_the_machine_takes_the_blame_off_the_commits(store, cli, binaries):
    alert = slowdown(store, *binaries)
    assert alert.blames_commits and not alert.confirmed
    record_confirmation(store, alert, "machine", ["Seen."], settings=load_settings())
    record_confirmation(store, alert, "unknown", ["Not seen."], settings=load_settings())
    (found,) = alerts(store)
    assert (found.kind, found.cause, found.confirmed) == ("machine", "machine", True)
    assert found.title.startswith("Machine: ") and not found.blames_commits
    assert cli("alerts", alert.id, "--format", "json").json()[0]["kernels"][0]["cause"] == "machine"


@pytest.mark.parametrize(
    ("old", "header", "status", "words"),
    [
        ({"artifact": "../builds"}, {}, 3, "lacks the old binary"),
        ({}, {"device": "Another CPU"}, 3, "is about Another CPU"),
        ({}, {"kind": "imported", "target": None}, 2, "were imported"),
    ],
)
def test_what_cannot_be_run_says_why(store, cli, binaries, old, header, status, words):
    alert = slowdown(store, replace(binaries[0], **old), binaries[1], **header)
    assert words in cli("confirm", alert.id, status=status).err
    assert alerts(store) == [alert]


def test_confirm_needs_the_cards_lock_and_a_clock_that_it_has(store, cli, binaries, monkeypatch):
    alert = slowdown(store, *binaries)
    assert "needs a GPU" in cli("confirm", alert.id, "--clock", "events", status=2).err
    monkeypatch.setenv("KERNWATCH_LOCK_DIR", str(store.path.parent / "missing"))
    assert "Cannot lock CPU" in cli("confirm", alert.id, status=3).err
    assert alerts(store) == [alert]


def test_the_budget_and_a_failure_leave_the_run_alone(store, binaries, capsys, monkeypatch):
    alert = slowdown(store, *binaries)
    job = Job(Build("cpu", [], cache_root()), run("c9", []).run.revision, "")

    def confirm_run():
        stored = replace(summarise(run("c9", [])), id=alert.run)
        machine = Machine("cpu", Toolchains({}, print), 300, [CARD])
        confirm_slowdowns(job, machine, Recorder(store, make_context(), runs=[stored]), Budget(5))
        return capsys.readouterr().err

    assert f"`kernwatch confirm {alert.id}` settles it" in confirm_run()
    monkeypatch.setattr(confirm, "cache_root", lambda: 1 / 0)
    with pytest.raises(JobError, match="Confirming stopped"):
        confirm_run()
    assert alerts(store) == [alert]


@pytest.mark.slow
def test_a_bundles_commands_run_in_a_clean_environment(store, cli, binaries, tmp_path):
    alert = slowdown(store, *binaries)
    diff = cli("diff", alert.id).out
    assert diff.startswith("--- old/assembly.s\n+++ new/assembly.s\n@@")
    assert cli("diff", "latest~1", "latest").out == diff
    assert cli("diff", "latest~2", "latest~1").out == ""

    cli("diff", alert.id, "--bundle", tmp_path / "bug.zip")
    zipfile.ZipFile(tmp_path / "bug.zip").extractall(tmp_path)
    readme = (tmp_path / "README.md").read_text()
    assert (tmp_path / "assembly.diff").read_text() == diff and sha("c9") in readme
    assert binaries[1].toolchain["iree-compiler"] in readme
    assert "1.00 s → 10.0 s on the `host` clock: 10.0× slower." in readme
    steps = re.findall(r"^    (cd new\n.*?)^    cd \.\.", readme, re.M | re.S)[0]
    clean = os.environ | {"PATH": f"{Path(sys.base_prefix, 'bin')}:{os.defpath}", "PYTHONPATH": ""}
    done = subprocess.run(
        steps, shell=True, cwd=tmp_path, env=clean, capture_output=True, text=True
    )
    assert done.returncode == 0 and "BM_main" in done.stdout, done.stderr
    (again,) = (tmp_path / "new/dump").glob("*.s")
    listings = again, tmp_path / "new/assembly.s", tmp_path / "old/assembly.s"
    rebuilt, new, old = (re.findall(r"^\t\w.*", path.read_text(), re.M) for path in listings)
    assert rebuilt == new != old


def test_a_bundle_names_no_wheel_for_a_local_build(store, cli, binaries, tmp_path):
    local = replace(binaries[1], toolchain=binaries[1].toolchain | {"iree-compiler-files": "1"})
    cli("diff", slowdown(store, binaries[0], local).id, "--bundle", tmp_path / "bug.zip")
    old, new = zipfile.ZipFile(tmp_path / "bug.zip").read("README.md").decode().split("## new")
    assert "pip install" in old and "pip install" not in new and "tools on PATH" in new


def test_a_diff_of_evicted_builds_says_how_to_get_them(store, cli, binaries):
    alert = slowdown(store, replace(binaries[0], artifact="evicted"), binaries[1])
    message = cli("diff", alert.id, status=3).err
    assert "lacks the old build" in message and f"--target cpu --problem {PROBLEM}" in message


def test_a_bundle_is_of_the_worst_kernel_that_has_not_recovered(store, cli, binaries, tmp_path):
    other = "gemm-128x128x512-nn-f16-f32-f32"
    for day in range(1, 18):
        worst = timed(binaries[8 < day < 13], SECOND * (10 if 8 < day < 13 else 1) + day)
        lasting = timed(replace(binaries[day > 8], problem=other), SECOND * (1 + 5 * (day > 8)))
        ingest(store, [run(f"c{day}", [worst, lasting], day, device=CARD.device, target="cpu")])
    (alert,) = alerts(store)
    assert (alert.kernel_count, alert.recovered_count) == (2, 1)
    cli("diff", alert.id, "--bundle", tmp_path / "bug.zip")
    readme = zipfile.ZipFile(tmp_path / "bug.zip").read("README.md").decode()
    assert readme.startswith(f"# {other} on iree") and "6.00× slower" in readme
