"""Devices, their data sheets, the targets that code is built for, and occupancy."""

import csv
import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from math import ceil
from typing import Any

from kernwatch import paths
from kernwatch.errors import InputError
from kernwatch.model.dtypes import FP8

VENDORS = ("cpu", "nvidia", "amd")
# Taken without asking a compiler.
KNOWN_TARGETS = (
    *("cpu", "gfx908", "gfx90a", "gfx942", "gfx950", "gfx1100", "gfx1101", "gfx1103", "gfx1150"),
    *("gfx1151", "gfx1200", "gfx1201", "gfx1250", "sm_60", "sm_61", "sm_70", "sm_72", "sm_75"),
    *("sm_80", "sm_86", "sm_87", "sm_89", "sm_90", "sm_100", "sm_101", "sm_103", "sm_110"),
    *("sm_120", "sm_121"),
)


@dataclass(frozen=True)
class Card:
    """One GPU, or the CPU. Cards with the same `device` share their series."""

    device: str
    target: str
    # The ordinal after the user's visibility masks, as in torch's `cuda:N`.
    index: int = 0
    uuid: str = ""
    pci: str = ""
    reported_name: str = ""
    compute_units: int = 0
    memory_bytes: int = 0
    llc_bytes: int = 0
    driver: str = ""

    @property
    def vendor(self) -> str:
        return vendor_of(self.target)

    @property
    def label(self) -> str:
        return "CPU" if self.vendor == "cpu" else f"GPU {self.index}"

    @property
    def torch_device(self) -> str:
        return "cpu" if self.vendor == "cpu" else f"cuda:{self.index}"


@dataclass(frozen=True)
class Peak:
    """The roofline of one device for one type."""

    dtype: str
    tflops: float
    bandwidth_gbs: float
    # "data sheet", or "measured" for a device that is not in data/devices.csv.
    source: str
    achievable_tflops: float | None = None


def vendor_of(target: str) -> str:
    if target == "cpu":
        return "cpu"
    if re.fullmatch(r"sm_\d{2,3}", target):
        return "nvidia"
    if re.fullmatch(r"gfx(9[045]|[1-9]\d\d)[0-9a-f]", target):
        return "amd"
    raise unknown_target(target)


def unknown_target(target: str, why: str = "") -> InputError:
    known = ", ".join(KNOWN_TARGETS)
    return InputError(f"Unknown target {target!r}.{why} The known targets are {known}.")


def parse_target(text: str) -> str:
    """Without the features of a name like gfx942:sramecc+:xnack-."""
    target = text.partition(":")[0].lower()
    vendor_of(target)
    return target


def missing_type(dtype: str, target: str) -> str | None:
    """Why `target` cannot compute in `dtype`, or None if it can."""
    if dtype not in FP8 or target == "cpu":
        return None
    if target == "gfx942":
        family = "FNUZ"
    elif target.startswith(("gfx95", "gfx12")) or (target[:3] == "sm_" and int(target[3:]) >= 89):
        family = "OCP"
    else:
        return f"{target} has no fp8 types"
    if dtype.endswith("FNUZ") == (family == "FNUZ"):
        return None
    own = "f8E4M3FNUZ" if family == "FNUZ" else "f8E4M3FN"
    return f"{target} has no {dtype}; its fp8 type is {own}"


# What data sheets say of known devices, from `data/devices.csv`.


@cache
def _rows() -> list[dict[str, str]]:
    with (paths.DATA / "devices.csv").open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def listed_devices() -> list[str]:
    return list(dict.fromkeys(row["device"] for row in _rows()))


def listed_target(device: str) -> str | None:
    """A partition has its model's."""
    return next((row["arch"] for row in _rows() if row["device"] == device.split(" ")[0]), None)


def listed_llc_bytes(model: str) -> int | None:
    return next((int(row["llc_mib"]) << 20 for row in _rows() if row["device"] == model), None)


def listed_peaks(device: str) -> list[Peak]:
    """Empty for an unlisted device. A partition, as in `MI300X CPX/NPS4 38/304CU`, gets its share.

    Bandwidth is shared out like the compute units, which is what a partition can count on.
    """
    partition = re.fullmatch(r"(\S+)(?: \w+/NPS\d+)?(?: (\d+)/([1-9]\d*)CU)?", device)
    model = partition[1] if partition else device
    share = int(partition[2]) / int(partition[3]) if partition and partition[2] else 1.0
    return [
        Peak(
            dtype=row["dtype"],
            tflops=float(row["peak_tflops"]) * share,
            bandwidth_gbs=float(row["bandwidth_gbs"]) * share,
            source="data sheet",
            achievable_tflops=float(row["achievable_tflops"] or 0) * share or None,
        )
        for row in _rows()
        if row["device"].lower() == model.lower()
    ]


# How many waves of a kernel fit on each SIMD of an AMD compute unit.


Stats = Mapping[str, Any]

# The bytes in which LDS is allocated. A compute unit has 128 such blocks.
LDS_GRANULARITY = {"gfx90a": 512, "gfx942": 512, "gfx950": 1280}
_LDS_BLOCKS = 128
_REGISTERS = 512
# Rounding LDS up to whole blocks costs at most one workgroup of three.
_LEAST_KEPT = 2 / 3


def occupancy(vgprs: int, lds_bytes: int, threads: int, granularity: int) -> tuple[float, str]:
    """Waves for each SIMD, and what limits them. A compute unit has 4 SIMDs of up to 8 waves."""
    waves_in_group = ceil(threads / 64)
    by_registers = min(8, _REGISTERS // max(8, ceil(vgprs / 8) * 8))
    groups = 4 * by_registers // waves_in_group
    limit = "registers" if by_registers < 8 else "hardware"
    if lds_bytes and (by_lds := _LDS_BLOCKS // ceil(lds_bytes / granularity)) < groups:
        groups, limit = by_lds, "lds"
    return groups * waves_in_group / 4, limit


def is_unrounded(stats: Stats) -> bool:
    """Whether its occupancy was worked out from the bytes of LDS, and so may be too high."""
    return "occupancy" in stats and "lds_granularity" not in stats


def comparable(base: Stats, head: Stats) -> tuple[Stats, Stats]:
    """Two builds for one target, with LDS rounded up on both sides if it is on one."""
    return _rounded_like(base, head), _rounded_like(head, base)


def _rounded_like(stats: Stats, other: Stats) -> Stats:
    granularity = other.get("lds_granularity", 0)
    if not is_unrounded(stats) or granularity not in LDS_GRANULARITY.values():
        return stats
    try:
        if stats["dispatches"] == 1:
            needs = stats["vgprs"], stats["lds_bytes"], stats["threads"]
            waves, limit = occupancy(*needs, granularity)
            return {**stats, "occupancy": waves, "occupancy_limit": limit}
        # The figures of each dispatch were not kept, so a gap that rounding can explain is none.
        if stats["lds_bytes"] and _LEAST_KEPT <= other["occupancy"] / stats["occupancy"] < 1:
            return {**stats, "occupancy": other["occupancy"]}
    except (KeyError, TypeError, ValueError, ArithmeticError):
        pass  # An imported run file may hold anything.
    return stats
