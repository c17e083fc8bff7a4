"""The calls that hipBLASLt and rocBLAS log: bench commands, and the lines of their profiles."""

import re

from kernwatch.errors import InputError
from kernwatch.formats.problem_lists.calls import UnknownWord, column_major_problem, library_dtype
from kernwatch.formats.problem_lists.listed import Assuming, Listed, Unstated

BENCH = re.compile(r"\b(hipblaslt|rocblas)-bench(?:\.exe)?[ \t]+(?=--?\w)")
PROFILE = re.compile(
    r"- *\{ *(?=(?:rocblas_)?function *:|.*\bcall_count *:.*\btransA\b|.*\btransA *:)"
)
_NAMES = {
    **{"f": "function", "rocblas_function": "function", "r": "precision", "batch": "batch_count"},
    **{"sizem": "m", "sizen": "n", "sizek": "k", "transposea": "transa", "transposeb": "transb"},
}
_GEMM = re.compile(
    r"(?:rocblas_)?(?:([hsdcz]?)gemm(?:_strided)?(?:_batched)?(?:_ex3?)?(?:_64)?|matmul)"
)
# Which fp8 family these are depends on the device.
_ANY_FP8 = {"f8": "f8E4M3FN", "bf8": "f8E5M2"}
_TYPES = {
    **{"h": "f16", "s": "f32", "d": "f64", "c": "f32_c", "z": "f64_c", "xf32": "f32"},
    **{"f8_fnuz": "f8E4M3FNUZ", "bf8_fnuz": "f8E5M2FNUZ", **_ANY_FP8},
}
# Older releases write s and v.
_SCALINGS = {
    **{"0": "", "1": "tensor", "s": "tensor", "true": "tensor", "false": ""},
    **{"2": "row", "v": "row", "3": "mx", "1001": "mx"},
    **{"none": "", "scalar": "tensor", "vector": "row"},
}
# hipBLASLt's GELU is the tanh approximation.
_ACTIVATIONS = {
    "none": "none",
    "relu": "relu",
    "gelu": "gelu_tanh",
    "swish": "silu",
    "silu": "silu",
}
DEFAULT_PRECISION = {"hipblaslt": "f16_r", "rocblas": "f32_r"}
_IGNORED = ("gradient", "use_e", "scalealpha_vector", "scalec", "scaled", "amaxd")


def bench_flags(command: str) -> dict[str, str]:
    """`command` starts at the tool's name. A comment, a pipe or a redirection ends it."""
    _, *words = re.split(r"\s#|\s\d?>|[|;&]", command)[0].replace("=", " ").split()
    flags: dict[str, str] = {}
    name = ""
    for word in (word.strip("'\",") for word in words):
        if re.match(r"--?[A-Za-z]", word):
            # Case tells -m from rocBLAS's other short flags, and no long ones apart.
            key = word[2:].lower() if word.startswith("--") else word[1:]
            flags[name := _NAMES.get(key, key)] = "true"
        elif name:
            flags[name], name = word.lower(), ""
    return flags


def names_problem(flags: dict[str, str]) -> bool:
    return not flags.keys() & {"yaml", "data", "help", "h", "version"}


def bench_call(command: str, tally: Assuming) -> Listed:
    if not names_problem(flags := bench_flags(command)):
        raise Unstated("the command names no problem of its own")
    defaults = {"m": "128", "n": "128", "k": "128"}
    defaults["precision"] = DEFAULT_PRECISION[command.partition("-")[0]]
    return _listed(defaults | flags, tally)


def profile_entry(entry: str) -> tuple[str, int]:
    """Its text without the count, and the count."""
    if not entry.endswith("}"):
        raise InputError("The entry does not end in }. Keep each on one line.")
    if not (found := re.search(r"\bcall_count *: *([^,}]*)", entry)):
        return entry, 1
    return entry.replace(found[0], ""), _whole("call_count", found[1].strip())


def profile_call(entry: str, tally: Assuming) -> Listed:
    """Split by hand, since some releases write empty pairs, which are not YAML."""
    pairs = (pair.partition(":") for pair in entry.lower().strip("-{} \t").split(","))
    flags = {_NAMES.get(key.strip(), key.strip()): value.strip("'\" \t") for key, _, value in pairs}
    return _listed({"precision": "f16_r"} | flags, tally)


