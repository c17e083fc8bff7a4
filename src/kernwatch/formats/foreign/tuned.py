"""What the readers of GEMM libraries' and tuners' files share."""

import re
import statistics
from collections.abc import Collection, Mapping
from typing import NamedTuple

from kernwatch.errors import InputError
from kernwatch.formats.foreign.cells import is_absent
from kernwatch.formats.foreign.sheet import MissingFlagError, OmittedError, Row, Sheet
from kernwatch.formats.table import Cells, Table
from kernwatch.model.device import listed_target
from kernwatch.model.kernel import parse_variant, variant_name

Settings = Mapping[str, object]
CUT_SHORT = "The file ends inside this row, so it may be cut short. If it is whole, end the line."


class Chip(NamedTuple):
    """As a tuner records it. Either part may be unknown."""

    target: str = ""
    cus: int = 0

    def __str__(self) -> str:
        return " with ".join(filter(None, (self.target, f"{self.cus} CUs" * bool(self.cus))))


_CHIPS = {
    **dict.fromkeys(("MI300X", "MI325X"), Chip("gfx942", 304)),
    **dict.fromkeys(("MI350X", "MI355X"), Chip("gfx950", 256)),
    "MI300A": Chip("gfx942", 228),
    "MI308X": Chip("gfx942", 80),
    "MI250X": Chip("gfx90a", 110),
    "MI210": Chip("gfx90a", 104),
}


def chip_in(cells: Cells, target_column: str, cus_column: str) -> Chip:
    target = cells.get(target_column, "").partition(":")[0].lower()
    if is_absent(target):
        target = ""
    elif not re.fullmatch(r"gfx[0-9a-f]{3,4}", target):
        raise InputError(f"{target_column} must be a target such as gfx942, not {target[:40]!r}.")
    return Chip(target, cells.whole(cus_column) if cus_column in cells else 0)


def own_chip(sheet: Sheet, chips: Collection[Chip]) -> Chip:
    """Of the device, for a file whose rows ran on `chips`."""
    own = _CHIPS.get(sheet.device.upper().removeprefix("AMD INSTINCT "))
    own = own or Chip(listed_target(sheet.device) or "")
    fitting = [chip for chip in chips if _fits(chip, own)]
    targets = {chip.target for chip in fitting if chip.target}
    if len(targets) > 1 or len({chip.cus for chip in fitting} - {0}) > 1:
        names = ", ".join(sorted(map(str, filter(any, fitting)))[:8])
        raise MissingFlagError(
            f"It has rows of several cards: {names}. Give --device as one of "
            f"{', '.join(sorted(_CHIPS))}, or keep only one card's rows."
        )
    if target := own.target or next(iter(targets), ""):
        sheet.ran_on(target)
    return own


def require_own(sheet: Sheet, chip: Chip, own: Chip) -> None:
    if not _fits(chip, own):
        raise OmittedError(f"it ran on a card of {chip}, and {sheet.device} is {own}")


def _fits(chip: Chip, own: Chip) -> bool:
    return all(not one or not other or one == other for one, other in zip(chip, own, strict=True))


def named_variant(settings: Settings) -> str:
    return variant_name({name: _word(value) for name, value in settings.items()})


def _word(value: object) -> str:
    return re.sub(r"[^\w.]", "_", str(value)[:60], flags=re.ASCII)


def told_apart(sheet: Sheet, rows: list[tuple[Row, Settings]]) -> list[Row]:
    """The choice of a kernel enters a variant's name only where rows with one key differ in it.

    A series then goes on when its one call is tuned again. `Settings` leave out their defaults.
    """
    groups: dict[tuple[str, str, str], list[Settings]] = {}
    for row, settings in rows:
        groups.setdefault(row.key, []).append(settings)
    shared = {key: set.intersection(*(set(s.items()) for s in own)) for key, own in groups.items()}
    if unnamed := sorted({name for own in shared.values() for name, _ in own}):
        sheet.assume(
            f"Its {', '.join(unnamed)} made no variant, since no two rows of one kernel differ in "
            "that. Import calls that do differ as one file."
        )
    named = []
    for row, settings in rows:
        if own := dict(settings.items() - shared[row.key]):
            row = row._replace(variant=named_variant(parse_variant(row.variant) | own))
        named.append(row)
    return named


def padding(
    sizes: tuple[int, int, int], trans_a: bool, trans_b: bool, leading: Mapping[str, int]
) -> dict[str, object]:
    """The leading dimensions of a column-major GEMM that are not those of dense matrices."""
    m, n, k = sizes
    dense = {"lda": k if trans_a else m, "ldb": n if trans_b else k, "ldc": m, "ldd": m}
    return {name: size for name, size in leading.items() if size != dense[name]}


def unended_line(tables: list[Table]) -> int | None:
    """The number of the file's last line, if that has no end."""
    below = tables[-1].below
    return tables[-1].line + len(below) if below and below[-1][-1:].strip() else None


def require_whole_time(times: list[str], usual: int = 0) -> None:
    """The last ends the file, and is cut short if it has fewer digits than the others have."""
    digits = list(map(significant_digits, times))
    usual = statistics.median_low(digits[:-1]) if digits[:-1] else usual
    if digits[-1] < max(1, min(5, usual)) and times[-1].lower() not in ("inf", "nan", "-1"):
        raise InputError(CUT_SHORT)


def significant_digits(number: str) -> int:
    return len(re.sub(r"\D", "", number.lower().partition("e")[0]).lstrip("0"))
