"""iree-turbine's `iree-boo-driver`: its CSV, with columns for each backend, and its console."""

import re
from dataclasses import dataclass, field

from kernwatch.errors import InputError
from kernwatch.formats.foreign.boo.commands import BooCommand, read_boo_command
from kernwatch.formats.foreign.cells import is_absent
from kernwatch.formats.foreign.sheet import Format, LogReader, OmittedError, Row, Sheet, TableReader
from kernwatch.formats.problem_lists.logs import log_lines
from kernwatch.formats.table import Cells, Columns, Table, column_name, read_number
from kernwatch.model.kernel import variant_name

NAME = "iree-boo-driver"
_DEFAULT = "iree_boo_experimental"
# Old releases give only the least time.
_COLUMN = re.compile(
    r"(?:((?:iree|torch|inductor)\w{0,40}?)_)?(min_time|min|max|mean|stddev|num_dispatches)(?:_us)?"
)
_NUMERICS = re.compile(r"numerics\w*|structured_test\w*|(?:boo|pytorch)_(?:gpu|pytorch)_\w+")
# What stands for every statistic of a run that has none.
_FAILURES = {
    "n.a.": ("run_failed", "the driver says N.A."),
    "failed to collect timing info": ("invalid", "the profiler recorded no kernel"),
    "no timing info": ("invalid", "the profiler recorded no kernel"),
    "incomplete profiling data": ("invalid", "the profiler missed some dispatches"),
    "multiple dispatches": ("invalid", "this release gives no time for several dispatches"),
}
_NO_TIME = "the driver gave no time for it"
# With more for each iteration, the count of iterations is more likely to be what is wrong.
_MOST_DISPATCHES = 16


@dataclass
class _Timing:
    """Of one backend, as the driver names it."""

    backend: str
    time_us: float | None = None
    is_least: bool = False
    per_call: float | None = None
    is_one_kernel: bool = False
    may_be_cut: bool = False
    failure: tuple[str, str] | None = None


def _rows(
    sheet: Sheet, line: int, command: BooCommand, timings: list[_Timing], wrong: str | None
) -> list[Row]:
    if not timings:
        raise OmittedError(_NO_TIME)
    rows = []
    for timing in timings:
        backend, settings = _kernel(timing.backend)
        settings |= {"bias": "1"} if command.has_bias else {}
        settings |= {"time": "min"} if timing.is_least else {}
        label = sheet.hints.backend if "backend" in sheet.used else None
        row = Row(line, command.problem, label or backend, None, variant=variant_name(settings))
        if timing.failure:
            rows.append(row._replace(status=timing.failure[0], reason=timing.failure[1]))
        elif wrong and backend == "iree":
            rows.append(row._replace(status="wrong", reason=wrong, printed=timing.time_us))
        else:
            rows.append(_for_one_call(sheet, row._replace(time_us=timing.time_us), timing))
    return rows


def _kernel(name: str) -> tuple[str, dict[str, str]]:
    """The backend, and the settings that keep its several paths apart."""
    if name in (_DEFAULT, "iree", "torch"):
        return name.partition("_")[0], {}
    backend = "iree" if name.startswith("iree") else "torch"
    path = re.sub(r"\W", "_", name.removeprefix(f"{backend}_"), flags=re.ASCII)
    return backend, {"path": path}


def _for_one_call(sheet: Sheet, row: Row, timing: _Timing) -> Row:
    """The mean is a call's if it has several kernels, but one dispatch's if it repeats one."""
    if timing.may_be_cut:
        return row._replace(suspect="it ends the file without its two decimals, so may be cut off")
    count = timing.per_call
    if count is None or not count > 1 or row.time_us is None:
        return row
    if timing.is_one_kernel and count.is_integer():
        if count > _MOST_DISPATCHES:
            return row._replace(suspect=f"it may be the time of one of {count:g} dispatches")
        sheet.assume(
            "Where a call dispatches one kernel several times, the driver's mean is one "
            "dispatch's, so it is multiplied by their number."
        )
        return row._replace(time_us=row.time_us * count, printed=row.time_us)
    if not timing.is_one_kernel and not count.is_integer() and count < _MOST_DISPATCHES:
        return row._replace(suspect=f"the profiler saw {count:g} dispatches a call, so missed some")
    return row


