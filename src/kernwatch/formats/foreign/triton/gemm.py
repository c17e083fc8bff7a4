"""Reports of GEMMs: Triton's tutorial, ROCm's gemm.py and aiter's bench_gemm scripts."""

import re
from dataclasses import dataclass
from functools import partial
from typing import Any

from kernwatch.errors import InputError, unknown
from kernwatch.formats.foreign.sheet import OmittedError, Sheet, UnknownFormatError
from kernwatch.formats.foreign.triton.captions import Caption, as_setting, is_on
from kernwatch.formats.foreign.triton.lines import (
    TFLOPS,
    PlotLine,
    TimedCall,
    lines_in,
    lines_of,
    read_lines,
    unit_in,
    with_units,
)
from kernwatch.formats.problem_lists.calls import gemm_problem
from kernwatch.formats.problem_lists.listed import Unstated
from kernwatch.formats.table import Cells, Columns, Table, column_name, read_whole
from kernwatch.model.dtypes import FP4, WIDE_FLOATS
from kernwatch.ops import Problem, make_problem

TUTORIAL, ROCM = "03-matrix-multiplication.py", "gemm.py"
_COLUMNS = ("m", "n", "k", "batch", "model", "model_name", "hidden_dim", "intermediate_dim")
# What each of aiter's scripts computes, by its name less `bench_`.
_AITERS: dict[str, dict[str, Any]] = {
    "gemm_a16w16": {"dtype": "bf16"},
    "gemm_a8w8": {"dtype": "fp8", "scaling": "row", "bias": 1},
    "gemm_a8w8_blockscale": {"dtype": "fp8", "scaling": "block"},
    "gemm_a8w8_per_token_scale": {"dtype": "fp8", "scaling": "row"},
    "gemm_afp4wfp4": {"dtype": FP4, "scaling": "mx"},
    "gemm_a8wfp4": {
        **{"dtype": "fp8", "scaling": "row", "out_dtype": "f16"},
        **{"dtype_b": FP4, "scaling_b": "mx"},
    },
    "batched_gemm_a16w16": {"dtype": "bf16", "bias": 1},
    "batched_gemm_bf16": {"dtype": "bf16", "bias": 1},
    "batched_gemm_a8w8": {"dtype": "i8", "scaling": "row", "bias": 1},
    "batched_gemm_afp4wfp4": {"dtype": FP4, "scaling": "mx"},
}
_AITER_NAME = re.compile(r"bench_(\w+)|((?:batched )?gemm(?: \w{1,20}){0,6}) benchmark")
# After a script's name, these make another script of it, where other words only label a file.
_OTHER_KERNEL = re.compile(r"gated|atomic|quant|shuffle|fused|scale|split|mul|token|group|w\d|a\d")
_WORDS = (("dtype", r"(fp16|f16|bf16|fp32|f32|fp8)"),)
_FLAGS = ("layout", "dtype", "b_dtype", "fp8_scaling_mode")
_AITER_FLAGS = (
    *("layout", "metric", "tp", "no_glu", "activation", "atomic", "persistent", "kernel_type"),
    *("shuffle", "preshuffle", "gluon", "backend"),
)


@dataclass(frozen=True)
class _Plot:
    sheet: Sheet
    script: str
    settings: dict[str, str]


def fits(columns: Columns) -> bool:
    """Old Tritons print only the first size, M."""
    if "m" not in columns or not (lines := lines_in(columns)):
        return False
    has_sizes = {*columns} >= {"n", "k"} or {*columns} >= {"hidden_dim", "intermediate_dim"}
    return has_sizes or any(line.backend == "triton" for line in lines)


def claims(table: Table, caption: Caption) -> bool:
    """With no title, a table whose headings give its unit may be anyone's."""
    lines = lines_in(table.columns)
    has_backends = any(line.backend for line in lines)
    if caption.is_known or caption.is_printed:
        is_aiters = _AITER_NAME.match(caption.script) or _AITER_NAME.search(caption.title)
        return has_backends or bool(is_aiters)
    if "hidden_dim" in table.columns:
        return any(line.parts for line in lines)
    others = {*table.columns} - {"", *_COLUMNS, *(line.column for line in lines)}
    has_times = any(line.unit not in (None, TFLOPS) for line in lines)
    return "k" in table.columns and has_backends and not has_times and not others


