"""Reports of attention: Triton's tutorial, ROCm's flash-attention.py and aiter's bench_mha.py."""

import re
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, cast

from kernwatch.errors import InputError, unknown
from kernwatch.formats.foreign.cells import read_truth
from kernwatch.formats.foreign.sheet import MissingFlagError, OmittedError, Sheet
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
from kernwatch.formats.table import Cells, Columns, Table, read_whole
from kernwatch.model.dtypes import WIDE_FLOATS
from kernwatch.ops import Problem, make_problem
from kernwatch.ops.attention import Attention

TUTORIAL, ROCM, AITER = "06-fused-attention.py", "flash-attention.py", "bench_mha.py"
_AITERS = ("d_head_v", "function", "impl", "fused", "window_left", "window_right")
_COLUMNS = (
    *("model", "batch", "h", "hq", "hk", "n_ctx", "n_ctx_q", "n_ctx_k", "d_head", "causal"),
    *("dtype", "backend", *_AITERS),
)
# Columns that the scripts print only together.
_NEEDS = {
    "hq": {"hk", "n_ctx_q", "n_ctx_k"},
    "fused": {"function", "causal", "dtype"},
    "window_right": {"window_left"},
}
_TYPE = "(?:fp16|f16|bf16|fp32|f32|fp8)"
_WORDS = (
    ("", r"(?:bias|dropout|alibi|varlen)-(?:false|0-0|0)(?!-\d)"),
    ("batch", r"batch(\d{1,9})"),
    ("d", r"(?:d-head-|d)(\d{1,4})"),
    ("hq", r"head(\d{1,9})"),
    ("mode", r"(fwd|bwd|forward|backward)"),
    ("layout", r"(?:layout-?)?(bhsd|bshd|thd|varlen)(?:-true)?"),
    ("causal", r"causal-(true|false|0|1)"),
    ("causal", r"(no)[nt]?-?causal"),
    ("causal", r"causal()"),
    ("fp8", r"fp8-(true|false)"),
    ("dtype", rf"(?:dtype-)?({_TYPE}(?:,{_TYPE}){{0,3}})"),
    ("warp_specialize", r"warp-specialize-(true|false)"),
)
_FLAGS = (
    *("d", "dv", "causal", "dtype", "fp8", "int8", "layout", "equal_seqlens", "persistent"),
    *("mode", "metric", "return_time", "impl", "backend"),
)
_FUNCTIONS = ("fwd", "bwd", "fwd_varlen", "bwd_varlen", "fwd_kvcache")
_DEFAULT_HEAD = 128
_RANDOM_LENGTHS = "with the thd layout the sequence lengths are random, so this is not its time"
_NOT_TORCH = "in most versions of bench_mha.py, the Torch column times Triton's kernel again"
_UNPACKED = "a -model run gives torch the packed tensors as if they were bhsd: another problem"


@dataclass(frozen=True)
class _Plot:
    sheet: Sheet
    script: str
    settings: dict[str, str]
    # None until the unit is known, if only that tells.
    causal: bool | None
    # A -model run of flash-attention.py, which is causal and thd whatever its title says.
    is_model_run: bool
    # Older scripts count half of all pairs for a causal mask, and newer ones those under it.
    halves: bool
    counts_bytes: bool


def fits(columns: Columns) -> bool:
    has_lengths = "n_ctx" in columns or ("n_ctx_q" in columns and "n_ctx_k" in columns)
    # pandas prints `...` for the columns that it leaves out.
    is_elided = "hq" in columns and "" in columns[1:]
    return (has_lengths or is_elided) and bool(lines_in(columns))


def claims(table: Table, caption: Caption) -> bool:
    """Others call a length n_ctx too."""
    has_heads = "h" in table.columns or "hq" in table.columns
    return caption.is_known or has_heads or any(line.backend for line in lines_in(table.columns))