def _begin(sheet: Sheet, backends: set[str]) -> None:
    sheet.written_by(NAME)
    if len({_kernel(name)[0] for name in backends}) == 1:
        sheet.used.add("backend")


def _time_columns(columns: Columns) -> dict[str, str]:
    """Each backend's."""
    found = filter(None, map(_COLUMN.fullmatch, columns))
    return {
        one[1] or "iree": one[0]
        for one in found
        if one[2] == "min_time" or (one[1] and one[2] == "mean")
    }


def _is_header(columns: Columns) -> bool:
    return "arguments" in columns and bool(_time_columns(columns))


def _read_tables(sheet: Sheet, tables: list[Table]) -> None:
    _begin(sheet, {name for table in tables for name in _time_columns(table.columns)})
    for table in tables:
        _read_table(sheet, table)


def _read_table(sheet: Sheet, table: Table) -> None:
    times = _time_columns(table.columns)
    stats = {
        (found[1] or "iree", found[2]): found[0]
        for found in filter(None, map(_COLUMN.fullmatch, table.columns))
        if (found[1] or "iree") in times
    }
    numerics = list(filter(_NUMERICS.fullmatch, table.columns))
    sheet.require_known(table, {"arguments", *stats.values(), *numerics})
    for _, cells in table.rows:
        # A run that ends early writes one mark, and no more cells.
        if len(cells) == 2 and cells[1].strip().lower() in (*_FAILURES, "untimed"):
            cells += [""] * (len(table.columns) - 2)

    def read_row(line: int, cells: Cells) -> list[Row]:
        command = read_boo_command(cells["arguments"], sheet)
        timings = []
        for backend, column in times.items():
            text = cells.get(column, "").lower()
            if is_absent(text) or text == "untimed":
                continue
            timing = _Timing(backend, is_least="min_time" in column, failure=_FAILURES.get(text))
            timings.append(timing)
            if timing.failure:
                continue
            timing.time_us = cells.number(column)
            if timing.is_least and (line, column) == (table.rows[-1][0], table.columns[-1]):
                timing.may_be_cut = not re.search(r"[.,]\d\d", text)
            if (count := stats.get((backend, "num_dispatches"))) in cells:
                timing.per_call = cells.whole(str(count)) / command.iterations
                least = cells.get(stats.get((backend, "min"), ""), "")
                timing.is_one_kernel = least[:1].isdecimal()
        failed = (name for name in numerics if cells.get(name, "").lower().startswith("fail"))
        wrong = next((f"{name} says {cells[name]:.100}" for name in failed), None)
        return _rows(sheet, line, command, timings, wrong)

    sheet.read_rows(table, read_row)


# The console. Old releases print the command with no mark, and one line of statistics.
_COMMAND = re.compile(
    r"(?:>>> ?|^|[\]\dZ]:? )((?:conv|gemm|layernorm|bnorm)(?:b?fp16)?(?: -.*|$)|aten::\w+ '?\[.*)"
)
_PER_LAUNCH = re.compile(
    r"per-launch (?:gpu (mean|min) time|# gpu kernel dispatches) \(([\w -]{1,50})\): ?(\S*)"
)
_KERNEL_STATS = re.compile(r">>> ?min=\S+ max=\S+ mean=(\S+)us stddev=")
_ERROR = re.compile(r">>> error|traceback \(most recent|>>> failed to collect")
_WRONG = re.compile(r"(?:numerics|verdict): fail.*")


@dataclass
class _Output:
    """What follows one command."""

    line: int
    command: str
    is_marked: bool = True
    # Each backend's statistic, time, dispatches for a call, and count of kernels.
    times: list[tuple[str, str, str, str, int]] = field(default_factory=list)
    plain_means: list[str] = field(default_factory=list)
    error: str | None = None
    wrong: str | None = None