def read(sheet: Sheet, table: Table, caption: Caption) -> str:
    """Gives the script's name."""
    script = _aiters_script(table, caption)
    if script:
        settings = caption.flag_settings(_AITER_FLAGS)
        banners = (re.search(r"using backend: (\w+)", line[:200].lower()) for line in caption.log)
        for banner in filter(None, banners):
            settings["backend"] = banner[1]
    else:
        settings = caption.settings(_WORDS, _FLAGS)
        is_typed = any(line.dtypes for line in lines_in(table.columns))
        script = ROCM if is_typed else TUTORIAL
    # The tutorial once had these too, and no op has that activation.
    activated = [name for name in table.columns if "leakyrelu" in name]
    lines = lines_of(sheet, table, (*_COLUMNS, *activated))
    if activated:
        sheet.assume("The columns with LeakyReLU are left out: no op has that activation.")
    _require_sizes(table, script, caption, lines)
    describe = partial(_call, plot=_Plot(sheet, script, settings))
    usual = TFLOPS if "matmul_performance" in column_name(caption.title) else None
    lines = with_units(sheet, table, lines, describe, unit_in(settings), usual)
    read_lines(sheet, table, lines, describe)
    if any("triton and torch differ" in line.lower() for line in caption.log):
        sheet.assume("The tutorial's own test failed. It is of another size, so no row is wrong.")
    return script


def _aiters_script(table: Table, caption: Caption) -> str | None:
    found = _AITER_NAME.match(caption.script) or _AITER_NAME.search(caption.title)
    if not found or not (caption.is_known or caption.is_printed):
        if "hidden_dim" in table.columns:
            raise InputError(
                f"The table at line {table.line} is aiter's, whose types are only in its title. "
                "Put that back above it, as in bench_gemm_a16w16:."
            )
        return None
    name = column_name(found[1] or found[2].replace("mxfp4 x mxfp4", "afp4wfp4"))
    is_label = not (caption.script or caption.is_printed)
    fitting = (
        own
        for own in _AITERS
        if own == name
        or (is_label and name.startswith(f"{own}_") and not _OTHER_KERNEL.search(name[len(own) :]))
    )
    script = next(fitting, None)
    is_batched = "batch" in table.columns
    # Several batched scripts once had the same title.
    if not script or script.startswith("batched") != is_batched or (is_batched and found[2]):
        raise UnknownFormatError(
            f"kernwatch does not know what {found[0][:100]} computes. Of aiter's GEMMs it reads "
            f"those titled {', '.join(f'bench_{name}' for name in _AITERS)}."
        )
    return script


def _require_sizes(table: Table, script: str, caption: Caption, lines: list[PlotLine]) -> None:
    columns = {*table.columns}
    if any(line.parts - {"fc1", "fc2"} for line in lines):
        raise InputError(f"Line {table.line} names passes, which no report of GEMMs has.")
    if "hidden_dim" in columns:
        lacking = {"intermediate_dim"} - columns
        lacking |= {"fc1 or fc2" for line in lines if not line.parts}
    else:
        is_square = script == TUTORIAL and caption.is_known and not columns & {"n", "k"}
        lacking = set() if is_square else {"n", "k"} - columns
    if lacking:
        raise InputError(f"Line {table.line} lacks the column {min(lacking)}. Put that back.")


def _call(cells: Cells, line: PlotLine, plot: _Plot) -> TimedCall:
    sizes = _sizes(cells, line, plot)
    make_problem("gemm", sizes)
    if plot.script in _AITERS:
        return _aiters_call(sizes, line, plot)
    problem = _problem(sizes | (_rocms(line, plot) if plot.script == ROCM else _tutorials(plot)))
    return TimedCall(problem, problem.flops or 0)


def _problem(params: dict[str, Any]) -> Problem:
    try:
        return gemm_problem(**params)
    except Unstated as why:
        raise OmittedError(str(why).rstrip(".")) from None


