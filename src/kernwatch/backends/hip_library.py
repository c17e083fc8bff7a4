"""One HIP runtime for torch and the backends.

torch's wheels bring their own libamdhip64. If a backend opened the system's too, the two would
not share streams, and the profiler might miss the backend's kernels.
"""

import ctypes
import struct
import tempfile
from collections.abc import MutableMapping
from contextlib import suppress
from pathlib import Path

_MAPS = Path("/proc/self/maps")


def mapped_libraries(name: str) -> list[str]:
    mapped = (line.split(maxsplit=5)[-1] for line in _MAPS.read_text().splitlines())
    return sorted({path for path in mapped if Path(path).name.startswith(name)})


def mapped_hip_libraries() -> list[str]:
    return mapped_libraries("libamdhip64.so")


def align_hip_library(environment: MutableMapping[str, str]) -> None:
    """Call after importing torch and before creating IREE's driver, which reads the variable."""
    if loaded := mapped_hip_libraries():
        environment["IREE_HIP_DYLIB_PATH"] = f"file:{loaded[0]}"


def block_rccl() -> None:
    """Call after importing torch, which may need RCCL, and before creating IREE's driver.

    The driver opens the bare name librccl.so, and the system's RCCL would bring in the system's
    HIP runtime, whether it is found by LD_LIBRARY_PATH or by ldconfig's cache. The loader looks
    among the loaded libraries first, so it gets an empty one of that name. IREE then goes without
    collectives, which no kernel here uses.
    """
    # If the temporary folder is mounted noexec, `require_one_hip_library` is still a guard.
    with suppress(OSError), tempfile.NamedTemporaryFile(buffering=0) as file:
        file.write(_empty_library(b"librccl.so"))
        ctypes.CDLL(file.name)


def _empty_library(soname: bytes) -> bytes:
    """An x86-64 ELF library with a name and no symbols. Measuring needs no compiler."""
    dynamic_at, symbols_at, strings_at = 232, 312, 336
    strings = b"\0" + soname + b"\0"
    size = strings_at + len(strings)

    def segment(kind: int, start: int, end: int, alignment: int) -> bytes:
        read_write = 6
        return struct.pack("<2I6Q", kind, read_write, *[start] * 3, *[end - start] * 2, alignment)

    return b"".join(
        [
            # ET_DYN for EM_X86_64, with three segments and no sections.
            struct.pack("<16s2HI3QI3H6x", b"\x7fELF\2\1\1", 3, 62, 1, 0, 64, 0, 0, 64, 56, 3),
            segment(1, 0, size, 4096),  # PT_LOAD
            segment(2, dynamic_at, symbols_at, 8),  # PT_DYNAMIC
            segment(0x6474E551, 0, 0, 16),  # PT_GNU_STACK, or the stack would become executable.
            # DT_SONAME, DT_STRTAB, DT_STRSZ, DT_SYMTAB and DT_NULL.
            struct.pack("<10Q", 14, 1, 5, strings_at, 10, len(strings), 6, symbols_at, 0, 0),
            bytes(strings_at - symbols_at),
            strings,
        ]
    )


def require_one_hip_library() -> None:
    if len(loaded := mapped_hip_libraries()) > 1:
        rccl = " and ".join(mapped_libraries("librccl.so"))
        raise RuntimeError(
            f"two HIP runtimes are loaded ({' and '.join(loaded)}); take the one that torch does "
            "not use out of LD_PRELOAD and LD_LIBRARY_PATH"
            + (f", and with it any RCCL that needs it ({rccl} is loaded)" if rccl else "")
        )
