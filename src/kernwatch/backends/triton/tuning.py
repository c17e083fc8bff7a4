"""A variant's settings: checking those that it names, and the facts from which to choose the rest.

`kernels/variants/triton.toml` includes ROCm Triton's GEMM and attention configurations for AMD.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass

from kernwatch.backends import Unsupported
from kernwatch.model.device import vendor_of
from kernwatch.model.dtypes import DTYPES

VARIANT_KEYS = ("tile", "stages", "warps", "split_k", "waves_per_eu")

_CHOICES = {
    "stages": range(1, 11),
    "warps": (1, 2, 4, 8, 16),
    "split_k": range(1, 65),
    "waves_per_eu": range(9),
}
_TILE_SIZES = ("16", "32", "64", "128", "256", "512")
# The most shared memory (LDS) for one program, in KiB. Other targets have 64.
_SHARED_KIB = {
    **dict.fromkeys(("sm_80", "sm_87"), 163),
    **dict.fromkeys(("sm_86", "sm_89", "sm_120", "sm_121"), 99),
    **dict.fromkeys(("sm_90", "sm_100", "sm_103", "sm_110"), 227),
    "sm_70": 96,
    "gfx950": 160,
}
# A build serves every card of a target, so defaults suit its best-known one.
_COMPUTE_UNITS = {"sm_90": 132, "gfx90a": 104, "gfx942": 304, "gfx950": 256}


@dataclass(frozen=True)
class TritonSettings:
    tile: tuple[int, ...]
    stages: int
    warps: int
    split_k: int = 1
    # 0 leaves it to the compiler.
    waves_per_eu: int = 0

    @property
    def options(self) -> dict[str, int]:
        """For Triton's compiler."""
        options = {"num_warps": self.warps, "num_stages": self.stages}
        return options | ({"waves_per_eu": self.waves_per_eu} if self.waves_per_eu else {})


def shared_memory_limit(target: str) -> int:
    return 1024 * _SHARED_KIB.get(target, 64)


def warp_size(target: str) -> int:
    return 64 if re.fullmatch(r"gfx\w{3}", target) else 32


def ceil_div(size: int, step: int) -> int:
    return -(-size // step)


def padded(size: int, least: int = 16) -> int:
    """Triton's tiles have sides that are powers of two."""
    return max(least, 1 << (size - 1).bit_length())


def least_depth(dtype: str) -> int:
    """The shortest sum that a matrix instruction takes."""
    return 32 if DTYPES[dtype].bits == 8 else 16


def slices_for(tiles: int, depth: int, target: str) -> int:
    """Split a long sum when the tiles alone would leave most of the card idle."""
    if 2 * tiles > compute_units(target) or depth < 2048:
        return 1
    most = min(16, 2 * compute_units(target) // tiles, depth // 512)
    return 1 << (most.bit_length() - 1)


def compute_units(target: str) -> int:
    return _COMPUTE_UNITS.get(target, 108)


def named_numbers(params: Mapping[str, str], target: str) -> dict[str, int]:
    if unknown := sorted(set(params) - set(VARIANT_KEYS)):
        raise Unsupported(f"triton has no setting {unknown[0]}; it has {', '.join(VARIANT_KEYS)}")
    if "waves_per_eu" in params and vendor_of(target) != "amd":
        raise Unsupported("waves_per_eu is for AMD targets only")
    for key, choices in _CHOICES.items():
        if key in params and params[key] not in map(str, choices):
            kind = "a power of two" if key == "warps" else "a whole number"
            raise Unsupported(
                f"{key} must be {kind} from {choices[0]} to {choices[-1]}, not {params[key]}"
            )
    return {key: int(params[key]) for key in _CHOICES if key in params}


def named_tile(text: str, form: str, dtype: str) -> tuple[int, ...]:
    sides = text.split("x")
    if len(sides) != len(form.split("x")) or not set(sides) <= set(_TILE_SIZES):
        raise Unsupported(f"tile must be {form}, each a power of two from 16 to 512, not {text}")
    if int(sides[-1]) < least_depth(dtype):
        raise Unsupported(
            f"the {form[-1]} of a tile must be at least 32 for types of under 16 bits"
        )
    return tuple(map(int, sides))


def checked(settings: TritonSettings, depth: int, target: str) -> TritonSettings:
    """`depth` is the length of the sum: k, or the number of keys."""
    if settings.split_k > ceil_div(depth, settings.tile[-1]):
        raise Unsupported(
            f"a sum of {depth} is too short for {settings.split_k} slices in steps of "
            f"{settings.tile[-1]}; lower split_k"
        )
    # This would spill so much that the compiler takes minutes over it.
    m, n = settings.tile[:2]
    if m * n > 256 * settings.warps * warp_size(target):
        raise Unsupported(
            f"a {m}x{n} tile does not fit the registers of {settings.warps} warps; use more warps"
        )
    return settings
