"""This machine's CPU, memory and GPUs as Linux reports them, and the variables that hide GPUs."""

import os
import platform
import re
from collections.abc import Mapping
from pathlib import Path

from kernwatch.model.device import Card
from kernwatch.model.kernel import digest

ROOT = Path("/")
MASKS = ("ROCR_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES")
_MAX_THREADS = 8
_BYTES_PER_JOB = 2 << 30
_HOST_PID_NAMESPACE = "pid:[4026531836]"


def read_text(path: str | Path) -> str:
    """A file of /proc or /sys; empty if this machine lacks it."""
    try:
        return (ROOT / path).read_text().strip()
    except (OSError, UnicodeDecodeError):
        return ""


def _field(text: str, name: str) -> str:
    match = re.search(rf"^{name}\s*:\s*(.*)", text, re.MULTILINE)
    return match[1] if match else ""


def usable_cores() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    quota = re.fullmatch(r"(\d+) (\d+)", read_text("sys/fs/cgroup/cpu.max"))
    return max(1, min(cores or 1, int(quota[1]) // int(quota[2]))) if quota else cores or 1


def cpu_card() -> Card:
    """The thread count is fixed and part of the name, since times depend on it."""
    reported = _field(read_text("proc/cpuinfo"), "model name") or platform.machine()
    model = re.sub(r"\((R|TM)\)|@.*|\d+-Core|\b(CPU|Processor)\b", "", reported)
    threads = min(usable_cores(), _MAX_THREADS)
    caches = (ROOT / "sys/devices/system/cpu/cpu0/cache").glob("index*/size")
    sizes = [int(size[:-1]) << 10 for size in map(read_text, caches) if size.endswith("K")]
    return Card(
        device=f"{' '.join(model.split())} {threads}T",
        target="cpu",
        uuid=platform.node(),
        reported_name=reported,
        compute_units=threads,
        memory_bytes=os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"),
        llc_bytes=max(sizes, default=32 << 20),
    )


def cpu_features() -> str:
    """Code that was built for one CPU may not run on another."""
    info = read_text("proc/cpuinfo")
    return digest(
        platform.machine(), [_field(info, n) for n in ("model name", "flags", "Features")]
    )


def free_memory() -> int:
    """The bytes that can be allocated, within a container's limit if there is one."""
    available = _field(read_text("proc/meminfo"), "MemAvailable").removesuffix(" kB")
    free = int(available) << 10 if available else cpu_card().memory_bytes
    limit = read_text("sys/fs/cgroup/memory.max")
    used = re.search(r"^anon (\d+)", read_text("sys/fs/cgroup/memory.stat"), re.MULTILINE)
    return min(free, int(limit) - int(used[1])) if limit.isdigit() and used else free


def affordable_jobs() -> int:
    return min(usable_cores(), max(1, free_memory() // _BYTES_PER_JOB))


def pids_are_hidden() -> bool:
    """In a container, a driver knows our process by another number than we do."""
    namespace = ROOT / "proc/self/ns/pid"
    return namespace.is_symlink() and namespace.readlink().name != _HOST_PID_NAMESPACE


def gpu_evidence() -> dict[str, str]:
    """For each vendor whose compute GPU is in this machine, how that shows."""
    found = {}
    for device in sorted((ROOT / "sys/bus/pci/devices").glob("*")):
        vendor, kind = read_text(device / "vendor"), read_text(device / "class")
        if vendor == "0x10de" and kind.startswith("0x03"):
            found["nvidia"] = f"PCI device {device.name}"
        elif vendor == "0x1002" and kind.startswith(("0x0380", "0x12")):
            found["amd"] = f"PCI device {device.name}"
    for vendor, node in (("nvidia", "dev/nvidiactl"), ("amd", "dev/kfd")):
        if (ROOT / node).exists():
            found[vendor] = f"/{node}"
    return found


def mask_for(card: Card, environment: Mapping[str, str]) -> dict[str, str]:
    """Variables that leave only `card` visible, as GPU 0, within the masks of `environment`.

    IREE's HIP driver enables peer access to every card that it sees, and fails if one is lost.
    """
    if card.vendor == "cpu":
        return {}
    # ROCR's mask filters first, and stays. HIP reads CUDA's mask where its own is unset.
    names = MASKS[1:] if card.vendor == "amd" else MASKS[2:]
    given = next(filter(None, map(environment.get, names)), None)
    if given is None:
        return dict.fromkeys(names, str(card.index))
    listed = list(dict.fromkeys(entry.strip() for entry in given.split(",")))
    return dict.fromkeys(names, "".join(listed[card.index : card.index + 1]))
