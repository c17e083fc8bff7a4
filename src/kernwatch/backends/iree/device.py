"""IREE's handle on a card, and loading modules onto it. Imported in workers only."""

import contextlib
import gzip
import os
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any

import iree.runtime as rt

from kernwatch.backends.hip_library import align_hip_library, block_rccl, require_one_hip_library
from kernwatch.backends.iree.compiler import MODULE_FILE, PACKED_MODULE_FILE
from kernwatch.model.device import Card


@cache
def open_device(card: Card) -> tuple[Any, Any]:
    if card.vendor == "cpu":
        rt.flags.parse_flags(f"--task_topology_group_count={card.compute_units}")
        return rt.VmInstance(), rt.get_driver("local-task").create_default_device()
    name = "hip" if card.vendor == "amd" else "cuda"
    if name not in rt.query_available_drivers():
        raise RuntimeError(
            f"this IREE runtime was built without its {name.upper()} driver; build it with "
            f"IREE_HAL_DRIVER_{name.upper()}=ON, and delete any CMakeCache.txt that says OFF"
        )
    if card.vendor == "amd":
        align_hip_library(os.environ)
        block_rccl()
    driver = rt.get_driver(name)
    device = driver.create_device(find_device(driver.query_available_devices(), card))
    if card.vendor == "amd":
        require_one_hip_library()
    return rt.VmInstance(), device


def find_device(listed: Sequence[dict[str, Any]], card: Card) -> dict[str, Any]:
    """By UUID. Partitions of one card may share theirs; IREE and torch then count alike."""
    same = [info for info in listed if info["path"].removeprefix("GPU-") == card.uuid]
    if len(same) == 1:
        return same[0]
    if card.index >= len(listed):
        raise RuntimeError(f"IREE sees {len(listed)} GPUs, and GPU {card.index} is not among them")
    return listed[card.index]


def open_module(folder: Path, card: Card) -> tuple[Any, Any]:
    """A context with the module in it, and the module."""
    instance, device = open_device(card)
    module = rt.VmModule.copy_buffer(instance, _read_module(folder))
    return rt.VmContext(instance, [rt.create_hal_module(instance, device), module]), module


def _read_module(folder: Path) -> bytes:
    """Compressed in the build cache, and plain in a built folder."""
    packed = folder / PACKED_MODULE_FILE
    if packed.exists():
        return gzip.decompress(packed.read_bytes())
    return (folder / MODULE_FILE).read_bytes()


class Preloader:
    """A worker that loads modules only so that the driver compiles and caches their PTX."""

    def __init__(self, card: Card) -> None:
        self._card = card
        open_device(card)

    def load(self, folder: str) -> None:
        with contextlib.suppress(Exception):  # One bad module must not stop the rest.
            open_module(Path(folder), self._card)
