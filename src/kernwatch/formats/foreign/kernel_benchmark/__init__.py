"""The results of iree-kernel-benchmark, its successor kernel-benchmark, and rocm-gemm-benchmark.

They end in the same columns and come in buckets of nights, where one night's problems are the next
one's. So the cells that name a kernel are parsed once, and only the numbers are read for each row.
"""

from collections.abc import Callable, Hashable
from functools import cache, lru_cache
from operator import itemgetter
from typing import Any

from kernwatch.errors import InputError
from kernwatch.formats.foreign.cells import backend_in, is_absent, read_truth, rounding_of, words_in
from kernwatch.formats.foreign.devices import usual_device
from kernwatch.formats.foreign.kernel_benchmark import records
from kernwatch.formats.foreign.kernel_benchmark.rows import (
    IREE_LAYOUTS,
    ROCM_ATTENTION,
    ROCM_GEMM,
    Layout,
    Parsed,
    ResultsFile,
    named_backend,
)
from kernwatch.formats.foreign.sheet import Format, JsonReader, Row, Sheet, TableReader, is_any_fp8
from kernwatch.formats.table import Columns, Table, read_number

IREE, ROCM = "iree-kernel-benchmark", "rocm-gemm-benchmark"
TIME = "mean_microseconds"
# A tuner's or a library's choice may change from night to night, and the kernel stays the same.
_OF_ONE_NIGHT = (
    *("", "index", "vmfb_hash", TIME, "arithmetic_intensity", "tflops", "ok", "error_msg"),
    *("roofline_tflops", "roofline_percent", "tuning_config", "kernel_source"),
)
_OF_A_RUN = ("machine", "kernel_type", "backend")
_TYPE_COLUMNS = ("dtype", "input_dtype", "output_dtype")
_MOST_CACHED = 50_000


def _is_header(columns: Columns) -> bool:
    return TIME in columns and ("kernel_type" in columns or _layout(columns) is not None)


def _layout(columns: Columns) -> Layout | None:
    return next((own for own in IREE_LAYOUTS if set(own.needs).issubset(columns)), None)


def _read_json(sheet: Sheet, value: Any) -> None:
    sheet.counting = "entry"
    _read_iree(sheet, records.tables_of(sheet, value))


def _read_iree(sheet: Sheet, tables: list[Table]) -> None:
    sheet.written_by(IREE)
    if len(machines := set(map(usual_device, _distinct(tables, "machine")))) == 1:
        sheet.stated = sheet.stated._replace(device=machines.pop())
    label = _label(sheet, set(map(named_backend, _distinct(tables, "backend"))))
    is_raw = bool(words_in(sheet.file_name) & {"accumulators", "tk"})
    for table in tables:
        if not (layout := _layout(table.columns)):
            others = (name for name in table.columns if name not in (*_OF_ONE_NIGHT, *_OF_A_RUN))
            raise InputError(
                f"Its columns {', '.join(others):.200} are not those of the tool's gemm, conv or "
                "attention. Put back any that was lost, or leave the file out."
            )
        _require_known(sheet, table, layout, *_OF_A_RUN)
        if raw := is_raw and "k" in layout.needs:
            sheet.assume("The result has the accumulator's type, by the file's name.")
        # Only the successor's grouped attention can have a mask.
        if (
            may_mask := {"kernel_type", "h_kv"} <= {*table.columns}
            and "causal" not in table.columns
        ):
            sheet.used.add("causal")
        is_named = "backend" in table.columns and set(_column(table, "backend")) != {""}
        file = ResultsFile(
            "" if is_named else sheet.backend(), label, raw, may_mask and sheet.hints.causal
        )
        _read_rows(sheet, table, layout.parse, file)
        if len(machines) > 1:
            _state_machines(sheet, table)


def _column(table: Table, name: str) -> list[str]:
    """Of the rows that have all their cells."""
    if name not in table.columns:
        return []
    at, width = table.columns.index(name), len(table.columns)
    return [cells[at].strip() for _, cells in table.rows if len(cells) == width]


def _distinct(tables: list[Table], name: str) -> set[str]:
    return {text for table in tables for text in _column(table, name) if text}


def _label(sheet: Sheet, backends: set[str]) -> str | None:
    """--backend renames the backend that the rows name, but it must not join several."""
    sheet.used.add("backend")
    if not (flag := sheet.hints.backend) or backends <= {flag}:
        return flag
    names = " and ".join(sorted(backends)[:3])[:100]
    if len(backends) == 1:
        sheet.assume(f"The backend is {flag}, by --backend; the file says {names}.")
        return flag
    if sheet.hints.lenient:
        return None
    raise InputError(f"--backend would give one name to {names}. Leave the flag out.")


def _state_machines(sheet: Sheet, table: Table) -> None:
    machines = {line: table.named(cells).get("machine") for line, cells in table.rows}
    for at in reversed(range(max(len(sheet.rows) - len(machines), 0), len(sheet.rows))):
        if machine := machines.get((row := sheet.rows[at]).line):
            stated = sheet.stated._replace(device=usual_device(machine))
            sheet.rows[at] = row._replace(stated=stated)


def _require_known(sheet: Sheet, table: Table, layout: Layout, *others: str) -> None:
    known = {*_OF_ONE_NIGHT, "tag", "name", *layout.needs, *layout.may_have, *others}
    sheet.require_known(table, known)


