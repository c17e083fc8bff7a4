"""NVIDIA's `cutlass_profiler`: the CSV of `--output`, and what it prints."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from kernwatch.errors import InputError
from kernwatch.formats.aligned import without_colours
from kernwatch.formats.foreign.cells import optional_number, rounding_of
from kernwatch.formats.foreign.cutlass.problems import ARGUMENTS, counted_problem
from kernwatch.formats.foreign.sheet import (
    Format,
    LogReader,
    OmittedError,
    Row,
    Sheet,
    TableReader,
    refuse_columns,
)
from kernwatch.formats.table import Cells, Table, column_name, split_lines
from kernwatch.model.kernel import variant_name

CUTLASS_PROFILER = "cutlass_profiler"
_HEADER = ("runtime", "provider", "operation", "disposition", "status")
# Arguments that make another variant of one kernel, unless they have these values.
_SETTINGS = {
    "split_k_slices": ("1",),
    "split_k_mode": ("serial", "none"),
    "raster_order": ("heuristic",),
    "swizzle_size": ("1",),
    "use_pdl": ("false", "0"),
    "enable_sm90_mixed_dtype_shuffle_test": ("false", "0"),
    "conv_mode": ("cross",),
}
_CLUSTERS = {
    "cluster": [f"cluster_{axis}" for axis in "mnk"],
    "fallback": [f"cluster_{axis}_fallback" for axis in "mnk"],
}
_KNOWN = {
    *(*_HEADER, *ARGUMENTS, *_SETTINGS, *_CLUSTERS["cluster"], *_CLUSTERS["fallback"]),
    *("problem", "operationkind", "operation_kind", "alpha", "beta", "eq_gemm_provider"),
    *("bytes", "flops", "flops_byte", "gb_s", "gflops", *(f"runtime_{at}" for at in range(64))),
    # The kernel's name settles these.
    *("op_class", "stages", "min_cc", "max_cc", "iterator_algorithm"),
    *(f"{name}_{axis}" for name in ("cta", "warps", "inst") for axis in "mnk"),
}
_UNSUPPORTED = ("not_supported", "invalid_problem", "misaligned_operand")
_VERDICTS = ("passed", "not_verified", "not_run", "incorrect", "failed", "invalid", *_UNSUPPORTED)
_FIELD = re.compile(
    r"\b(problem id|tags|provider|operationkind|operation|status|disposition|arguments|bytes"
    r"|runtime|math): *(.*)"
)
_ARGUMENT = re.compile(r"(?<!\S)--([\w:-]{1,60})=(\S+)")
_UNITS = {"runtime": "ms", "math": "gflop/s"}


@dataclass
class _Block:
    """What the console shows of one result."""

    line: int
    fields: dict[str, str] = field(default_factory=dict)
    arguments: list[tuple[str, str]] = field(default_factory=list)


def _plain(text: str) -> str:
    return without_colours(text).replace("\N{NO-BREAK SPACE}", " ")


def _read_tables(sheet: Sheet, tables: list[Table]) -> None:
    """The console ends with the same results as CSV, unless they went to a file."""
    sheet.written_by(CUTLASS_PROFILER)
    printed = list(enumerate(tables[0].above, 1))
    for table in tables:
        rows, table.rows = table.rows, []
        for line, cells in rows:
            text = table.delimiter.join(cells)
            is_row = 2 * len(cells) > len(table.columns) or _starts_as_row(table, cells)
            table.rows.append((line, cells)) if is_row else printed.append((line, text))
        _read_table(sheet, table)
    listed = Counter(map(_result, sheet.rows))
    _read_blocks(sheet, ((line, _plain(text)) for line, text in printed), listed)


def _starts_as_row(table: Table, cells: list[str]) -> bool:
    provider = "".join(cells[table.columns.index("provider") :][:1])
    return provider.strip().lower() in ("cutlass", "cublas", "cudnn")


def _result(row: Row) -> tuple[object, ...]:
    return row.key, row.status, row.time_us


def _read_table(sheet: Sheet, table: Table) -> None:
    """`--tags` adds columns before Problem, whose heading may have a log's prefix."""
    leading = table.columns[: table.columns.index("provider")]
    first = [name for name in leading[-1:] if name.endswith("problem")]
    tags = [name for name in leading[:-1] if first and name and name not in _KNOWN]
    sheet.require_known(table, {*_KNOWN, *tags, *first})

    def take(line: int, texts: list[str]) -> None:
        written, cells = table.named(texts), table.named([_plain(text).lower() for text in texts])
        labels = tuple(written[name] for name in tags if name in written)
        sheet.rows.append(_row(sheet, line, cells)._replace(tags=labels))

    sheet.each_row(table, take)


def _fits(lower: str) -> bool:
    return all(word in lower for word in ("problem id:", "disposition:", "provider:"))


def _read_log(sheet: Sheet, text: str) -> None:
    sheet.written_by(CUTLASS_PROFILER)
    _read_blocks(sheet, enumerate(split_lines(_plain(text)), 1), Counter())


def _read_blocks(
    sheet: Sheet, lines: Iterable[tuple[int, str]], listed: Counter[tuple[object, ...]]
) -> None:
    for block in _blocks(lines):
        with sheet.reading(block.line):
            row = _block_row(sheet, block)
            if listed[_result(row)]:
                listed[_result(row)] -= 1
                sheet.summaries += 1
            else:
                sheet.rows.append(row)