def _sizes(cells: Cells, line: PlotLine, plot: _Plot) -> dict[str, Any]:
    m = cells.whole("m")
    ways = max(read_whole(plot.settings.get("tp", "1"), "tp"), 1)
    if "hidden_dim" not in cells.columns:
        n, k = (cells.whole(name) if name in cells.columns else m for name in "nk")
        if not re.search("fp4|batched", plot.script):
            n = -(-n // ways)
    elif "fc2" in line.parts:
        n, k = cells.whole("hidden_dim"), -(-cells.whole("intermediate_dim") // ways)
    else:
        gates = 1 if is_on(plot.settings, "no_glu") else 2
        n, k = -(-gates * cells.whole("intermediate_dim") // ways), cells.whole("hidden_dim")
        if gates == 2:
            plot.sheet.assume("fc1 holds the gate and the up projection, as without -no-glu.")
    batch = cells.whole("batch") if "batch" in cells.columns else 1
    return {"m": m, "n": n, "k": k, "batch": batch}


def transposes(layout: str, name: str) -> dict[str, int]:
    """Here T is row-major, and N column-major."""
    if (flags := layout.upper()) not in ("NN", "NT", "TN", "TT"):
        raise InputError(f"{name} must be NN, NT, TN or TT, not {layout[:40]!r}.")
    return {"trans_a": int(flags[0] == "N"), "trans_b": int(flags[1] == "N")}


def _tutorials(plot: _Plot) -> dict[str, Any]:
    sheet, dtype = plot.sheet, plot.settings.get("dtype")
    if dtype == "fp8":
        return {"dtype": "f8E5M2", "trans_b": 1}
    sheet.assume("Neither matrix is transposed, as in Triton's tutorial.")
    return {"dtype": sheet.parse_dtype(dtype) if dtype else sheet.dtype("f16")}


def _rocms(line: PlotLine, plot: _Plot) -> dict[str, Any]:
    sheet, settings = plot.sheet, plot.settings
    types = list(map(sheet.parse_dtype, line.dtypes)) or [sheet.dtype("f16")]
    if "layout" not in settings:
        sheet.assume("B is transposed, as gemm.py has it by default.")
    params = {"dtype": types[0], "trans_b": int(settings.get("layout", "tn") == "tn")}
    if types[0] != types[-1] or types[0] == "i8":
        raise OmittedError("no op scales a 16-bit input, or scales to an int8 result")
    if types[0] in WIDE_FLOATS:
        return params
    if "fp8_scaling_mode" not in settings:
        sheet.assume("fp8 has one scale for each matrix and an fp8 result, as gemm.py's default.")
    return params | {"scaling": settings.get("fp8_scaling_mode", "tensor"), "out_dtype": types[0]}


def _aiters_call(sizes: dict[str, Any], line: PlotLine, plot: _Plot) -> TimedCall:
    sheet, settings = plot.sheet, plot.settings
    params = {"out_dtype": "bf16"} | _AITERS[plot.script] | sizes
    params |= transposes(settings.get("layout", "tn"), "layout")
    params["dtype"] = sheet.parse_dtype(params["dtype"])
    sheet.assume(
        f"bench_{plot.script} ran with its defaults, such as --layout TN and -tp 1, but for the "
        "flags of a command that stands above the title."
    )
    if plot.script == "gemm_a16w16":
        sheet.assume("Newer versions of bench_gemm_a16w16 add a bias, which no report shows.")
    if is_on(settings, "shuffle") or is_on(settings, "preshuffle"):
        params["preshuffled"] = 1
    if line.parts and "activation" in settings:
        params["activation"] = settings["activation"].removesuffix("_exp2")
    variant: dict[str, object] = {n: 1 for n in ("atomic", "persistent") if is_on(settings, n)}
    if "atomic" in variant:
        params["out_dtype"] = "f32"
    if settings.get("kernel_type", "bandwidth_bound") != "bandwidth_bound":
        variant["kernel_type"] = as_setting(settings["kernel_type"], "kernel_type")
    backend = "gluon" if is_on(settings, "gluon") else settings.get("backend", "auto")
    if backend not in (backends := ("triton", "gluon", "auto")):
        raise unknown("backend", backend[:40], backends)
    problem = _problem(params)
    call = TimedCall(
        problem, problem.flops or 0, None, variant, None, backend * (backend != "auto")
    )
    if re.search("fp4|batched", plot.script) or "atomic" in variant:
        return call
    m, n, k = (sizes[name] for name in "mnk")
    return call._replace(bytes=(m + n) * k * (2 if params["dtype"] == "bf16" else 1) + 2 * m * n)
