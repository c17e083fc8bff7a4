"""What rocblas-bench and hipblaslt-bench print, and the tuning file that the second writes."""

import contextlib
import math
import re
from dataclasses import replace
from functools import partial

from kernwatch.errors import InputError
from kernwatch.formats.foreign.blas.log import Flags, Result, results_in
from kernwatch.formats.foreign.cells import optional_number
from kernwatch.formats.foreign.sheet import (
    REMARKS,
    Format,
    LogReader,
    MissingFlagError,
    OmittedError,
    Row,
    Sheet,
    TableReader,
    UnknownFormatError,
    refuse_columns,
)
from kernwatch.formats.foreign.tuned import (
    CUT_SHORT,
    Chip,
    Settings,
    chip_in,
    named_variant,
    own_chip,
    padding,
    require_own,
    significant_digits,
    told_apart,
    unended_line,
)
from kernwatch.formats.problem_lists.blas import DEFAULT_PRECISION, flagged_gemm, is_set
from kernwatch.formats.table import Cells, Columns, Table, read_headless
from kernwatch.model.device import listed_peaks
from kernwatch.model.dtypes import is_integer, result_of
from kernwatch.ops import Problem

_TYPES = ("precision", "a_type", "b_type", "c_type", "d_type", "compute_type")
_SIZES = ("m", "n", "k", "batch_count")
_LEADING = ("lda", "ldb", "ldc", "ldd")
_AS_FLAGS = {"swizzle_a": "swizzlea", "swizzle_b": "swizzleb", "rotating_buffer": "rotating"}
# More work than the product's, with its name in a variant.
_EXTRAS = {
    **{"scalec": "scale_c", "scaled": "scale_d", "scalealpha_vector": "alpha_vector"},
    **{"amaxd": "amax_d", "amaxscalea": "amax_a", "amaxscaleb": "amax_b"},
    **{"use_e": "aux", "swizzleb": "swizzle_b"},
}
# These choose a kernel. Each has its default.
_CHOICES = {
    **dict.fromkeys(("algo", "flags", "splitk", "wgm", "solution_index", "atomics_allowed"), "0"),
    **dict.fromkeys(("streamk_tile_scheduling", "hybrid_assignment_policy", "workspace"), ""),
    **{"uniform_summation_order": "", "use_hipblaslt": "-1"},
}
# These change what a kernel's time is of.
_CONDITIONS = {
    **dict.fromkeys(("rotating", "flush", "hmm", "flush_memory_size", "sm_count_target"), "0"),
    **dict.fromkeys(("batch_mode", "bias_stride", "outofplace", "c_equal_d"), "0"),
    **dict.fromkeys(("cotenant_cus", "parallel_devices"), "0"),
    **{"initialization": "hpl", "flush_batch_count": "1", "composite_compute_type": ""},
}
_READ = {
    *(*_TYPES, *_SIZES, *_LEADING, *_EXTRAS, *_CHOICES, *_CONDITIONS, *_AS_FLAGS),
    *("swizzlea", "function"),
    *("transa", "transb", "alpha", "beta", "grouped_gemm", "gradient", "scalea", "scaleb"),
    *("activation_type", "bias_vector", "bias_type", "math_mode"),
    *("compute_input_typea", "compute_input_typeb"),
}
# Columns and flags that say how a call was timed and checked, or that follow from the others.
_OTHERS = re.compile(
    r"(rocblas|hipblaslt)_(gflops|gb_s)|(cpu_|mean_|min_)?us|cpu_gflops(_us)?|norm_error\w*"
    r"|[ar]tol|(abs|rel)error(max|avg)|(max|avg)_ulp_error|\w*(freq|mclk)_?\d*|efficiency"
    r"|num_cu_?s?|tiles_per_cu|\w+_gran(ularity)?|mem_(read|write)_bytes|batch|samples|cv|rel_iqr"
    r"|status|soulution_index|(kernel|solution)_name|gcnarchname|cus|stride_?[a-exy]|lde|any_stride"
    r"|(cold_|hot_)?iters|[ijvtz]|verify|test|ulp|norm_check|unit_check|adaptive\w*|use_gpu_timer"
    r"|(alpha|beta)i|(aux|scale)_type|bias_source|activation_arg[12]|api(_method)?|algo_method"
    r"|requested_solution\w*|print_kernel_info|log_\w+|\w+_filter|device|fortran|use_user_args"
    r"|skip_slow_solution_ratio|dump_matrix|atomics_not_allowed|cotenant_max_occupancy"
    r"|c_noalias_d|inc[xy]"
)
# The most relative error of a right result: hipBLASLt's own limits, but wider for f32 and i32,
# which long sums exceed. rocblas-bench has none.
_MOST_ERROR = {"f32": 1e-3, "i32": 1e-3, "f16": 0.01, "i8": 0.01, "bf16": 0.1}
_MOST_ERROR_OF_FP8 = 0.25
# hipblaslt-bench counts these FLOPs for each value of the result.
_ACTIVATION_FLOPS = {"relu": 1, "gelu": 9, "swish": 5}
# Of the first tuning files, which have no names.
_UNNAMED = (
    *("transa", "transb", "grouped_gemm", "batch_count", "m", "n", "k", "alpha", "lda", "stride_a"),
    *("beta", "ldb", "stride_b", "ldc", "stride_c", "ldd", "stride_d", *_TYPES[1:], "scalea"),
    *("scaleb", "scalec", "scaled", "amaxd", "activation_type", "bias_vector", "bias_type"),
    *("rotating_buffer", "hipblaslt_gflops", "hipblaslt_gb_s", "us", "solution_index"),
    *("gcnarchname", "cus"),
)
_UNNAMED_ROW = re.compile(
    r'(?<![a-z])[NTC]"?([,;\t|])[" ]{0,2}[NTC]"?\1(?:[^\r\n]{60,400}?)\1[" ]{0,2}gfx\d', re.I
)
_OTHER_FUNCTION = re.compile(r"\b(?:incx|uplo|side)\b[^\r\n]{0,300}rocblas-g")


