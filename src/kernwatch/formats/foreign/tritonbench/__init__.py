"""tritonbench's results: its printed table, its CSV and its JSON.

Each has the sizes in one cell, and a column `KERNEL-METRIC` for each kernel and metric.
"""

import contextlib
import csv
import re
import statistics
from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from kernwatch.errors import InputError
from kernwatch.formats.foreign.cells import is_absent, read_truth, rounding_of
from kernwatch.formats.foreign.sheet import (
    REMARKS,
    Format,
    JsonReader,
    LogReader,
    OmittedError,
    Row,
    Sheet,
    refuse_columns,
)
from kernwatch.formats.foreign.tritonbench.operators import (
    CountedProblem,
    OperatorSetup,
    command_flags,
    counted_problem,
    dense_flops,
    is_attention,
    kernel_key,
    learn_from_flops,
    setup_of,
)
from kernwatch.formats.problem_lists.logs import log_lines
from kernwatch.formats.table import column_name, decimal_mark, read_number

TRITONBENCH = "tritonbench"
_LONGEST = 20_000
_METRICS = ("latency", "tflops", "speedup", "accuracy", "gbps")
_METRIC = re.compile(rf"\w-(?:{'|'.join(_METRICS)})\b")
# One release left out a closing bracket.
_LABEL = re.compile(
    r"(\([a-z]\w{0,30} ?,[\w ,|]{1,120}\)|\bx_val\b|\(batch, heads, seqlen, dhead\b)[\"*`]*"
)
# Stands in for the sizes, whose commas separate no cells.
_MARK = "\N{OBJECT REPLACEMENT CHARACTER}"
_DELIMITER = re.compile(rf"{_MARK} *([;,|\t])|([;,|\t])[ \"*`]*{_MARK}$")
_SIZES = re.compile(
    r"\((\d{1,12}(?:, {0,3}\d{1,12}){1,9})\)"
    r"((?: local -?\d{1,9}, ?-?\d{1,9}| causal| (?:fwd|bwd)\w*){0,3})[\"*`]*"
)
_SUMMARY = re.compile(
    r"(?<![\w-])(average|geomean|hashes|min|max)\b[\"*`]*(?=$| ?[;,|\t]| +\d| {2})"
)
# One cell of a printed row, where only single spaces may be left between the cells.
_CELL = re.compile(
    r"\d\S*+(?: ?\(\S{1,20}\))?|\{[^{}]*+\}|\[[^][]*+\]"
    r"|cuda oom|not supported|\S++(?: [^\s\d]\S*+)*+"
)
_WORD = re.compile("[a-z]{3,}")
_NOISE = re.compile(r"warn|info|error|%\||```")
_SPREAD = re.compile(r" ?\([^()]{1,20}%\)$")
# Columns that are the same for every kernel.
_SHARED = ("flops", "hw_roofline", "input_shape", "op_flops", "op_gflops", "op_gbytes")
_KEY = re.compile(r"tritonbench_(\w{1,100})\[x_(.{1,200})-(\w[\w.]{0,100})\]_(\w{1,60})")
# The JSON does not name its sizes.
_ATTENTION_LABELS = {
    4: "(batch, heads, seqlen, dhead)",
    5: "(batch, heads, seqlen, seqlen_kv, dhead)",
    6: "(batch, heads, heads_kv, seqlen, seqlen_kv, dhead)",
}


class _Line(NamedTuple):
    number: int
    # What its first cell gives: nothing, if that is no tuple.
    sizes: list[int]
    mask: str
    # The other cells, or why they cannot be told apart.
    cells: list[str] | InputError


@dataclass
class _Table:
    label: str
    headings: list[str]
    command: dict[str, str] | None = None
    title: str = ""
    delimiter: str = ""
    # The words that a log puts before each line.
    prefix: list[str] = field(default_factory=list)
    # Where each printed column ends, counted from the end of the first.
    ends: list[int] = field(default_factory=list)
    lines: list[_Line] = field(default_factory=list)
    mark: str | None = "."

    def by_kernel(self, cells: list[str]) -> dict[str, dict[str, str]]:
        """Those of no kernel are under the empty name."""
        kernels: dict[str, dict[str, str]] = {"": {}}
        for heading, cell in zip(self.headings, cells, strict=False):
            kernel, _, metric = heading.rpartition("-")
            if not is_absent(cell):
                kernels.setdefault(kernel, {})[metric] = cell
        return kernels

    def named(self, sizes: list[int]) -> dict[str, int]:
        names = ["m", "n", "k"] if self.label == "x_val" else self.size_names
        return dict(zip(names, sizes, strict=True)) if len(names) == len(sizes) else {}

    @property
    def size_names(self) -> list[str]:
        return re.findall(r"\w+", self.label)


