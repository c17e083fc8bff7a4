"""Device events from CUPTI's activity records, without the records of API calls.

The numbers and layouts are those of cupti_activity.h. New releases add fields only at the end.
"""

import ctypes
import struct
import time
from collections.abc import Iterator
from ctypes import CFUNCTYPE, POINTER, byref, c_size_t, c_uint8, c_uint32, c_void_p
from functools import cache

from kernwatch.runner.measure.sampling import DeviceEvent
from kernwatch.runner.measure.tracers.base import TracerFault, demangled, loaded_library
from kernwatch.runner.timings import Part, timed

_MEMCPY, _MEMSET, _CONCURRENT_KERNEL = _KINDS = 1, 2, 10
_PER_THREAD_BUFFERS = 9
_FLUSH_FORCED = 1
_NO_MORE_RECORDS = 12
# CUDA 12.0 to 13.x. The layouts of a later major release are not known.
_VERSIONS = range(19, 140000)

# The kind, start and end of any of the three, and what each is named after.
_TIMES = struct.Struct("<I12xQQ")
_KERNEL_NAME = struct.Struct("<104xQ")
_COPY_KINDS = struct.Struct("<4x3B")
_FILL_KIND = struct.Struct("<50xH")
_DIRECTIONS = ("<unknown>", "HtoD", "DtoH", "HtoA", "AtoH", "AtoA", "AtoD", "DtoA", "DtoD", "HtoH")
_MEMORIES = (
    *("Unknown", "Pageable", "Pinned", "Device", "Array", "Managed"),
    *("Device Static", "Managed Static"),
)

# For some 5,000 records. CUPTI clears each buffer that it takes, and asks for more as it needs.
_BUFFER_BYTES = 1 << 20
# std::chrono::steady_clock::now. CUPTI's own choice is the wall clock, which can be set.
_MONOTONIC_NS = "_ZNSt6chrono3_V212steady_clock3nowEv"
# How far CUPTI may place a device's event outside the window on the host's clock.
_SKEW_NS = 10**9

_Request = CFUNCTYPE(None, POINTER(c_void_p), POINTER(c_size_t), POINTER(c_size_t))
_Complete = CFUNCTYPE(None, c_void_p, c_uint32, c_void_p, c_size_t, c_size_t)


class _Buffers:
    """Lends buffers to CUPTI, which may ask for them and give them back in any thread."""

    def __init__(self) -> None:
        self.by_address: dict[int, ctypes.Array[ctypes.c_char]] = {}
        self.free: list[int] = []
        # Each with the bytes that hold records.
        self.filled: list[tuple[int, int]] = []
        self.request, self.complete = _Request(self._lend), _Complete(self._take_back)

    def _lend(
        self, address: "ctypes._Pointer[c_void_p]", *limits: "ctypes._Pointer[c_size_t]"
    ) -> None:
        try:
            address[0] = self.free.pop()
        except IndexError:
            buffer = ctypes.create_string_buffer(_BUFFER_BYTES)
            self.by_address[ctypes.addressof(buffer)] = buffer
            address[0] = ctypes.addressof(buffer)
        size, most_records = limits
        size[0], most_records[0] = _BUFFER_BYTES, 0

    def _take_back(self, _context: int, _stream: int, address: int, _size: int, used: int) -> None:
        self.filled.append((address, used))


@cache
def _buffers() -> _Buffers:
    """CUPTI keeps the callbacks, so they last as long as the process."""
    return _Buffers()


class CuptiTracer:
    name = "cupti"

    def __init__(self) -> None:
        self._library, self._buffers = loaded_library("libcupti.so"), _buffers()
        version = c_uint32()
        self._call("cuptiGetVersion", byref(version))
        if version.value not in _VERSIONS:
            raise TracerFault(f"the records of CUPTI {version.value} are not known")
        clock = getattr(loaded_library("libstdc++.so"), _MONOTONIC_NS)
        self._call("cuptiActivityRegisterTimestampCallback", clock)
        # Or IREE's thread would ask for a buffer in a timed call. Old releases have only one.
        self._library.cuptiActivitySetAttribute(
            _PER_THREAD_BUFFERS, byref(c_size_t(1)), byref(c_uint8(0))
        )
        self._started_ns = 0

    def start(self) -> None:
        # Each time, since a kernel's own Python may have used torch's profiler meanwhile.
        self._call("cuptiActivityRegisterCallbacks", self._buffers.request, self._buffers.complete)
        for kind in _KINDS:
            self._call("cuptiActivityEnable", kind)
        self._started_ns = time.monotonic_ns()

    def stop(self) -> list[DeviceEvent]:
        for kind in _KINDS:
            self._call("cuptiActivityDisable", kind)
        self._call("cuptiActivityFlushAll", _FLUSH_FORCED)
        events: list[DeviceEvent] = []
        with timed(Part.PROFILER_PARSE):
            while self._buffers.filled:
                address, used = self._buffers.filled.pop()
                if address in self._buffers.by_address:
                    events += self._events_in(address, used)
                    self._buffers.free.append(address)
        # torch's profiler leaves CUPTI counting the CPU's cycles, which would pass for nanoseconds.
        window = range(self._started_ns - _SKEW_NS, time.monotonic_ns() + _SKEW_NS)
        if any(event.start_ns and event.start_ns not in window for event in events):
            raise TracerFault("something else has changed CUPTI's clock")
        return events

    def _events_in(self, address: int, used: int) -> Iterator[DeviceEvent]:
        buffer, record = self._buffers.by_address[address], c_void_p()
        arguments = c_void_p(address), c_size_t(used), byref(record)
        next_record = self._library.cuptiActivityGetNextRecord
        names: dict[int, str] = {0: ""}  # By the symbol's address.
        while not (status := next_record(*arguments)):
            at = (record.value or 0) - address
            kind, start, end = _TIMES.unpack_from(buffer, at)
            if kind == _CONCURRENT_KERNEL:
                (symbol,) = _KERNEL_NAME.unpack_from(buffer, at)
                if (name := names.get(symbol)) is None:
                    name = names[symbol] = demangled(ctypes.string_at(symbol))
            elif kind == _MEMCPY:
                name = _copy_name(*_COPY_KINDS.unpack_from(buffer, at))
            elif kind == _MEMSET:
                name = f"Memset ({_memory(*_FILL_KIND.unpack_from(buffer, at))})"
            else:
                continue
            yield DeviceEvent(start, end - start, name)
        if used and status != _NO_MORE_RECORDS:
            raise TracerFault(f"cuptiActivityGetNextRecord failed with {status}")

    def _call(self, function: str, *arguments: object) -> None:
        if status := getattr(self._library, function)(*arguments):
            raise TracerFault(f"{function} failed with {status}")


def _copy_name(direction: int, source: int, target: int) -> str:
    way = _DIRECTIONS[direction if direction < len(_DIRECTIONS) else 0]
    return f"Memcpy {way} ({_memory(source)} -> {_memory(target)})"


def _memory(kind: int) -> str:
    return _MEMORIES[kind] if kind < len(_MEMORIES) else "Unrecognized"