def read(sheet: Sheet, table: Table, caption: Caption, is_repeat: bool) -> str:
    """Gives the script's name. `is_repeat` says that an earlier table has the same title."""
    lines = lines_of(sheet, table, _COLUMNS)
    plot = _plot(sheet, table, caption, lines)
    usual = TFLOPS if plot.script == TUTORIAL and plot.causal is not None else None
    says_ms = (line.backend and line.unit == "ms" and "time" not in line.column for line in lines)
    if plot.script != AITER and all(says_ms):
        # Triton appends the y label, which in these scripts may say ms of TFLOP/s too.
        lines, usual = [replace(line, unit=None) for line in lines], None
    lines = with_units(
        sheet, table, lines, partial(_call, plot=plot), unit_in(plot.settings), usual
    )
    if plot.causal is None and "causal" not in table.columns:
        plot = replace(plot, causal=_unstated_mask(plot, caption, lines, is_repeat))
    read_lines(sheet, table, lines, partial(_call, plot=plot), plot.script == AITER)
    return plot.script


def _plot(sheet: Sheet, table: Table, caption: Caption, lines: list[PlotLine]) -> _Plot:
    columns = set(table.columns)
    for name, needed in _NEEDS.items():
        if name in columns and (lacking := sorted(needed - columns)):
            raise InputError(f"Line {table.line} lacks the column {lacking[0]}. Put that back.")
    if "function" in columns and not caption.is_printed and "sink" not in caption.title:
        settings = caption.flag_settings(_FLAGS)
    else:
        settings = caption.settings(_WORDS, _FLAGS)
    script = _script(table, caption, lines)
    if not ("batch" in {*columns, *settings} and {*columns, *settings} & {"h", "hq"}):
        raise InputError(
            f"The table at line {table.line} gives no batch or no heads. Put its title back above "
            "it, as in fused-attention-batch4-head32-d64-fwd-causal=True:."
        )
    if not caption.is_printed and "d" in settings and "d" not in caption.flags:
        sheet.assume(f"The head size is {settings['d']}, by the report's name.")
    if script == AITER and "layout" not in settings and "function" not in columns:
        sheet.assume("The layout is bshd, the default of bench_mha.py, whose title does not say.")
    if "mode" not in settings and "function" not in columns and not any(n.parts for n in lines):
        sheet.require_forward("End the title with -fwd or -bwd")
    is_model_run = script == ROCM and {"model", "d_head"} <= columns and "d" not in settings
    causal = read_truth(settings["causal"] or "true", "causal") if "causal" in settings else None
    if is_model_run and causal is None:
        sheet.assume("A -model run of flash-attention.py is causal, and in the thd layout.")
        causal = True
    return _Plot(
        sheet,
        script,
        settings,
        causal,
        is_model_run,
        halves=script == TUTORIAL or (script == ROCM and not any(line.backend for line in lines)),
        # The version with such titles is off by a factor of 1000.
        counts_bytes=script == AITER and "d_head-" not in caption.title,
    )


def _script(table: Table, caption: Caption, lines: list[PlotLine]) -> str:
    if "hq" not in table.columns:
        return TUTORIAL
    is_aiters = (
        re.search("bench_mha|-layout-", f"{caption.script} {caption.title}")
        or any(name in table.columns for name in _AITERS)
        or any(line.parts for line in lines)
        # Where Triton adds a unit, it puts a space before the bracket.
        or any(heading.strip().lower().startswith("triton(") for heading in table.headings)
    )
    return AITER if is_aiters else ROCM


def _unstated_mask(plot: _Plot, caption: Caption, lines: list[PlotLine], is_repeat: bool) -> bool:
    sheet, mode = plot.sheet, plot.settings.get("mode")
    if plot.script == TUTORIAL and mode:
        if all(line.unit == "ms" for line in lines):
            sheet.assume("The attention is causal, as in every tutorial that printed times.")
            return True
        if is_repeat:
            raise InputError(
                f"The title {caption.title[:120]} comes twice, as where the tutorial runs without "
                "a mask and then with one. End each title with -causal=False or -causal=True. "
                "If the two are of two builds, import each as a file of its own."
            )
    return sheet.is_causal()


