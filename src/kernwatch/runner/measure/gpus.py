"""The GPUs that torch can use, and their peaks. Imported in workers only."""

import contextlib
import os
from functools import partial
from typing import Any

import torch

from kernwatch.backends import Unsupported
from kernwatch.backends.torch import torch_launch
from kernwatch.errors import InputError
from kernwatch.model.device import Card, Peak, missing_type, peak_type
from kernwatch.ops import Gemm
from kernwatch.runner.measure import amd, host, nvidia
from kernwatch.runner.measure.clocks import Clocks, flush_bytes, open_card

_LONG_ENOUGH_US = 5000


def list_gpus() -> list[Card]:
    """Their ordinals count what the user's masks leave visible."""
    if not torch.cuda.is_available():
        return []
    # Until then ROCm's torch takes the count from amdsmi, which may see no card at all.
    torch.cuda.init()
    vendor = amd if torch.version.hip else nvidia
    cards = []
    for index in range(torch.cuda.device_count()):
        properties = torch.cuda.get_device_properties(index)
        cards.append(vendor.identify(properties, index, _pci_address(properties)))
    return cards


def _pci_address(properties: Any) -> str:
    domain, bus, device = properties.pci_domain_id, properties.pci_bus_id, properties.pci_device_id
    return f"{domain:04x}:{bus:02x}:{device:02x}.0"


def why_unusable(vendor: str) -> str:
    """Why torch sees no GPU in a machine that has one of `vendor`, with the fix."""
    wanted, built_for = (
        ("ROCm", torch.version.hip) if vendor == "amd" else ("CUDA", torch.version.cuda)
    )
    if not built_for:
        return (
            f"torch {torch.__version__} is not a {wanted} build. Install a {wanted} build of torch "
            "(https://pytorch.org/get-started/locally/)."
        )
    node = "dev/kfd" if vendor == "amd" else "dev/nvidiactl"
    if not (host.ROOT / node).exists():
        return f"/{node} is missing. Load the driver, or pass the device into the container."
    if not os.access(host.ROOT / node, os.R_OK | os.W_OK):
        return f"this user may not open /{node}. Add the user to the render and video groups."
    if masks := [f"{name}={os.environ[name]!r}" for name in host.MASKS if name in os.environ]:
        return (
            f"no GPU is left by {' and '.join(masks)}. A later mask counts only the GPUs that an "
            "earlier one leaves; unset them and choose with --gpus."
        )
    try:
        torch.cuda.init()
    except Exception as error:
        return f"torch says: {str(error).strip()}"
    return "torch counts no GPU. Check the driver with amd-smi or nvidia-smi."


def telemetry(card: Card) -> dict[str, Any]:
    """Clocks, temperature, power and the number of other processes; None where unknown."""
    if card.vendor == "cpu":
        return {"load_average": round(os.getloadavg()[0], 2)}
    facts: dict[str, Any] = (amd if card.vendor == "amd" else nvidia).telemetry(card)
    return facts


class MachineSurvey:
    """The worker that inspects the machine before a run."""

    gpus = staticmethod(list_gpus)
    why_unusable = staticmethod(why_unusable)

    def peaks(self, card: Card, dtypes: list[str]) -> list[Peak]:
        """The best that torch reaches here, which a better kernel may exceed."""
        clocks = open_card(card)
        bandwidth = _bandwidth_gbs(card, clocks)
        # Any type can be widened to f32, so none has a lower ceiling.
        floor = _best_tflops("f32", card, clocks)
        present = {own: peak_type(own) for own in dtypes if not missing_type(own, card.target)}
        best = {
            dtype: floor if dtype == "f32" else max(floor, _best_tflops(dtype, card, clocks))
            for dtype in dict.fromkeys(present.values())
        }
        return [Peak(own, best[dtype], bandwidth, "measured") for own, dtype in present.items()]


def _bandwidth_gbs(card: Card, clocks: Clocks) -> float:
    source = torch.ones(flush_bytes(card) // 2, device=card.torch_device)
    target = torch.ones_like(source)
    read_us = min(clocks.host(source.sum, range(5)).times_us)
    copy_us = min(clocks.host(partial(target.copy_, source), range(5)).times_us)
    return source.nbytes / min(read_us, copy_us / 2) / 1e3


def _best_tflops(dtype: str, card: Card, clocks: Clocks) -> float:
    best = 0.0
    with contextlib.suppress(Unsupported, RuntimeError, InputError):  # No GEMM takes i32.
        for size in (2**power for power in range(7, 14)):
            problem = Gemm(m=size, n=size, k=size, trans_b=1, dtype=dtype)
            call = torch_launch(problem, problem.make_inputs(card.torch_device, 0), card).call
            time_us = min(clocks.wall_us(call) for _ in range(8))
            best = max(best, problem.flops / time_us / 1e6)
            if time_us > _LONG_ENOUGH_US:
                break
    return best
