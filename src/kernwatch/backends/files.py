"""The backends of users' kernel files, which run under the names `torch`, `triton` and `iree`.

The harness gives such a backend the file's own inputs, and checks it against the file's reference.
"""

import sys
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from kernwatch.backends import Backend, Code, Launch, Source, Unsupported
from kernwatch.backends.packages import imported_versions, package_version
from kernwatch.backends.registry import get_backend, instantiate
from kernwatch.backends.triton import compiler as triton_compiler
from kernwatch.model.device import Card
from kernwatch.model.kernel import Kernel, digest
from kernwatch.ops.files import FileFault, FileProblem, function_of

if TYPE_CHECKING:
    from torch import Tensor

    from kernwatch.ops.files.script import Script


def backend_of(kernel: Kernel, built_in: Backend) -> Backend:
    """`built_in` is that of the kernel's backend's name."""
    if not isinstance(problem := kernel.problem, FileProblem):
        return built_in
    name = "iree.files:MlirFileBackend" if problem.file.is_mlir else "files:PythonFileBackend"
    return instantiate(f"kernwatch.backends.{name}")


def file_problem(kernel: Kernel) -> FileProblem:
    assert isinstance(kernel.problem, FileProblem)
    return kernel.problem


class PythonFileBackend(Backend):
    """A build is a copy of the files. For Triton it also has the code that a call would launch."""

    def source(self, kernel: Kernel, target: str) -> Source:
        file = file_problem(kernel).file
        versions = {}
        if file.backend == "triton":
            versions = {"torch": str(package_version("torch"))} | imported_versions(file)
        return Source(file.text, [function_of(kernel.variant)], file.files, versions)

    def compile(self, kernel: Kernel, source: Source, target: str, folder: Path) -> Code:
        problem = file_problem(kernel)
        root = problem.save(folder)
        if problem.file.backend != "triton":
            return Code(None, compile_s=0)
        from kernwatch.backends.triton.tracing import traced_code

        return traced_code(kernel, root, target, folder)

    def load(
        self, kernel: Kernel, inputs: Sequence["Tensor"], card: Card, folder: Path | None
    ) -> Launch:
        raise Unsupported("a Python file makes its own inputs, and runs as a `PythonKernel`")


class PythonKernel:
    """One variant of a script, on its inputs."""

    def __init__(self, script: "Script", variant: str, arguments: Sequence[Any]) -> None:
        self.script, self.variant = script, variant
        name = function_of(variant)
        if (function := script.function(name)) is None:
            raise script.fault(name, f"it has no function `{name}`.")
        self.call: Callable[[], Any] = partial(function, *arguments)

    def fault(self, what: str) -> FileFault:
        name = function_of(self.variant)
        return self.script.fault(name, f"`{name}` {what}")

    def device_code(self, call: Callable[[Any], object], target: str, built: Code) -> Code | None:
        """What a call really launches; None unless that is Triton's. `call` makes it."""
        if "triton" not in sys.modules or self.script.compiles_with_torch():
            return None
        from kernwatch.backends.triton.tracing import launched_code

        return launched_code(self, call, target, built)

    def stand_in(self, device_kernels: Sequence[str]) -> str:
        """For code that cannot be had: the Python, the versions, and the kernels' names."""
        return digest(self.script.code_of(self.variant), self.versions, device_kernels)

    @cached_property
    def versions(self) -> dict[str, str]:
        """Of all that it runs with here, which may not be what it was built with."""
        file = self.script.file
        versions = get_backend("torch").runtime_versions() | imported_versions(file)
        compiles = self.script.compiles_with_torch() and package_version("triton")
        if file.backend == "triton" or compiles:
            versions |= triton_compiler.compiler_versions()
        return versions