def _blocks(lines: Iterable[tuple[int, str]]) -> Iterator[_Block]:
    block, name = None, ""
    for line, text in lines:
        if found := _FIELD.search(lower := text.lower()):
            name = found[1]
            # A block that has lost its first line must not fill in the one before it.
            if name == "problem id" or (name == "provider" and (not block or name in block.fields)):
                if block:
                    yield block
                block = _Block(line)
            if block:
                value = text[found.start(2) :] if name == "tags" else found[2]
                block.fields.setdefault(name, value.strip())
        if block and name == "arguments":
            block.arguments += _ARGUMENT.findall(lower)
    if block:
        yield block


def _block_row(sheet: Sheet, block: _Block) -> Row:
    fields = block.fields
    if "bytes" not in fields and "runtime" not in fields:
        raise InputError("The result ends before its Bytes and Runtime; it may be cut short.")
    values = {column_name(name): value for name, value in block.arguments}
    if len(values) < len(block.arguments):
        raise InputError("The result gives an argument twice; it may be mixed with another.")
    refuse_columns(f"--{name}" for name in values if name not in _KNOWN)
    values |= fields
    for name, unit in _UNITS.items():
        if name in fields:
            values[name], *rest = fields[name].split() or [""]
            if rest[:1] != [unit]:
                raise InputError(f"Its {name.title()} is not in {unit}; it may be cut short.")
    values["gflops"] = values.get("math", "")
    tags = (tag.partition(":")[2].strip() for tag in fields.get("tags", "").split(","))
    row = _row(sheet, block.line, Table(tuple(values), block.line).named(list(values.values())))
    return row._replace(tags=tuple(filter(None, tags)))


def _row(sheet: Sheet, line: int, cells: Cells) -> Row:
    if (provider := cells["provider"]).startswith("reference"):
        raise OmittedError("it is a reference that results are checked against")
    if provider not in ("cutlass", "cublas", "cudnn"):
        raise InputError(f"Provider must be CUTLASS, cuBLAS or cuDNN, not {provider[:40]!r}.")
    problem, flops = counted_problem(cells)
    if problem.dtype == "f32" and cells.get("op_class", "simt") != "simt":
        sheet.assume("Kernels that run f32 on tensor cores, as in tf32, are stored as f32.")
    is_own = provider == "cutlass"
    backend = sheet.tools_backend(provider) if is_own else provider
    row = Row(line, problem, backend, None, variant=_variant(cells, is_own))
    verdict = column_name(cells["disposition"])
    status = column_name(cells["status"]).removeprefix("error_")
    if verdict not in _VERDICTS:
        raise InputError(f"kernwatch does not know the Disposition {verdict[:40]!r}.")
    if status not in ("success", "internal", "invalid", *_UNSUPPORTED):
        raise InputError(f"kernwatch does not know the Status {status[:40]!r}.")
    ms = optional_number(cells, "runtime")
    row = row._replace(time_us=ms * 1e3 if ms else None)
    if verdict == "incorrect":
        return row.as_wrong("its output failed the profiler's check")
    why = verdict if status == "success" else status
    if status != "success" or why in ("failed", "invalid") or (why in _UNSUPPORTED and not ms):
        outcome = "unsupported" if why in _UNSUPPORTED else "run_failed"
        return row._replace(status=outcome, reason=f"the profiler says {why}", time_us=None)
    if not ms:
        raise OmittedError("the kernel was not timed")
    if (gflops := optional_number(cells, "gflops")) is None:
        return row
    scale = (problem.flops or 0) / flops / 1e3
    return row._replace(tflops=gflops * scale, rounding=rounding_of(cells["gflops"]) * scale)


def _variant(cells: Cells, is_own: bool) -> str:
    """A library picks its own kernel, whichever of CUTLASS's it is compared with."""
    settings = {}
    if beta := optional_number(cells, "beta"):  # The kernel then reads C too.
        settings["beta"] = f"{beta:g}".replace("-", "m")
    if is_own:
        settings["kernel"] = kernel = cells["operation"]
        given = {name: cells[name].removesuffix(".0") for name in _SETTINGS if name in cells}
        settings |= {name: value for name, value in given.items() if value not in _SETTINGS[name]}
        if "_0x0x1_" in kernel:  # Its cluster is chosen at the launch.
            for name, columns in _CLUSTERS.items():
                settings[name] = "x".join(
                    cells.get(column, "0").removesuffix(".0") for column in columns
                )
    for name, value in settings.items():
        if not re.fullmatch(r"[\w.]{1,300}", value, re.ASCII):
            raise InputError(f"The {name} cannot be {value[:40]!r}.")
    return variant_name(settings)


FORMATS = [
    Format(
        CUTLASS_PROFILER,
        about="""The CSV of `--output`, or what it prints. Each kernel is a variant, with its
        split-k, raster order, swizzle, cluster and beta; `--tags` become tags. A column-major
        result turns the problem round. It reads GEMMs, also with MX or 1 x 128 scales or in equal
        groups, and convolutions in each direction. tf32 is stored as f32. Sparse and complex
        kernels, and types that no problem has, are left out.""",
        table=TableReader.of([_HEADER], _read_tables),
        log=LogReader(_fits, _read_log),
    )
]
