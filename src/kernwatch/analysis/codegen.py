"""What changed in a kernel's code, and whether it got worse, from its statistics alone."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from math import prod
from typing import Any, NamedTuple

from kernwatch.model.device import comparable
from kernwatch.model.metric import format_bytes

Stats = Mapping[str, Any]

MAX_PHRASES = 4
_NO_STATISTICS = "the code changed"
_SAME_STATISTICS = "other instructions, with much the same statistics"
# In the order in which they are listed.
_FORMS = {
    "matrix_instructions": "{} uses matrix instructions",
    "spills": "spills {}",
    "occupancy": "occupancy {}",
    "dispatches": "dispatches {}",
    "pipeline": "pipeline {}",
    "tile": "tile {}",
    "matrix_kind": "matrix instruction {}",
    "vgprs": "registers {}",
    "lds_bytes": "LDS {}",
    "threads": "threads {}",
    "workgroups": "workgroups {}",
    "instructions": "instructions {}",
}
_NAMED = ("pipeline", "tile", "matrix_kind")
# These move a little with any change, so they are listed from the ratio `_NOTABLE` on.
_VOLATILE = ("vgprs", "lds_bytes", "instructions")
_NOTABLE = 1.1
_LIMITS = {"registers": ", limited by registers", "lds": ", limited by LDS"}


class _Phrase(NamedTuple):
    # Its place in a sentence, and its direction. Kernels that share both changed alike.
    aspect: tuple[int, bool]
    words: str
    size: float


def number(stats: Stats, key: str) -> float | None:
    """None where it is not known. An imported run file may hold anything."""
    value = stats.get(key)
    return value if isinstance(value, int | float) and 0 <= value < 1 << 62 else None


def explain(base: Stats, head: Stats) -> str:
    """For code whose hash changed: "spills 0 → 48; occupancy 4 → 2 waves"."""
    if not (base and head):
        return _NO_STATISTICS
    phrases = [phrase.words for phrase in _phrases(base, head)]
    return "; ".join(phrases[:MAX_PHRASES]) or _SAME_STATISTICS


def explain_group(sides: Sequence[tuple[Stats, Stats]]) -> str | None:
    """What a third or more of the kernels share, in the figures of the median one."""
    known = [(base, head) for base, head in sides if base and head]
    alike: dict[tuple[int, bool], list[_Phrase]] = {}
    for base, head in known:
        for phrase in _phrases(base, head):
            alike.setdefault(phrase.aspect, []).append(phrase)
    if not alike:
        return _SAME_STATISTICS if known else None
    least = min(len(sides) / 3, max(map(len, alike.values())))
    shared = [group for _, group in sorted(alike.items()) if len(group) >= least]
    return "; ".join(_typical(group, len(sides)) for group in shared[:MAX_PHRASES])


def _typical(group: list[_Phrase], total: int) -> str:
    words, count = Counter(phrase.words for phrase in group).most_common(1)[0]
    remarks = ["typical"] * (count < len(group))
    if 2 * count <= len(group):
        key = list(_FORMS)[group[0].aspect[0]]
        if key in _NAMED:
            words, remarks = f"another {_FORMS[key].format('').strip()}", []
        else:
            words = sorted(group, key=lambda phrase: phrase.size)[len(group) // 2].words
    remarks += [f"{len(group):,} of {total:,}"] * (len(group) < total)
    return f"{words} ({', '.join(remarks)})" if remarks else words


def _phrases(base: Stats, head: Stats) -> Iterator[_Phrase]:
    """The most important first."""
    base, head = comparable(base, head)
    for place, (key, form) in enumerate(_FORMS.items()):
        if key in _NAMED:
            old, new = base.get(key), head.get(key)
            if old and new and old != new:
                yield _Phrase((place, True), form.format(f"{old} → {new}"), 0)
            continue
        old, new = number(base, key), number(head, key)
        if old is not None and new is not None and (words := _words(key, old, new, head)):
            yield _Phrase((place, new > old), form.format(words), abs(new - old))


def _words(key: str, old: float, new: float, head: Stats) -> str | None:
    if key == "matrix_instructions":
        # They are counted as written, so only having any or none means something.
        return None if bool(old) == bool(new) else "now" if new else "no longer"
    if old == new or (key in _VOLATILE and max(old, new) < _NOTABLE * min(old, new)):
        return None
    if key == "lds_bytes":
        sizes = (format_bytes(size) if size >= 1024 else f"{size:.0f} B" for size in (old, new))
        return " → ".join(sizes) if abs(new - old) >= 1024 else None
    if key == "occupancy":
        limit = _LIMITS.get(str(head.get("occupancy_limit")), "") if new < old else ""
        return f"{old:g} → {new:g} wave{'s' * (new != 1)}{limit}"
    return f"{old:,.0f} → {new:,.0f}"


# docs/reference/thresholds.md states when code counts as worse.
MANY_SPILLS = 16
ENOUGH_WAVES = 4
"""With this many waves on a SIMD, more hide little more latency."""
_WAVES_KEPT = 2 / 3
# An MI300X has 304 compute units of 4 SIMDs, and 64 threads in a wave.
_THREADS_FOR_ONE_WAVE_EACH = 304 * 4 * 64


def fault_of(base: Stats, head: Stats) -> str | None:
    """The statistic that got worse, the gravest first; None if `head` is no worse than `base`."""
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
