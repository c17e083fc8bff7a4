"""aiter's lists of shapes to tune. They are row-major, with the weights stored N × K."""

import re
from pathlib import Path
from typing import Any

from kernwatch.errors import InputError
from kernwatch.formats.problem_lists.calls import UnknownWord, gemm_problem, library_dtype, stated
from kernwatch.formats.problem_lists.listed import (
    Assuming,
    CallTally,
    Listed,
    ProblemList,
    Unstated,
)
from kernwatch.formats.table import Cells, Columns, mark_among_whole, read_tables
from kernwatch.model.dtypes import FP4, WIDE_FLOATS

_GEMM = {"m", "n", "k"}
_MOE = {"token", "model_dim", "inter_dim", "expert", "topk"}
# No list of kernwatch's has these.
_TELLING = {"outdtype", "scaleab", "bpreshuffle", "q_dtype_w", "cu_num"}
# The columns that state a problem.
COLUMNS = {
    *(*_GEMM, *_MOE, "b", "bias", "dtype", "outdtype", "scaleab", "bpreshuffle", "q_dtype_w"),
    *("q_dtype_a", "q_type", "act_type", "use_g1u1", "doweight_stage1"),
}
_READ = {*COLUMNS, "calls", ""}
# The bits of the activations and the weights, as in a8w8.
WIDTHS = re.compile(r"(?<![a-z\d])a\d{1,2}w\d{1,2}(?!\d)")
# But not a spreadsheet's #N/A or #REF!.
_COMMENT = re.compile(r"^[ \t]*#(?!N/A|[A-Z/0]+[!?])[^\r\n]*", re.M)
_SCALINGS = {
    **{"no": "none", "per_tensor": "tensor", "per_token": "row", "per_1x32": "mx"},
    **{"per_1x128": "block", "per_128x128": "block128x128"},
}


def is_header(columns: Columns) -> bool:
    names = set(columns) - {""}
    is_bare = "".join(sorted(name for name in columns if name != "calls")) in ("kmn", "bkmn")
    return names >= _MOE or (names >= _GEMM and (is_bare or bool(names & _TELLING)))


def is_kernwatchs(header: str) -> bool:
    """Of a line that `is_header` takes: aiter writes M, N and K, and kernwatch m, n and k."""
    letters = "".join(word for word in re.findall(r"\w+", header) if word.lower() != "calls")
    return set(letters.lower()) == _GEMM and not letters.isupper()


def read_aiter(text: str, path: Path) -> ProblemList:
    tally, place = CallTally("row"), str(path)
    counted = False
    try:
        for table in read_tables(_COMMENT.sub("", text), is_header):
            table.mark = table.mark or mark_among_whole(c for _, row in table.rows for c in row)
            if unread := [name for name in table.columns if name not in _READ]:
                tally.assume(f"These columns are not read: {', '.join(unread):.300}.")
            last_read = max(at for at, name in enumerate(table.columns) if name in _READ)
            for line, cells in table.rows:
                place = f"{path}, line {line}"
                if not last_read < len(cells) <= len(table.columns):
                    table.require_width(cells)
                named = table.named(cells)
                if empty := sorted(_READ.intersection(table.columns) - {"", *named}):
                    raise InputError(f"{empty[0]} is empty.")
                counted |= "calls" in named
                try:
                    row = row_call(named, path.name.lower(), tally)
                    tally.add(row, _size(named, "calls") if "calls" in named else 1)
                except Unstated as why:
                    tally.skip(str(why))
    except InputError as error:
        raise InputError(f"{place}: {error}") from error
    return ProblemList(tally.rows, "CSV of aiter's", counted=counted, notes=tally.notes)


def row_call(cells: Cells, name: str, tally: Assuming) -> Listed:
    """`name` is the file's, which says which tuner the row is for."""
    return _moe(cells) if "token" in cells else _gemm(cells, name, tally)


