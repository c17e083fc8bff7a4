"""torch's own kernels, as a user of torch gets them."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, ClassVar

from kernwatch.backends.base import Backend, Launch
from kernwatch.model.device import Card
from kernwatch.model.kernel import Kernel

if TYPE_CHECKING:
    from torch import Tensor


class TorchBackend(Backend):
    variant_keys: ClassVar[Sequence[str]] = ("sdpa",)
    is_library = True

    def environment(self, target: str) -> dict[str, str]:
        # TunableOp would pick other kernels from night to night.
        return {"PYTORCH_TUNABLEOP_ENABLED": "0", "PYTORCH_MIOPEN_SUGGEST_NHWC": "1"}

    def runtime_versions(self) -> dict[str, str]:
        from kernwatch.backends.torch.ops import library_versions

        return library_versions()

    def load(
        self, kernel: Kernel, inputs: Sequence["Tensor"], card: Card, folder: Path | None
    ) -> Launch:
        from kernwatch.backends.torch.ops import launch

        return launch(kernel.problem, inputs, card, kernel.params.get("sdpa"))
