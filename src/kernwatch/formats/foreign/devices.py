"""What a device's name says of it: its usual spelling, its fp8 types, and the most it can do."""

import math
import re
from collections.abc import Mapping
from functools import cache, lru_cache

from kernwatch.model.device import listed_devices, listed_peaks, listed_target

_MAKERS = re.compile(r"\b(amd|instinct|radeon instinct|nvidia|tesla|oam|vf)\b|\((tm|r)\)", re.I)
# Cards whose reported name is not their listed one.
_MODELS = {
    r"h100.*pcie.*": "H100-PCIe",
    r"h100(.*sxm.*|80gbhbm3)": "H100-SXM",
    r"a100.*40gb.*": "A100-40GB",
    r"a100.*80gb.*": "A100-80GB",
    r"mi250x/?mi250": "MI250X",
    r"mi350x?(oam)?": "MI350X",
    r"mi355x?(oam)?": "MI355X",
}
# Both take a card's name or a target's.
_FNUZ_CARDS = re.compile(r"mi[ _-]?3[02]\d|gfx94", re.I)
_OCP_CARDS = re.compile(
    r"nvidia|geforce|rtx|sm_\d|gfx95|gfx12|mi[ _-]?(35|[4-9]\d)\d|rx ?9\d{3}|r9700"
    r"|(?<![a-z])(g?[hb]\d{2,3}|l[24]0?s?)(?!\d)",
    re.I,
)
# A card with no data sheet is taken to be at most this many times as fast as the fastest with one.
UNLISTED_HEADROOM = 4


@lru_cache(maxsize=256)
def usual_device(name: str) -> str:
    """`AMD Instinct MI300X` is MI300X. A device that is not listed keeps its name."""
    model = _squeezed(_MAKERS.sub("", name[:200]))
    listed = {_squeezed(device): device for device in listed_devices()}
    renamed = (device for pattern, device in _MODELS.items() if re.fullmatch(pattern, model))
    return listed.get(model) or next(renamed, name.strip())


def _squeezed(name: str) -> str:
    return re.sub(r"[\s_-]", "", name.lower())


def device_in(path: str) -> str | None:
    """The listed device that the file's name, or else its nearest folder's, spells."""
    return next((one for part in reversed(path.split("/")) for one in devices_in(part)), None)


def devices_in(text: str) -> list[str]:
    spellings = ((device, device.lower().replace("-", "[-_ ]?")) for device in listed_devices())
    return [
        device
        for device, spelling in spellings
        if re.search(rf"(?<![a-z0-9]){spelling}(?![a-z0-9])", text.lower())
    ]


def has_fnuz(device_or_target: str) -> bool | None:
    """Whether its fp8 types are the FNUZ ones, and not the OCP ones. None if that is not known."""
    name = listed_target(device_or_target) or device_or_target
    return True if _FNUZ_CARDS.search(name) else False if _OCP_CARDS.search(name) else None


@lru_cache(maxsize=64)
def ceilings(device: str) -> dict[str, float]:
    """The most TFLOP/s that the device can do in each type. f32 may have been run as tf32."""
    peaks = {peak.dtype: peak.tflops for peak in listed_peaks(device)}
    if "tf32" in peaks:
        peaks["f32"] = peaks["tf32"]
    for dtype in [dtype for dtype in peaks if dtype.startswith("f8")]:
        peaks["f8"] = peaks[dtype]
    return peaks


@cache
def _most_of_any(dtype: str) -> float:
    return max(peak_of(dtype, device) or 0 for device in listed_devices()) or math.inf


def computes_in(params: Mapping[str, object], dtype: str) -> str:
    """A quantised MoE or grouped GEMM multiplies in a narrower type than its `dtype`."""
    return str(params.get("in_dtype") or dtype)


def peak_of(dtype: str, device: str) -> float | None:
    peaks = ceilings(device)
    return peaks.get(dtype) or peaks.get(dtype[:2])


def above_peak(tflops: float, dtype: str, device: str) -> str | None:
    peak = peak_of(dtype, device)
    if peak and tflops > peak:
        return f"{tflops:.5g} TFLOP/s is above {device}'s peak of {peak:.5g} for {dtype}"
    if not peak and tflops > UNLISTED_HEADROOM * _most_of_any(dtype):
        return f"{tflops:.5g} TFLOP/s is far above any known card's peak for {dtype}"
    return None