def _read(library: str, sheet: Sheet, tables: list[Table]) -> None:
    sheet.written_by(f"{library}-bench")
    sheet.used.add("backend")
    results = results_in(sheet, tables, library)
    _require_known(results)
    own, unended = _own_chip(sheet, results), unended_line(tables)
    rows: list[tuple[Row, Settings]] = []
    # A winner repeats one of its call's solutions, unless the log was cut down to it.
    tried: set[tuple[int, str, float | None]] = set()
    calls: set[tuple[int, str]] = set()
    for result in results:
        with sheet.reading(result.line):
            require_own(sheet, _chip(result), own)
            row, settings = _row(sheet, library, result)
            if result.line == unended and result.table:
                _require_whole(row, result.table.named(result.cells), result.table.columns[-1])
            timed = result.call, row.problem.id, row.time_us or row.printed
            if result.is_winner and timed in tried:
                sheet.summaries += 1
                continue
            if result.is_winner and timed[:2] not in calls:
                row, settings = _row(sheet, library, replace(result, solution=0))
            if not result.is_winner:
                tried.add(timed)
                calls.add(timed[:2])
            rows.append((row, settings))
    sheet.rows += told_apart(sheet, rows)
    sheet.assume("The library is column-major, so M and N, and transA and transB, change places.")


def _require_known(results: list[Result]) -> None:
    refuse_columns(
        result.table.heading(at)
        for result in results
        if result.table
        for at, (name, cell) in enumerate(zip(result.table.columns, result.cells, strict=False))
        if name not in REMARKS and not _is_known(name) and cell.strip()
    )


def _is_known(name: str) -> bool:
    return name in _READ or bool(_OTHERS.fullmatch(name[:60]))


def _chip(result: Result) -> Chip:
    table = result.table
    if not table or "gcnarchname" not in table.columns or len(result.cells) != len(table.columns):
        return Chip()
    return chip_in(table.named(result.cells), "gcnarchname", "cus")


def _own_chip(sheet: Sheet, results: list[Result]) -> Chip:
    chips = set()
    for result in results:
        with contextlib.suppress(InputError):  # The row is refused when it is read.
            chips.add(_chip(result))
    if len(targets := {chip.target for chip in chips} - {""}) == 1:
        sheet.ran_on(*targets)
    return own_chip(sheet, chips)


