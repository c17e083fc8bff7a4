"""When a kernel's code got worse, by its statistics alone. docs/alerts.md states the rule."""

import re
from math import prod

from kernwatch.analysis.explain import Stats, number
from kernwatch.model.occupancy import comparable

# What can get worse, the gravest first, with the words for a title.
FAULTS = {
    "matrix_instructions": "lost matrix instructions",
    "spills": "gained spills",
    "occupancy": "lost occupancy",
}
MANY_SPILLS = 16
ENOUGH_WAVES = 4
"""With this many waves on a SIMD, more hide little more latency."""
_WAVES_KEPT = 2 / 3
# An MI300X has 304 compute units of 4 SIMDs, and 64 threads in a wave.
_THREADS_FOR_ONE_WAVE_EACH = 304 * 4 * 64


def fault_of(base: Stats, head: Stats) -> str | None:
    """A key of `FAULTS`, or None if `head` is no worse than `base`."""
    had, has = (number(side, "matrix_instructions") for side in (base, head))
    if had and has == 0:
        return "matrix_instructions"
    if had == 0 and has:
        return None  # They gain far more than the registers that they take can cost.
    if _more_spills(base, head):
        return "spills"
    fewer = _fewer_waves(*comparable(base, head))
    return "occupancy" if fewer and not _traded(base, head) else None


def _more_spills(base: Stats, head: Stats) -> bool:
    old, new = _costly_spills(base), _costly_spills(head)
    if old is None or not new:
        return False
    return old == 0 or new >= max(2 * old, old + MANY_SPILLS)


def _costly_spills(stats: Stats) -> float | None:
    """A few that take no scratch memory have only moved to other registers."""
    spills = number(stats, "spills")
    cheap = spills and spills < MANY_SPILLS and number(stats, "scratch_bytes") == 0
    return 0 if cheap else spills


def _fewer_waves(base: Stats, head: Stats) -> bool:
    old, new = (number(side, "occupancy") for side in (base, head))
    if not old or new is None or new >= ENOUGH_WAVES or new > _WAVES_KEPT * old:
        return False
    workgroups, threads = number(head, "workgroups"), number(head, "threads")
    return not (workgroups and threads) or workgroups * threads > new * _THREADS_FOR_ONE_WAVE_EACH


def _traded(base: Stats, head: Stats) -> bool:
    """Whether the compiler spent the waves on purpose: on another plan, or on fewer spills."""
    if any(base.get(key) != head.get(key) for key in ("pipeline", "matrix_kind")):
        return True
    if any(_area(head.get(key)) > _area(base.get(key)) for key in ("tile", "reduction_tile")):
        return True
    return _more_spills(head, base)


def _area(tile: object) -> int:
    return prod(map(int, re.findall(r"[0-9]{1,9}", str(tile))))
