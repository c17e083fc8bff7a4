"""The GPUs that torch can use, or why it cannot. Imported in workers only."""

import os
from typing import Any

import torch

from kernwatch.measure import amd, host, nvidia
from kernwatch.measure.masks import MASKS
from kernwatch.model.device import Card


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
    if not hasattr(properties, "pci_bus_id"):  # Before torch 2.8.
        return ""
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
    if masks := [f"{name}={os.environ[name]!r}" for name in MASKS if name in os.environ]:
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
    """Clocks, temperature, power and the number of other processes; None where not told."""
    if card.vendor == "cpu":
        return {"load_average": round(os.getloadavg()[0], 2)}
    facts: dict[str, Any] = (amd if card.vendor == "amd" else nvidia).telemetry(card)
    return facts
