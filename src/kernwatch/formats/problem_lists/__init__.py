"""A user's list of problems, whose kind is found from its content."""

from pathlib import Path

from kernwatch.errors import InputError
from kernwatch.formats.problem_lists import miopen
from kernwatch.formats.problem_lists.listed import Listed, ProblemList
from kernwatch.formats.problem_lists.shapes import is_header, read_csv, read_wave, warn
from kernwatch.formats.table import decode, read_tables
from kernwatch.model.workload import Step
from kernwatch.ops import plugin_faults

MAX_BYTES = 16 << 20


def read_problem_list(path: Path, step: Step | None = None) -> ProblemList:
    text = read_text(path)
    warn(plugin_faults())
    # A CSV may quote a command in its title or in a cell.
    if miopen.lists_commands(text) and not read_tables(text, is_header):
        rows = [Listed(problem) for problem in miopen.read_commands(text, path)]
    else:
        rows = read_wave(text, path) if text.lstrip().startswith("{") else read_csv(text, path)
    if not rows:
        raise InputError(f"{path} lists no problem.")
    return ProblemList(rows, "list of shapes", counted=False)


def read_text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error
    if len(data) > MAX_BYTES:
        raise InputError(f"{path} is over the limit of 16 MiB for a list of problems.")
    return decode(data)
