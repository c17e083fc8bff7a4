"""Forward convolution."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from kernwatch.model.device import Card
from kernwatch.ops.base import Launch
from kernwatch.ops.checking import Block
from kernwatch.ops.conv_base import ConvProblem

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True, kw_only=True)
class Conv(ConvProblem):
    """Forward convolution, in 2-D or 3-D.

    Each of `f` filters slides over `n` images that are padded with zeros. On each axis,
    out = (in + 2 · pad − dilation · (filter − 1) − 1) // stride + 1. FLOPs are
    2 · n · f · (c / groups), times filter · out for each axis. Bytes leave out the pixels that a
    stride skips, but a problem whose id has no `=` counts them, as iree-kernel-benchmark does.

    - `n`: the number of images.
    - `h_in`, `w_in`: the image's height and width. `w_in` defaults to `h_in`.
    - `c`: the image's channels.
    - `kh`, `kw`: the filter's height and width. `kw` defaults to `kh`.
    - `f`: the number of filters, and so the result's channels.
    - `groups`: it divides `c` and `f`, and each filter reads only its group's channels. Depthwise
      is `groups` = `c`, with the channel multiplier `f` / `c`.
    - `stride`, `pad`, `dilation`: along the height. `pad` is added on each side.
    - `stride_w`, `pad_w`, `dilation_w`: along the width; by default, as along the height. Where
      the filter's size is 1, so is the dilation.
    - `d_in`: the image's depth, or 0 for 2-D.
    - `kd`, `stride_d`, `pad_d`, `dilation_d`: along the depth, in 3-D only; by default, as along
      the height.
    - `layout`: the image's (`nhwc`, `nchw` or `chwn`) and the filter's (`hwcf`, `fchw`, `fhwc` or
      `chwf`), joined by `_`. torch's `channels_last` is `nhwc_fhwc`. In 3-D, the depth comes just
      before the height.
    - `out_layout`: the result's layout; by default, the image's.
    - `dtype`: the inputs' type.
    - `out_dtype`: the output's type; by default f32, or i32 for i8.

    torch runs `conv2d` or `conv3d`, on cuDNN, MIOpen or oneDNN. A result's note says if it takes a
    kernel of its own, or if the time includes a repack or a conversion.
    """

    op = "conv"
    display_heading = "Convolution"
    key_param = "h_in"
    input_names = ("image", "filter")
    roles = (0, 1, 2)

    @property
    def terms(self) -> int:
        return math.prod(self.torch_shape(1)[1:])

    @property
    def _nonzero_terms(self) -> int:
        return self.c // self.groups * math.prod(min(a.window, a.size) for a in self.axes)

    def reference_blocks(
        self, inputs: Sequence[Tensor], outputs: Sequence[Tensor]
    ) -> Iterator[Block]:
        """Each pixel is its patch of the image times the filters. No library's conv is used."""
        image, got = self._view(inputs[0], 0, "nhwc"), self._view(outputs[0], 2, "nhwc")
        weights = self._view(inputs[1], 1, "fhwc").reshape(self.groups, -1, self.terms).mT
        return self._pixel_blocks(image, [axis.taps for axis in self.axes], weights, got)

    def torch_call(self, inputs: Sequence[Tensor], card: Card) -> Launch:
        from torch.nn import functional

        image, filters = self._torch_inputs(inputs)
        _, notes = self._torch_plan([image, filters], card)
        convolve = functional.conv3d if self.d_in else functional.conv2d
        settings = (*self._torch_settings[:3], self.groups)
        return self._torch_launch(lambda: convolve(image, filters, None, *settings), notes)
