"""What a ROCm build adds to torch, on top of `hip.c`. A tensor on `cuda` lives on the CPU.

The device's clock is a count: each launch, torch's or IREE's, takes `LAUNCH_NS`.

STAND_IN_LIBRARY   the compiled `hip.c`
STAND_IN_CRASH     the profiler crashes at its `start`, or on a launch whose name holds this text
STAND_IN_TORCH     a folder laid over torch's, whose `lib` has the compiled `rocprofiler.c`
"""

import ctypes
import functools
import os
import resource
import signal
import uuid
from types import SimpleNamespace

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

LAUNCH_NS = 7000
# No product has this many, so kernwatch cannot file these cards under a product's name.
COMPUTE_UNITS = 7
MEMORY_BYTES = 192 << 30
# Work on a tensor this large is skipped: flushes and canaries are launched, but never read.
_HOLLOW_BYTES = 4 << 20

aten = torch.ops.aten
# These give the host a value, so they wait for the device.
_WAITING_OPS = (aten._local_scalar_dense, aten.equal)
hip = ctypes.CDLL(os.environ["STAND_IN_LIBRARY"])
hip.hipGetErrorName.restype = hip.stand_in_launch_name.restype = ctypes.c_char_p
hip.stand_in_launch_count.restype = hip.stand_in_live_bytes.restype = ctypes.c_long
# The library keeps the pointer.
_lasting = functools.cache(str.encode)
_windows = []
_busy = ctypes.c_int.in_dll(hip, "stand_in_torch_is_busy")
sdk = None
if "STAND_IN_TORCH" in os.environ:
    sdk = ctypes.CDLL(f"{os.environ['STAND_IN_TORCH']}/lib/libtorch_cpu.so")
    sdk.stand_in_initialize(None)


def _check(status):
    if status:
        raise RuntimeError(f"HIP error: {hip.hipGetErrorName(status).decode()}")


def _device_count():
    count = ctypes.c_int()
    hip.hipGetDeviceCount(ctypes.byref(count))
    return count.value


def _synchronize(device=None):
    _busy.value = False


def _ordinal(device):
    return device if isinstance(device, int) else torch.device(device or "cuda").index or 0


def _properties(device=None):
    name, raw = ctypes.create_string_buffer(64), ctypes.create_string_buffer(16)
    _check(hip.hipDeviceGet(ctypes.byref(ctypes.c_int()), _ordinal(device)))
    hip.hipDeviceGetName(name, len(name), _ordinal(device))
    hip.hipDeviceGetUuid(raw, _ordinal(device))
    return SimpleNamespace(
        name=name.value.decode(),
        gcnArchName="gfx942:sramecc+:xnack-",
        multi_processor_count=COMPUTE_UNITS,
        total_memory=MEMORY_BYTES,
        L2_cache_size=4 << 20,
        uuid=uuid.UUID(bytes=raw.raw),
        pci_domain_id=0xFFFF,
        pci_bus_id=int(raw.raw[-1:]),
        pci_device_id=0,
    )


def _on_cpu(value):
    """A device other than the current one is refused, since the log would name the wrong card."""
    if not (isinstance(value, str | torch.device) and str(value).startswith("cuda")):
        return value
    context = ctypes.c_ssize_t()
    hip.hipCtxGetCurrent(ctypes.byref(context))
    if torch.device(value).index not in (None, context.value - 1):
        raise RuntimeError(f"{value} is not the current device")
    _check(hip.hipSetDevice(context.value - 1))
    return "cpu"


