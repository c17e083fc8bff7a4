"""Builds that go on while kernels are timed, and workers that are started ahead of need."""

import importlib.util
import os
import sys
import threading
import time
from contextlib import closing
from dataclasses import replace
from importlib.machinery import ModuleSpec

import psutil
import pytest

from kernwatch.errors import JobError
from kernwatch.model.device import Card
from kernwatch.model.kernel import Kernel
from kernwatch.model.run import Measurement
from kernwatch.ops import parse_problem
from kernwatch.runner import site, worker
from kernwatch.runner.build import backlog, cache
from kernwatch.runner.build.backlog import Backlog
from kernwatch.runner.build.pool import Build
from kernwatch.runner.measure import host
from kernwatch.runner.measure.lane import Lane, LaneContext
from kernwatch.runner.measure.spares import Spares
from kernwatch.runner.progress import NO_LIMIT, Budget, Progress
from kernwatch.runner.site import Machine
from kernwatch.runner.toolchains import Toolchains
from kernwatch.runner.variables import bytecode_variables
from kernwatch.workflows.jobs import spare_cores
from made_up import gemm

BACKENDS = ("iree", "torch", "triton", "rocblas")
KERNELS = [Kernel(parse_problem(gemm(size)), name) for name in BACKENDS for size in (8, 16)]
MI300 = Card("MI300X", "gfx942")


class Compilers:
    """Each builds until the test lets it end."""

    def __init__(self, monkeypatch, budget=NO_LIMIT, error=None):
        monkeypatch.setattr(backlog, "LOOK_UP_SECONDS", 0.2)
        self.ended, self.error = {name: threading.Event() for name in ("iree", "triton")}, error
        self.backlog = Backlog(KERNELS, self.build, budget, overlap=True)

    def build(self, batch):
        ended = self.ended.get(batch.kernels[0].backend)
        while ended and not ended.wait(0.01) and not batch.stop.is_set():
            if self.error:
                raise self.error
        return Build("gfx942", [Measurement.of(kernel, "built") for kernel in batch.kernels], None)

    def next_after(self, *names):
        for name in names:
            self.ended[name].set()
        return [entry.backend for entry in self.backlog.build_next().entries][::2]


def test_libraries_are_timed_while_the_compilers_build(monkeypatch):
    compilers = Compilers(monkeypatch)
    with closing(compilers.backlog) as waiting:
        assert compilers.next_after() == ["torch", "rocblas"]
        assert waiting.is_building and not waiting.is_ready
        assert compilers.next_after("iree") == ["iree"]
        assert compilers.next_after("triton") == ["triton"]
        assert not (waiting.kernels or waiting.is_building)


def test_cached_builds_make_one_batch(monkeypatch):
    compilers = Compilers(monkeypatch)
    monkeypatch.setattr(backlog, "LOOK_UP_SECONDS", 60)
    with closing(compilers.backlog):
        assert compilers.next_after("iree", "triton") == list(BACKENDS)


def test_under_a_budget_no_backend_overtakes_another(monkeypatch):
    compilers = Compilers(monkeypatch, Budget(3600))
    with closing(compilers.backlog):
        threading.Timer(0.5, compilers.ended["iree"].set).start()
        assert compilers.next_after() == ["iree", "torch"]
        assert compilers.next_after("triton") == ["triton", "rocblas"]


def test_a_job_that_ends_early_ends_its_builds(monkeypatch):
    compilers = Compilers(monkeypatch)
    compilers.next_after()
    compilers.backlog.close()
    assert not compilers.backlog.is_building


def test_a_broken_compiler_ends_the_job(monkeypatch):
    compilers = Compilers(monkeypatch, error=JobError("Cannot build"))
    with closing(compilers.backlog), pytest.raises(JobError, match="Cannot build"):
        for _ in BACKENDS:
            compilers.next_after()


@pytest.mark.parametrize(
    ("cards", "clock", "cores", "spare"),
    [
        ([MI300], None, 16, 13),
        ([MI300] * 8, "profiler", 96, 72),
        ([MI300], None, 4, 0),
        ([MI300], "events", 16, 0),
        ([MI300], "host", 16, 0),
        ([host.cpu_card()], None, 16, 0),
    ],
)
def test_builds_overlap_only_where_the_host_is_not_timed(monkeypatch, cards, clock, cores, spare):
    monkeypatch.setattr(host, "affordable_jobs", lambda: cores)
    assert spare_cores(Machine(cards[0].target, None, 1, cards, clock)) == spare


def lane_with(tmp_path, **more):
    card = replace(host.cpu_card(), compute_units=1)
    return Lane(card, LaneContext(Toolchains({}, print), tmp_path, timeout=120, **more))


