"""The device code that a user's Python launches through Triton. Imported in workers only.

A build runs the Python on tensors without data, and on a driver without a GPU, so Triton's own JIT
picks the specialisations. A run watches a real call. Both describe the launches in the same way.
"""

import tempfile
import traceback
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from math import prod
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import torch
import triton
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from triton.compiler import CompiledKernel
from triton.runtime import Autotuner, JITFunction

from kernwatch.backends import BuildError, Code, Unsupported, assembly
from kernwatch.backends.base import cpu_seconds
from kernwatch.backends.files import PythonKernel, file_problem
from kernwatch.backends.triton import compiler, tuning
from kernwatch.model.device import vendor_of
from kernwatch.model.kernel import Kernel
from kernwatch.ops.files import FileFault
from kernwatch.ops.files.script import Script, blaming, without_data


@dataclass
class _Trace:
    """What one call did on the device, in order."""

    kernels: list[Any] = field(default_factory=list)
    grids: list[int] = field(default_factory=list)
    # Each launch and each of torch's operators, with its arguments.
    steps: list[object] = field(default_factory=list)
    autotuned: bool = False
    compile_s: float = 0


class _Operators(TorchDispatchMode):
    def __init__(self, trace: _Trace) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._trace = trace

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Skipping it would first import it, which takes seconds."""
        return False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = str(func)
        if not (func.is_view or name.startswith("prim.") or "empty" in name):
            self._trace.steps.append([name, _facts((args, kwargs)), str(torch.__version__)])
        return func(*args, **(kwargs or {}))


def _facts(arguments: Any) -> list[object]:
    """No address, and nothing else that differs between processes."""
    return [
        [str(value.dtype), list(value.shape), value.stride()]
        if isinstance(value, torch.Tensor)
        else value
        for value in tree_leaves(arguments)
        if isinstance(value, torch.Tensor | int | float | str)
    ]


@contextmanager
def _tracing(trace: _Trace) -> Iterator[None]:
    original = CompiledKernel.launch_metadata

    def launching(kernel: Any, grid: Any, stream: Any, *arguments: Any) -> Any:
        trace.kernels.append(kernel)
        trace.grids.append(prod(grid))
        facts = kernel.metadata.name, kernel.metadata.num_warps, kernel.metadata.shared
        trace.steps.append([*facts, [*map(int, grid), 1, 1][:3], _facts(arguments)])
        return original(kernel, grid, stream, *arguments)

    with patch.object(CompiledKernel, "launch_metadata", launching), _Operators(trace):
        yield


def use_absent_gpu(target: str) -> None:
    """For the rest of this process, Triton compiles for `target`, and needs no GPU to do it."""
    driver = SimpleNamespace(
        get_current_target=lambda: compiler.gpu_target(target),
        get_current_device=lambda: 0,
        get_current_stream=lambda _device=None: 0,
        get_active_torch_device=lambda: torch.device("cuda", 0),
        get_benchmarker=lambda: _try_once,
    )
    triton.runtime.driver.set_active(driver)


def _try_once(call: Callable[[], object], **_: object) -> list[float]:
    call()
    return [1.0] * 3


@contextmanager
def launching_nothing() -> Iterator[None]:
    """Triton's kernels are neither compiled nor run."""
    with patch.object(JITFunction, "run"), patch.object(Autotuner, "run"):
        yield


