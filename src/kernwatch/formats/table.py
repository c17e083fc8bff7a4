"""Tables as people save them. Every reader of CSV goes through here.

The caller says what a header looks like. That finds the delimiter too, and skips whatever
is above the table.
"""

import csv
import io
import json
import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from decimal import Decimal
from itertools import compress, islice, pairwise
from typing import IO, Any

from kernwatch.errors import InputError
from kernwatch.formats import aligned

# Numbers as people and spreadsheets write them: `1,024`, `16.000000`, `1.234,5`, `2 048`.
_OTHER = {".": ",", ",": "."}
_LONGEST = 60
_PLAIN = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)(e[+-]?\d{1,3})?|[+-]?(nan|inf|infinity)", re.A | re.I)
# One mark before exactly three digits: a thousand and more, or one and a bit.
_EITHER = re.compile(r"[+-]?[1-9]\d{0,2}([.,])\d{3}", re.A)
_GROUPED = re.compile(
    r"([+-]?[1-9]\d{0,2}([.,' ])(?:\d{2,3}\2)*\d{3})(?:(?!\2)[.,](\d*))?", re.ASCII
)
_DECIMAL = re.compile(r"[+-]?(?:\d{1,3}[.,' ])*\d*([.,])\d+(?:[eE][+-]?\d+)?", re.ASCII)


def decimal_mark(cells: Iterable[str]) -> str | None:
    """The mark that the cells which can be read only one way use, or None if there are none."""
    votes: Counter[str] = Counter()
    for cell in cells:
        if "." not in cell and "," not in cell:
            continue
        cell = cell.strip()
        if len(cell) > _LONGEST or not (match := _DECIMAL.fullmatch(cell)):
            continue
        if not _EITHER.fullmatch(cell):
            mark = match[1]
            votes[mark if cell.count(mark) == 1 else _OTHER[mark]] += 1
            if votes.total() == 50:
                break
    return votes.most_common(1)[0][0] if votes else None


def mark_among_whole(cells: Iterable[str]) -> str | None:
    """Where every number is whole, `5,120` shows that `32,000` is not 32."""
    found = (_EITHER.fullmatch(cell.strip()) for cell in cells)
    return next((_OTHER[one[1]] for one in found if one and not one[0].endswith("000")), None)


def read_number(text: str, name: str, mark: str | None = ".") -> float:
    """`mark` is the file's decimal mark, where that is known. NaN and infinity pass."""
    return float(_plain(text, name, mark))


def read_whole(text: str, name: str, mark: str | None = ".") -> int:
    if text.isascii() and text.isdecimal() and len(text) < 19:
        return int(text)
    value = Decimal(_plain(text, name, mark or mark_among_whole([text])))
    if not value.is_finite() or value != value.to_integral_value() or value.adjusted() > 18:
        raise InputError(f"{name} must be a whole number, not {text.strip()!r}.")
    _, digits, exponent = value.as_tuple()
    if int(exponent) > 0 and len(digits) > 1:
        raise InputError(
            f"{name} is {text.strip()!r}, which may have been rounded. Write all its digits."
        )
    return int(value)


def _plain(text: str, name: str, mark: str | None) -> str:
    cell = unicodedata.normalize("NFKC", text[: 4 * _LONGEST]).strip().removeprefix("'")
    cell = cell.replace("\N{MINUS SIGN}", "-").replace("\N{RIGHT SINGLE QUOTATION MARK}", "'")
    if not cell:
        raise InputError(f"{name} is empty.")
    if either := _EITHER.fullmatch(cell):
        small, large = cell.replace(",", "."), cell.replace(either[1], "")
        if mark is None:
            raise InputError(
                f"{name} is {cell!r}, which may mean {float(small):g} or {large}, and no other "
                "number in the file shows its decimal mark. Save it without thousands separators, "
                "with commas between the cells."
            )
        return small if either[1] == mark else large
    if len(cell) <= _LONGEST:
        if grouped := _GROUPED.fullmatch(cell):
            return grouped[1].replace(grouped[2], "") + "." + (grouped[3] or "")
        if _PLAIN.fullmatch(plain := cell.replace(",", ".")):
            return plain
    raise InputError(f"{name} must be a number, not {text.strip()[:_LONGEST]!r}.")


