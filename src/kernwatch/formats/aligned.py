"""Tables whose columns are set apart by spaces, as pandas prints them into a log."""

import re
from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from typing import NamedTuple

_COLOUR = re.compile(r"\x1b\[[\d;?]{0,30}[A-Za-z]")
# What CI, a launcher or a quotation puts before each line.
_STAMP = r"(?:(?:\d{4}[-/])?\d\d[-/]\d\d[T ])?\d\d:\d\d:\d\d(?:[.,]\d{1,9})?(?:Z|[+-]\d\d:?\d\d)?"
_RANK = r"\[[^\]]{1,60}\](?:<std\w{3}>)?:?|\([\w ]{0,40}pid=\d{1,9}\)|\d{1,4}:(?=\s)"
_PREFIX = re.compile(
    r"(?:[^\t]{1,80}\t[^\t]{1,80}\t(?=\d{4}-))?"
    rf"(?:\s{{0,8}}(?:{_STAMP}|{_RANK}|>|(?:- )?INFO\b(?::| -)?)){{0,6}}"
)
_NUMBER = re.compile(r"[+-]?\d(?:[\d.,]{0,40}\d)?(?:e[+-]?\d{1,3})?|-?inf|nan|none|\.{2,3}", re.I)
_NO_HEADING = re.compile(r"(?<!\S)(?:--?[a-zA-Z]|(?:=|\d[\d.,]*)(?!\S))")
_WORD = re.compile(r"\S+")
_LONGEST_LINE = 4096
_MOST_PARTS = 20


class AlignedTable(NamedTuple):
    """The first of its headings and cells is pandas's row number, which has no heading."""

    line: int
    headings: list[str]
    rows: list[tuple[int, list[str]]]
    is_known: bool


def without_colours(text: str) -> str:
    return _COLOUR.sub("", text) if "\x1b" in text else text


def bare(line: str) -> str:
    """Without colours, a timestamp or a rank."""
    return _PREFIX.sub("", without_colours(line), count=1).rstrip(" \t\r\n\x1a\x00")


def is_numbered(line: str) -> bool:
    """Whether a bare line reads as a row of some table that pandas printed."""
    cells = line.split()
    return len(cells) > 2 and cells[0].isdecimal() and _are_numbers(cells)


def headings_in(line: str) -> list[str]:
    """A command or a result may name sizes too, but only they have flags and numbers."""
    if _NO_HEADING.search(line):
        return [""]
    return ["", *(line[start:end] for start, end in _heading_spans(line))]


def _heading_spans(line: str) -> list[tuple[int, int]]:
    """Brackets belong to the word before them, as in `Triton [FP16] (Time (ms))`."""
    spans: list[tuple[int, int]] = []
    depth = 0
    for word in _WORD.finditer(line):
        text = word[0]
        start = spans.pop()[0] if spans and (depth > 0 or text[0] in "([") else word.start()
        spans.append((start, word.end()))
        depth = max(depth + sum(map(text.count, "([")) - sum(map(text.count, ")]")), 0)
    return spans


def _are_numbers(cells: Sequence[str]) -> bool:
    """Whether most are."""
    return 2 * sum(bool(_NUMBER.fullmatch(cell)) for cell in cells) > len(cells)


def blocks(
    lines: list[str], start: int, is_header: Callable[[list[str]], object]
) -> list[AlignedTable]:
    """From the header at `start`. A table ends where another begins, even one that is not known."""
    found: list[AlignedTable] = []
    header, text, is_indexed = "", None, False
    for number, line in enumerate(map(bare, islice(lines, start, None)), start + 1):
        if not (cells := line.split()) or len(line) > _LONGEST_LINE or not line.strip("-=| "):
            continue
        if not found or not _is_row(cells, len(found[-1].headings)):
            text = number, line
            if not found or is_header(headings_in(line)):
                found.append(AlignedTable(number, headings_in(line), [], is_known=True))
                header, text = line, None
            continue
        if text and _starts_another(found[-1], text[1], cells, is_indexed):
            found.append(AlignedTable(text[0], headings_in(header := text[1]), [], is_known=False))
        block, text = found[-1], None
        if not block.rows:
            _fit_headings(block.headings, header, line)
            is_indexed = _is_indexed(cells, len(block.headings))
        if len(cells) > len(block.headings):
            ends = {end for _, end in [*_spans(line)[:1], *_heading_spans(header)]}
            joined = _joined(line, _spans(line), ends)
            cells = joined if len(joined) == len(block.headings) else cells
        block.rows.append((number, cells if is_indexed else ["", *cells]))
    return found