def _row(sheet: Sheet, library: str, result: Result) -> tuple[Row, Settings]:
    cells = _cells(result)
    command = _command(result, sheet)
    printed = {_AS_FLAGS.get(name, name): _word(text) for name, text in cells.items()}
    for name in (*_SIZES, *_LEADING):
        if name in cells:
            printed[name] = str(cells.whole(name))
    if result.table:
        # These apply only where the row has them.
        unread = ("batch_count", "splitk", "wgm")
        flags = {name: text for name, text in command.items() if name not in unread} | printed
        flags |= {name: cells[name].lower() for name in ("transa", "transb")}
        # A tuning file's solution is its winner.
        if "gcnarchname" in cells or flags.get("solution_index") == "-1":
            flags.pop("solution_index", None)
    else:
        flags = {"m": "128", "n": "128", "k": "128"} | command
    if is_set(flags, "gradient"):
        raise OmittedError("no op has the gradient of a GEMM's bias or activation")
    stated, flags = flags, _with_types(flags, sheet, library, has_command=result.is_own_command)
    compute = _compute(flags)
    problem = sheet.on_device(flagged_gemm(flags, sheet, "f16" if compute == "f16" else None))
    suspect = _contradiction(command, cells, problem) if result.is_own_command else None
    beta = _real(command.get("beta")) if suspect or not cells else optional_number(cells, "beta")
    variant = _variant(flags, problem, compute, result.solution, adds_c=bool(beta))
    variant |= _conditions(flags, cells)
    backend = sheet.hints.backend or library
    row = Row(result.line, problem, backend, None, variant=named_variant(variant))
    if not cells:
        return row._replace(status="run_failed", reason="the library found no solution"), {}
    row = _timed(row._replace(suspect=suspect), cells, library)
    if why := _why_wrong(cells, flags, problem, is_rough=bool(compute)):
        row = row.as_wrong(why)
    if stated.keys().isdisjoint(("precision", "a_type", "d_type")) and not result.is_own_command:
        _require_plausible_type(sheet, row)
    return row, _changed(flags, _CHOICES)


def _require_plausible_type(sheet: Sheet, row: Row) -> None:
    """A log with no command shows no type, and f32 without xf32 is far slower than the others."""
    peaks = (peak for peak in listed_peaks(sheet.device) if peak.dtype == row.problem.dtype)
    peak = next(peaks, None)
    if peak and not sheet.hints.dtype and peak.tflops < (row.tflops or 0) < 20 * peak.tflops:
        raise MissingFlagError(
            f"It names no type, and the {row.tflops:.4g} TFLOP/s of line {row.line} are above "
            f"{sheet.device}'s peak for {peak.dtype}. Give --dtype, or put each command above its "
            "result."
        )


def _word(cell: str) -> str:
    """A spreadsheet may write a mode of 1 as 1.0."""
    return re.sub(r"^(\d+)[.,]0+$", r"\1", cell.lower())


def _cells(result: Result) -> Cells:
    if not result.table:
        if not result.has_failed:
            raise OmittedError("its function is not a GEMM")
        if not result.is_own_command:
            raise OmittedError("the library found no solution, and the log does not say for what")
        return Cells(Table((), 0), [])
    if not result.cells:
        raise InputError("No values follow these names, so that call failed.")
    cells = result.table.named(result.cells)
    # The sizes of several groups are in brackets, with commas.
    if "grouped_gemm" in cells and cells.whole("grouped_gemm"):
        raise OmittedError("hipBLASLt's grouped GEMM has sizes of its own for each group")
    result.table.require_width(result.cells)
    for name in result.table.columns:
        if name not in cells and name in (*_SIZES, *_TYPES, "scalea", "scaleb", "bias_vector"):
            raise InputError(f"{name} is empty.")
    return cells


def _command(result: Result, sheet: Sheet) -> Flags:
    flags = {name.replace("-", "_"): text for name, text in (result.command or {}).items()}
    if not result.is_own_command:
        types = {name: flags[name] for name in (*_TYPES, "math_mode") if name in flags}
        if not types or not result.table or "a_type" in result.table.columns:
            return {}
        sheet.assume("A result with no command of its own has the types of the command before it.")
        return types
    if result.table and "k" in result.table.columns and "gemm" not in flags.get("function", "gemm"):
        flags.pop("function")  # That call printed nothing, or is hipBLASLt's matmul.
    if unknown := [name for name in flags if not _is_known(name)]:
        raise InputError(
            f"kernwatch does not know its command's flag {unknown[0][:60]!r}, which may change "
            "what was measured. If that is not so, delete it from the log and import again."
        )
    return flags


