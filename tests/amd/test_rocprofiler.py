"""The direct tracer on a stand-in for rocprofiler-sdk: what it reads, and when it gives way."""

import json
import subprocess
from importlib import metadata
from pathlib import Path

import pytest

SOURCE = Path(__file__).with_name("stand_in") / "rocprofiler.c"
START = """
import ctypes, json
from kernwatch.runner.measure import tracers
tracers.import_torch()
import rocm_torch, torch
from kernwatch.runner.measure.clocks import open_card
from kernwatch.runner.measure.gpus import list_gpus
from kernwatch.runner.measure.tracers import rocprofiler
from kernwatch.runner.measure.tracers.base import TracerFault
from kernwatch.runner.measure.tracers.kineto import KinetoTracer

card = list_gpus()[0]

def launch(*names):
    for name in names:
        rocm_torch.hip.stand_in_launch(rocm_torch._lasting(name))

def traced(tracer, *names):
    tracer.start()
    launch(*names)
    return tracer.stop()

def timed(call=lambda: launch("gemm")):
    clocks = open_card(card)
    assert clocks.start_profiler() is None
    first, samples = clocks.tracer.name, clocks.profiler(call, range(3))
    return [first, clocks.tracer.name, samples.times_us, samples.names]

def fault(work):
    try:
        work()
    except TracerFault as error:
        return str(error)
"""
READ = """
from pathlib import Path
import os
from kernwatch.backends.iree import IreeBackend
from kernwatch.model.kernel import Kernel
from kernwatch.ops import make_problem

tracer, theirs, found = rocprofiler.RocprofilerTracer(), KinetoTracer(), {}
launch("loaded_before")
theirs.start()
found["ours"] = traced(tracer, "loaded_before", "_Z4gemmPfi", *["again"] * 2000)
found["theirs"] = theirs.stop()
found["copies"] = traced(tracer, "copy 1", "copy 2", "copy 3", "copy 4", "marker")
traced(tracer, "copy 2")
found["after a late copy"] = traced(tracer, "marker")

# The caller of a PyDLL's function keeps the GIL.
ctypes.PyDLL(rocm_torch.sdk._name).stand_in_unload()
found["after an unload"] = traced(tracer, "again")

backend, folder = IreeBackend(), Path(os.environ["STAND_IN_FOLDER"])
problem = make_problem("gemm", {"m": 64, "n": 32, "k": 48, "trans_b": 1, "dtype": "f32"})
kernel = Kernel(problem, "iree")
backend.compile(kernel, backend.source(kernel, card.target), card.target, folder)
inputs = [torch.randn(spec.shape, device="cuda") for spec in problem.inputs]
found["iree"] = timed(backend.load(kernel, inputs, card, folder).call)
print(json.dumps(found))
"""
SPOILED = {
    "name": "no name",
    "future": "outside the window",
    "untimed": "outside the window",
    "backwards": "outside the window",
    "size": "64 bytes are not known",
    "lose": "dispatches",
    "drop": "dropped 1 records",
}
SPOIL = f"""
rocprofiler._LATE_SECONDS = 0.02
spoil = (ctypes.c_char * 16).in_dll(rocm_torch.sdk, "stand_in_spoil")
client, found = rocprofiler._client(), {{}}

def spoiled(how):
    spoil.value = how.encode()
    launch("gemm")

def reset():
    client.completed, client.fault = client.enqueued.value, None
    client.records.clear()
    ctypes.c_uint64.in_dll(rocm_torch.sdk, "stand_in_dropped").value = 0

for how in {list(SPOILED)}:
    tracer = rocprofiler.RocprofilerTracer()
    tracer.start()
    spoiled(how)
    reason = fault(tracer.stop)
    reset()
    once = iter([how])
    found[how] = [reason, timed(lambda: spoiled(next(once, "")))]
    reset()
found["copy"] = fault(lambda: traced(tracer, "copy 0", "marker"))
print(json.dumps(found))
"""
REFUSE = "print(json.dumps([fault(rocprofiler.RocprofilerTracer), timed()]))"
GEMM = [[7, 7, 7], ["gemm.kd"]]


@pytest.fixture(scope="session")
def libraries(tmp_path_factory):
    """The SDK, a libtorch_cpu.so with torch's client, and one without."""
    folder = tmp_path_factory.mktemp("sdk")
    sdk, link = folder / "librocprofiler-sdk.so", "-Wl,--no-as-needed"
    hidden = "-Drocprofiler_configure=unlisted"
    for library, *flags in [
        (sdk, "-pthread", "-ldl"),
        (folder / "client.so", "-DCLIENT", link, sdk),
        (folder / "no_client.so", "-DCLIENT", hidden, link, sdk),
    ]:
        subprocess.run(["cc", "-shared", "-fPIC", "-o", library, SOURCE, *flags], check=True)
    return folder


def rocm_wheel(folder, library, release="2.13.0"):
    (folder / "lib").mkdir(parents=True)
    (folder / "lib/libtorch_cpu.so").symlink_to(library)
    version = metadata.distribution("torch").locate_file("torch/version.py").read_text()
    (folder / "version.py").write_text(f"{version}\nhip, __version__ = '7.2', '{release}'")
    return folder


@pytest.fixture
def run(machine, libraries, tmp_path):
    def run(program, *, first="", release="2.13.0", library="client.so", **variables):
        folder = rocm_wheel(tmp_path / "torch", libraries / library, release)
        done = machine.python("-c", first + START + program, STAND_IN_TORCH=folder, **variables)
        # ctypes only prints what a callback raises.
        assert "Exception ignored" not in done.stderr
        return json.loads(done.stdout)

    return run


