"""Wave: its templates are traced to MLIR, which is then built and run as IREE's own is."""

import io
import json
import os
import runpy
import traceback
from collections.abc import Mapping, Sequence
from contextlib import redirect_stdout
from dataclasses import replace
from importlib import metadata
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

from kernwatch import paths
from kernwatch.backends import BuildError, Code, Launch, Source, Unsupported
from kernwatch.backends.assembly import with_stats
from kernwatch.backends.base import cpu_seconds
from kernwatch.backends.iree import IreeBackend, compiler
from kernwatch.backends.wave.plan import (
    FUNCTION,
    WAVE_FUNCTION,
    join,
    mlir,
    note,
    plan,
    schedule,
    signature,
)
from kernwatch.model.device import Card
from kernwatch.model.kernel import Kernel

if TYPE_CHECKING:
    from torch import Tensor

# What Wave passes when it calls IREE itself.
_WAVE_FLAGS = (
    "--iree-vm-bytecode-module-strip-source-map=true",
    "--iree-opt-strip-assertions=true",
    "--iree-vm-target-truncate-unsupported-floats",
)
# Wave reads this when it is imported, and would otherwise keep builds in ~/.wave.
_NO_CACHE = {"WAVE_CACHE_ON": "0"}
# These change the code that Wave emits, so builds with and without them are cached apart.
_SWITCHES = ("WAVE_EMULATE_CEILDIV", "WAVE_USE_AFFINE_EXPR", "WAVE_USE_SCHED_BARRIERS")


class WaveBackend(IreeBackend):
    ops = ("gemm", "conv", "attention")
    op_params: ClassVar[Mapping[str, Sequence[str]]] = {}
    vendors = ("amd",)
    variant_keys = ("schedule", "mfma", "tile", "flags")
    module = "wave_lang"
    requirements = ("wave-lang==3.9.1",)

    def environment(self, target: str) -> dict[str, str]:
        return super().environment(target) | _NO_CACHE

    def compiler_versions(self) -> dict[str, str]:
        versions = {"wave-lang": metadata.version("wave-lang"), **super().compiler_versions()}
        if switches := [f"{name}={os.environ[name]}" for name in _SWITCHES if name in os.environ]:
            versions["wave-environment"] = " ".join(switches)
        return versions

    def source(self, kernel: Kernel, target: str) -> Source:
        if not target.startswith("gfx9"):
            raise Unsupported(f"these Wave kernels use MFMA instructions, which {target} lacks")
        chosen = plan(kernel)
        description = {
            "file": chosen.file,
            "program": _program(chosen.file).read_text(encoding="utf-8"),
            "arguments": chosen.arguments,
            "schedule": schedule(kernel, chosen),
            "entry": mlir(chosen, kernel.problem),
        }
        flags = [*compiler.target_flags(target), *_WAVE_FLAGS, *kernel.flags]
        return Source(json.dumps(description, indent=1), flags)

    def compile(self, kernel: Kernel, source: Source, target: str, folder: Path) -> Code:
        description = json.loads(source.text)
        # The first trace of a worker also imports Wave, so the one that counts comes second.
        unscheduled = description | {"schedule": "NONE"}
        plain, started = _trace(unscheduled, target), cpu_seconds()
        module = _trace(description, target)
        seconds = cpu_seconds() - started
        if description != unscheduled and module == plain:
            raise Unsupported("Wave leaves this kernel unscheduled; its loop may be too short")
        text = join(module, description["entry"])
        code = compiler.compile_mlir(text, source.flags, target, folder)
        code = replace(code, compile_s=seconds + (code.compile_s or 0))
        # Wave has tiled the kernel before IREE sees it.
        m, n, k = description["arguments"]["tile"]
        return with_stats(code, {"tile": f"{m}x{n}", "reduction_tile": str(k)})

    def load(
        self, kernel: Kernel, inputs: Sequence["Tensor"], card: Card, folder: Path | None
    ) -> Launch:
        from kernwatch.backends.iree.runtime import load_module

        assert folder is not None
        chosen = plan(kernel)
        launch = load_module(folder, FUNCTION, inputs, signature(chosen, kernel.problem), card)
        return Launch(launch.call, launch.output, note(chosen, kernel.problem))


def _program(name: str) -> Path:
    return paths.KERNELS / "wave" / f"{name}.py"


def _trace(description: dict[str, Any], target: str) -> str:
    """The MLIR that Wave makes of a kernel."""
    os.environ.update(_NO_CACHE)
    from wave_lang.kernel.wave.compile import WaveCompileOptions, wave_compile
    from wave_lang.kernel.wave.scheduling.schedule_enums import SchedulingType
    from wave_lang.kernel.wave.utils.general_utils import get_default_scheduling_params

    describe = runpy.run_path(str(_program(description["file"])))["describe"]
    printed = io.StringIO()  # Wave prints its whole graph when it fails.
    try:
        kernel, sizes = describe(**description["arguments"])
        options = WaveCompileOptions(
            subs=get_default_scheduling_params() | sizes,
            schedule=SchedulingType[description["schedule"]],
            target=target,
            func_name=WAVE_FUNCTION,
            iree_launch_async=False,
            compile_to_mlir=True,
        )
        with redirect_stdout(printed):
            return str(wave_compile(options, kernel).asm)
    except MemoryError:
        raise
    except Exception as error:  # Wave has no error type of its own.
        reason = str(error).strip().partition("\n")[0]
        log = printed.getvalue()[-4000:] + traceback.format_exc()
        raise BuildError(f"Wave: {type(error).__name__}: {reason}", log) from error