def _fits(lower: str) -> bool:
    is_named = any(f"-{metric}" in lower for metric in _METRICS)
    return is_named and any(_header(line) for _, line, _ in log_lines([lower]))


def _header(line: str) -> _Table | None:
    if len(line) > _LONGEST or not _METRIC.search(line):
        return None
    if not (found := _LABEL.search(line)):
        return None
    marked = _marked(line, found)
    if delimiters := _DELIMITER.search(marked):
        delimiter = delimiters[1] or delimiters[2]
        table = _Table(found[1], _others(marked, delimiter), delimiter=delimiter)
        while table.headings and not table.headings[-1]:
            table.headings.pop()
    elif _METRIC.search(line[: found.start()]):
        return None
    else:
        words = list(re.finditer(r"\S+", rest := line[found.end() :]))
        table = _Table(found[1], [word[0] for word in words])
        table.ends = [word.end() for word in words] if "  " in rest.strip() else []
        table.prefix = _WORD.findall(line[: found.start()])
    named = [heading for heading in table.headings if re.fullmatch(r"[\w.-]+-\w+", heading)]
    return table if named and 2 * len(named) >= sum(map(bool, table.headings)) else None


def _marked(line: str, sizes: re.Match[str]) -> str:
    return line[: sizes.start()].rstrip('"') + _MARK + line[sizes.end() :]


def _others(marked: str, delimiter: str) -> list[str]:
    """The cells but that of the sizes, which may also hold a log's prefix."""
    with contextlib.suppress(csv.Error):
        cells = next(csv.reader([marked], delimiter=delimiter, skipinitialspace=True), [])
        if any(cell.rstrip().endswith(_MARK) for cell in cells):
            return [cell.strip().strip("*`") for cell in cells if _MARK not in cell]
    return []


def _tables(sheet: Sheet, text: str) -> Iterator[_Table]:
    table, command, title = None, None, ""
    for number, line, is_ended in log_lines([text.lower().replace("\N{NO-BREAK SPACE}", " ")]):
        if header := _header(line):
            if table:
                yield table
            header.command, header.title = command, title
            if not command and table and table.command and _may_share(table, header):
                sheet.assume("A table with no command of its own is of the command before it.")
                header.command = table.command
            table, command, title = header, None, ""
        elif flags := command_flags(line[:_LONGEST]):
            command = flags
        elif table and (row := _line(table, number, line, is_ended)):
            table.lines.append(row)
        elif table and _SUMMARY.search(line[:200]):
            sheet.read, sheet.summaries = sheet.read + 1, sheet.summaries + 1
        elif config := re.search(r"run_config=(\S{1,300})", line):
            title = config[1].rpartition("/")[2]
        elif _WORD.search(line) and not _NOISE.search(line) and not _SIZES.search(line[:400]):
            title = line.strip() if len(line) < 100 else ""
    if table:
        yield table


def _may_share(first: _Table, second: _Table) -> bool:
    """As the tables before and after a change do, or those of one command's operators."""
    is_same = (first.label, first.headings) == (second.label, second.headings)
    return is_same or "," in (first.command or {}).get("op", "")


def _line(table: _Table, number: int, line: str, is_ended: bool) -> _Line | None:
    """None for a line of the log around the table."""
    found = _SIZES.search(line[:_LONGEST])
    if found and table.delimiter:
        is_row = bool(_DELIMITER.search(_marked(line, found)))
    elif found:
        is_row = _WORD.findall(line[: found.start()]) in ([], table.prefix)
    if found and is_ended and found.end() == len(line) and not (table.delimiter and is_row):
        return None  # It logs each input's sizes as it starts on them.
    if not found or not is_row:
        start = re.match(r"[ |\"]*+(\(\d|\d++(?=[;,|\t]|  ))", line)
        cut = InputError("The row does not start with its sizes; it may be cut short.")
        return _Line(number, [], "", cut) if start else None
    sizes, rest = [int(size) for size in found[1].split(",")], line[found.end() :]
    try:
        if len(rest) > _LONGEST:
            raise InputError("The row is too long to be tritonbench's.")
        cells = (
            _delimited(table, _marked(line, found)) if table.delimiter else _printed(table, rest)
        )
        if not is_ended:
            _require_whole(table, cells)
    except InputError as error:
        return _Line(number, sizes, found[2], error)
    return _Line(number, sizes, found[2], cells)