def _fits_console(lower: str) -> bool:
    if ">>>" not in lower:
        return False
    return "per-launch" in lower or ("us stddev=" in lower and "conv" in lower)


def _outputs(text: str) -> list[_Output]:
    outputs = [_Output(0, "")]
    kernels, dispatches = 0, ""
    for number, written, _ in log_lines([text]):
        written = " ".join(written.split())
        line, output = written.lower(), outputs[-1]
        if found := _PER_LAUNCH.search(line):
            if found[1]:
                if not output.command:
                    outputs.append(output := _Output(number, ""))
                output.times.append(
                    (column_name(found[2]), found[1], found[3], dispatches, kernels)
                )
            kernels, dispatches = (0, "") if found[1] else (kernels, found[3])
        elif found := _KERNEL_STATS.search(line):
            kernels += 1
            if not output.is_marked:
                output.plain_means.append(f"{found[1]}us")
        elif _ERROR.search(line):
            output.error, kernels = written[-200:], 0
        elif found := _WRONG.search(line):
            output.wrong = written[found.start() :][:200]
        elif "failed to parse" not in line and (found := _COMMAND.search(written)):
            outputs.append(_Output(number, found[1], is_marked=">>>" in line))
            kernels, dispatches = 0, ""
        elif ">>> " in line and re.search(r">>> [\w:]+ ['-]", line):  # Another operator's.
            outputs.append(_Output(number, written.partition(">>> ")[2]))
    return outputs[1:]


def _read_console(sheet: Sheet, text: str) -> None:
    outputs = _outputs(text)
    backends = list(dict.fromkeys(time[0] for output in outputs for time in output.times))
    if len(backends) > 20:
        raise InputError("It names more backends than the driver has. Copy it again.")
    _begin(sheet, {*backends} or {"iree"})
    for output in outputs:
        with sheet.reading(output.line):
            if not output.command:
                raise InputError("No command comes before this time. Put its >>> line above it.")
            command = read_boo_command(output.command, sheet)
            timings = [_printed(*time) for time in output.times]
            if not backends and len(output.plain_means) == 1:
                timings = [_printed("iree", "mean", output.plain_means[0], "", 1)]
            timed = {timing.backend for timing in timings}
            if len(timed) < len(timings):
                raise InputError(
                    "One backend has two times under this command. Put each run's >>> line above "
                    "its output."
                )
            if output.error:  # It does not say which backend failed.
                missing = (name for name in backends or ["iree"] if name not in timed)
                timings += [_Timing(name, failure=("run_failed", output.error)) for name in missing]
            sheet.rows += _rows(sheet, output.line, command, timings, output.wrong)


def _printed(backend: str, statistic: str, time: str, dispatches: str, kernels: int) -> _Timing:
    if not time.endswith("us"):
        raise InputError(f"The time of {backend} is cut off before its unit. Copy it again.")
    time_us = read_number(time[:-2].replace(",", "."), "The time")
    per_call = read_number(dispatches.replace(",", "."), "The dispatches") if dispatches else None
    return _Timing(backend, time_us, statistic == "min", per_call, kernels == 1)


FORMATS = [
    Format(
        NAME,
        about="""The CSV of `--csv`, or the console's output, for `conv`, `gemm` and `aten::`
        commands. The time is the mean GPU time of a call. `iree_boo_experimental` is the backend
        `iree`; the driver's other backends are variants of `iree` or `torch`, such as
        `path=boo_legacy` and `path=inductor`. A forward convolution with a bias is the variant
        `bias=1`, and the least time, which is all that old releases give, is `time=min`. `N.A.` is
        `run_failed`. Norms, and several gradients in one call, are left out.""",
        table=TableReader(_is_header, _read_tables),
        log=LogReader(_fits_console, _read_console),
    )
]
