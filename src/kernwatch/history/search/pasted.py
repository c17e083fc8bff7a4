"""The problems that pasted text names: a library's command, an id, or a link."""

import re
from collections.abc import Container
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote

from kernwatch.errors import InputError
from kernwatch.formats.problem_lists.logs import read_log
from kernwatch.formats.workloads import other_fp8
from kernwatch.ops import built_in_ops, parse_problem

_TOOL = re.compile(r"MIOpenDriver|(?:hipblaslt|rocblas)-bench")
_COLUMN_MAJOR = "The library is column-major, so its m and n, and its A and B, are swapped here."
_ANY_FP8 = "The command does not say which fp8 family it means: FNUZ is the MI300's."


class Pasted(NamedTuple):
    # Each problem's id, and then its twin's if it may be of either fp8 family.
    problems: list[list[str]]
    # What was assumed, or why no problem came of it.
    notes: list[str]


def read_pasted(text: str, stored: Container[str]) -> Pasted | None:
    """None for ordinary words."""
    return _command(text) or _ids(text, stored)


def _command(text: str) -> Pasted | None:
    # A one-line box keeps the backslashes of a command on several lines.
    line = " ".join(text.replace("\\", " ").split()).strip("`")
    try:
        listed = read_log([f"{line}\n"], Path())
    except InputError as error:
        return Pasted([], [str(error.__cause__ or error)])
    if listed is None:
        tool = _TOOL.search(line)
        return Pasted([], [f"Paste the whole {tool[0]} command, with its flags."]) if tool else None
    problems = [
        [own.id for own in (row.problem, other_fp8(row.problem) if row.any_fp8 else None) if own]
        for row in listed.rows
    ]
    notes = [_COLUMN_MAJOR] * bool(problems and "BLAS" in listed.source)
    notes += [_ANY_FP8] * any(len(ids) > 1 for ids in problems)
    return Pasted(problems, [*notes, *listed.notes])


def _ids(text: str, stored: Container[str]) -> Pasted | None:
    """Whatever is around them is not read: the rest of a link, a title or a command."""
    plain = unquote(text)
    parts = re.split(r"""problem=|[\s,;:?&#/|<>()\[\]"'`*]""", plain)
    linked = [unquote(own.replace("+", " ")) for own in re.findall(r"[?&]problem=([^&#\s]+)", text)]
    words = dict.fromkeys([text.strip(), *linked, *(part.rstrip(".") for part in parts)])
    ids = [word for word in words if "-" in word and (word in stored or _is_id(word))]
    return Pasted([[name] for name in ids], []) if ids else None


def _is_id(word: str) -> bool:
    if word.partition("-")[0] in built_in_ops():
        with suppress(InputError):
            return bool(parse_problem(word))
    return False