def _delimited(table: _Table, marked: str) -> list[str]:
    cells, width = _others(marked, table.delimiter), len(table.headings)
    if cells and table.delimiter == "\t":  # Those at the end of a line have been stripped.
        cells += [""] * width
    if len(cells) < width or any(cells[width:]):
        raise InputError(
            f"The row does not have the header's {width + 1} cells; it may be cut short."
        )
    return cells[:width]


def _printed(table: _Table, rest: str) -> list[str]:
    """A cell may be empty, so its place tells its column, unless the spaces were collapsed."""
    if re.match(r" [a-z]\S*+ {2}", rest):
        raise InputError(f"kernwatch does not know {rest.split()[0][:40]!r} after the sizes.")
    found, width = list(_CELL.finditer(rest)), len(table.headings)
    texts = [cell[0] for cell in found]
    if len(texts) == width:
        return texts
    if table.ends and "  " in rest:
        cells = [""] * width
        for cell in found:
            at = bisect_left(table.ends, cell.end())
            if at == width or (at and cell.start() < table.ends[at - 1]):
                break
            cells[at] = f"{cells[at]} {cell[0]}".strip()
        else:
            return cells
    for blank in ((), ("speedup", "accuracy")):
        if cells := _in_order(table, texts, blank):
            return cells
    raise InputError(
        "The row's cells do not line up with the header. Save the table with its spaces, or run "
        "tritonbench with --csv."
    )


def _in_order(table: _Table, texts: list[str], blank: tuple[str, ...]) -> list[str]:
    """A failed kernel has only its error, and with no baseline there is nothing to compare."""
    cells, left, failed, last = [], texts[::-1], None, None
    for heading in table.headings:
        kernel, _, metric = heading.rpartition("-")
        is_error = bool(left) and kernel != last and left[-1][0].isalpha()
        if kernel == failed or (metric in blank and not is_error):
            cells.append("")
        elif left:
            cells.append(left.pop())
            failed = kernel if is_error else None
        else:
            return []
        last = kernel
    return [] if left else cells


def _require_whole(table: _Table, cells: list[str]) -> None:
    """Of a last line with no end. Times have six digits or more, less any zeros at their end."""
    kernel, _, metric = table.headings[-1].rpartition("-")
    own = table.by_kernel(cells).get(kernel, {})
    last = own.get(metric, "")
    is_time = metric == "latency" or (metric == "tflops" and "latency" not in own)
    is_short = is_time and last[:1].isdecimal() and len(re.sub(r"\D", "", last).lstrip("0")) < 4
    if is_short or not (last or any(cell[0].isalpha() for cell in own.values())):
        raise InputError(
            "The last line may be cut short. If it is whole, end it with a line break."
        )


def _read_log(sheet: Sheet, text: str) -> None:
    sheet.written_by(TRITONBENCH)
    for table in _tables(sheet, text):
        _read_table(sheet, table)


def _read_table(sheet: Sheet, table: _Table) -> None:
    kernels = {heading.rpartition("-")[0] for heading in table.headings} - {""}
    shared = (heading for heading in table.headings if "-" not in heading)
    refuse_columns(name for name in shared if column_name(name) not in (*_SHARED, *REMARKS))
    setup = setup_of(sheet, table.command, table.title, table.size_names, kernels)
    whole = [(line, line.cells) for line in table.lines if isinstance(line.cells, list)]
    table.mark = decimal_mark(_SPREAD.sub("", c) for _, cells in whole for c in cells) or "."
    if is_attention(setup):
        shares = [share for line, cells in whole for share in _shares(table, line, cells)]
        if shares:
            learn_from_flops(sheet, setup, statistics.median_low(shares))
    for line in table.lines:
        with sheet.reading(line.number):
            sheet.rows += _rows(sheet, table, setup, line)


def _shares(table: _Table, line: _Line, cells: list[str]) -> Iterator[float]:
    """The FLOPs that a row shows, over those of an unmasked forward pass."""
    for metrics in () if line.mask else table.by_kernel(cells).values():
        with contextlib.suppress(InputError, KeyError):
            dense = dense_flops(table.named(line.sizes))
            if "flops" in metrics:
                yield _number(table, metrics, "flops") / dense
            else:
                ms, tflops = (_number(table, metrics, name) for name in ("latency", "tflops"))
                yield ms * tflops * 1e9 / dense


def _number(table: _Table, metrics: dict[str, str], name: str) -> float:
    text = _SPREAD.sub("", metrics[name])
    if text.startswith("[") and text.endswith("]"):  # Early releases give three quantiles.
        return statistics.median(read_number(part, name) for part in text[1:-1].split(","))
    return read_number(text, name, table.mark)


