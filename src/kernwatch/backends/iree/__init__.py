"""IREE: linalg MLIR compiled for llvm-cpu, CUDA or HIP."""

import gzip
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, ClassVar

from kernwatch.backends import Backend, BuildError, Code, Launch, Source, Unsupported
from kernwatch.backends.iree import compiler, lowerings, specs, tuning
from kernwatch.model.device import Card
from kernwatch.model.kernel import Kernel
from kernwatch.ops import sort_ops
from kernwatch.ops.files import FileProblem

if TYPE_CHECKING:
    from torch import Tensor


def why_not_timed(runtime_version: str, card: Card) -> str | None:
    """The leak was fixed late in January 2025, among the nightlies that led to 3.2.0."""
    if card.vendor == "amd" and re.match(r"(2\.9|3\.[01])\.|3\.2\.0rc202501", runtime_version):
        return (
            f"IREE's runtime {runtime_version} never frees a call's output on HIP, so timing would "
            "fill the card; use IREE 3.2.0 or later"
        )
    return None


class IreeBackend(Backend):
    ops: ClassVar[Sequence[str]] = sort_ops(lowerings.BY_OP)
    op_params: ClassVar[Mapping[str, Sequence[str]]] = {
        op: own.params for op, own in lowerings.BY_OP.items()
    }
    variant_keys: ClassVar[Sequence[str]] = (*tuning.KEYS, "form", "spec", "flags")
    module = "iree.runtime"
    on_torch_stream = False
    preloader = "kernwatch.backends.iree.device:Preloader"

    def compiler_versions(self) -> dict[str, str]:
        return compiler.compiler_versions()

    def runtime_versions(self) -> dict[str, str]:
        return compiler.runtime_versions()

    def source(self, kernel: Kernel, target: str) -> Source:
        if tuning.is_tuned(kernel):
            return specs.with_spec(tuning.source(kernel, target), kernel)
        text = lowerings.text_for_compiler(kernel)
        source = Source(text, [*compiler.target_flags(target), *kernel.flags])
        return specs.with_spec(source, kernel)

    def compile(self, kernel: Kernel, source: Source, target: str, folder: Path) -> Code:
        prepared = specs.prepared(source, kernel, folder)
        try:
            return tuning.compile_checked(kernel, prepared, target, folder)
        except BuildError as error:
            # A release that is older than an op has no fault. A user's file may misspell one.
            op = compiler.unknown_op(str(error))
            if op and op in source.text and not isinstance(kernel.problem, FileProblem):
                raise Unsupported(f"this IREE compiler has no {op}") from error
            raise

    def load(
        self, kernel: Kernel, inputs: Sequence["Tensor"], card: Card, folder: Path | None
    ) -> Launch:
        from kernwatch.backends.iree.runtime import load_module

        assert folder is not None
        return load_module(folder, "main", inputs, lowerings.lower(kernel).signature, card)

    def export(self, folder: Path) -> None:
        """So that `iree-run-module` can run it too."""
        if (packed := folder / compiler.PACKED_MODULE_FILE).exists():
            (folder / compiler.MODULE_FILE).write_bytes(gzip.decompress(packed.read_bytes()))
            packed.unlink()

    def release(self, card: Card) -> None:
        # The HIP allocator keeps every size that it has served, which over a night fills the card.
        from kernwatch.backends.iree.device import open_device

        if card.vendor != "cpu":
            open_device(card)[1].allocator.trim()