def _call(cells: Cells, line: PlotLine, plot: _Plot) -> TimedCall:
    function = _function(cells, line, plot)
    is_backward = function.startswith("bwd")
    layout = plot.settings.get("layout")
    if "varlen" in (layout, function[4:]) or plot.is_model_run:
        layout = "thd"
    sizes: dict[str, Any] = _sizes(cells, plot) | {"dtype": _dtype(cells, line, plot, is_backward)}
    sizes["causal"] = int(
        read_truth(cells["causal"], "causal")
        if "causal" in cells.columns
        else plot.causal is not False
    )
    suspect = _NOT_TORCH if plot.script == AITER and line.backend == "torch" else None
    if layout == "thd" and not _has_equal_lengths(plot):
        suspect = _RANDOM_LENGTHS
    elif layout == "thd" and plot.script == ROCM:
        # There N_CTX is the length of all sequences together.
        sizes |= {name: sizes[name] // max(sizes["batch"], 1) for name in ("seq_q", "seq_kv")}
    forward = _windowed(cells, sizes)
    pairs: float = forward.pairs(forward.window)
    if forward.window and line.unit == TFLOPS:
        plot.sheet.assume("With a window, its TFLOP/s count only the pairs within the window.")
    if not forward.window and (plot.halves or function == "fwd_kvcache"):
        pairs = forward.batch * forward.heads_q * forward.seq_q * forward.seq_kv
        pairs /= 2 if plot.halves and forward.causal else 1
    flops = 2 * pairs * (forward.head_dim_qk + forward.head_dim_v) * (2.5 if is_backward else 1)
    if layout == "thd" and plot.script == ROCM and line.backend == "torch" and not suspect:
        if plot.is_model_run and plot.settings.get("layout", "bhsd") == "bhsd":
            suspect = _UNPACKED
        elif forward.batch > 1:
            plot.sheet.assume("With the thd layout, torch ran all sequences as one long one.")
            whole = {name: sizes[name] * forward.batch for name in ("seq_q", "seq_kv")}
            forward = _windowed(cells, sizes | whole | {"batch": 1})
    backend = cells.get("backend") or plot.settings.get("backend", "auto")
    return TimedCall(
        _backward(forward) if is_backward else forward,
        flops,
        _bytes(forward) if plot.counts_bytes and not is_backward and not forward.window else None,
        _variant(cells, line, plot, function, layout),
        suspect,
        None if backend == "auto" else as_setting(backend, "backend"),
    )


def _function(cells: Cells, line: PlotLine, plot: _Plot) -> str:
    if "function" in cells.columns:
        if (function := cells["function"].lower()) not in _FUNCTIONS:
            raise unknown("function", function[:40], _FUNCTIONS)
        return function
    is_backward = plot.settings.get("mode", "fwd").startswith("b") and "fwd" not in line.parts
    return "bwd" if is_backward or "bwd" in line.parts else "fwd"


def _sizes(cells: Cells, plot: _Plot) -> dict[str, Any]:
    def size(*names: str) -> int | None:
        if name := next((name for name in names if name in cells.columns), None):
            return cells.whole(name)
        name = next((name for name in names if name in plot.settings), None)
        return read_whole(plot.settings[name], name) if name else None

    head_dim = size("d_head", "d")
    return {
        "batch": size("batch"),
        "heads_q": size("hq", "h"),
        "heads_kv": size("hk"),
        "seq_q": size("n_ctx_q", "n_ctx"),
        "seq_kv": size("n_ctx_k", "n_ctx"),
        "head_dim_qk": _unstated_head(plot.sheet) if head_dim is None else head_dim,
        "head_dim_v": size("d_head_v", "dv"),
    }


def _unstated_head(sheet: Sheet) -> int:
    sheet.used.add("head_dim")
    if sheet.hints.head_dim:
        return sheet.hints.head_dim
    if not sheet.hints.lenient:
        raise MissingFlagError(
            "Neither a column nor the report's name gives the head size, as "
            "fused-attention-fwd-d128-… would. Give --head-dim N."
        )
    sheet.assume(f"The head size is {_DEFAULT_HEAD}, the tool's default.")
    return _DEFAULT_HEAD


def _dtype(cells: Cells, line: PlotLine, plot: _Plot, is_backward: bool) -> str:
    sheet, settings = plot.sheet, plot.settings
    if "dtype" in cells.columns:
        return sheet.parse_dtype(cells["dtype"][:40])
    if plot.script == TUTORIAL and line.dtypes == ("fp8",):
        if is_backward:
            raise OmittedError("the tutorial's backward pass runs in fp16 there too")
        return "f8E5M2"
    if line.dtypes:
        return sheet.parse_dtype(line.dtypes[0])
    if line.is_triton and (is_on(settings, "fp8") or is_on(settings, "int8")):
        return "i8" if is_on(settings, "int8") else sheet.parse_dtype("fp8")
    if "dtype" in settings:
        # Of a list, the first that is not fp8 is the tensors' type.
        return sheet.parse_dtype(min(settings["dtype"].split(","), key="fp8".__eq__))
    return sheet.dtype("f16")


def _has_equal_lengths(plot: _Plot) -> bool:
    plot.sheet.used.add("equal_seqlens")
    if plot.sheet.hints.equal_seqlens or is_on(plot.settings, "equal_seqlens"):
        return True
    plot.sheet.assume(
        "The thd layout drew random lengths, the tool's default, so its times are suspect; "
        "--equal-seqlens says that they were equal."
    )
    return False


def _windowed(cells: Cells, sizes: dict[str, Any]) -> Attention:
    """flash-attn's window counts the keys on each side of the query's own; -1 is no limit."""
    left, right = (
        cells.whole(name) if name in cells.columns else -1
        for name in ("window_left", "window_right")
    )
    sizes = sizes | {"causal": int(sizes["causal"] or right == 0)}
    problem = make_problem("attention", sizes)
    hides_left = 0 <= left < sizes["seq_kv"] - 1
    if not sizes["causal"] and (hides_left or 0 < right < sizes["seq_q"] - 1):
        raise OmittedError("no op has a window that reaches past the query's own key")
    if hides_left:
        problem = make_problem("attention", sizes | {"window": left + 1})
    return cast(Attention, problem)


def _backward(forward: Attention) -> Problem:
    if forward.window:
        raise OmittedError("no op has a backward pass with a window")
    if forward.dtype not in WIDE_FLOATS:
        raise OmittedError(f"no op has a backward pass in {forward.dtype}")
    if forward.causal and forward.seq_q > forward.seq_kv:
        raise OmittedError("no op has a causal backward pass with more queries than keys")
    return make_problem("attention_backward", forward.params)


def _bytes(forward: Attention) -> int:
    """Its fp8 kernels take 16-bit tensors too."""
    rows = forward.heads_q * forward.seq_q + forward.heads_kv * forward.seq_kv
    width = (forward.head_dim_qk + forward.head_dim_v) * (4 if forward.dtype == "f32" else 2)
    return forward.batch * rows * width


def _variant(
    cells: Cells, line: PlotLine, plot: _Plot, function: str, layout: str | None
) -> dict[str, object]:
    variant: dict[str, object] = {}
    # aiter has no bhsd, and most of its titles name no layout.
    if layout not in (None, "bshd" if plot.script == AITER else "bhsd"):
        variant["layout"] = as_setting(str(layout), "layout")
    if not line.is_triton:
        return variant
    if function == "fwd_kvcache":
        variant["form"] = "kvcache"
    elif function.startswith("bwd"):
        if "fused" in line.parts or read_truth(cells.get("fused", "false"), "fused"):
            variant["form"] = "fused"
        elif "onekernel" in line.parts:
            variant["form"] = "onekernel"
    if (impl := cells.get("impl") or plot.settings.get("impl", "default")).lower() != "default":
        variant["impl"] = as_setting(impl, "impl")
    if is_on(plot.settings, "warp_specialize"):
        variant["warp_specialize"] = 1
    if plot.script == ROCM and (persistent := plot.settings.get("persistent")):
        variant["persistent"] = as_setting(persistent.replace("true", "fixed"), "persistent")
    return variant