class _Devices(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function is torch.device:
            return function(*args, **kwargs or {})
        kwargs = {name: _on_cpu(value) for name, value in (kwargs or {}).items()}
        return function(*map(_on_cpu, args), **kwargs)


class _Launches(TorchDispatchMode):
    @classmethod
    def _should_skip_dynamo(cls):
        return False  # Or torch imports its compiler, which takes seconds.

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if op.is_view or "empty" in op.__name__:
            return op(*args, **kwargs)
        tensors = [value for value in (*args, *kwargs.values()) if isinstance(value, torch.Tensor)]
        name = "_".join([op.__name__, *(str(tensor.dtype) for tensor in tensors)])
        if op.overloadpacket is aten.mm:
            (m, k), n = args[0].shape, args[1].shape[1]
            name = f"matmul_{m}x{n}x{k}_{name}"
        hip.stand_in_launch(_lasting(name))
        _busy.value = op.overloadpacket not in _WAITING_OPS
        for window in _windows:
            window.collect()
        if op.overloadpacket in (aten.ones, aten.zeros, aten.full):
            blank = torch.empty(args[0], dtype=kwargs.get("dtype"))
            if blank.nbytes >= _HOLLOW_BYTES:
                return blank
        if any(tensor.untyped_storage().nbytes() >= _HOLLOW_BYTES for tensor in tensors):
            if op._schema.is_mutable:
                return kwargs["out"] if "out" in kwargs else args[0]
            if op.overloadpacket is aten.mm:
                return args[0].new_empty(m, n)
            if op is aten.ones_like.default:
                return torch.empty_like(args[0])
        if op is aten.mm.dtype:
            return args[0].to(args[2]) @ args[1].to(args[2])
        return op(*args, **kwargs)


class _Generator(torch.Generator):
    def __new__(cls, device="cpu"):
        return super().__new__(cls, _on_cpu(device))

    def __init__(self, device="cpu"):
        pass


class _Event:
    def __init__(self, enable_timing=False):
        self._launches = None

    def record(self):
        self._launches = hip.stand_in_launch_count()

    def synchronize(self):
        _synchronize()

    def elapsed_time(self, end):
        return (end._launches - self._launches) * LAUNCH_NS / 1e6


class _Profile:
    def __init__(self, **_):
        self._records = []
        self.kineto_results = SimpleNamespace(events=lambda: self._records)

    def __enter__(self):
        hip.stand_in_log(b"profile", b"start")
        self._crash_on("start")
        self._next = hip.stand_in_launch_count()
        _windows.append(self)
        return self

    def __exit__(self, *_):
        _windows.remove(self)
        self.collect()

    def collect(self):
        for number in range(self._next, hip.stand_in_launch_count()):
            name = hip.stand_in_launch_name(number).decode()
            self._crash_on(name)
            if not sdk:
                self._records.append(_record(number, name))
            elif ctypes.c_int.in_dll(sdk, "stand_in_torch_is_client"):
                self._records.append(_record(number, torch._C._demangle(f"{name}.kd")))
            self._next = number + 1

    def _crash_on(self, name):
        if (text := os.environ.get("STAND_IN_CRASH")) and text in name:
            signal.raise_signal(signal.SIGSEGV)


def _record(number, name):
    return SimpleNamespace(
        start_ns=lambda: (number + 1) * LAUNCH_NS,
        duration_ns=lambda: LAUNCH_NS,
        name=lambda: name,
        device_type=lambda: torch._C._autograd.DeviceType.CUDA,
    )


def install():
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    torch.version.hip = "0.0.stand-in"
    torch.Generator = _Generator
    chosen = [torch._C._BlasBackend.Cublaslt]
    torch._C._set_blas_preferred_backend = chosen.append
    torch._C._get_blas_preferred_backend = lambda: chosen[-1]
    torch.autograd.profiler.profile = _Profile
    vars(torch.cuda).update(
        is_available=lambda: _device_count() > 0,
        init=lambda: _check(hip.hipInit(0)),
        device_count=_device_count,
        get_device_properties=_properties,
        set_device=lambda device: _check(hip.hipSetDevice(_ordinal(device))),
        synchronize=_synchronize,
        Event=_Event,
        mem_get_info=lambda: (MEMORY_BYTES - hip.stand_in_live_bytes(), MEMORY_BYTES),
        memory_reserved=lambda: 0,
        memory_allocated=lambda: 0,
        empty_cache=lambda: None,
        _sleep=lambda cycles: hip.stand_in_launch(_lasting("spin_kernel")),
    )
    _Devices().__enter__()
    _Launches().__enter__()