def _read_rocm(sheet: Sheet, tables: list[Table]) -> None:
    sheet.written_by(ROCM)
    sheet.used.add("backend")
    for table in tables:
        layout = ROCM_GEMM if set(ROCM_GEMM.needs).issubset(table.columns) else ROCM_ATTENTION
        _require_known(sheet, table, layout)
        if layout is ROCM_ATTENTION:
            # Torch's and Triton's files copy `name` from IREE's, so it says nothing.
            _read_rows(sheet, table, layout.parse, sheet.backend())
        elif "name" in table.columns:
            names = _distinct(tables, "name") if sheet.hints.backend else ()
            label = _label(sheet, set(map(named_backend, names)))
            _read_rows(sheet, table, layout.parse, None, label)
        else:
            backend = sheet.backend(likely="rocblas")
            ran = backend_in(backend) or backend_in(sheet.file_name) or backend
            _read_rows(sheet, table, layout.parse, ran, backend)


@lru_cache(maxsize=32)
def _cache(*_key: Hashable) -> dict[Hashable, Parsed]:
    return {}


def _read_rows(
    sheet: Sheet, table: Table, parse: Callable[..., Parsed], *arguments: Hashable
) -> None:
    """`parse(cells, *arguments)` must depend on nothing else, since its answers are cached."""
    columns, mark, width = table.columns, table.mark, len(table.columns)
    known = _cache(parse, arguments, columns, mark)
    identity = itemgetter(*(i for i, name in enumerate(columns) if name not in _OF_ONE_NIGHT))
    # A column that the file lacks is read from one more cell, which is empty.
    place = {name: columns.index(name) for name in columns}
    values = itemgetter(
        *(
            place.get(name, width)
            for name in (TIME, "tflops", "ok", "tag", "vmfb_hash", "error_msg")
        )
    )
    types, machine = [place[name] for name in _TYPE_COLUMNS if name in place], place.get("machine")
    in_family = cache(sheet.parse_dtype)

    def find(cells: list[str]) -> Parsed:
        """A plain fp8 is spelled out first, so that no device is given another's answer."""
        for at in types:
            if is_any_fp8(cells[at]):
                cells[at] = in_family(
                    cells[at], None if machine is None else cells[machine].strip()
                )
        if (kernel := known.get(key := identity(cells))) is None:
            kernel = parse(table.named(cells), *arguments)
            if len(known) < _MOST_CACHED:
                known[key] = kernel
        return kernel

    def take(line: int, cells: list[str]) -> None:
        kernel = known.get(identity(cells)) or find(cells)
        sheet.rows.append(_row(line, kernel, values([*cells, ""]), mark))
        for sentence in kernel.assumptions:
            sheet.assume(sentence)

    sheet.each_row(table, take)


def _row(line: int, kernel: Parsed, values: tuple[str, ...], mark: str | None) -> Row:
    problem, backend, variant, _, scales = kernel
    time, tflops, ok, tag, code_hash, error = values
    tags = (tag,) if (tag := tag.strip()) else ()
    binary = code_hash.strip().lower() or None
    if ok != "True" and ok.strip() and not read_truth(ok, "ok"):
        row = Row(line, problem, backend, None, None, variant, tags, binary)
        return row._replace(status="run_failed", reason=error.strip()[:500] or "ok is False")
    time_us, stated = _number(time, TIME, mark), _number(tflops, "tflops", mark)
    rounding = rounding_of(tflops) if stated is not None and stated < 5 else 0.0
    if scales and stated and time_us:
        rates, ours = [stated * scale for scale in scales], (problem.flops or 0) / 1e6 / time_us
        stated = min(rates, key=lambda rate: abs(rate - ours))
    return Row(line, problem, backend, time_us, stated, variant, tags, binary, "ok", None, rounding)


def _number(text: str, name: str, mark: str | None) -> float | None:
    if mark == "." and "_" not in text:
        try:
            return float(text)
        except ValueError:
            pass
    return None if is_absent(text) else read_number(text, name, mark)


FORMATS = [
    Format(
        IREE,
        about="""GEMM, convolution, attention and GQA files of 2024 and 2025, and the CSV and JSON
        of its successor, kernel-benchmark. A convolution's H and W are output sizes.
        `_raw_accumulators` or `_tk` in the file's name gives a GEMM's result the accumulator's
        type, as kernel-benchmark's IREE and Wave kernels have. A dynamic M is the variant
        `dynamic=m`. `vmfb_hash` becomes `code_hash`. The columns `backend` and `machine` come
        before the file's name, and a tuned kernel continues its series. `mxfp4` is a
        `scaled_gemm`. Extend attention is left out.""",
        table=TableReader(
            _is_header, _read_iree, headers=[(TIME, *own.needs) for own in IREE_LAYOUTS]
        ),
        json=JsonReader(records.fits, _read_json),
    ),
    Format(
        ROCM,
        about="""A GEMM's backend is its `name`. Rows are column-major, except IREE's. Attention
        takes its backend from the file's name.""",
        table=TableReader.of(
            [(TIME, *own.needs) for own in (ROCM_GEMM, ROCM_ATTENTION)], _read_rocm
        ),
    ),
]