# With more to choose from, a short file's few accents would be misread.
_ENCODINGS = (
    *("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-le", "utf-32-be"),
    "cp1252",
)
MAX_LINES = 2_000_000
Columns = tuple[str, ...]
IsHeader = Callable[[Columns], object]

ALIGNED = " "
_DELIMITERS = (",", ";", "\t", "|", ALIGNED)
_TEXT_ABOVE = 1 << 19
_LONGEST_HEADER = 4096
_STRAY_QUOTES = 20
_RULE = re.compile(r"[\s>|:+]*+-[\s|:+-]*+")
_MARKUP = re.compile(r"^[ >]*>|\*\*|`|<br ?/?>")
_WRAPPED = re.compile(r" \\ *[\r\n]")
_SPLIT_NAMES = {"t_a": "ta", "t_b": "tb"}
# A version or a date in these says nothing of how the file writes its numbers.
_TEXT_COLUMNS = {
    *("suite", "tag", "tags", "name", "project", "branch", "device", "backend", "variant"),
    *("date", "reason", "note", "suspect"),
}
_BLANK = " `\t\r\n\x1a\x00\N{NO-BREAK SPACE}"

csv.field_size_limit(max(csv.field_size_limit(), 16 << 20))


@dataclass
class Table:
    """A header and the rows under it, each with its line number. Cells are not stripped."""

    columns: Columns
    line: int
    delimiter: str = ","
    rows: list[tuple[int, list[str]]] = field(default_factory=list)
    # The lines since the header before this one, or since the start of the file.
    above: list[str] = field(default_factory=list)
    # The file's decimal mark, or None if nothing shows it.
    mark: str | None = "."
    headings: Sequence[str] = ()
    # The lines from its header to the next one, or to the end of the file.
    below: list[str] = field(default_factory=list)
    # Of an aligned table, the lines among those where a table with an unknown header starts.
    unknown_below: list[int] = field(default_factory=list)

    def heading(self, at: int) -> str:
        """A column's name as the file writes it."""
        return self.headings[at].strip() if at < len(self.headings) else self.columns[at]

    def named(self, cells: list[str]) -> "Cells":
        return Cells(self, cells)

    def require_width(self, cells: list[str]) -> None:
        width = len(self.columns)
        if len(cells) > width:
            fix = f"Put quotes around a cell that holds {self.delimiter!r}"
            if self.delimiter == ALIGNED:
                fix = "If a cell holds spaces, save the table as CSV"
            raise InputError(f"The row has {len(cells)} cells and the header {width}. {fix}.")
        if len(cells) < width:
            raise InputError(
                f"The row has {len(cells)} of the header's {width} cells; it may be cut short."
            )


class Cells(dict[str, str]):
    """One row's cells that are not empty, by column. Of a repeated column, the first counts."""

    def __init__(self, table: Table, cells: list[str]) -> None:
        self._mark, self.columns = table.mark, table.columns
        for name, cell in zip(table.columns, cells, strict=False):
            if text := cell.strip():
                self.setdefault(name, text)

    def __missing__(self, name: str) -> str:
        raise InputError(f"{name} is empty.")

    def whole(self, name: str) -> int:
        return read_whole(self[name], name, self._mark)

    def number(self, name: str) -> float:
        return read_number(self[name], name, self._mark)


def decode(data: bytes) -> str:
    import chardet  # `measure` must work without it.

    found = chardet.detect(data, include_encodings=_ENCODINGS, max_bytes=len(data) + 1)
    text = data.decode(found["encoding"] or "utf-8", "replace")
    return text.replace("\n\ufeff", "\n").lstrip("\ufeff")