def names(events):
    return [name for *_, name in events]


def test_it_reads_what_torchs_profiler_reads(run, libraries):
    # Loaded before torch's client, as in wheels that take ROCm from the `rocm_sdk` package.
    sdk = str(libraries / "librocprofiler-sdk.so")
    found = run(READ, first=f"import ctypes; ctypes.CDLL({sdk!r}, ctypes.RTLD_GLOBAL)")
    assert found["ours"] == found["theirs"]
    kernels = ["loaded_before.kd", "gemm(float*, int) [clone .kd]", *["again.kd"] * 2000]
    assert names(found["ours"]) == kernels
    assert names(found["copies"]) == [
        "Memcpy HtoH (Host -> Host)",
        "Memcpy HtoD (Host -> Device)",
        "Memcpy DtoH (Device -> Host)",
        "Memcpy DtoD (Device -> Device)",
        "marker.kd",
    ]
    assert names(found["after a late copy"]) == ["marker.kd"]
    assert names(found["after an unload"]) == ["again.kd"]
    *timing, (dispatch,) = found["iree"]
    assert timing == ["rocprofiler", "rocprofiler", [7, 7, 7]]
    assert dispatch.startswith("main_dispatch_0_matmul")


def test_a_doubtful_record_hands_over_to_torchs_profiler(run):
    found = run(SPOIL)
    for how, expected in SPOILED.items():
        reason, timing = found[how]
        assert expected in reason, how
        assert timing == ["rocprofiler", "torch", *GEMM], how
    assert "no name" in found["copy"]


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"KERNWATCH_TRACER": "torch"}, "torch was loaded before"),
        ({"release": "2.14.0a0+rocm7.2"}, "torch 2.14.0a0+rocm7.2 on x86_64 is not known"),
        ({"STAND_IN_SDK_MAJOR": 2}, "rocprofiler-sdk 2 are not known"),
        ({"STAND_IN_SDK_REFUSES": "create_buffer"}, "rocprofiler_create_buffer failed with 1"),
    ],
)
def test_without_its_client_torchs_profiler_still_has_one(run, options, expected):
    reason, timing = run(REFUSE, **options)
    assert expected in reason
    assert timing == ["torch", "torch", *GEMM]


def test_it_gives_way_to_a_tool_that_initialized_the_sdk(run):
    first = "import ctypes, os; library = os.environ['STAND_IN_TORCH'] + '/lib/libtorch_cpu.so'"
    reason, timing = run(REFUSE, first=f"{first}; ctypes.CDLL(library).stand_in_initialize(None)")
    assert "before rocprofiler-sdk could be configured" in reason
    assert timing == ["torch", "torch", *GEMM]


def test_it_does_not_lock_out_a_profiler_that_the_sdk_would_not_find(run):
    program = "print(json.dumps(fault(rocprofiler.RocprofilerTracer)))"
    assert "no client of rocprofiler-sdk" in run(program, library="no_client.so")


@pytest.mark.parametrize(
    ("fatal", "options", "clock", "tracer"),
    [
        ("", [], "profiler", "rocprofiler"),
        ("crash", [], "profiler", "torch"),
        ("hang", ["--timeout", 5], "profiler", "torch"),
        ("hang untraced", ["--timeout", 5], None, "rocprofiler"),
        ("crash", ["--clock", "host"], "host", None),
    ],
)
def test_a_night_uses_it_unless_the_crash_or_hang_is_its_own(
    machine, libraries, tmp_path, fatal, options, clock, tracer
):
    wheel = rocm_wheel(tmp_path / "torch", libraries / "client.so")
    data, _ = machine.night(
        ["gemm-16x32x48-nt-f32-f32-f32"],
        "iree",
        *("--gpus", "0", *options),
        STAND_IN_TORCH=wheel,
        STAND_IN_SDK_FATAL=fatal,
        status=0 if clock else 3,
    )
    (result,), status = data.measurements, "ok" if clock else "timeout"
    assert (result.status, result.clock) == (status, clock)
    assert ("with the direct tracer on, no answer" in str(result.suspect)) == (fatal == "hang")
    assert (result.time_us == 7) == (clock == "profiler")
    assert data.checkpoints[-1].telemetry.get("tracer") == tracer


def test_a_cpu_and_interleaved_sides_never_set_it_up(machine, libraries, tmp_path):
    wheel = rocm_wheel(tmp_path / "torch", libraries / "client.so")
    fatal = {"STAND_IN_TORCH": wheel, "STAND_IN_SDK_FATAL": "crash"}
    problem = "--problem", "gemm-16x32x48-nn-f32-f32-f32"
    on_cpu = "--backend", "torch", "--device", "cpu", "--commit", "abcdef1"
    assert "1 ok" in machine.kernwatch("collect", *problem, *on_cpu, **fatal).stderr
    program = """
from pathlib import Path
from kernwatch.model.run import Measurement
from kernwatch.runner.measure.cards import visible_gpus
from kernwatch.runner.measure.interleave import Binary, Interleaver
passed = ["STAND_IN_*", "KERNWATCH_DB", "PYTEST_CURRENT_TEST"]
entry = Measurement(problem="gemm-16x32x48-nn-f32-f32-f32", backend="torch", status="built")
with Interleaver(visible_gpus(passed)[0], timeout=120, pass_env=passed) as timer:
    print(timer.compare(*[Binary(entry, Path())] * 2, 0.05)[0].result.clock)
"""
    assert machine.python("-c", program, **fatal).stdout == "profiler\n"