SMALL = Measurement(problem=gemm(8, "f32"), backend="torch", status="built")


def test_a_time_from_the_hosts_clock_is_taken_again_once_the_builds_have_ended(tmp_path):
    looks, results = [True, True, True], []
    with closing(lane_with(tmp_path, is_building=lambda: bool(looks and looks.pop()))) as lane:
        timed = lane._check_and_time
        lane._check_and_time = lambda *given: results.append(timed(*given)) or results[-1]
        assert lane.measure(SMALL) is results[1]
    assert (looks, [result.status for result in results]) == ([], ["ok", "ok"])


def workers():
    return {child.pid for child in psutil.Process().children() if child.status() != "zombie"}


@pytest.mark.usefixtures("usual_workers")
@pytest.mark.parametrize("killed", [False, True])
def test_a_lane_takes_the_spare_and_does_without_one_that_has_died(tmp_path, killed):
    before = workers()
    with Spares() as spares, closing(lane_with(tmp_path, spares=spares)) as lane:
        for _ in range(2):
            spares.keep(["torch", "iree"], [lane.card], Toolchains({}, print))
        (spare,) = workers() - before
        if killed:
            psutil.Process(spare).kill()
        assert lane.measure(SMALL).status == "ok"
        (used,) = workers() - before
        assert (used == spare) != killed
    assert workers() == before


def test_a_worker_imports_ahead_only_while_it_waits(tmp_path, monkeypatch):
    (tmp_path / "slow.py").write_text("open(__file__ + '.imported', 'x').close()")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    imported, ahead = tmp_path / "slow.py.imported", ["no_such_module", "slow"]
    with worker.Worker("builtins:list", ahead=ahead, pass_env=()) as busy:
        assert (busy.call("copy", timeout=60), imported.exists()) == ([], False)
    with worker.Worker("builtins:list", ahead=ahead, pass_env=(), idle=True) as waiting:
        deadline = time.monotonic() + 60
        while not imported.exists() and time.monotonic() < deadline:
            time.sleep(0.01)
        waiting.start()
        assert (waiting.call("copy", timeout=60), imported.exists()) == ([], True)


def test_spares_for_a_wrong_guess_are_ended(monkeypatch):
    monkeypatch.setattr(host, "affordable_jobs", lambda: 2)
    before, toolchains = workers(), Toolchains({}, print)
    with Spares() as spares:
        spares.keep(["torch", "iree", "rocblas"], [Card("", "sm_90")], toolchains)
        guessed = workers() - before
        spares.keep(["torch"], [MI300], toolchains)
        assert (len(guessed), len(workers() - before), guessed & workers()) == (2, 1, set())
    assert workers() == before


@pytest.mark.parametrize(
    ("has_bytecode", "may_write"), [(True, False), (False, True), (False, False)]
)
def test_bytecode_goes_to_the_cache_only_where_torch_would_never_get_any(
    monkeypatch, tmp_path, has_bytecode, may_write
):
    spec = ModuleSpec("torch", None, origin=str(tmp_path / "__init__.py"))
    spec.cached = str(tmp_path / "__init__.pyc")
    (tmp_path / ("__init__.pyc" if has_bytecode else "__init__.py")).touch()
    monkeypatch.setattr(importlib.util, "find_spec", lambda _: spec)
    monkeypatch.setattr(sys, "dont_write_bytecode", not may_write)
    variables = bytecode_variables.__wrapped__()
    assert ("PYTHONPYCACHEPREFIX" in variables) == (not has_bytecode and not may_write)


def test_a_driver_compiles_a_cached_builds_ptx_once(monkeypatch, tmp_path):
    loaded = []

    class Driver:
        def __init__(self, *_, **__): ...
        def __enter__(self):
            return self

        def __exit__(self, *_): ...
        def call(self, _method, folder, timeout):
            loaded.append(folder)

    monkeypatch.setenv("XDG_CACHE_HOME", os.fspath(tmp_path))
    monkeypatch.setattr(site, "Worker", Driver)
    monkeypatch.setattr(host, "usable_cores", lambda: 2)
    entries = [replace(SMALL, backend="iree", artifact=f"build{at}") for at in range(8)]

    def count(root, driver):
        for entry in entries:
            (root / entry.artifact).mkdir(parents=True, exist_ok=True)
        loaded.clear()
        card = Card("H200", "sm_90", driver=driver)
        site.preload(entries, card, LaneContext(Toolchains({}, print), root, 1), Progress(), 60)
        return len(loaded)

    assert [count(cache.cache_root(), driver) for driver in ("580", "580", "590")] == [8, 0, 8]
    assert [count(tmp_path / "built", "580") for _ in range(2)] == [8, 8]
