"""What people write around their tables: titles, headings, a log's banners and a file's name."""

import re
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import dropwhile, islice, takewhile
from typing import NamedTuple

from kernwatch.errors import InputError
from kernwatch.formats.aligned import bare
from kernwatch.formats.table import Table

_LONGEST = 1000
_TYPE = re.compile(
    r" (b?f16|fp16|b?float16|fp?32|float32|tf32|fp?64|int8|i8|int4|(?:mx|nv)?fp[46]|mxfp8|bf8"
    r"|(?:fp?8|float8)(?: ?e4m3| ?e5m2)?(?:fnuz|fn)?|e4m3|e5m2)(?= )"
)
_SAME_TYPE = {
    **dict.fromkeys(("fp16", "float16"), "f16"),
    **dict.fromkeys(("fp32", "float32"), "f32"),
    **{"bfloat16": "bf16", "int8": "i8", "f8": "fp8", "float8": "fp8"},
}
_MASK = re.compile(r" ((?:no[nt]?|without) ?)?causal( (?:false|no|off|0))?(?= )")
_HEADING = re.compile(r"(#{1,6})\s")
# What a script prints between the runs of a tool, or a person between its outputs.
_BANNER = re.compile(r"#{1,6}\s|[=*#>-]{2,}")
# Triton prints this itself.
_REPORT = re.compile(r"\w+[-_][\w=.,-]+:")
_SIDE = re.compile(
    r" (before|after|base|baseline|old|new|main|master|trunk|(un)?patched|original|optimi[sz]ed"
    r"|(un)?tuned|pr|branch|commit|with|without) "
)
_COUNTER = re.compile(
    r" (run|repeat|repetition|rep|iteration|iter|trial|round|pass|attempt) \d+( of \d+| \d+)?(?= )"
)
_SENTENCE = re.compile(r"(?<!\S)(?:[A-Za-z]++ ){3}")
_NUMBER = re.compile(r"(?<![\w.])\d")


class Title(NamedTuple):
    """It holds from its line to the next one's."""

    line: int
    # The nearest first.
    texts: tuple[str, ...]

    def __str__(self) -> str:
        return repr(" / ".join(reversed(self.texts))[:120]) if self.texts else "no title"


def spaced(text: str) -> str:
    """Its words in lower case, each between two spaces."""
    return f" {' '.join(re.findall(r'[a-z0-9]+', text.lower()))} "


def types_in(text: str) -> set[str]:
    names = (re.sub("^(fp8|float8|f8) ?(?=e)", "", name) for name in _TYPE.findall(spaced(text)))
    return {_SAME_TYPE.get(name) or re.sub("^(?=e.*fn)", "f8", name) for name in names}


def masks_in(text: str) -> set[bool]:
    return {not any(found) for found in _MASK.findall(spaced(text))}


def says_backward(text: str) -> bool:
    return bool(re.search(" (backwards?|bwd) (?!compat)", spaced(text)))


def titled_tables(tables: Sequence[Table]) -> Iterator[tuple[Table, Title]]:
    """Of tables that people write. A row with one cell of text is the title of those below it."""
    headings: list[tuple[int, str]] = []
    title, rows = Title(0, ()), set[int]()
    for table in tables:
        first = table.line - len(table.above)
        lines = [_plain(line) for at, line in enumerate(table.above, first) if at not in rows]
        for line in lines:
            if found := _HEADING.match(line):
                level = len(found[1])
                headings = [*(own for own in headings if own[0] < level), (level, _words(line))]
        if any(lines):
            texts = _paragraph(lines), *(text for _, text in reversed(headings))
            title = Title(0, tuple(filter(None, texts)))
        parts = list(_parts(table, title._replace(line=table.line), is_last=table is tables[-1]))
        rows = _lines_of(part for part, _ in parts) if table is not tables[-1] else rows
        yield from parts