def _with_types(flags: Flags, sheet: Sheet, library: str, *, has_command: bool) -> Flags:
    if "precision" in flags:
        # In rocBLAS it is also the type of the sums, so `-r h` sums in f16.
        return {"compute_type": flags["precision"]} | flags if library == "rocblas" else flags
    if "a_type" in flags:
        precision = DEFAULT_PRECISION[library] if "b_type" in flags else flags["a_type"]
        return {"precision": precision} | flags
    if "d_type" in flags and not sheet.hints.dtype:
        if has_command:
            return {"precision": DEFAULT_PRECISION[library]} | flags
        sheet.assume("The inputs have the result's type; --dtype names another.")
        return {"precision": flags["d_type"]} | flags
    dtype = sheet.dtype(DEFAULT_PRECISION[library].removesuffix("_r"))
    return {"precision": dtype, "d_type": result_of(dtype)} | flags


def _compute(flags: Flags) -> str:
    """How it computes, where that is less exact than is usual for its types."""
    compute = flags.get("compute_type", "").removeprefix("c_").removesuffix("_r")
    inputs = flags.get("a_type", flags["precision"]).removesuffix("_r")
    if "xf32" in compute or compute == "x":
        return "xf32"
    if is_set(flags, "math_mode") and inputs in ("f32", "s"):
        return "xf32"
    if compute in ("f16", "h"):
        return "f16"
    if compute.startswith("f32_") and compute != f"f32_{inputs}":
        return compute
    narrowed = {flags.get(f"compute_input_type{name}", "").removesuffix("_r") for name in "ab"}
    return "_".join(sorted(narrowed - {"", "true", inputs}))


def _real(text: str | None) -> float | None:
    """None for a shell's variable."""
    try:
        return float(text or "")
    except ValueError:
        return None


def _contradiction(command: Flags, cells: Cells, problem: Problem) -> str | None:
    for name in ("transa", "transb"):
        given = command.get(name, "")
        if name in cells and given in ("n", "t") and given != cells[name].lower():
            return f"its command has trans{name[-1].upper()} {given.upper()}, but the row does not"
    for name in (*_SIZES, "alpha", "beta"):
        if name not in cells or (asked := _real(command.get(name))) is None:
            continue
        ran, is_size = cells.number(name), name in _SIZES
        # The scalars are cast to the type of the sums.
        is_cast = math.isclose(ran, asked, rel_tol=0.01) or (
            is_integer(problem.dtype) and abs(ran - asked) < 1
        )
        if ran != asked and (is_size or not is_cast):
            return f"its command has {name} {asked:.10g}, but the row has {ran:.10g}"
    return None


def _variant(
    flags: Flags, problem: Problem, compute: str, solution: int, *, adds_c: bool
) -> dict[str, object]:
    settings: dict[str, object] = {own: 1 for name, own in _EXTRAS.items() if is_set(flags, name)}
    if solution:
        settings["solution"] = solution
    if adds_c:
        settings["add_c"] = 1
    if compute and compute != problem.params.get("acc_dtype"):
        settings["compute"] = compute
    if "1001" in (flags.get("scalea"), flags.get("scaleb")):
        settings["scales"] = "swizzled"
    return settings


def _changed(flags: Flags, defaults: Flags) -> dict[str, object]:
    given = {name: flags[name].replace("true", "1") for name in defaults if name in flags}
    return {
        # A variant's `flags` are a compiler's.
        name.replace("flags", "gemm_flags"): text
        for name, text in given.items()
        if text not in (defaults[name], "false")
    }


def _conditions(flags: Flags, cells: Cells) -> Settings:
    settings = _changed(flags, _CONDITIONS)
    if not cells:
        return settings
    m, n, k = (cells.whole(name) for name in "mnk")
    leading = {name: cells.whole(name) for name in _LEADING if name in cells}
    settings |= padding((m, n, k), flags["transa"] != "n", flags["transb"] != "n", leading)
    if flags.get("batch_count", "1") != "1":
        for name, size in (("stride_a", m * k), ("stride_b", n * k)):
            if name in cells and cells.whole(name) < size:  # The batch shares values.
                settings[name] = cells.whole(name)
        if "stride_a" not in cells and cells.keys() >= {"lda", "rocblas_gflops"}:
            settings["pointers"] = 1
    if is_set(flags, "scalea") != is_set(flags, "scaleb"):
        settings["unscaled"] = "b" if is_set(flags, "scalea") else "a"
    if is_set(flags, "bias_vector") and flags.get("bias_type") not in (None, flags.get("d_type")):
        settings["bias_type"] = flags["bias_type"]
    return settings