def traced_code(
    kernel: Kernel, root: Path, target: str, folder: Path, device: str = "cuda"
) -> Code:
    """Without a hash where the Python needs real data or a real card."""
    problem, trace = file_problem(kernel), _Trace()
    compiler.warm_up(target)
    use_absent_gpu(target)
    try:
        script = Script(problem.file, root)
        if script.compiles_with_torch():
            return _unknown("torch.compile makes it")
        with without_data():
            arguments = script.inputs(script.shapes()[problem.id], device)
            call = PythonKernel(script, kernel.variant, arguments).call
            with _only_compiling(trace), _tracing(trace), blaming(problem.file):
                call()
    except FileFault as fault:
        if isinstance(fault.__cause__, triton.TritonError | NameError | None):
            raise BuildError(str(fault), traceback.format_exc()) from fault
        # A CPU's torch refuses some operators on a GPU's tensors, even on ones without data.
        if device == "cuda" and not torch.cuda.is_available():
            return traced_code(kernel, root, target, folder, "cpu")
        return _unknown(str(fault))
    if not trace.kernels:
        return _unknown("it launches no Triton kernel")
    shared, limit = (
        max(own.metadata.shared for own in trace.kernels),
        tuning.shared_memory_limit(target),
    )
    if shared > limit and not trace.autotuned:
        raise Unsupported(f"needs {shared:,} bytes of shared memory and {target} has {limit:,}")
    code = _described(trace, script, kernel.variant, target, folder)
    # An autotuner's choice is not known yet, so the hash is of all that it would try.
    code = replace(code, stats=None) if trace.autotuned else _with_cubins(code, trace, target)
    return replace(code, compile_s=trace.compile_s)


def launched_code(
    kernel: PythonKernel, call: Callable[[Any], object], target: str, built: Code
) -> Code | None:
    """`call` runs the function that it is given. `built` is returned if that is the same code."""
    trace = _Trace()

    def traced() -> Any:
        with _tracing(trace):
            return kernel.call()

    call(traced)
    if not trace.kernels:
        return None
    with tempfile.TemporaryDirectory() as scratch:
        code = _described(trace, kernel.script, kernel.variant, target, Path(scratch))
    return built if code.hash == built.hash else _with_cubins(code, trace, target)


def _unknown(why: str) -> Code:
    return Code(None, compile_s=0, remark=f"its code is known only once it runs: {why}")


@contextmanager
def _only_compiling(trace: _Trace) -> Iterator[None]:
    run, tune = JITFunction.run, Autotuner._bench

    def timed(function: Any, *arguments: Any, **options: Any) -> Any:
        started = cpu_seconds()
        try:
            return run(function, *arguments, **options)
        finally:
            trace.compile_s += cpu_seconds() - started

    def tuned(tuner: Any, *arguments: Any, **options: Any) -> Any:
        trace.autotuned = True
        return tune(tuner, *arguments, **options)

    no_launch = property(lambda _: lambda *_: None, lambda *_: None)
    with ExitStack() as patches:
        patches.enter_context(compiler.cold_cache())
        patches.enter_context(patch.object(JITFunction, "run", timed))
        patches.enter_context(patch.object(Autotuner, "_bench", tuned))
        patches.enter_context(patch.object(CompiledKernel, "_init_handles", lambda _: None))
        patches.enter_context(patch.object(CompiledKernel, "run", no_launch, create=True))
        yield


def _distinct(trace: _Trace) -> list[Any]:
    return list({id(kernel): kernel for kernel in trace.kernels}.values())


def _described(trace: _Trace, script: Script, variant: str, target: str, folder: Path) -> Code:
    kernels, kind = _distinct(trace), "amdgcn" if vendor_of(target) == "amd" else "ptx"
    # Between two steps the device waits for the Python, which is then part of the code.
    python = script.code_of(variant) if len(trace.steps) > 1 else script.code_of_inputs()
    listing = "\n".join(kernel.asm[kind] for kernel in kernels)
    lds = {kernel.metadata.name: kernel.metadata.shared for kernel in kernels}
    code = assembly.save(listing, [trace.steps, python], target, folder, lds)
    code = replace(code, binary_bytes=sum(len(kernel.kernel) for kernel in kernels))
    return assembly.with_stats(
        code, {"dispatches": len(trace.kernels), "workgroups": sum(trace.grids)}
    )


def _with_cubins(code: Code, trace: _Trace, target: str) -> Code:
    if vendor_of(target) != "nvidia":
        return code
    with tempfile.TemporaryDirectory() as scratch:
        cubins = [Path(scratch, f"{at}.cubin") for at in range(len(_distinct(trace)))]
        for path, kernel in zip(cubins, _distinct(trace), strict=True):
            path.write_bytes(kernel.kernel)
        return assembly.with_stats(code, compiler.cubin_stats(cubins))
