"""The vendors' GEMM libraries as separate series, through torch, each in its own process."""

import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, ClassVar

from kernwatch.backends import Launch, Unsupported
from kernwatch.backends.torch import ThroughTorch
from kernwatch.model.device import Card
from kernwatch.model.dtypes import FP8
from kernwatch.model.kernel import Kernel
from kernwatch.ops import Gemm

if TYPE_CHECKING:
    from torch import Tensor


class _Blas(ThroughTorch):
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
