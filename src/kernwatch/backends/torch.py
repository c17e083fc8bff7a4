"""Each op's `torch_call`: as a user of torch gets it, or on one of the vendors' GEMM libraries.

torch gets the same tensors as every backend and must give the same result type. Where it needs a
copy or a conversion for that, the time includes it and the result's note says so.
"""

import os
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, ClassVar

from kernwatch.backends import Backend, Launch, Unsupported
from kernwatch.model.device import Card
from kernwatch.model.dtypes import FP8
from kernwatch.model.kernel import Kernel
from kernwatch.ops import Gemm, Problem, built_in_ops, get_op

if TYPE_CHECKING:
    from torch import Tensor


class ThroughTorch(Backend):
    """Runs the `torch_call` of the ops that it lists."""

    def environment(self, target: str) -> dict[str, str]:
        # TunableOp would pick other kernels from night to night.
        return {
            "PYTORCH_TUNABLEOP_ENABLED": "0",
            "PYTORCH_MIOPEN_SUGGEST_NHWC": "1",
            # Without this, ROCm's grouped GEMM is a loop over the experts.
            "ROCM_ALLOW_GROUP_GEMM_CK": "1",
        }

    def runtime_versions(self) -> dict[str, str]:
        import torch

        versions = {"torch": str(torch.__version__)}
        if torch.version.hip:
            versions["hip"] = torch.version.hip
            versions["miopen-find-mode"] = os.environ.get("MIOPEN_FIND_MODE", "DYNAMIC_HYBRID")
        elif torch.version.cuda:
            versions["cuda"] = torch.version.cuda
        if convolutions := torch.backends.cudnn.version():
            versions["miopen" if torch.version.hip else "cudnn"] = str(convolutions)
        return versions

    def versions_prove_code(self, problem: Problem) -> bool:
        """A plug-in's `torch_call` can change while torch's version stays."""
        return self.is_library and problem.op in built_in_ops()

    def load(
        self, kernel: Kernel, inputs: Sequence["Tensor"], card: Card, folder: Path | None
    ) -> Launch:
        return torch_launch(kernel.problem, inputs, card, **kernel.params)


class TorchBackend(ThroughTorch):
    variant_keys = sorted({key for op in built_in_ops().values() for key in op.torch_variant_keys})
    is_library = True
    slow_imports = ("torch.nn.attention.bias",)

    def has_op(self, op: str) -> bool:
        return get_op(op).defines("torch_call")

    def unhandled_params(self, problem: Problem) -> list[str]:
        """None, since the call is the op's own."""
        return []


def torch_launch(
    problem: Problem, inputs: Sequence["Tensor"], card: Card, **settings: str
) -> Launch:
    import torch

    for key in settings.keys() - set(problem.torch_variant_keys):
        takers = [name for name, op in built_in_ops().items() if key in op.torch_variant_keys]
        raise Unsupported(f"the variant key {key} is for {' and '.join(takers)} only")
    # A problem's types are binding: no tf32 for f32, and no 16-bit partial sums for an f32 sum.
    torch.backends.cuda.matmul.allow_tf32 = False
    torch.backends.cudnn.allow_tf32 = False
    torch.backends.cuda.matmul.allow_fp16_reduced_precision_reduction = False
    torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction = False
    return problem.torch_call(inputs, card, **settings)


class _Blas(ThroughTorch):
    """A vendor's GEMM library as a series of its own, in its own process."""

    ops = ("gemm",)
    # torch's name for the library: on ROCm "cublas" is rocBLAS and "cublaslt" hipBLASLt.
    library: ClassVar[str]

    def environment(self, target: str) -> dict[str, str]:
        variables = super().environment(target)
        if self.library == "cublas":
            # rocBLAS and torch's addmm would each forward to the Lt library. All are read once.
            variables |= {
                "ROCBLAS_USE_HIPBLASLT": "0",
                "DISABLE_ADDMM_CUDA_LT": "1",
                "DISABLE_ADDMM_HIP_LT": "1",
            }
        return variables

    def load(
        self, kernel: Kernel, inputs: Sequence["Tensor"], card: Card, folder: Path | None
    ) -> Launch:
        import torch

        problem = kernel.problem
        assert isinstance(problem, Gemm)
        if self.library == "cublas" and problem.dtype in ("i8", *FP8):
            raise Unsupported(f"torch runs {problem.dtype} GEMMs through the Lt library only")
        torch.backends.cuda.preferred_blas_library(self.library)
        # torch only warns when it cannot honour the choice, and would then time the other one.
        if not str(torch.backends.cuda.preferred_blas_library()).lower().endswith(self.library):
            raise Unsupported(f"this torch cannot select {kernel.backend} on {card.target}")
        launch = super().load(kernel, inputs, card, folder)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            if self.library == "cublaslt":
                launch.call()
        if any("by calling cublas instead" in str(warning.message) for warning in caught):
            raise Unsupported(
                f"{kernel.backend} has no kernel for it; torch calls the other library"
            )
        return launch


class RocBlas(_Blas):
    vendors = ("amd",)
    library = "cublas"
    is_library = True


class HipBlasLt(_Blas):
    vendors = ("amd",)
    library = "cublaslt"
    is_library = True


class CuBlas(_Blas):
    vendors = ("nvidia",)
    library = "cublas"
    is_library = True


class CuBlasLt(_Blas):
    vendors = ("nvidia",)
    library = "cublaslt"
    is_library = True
