"""Device events from rocprofiler-sdk's buffered records, without the records of API calls.

The numbers and layouts are those of fwd.h, buffer_tracing.h and callback_tracing.h in release 1.
The SDK takes clients only once, while torch is imported. torch's profiler is another of them.
"""

import ctypes
import mmap
import platform
import struct
import time
from ctypes import CFUNCTYPE, POINTER, byref, c_int, c_size_t, c_uint32, c_uint64, c_void_p
from functools import cache
from pathlib import Path

import torch

from kernwatch.runner.measure.sampling import DeviceEvent
from kernwatch.runner.measure.tracers.base import TracerFault, demangled
from kernwatch.runner.timings import Part, timed

# The profiler of a later torch may name a fill after the HIP call that launched it.
_NEWEST_TORCH = 2, 13
_MEMORY_COPY, _KERNEL_DISPATCH = _KINDS = 10, 11
# Callbacks have kinds of their own, each with its operations.
_CODE_OBJECT, _KERNEL_SYMBOL = 10, 2
_DISPATCH_CALLBACK, _ENQUEUE = 12, 1
_LOSSLESS = 2
# The buffer is handed over when it is half full, at some 700 records.
_BUFFER_BYTES = 1 << 18
# The SDK's own thread writes a record, which may be after the host has seen the kernel end.
_LATE_SECONDS = 1

# A record's size, kind, operation, start and end, and for a dispatch its kernel's ID.
_RECORD = struct.Struct("<QII24xQQ24xQ")
_SYMBOL = struct.Struct("<8xQ8xQ")
_COPIES = {
    1: "Memcpy HtoH (Host -> Host)",
    2: "Memcpy HtoD (Host -> Device)",
    3: "Memcpy DtoH (Device -> Host)",
    4: "Memcpy DtoD (Device -> Device)",
}

# Two callbacks in x86-64 code, which act only in a record's first phase. Python must not run in a
# timed launch. Nor in an unload: that may come in IREE's thread, which holds the SDK's locks while
# it waits for the GIL, or after the interpreter has ended.
# cmpl $1, 56(%rsp); jne to the ret; lock incq (%rsi); ret
_COUNT_IN_DATA = bytes.fromhex("837c243801 7504 f048ff06 c3")
# cmpl $1, 56(%rsp); jne to the ret; jmp *%rsi; ret
_JUMP_TO_DATA = bytes.fromhex("837c243801 7502 ffe6 c3")


class _CallbackRecord(ctypes.Structure):
    _fields_ = (
        ("ids", c_uint64 * 5),
        *((name, c_int) for name in ("kind", "operation", "phase")),
        ("payload", c_void_p),
    )


class _Header(ctypes.Structure):
    _fields_ = (("category_and_kind", c_uint64), ("payload", c_void_p))


_Configure = CFUNCTYPE(c_void_p, c_uint32, c_void_p, c_uint32, c_void_p)
_Initialize = CFUNCTYPE(c_int, c_void_p, c_void_p)
_Load = CFUNCTYPE(None, _CallbackRecord, c_void_p, c_void_p)
_Take = CFUNCTYPE(None, c_uint64, c_uint64, POINTER(POINTER(_Header)), c_size_t, c_void_p, c_uint64)