def column_name(heading: str) -> str:
    """`Tile config` is tile_config, and `Runtime (ms)` is runtime_ms."""
    name = re.sub(r"[\W_]+", "_", heading.casefold().replace("μ", "u")).strip("_")
    return _SPLIT_NAMES.get(name, name)


def split_lines(text: str) -> list[str]:
    """With their ends, and split only where an editor would."""
    if max(text.count("\n"), text.count("\r")) > MAX_LINES:
        raise InputError(f"It is over the limit of {MAX_LINES:,} lines; split it.")
    return io.StringIO(text, newline="").readlines()


def read_tables(text: str, is_header: IsHeader) -> list[Table]:
    """Each header starts a table, a repeated one too."""
    lines = written = split_lines(text)
    unwrapped = aligned.unwrapped(lines) if _WRAPPED.search(text) else lines
    if (found := _first_header(unwrapped, is_header)) is None:
        return []
    start, delimiter = found
    if delimiter == ALIGNED:
        return _completed(_aligned_tables(unwrapped, start, is_header), written)
    if delimiter == "|":
        lines = _without_markup(lines, start)
    first = _table(_headings(lines[start], delimiter), start + 1, delimiter)
    return _completed(_tables(lines, first, is_header), written)


def header_line(text: str, is_header: IsHeader) -> str | None:
    """The first, as it is written."""
    lines = split_lines(text[: 2 * _TEXT_ABOVE])
    found = _first_header(lines, is_header)
    return lines[found[0]] if found else None


def read_headless(text: str, columns: Columns, delimiter: str) -> list[Table]:
    lines = split_lines(text)
    return _completed(_tables(lines, Table(columns, 0, delimiter), lambda _: False), lines)


def _first_header(lines: list[str], is_header: IsHeader) -> tuple[int, str] | None:
    passed = 0
    for number, line in enumerate(lines):
        if len(line) < _LONGEST_HEADER and line.strip():
            for delimiter in _DELIMITERS:
                if (delimiter in line or delimiter == ",") and is_header(
                    _names(_headings(line, delimiter))
                ):
                    return number, delimiter
        if (passed := passed + len(line) + 10) > _TEXT_ABOVE:
            break
    return None


def _without_markup(lines: list[str], start: int) -> list[str]:
    """Of a Markdown table: its rule, emphasis and quote marks, and the prose below it."""
    if not any(map(_RULE.fullmatch, lines[start + 1 : start + 4])):
        return lines
    rows = (
        "\n" if "|" not in line or _RULE.fullmatch(line) else _MARKUP.sub("", line)
        for line in lines[start:]
    )
    return [*lines[:start], *rows]


def _completed(tables: list[Table], lines: list[str]) -> list[Table]:
    mark = decimal_mark(_values(tables))
    delimiter = tables[0].delimiter
    # Only where commas separate the cells, or none is seen, is a point the decimal mark by default.
    if mark is None and delimiter != ";":
        mark = "." if delimiter == "," or not any("," in c for c in _values(tables)) else None
    previous = 0
    for table in tables:
        table.mark = mark
        table.above, previous = lines[previous : max(table.line - 1, 0)], table.line
    for table, after in pairwise(tables):
        table.below = after.above
    tables[-1].below = lines[previous:]
    return tables


def _values(tables: list[Table]) -> Iterator[str]:
    for table in tables:
        numeric = [name not in _TEXT_COLUMNS for name in table.columns]
        for _, cells in table.rows:
            yield from compress(cells, numeric)


def _headings(line: str, delimiter: str) -> list[str]:
    if delimiter == ALIGNED:
        return aligned.headings_in(aligned.bare(line))
    return next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])


def _table(headings: list[str], line: int, delimiter: str) -> Table:
    return Table(_names(headings), line, delimiter, headings=headings)


