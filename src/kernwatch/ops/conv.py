"""Forward 2-D convolution."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar

from kernwatch.errors import InputError
from kernwatch.model.device import Card
from kernwatch.model.dtypes import DTYPES, FP8, accumulator_of
from kernwatch.model.problem import Param, TensorSpec
from kernwatch.ops import checking
from kernwatch.ops.base import Launch, Unsupported, match_stem, param, require_input_type
from kernwatch.ops.checking import Block, tiles
from kernwatch.ops.products import SumOfProducts

if TYPE_CHECKING:
    from torch import Tensor

LAYOUTS = ("nhwc_hwcf", "nchw_fchw")


@dataclass(frozen=True, kw_only=True)
class Conv(SumOfProducts):
    """`n` images of h_in × w_in × c under `f` filters of kh × kw."""

    op = family = "conv"
    display_heading = "Convolution"
    example: ClassVar[Mapping[str, Param]] = {"h_in": 18, "c": 32, "kh": 3, "f": 32}
    key_param = "h_in"
    stem_params = (
        *("n", "h_in", "w_in", "c", "kh", "kw", "f", "stride", "pad"),
        *("layout", "dtype", "out_dtype"),
    )
    input_names = ("image", "filter")

    n: int = param(1, tiled=True)
    h_in: int
    w_in: int = param(lambda conv: conv.h_in)
    c: int = param(tiled=True)
    kh: int
    kw: int = param(lambda conv: conv.kh)
    f: int = param(tiled=True)
    stride: int = 1
    pad: int = 0
    layout: str = param(LAYOUTS[0], choices=LAYOUTS)
    dtype: str = "f16"
    out_dtype: str = param(lambda conv: conv.acc_dtype, choices=DTYPES)

    def validate(self) -> None:
        require_input_type(self.dtype)
        if self.h_out < 1 or self.w_out < 1:
            raise InputError(
                f"A {self.kh}x{self.kw} filter does not fit a {self.h_in}x{self.w_in} image with "
                f"pad {self.pad}; enlarge the image or the padding."
            )
        self._require_same_kind()

    @property
    def id_stem(self) -> str:
        return (
            f"{self.op}-{self.n}x{self.h_in}x{self.w_in}x{self.c}-{self.kh}x{self.kw}x{self.f}"
            f"-s{self.stride}p{self.pad}-{self.layout[:4]}-{self.dtype}-{self.out_dtype}"
        )

    @classmethod
    def parse_stem(cls, stem: str) -> dict[str, Any] | None:
        sizes = "<n>x<h_in>x<w_in>x<c>-<kh>x<kw>x<f>-s<stride>p<pad>"
        if values := match_stem(f"{cls.op}-{sizes}-[layout]-[dtype]-[out_dtype]", stem):
            values["layout"] = LAYOUTS[values["layout"] == "nchw"]
        return values

    @property
    def acc_dtype(self) -> str:  # type: ignore[override]
        return accumulator_of(self.dtype)

    @property
    def channels_last(self) -> bool:
        return self.layout == "nhwc_hwcf"

    @property
    def h_out(self) -> int:
        return (self.h_in + 2 * self.pad - self.kh) // self.stride + 1

    @property
    def w_out(self) -> int:
        return (self.w_in + 2 * self.pad - self.kw) // self.stride + 1

    def image_shape(self, height: int, width: int, channels: int) -> tuple[int, ...]:
        if self.channels_last:
            return self.n, height, width, channels
        return self.n, channels, height, width

    @property
    def inputs(self) -> tuple[TensorSpec, ...]:
        window = (self.kh, self.kw)
        filters = (*window, self.c, self.f) if self.channels_last else (self.f, self.c, *window)
        image = self.image_shape(self.h_in, self.w_in, self.c)
        return TensorSpec(image, self.dtype), TensorSpec(filters, self.dtype)

    @property
    def output(self) -> TensorSpec:
        return TensorSpec(self.image_shape(self.h_out, self.w_out, self.f), self.out_dtype)

    @property
    def terms(self) -> int:
        return self.c * self.kh * self.kw

    @property
    def _transform_error(self) -> float:
        """Winograd convolutions round their transformed inputs."""
        return 0.0 if self.dtype in FP8 else max(4 * DTYPES[self.dtype].roundoff, 1e-4)

    def reference_blocks(
        self, inputs: Sequence[Tensor], outputs: Sequence[Tensor]
    ) -> Iterator[Block]:
        """Each pixel is its patch of the image times the filters. No library's conv is used."""
        from torch.nn import functional

        (image, filters), (got,) = inputs, outputs
        if not self.channels_last:
            image, got = image.permute(0, 2, 3, 1), got.permute(0, 1, 3, 4, 2)
            filters = filters.permute(2, 3, 1, 0)
        weights = filters.reshape(1, -1, self.f)
        if self.pad:
            image = functional.pad(image, (0, 0, *[self.pad] * 4))
        windows = image.unfold(1, self.kh, self.stride).unfold(2, self.kw, self.stride)
        patches = windows.movedim(3, 5)
        for pixels in tiles(patches.shape[:3], checking.CHUNK // max(weights.shape)):
            left = patches[pixels].reshape(1, -1, weights.shape[1])
            yield self._product(left, weights, got[:, *pixels])

    def torch_call(self, inputs: Sequence[Tensor], card: Card) -> Launch:
        from torch.nn import functional

        if self.dtype in ("i8", *FP8):
            raise Unsupported(f"torch has no {self.dtype} convolution")
        image, filters = inputs
        notes = []
        if self.channels_last:
            image, filters = image.permute(0, 3, 1, 2), filters.permute(3, 2, 0, 1)
            notes.append("includes repacking the hwcf filter")

        def call() -> Tensor:
            result = functional.conv2d(image, filters, stride=self.stride, padding=self.pad)
            return result.permute(0, 2, 3, 1).contiguous() if self.channels_last else result

        return self._converted(call, self.dtype, notes)