def _timed(row: Row, cells: Cells, library: str) -> Row:
    if optional_number(cells, "alpha") == 0:
        row = row._replace(suspect="alpha is 0, so the library may skip the product")
    row = row._replace(time_us=optional_number(cells, "us"))
    if (gflops := optional_number(cells, f"{library}_gflops")) is None:
        return row
    extra = _ACTIVATION_FLOPS.get(cells.get("activation_type", "").lower(), 0)
    share = extra / (2 * cells.whole("k") + extra)
    # Not every release counts every activation.
    return row._replace(tflops=gflops / 1000 * (1 - share), rounding=gflops / 1000 * share)


def _require_whole(row: Row, cells: Cells, last: str) -> None:
    """For a file that may end inside its last number."""
    text = cells.get(last, "")
    # An error may have lost its exponent.
    if not text or (last.startswith("norm_") and re.fullmatch(r"[1-9](\.\d*)?(e-0)?", text)):
        raise InputError(CUT_SHORT)
    rate = cells.get("rocblas_gflops") or cells.get("hipblaslt_gflops", "")
    if last == "us" and row.tflops and row.time_us and significant_digits(rate) >= 5:
        whole = (row.problem.flops or 0) / 1e6 / row.tflops
        is_short = whole > row.time_us * (1.00002 + row.rounding / row.tflops)
        if is_short and f"{whole * 1.00001:f}".startswith(text):
            raise InputError(CUT_SHORT)


def _why_wrong(cells: Cells, flags: Flags, problem: Problem, *, is_rough: bool) -> str | None:
    if "failed" in (flags.get("atol"), flags.get("rtol")):
        return "the tool's own check failed"
    types = problem.dtype, str(problem.params["out_dtype"]), *["bf16"] * is_rough
    most = max(_MOST_ERROR.get(dtype, _MOST_ERROR_OF_FP8) for dtype in types)
    # The errors of a batch are added up.
    most = min(most * int(flags.get("batch_count", 1)), 0.5)
    for name in cells:
        if name.startswith("norm_error") and (error := optional_number(cells, name)) is not None:
            if math.isnan(error) and flags.get("initialization") == "zero":
                continue
            if not abs(error) <= most:
                return f"the tool's check gave a relative error of {error:.3g}, above {most:g}"
    return None


def _has_unnamed_rows(text: str) -> bool:
    return "_r" in (start := text[:4096]) and bool(_UNNAMED_ROW.search(start))


def _read_unnamed(sheet: Sheet, text: str) -> None:
    delimiter = found[1] if (found := _UNNAMED_ROW.search(text[:4096])) else ","
    sheet.assume("It has no line of names, so its columns are those of the first tuning files.")
    _read("hipblaslt", sheet, read_headless(text, _UNNAMED, delimiter))


def _has_no_gemm(text: str) -> bool:
    return "rocblas-g" in text and bool(_OTHER_FUNCTION.search(text))


def _refuse_others(_sheet: Sheet, _text: str) -> None:
    raise UnknownFormatError("It is rocblas-bench's log of other functions than GEMMs.")


def _table(library: str) -> TableReader:
    header = (f"{library}_gflops", "us", "transb", "m", "n", "k")

    def is_header(columns: Columns) -> bool:
        # A colour's end code may follow the last name.
        return header[0] in columns and {*columns, columns[-1].removesuffix("_0m")} >= {*header}

    return TableReader(is_header, partial(_read, library), headers=[header])


FORMATS = [
    Format(
        "rocblas-bench",
        about="""Its GEMMs, which are column-major. The banner gives the device. Types come from the
        columns, a command line in the log or `--dtype`, and are otherwise f32, if the
        device is that fast in f32. A non-zero beta, xf32, padding and options such as `--rotating`
        make a variant. So does the choice of a solution, where rows of one problem differ in
        it. A large `norm_error` is `wrong`, and a row that contradicts its
        command is suspect. Other functions, f64 and complex types are left out.""",
        table=_table("rocblas"),
        log=LogReader(_has_no_gemm, _refuse_others),
    ),
    Format(
        "hipblaslt-bench",
        about="""Its log, read as rocblas-bench's is, or its tuning file. Scales make a
        `scaled_gemm`, and a bias or an activation a `fused_gemm`. A log's later solutions are the
        variants `solution=1` and so on; a tuning file's winner is `default`. The device decides
        the family of `f8_r`. Grouped GEMMs, gradients and another card's rows are left out.""",
        table=_table("hipblaslt"),
        log=LogReader(_has_unnamed_rows, _read_unnamed),
    ),
]
