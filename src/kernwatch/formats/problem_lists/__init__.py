"""A user's list of problems, whose kind is found from its content."""

import codecs
import json
from collections.abc import Iterator
from contextlib import closing
from itertools import chain
from pathlib import Path
from typing import Any

from kernwatch.errors import InputError
from kernwatch.formats.problem_lists import aiter, shapes
from kernwatch.formats.problem_lists.chunks import CHUNK_BYTES, read_chunks, whole
from kernwatch.formats.problem_lists.listed import ProblemList
from kernwatch.formats.problem_lists.logs import read_log
from kernwatch.formats.problem_lists.model_config import is_config, read_config
from kernwatch.formats.problem_lists.trace import read_trace
from kernwatch.formats.problem_lists.trace_events import is_trace
from kernwatch.formats.table import decode, header_line
from kernwatch.model.workload import Step
from kernwatch.ops import plugin_faults


def read_problem_list(path: Path, step: Step | None = None) -> ProblemList:
    with closing(read_chunks(path)) as chunks:
        listed = _read(chunks, path, step or Step())
    if not listed.rows:
        raise InputError(" ".join([f"{path} lists no problem.", *listed.notes]))
    return listed


def read_text(path: Path) -> str:
    with closing(read_chunks(path)) as chunks:
        return decode(whole(chunks, path))


def _read(rest: Iterator[bytes], path: Path, step: Step) -> ProblemList:
    first = next(rest, b"")
    chunks, encoding = chain([first], rest), json.detect_encoding(first)
    start = first.decode(encoding, "replace")
    texts = codecs.iterdecode(chunks, encoding, "replace")
    if is_trace(start):
        _refuse_step(step, path)
        return read_trace(chunks if encoding == "utf-8" else map(str.encode, texts), path)
    shapes.warn(plugin_faults())
    if _is_json(start, is_whole=len(first) < CHUNK_BYTES):
        data = _json_object(decode(whole(chunks, path)), path)
        if is_config(data):
            return read_config(data, path, step)
        _refuse_step(step, path)
        return shapes.read_wave(data, path)
    _refuse_step(step, path)
    # A CSV may quote a command in its title or in a cell.
    if header := header_line(
        start, lambda names: shapes.is_header(names) or aiter.is_header(names)
    ):
        is_aiters = header_line(header, aiter.is_header) and not aiter.is_kernwatchs(header)
        read = aiter.read_aiter if is_aiters else shapes.read_shapes
        return read(decode(whole(chunks, path)), path)
    if listed := read_log(texts, path):
        return listed
    if start.lstrip().startswith("{"):
        _json_object(start, path)
    if start.strip():
        raise InputError(
            f"{path}: No line is a header. {shapes.which_op()} Nor is it a torch.profiler trace, "
            "a config.json, a TunableOp file or a log of MIOpen, hipBLASLt or rocBLAS."
        )
    return shapes.read_shapes("", path)


def _is_json(start: str, *, is_whole: bool) -> bool:
    """A log may start with an object too, but then goes on."""
    if not (text := start.strip()).startswith("{"):
        return False
    try:
        return json.JSONDecoder().raw_decode(text)[1] == len(text)
    except json.JSONDecodeError as error:
        return not is_whole and error.pos > len(text) // 2
    except (ValueError, RecursionError):
        return False


def _json_object(text: str, path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(text))
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path}: It is not valid JSON: {error}.") from error


def _refuse_step(step: Step, path: Path) -> None:
    if flags := [f"--{name}" for name, value in vars(step).items() if value is not None]:
        raise InputError(
            f"{path} is no model's config.json, so its sizes are fixed. Leave out "
            f"{', '.join(flags)}."
        )
