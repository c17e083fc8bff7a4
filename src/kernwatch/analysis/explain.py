"""What changed in a kernel's code, in words, from its statistics on the two sides."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from kernwatch.model.occupancy import comparable
from kernwatch.model.units import format_bytes

Stats = Mapping[str, Any]

MAX_PHRASES = 4
_NO_STATISTICS = "the code changed"
_SAME_STATISTICS = "other instructions, with much the same statistics"
# In the order in which they are told.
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
# These move a little with any change, so they are told from the ratio `_NOTABLE` on.
_RESTLESS = ("vgprs", "lds_bytes", "instructions")
_NOTABLE = 1.1
_LIMITS = {"registers": ", limited by registers", "lds": ", limited by LDS"}


class _Difference(NamedTuple):
    # Its place in a sentence, and its direction. Kernels that share both changed alike.
    aspect: tuple[int, bool]
    words: str
    size: float


def number(stats: Stats, key: str) -> float | None:
    """None where the code does not tell. An imported run file may hold anything."""
    value = stats.get(key)
    return value if isinstance(value, int | float) and 0 <= value < 1 << 62 else None


def explain(base: Stats, head: Stats) -> str:
    """For code whose hash changed: "spills 0 → 48; occupancy 4 → 2 waves"."""
    if not (base and head):
        return _NO_STATISTICS
    phrases = [difference.words for difference in _differences(base, head)]
    return "; ".join(phrases[:MAX_PHRASES]) or _SAME_STATISTICS


def explain_group(sides: Sequence[tuple[Stats, Stats]]) -> str | None:
    """What a third or more of the kernels share, in the figures of the median one."""
    known = [(base, head) for base, head in sides if base and head]
    alike: dict[tuple[int, bool], list[_Difference]] = {}
    for base, head in known:
        for difference in _differences(base, head):
            alike.setdefault(difference.aspect, []).append(difference)
    if not alike:
        return _SAME_STATISTICS if known else None
    least = min(len(sides) / 3, max(map(len, alike.values())))
    shared = [group for _, group in sorted(alike.items()) if len(group) >= least]
    return "; ".join(_typical(group, len(sides)) for group in shared[:MAX_PHRASES])


def _typical(group: list[_Difference], total: int) -> str:
    words, count = Counter(difference.words for difference in group).most_common(1)[0]
    remarks = ["typical"] * (count < len(group))
    if 2 * count <= len(group):
        key = list(_FORMS)[group[0].aspect[0]]
        if key in _NAMED:
            words, remarks = f"another {_FORMS[key].removesuffix(' {}')}", []
        else:
            words = sorted(group, key=lambda difference: difference.size)[len(group) // 2].words
    remarks += [f"{len(group):,} of {total:,}"] * (len(group) < total)
    return f"{words} ({', '.join(remarks)})" if remarks else words


def _differences(base: Stats, head: Stats) -> Iterator[_Difference]:
    """The most telling first."""
    base, head = comparable(base, head)
    for place, (key, form) in enumerate(_FORMS.items()):
        if key in _NAMED:
            old, new = base.get(key), head.get(key)
            if old and new and old != new:
                yield _Difference((place, True), form.format(f"{old} → {new}"), 0)
            continue
        old, new = number(base, key), number(head, key)
        if old is not None and new is not None and (words := _words(key, old, new, head)):
            yield _Difference((place, new > old), form.format(words), abs(new - old))


def _words(key: str, old: float, new: float, head: Stats) -> str | None:
    if key == "matrix_instructions":
        # They are counted as written, so only having any or none means something.
        return None if bool(old) == bool(new) else "now" if new else "no longer"
    if old == new or (key in _RESTLESS and max(old, new) < _NOTABLE * min(old, new)):
        return None
    if key == "lds_bytes":
        sizes = (format_bytes(size) if size >= 1024 else f"{size:.0f} B" for size in (old, new))
        return " → ".join(sizes) if abs(new - old) >= 1024 else None
    if key == "occupancy":
        limit = _LIMITS.get(str(head.get("occupancy_limit")), "") if new < old else ""
        return f"{old:g} → {new:g} wave{'s' * (new != 1)}{limit}"
    return f"{old:,.0f} → {new:,.0f}"
