"""Triton: the kernels in `kernels/triton/`, built ahead of time for NVIDIA or AMD."""

import os
import shutil
import sys
import sysconfig
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, ClassVar

from kernwatch import paths
from kernwatch.backends import Backend, Code, Launch, Source
from kernwatch.backends.triton import compiler
from kernwatch.backends.triton.plan import TritonPlan
from kernwatch.backends.triton.planners import BY_OP, make_plan
from kernwatch.backends.triton.tuning import VARIANT_KEYS
from kernwatch.model.device import Card
from kernwatch.model.kernel import Kernel
from kernwatch.ops import sort_ops

if TYPE_CHECKING:
    from torch import Tensor


class TritonBackend(Backend):
    ops = sort_ops(BY_OP)
    op_params: ClassVar[Mapping[str, Sequence[str]]] = {op: own.params for op, own in BY_OP.items()}
    vendors = ("nvidia", "amd")
    variant_keys = VARIANT_KEYS
    module = "triton"
    requirements = ("triton",)
    slow_imports = ("kernwatch.backends.triton.runtime",)

    def environment(self, target: str) -> dict[str, str]:
        # For the C stubs that Triton makes to launch kernels. No device code is kept there.
        return {"TRITON_CACHE_DIR": str(paths.cache_folder() / "triton-launchers")}

    def compiler_versions(self) -> dict[str, str]:
        return compiler.compiler_versions()

    @staticmethod
    def missing_tools() -> str | None:
        """What this Python lacks, with the fix: Triton compiles a C stub to launch any kernel."""
        missing = {}
        chosen = os.environ.get("CC")
        if not any(map(shutil.which, [chosen] if chosen else ["gcc", "clang"])):
            missing[f"the C compiler CC={chosen}" if chosen else "a C compiler"] = "gcc"
        if not Path(sysconfig.get_path("include"), "Python.h").exists():
            missing["Python.h"] = "python{}.{}-dev".format(*sys.version_info)
        if not missing:
            return None
        return (
            f"Triton needs {' and '.join(missing)} to launch kernels. On Debian or Ubuntu, run "
            f"`apt-get install {' '.join(missing.values())}`."
        )

    def source(self, kernel: Kernel, target: str) -> Source:
        plan = make_plan(kernel, target)
        return Source(compiler.kernel_text(BY_OP[kernel.problem.op].file), [plan.to_json()])

    def compile(self, kernel: Kernel, source: Source, target: str, folder: Path) -> Code:
        plan = TritonPlan.from_json(source.flags[0])
        return compiler.compile_plan(BY_OP[kernel.problem.op].file, plan, folder)

    def load(
        self, kernel: Kernel, inputs: Sequence["Tensor"], card: Card, folder: Path | None
    ) -> Launch:
        from kernwatch.backends.triton.runtime import load_build

        assert folder is not None
        return load_build(folder, inputs, card)