def _names(cells: list[str]) -> Columns:
    names = [column_name(cell) for cell in cells]
    while names and not names[-1]:
        names.pop()
    return tuple(names)


def _tables(lines: list[str], table: Table, is_header: IsHeader) -> list[Table]:
    tables = [table]
    for number, cells in _records(lines, table.line, table.delimiter):
        if not any(map(str.isdecimal, cells)):  # Most rows skip the slower checks.
            if not "".join(cells).strip(_BLANK):
                continue
            if is_header(_names(cells)):
                tables.append(table := _table(cells, number, table.delimiter))
                continue
        while len(cells) > len(table.columns) and not cells[-1].strip(_BLANK):
            cells.pop()
        table.rows.append((number, cells))
    return tables


def _records(lines: list[str], start: int, delimiter: str) -> Iterator[tuple[int, list[str]]]:
    if '"' not in "".join(lines) and max(map(len, lines)) < csv.field_size_limit():
        plain = csv.reader(islice(lines, start, None), delimiter=delimiter, skipinitialspace=True)
        return enumerate(plain, start + 1)
    return _quoted_records(lines, start, delimiter)


def _quoted_records(
    lines: list[str], start: int, delimiter: str
) -> Iterator[tuple[int, list[str]]]:
    """A quote that is never closed invalidates its own line, but not the lines after it."""
    for _ in range(_STRAY_QUOTES):
        rest = islice(lines, start, None)
        reader = csv.reader(rest, delimiter=delimiter, skipinitialspace=True)
        done = 0
        try:
            for cells in reader:
                if reader.line_num > done + 1 and not _well_quoted(
                    lines[start + done : start + reader.line_num], delimiter
                ):
                    break
                yield start + done + 1, cells
                done = reader.line_num
            else:
                return
        except csv.Error:
            pass
        start += done + 1
        yield start, [lines[start - 1]]
    raise InputError(f"Line {start} is one of many with a quote that is never closed.")


def _well_quoted(lines: list[str], delimiter: str) -> bool:
    try:
        list(csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True))
    except csv.Error:
        return False
    return True


def _aligned_tables(lines: list[str], start: int, is_header: IsHeader) -> list[Table]:
    tables: list[Table] = []
    for block in aligned.blocks(lines, start, lambda headings: is_header(_names(headings))):
        if block.is_known:
            tables.append(_table(block.headings, block.line, ALIGNED))
            tables[-1].rows = block.rows
        else:
            tables[-1].unknown_below.append(block.line)
    return tables


# Writing CSV that is safe to open in a spreadsheet.

# Text that starts like a formula gets an apostrophe. So does text that would lose its own
# apostrophe or its leading space on the way back.
_GUARDED = re.compile(r"'*[=+\-@\s]")


def write_csv(records: Sequence[Mapping[str, Any]], file: IO[str]) -> None:
    """The columns are the keys of all records, in order of first appearance."""
    if columns := list(dict.fromkeys(key for record in records for key in record)):
        write_rows(columns, records, file)


def write_rows(columns: Sequence[str], records: Iterable[Mapping[str, Any]], file: IO[str]) -> None:
    writer = csv.writer(_UnixLines(file))
    writer.writerow(columns)
    writer.writerows([_cell(record.get(column)) for column in columns] for record in records)


def guarded(text: str) -> str:
    return f"'{text}" if _GUARDED.match(text) else text


def unguarded(cell: str) -> str:
    """The text that a cell was written for."""
    return cell[1:] if cell.startswith("'") and _GUARDED.match(cell) else cell


class _UnixLines:
    """Some Pythons quote a carriage return only if the writer's own line end has one."""

    def __init__(self, file: IO[str]) -> None:
        self._file = file

    def write(self, line: str) -> int:
        return self._file.write(line.removesuffix("\r\n") + "\n")


def _cell(value: Any) -> Any:
    if isinstance(value, list | dict):
        return json.dumps(value, ensure_ascii=False)
    return guarded(value) if isinstance(value, str) else value
