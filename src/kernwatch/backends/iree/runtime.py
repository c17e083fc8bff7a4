"""Running an IREE module on torch's tensors, without copying them. Imported in workers only."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import iree.runtime as rt
import torch
from torch import Tensor

from kernwatch.backends import Launch, Unsupported
from kernwatch.backends.iree import IreeBackend, why_not_timed
from kernwatch.backends.iree.device import open_device, open_module
from kernwatch.model.device import Card
from kernwatch.model.dtypes import ELEMENTS
from kernwatch.model.problem import TensorSpec


def load_module(
    folder: Path,
    function: str,
    arguments: Sequence[Tensor],
    signature: Sequence[TensorSpec],
    card: Card,
) -> Launch:
    """`signature` describes each argument and then each result. A call waits for its work."""
    if reason := why_not_timed(IreeBackend().runtime_versions()["iree-runtime"], card):
        raise Unsupported(reason)
    _, device = open_device(card)
    context, module = open_module(folder, card)
    entry = module.lookup_function(function)
    inputs = rt.VmVariantList(len(arguments))
    for tensor, (shape, dtype) in zip(arguments, signature[: len(arguments)], strict=True):
        element_type = getattr(rt.HalElementType, ELEMENTS[dtype].iree_name, None)
        if element_type is None:
            raise Unsupported(f"this release of IREE's Python runtime has no {dtype}")
        inputs.push_ref(rt.HalBufferView(_share(device, tensor), list(shape), element_type))

    results = signature[len(arguments) :]

    def call() -> Any:
        outputs = rt.VmVariantList(len(results))
        context.invoke(entry, inputs, outputs)
        return outputs

    copies = [_OutputCopy(device, result, card) for result in results]

    def output(outputs: Any) -> Tensor | list[Tensor]:
        tensors = [
            copy.of(outputs.get_as_object(at, rt.HalBufferView).get_buffer())
            for at, copy in enumerate(copies)
        ]
        return tensors if len(tensors) > 1 else tensors[0]

    return Launch(call, output)


class _OutputCopy:
    """Not every driver can export a buffer from its own pool. Each copy replaces the last."""

    def __init__(self, device: Any, spec: TensorSpec, card: Card) -> None:
        self._device, self._card, self._spec = device, card, spec
        self._size = -1

    def of(self, source: Any) -> Tensor:
        if self._card.vendor != "cpu":
            # torch's queued work may still use this memory, and IREE has its own stream.
            torch.cuda.synchronize(self._card.index)
        if (size := source.byte_length()) != self._size:
            self._allocate(size)
        if self._shared is None:
            view = rt.HalBufferView(source, [size], rt.HalElementType.UINT_8)
            on_host = rt.DeviceArray(self._device, view).to_host()
            self._raw.copy_(torch.from_numpy(on_host.copy()))
        else:
            done = self._device.create_semaphore(0)
            self._device.queue_copy(source, self._shared, [], [(done, 1)])
            done.wait(1)
        return self._values

    def _allocate(self, size: int) -> None:
        element = ELEMENTS[self._spec.dtype]
        self._size = size
        self._raw = torch.empty(size, dtype=torch.uint8, device=self._card.torch_device)
        used = self._raw[: math.prod(self._spec.shape) * element.bytes]
        self._values = used.view(getattr(torch, element.torch_name))
        # Older releases refuse to copy into torch's memory, and go by way of the host's.
        self._shared = _share(self._device, self._raw) if _takes_access(self._device) else None


def _takes_access(device: Any) -> bool:
    """From release 3.14, torch's memory can be shared as the target of a copy."""
    return "memory_access" in device.from_dlpack_capsule.__doc__


def _share(device: Any, tensor: Tensor) -> Any:
    """As plain bytes, since DLPack and IREE do not agree on every element type."""
    capsule = torch.utils.dlpack.to_dlpack(tensor.view(-1).view(torch.uint8))  # type: ignore[attr-defined]
    access = {"memory_access": rt.MemoryAccess.ALL} if _takes_access(device) else {}
    return device.from_dlpack_capsule(capsule, **access).get_buffer()
