"""The rows of iree-kernel-benchmark and rocm-gemm-benchmark, which end in the same columns.

These come in buckets of nights, and one night's problems are the next one's. So the cells that
spell a kernel are worked out once, and only the numbers are read for each row.
"""

from collections.abc import Callable, Hashable
from functools import lru_cache
from operator import itemgetter
from typing import NamedTuple

from kernwatch.errors import InputError
from kernwatch.formats.foreign.sheet import (
    MissingFlagError,
    Row,
    Sheet,
    is_absent,
    read_truth,
    rounding_of,
)
from kernwatch.formats.table import Cells, Table, read_number
from kernwatch.model.kernel import DEFAULT_VARIANT
from kernwatch.model.problem import Problem

TIME = "mean_microseconds"
_OF_ONE_NIGHT = (
    *("", "index", "vmfb_hash", TIME, "arithmetic_intensity", "tflops", "ok"),
    *("roofline_tflops", "roofline_percent"),
)
_REMEMBERED = 50_000


class Spelled(NamedTuple):
    problem: Problem
    backend: str
    variant: str = DEFAULT_VARIANT
    assumption: str | None = None


@lru_cache(maxsize=32)
def _memory(_context: Hashable) -> dict[Hashable, Spelled]:
    return {}


def read_nightly(
    sheet: Sheet, table: Table, spell: Callable[[Cells], Spelled], context: Hashable
) -> None:
    """`context` holds all that `spell` depends on, other than the row."""
    columns, mark, width = table.columns, table.mark, len(table.columns)
    known = _memory((context, columns, mark))
    spelling = itemgetter(*(i for i, name in enumerate(columns) if name not in _OF_ONE_NIGHT))
    # A column that the file lacks is read from one more cell, which is empty.
    values = itemgetter(
        *(
            columns.index(name) if name in columns else width
            for name in (TIME, "tflops", "ok", "tag", "vmfb_hash")
        )
    )
    sheet.read += len(table.rows)
    for line, cells in table.rows:
        try:
            if len(cells) != width:
                table.require_width(cells)
            spelled = known.get(key := spelling(cells))
            if spelled is None:
                spelled = spell(table.named(cells))
                if len(known) < _REMEMBERED:
                    known[key] = spelled
            sheet.rows.append(_row(line, spelled, values([*cells, ""]), mark))
            if spelled.assumption:
                sheet.assume(spelled.assumption)
        except MissingFlagError:
            raise
        except InputError as error:
            sheet.refuse(line, error)


def _row(line: int, spelled: Spelled, values: tuple[str, ...], mark: str | None) -> Row:
    problem, backend, variant, _ = spelled
    time, tflops, ok, tag, code_hash = values
    tags = (tag,) if (tag := tag.strip()) else ()
    binary = code_hash.strip().lower() or None
    if ok != "True" and ok.strip() and not read_truth(ok, "ok"):
        row = Row(line, problem, backend, None, None, variant, tags, binary)
        return row._replace(status="run_failed", reason="ok is False")
    time_us, stated = _number(time, TIME, mark), _number(tflops, "tflops", mark)
    rounding = rounding_of(tflops) if stated is not None and stated < 5 else 0.0
    return Row(line, problem, backend, time_us, stated, variant, tags, binary, "ok", None, rounding)


def _number(text: str, name: str, mark: str | None) -> float | None:
    if mark == "." and "_" not in text:
        try:
            return float(text)
        except ValueError:
            pass
    return None if is_absent(text) else read_number(text, name, mark)