def _listed(flags: dict[str, str], tally: Assuming) -> Listed:
    listed = flagged_gemm(flags, tally)
    _note_ignored(flags, _precision(flags), tally)
    return listed


def _precision(flags: dict[str, str]) -> str:
    gemm = _GEMM.fullmatch(flags.get("function", "gemm"))
    return (gemm and gemm[1]) or flags["precision"]


def flagged_gemm(flags: dict[str, str], tally: Assuming, acc_dtype: str | None = None) -> Listed:
    """`flags` are named as `bench_flags` names them, and have the sizes and `precision`."""
    function = flags.get("function", "gemm")
    if not _GEMM.fullmatch(function):
        raise Unstated(f"{function.removeprefix('rocblas_'):.40} is not a GEMM")
    if is_set(flags, "grouped_gemm"):
        raise Unstated("hipBLASLt's grouped GEMM has sizes of its own for each group")
    sizes = {name: _whole(name, flags.get(name, "")) for name in "mnk"}
    sizes["batch"] = _whole("batch_count", flags.get("batch_count", "1"))
    if not all(sizes.values()):
        raise Unstated("a size is 0")
    precision = _precision(flags)
    a, b, out = (flags.get(f"{name}_type", precision).removesuffix("_r") for name in "abd")
    scalings = [_chosen(flags, f"scale{name}", _SCALINGS, "0") for name in "ab"]
    if any(scalings) and not all(scalings):
        tally.assume("Where only one input is scaled, the other is given one scale too.")
        scalings = [scaling or "tensor" for scaling in scalings]
    problem = column_major_problem(
        **sizes,
        **{f"trans_{name}": _transposed(flags, f"trans{name}") for name in "ab"},
        **{"dtype": _dtype(a), "dtype_b": _dtype(b), "out_dtype": _dtype(out)},
        **{"scaling": scalings[0], "scaling_b": scalings[1]},
        acc_dtype=acc_dtype,
        bias=int(is_set(flags, "bias_vector")),
        activation=_chosen(flags, "activation_type", _ACTIVATIONS, "none"),
        preshuffled=int(is_set(flags, "swizzlea")),
    )
    # Only the OCP family has mx scaling.
    return Listed(problem, any_fp8=bool(_ANY_FP8.keys() & {a, b}) and "mx" not in scalings)


def _note_ignored(flags: dict[str, str], precision: str, tally: Assuming) -> None:
    compute = flags.get("compute_type", precision).removeprefix("c_").removesuffix("_r")
    if compute in ("xf32", "f32_bf16", "f32_f16") or (
        compute in ("f16", "h") and flags.get("function", "matmul") != "matmul"
    ):
        tally.assume("Calls that compute in less than f32 are listed as summing in f32.")
    for name in (*_IGNORED, "swizzleb"):
        if is_set(flags, name):
            tally.assume(f"The option {name} is no part of a problem, and is left out.")


def is_set(flags: dict[str, str], name: str) -> bool:
    return flags.get(name, "0") not in ("0", "false", "")


def _whole(name: str, text: str) -> int:
    if not re.fullmatch(r"[0-9]{1,15}", text):
        given = "nothing" if text in ("", "true") else f"{text!r:.40}"
        raise InputError(f"{name} must be a whole number, not {given}.")
    return int(text)


def _transposed(flags: dict[str, str], name: str) -> int:
    if (letter := flags.get(name, "n")) not in ("n", "t", "c"):
        raise InputError(f"trans{name[-1].upper()} must be N, T or C, not {letter!r:.40}.")
    return int(letter != "n")


def _chosen(flags: dict[str, str], name: str, choices: dict[str, str], default: str) -> str:
    if (text := flags.get(name) or default) not in choices:
        is_known = text.isdecimal() or text in ("clamp", "sigmoid")
        raise (Unstated if is_known else UnknownWord)(f"no problem has {name} {text:.40}")
    return choices[text]


def _dtype(name: str) -> str:
    return library_dtype(_TYPES.get(name, name))
