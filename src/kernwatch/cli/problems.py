"""`kernwatch problems`"""

from kernwatch.backends.registry import get_backend
from kernwatch.cli.options import Format, Selecting
from kernwatch.cli.output import Columns, print_records, say
from kernwatch.formats.suites import NIGHTLY, select_problems, suite_names
from kernwatch.model.metric import count_of, format_bytes, three_digits

_COLUMNS: Columns = {
    "problem": lambda row: row["problem"],
    ">GFLOP": lambda row: three_digits(row["flops"] / 1e9),
    ">data": lambda row: format_bytes(row["bytes"]),
    "tags": lambda row: ", ".join(row["tags"]),
}


def problems(selecting: Selecting, output_format: Format = "table") -> None:
    """List problems; with no selection, those of the nightly suite."""
    selection = selecting.parse()
    ops = {op for backend in selection.backend for op in get_backend(backend).ops}
    records = [
        problem.columns() | {"tags": list(tags), "flops": problem.flops, "bytes": problem.bytes}
        for problem, tags in select_problems(selection, NIGHTLY).items()
        if not ops or problem.op in ops
    ]
    print_records(records, output_format, _COLUMNS)
    if output_format == "table":
        say(f"{count_of(len(records), 'problem')}. The suites are {', '.join(suite_names())}.")