class _Client:
    """The SDK may call it in any thread. A callback cannot raise, so it sets `fault`."""

    def __init__(self) -> None:
        self.fault: str | None = "torch was loaded before rocprofiler-sdk could be configured"
        self.context, self.buffer, self.enqueued = c_uint64(), c_uint64(), c_uint64()
        self.completed = 0
        self.symbols: dict[int, bytes] = {}
        self.records: list[tuple[int, ...]] = []
        self._callbacks = _Initialize(self._initialize), _Load(self._load), _Take(self._take)
        # rocprofiler_tool_configure_result_t: its size, initialize, finalize and tool_data.
        self._result = (c_void_p * 4)(32, ctypes.cast(self._callbacks[0], c_void_p))
        self._configure = _Configure(lambda *_: ctypes.addressof(self._result))

    def register(self) -> None:
        release = tuple(map(int, torch.__version__.split(".")[:2]))
        if release > _NEWEST_TORCH or platform.machine() != "x86_64":
            raise TracerFault(f"torch {torch.__version__} on {platform.machine()} is not known")
        # It has torch's client and no kernels. Its symbols include those of the SDK that it links.
        self._library = ctypes.CDLL(str(Path(torch.__path__[0], "lib/libtorch_cpu.so")))
        if not hasattr(self._library, "rocprofiler_configure"):
            raise TracerFault("torch's profiler is no client of rocprofiler-sdk")
        major, initialized = c_uint32(), c_int()
        self.call("get_version", byref(major), None, None)
        if major.value != 1:
            raise TracerFault(f"the records of rocprofiler-sdk {major.value} are not known")
        self.call("is_initialized", byref(initialized))
        if not initialized.value:
            self._code = _executable(_COUNT_IN_DATA), _executable(_JUMP_TO_DATA)
            self.call("force_configure", self._configure)

    def call(self, function: str, *arguments: object) -> None:
        if status := getattr(self._library, f"rocprofiler_{function}")(*arguments):
            raise TracerFault(f"rocprofiler_{function} failed with {status}")

    def _initialize(self, _finalize: int, _data: int) -> int:
        load, take = self._callbacks[1:]
        (count, jump), names = self._code, c_uint64()
        sizes = c_size_t(_BUFFER_BYTES), c_size_t(_BUFFER_BYTES // 2)
        try:
            for context, kind, operation, code, data in (
                (names, _CODE_OBJECT, _KERNEL_SYMBOL, jump, load),
                (self.context, _DISPATCH_CALLBACK, _ENQUEUE, count, byref(self.enqueued)),
            ):
                self.call("create_context", byref(context))
                only = byref(c_int(operation)), c_size_t(1)
                self.call("configure_callback_tracing_service", context, kind, *only, code, data)
            buffer = self.buffer
            self.call("create_buffer", self.context, *sizes, _LOSSLESS, take, None, byref(buffer))
            for kind in _KINDS:
                every = None, c_size_t(0)
                self.call("configure_buffer_tracing_service", self.context, kind, *every, buffer)
            # A kernel's name comes only when it is loaded, so this context is never stopped.
            self.call("start_context", names)
        except (TracerFault, AttributeError) as error:
            self.fault = str(error)
            return -1
        self.fault = None
        return 0

    def _load(self, record: _CallbackRecord, *_: object) -> None:
        # The host's symbols come too, unasked and in another layout.
        if record.operation == _KERNEL_SYMBOL:
            kernel, name = _SYMBOL.unpack(ctypes.string_at(record.payload, _SYMBOL.size))
            self.symbols[kernel] = ctypes.string_at(name) if name else b""

    def _take(
        self,
        _context: int,
        _buffer: int,
        headers: "ctypes._Pointer[ctypes._Pointer[_Header]]",
        count: int,
        _data: int,
        dropped: int,
    ) -> None:
        if dropped:
            self.fault = f"rocprofiler-sdk dropped {dropped} records"
        payloads = (ctypes.string_at(header[0].payload, _RECORD.size) for header in headers[:count])
        records = list(map(_RECORD.unpack, payloads))
        self.records += records
        self.completed += sum(kind == _KERNEL_DISPATCH for _, kind, *_ in records)


def _executable(code: bytes) -> "ctypes.Array[ctypes.c_char]":
    access = mmap.PROT_READ | mmap.PROT_WRITE | mmap.PROT_EXEC
    memory = mmap.mmap(-1, len(code), mmap.MAP_PRIVATE, access)
    memory.write(code)
    return (ctypes.c_char * len(code)).from_buffer(memory)


@cache
def _client() -> _Client:
    """The SDK keeps its callbacks until after the interpreter has ended, so it is never freed."""
    client = _Client()
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(client))
    return client


def register() -> None:
    """Call while torch is imported, just before `torch._C`, whose kernels initialize the SDK."""
    if torch.version.hip:
        try:
            _client().register()
        except (TracerFault, OSError, AttributeError) as error:
            _client().fault = str(error)


class RocprofilerTracer:
    name = "rocprofiler"

    def __init__(self) -> None:
        self._client, self._started_ns = _client(), 0
        if self._client.fault:
            raise TracerFault(self._client.fault)

    def start(self) -> None:
        self._started_ns = self._now_ns()
        self._client.call("start_context", self._client.context)

    def stop(self) -> list[DeviceEvent]:
        client, deadline = self._client, time.monotonic() + _LATE_SECONDS
        client.call("stop_context", client.context)
        client.call("flush_buffer", client.buffer)
        while client.completed < client.enqueued.value and time.monotonic() < deadline:
            time.sleep(50e-6)
            client.call("flush_buffer", client.buffer)
        if client.fault or client.completed != client.enqueued.value:
            counts = f"{client.completed} of {client.enqueued.value}"
            raise TracerFault(client.fault or f"rocprofiler-sdk recorded {counts} dispatches")
        records, client.records = client.records, []
        with timed(Part.PROFILER_PARSE):
            window = range(self._started_ns, self._now_ns() + 1)
            return [event for record in records if (event := self._event(window, *record))]

    def _event(self, window: range, *record: int) -> DeviceEvent | None:
        size, kind, operation, start, end, kernel = record
        if kind not in _KINDS or size < _RECORD.size:
            raise TracerFault(f"records of kind {kind} and {size} bytes are not known")
        if kind == _MEMORY_COPY and 0 < start < window.start:
            return None  # Copies are not counted, so this one missed the last window's flush.
        if start not in window or end < start:
            raise TracerFault("rocprofiler-sdk gave an event a time outside the window")
        if kind == _MEMORY_COPY:
            name = _COPIES.get(operation)
        else:
            name = demangled(self._client.symbols.get(kernel, b""))
        if not name:
            raise TracerFault("rocprofiler-sdk gave an event no name")
        # On ROCm, torch's profiler starts each event a nanosecond late.
        return DeviceEvent(start + 1, end - start - 1, name)

    def _now_ns(self) -> int:
        now = c_uint64()
        self._client.call("get_timestamp", byref(now))
        return now.value
