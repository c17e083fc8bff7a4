"""The two gradients of a convolution."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from kernwatch.model.device import Card
from kernwatch.model.dtypes import is_integer
from kernwatch.ops import checking
from kernwatch.ops.base import Launch
from kernwatch.ops.checking import Block, tiles
from kernwatch.ops.conv_base import ConvAxis, ConvProblem, Taps

if TYPE_CHECKING:
    from torch import Tensor

# Libraries split sums this long, so the truncation of their matrix units stops adding up.
_LONGEST_UNSPLIT_SUM = 2**20
# bf16 has too few bits for more, and allowing for them would let faults pass.
_MOST_BF16_SUMS = 128


class _Gradient(ConvProblem):
    key_param = None

    def torch_call(self, inputs: Sequence[Tensor], card: Card) -> Launch:
        import torch

        gradient, other = self._torch_inputs(inputs)
        # torch reads only the shape and format of `blank`. `torch.nn.grad` passes a broadcast
        # tensor in its place, which has no format and may be copied in each call.
        blank, notes = self._torch_plan([gradient, other], card)
        role = self.roles[2]
        image, filters = (other, blank) if role else (blank, other)
        wanted = [role == 0, role == 1, False]
        arguments = (gradient, image, filters, None, *self._torch_settings, wanted)
        backward = torch.ops.aten.convolution_backward.default
        return self._torch_launch(lambda: backward(*arguments)[role], notes)


@dataclass(frozen=True, kw_only=True)
class ConvBackwardData(_Gradient):
    """The gradient of a convolution's image, which is also a transposed convolution.

    It is computed from the gradient of the result and from the filter. FLOPs are those of the
    forward convolution: the zeros that a stride leaves between values do not count.

    - The parameters of `conv`, which describe the forward convolution. So `out_layout` is that of
      the gradient that comes in, and `out_dtype` is the type of the image's gradient.

    torch runs `aten.convolution_backward`, for this gradient alone.
    """

    op = "conv_backward_data"
    display_name = "backward-data conv"
    display_heading = "Convolution, backward data"
    input_names = ("gradient", "filter")
    roles = (2, 1, 0)

    @property
    def terms(self) -> int:
        """At most: with a stride, a pixel is under only some positions of the filter."""
        taps = (-(-a.window * math.gcd(a.stride, a.dilation) // a.stride) for a in self.axes)
        return self.f // self.groups * math.prod(map(min, taps, self.per_axis("out")))

    @property
    def _narrow_sums(self) -> int:
        """col2im adds one for each position of the filter, and split-K up to 16."""
        positions = min(self.terms * self.groups // self.f, _MOST_BF16_SUMS)
        return max(positions, min(16, self.terms // 32))

    def reference_blocks(
        self, inputs: Sequence[Tensor], outputs: Sequence[Tensor]
    ) -> Iterator[Block]:
        """Pixels that are a stride apart are under the same positions of the filter."""
        gradient, got = self._view(inputs[0], 2, "nhwc"), self._view(outputs[0], 0, "nhwc")
        filters = self._view(inputs[1], 1, "fhwc").unflatten(0, (self.groups, -1)).movedim(1, -2)
        for phase in itertools.product(*map(_phases, self.axes)):
            pixels, positions, taps = zip(*phase, strict=True)
            weights = filters[:, *positions].flatten(1, -2)
            yield from self._pixel_blocks(gradient, taps, weights, got[:, :, *pixels])


def _phases(axis: ConvAxis) -> Iterator[tuple[slice, slice, Taps]]:
    """Pixels of the image, the filter's positions that reach them, and the gradients they read."""
    step = axis.stride // math.gcd(axis.stride, axis.dilation)
    for first in range(min(axis.stride, axis.size)):
        distances = [first - offset for offset in axis.taps.offsets]
        reaching = [at for at, distance in enumerate(distances) if distance % axis.stride == 0]
        # Pixels that none reaches read from beyond the gradient's end, and so are zero.
        offsets = [distances[at] // axis.stride for at in reaching] or [axis.out]
        positions = slice(reaching[0], None, step) if reaching else slice(1)
        yield slice(first, None, axis.stride), positions, Taps(1, offsets)


@dataclass(frozen=True, kw_only=True)
class ConvBackwardWeights(_Gradient):
    """The gradient of a convolution's filter.

    It is computed from the gradient of the result and from the image, as a sum over every pixel of
    the batch. FLOPs are those of the forward convolution. Bytes leave out the pixels that a stride
    skips.

    - The parameters of `conv`, which describe the forward convolution. So `out_layout` is that of
      the gradient that comes in, and `out_dtype` is the type of the filter's gradient.

    torch runs `aten.convolution_backward`, for this gradient alone.
    """

    op = "conv_backward_weights"
    display_name = "backward-weights conv"
    display_heading = "Convolution, backward weights"
    input_names = ("gradient", "image")
    roles = (2, 0, 1)

    @property
    def terms(self) -> int:
        return self.n * math.prod(self.per_axis("out"))

    def make_inputs(self, device: str, seed: int) -> list[Tensor]:
        """In a large batch the first and last image weigh more, or either could be lost unseen."""
        inputs = super().make_inputs(device, seed)
        if self.n > 64 and not is_integer(self.dtype):
            ends = self._view(inputs[0], 2, "nhwc")[:: self.n - 1]
            ends.copy_(ends.float() * math.sqrt(self.n / 64))
        return inputs

    @property
    def tolerance(self) -> float:
        """Were it to keep growing with the sum, a large batch could lose an image unnoticed."""
        return super().tolerance - 2**-25 * max(0, self.terms - _LONGEST_UNSPLIT_SUM)

    @property
    def _narrow_sums(self) -> int:
        """Split-K with atomics, or one for each image."""
        most = _MOST_BF16_SUMS if "bf16" in (self.dtype, self.out_dtype) else 1024
        return min(most, max(self.n, self.terms // 32))

    def reference_blocks(
        self, inputs: Sequence[Tensor], outputs: Sequence[Tensor]
    ) -> Iterator[Block]:
        """Each filter is the sum of the image's patches, weighted by their pixels' gradients."""
        import torch

        gradient = self._view(inputs[0], 2, "nhwc").unflatten(-1, (self.groups, -1))
        image, taps = self._view(inputs[1], 0, "nhwc"), [axis.taps for axis in self.axes]
        got = self._view(outputs[0], 1, "fhwc").unflatten(1, (self.groups, -1))
        patch = self.groups * math.prod(got.shape[3:])
        for (filters,) in tiles([got.shape[2]], checking.CHUNK // patch):
            part = got[:, :, filters]
            expected = part.new_zeros(part.shape[1:], dtype=torch.float64)
            for pixels in tiles(gradient.shape[:-2], checking.CHUNK // max(patch, self.f)):
                left = gradient[*pixels, :, filters].double().flatten(0, -3).movedim(0, 2)
                expected.flatten(2).baddbmm_(left, self._patches(image, pixels, taps).double())
            yield self._widened(Block(part, expected, expected.new_zeros(())))