def _parts(table: Table, title: Title, *, is_last: bool) -> Iterator[tuple[Table, Title]]:
    # In these, a lone cell may be a benchmark with no time.
    is_named = not {"name", "problem"}.isdisjoint(table.columns)
    rows, end = table.rows, len(table.rows)
    while end and not is_last and _lone_text(rows[end - 1][1], table):
        end -= 1
    start, own = 0, title
    for at in () if is_named else range(end - 1):
        if text := _lone_text(rows[at][1], table):
            yield replace(table, line=own.line, rows=rows[start:at]), own
            outer = own.texts if at == start else title.texts
            start, own = at + 1, Title(rows[at][0], (text, *outer[:9]))
    yield replace(table, line=own.line, rows=rows[start:end]), own


def _lone_text(cells: list[str], table: Table) -> str:
    if 1 < len(cells) == len(table.columns) < 3 or any(map(str.strip, cells[2:])):
        return ""
    text, *others = [cell for cell in cells if cell.strip()] or [""]
    return "" if others or not re.search(r"[^\W\d_]{2}", text[:_LONGEST]) else _words(text)


def _plain(line: str) -> str:
    """Empty for a rule or a code fence."""
    text = bare(line[:_LONGEST]).strip()
    return text if re.search(r"[^\W_]", text) and not text.startswith("```") else ""


def _words(line: str) -> str:
    return line[:_LONGEST].strip(' \t#=*>_`|,;:"-')


def _paragraph(lines: list[str]) -> str:
    """The last, unless a heading follows it."""
    upwards = dropwhile(lambda line: not line, reversed(lines))
    own = takewhile(lambda line: line and not _HEADING.match(line), islice(upwards, 20))
    return " ".join(map(_words, reversed(list(own))))


def prose_of(lines: Sequence[str], tables: Iterable[Table]) -> Iterator[tuple[int, str]]:
    """The lines that are in no table."""
    tabled = _lines_of(tables)
    return ((at, line[:_LONGEST]) for at, line in enumerate(lines, 1) if at not in tabled)


def _lines_of(tables: Iterable[Table]) -> set[int]:
    return {line for table in tables for line, _ in [(table.line, ()), *table.rows]}


def banners_in(lines: Iterable[str]) -> Iterator[Title]:
    """The lines of a log that say what the results below them are of, such as `== after ==`."""
    for number, line in enumerate(lines, 1):
        if len(line) > 160 or len(_NUMBER.findall(text := bare(line).strip())) > 2:
            continue
        if _REPORT.match(text):
            continue
        words = spaced(text)
        is_telling = _SIDE.search(words) or _TYPE.search(words) or _MASK.search(words)
        is_marked = _BANNER.match(text) and "--" not in text.strip("-")
        if (
            words.strip()
            and words.count(" ") <= 9
            and (is_marked or (is_telling and words.count(" ") <= 5))
        ):
            yield Title(number, (_words(text),))


def remarks_in(lines: Sequence[str]) -> list[tuple[int, str]]:
    """A log's banners and sentences."""
    sentences = ((at, line[:_LONGEST]) for at, line in enumerate(lines, 1))
    return sorted(
        [(title.line, title.texts[0]) for title in banners_in(lines)]
        + [(at, text) for at, text in sentences if _SENTENCE.search(text)]
    )


def require_one_title(titles: Sequence[Title], repeats: Iterable[tuple[str, list[int]]]) -> None:
    """A kernel's rows become their median, which is no time of either of two builds or cards.

    `repeats` pairs a kernel's name with its rows' lines.
    """
    titles = [Title(0, ()), *titles]
    starts = [title.line for title in titles]
    meanings = [_COUNTER.sub("", spaced(" ".join(title.texts))).split() for title in titles]
    for kernel, lines in repeats:
        first, *others = (bisect_right(starts, line) - 1 for line in lines)
        for line, other in zip(lines[1:], others, strict=True):
            if meanings[other] != meanings[first]:
                raise InputError(
                    f"{kernel[:120]} is in line {lines[0]}, under {titles[first]}, and in line "
                    f"{line}, under {titles[other]}. Import each part as a file of its own, with "
                    "its own --commit, --device or --backend. If the rows are repeats, delete the "
                    "titles."
                )
