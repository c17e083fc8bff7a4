"""NVIDIA cards: which product one is, and its telemetry."""

import re
from typing import Any

from kernwatch.model.device import Card

# Reported names to the names in data/devices.csv. Other forms of a chip have other peaks.
_PRODUCTS = {
    r"H100 (80GB HBM3|SXM.*)": "H100-SXM",
    r"H100 PCIe": "H100-PCIe",
    r"A100-(SXM4|PCIE)-40GB": "A100-40GB",
    r"A100-SXM4-80GB": "A100-80GB",
}


def identify(properties: Any, index: int, pci: str) -> Card:
    """`properties` are torch's for the device `cuda:index`. A MIG slice keeps its own name."""
    name = properties.name.removeprefix("NVIDIA ")
    listed = (product for pattern, product in _PRODUCTS.items() if re.fullmatch(pattern, name))
    return Card(
        device=next(listed, name),
        target=f"sm_{properties.major}{properties.minor}",
        index=index,
        uuid=str(properties.uuid),
        pci=pci,
        reported_name=properties.name,
        compute_units=properties.multi_processor_count,
        memory_bytes=properties.total_memory,
        llc_bytes=properties.L2_cache_size,
        driver=_ask("SystemGetDriverVersion") or "",
    )


def telemetry(card: Card) -> dict[str, Any]:
    handle = _ask("DeviceGetHandleByUUID", f"GPU-{card.uuid}")
    sm_clock, memory_clock, gpu_sensor = 1, 2, 0

    def watts(what: str) -> float | None:
        milliwatts = _ask(what, handle)
        return None if milliwatts is None else milliwatts / 1000

    processes = _ask("DeviceGetComputeRunningProcesses", handle)
    return {
        "clock_mhz": _ask("DeviceGetClockInfo", handle, sm_clock),
        "max_clock_mhz": _ask("DeviceGetMaxClockInfo", handle, sm_clock),
        "memory_clock_mhz": _ask("DeviceGetClockInfo", handle, memory_clock),
        "temperature_c": _ask("DeviceGetTemperature", handle, gpu_sensor),
        "power_w": watts("DeviceGetPowerUsage"),
        "power_cap_w": watts("DeviceGetEnforcedPowerLimit"),
        # Ours is always listed, in a container under a pid that we cannot know.
        "other_processes": None if processes is None else max(0, len(processes) - 1),
    }


def _ask(what: str, *arguments: Any) -> Any:
    """None where NVML is missing or the card does not report it."""
    try:
        import pynvml

        pynvml.nvmlInit()
        return getattr(pynvml, f"nvml{what}")(*arguments)
    except Exception:
        return None
