"""Whether a target that the user typed exists."""

from collections.abc import Sequence

from kernwatch.collect.build import build_kernels
from kernwatch.collect.progress import Progress
from kernwatch.collect.toolchains import Toolchains
from kernwatch.model.device import KNOWN_TARGETS, parse_target, unknown_target, vendor_of
from kernwatch.model.kernel import DEFAULT_VARIANT, Kernel
from kernwatch.model.problem import parse_problem

_PROBE = "gemm-64x64x64-nn-f32-f32-f32"
# IREE builds for any NVIDIA name that it does not know as for sm_80, so it is no judge of those.
_COMPILERS = {"amd": ("iree", "triton"), "nvidia": ("triton",)}


def require_target(
    text: str, backends: Sequence[str], toolchains: Toolchains, timeout: float
) -> str:
    """One that is not listed counts if an installed compiler builds a small GEMM for it."""
    target = parse_target(text)
    if target in KNOWN_TARGETS:
        return target
    compilers = _COMPILERS[vendor_of(target)]
    probes = [
        Kernel(parse_problem(_PROBE), name, DEFAULT_VARIANT, ())
        for name in [name for name in compilers if name in backends] or compilers
        if name in backends or toolchains.installed(name)
    ]
    build = build_kernels(probes, target, toolchains, Progress(), timeout=timeout)
    if any(entry.status == "built" for entry in build.entries):
        return target
    raise unknown_target(target, "".join(f" {e.backend}: {e.reason}." for e in build.entries))