def _rows(sheet: Sheet, table: _Table, setup: OperatorSetup, line: _Line) -> list[Row]:
    if mode := re.search(r"(fwd|bwd)\w*", line.mask):
        setup = replace(setup, flags=setup.flags | {"mode": mode[0]})
    counted = counted_problem(sheet, setup, table.named(line.sizes), line.mask)
    if isinstance(line.cells, InputError):
        raise line.cells
    kernels = table.by_kernel(line.cells)
    rows = (_row(table, line.number, counted, name, kernels[name]) for name in kernels if name)
    if not (timed := [row for row in rows if row]):
        raise OmittedError("it has no latency and no tflops")
    return timed


def _row(
    table: _Table, line: int, counted: CountedProblem, kernel: str, metrics: dict[str, str]
) -> Row | None:
    backend, variant = kernel_key(kernel, counted.settings)
    row = Row(line, counted.problem, backend, None, variant=variant)
    # An error's message stands in the kernel's first column, and leaves its others empty.
    first = next(heading for heading in table.headings if heading.rpartition("-")[0] == kernel)
    error = metrics.get(first.rpartition("-")[2], "")
    if len(metrics) == 1 and re.match(r"(?!(nan|inf|true|false|pass|fail)$)[a-z]{2}", error):
        status = "unsupported" if error == "not supported" else "run_failed"
        return row._replace(status=status, reason=f"tritonbench says: {error[:200]}")
    tflops = _number(table, metrics, "tflops") if "tflops" in metrics else None
    if "latency" in metrics:
        row = row._replace(time_us=_number(table, metrics, "latency") * 1e3)
        if tflops:  # It prints 0 where it cannot count an operator's FLOPs.
            scale = (counted.problem.flops or 0) / counted.flops
            rounding = rounding_of(metrics["tflops"]) * scale
            row = row._replace(tflops=tflops * scale, rounding=rounding)
    elif tflops is not None:
        row = row._replace(time_us=counted.flops / tflops / 1e6 if tflops else 0.0, printed=tflops)
    else:
        return None
    if not read_truth(re.sub(r"[.,]0+$", "", metrics.get("accuracy", "1")[:40]), "accuracy"):
        return row.as_wrong("its output differs from the baseline's")
    return row


def _metrics(value: Any) -> dict[str, Any]:
    """A nightly run puts them beside its environment."""
    own = value.get("metrics", value) if isinstance(value, dict) else None
    return own if isinstance(own, dict) else {}


def _fits_json(_sheet: Sheet, value: Any) -> bool:
    return any(str(key).startswith("tritonbench_") for key in _metrics(value))


def _read_json(sheet: Sheet, value: Any) -> None:
    sheet.written_by(TRITONBENCH)
    sheet.counting = "entry"
    if isinstance(env := value.get("env"), dict) and isinstance(device := env.get("device"), str):
        sheet.stated = sheet.stated._replace(device=device.strip() or None)
    runs: dict[str, dict[str, dict[str, str]]] = {}
    for key, cell in _metrics(value).items():
        if (found := _KEY.fullmatch(key.lower())) and not _SUMMARY.match(found[2]):
            row = runs.setdefault(found[1], {}).setdefault(found[2], {})
            row[f"{found[3]}-{found[4]}"] = "" if cell is None else str(cell).lower()
    for name, rows in runs.items():
        headings = list(dict.fromkeys(heading for row in rows.values() for heading in row))
        table = _Table("x_val", headings, title=name)
        for number, (first, row) in enumerate(rows.items(), sheet.read + 1):
            found = _SIZES.fullmatch(first)
            sizes = [int(size) for size in found[1].split(",")] if found else []
            cells = [row.get(heading, "") for heading in headings]
            table.lines.append(_Line(number, sizes, found[2] if found else "", cells))
            if "flash_attention" in name or "blackwell_attentions" in name:
                table.label = _ATTENTION_LABELS.get(len(sizes), table.label)
        _read_table(sheet, table)


FORMATS = [
    Format(
        TRITONBENCH,
        about="""The printed table, the CSV or the JSON of `gemm`, `addmm`, `fp8_gemm`,
        `fp8_gemm_rowwise`, `flash_attention` or `blackwell_attentions`. Each kernel is a backend
        and a variant. The table records no type, layout, mask or pass, so keep the command above
        it. Otherwise they come from the FLOP counts, the title, the file's name, `--dtype` and
        `--causal`, or are the operator's defaults.""",
        log=LogReader(_fits, _read_log),
        json=JsonReader(_fits_json, _read_json),
    )
]
