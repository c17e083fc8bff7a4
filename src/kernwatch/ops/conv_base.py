"""What the three directions of a convolution share: parameters, layouts and most of the check."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

from kernwatch.errors import InputError
from kernwatch.model.device import Card
from kernwatch.model.dtypes import DTYPES, FP8, accumulator_of, is_integer
from kernwatch.model.problem import Param, TensorSpec
from kernwatch.ops import checking
from kernwatch.ops.base import Launch, Unsupported, match_stem, param, require_input_type
from kernwatch.ops.checking import Block, tiles
from kernwatch.ops.products import SPLIT_ERROR, SumOfProducts

if TYPE_CHECKING:
    from torch import Tensor

IMAGE_LAYOUTS = ("nhwc", "nchw", "chwn")
FILTER_LAYOUTS = ("hwcf", "fchw", "fhwc", "chwf")
ALL_LAYOUTS = tuple(f"{image}_{own}" for image in IMAGE_LAYOUTS for own in FILTER_LAYOUTS)
# Those that an id's stem spells, by the image's layout alone.
LAYOUTS = ("nhwc_hwcf", "nchw_fchw")
_LARGEST_COUNTED_FILTER = 1024


class ConvAxis(NamedTuple):
    """Depth, height or width."""

    name: str
    size: int
    window: int
    stride: int
    pad: int
    dilation: int

    @property
    def span(self) -> int:
        """Of the dilated filter."""
        return self.dilation * (self.window - 1) + 1

    @property
    def out(self) -> int:
        return (self.size + 2 * self.pad - self.span) // self.stride + 1

    @property
    def taps(self) -> Taps:
        """Where the forward direction reads the image."""
        return Taps(self.stride, range(-self.pad, self.span - self.pad, self.dilation))

    @property
    def reached(self) -> int:
        """The pixels that are ever under the filter. A stride may skip the others."""
        if self.window > _LARGEST_COUNTED_FILTER:
            return self.size
        count, ends = 0, dict[int, int]()
        for offset in self.taps.offsets:
            # Positions that are a stride apart read one grid of pixels, in stretches that overlap.
            first, grid = divmod(offset, self.stride)
            start = max(first, ends.get(grid, 0))
            ends[grid] = max(start, min(first + self.out, -((grid - self.size) // self.stride)))
            count += ends[grid] - start
        return count


class Taps(NamedTuple):
    """Along one axis, pixel i reads the positions i · step + offset."""

    step: int
    offsets: Sequence[int]


@dataclass(frozen=True, kw_only=True)
class ConvProblem(SumOfProducts):
    """Its parameters always describe the forward convolution, which has three tensors.

    They are numbered 0 for the image, 1 for the filter and 2 for the result. Each direction
    computes one of them, or its gradient, from the other two.
    """

    family = "conv"
    example: ClassVar[Mapping[str, Param]] = {"h_in": 18, "c": 32, "kh": 3, "f": 32}
    stem_params = (
        *("n", "h_in", "w_in", "c", "kh", "kw", "f", "stride", "pad"),
        *("layout", "dtype", "out_dtype"),
    )
    # The numbers of its two inputs and of its output.
    roles: ClassVar[tuple[int, int, int]]

    n: int = param(1, tiled=True)
    h_in: int
    w_in: int = param(lambda conv: conv.h_in)
    c: int = param(tiled=True)
    kh: int
    kw: int = param(lambda conv: conv.kh)
    f: int = param(tiled=True)
    stride: int = 1
    pad: int = 0
    layout: str = param(LAYOUTS[0], choices=ALL_LAYOUTS)
    dtype: str = "f16"
    out_dtype: str = param(lambda conv: conv.acc_dtype, choices=DTYPES)
    groups: int = 1
    dilation: int = 1
    stride_w: int = param(lambda conv: conv.stride)
    pad_w: int = param(lambda conv: conv.pad, minimum=0)
    dilation_w: int = param(lambda conv: conv.dilation if conv.kw > 1 else 1)
    d_in: int = 0
    kd: int = param(lambda conv: conv.kh if conv.d_in else 1)
    stride_d: int = param(lambda conv: conv.stride if conv.d_in else 1)
    pad_d: int = param(lambda conv: conv.pad if conv.d_in else 0, minimum=0)
    dilation_d: int = param(lambda conv: conv.dilation if conv.kd > 1 else 1)
    out_layout: str = param(lambda conv: conv.layout[:4], choices=IMAGE_LAYOUTS)

    def validate(self) -> None:
        require_input_type(self.dtype)
        if self.c % self.groups or self.f % self.groups:
            raise InputError(f"groups is {self.groups}, and must divide both c and f.")
        if not self.d_in and (self.kd, self.stride_d, self.pad_d, self.dilation_d) != (1, 1, 0, 1):
            raise InputError("kd, stride_d, pad_d and dilation_d are for 3-D; give d_in too.")
        if (self.d_in, self.kd, self.pad_d) == (1, 1, 0):
            raise InputError("With d_in and kd of 1 this is a 2-D convolution; leave them out.")
        for axis in self.axes:
            if axis.window == 1 and axis.dilation > 1:
                name = f"dilation_{axis.name}".removesuffix("_h")
                raise InputError(f"{name} has no effect where k{axis.name} is 1; leave it out.")
        if any(axis.out < 1 for axis in self.axes):
            spans, sizes = ("x".join(map(str, self.per_axis(name))) for name in ("span", "size"))
            pads = " and ".join(map(str, dict.fromkeys(self.per_axis("pad"))))
            dilated = " dilated" * (max(self.per_axis("dilation")) > 1)
            raise InputError(
                f"A {spans}{dilated} filter does not fit a {sizes} image with pad {pads}; enlarge "
                "the image or the padding."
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
    def named_params(self) -> dict[str, Param]:
        """Also a layout that the stem cannot spell, so that no backend takes it for one it can."""
        named = super().named_params
        return named if self.layout in LAYOUTS else {"layout": self.layout, **named}

    @property
    def acc_dtype(self) -> str:  # type: ignore[override]
        return accumulator_of(self.dtype)

    @property
    def channels_last(self) -> bool:
        return self.layout.startswith("nhwc")

    @cached_property
    def axes(self) -> tuple[ConvAxis, ...]:
        depth = ConvAxis("d", self.d_in, self.kd, self.stride_d, self.pad_d, self.dilation_d)
        height = ConvAxis("h", self.h_in, self.kh, self.stride, self.pad, self.dilation)
        width = ConvAxis("w", self.w_in, self.kw, self.stride_w, self.pad_w, self.dilation_w)
        return (depth, height, width) if self.d_in else (height, width)

    def per_axis(self, name: str) -> list[int]:
        return [getattr(axis, name) for axis in self.axes]

    @property
    def h_out(self) -> int:
        return self.axes[-2].out

    @property
    def w_out(self) -> int:
        return self.axes[-1].out

    @property
    def layouts(self) -> tuple[str, ...]:
        """Of the three tensors, as in 2-D."""
        return *self.layout.split("_"), self.out_layout

    def order(self, role: int, layout: str | None = None) -> list[int]:
        """A tensor's axes as they are stored, each by its place in torch's NCHW or FCHW order."""
        rank = 2 + len(self.axes)
        places = {"n": [0], "f": [0], "c": [1], "h": range(2, rank - 1), "w": [rank - 1]}
        return [at for letter in layout or self.layouts[role] for at in places[letter]]

    def torch_shape(self, role: int) -> tuple[int, ...]:
        first = (self.n, self.c), (self.f, self.c // self.groups), (self.n, self.f)
        return *first[role], *self.per_axis(("size", "window", "out")[role])

    @cached_property
    def _specs(self) -> tuple[TensorSpec, ...]:
        specs = []
        for role, dtype in zip(self.roles, (self.dtype, self.dtype, self.out_dtype), strict=True):
            shape = self.torch_shape(role)
            specs.append(TensorSpec(tuple(shape[at] for at in self.order(role)), dtype))
        return tuple(specs)

    @property
    def inputs(self) -> tuple[TensorSpec, ...]:
        return self._specs[:2]

    @property
    def output(self) -> TensorSpec:
        return self._specs[2]

    @cached_property
    def flops(self) -> int:
        """The same in every direction."""
        return 2 * math.prod(self.torch_shape(2)) * math.prod(self.torch_shape(1)[1:])

    @cached_property
    def bytes(self) -> int:
        # A plain forward problem counts as iree-kernel-benchmark does, so that both agree on it.
        if self.roles[2] == 0 or not (self.named_params or self.roles[2] == 1):
            return super().bytes
        whole, read = (
            TensorSpec((self.n, self.c, *self.per_axis(name)), self.dtype).bytes
            for name in ("size", "reached")
        )
        return super().bytes - whole + read

    def _view(self, tensor: Tensor, role: int, layout: str) -> Tensor:
        """With its last axes in the order of `layout`."""
        stored = self.order(role)
        first = tensor.dim() - len(stored)
        wanted = (first + stored.index(at) for at in self.order(role, layout))
        return tensor.permute(*range(first), *wanted)

    # The check.

    @property
    def _spread(self) -> float:
        """Smaller for sums so long that they could overflow f16."""
        return min(super()._spread, float((2**24 / self.terms) ** 0.25))

    @property
    def _transform_error(self) -> float:
        """Winograd convolutions round their transformed inputs."""
        return 0.0 if self.dtype in FP8 else max(4 * DTYPES[self.dtype].roundoff, 1e-4)

    @property
    def _narrow_sums(self) -> int:
        """How many partial sums a library may add up in a 16-bit result."""
        return 0

    @property
    def _nonzero_terms(self) -> int:
        """The most in a sum that are not on the padding."""
        return self.terms

    def _widened(self, block: Block) -> Block:
        """With at least the slack of a sum of typical size.

        Winograd and FFT spread errors over neighbours, even to values that are exactly zero.
        """
        if is_integer(self.dtype):
            return replace(block, slack=block.slack.clamp(min=0.5))
        # torch's result has the inputs' type before it is converted.
        narrow = [DTYPES[own].roundoff for own in {self.dtype, self.out_dtype} & {"f16", "bf16"}]
        roundoff = max(narrow, default=0) * math.sqrt(self._narrow_sums)
        typical = math.sqrt(self._nonzero_terms) * self._spread**2
        least = (self.tolerance + SPLIT_ERROR * roundoff) * typical
        relative = max(block.relative_slack, roundoff / 2)
        return replace(block, slack=block.slack.clamp(min=least), relative_slack=relative)

    def _patches(self, source: Tensor, pixels: Sequence[slice], taps: Sequence[Taps]) -> Tensor:
        """What some pixels read of an NHWC tensor, with zeros outside it: group × pixel × term."""
        import torch

        rank, indices, outside = len(taps), [], source.new_zeros((), dtype=torch.bool)
        for at, (part, (step, offsets)) in enumerate(zip(pixels[1:], taps, strict=True)):
            starts = torch.arange(part.start, part.stop, device=source.device) * step
            shape = [1] * 2 * rank
            shape[at], shape[rank + at] = len(starts), len(offsets)
            wanted = (starts[:, None] + starts.new_tensor(offsets)).view(shape)
            indices.append(wanted.clamp(0, source.shape[1 + at] - 1))
            outside = outside | (indices[-1] != wanted)
        # torch cannot index fp8 on every device.
        bits = source.view(torch.int8) if source.element_size() == 1 else source
        place: list[slice | Tensor] = [pixels[0], *indices]
        patches = bits[tuple(place)].masked_fill_(outside[..., None], 0)
        grouped: Tensor = patches.unflatten(-1, (self.groups, -1)).movedim(-2, 0)
        return grouped.flatten(1, 1 + rank).flatten(2).view(source.dtype)

    def _pixel_blocks(
        self, source: Tensor, taps: Sequence[Taps], weights: Tensor, got: Tensor
    ) -> Iterator[Block]:
        """Each NHWC pixel is its patch of `source` times `weights`, group × term × channel."""
        limit = checking.CHUNK // (self.groups * max(weights.shape[1:]))
        for pixels in tiles(got.shape[1:-1], limit):
            part = got[:, *pixels].unflatten(-1, (self.groups, -1)).movedim(-2, 1)
            yield self._widened(self._product(self._patches(source, pixels, taps), weights, part))

    # torch.

    def _torch_inputs(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        """Views in torch's order of axes."""
        if self.dtype in ("i8", *FP8):
            raise Unsupported(f"torch has no {self.dtype} convolution")
        return [self._view(x, role, "nchw") for x, role in zip(inputs, self.roles, strict=False)]

    @property
    def _torch_settings(self) -> tuple[Any, ...]:
        """The last arguments of `aten.convolution`."""
        settings = map(self.per_axis, ("stride", "pad", "dilation"))
        return *settings, False, [0] * len(self.axes), self.groups

    def _torch_plan(self, inputs: Sequence[Tensor], card: Card) -> tuple[Tensor, list[str]]:
        """An empty output in the format that torch computes in, and notes on what the time covers.

        `inputs` are those of `_torch_inputs`.
        """
        import torch

        role = self.roles[2]
        blank = self._view(inputs[0].new_empty(self.output.shape), role, "nchw")
        tensors = dict(zip(self.roles, (*inputs, blank), strict=True))
        backend = torch._C._select_conv_backend(tensors[0], tensors[1], None, *self._torch_settings)
        memory_format = torch._C._conv_determine_backend_memory_format(
            tensors[0], tensors[1], backend
        )
        name, notes = str(backend).rpartition(".")[2], []
        if name.startswith("Slow") and card.vendor != "cpu":
            raise Unsupported(f"torch has only its slow fallback {name} for this convolution")
        if not name.startswith(("Cudnn", "Miopen", "Mkldnn")):
            notes.append(f"runs torch's own kernel {name}, not the vendor's library")
        for (own, tensor), word in zip(tensors.items(), (*self.input_names, "result"), strict=True):
            if not tensor.is_contiguous(memory_format=memory_format):
                notes.append(f"includes repacking the {self.layouts[own]} {word}")
        return blank.contiguous(memory_format=memory_format), notes

    def _torch_launch(self, call: Callable[[], Tensor], notes: Sequence[str]) -> Launch:
        """`call` gives its result in torch's order of axes."""
        if self.layouts == ("nchw", "fchw", "nchw"):
            return self._converted(call, self.dtype, notes)
        order = self.order(self.roles[2])
        return self._converted(lambda: call().permute(order).contiguous(), self.dtype, notes)