def _is_row(cells: list[str], width: int) -> bool:
    if _NUMBER.fullmatch(cells[0]) and _are_numbers(cells):
        return True
    numbers = sum(bool(_NUMBER.fullmatch(cell)) for cell in cells)
    return width - 1 <= len(cells) <= width and (numbers > 2 or (numbers > 1 and width < 5))


def _is_indexed(cells: list[str], width: int) -> bool:
    """Of a table's first row, which may be cut short."""
    if len(cells) != width - 1:
        return len(cells) > width - 1 or cells[0].isdecimal()
    return cells[0] == "0" or (cells[0].isdecimal() and "".join(cells[1:2]).endswith(".0"))


def _starts_another(block: AlignedTable, text: str, cells: list[str], is_indexed: bool) -> bool:
    """`text` stands just above the row of `cells`: it is a header, or else a line of the log."""
    if is_indexed and block.rows:
        last = block.rows[-1][1][0]
        if cells[0] == "0" or (last.isdecimal() and cells[0] == str(int(last[:18]) + 1)):
            return cells[0] == "0"
    headings = headings_in(text)[1:]
    return 0 <= len(cells) - len(headings) <= 1 < len(headings) and not any(
        map(_NUMBER.fullmatch, headings)
    )


def _spans(line: str) -> list[tuple[int, int]]:
    return [word.span() for word in _WORD.finditer(line)]


def _fit_headings(headings: list[str], header: str, row: str) -> None:
    """A heading of several words ends where its cells do."""
    cells = _spans(row)
    if len(cells) < len(headings) and not header[: cells[0][1]].strip():
        joined = _joined(header, _heading_spans(header), {end for _, end in cells})
        if len(joined) == len(cells) - 1 and row[slice(*cells[0])].isdecimal():
            headings[1:] = joined


def _joined(line: str, spans: list[tuple[int, int]], ends: set[int]) -> list[str]:
    """The words that lead up to each of `ends`, or nothing if some are left over."""
    texts, first = [], None
    for start, end in spans:
        first = start if first is None else first
        if end in ends:
            texts.append(line[first:end])
            first = None
    return texts if first is None else []


def unwrapped(lines: list[str]) -> list[str]:
    """A header that ends in a backslash has more columns below. Lines keep their numbers."""
    whole = list(lines)
    for first, *others in _wrapped_parts(lines):
        for part in others:
            for to, source in zip(first, part, strict=True):
                text = bare(lines[source]).removesuffix("\\")
                rest = text if to == first[0] else "".join(text.split(None, 1)[1:])
                whole[to] = bare(whole[to]).removesuffix("\\") + f"  {rest}\n"
                whole[source] = "\n"
    return whole


def _wrapped_parts(lines: list[str]) -> Iterator[list[list[int]]]:
    """Of each wrapped table, the indices of each part's lines."""
    filled = [(at, text) for at, line in enumerate(lines) if (text := bare(line))]
    parts: list[list[int]] = []
    numbers: list[list[str]] = []
    goes_on = False
    for at, text in [*filled, (len(lines), "end")]:
        first = "".join(text.split(None, 1)[:1])
        if parts and (first.isdecimal() or first in ("..", "...")):
            parts[-1].append(at)
            numbers[-1].append(first)
            continue
        if not goes_on:
            if 1 < len(parts) <= _MOST_PARTS and all(own == numbers[0] != [] for own in numbers):
                yield parts
            parts, numbers = [], []
        if goes_on or text.endswith(" \\"):
            parts.append([at])
            numbers.append([])
        goes_on = text.endswith(" \\")
