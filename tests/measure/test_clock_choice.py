"""The real worker object on a fake GPU, with the CPU's tensors and a profiler that loses events."""

from contextlib import contextmanager
from types import SimpleNamespace

import pytest
import torch

from kernwatch.backends import Backend, Launch
from kernwatch.model.device import Card
from kernwatch.model.run import Measurement
from kernwatch.runner.measure import bench, clocks

KERNEL_NS = 7000


class FakeGpu:
    def __init__(self):
        self.events = []
        self.windows = 0
        # Given the window's number and its events, gives those that the profiler reports.
        self.reports = lambda window, events: events

    def launch(self, name):
        start = (len(self.events) + 1) * 2 * KERNEL_NS
        event = SimpleNamespace(
            name=lambda: name,
            start_ns=lambda: start,
            duration_ns=lambda: KERNEL_NS,
            device_type=lambda: torch.autograd.DeviceType.CUDA,
        )
        self.events.append(event)

    @contextmanager
    def profile(self, **_):
        self.events, window = [], SimpleNamespace()
        yield window
        self.windows += 1
        reported = self.reports(self.windows, self.events)
        window.kineto_results = SimpleNamespace(events=lambda: reported)


class TwoDispatches(Backend):
    on_torch_stream = False

    def __init__(self, gpu):
        self.gpu = gpu

    def load(self, kernel, inputs, card, folder):
        def call():
            self.gpu.launch("__amd_rocclr_fillBufferAligned")
            self.gpu.launch("main_dispatch_0")
            return inputs[0] @ inputs[1]

        return Launch(call)


@pytest.fixture
def gpu(monkeypatch):
    fake = FakeGpu()
    monkeypatch.setattr(Card, "torch_device", "cpu")
    monkeypatch.setattr(torch.autograd.profiler, "profile", fake.profile)
    monkeypatch.setattr(torch, "amax", lambda *_, **__: fake.launch("flush"))
    monkeypatch.setattr(torch, "bitwise_not", lambda *_, **__: fake.launch("marker"))
    monkeypatch.setattr(torch, "minimum", lambda *_, **__: fake.launch("check"))
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: SimpleNamespace(uuid="0"))
    monkeypatch.setattr(bench, "instantiate", lambda _: TwoDispatches(fake))
    for name in ("set_device", "synchronize", "memory_reserved", "memory_allocated"):
        monkeypatch.setattr(torch.cuda, name, lambda *_: 0)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda: (1 << 30, 1 << 30))
    return fake


def start(clock=None):
    worker = bench.Bench("", Card("MI300X", "gfx942", uuid="0"), clock)
    planned = Measurement(problem="gemm-8x8x8-nn-f32-f32-f32", backend="fake", status="built")
    return lambda: worker.time(worker.check(planned, None))


def without_one_dispatch(events):
    lost = next((event for event in events if event.name() == "main_dispatch_0"), None)
    return [event for event in events if event is not lost]


def test_fills_count_and_the_flush_and_the_check_do_not(gpu):
    result = start()()
    assert (result.clock, result.time_us, result.events) == ("profiler", 14, 2)
    assert result.device_kernels == ["__amd_rocclr_fillBufferAligned", "main_dispatch_0"]


@pytest.mark.parametrize("is_library", [True, False])
def test_only_a_library_gets_a_stand_in_hash(gpu, monkeypatch, is_library):
    monkeypatch.setattr(TwoDispatches, "runtime_versions", lambda _: {"blas": "1"})
    monkeypatch.setattr(TwoDispatches, "is_library", is_library)
    assert bool(start()().code_hash) == is_library


def test_a_window_that_lost_events_is_taken_again(gpu):
    measure = start()
    gpu.reports = lambda window, events: without_one_dispatch(events) if window < 4 else events
    result = measure()
    assert (result.time_us, result.suspect, gpu.windows) == (14, None, 4)


def test_a_kernel_that_keeps_losing_events_is_a_gap_and_not_a_new_series(gpu):
    measure = start()
    gpu.reports = lambda _, events: without_one_dispatch(events)
    result = measure()
    assert result.clock == "profiler"
    assert "from the host clock" in result.suspect
    gpu.reports = lambda _, events: events
    assert measure().suspect is None


def only_torch(_, events):
    return [event for event in events if event.name() in ("flush", "marker", "check")]


@pytest.mark.parametrize("reports", [only_torch, lambda _, events: []])
def test_a_backend_that_the_profiler_never_sees_keeps_the_fallback_clock(gpu, reports):
    gpu.reports = reports
    measure = start()
    first = measure()
    gpu.reports = lambda _, events: events
    assert [(r.clock, r.suspect, r.events) for r in (first, measure())] == [
        ("host", None, None)
    ] * 2


def test_a_restarted_worker_keeps_its_backends_clock(gpu):
    gpu.reports = only_torch
    result = start(clock="profiler")()
    assert result.clock == "profiler"
    assert result.suspect


@pytest.mark.parametrize("clock", ["events", "host"])
def test_another_clock_opens_no_profile(gpu, clock):
    result = start(clock)()
    assert (result.clock, result.suspect, gpu.windows) == ("host", None, 0)


def test_a_worker_that_got_another_card_than_its_own_does_not_start(gpu):
    with pytest.raises(RuntimeError, match="was to use the GPU 1, and got 0"):
        bench.Bench("", Card("MI300X", "gfx942", uuid="1"), None)


def test_the_flush_on_amd_reads_single_bytes_of_twice_the_last_level_cache(gpu, monkeypatch):
    """torch's wider loads are non-temporal on gfx942, and would leave the cache as it is."""
    read = []
    monkeypatch.setattr(torch, "amax", lambda rows, **_: read.append(rows))
    clocks.Clocks(Card("MI300X", "gfx942", llc_bytes=256 << 20)).flush()
    (rows,) = read
    assert (rows.dtype, rows.stride(-1), rows.numel() * 64) == (torch.int8, 64, 512 << 20)