def _gemm(cells: Cells, name: str, tally: Assuming) -> Listed:
    params: dict[str, Any] = {size: _size(cells, size) for size in "mnk"}
    params |= {"batch": _size(cells, "b") if "b" in cells else 1, "trans_b": 1}
    params |= {"bias": _switch(cells, "bias"), "preshuffled": _switch(cells, "bpreshuffle")}
    if "outdtype" in cells:
        params["out_dtype"] = library_dtype(cells["outdtype"])
    if "q_dtype_w" in cells:
        params |= {"dtype": library_dtype(cells["q_dtype_w"]), "scaling": _named_scaling(name)}
        if "bpreshuffle" not in cells and _is_preshuffled(name):
            tally.assume("By the file's name, the weights are preshuffled.")
            params["preshuffled"] = 1
    elif "dtype" in cells:
        params["dtype"] = library_dtype(cells["dtype"])
        if _switch(cells, "scaleab"):
            params["scaling"] = "mx" if params["dtype"] == FP4 else "row"
            tally.assume("scaleAB does not say how inputs are scaled; by row is assumed.")
            if params["dtype"] in WIDE_FLOATS:
                raise Unstated(f"no problem scales {params['dtype']} inputs")
    else:
        params |= _named_type(name, tally)
        any_fp8 = params["dtype"] == "f8E4M3FN" and params["scaling"] != "mx"
        return Listed(gemm_problem(**params), any_fp8=any_fp8)
    return Listed(gemm_problem(**params))


def _named_type(name: str, tally: Assuming) -> dict[str, Any]:
    """As aiter's tuner of the file of that name has it."""
    if "a4w4" in name:
        dtype, scaling = FP4, "mx"
    elif "a8w8" in name:
        scaling = _named_scaling(name)
        dtype = "i8" if scaling == "row" and "preshuffle" not in name else "f8E4M3FN"
    elif (widths := WIDTHS.search(name)) and widths[0] != "a16w16":
        raise Unstated(f"no problem has the types of {widths[0]}")
    else:
        tally.assume(
            "Its columns are aiter's and name no type, so bf16 with B transposed is assumed. For "
            "other GEMMs, write the columns m,n,k,dtype,trans_b."
        )
        return {"dtype": "bf16"}
    shown = "fp8" if dtype == "f8E4M3FN" else dtype
    tally.assume(f"By the file's name, the inputs are {shown} with {scaling} scaling.")
    return {"dtype": dtype, "scaling": scaling, "preshuffled": int(_is_preshuffled(name))}


def _named_scaling(name: str) -> str:
    if "a4w4" in name or "mxfp8" in name:
        return "mx"
    if other := re.search(r"mxscale|group\d+", name):
        raise Unstated(f"no problem has the scaling of {other[0]}")
    return "block" if "blockscale" in name else "row"


def _is_preshuffled(name: str) -> bool:
    return "preshuffle" in name or "asm_a8w8_gemm" in name


def _moe(cells: Cells) -> Listed:
    scaling = _member(cells.get("q_type", "no"))
    if scaling not in _SCALINGS:
        raise UnknownWord(f"no problem has q_type {scaling:.40}")
    types = {"dtype": library_dtype(cells.get("dtype", "bf16"))}
    for name, column in (("in_dtype", "q_dtype_a"), ("weight_dtype", "q_dtype_w")):
        if column in cells:
            is_int4 = cells[column].lower() in ("torch.int4", "torch.uint4", "i4x2")
            types[name] = "i4" if is_int4 else library_dtype(cells[column])
    problem = stated(
        "moe",
        **{name: _size(cells, name) for name in ("model_dim", "inter_dim", "topk")},
        **{"tokens": _size(cells, "token"), "experts": _size(cells, "expert")},
        **{"gated": _switch(cells, "use_g1u1", "1"), "scaling": _SCALINGS[scaling]},
        activation=_member(cells.get("act_type", "silu")),
        weighted_first=_switch(cells, "doweight_stage1"),
        **types,
    )
    return Listed(problem)


def _member(text: str) -> str:
    """Of an enum, as in `QuantType.No`."""
    return text.rpartition(".")[2].lower()


def _size(cells: Cells, name: str) -> int:
    if (size := cells.whole(name)) < 1:
        raise InputError(f"{name} must be at least 1, not {size}.")
    return size


def _switch(cells: Cells, name: str, default: str = "0") -> int:
    text = cells.get(name, default)
    if (value := {"true": 1, "false": 0}.get(text.lower())) is None:
        value = cells.whole(name) if name in cells else int(default)
    if value not in (0, 1):
        raise InputError(f"{name} must be True or False, not {text!r:.40}.")
    return value
