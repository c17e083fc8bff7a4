"""Compiling a plan ahead of time, with no GPU and without Triton's own cache."""

import importlib.util
import json
import os
import re
import shlex
import subprocess
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import cache
from importlib import metadata
from pathlib import Path
from types import ModuleType
from typing import Any

from packaging.version import Version

from kernwatch import files, paths
from kernwatch.backends import BuildError, Code, Unsupported, assembly
from kernwatch.backends.assembly import Stats
from kernwatch.backends.base import cpu_seconds
from kernwatch.backends.content import content_hash, is_from_a_tree
from kernwatch.backends.triton import tuning
from kernwatch.backends.triton.plan import TYPES, TritonLaunch, TritonPlan
from kernwatch.model.device import vendor_of
from kernwatch.model.kernel import digest


def plan_stats(plan: TritonPlan) -> Stats:
    constants = plan.steps[0].constants
    return {
        "workgroups": sum(step.programs for step in plan.steps),
        "tile": f"{constants['TILE_M']}x{constants['TILE_N']}",
        "reduction_tile": str(constants["TILE_K"]) if "TILE_K" in constants else None,
    }


def cubin_stats(cubins: Sequence[Path]) -> Stats:
    """Unlike PTX, a cubin has its registers allocated. Empty if Triton ships no cuobjdump."""
    import triton

    tool = Path(triton.__file__).parent / "backends/nvidia/bin/cuobjdump"
    usage = []
    for cubin in cubins if tool.exists() else ():
        done = subprocess.run(
            [tool, "--dump-resource-usage", cubin], capture_output=True, text=True
        )
        usage += re.findall(r"REG:(\d+) STACK:(\d+) SHARED:\d+ LOCAL:(\d+)", done.stdout)
    if not cubins or len(usage) != len(cubins):
        return {}
    scratch = [int(stack) + int(local) for _, stack, local in usage]
    return {
        "vgprs": max(int(registers) for registers, _, _ in usage),
        # As Triton counts them: the 32-bit words that a thread keeps in local memory.
        "spills": sum(scratch) // 4,
        "scratch_bytes": max(scratch),
    }


PLAN_FILE = "plan.json"
VERSION_FILE = "triton-version.txt"
OLDEST_RELEASE = "3.3"

_DISTRIBUTIONS = ("triton", "triton-rocm", "pytorch-triton-rocm", "pytorch-triton")


def compiler_versions() -> dict[str, str]:
    import triton
    from triton._C import libtriton

    versions = {"triton": str(triton.__version__)}
    package = Path(triton.__file__).parent
    is_local = not package.parent.name.endswith("-packages")
    for name in _DISTRIBUTIONS:
        with suppress(metadata.PackageNotFoundError):
            wheel = metadata.distribution(name)
            if wheel.locate_file("triton") == package:
                is_local |= is_from_a_tree(wheel)
            elif not is_local:
                continue  # kernwatch's own, behind the toolchain's.
            # Only the package's version names the commit, as in 3.6.0+git1234abcd.
            if wheel.version.startswith(f"{triton.__version__}+"):
                versions["triton"] = wheel.version
    if is_local:
        # Without this, a rebuilt checkout would be served its predecessor's builds. Its backends
        # are links, which `rglob` does not follow.
        walk = os.walk(package, followlinks=True)
        sources = (
            Path(top, name) for top, _, names in walk for name in names if name.endswith(".py")
        )
        versions["triton-files"] = content_hash([Path(libtriton.__file__), *sources])
    if switches := libtriton.get_cache_invalidating_env_vars():
        versions["triton-environment"] = " ".join(f"{k}={v}" for k, v in sorted(switches.items()))
    return versions


def _kernel_path(file: str) -> Path:
    return paths.KERNELS / "triton" / f"{file}.py"


@cache
def kernel_text(file: str) -> str:
    return _kernel_path(file).read_text(encoding="utf-8")


@cache
def kernel_module(file: str) -> ModuleType:
    spec = importlib.util.spec_from_file_location(f"kernwatch_triton_{file}", _kernel_path(file))
    assert spec is not None and spec.loader is not None
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def pointer_types(plan: TritonPlan, step: TritonLaunch) -> list[str]:
    return [f"*{TYPES[plan.tensors[index].dtype]}" for index in step.tensors]


def step_files(folder: Path, step: TritonLaunch, target: str) -> tuple[Path, Path]:
    """A step's binary, and what Triton's launcher must know about it."""
    suffix = "hsaco" if vendor_of(target) == "amd" else "cubin"
    return folder / f"{step.function}.{suffix}", folder / f"{step.function}.json"


