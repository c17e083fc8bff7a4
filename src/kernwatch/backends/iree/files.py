"""A user's MLIR file, and its build for IREE's CPU backend, which is the default reference."""

import platform
import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from kernwatch.backends import BuildError, Code, Launch, Source
from kernwatch.backends.files import file_problem
from kernwatch.backends.iree import IreeBackend, compiler, specs
from kernwatch.model.device import Card
from kernwatch.model.kernel import Kernel, digest
from kernwatch.ops.files import FileProblem
from kernwatch.ops.files.signature import control_flow

if TYPE_CHECKING:
    from torch import Tensor

_REFERENCE = "reference"
# In place of it, why the CPU backend refused the file.
_REFUSAL = "refusal.txt"


class MlirFileBackend(IreeBackend):
    def source(self, kernel: Kernel, target: str) -> Source:
        file = file_problem(kernel).file
        source = Source(file.text, [*compiler.target_flags(target), *kernel.flags], file.files)
        return specs.with_spec(source, kernel)

    def compile(self, kernel: Kernel, source: Source, target: str, folder: Path) -> Code:
        problem = file_problem(kernel)
        problem.save(folder)
        try:
            code = super().compile(kernel, source, target, folder)
        except BuildError as error:
            raise _in_file(error, problem.file.name) from error
        if not _has_reference(problem):
            _build_reference(source, target, folder / _REFERENCE)
        # The device code and its list of launches do not show how often the host repeats them.
        host = control_flow(source.text)
        return replace(code, hash=digest(code.hash, host)) if host else code

    def load(
        self, kernel: Kernel, inputs: Sequence["Tensor"], card: Card, folder: Path | None
    ) -> Launch:
        from kernwatch.backends.iree.runtime import load_module

        signature = file_problem(kernel).signature
        assert folder is not None and signature is not None
        tensors = (*signature.inputs, *signature.outputs)
        return load_module(folder, signature.function, inputs, tensors, card)


def cpu_build(folder: Path) -> Path | str:
    """The folder of the reference's module, or why there is none."""
    reference = folder / _REFERENCE
    if (reference / compiler.PACKED_MODULE_FILE).exists():
        return reference
    refusal = reference / _REFUSAL
    return refusal.read_text("utf-8") if refusal.exists() else "it was not built"


def _has_reference(problem: FileProblem) -> bool:
    script = problem.file.files.get(problem.file.script or "", b"")
    return bool(re.search(rb"^(def reference\(|reference *=)", script, re.MULTILINE))


def _build_reference(source: Source, target: str, folder: Path) -> None:
    """Never for this very CPU: a built folder moves, and a CPU's kernel must not check itself."""
    fast = target != "cpu" and platform.machine() == "x86_64"
    cpu = "x86-64-v3" if fast else "generic"
    flags = [flag.replace("=host", f"={cpu}") for flag in compiler.target_flags("cpu")]
    flags += [flag for flag in source.flags if flag.startswith("--iree-input-")]
    folder.mkdir()
    try:
        compiler.compile_mlir(source.text, flags, "cpu", folder)
    except BuildError as error:
        (folder / _REFUSAL).write_text(str(error), "utf-8")


def _in_file(error: BuildError, name: str) -> BuildError:
    """The compiler knows the file by another name."""
    place = re.search(rf"^{re.escape(compiler.SOURCE_FILE)}(:\d+):\d+: error", error.log, re.M)
    log = error.log.replace(compiler.SOURCE_FILE, name)
    if isinstance(error, specs.SpecError):
        return BuildError(str(error), log)
    return BuildError(f"{name}{place[1] if place else ''}: {error}", log)
