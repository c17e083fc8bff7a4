"""The direct tracer on a stand-in for CUPTI: what it reads, and when it gives way."""

import ctypes
import subprocess
from pathlib import Path

import pytest
import torch

from kernwatch.model.device import Card
from kernwatch.runner.measure.clocks import Clocks
from kernwatch.runner.measure.sampling import DeviceEvent
from kernwatch.runner.measure.tracers import base, cupti, kineto

SETTINGS = {"version": 130001, "refuses_enable": 0, "refuses_records": 0, "clock_offset": 0}


class Gpu:
    """Its launches reach the stand-in, and a fake of torch's profiler."""

    def __init__(self, library):
        self.library, self.events = library, []

    def variable(self, name):
        wide = name in ("clock_offset", "lent")
        return (ctypes.c_uint64 if wide else ctypes.c_uint32).in_dll(self.library, name)

    def launch(self, name, ns=7000):
        self.events.append(DeviceEvent(len(self.events) * 10**4 + 1, ns, name.decode()))
        self.library.launch(name, ns)


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    built, source = tmp_path_factory.mktemp("cupti") / "stand_in.so", Path(__file__).parent
    subprocess.run(["cc", "-shared", "-fPIC", "-o", built, source / "cupti.c"], check=True)
    return ctypes.CDLL(built)


@pytest.fixture
def gpu(library, monkeypatch):
    fake = Gpu(library)
    for name, value in SETTINGS.items():
        fake.variable(name).value = value
    monkeypatch.setattr(
        cupti,
        "loaded_library",
        lambda name: library if name == "libcupti.so" else base.loaded_library(name),
    )
    cupti.CuptiTracer().stop()
    monkeypatch.setattr(Card, "torch_device", "cpu")
    monkeypatch.setattr(kineto.KinetoTracer, "start", lambda _: fake.events.clear())
    monkeypatch.setattr(kineto.KinetoTracer, "stop", lambda _: list(fake.events))
    monkeypatch.setattr(torch, "amax", lambda *_, **__: fake.launch(b"flush"))
    monkeypatch.setattr(torch, "bitwise_not", lambda *_, **__: fake.launch(b"marker"))
    monkeypatch.setattr(torch.cuda, "synchronize", lambda *_: None)
    return fake


def started():
    clocks = Clocks(Card("H200", "sm_90"))
    assert clocks.start_profiler() is None
    return clocks


def test_events_have_the_names_that_torchs_profiler_gives(gpu):
    tracer = cupti.CuptiTracer()
    gpu.launch(b"before")
    tracer.start()
    gpu.launch(b"_Z4gemmPfi", 1)
    gpu.launch(b"main_dispatch_0", 2)
    gpu.library.copy(1, 1, 3, 3)
    gpu.library.copy(8, 3, 3, 4)
    gpu.library.fill(3, 5)
    assert [event[1:] for event in tracer.stop()] == [
        (1, "gemm(float*, int)"),
        (2, "main_dispatch_0"),
        (3, "Memcpy HtoD (Pageable -> Device)"),
        (4, "Memcpy DtoD (Device -> Device)"),
        (5, "Memset (Device)"),
    ]
    gpu.launch(b"between")
    tracer.start()
    assert tracer.stop() == []


def test_a_window_of_several_buffers_is_whole_and_they_are_used_again(gpu):
    tracer, lent, made = cupti.CuptiTracer(), gpu.variable("lent").value, set()
    for _ in range(2):
        tracer.start()
        for ns in range(20_000):
            gpu.library.launch(b"gemm", ns)
        assert sorted(event.duration_ns for event in tracer.stop()) == list(range(20_000))
        made.add(len(cupti._buffers().by_address))
    assert (gpu.variable("lent").value - lent, len(made)) == (6, 1)


def test_it_times_calls_without_padding_the_window(gpu):
    clocks = started()
    gpu.events.clear()
    samples = clocks.profiler(lambda: gpu.launch(b"gemm", 5000), range(3))
    assert (clocks.tracer.name, samples.times_us, samples.names) == ("cupti", [5] * 3, ["gemm"])
    assert [event.name for event in gpu.events] == ["marker", *["flush", "gemm", "marker"] * 3]


@pytest.mark.parametrize(
    ("setting", "value"),
    [("version", 18), ("version", 140000), ("refuses_enable", 1), ("refuses_records", 1)],
)
def test_torchs_profiler_stands_in_for_a_cupti_that_cannot_be_read(gpu, setting, value):
    gpu.variable(setting).value = value
    assert started().tracer.name == "torch"


def test_torchs_profiler_can_be_asked_for(gpu, monkeypatch):
    monkeypatch.setenv("KERNWATCH_TRACER", "torch")
    assert started().tracer.name == "torch"


def test_calls_that_another_clock_has_timed_are_made_again(gpu):
    clocks = started()
    gpu.variable("clock_offset").value = 10**12
    samples = clocks.profiler(lambda: gpu.launch(b"gemm"), range(3))
    assert (clocks.tracer.name, samples.times_us) == ("torch", [7] * 3)
