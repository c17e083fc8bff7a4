"""What a lane makes of a kernel whose first worker crashes or hangs, and whose next does not."""

from contextlib import closing, nullcontext
from dataclasses import replace

import pytest

from kernwatch.errors import InputError
from kernwatch.model.device import Card
from kernwatch.model.run import Measurement
from kernwatch.runner.measure.lane import Lane, LaneContext
from kernwatch.runner.toolchains import Toolchains
from kernwatch.runner.worker import WorkerCrash, WorkerTimeout
from kernwatch.settings import Settings
from kernwatch.workflows.jobs import choose_clock

ENTRY = Measurement(problem="gemm-8x8x8-nn-f32-f32-f32", backend="torch", status="built")
CRASH, HANG = WorkerCrash("the worker crashed"), WorkerTimeout("no answer")


class NoWorker(nullcontext):
    def close(self):
        pass


def measured(tmp_path, target, *outcomes):
    """The result, and the outcomes that it did not need."""
    left = list(outcomes)

    def check_and_time(*_):
        if isinstance(outcome := left.pop(0), Exception):
            raise outcome
        return replace(ENTRY, status=outcome, clock="profiler")

    with closing(Lane(Card("", target), LaneContext(Toolchains({}, print), tmp_path, 1))) as lane:
        lane._start, lane._check_and_time = lambda *_: NoWorker(), check_and_time
        return lane.measure(ENTRY), left


@pytest.mark.parametrize(
    ("target", "error"), [("sm_90", CRASH), ("gfx942", CRASH), ("gfx942", HANG)]
)
def test_a_kernel_that_is_wrong_in_the_second_try_gets_no_third(tmp_path, target, error):
    result, left = measured(tmp_path, target, error, "wrong", "ok")
    assert (result.status, left) == ("wrong", ["ok"])


@pytest.mark.parametrize(
    ("target", "tracer", "status"),
    [("gfx942", "", "ok"), ("gfx942", "torch", "timeout"), ("sm_90", "", "timeout")],
)
def test_a_hang_is_tried_again_only_if_rocprofiler_may_be_why(
    tmp_path, monkeypatch, target, tracer, status
):
    monkeypatch.setenv("KERNWATCH_TRACER", tracer)
    result, _ = measured(tmp_path, target, HANG, "ok")
    assert (result.status, bool(result.suspect)) == (status, status == "ok")


def test_an_unknown_tracer_is_refused(monkeypatch):
    monkeypatch.setenv("KERNWATCH_TRACER", "Torch")
    with pytest.raises(InputError, match="Set it to torch, or unset it"):
        choose_clock(None, None, Settings())
