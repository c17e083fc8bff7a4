"""Devices, their data sheets, and the targets that code is built for."""

import csv
import re
from dataclasses import dataclass
from functools import cache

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
# Matrix units take each as fast as its E4M3 twin, and data sheets give one figure for fp8.
_E5M2 = {"f8E5M2": "f8E4M3FN", "f8E5M2FNUZ": "f8E4M3FNUZ"}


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


@cache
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
            dtype=dtype,
            tflops=float(row["peak_tflops"]) * share,
            bandwidth_gbs=float(row["bandwidth_gbs"]) * share,
            source="data sheet",
            achievable_tflops=float(row["achievable_tflops"] or 0) * share or None,
        )
        for row in _rows()
        if row["device"].lower() == model.lower()
        for dtype in (row["dtype"], *(own for own in _E5M2 if _E5M2[own] == row["dtype"]))
    ]


def peak_type(dtype: str) -> str:
    """The type whose peak is also this one's."""
    return _E5M2.get(dtype, dtype)
