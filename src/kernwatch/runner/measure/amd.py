"""AMD cards: which product one is, how it is partitioned, and its telemetry."""

import contextlib
import os
import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from kernwatch.model.device import Card, listed_llc_bytes
from kernwatch.runner.measure import host


class _Product(NamedTuple):
    name: str
    arch: str
    compute_units: int
    memory_gib: int
    # Where nothing else tells it from another product: its PCI ids, also as a virtual function.
    pci_ids: tuple[str, ...] = ()


# One arch is several products, and the reported name may be just "AMD Radeon Graphics".
_PRODUCTS = (
    _Product("MI300X", "gfx942", 304, 192),
    _Product("MI325X", "gfx942", 304, 256),
    _Product("MI300A", "gfx942", 228, 128),
    _Product("MI308X", "gfx942", 80, 192),
    _Product("MI355X", "gfx950", 256, 288, ("0x75a3", "0x75b3")),
    _Product("MI350X", "gfx950", 256, 288, ("0x75a0", "0x75b0")),
    _Product("MI250X", "gfx90a", 110, 64),
    _Product("MI250", "gfx90a", 104, 64),
    _Product("MI210", "gfx90a", 104, 64),
)
_PARTS = (1, 2, 3, 4, 6, 8)
_IDLE_BYTES = 64 << 20


def identify(properties: Any, index: int, pci: str) -> Card:
    """`properties` are torch's for the device `cuda:index`."""
    arch = properties.gcnArchName.partition(":")[0]
    units, memory = properties.multi_processor_count, properties.total_memory
    with _smi(pci) as ask:
        market_name = ask("gpu_asic_info", key="market_name") or ""
        # sysfs first: the device's name must not depend on whether amdsmi is installed. The
        # partitions of a card have its address with another function number.
        folder = f"sys/bus/pci/devices/{pci.rpartition('.')[0]}.0"
        compute_mode, memory_mode = (
            host.read_text(f"{folder}/current_{kind}_partition") or ask(f"gpu_{kind}_partition")
            for kind in ("compute", "memory")
        )
    pci_id = host.read_text(f"{folder}/device")
    product = _product(f"{properties.name} {market_name}", pci_id, arch, units, memory)
    if product is None:
        # Unknown hardware: the arch alone would merge different products.
        words = [re.sub(r"^AMD (Instinct )?", "", properties.name), arch, f"{units}CU"]
    else:
        words = [product.name]
    modes = (compute_mode or "SPX", memory_mode or "NPS1")
    if modes != ("SPX", "NPS1"):
        words.append("/".join(modes))
    if product and units != product.compute_units:
        words.append(f"{units}/{product.compute_units}CU")
    # The reported L2 is one die's 4 MiB, far below the last-level cache.
    llc = listed_llc_bytes(words[0]) or 256 << 20
    return Card(
        device=" ".join(words),
        target=arch,
        index=index,
        uuid=str(properties.uuid),
        pci=pci,
        reported_name=properties.name,
        compute_units=units,
        memory_bytes=memory,
        llc_bytes=llc,
        driver=host.read_text("sys/module/amdgpu/version")
        or f"in-kernel {host.read_text('proc/sys/kernel/osrelease')}",
    )


def _product(names: str, pci_id: str, arch: str, units: int, memory: int) -> _Product | None:
    """By PCI id or name if the compute units agree; else by them and the memory, if clear."""
    fitting = [
        product
        for product in _PRODUCTS
        if product.arch == arch and any(units * parts == product.compute_units for parts in _PARTS)
    ]
    if by_id := [product for product in fitting if pci_id in product.pci_ids]:
        return by_id[0]
    # An MI350X's board is also named "MI350 OAM".
    named = re.findall(r"MI\d+[AX]?", re.sub(r"(MI35[05])\b", r"\1X", names.upper()))
    if by_name := [product for product in fitting if product.name in named]:
        return by_name[0]
    if len(fitting) > 1:
        fitting = [product for product in fitting if _has_memory(product, units, memory)]
    return fitting[0] if len(fitting) == 1 else None


def _has_memory(product: _Product, units: int, memory: int) -> bool:
    """A partition has its own share of the memory, or one that it has in common with others."""
    partitions = product.compute_units // units
    shares = (product.memory_gib / parts for parts in _PARTS if partitions % parts == 0)
    return any(abs(memory / 2**30 / share - 1) < 0.05 for share in shares)


def telemetry(card: Card) -> dict[str, Any]:
    with _smi(card.pci) as ask:
        power_cap = ask("power_cap_info", key="power_cap")
        partitioned = re.search(r"\d/\d+CU$", card.device)
        return {
            "clock_mhz": ask("clock_info", "ClkType.GFX", key="clk"),
            "max_clock_mhz": ask("clock_info", "ClkType.GFX", key="max_clk"),
            "memory_clock_mhz": ask("clock_info", "ClkType.MEM", key="clk"),
            "performance_level": ask("gpu_perf_level"),
            "temperature_c": ask(
                "temp_metric", "TemperatureType.HOTSPOT", "TemperatureMetric.CURRENT"
            ),
            "power_w": ask("power_info", key="current_socket_power"),
            # Microwatts on bare-metal Linux, watts elsewhere.
            "power_cap_w": power_cap / 1e6 if power_cap and power_cap > 1e5 else power_cap,
            # The address is the whole card's, so a partition's own users are unknown.
            "other_processes": None if partitioned else _count_others(ask("gpu_process_list")),
        }


def _count_others(processes: list[Any] | None) -> int | None:
    """amdsmi also lists processes that have only looked at the card, and may or may not list us."""
    if processes is None:
        return None
    users = set()
    for process in (entry for entry in processes if isinstance(entry, dict)):
        memory = process.get("memory_usage", {}).get("vram_mem")
        if not isinstance(memory, int) or memory > _IDLE_BYTES:
            users.add(process.get("pid"))
    we_are_listed = os.getpid() in users or host.pids_are_hidden()
    return max(0, len(users) - we_are_listed)


@contextlib.contextmanager
def _smi(pci: str) -> Iterator[Callable[..., Any]]:
    """Ask amdsmi about the card at a PCI address; it numbers cards in another order than HIP.

    Any call may raise and any field may be "N/A": both give None.
    """
    try:
        import amdsmi

        amdsmi.amdsmi_init()
    except Exception:
        yield lambda *_, **__: None
        return

    def ask(what: str, *enums: str, key: str | None = None) -> Any:
        try:
            members = (name.split(".") for name in enums)
            arguments = [getattr(getattr(amdsmi, f"AmdSmi{enum}"), name) for enum, name in members]
            handle = amdsmi.amdsmi_get_processor_handle_from_bdf(pci)
            answer = getattr(amdsmi, f"amdsmi_get_{what}")(handle, *arguments)
            value = answer[key] if key else answer
        except Exception:
            return None
        return None if value == "N/A" else value

    try:
        yield ask
    finally:
        with contextlib.suppress(Exception):
            amdsmi.amdsmi_shut_down()
