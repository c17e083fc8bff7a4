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

    def output(outputs: Any) -> Tensor | list[Tensor]:
        tensors = []
        for at, result in enumerate(results):
            raw = _copy_out(device, outputs.get_as_object(at, rt.HalBufferView).get_buffer(), card)
            element = ELEMENTS[result.dtype]
            values = raw[: math.prod(result.shape) * element.bytes]
            tensors.append(values.view(getattr(torch, element.torch_name)))
        return tensors if len(tensors) > 1 else tensors[0]

    return Launch(call, output)


def _copy_out(device: Any, source: Any, card: Card) -> Tensor:
    """As bytes, and as a copy, because not every driver can export a buffer from its own pool."""
    if card.vendor != "cpu":
        # torch hands out memory that its queued work still uses, and IREE has its own stream.
        torch.cuda.synchronize()
    size = source.byte_length()
    if not _takes_access(device):
        # These releases refuse to copy into torch's memory, so go by way of the host's.
        view = rt.HalBufferView(source, [size], rt.HalElementType.UINT_8)
        on_host = rt.DeviceArray(device, view).to_host()
        return torch.from_numpy(on_host.copy()).to(card.torch_device)
    raw = torch.empty(size, dtype=torch.uint8, device=card.torch_device)
    done = device.create_semaphore(0)
    device.queue_copy(source, _share(device, raw), [], [(done, 1)])
    done.wait(1)
    return raw


def _takes_access(device: Any) -> bool:
    """From release 3.14, torch's memory can be shared as the target of a copy."""
    return "memory_access" in device.from_dlpack_capsule.__doc__


def _share(device: Any, tensor: Tensor) -> Any:
    """As plain bytes, since DLPack and IREE do not agree on every element type."""
    capsule = torch.utils.dlpack.to_dlpack(tensor.view(-1).view(torch.uint8))  # type: ignore[attr-defined]
    access = {"memory_access": rt.MemoryAccess.ALL} if _takes_access(device) else {}
    return device.from_dlpack_capsule(capsule, **access).get_buffer()