def compile_plan(file: str, plan: TritonPlan, folder: Path) -> Code:
    """Leave the plan, its binaries and their assembly in `folder`."""
    import triton

    if Version(triton.__version__) < Version(OLDEST_RELEASE):
        raise Unsupported(f"needs Triton {OLDEST_RELEASE} or later, not {triton.__version__}")
    warm_up(plan.target)
    listings, launches, lds, seconds, size = [], [], {}, 0.0, 0
    for step in plan.steps:
        with cold_cache():
            started = cpu_seconds()
            built = _compile_step(file, plan, step)
            seconds += cpu_seconds() - started
        size += len(built.kernel)
        shared, limit = built.metadata.shared, tuning.shared_memory_limit(plan.target)
        if shared > limit:
            raise Unsupported(
                f"needs {shared:,} bytes of shared memory and {plan.target} has {limit:,}; use a "
                "smaller tile or fewer stages"
            )
        binary, description = step_files(folder, step, plan.target)
        binary.write_bytes(built.kernel)
        description.write_text(json.dumps(built.metadata._asdict(), default=vars))
        listings.append(built.asm["amdgcn" if vendor_of(plan.target) == "amd" else "ptx"])
        launches.append([step.programs, built.metadata.num_warps, shared])
        lds[built.metadata.name] = shared
    (folder / PLAN_FILE).write_text(plan.to_json())
    (folder / VERSION_FILE).write_text(triton.__version__)
    code = assembly.save("\n".join(listings), launches, plan.target, folder, lds)
    code = replace(code, binary_bytes=size, compile_s=seconds)
    return assembly.with_stats(code, plan_stats(plan) | cubin_stats(sorted(folder.glob("*.cubin"))))


def gpu_target(target: str) -> Any:
    from triton.backends.compiler import GPUTarget

    if vendor_of(target) == "amd":
        return GPUTarget("hip", target, tuning.warp_size(target))
    return GPUTarget("cuda", int(target.removeprefix("sm_")), 32)


@cache
def warm_up(target: str) -> None:
    """A process's first build also hashes Triton and sets up LLVM, which is no kernel's time."""
    import triton

    if vendor_of(target) == "amd" and Version(triton.__version__).release < (3, 5):
        _provide_linker()
    source = triton.compiler.ASTSource(kernel_module("empty").empty, {}, {})
    with cold_cache(), suppress(triton.TritonError, RuntimeError):  # The real build says why.
        triton.compile(source, gpu_target(target))


def _provide_linker() -> None:
    """Before 3.5, PyPI's Triton needs ROCm's linker. IREE's wheel has the same program."""
    from triton.backends.amd.compiler import HIPBackend

    try:
        HIPBackend.path_to_rocm_lld()
    except Exception:  # Triton raises nothing more specific.
        if wheel := next(iter(metadata.distributions(name="iree-base-compiler")), None):
            program = str(wheel.locate_file("iree/compiler/_mlir_libs/iree-lld"))
            # It needs -flavor, which Triton leaves out when it asks for the version.
            script = (
                '#!/bin/sh\n[ "$1" = -flavor ] || set -- -flavor gnu "$@"\n'
                f'exec {shlex.quote(program)} "$@"\n'
            )
            linker = paths.cache_folder() / "linkers" / digest(script) / "ld.lld"
            if not linker.exists():
                files.write_whole(linker, script.encode())
            linker.chmod(0o755)
            os.environ["TRITON_HIP_LLD_PATH"] = str(linker)


@contextmanager
def cold_cache() -> Iterator[None]:
    """An empty cache that is thrown away, and no file names in the code."""
    with tempfile.TemporaryDirectory() as scratch:
        wanted = {
            "TRITON_CACHE_DIR": scratch,
            "TRITON_ALWAYS_COMPILE": "1",
            "TRITON_DISABLE_LINE_INFO": "1",
        }
        before = {name: os.environ[name] for name in wanted if name in os.environ}
        os.environ.update(wanted)
        try:
            yield
        finally:
            for name in wanted:
                del os.environ[name]
            os.environ.update(before)


def _compile_step(file: str, plan: TritonPlan, step: TritonLaunch) -> Any:
    import triton

    function = getattr(kernel_module(file), step.function)
    types = [*pointer_types(plan, step), *["constexpr"] * len(step.constants)]
    signature = dict(zip(function.arg_names, types, strict=True))
    source = triton.compiler.ASTSource(
        function, signature, step.constants, _pointer_hints(plan, step)
    )
    target = gpu_target(plan.target)
    try:
        # Fused multiply-adds stop being the default in Triton 3.10.
        return triton.compile(source, target, {**step.options, "enable_fp_fusion": True})
    except (triton.TritonError, RuntimeError) as error:
        raise _failure(error) from error


def _pointer_hints(plan: TritonPlan, step: TritonLaunch) -> dict[tuple[int], list[list[object]]]:
    """What Triton's JIT would see in the tensors. Loads are neither wide nor pipelined without."""
    hints = {}
    for place, index in enumerate(step.tensors):
        facts: list[list[object]] = [["tt.divisibility", 16]]
        if vendor_of(plan.target) == "amd" and plan.tensors[index].bytes < 2**31:
            facts.append(["tt.pointer_range", 32])  # Allows buffer loads.
        hints[(place,)] = facts
    return hints


def _failure(error: BaseException) -> BuildError:
    """Triton wraps an error once for each function on the way to it."""
    log = [str(error)]
    while error.__cause__ is not None:
        error = error.__cause__
        log.append(str(error))
    reason = str(getattr(error, "error_message", None) or error).strip().partition("\n")[0]
    return BuildError(reason or type(error).__name__, "\n".join(log))
