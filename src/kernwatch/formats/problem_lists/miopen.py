"""`MIOpenDriver conv` commands, as people list them and as `MIOPEN_ENABLE_LOGGING_CMD=1` logs."""

import re

from kernwatch.errors import InputError, unknown
from kernwatch.formats.problem_lists.calls import (
    CONV_OPS,
    TRANSPOSED_CONV_OPS,
    axis_params,
    untransposed,
)
from kernwatch.formats.problem_lists.listed import Assuming, Unstated
from kernwatch.model.problem import Param
from kernwatch.ops import Problem, make_problem
from kernwatch.ops.conv_base import ConvAxis

_DRIVER = re.compile(r"MIOpenDriver(?:\.exe|:)?[ \t]+(?=conv(?!olution|er)|\w+[ \t]+-)")
# At the start of a line, which `uniq -c` may have numbered.
_BARE = re.compile(r"[ \t\d]*(?=conv(?:\w*\d)?[ \t]+--?[^\s-])")
SEARCH = "LogCmdFindConvolution"
# The types of the inputs and of the output. fp8 is in the family of the device that runs it.
_TYPES = {
    "conv": ("f32", "f32"),
    "convfp16": ("f16", "f16"),
    "convbfp16": ("bf16", "bf16"),
    "convint8": ("i8", "i32"),
    "convfp8": ("f8E4M3FNUZ", "f8E4M3FNUZ"),
    "convbfp8": ("f8E5M2FNUZ", "f8E5M2FNUZ"),
}
# Each flag's short name and default. These are given for the depth, height and width.
_PER_AXIS = {
    "in": ("!HW", "32"),
    "fil": ("@yx", "3"),
    "conv_stride": ("#uv", "1"),
    "pad": ("$pq", "0"),
    "dilation": ("^lj", "1"),
    "trans_output_pad": ("%YX", "0"),
}
# Only their defaults can be stated: the others change how values are stored or rounded.
_FIXED = {
    "tensor_vect": ("Z", "0"),
    "vector_length": ("L", "1"),
    "in_cast_type": ("U", "-1"),
    "wei_cast_type": ("R", "-1"),
    "out_cast_type": ("T", "-1"),
}
# These leave the convolution as it is. The driver adds a bias with a kernel of its own.
_IGNORED = {
    **{"iter": "i", "verify": "V", "verification_cache": "C", "time": "t", "wall": "w"},
    **{"search": "s", "printconv": "P", "dump_output": "o", "solution": "S", "gpualloc": "G"},
    **{"in_data": "d", "weights": "e", "dout_data": "D", "bias": "b", "in_bias": "a"},
    **{"pad_val": "r", "init_output_nan": "N", "tuning_policy": "&", "gpubuffer_check": "~"},
    **{"math_type": "M", "use_hip_graph": "J"},
}
_FLAGS = {
    "batchsize": ("n", "100"),
    "in_channels": ("c", "3"),
    "out_channels": ("k", "32"),
    "group_count": ("g", "1"),
    "spatial_dim": ("_", "2"),
    "mode": ("m", "conv"),
    "pad_mode": ("z", "default"),
    "forw": ("F", "0"),
    "in_layout": ("I", "NCHW"),
    "fil_layout": ("f", "NCHW"),
    "out_layout": ("O", "NCHW"),
    **{
        f"{name}_{axis}": (short, default)
        for name, (shorts, default) in _PER_AXIS.items()
        for axis, short in zip("dhw", shorts, strict=True)
    },
    **_FIXED,
    **{name: (short, "") for name, short in _IGNORED.items()},
}
_NAMES = {flag: name for name, (short, _) in _FLAGS.items() for flag in (f"-{short}", f"--{name}")}
_NAMES["-Q"] = "use_hip_graph"  # In some builds.
_DEPTHS = ("in_d", "fil_d")
# For the bits 1, 2 and 4 of --forw.
_OPS = {"conv": CONV_OPS, "trans": TRANSPOSED_CONV_OPS}


def command_in(line: str) -> str | None:
    """The line without its prefix, except for the mark of MIOpen's own log."""
    if not (found := _DRIVER.search(line) or _BARE.match(line)):
        return None
    return f"{'LogCmd ' * ('LogCmd' in line)}MIOpenDriver {line[found.end() :]}"


def command_problems(line: str, tally: Assuming | None = None) -> list[Problem]:
    """The problems of one command, one for each direction. Any prefix may come first."""
    return list(conv_problems(*read_command(line), tally, is_logged="LogCmd" in line).values())


def read_command(line: str) -> tuple[str, dict[str, str]]:
    """The operator, and the flags by their long names, with defaults."""
    if not (found := _DRIVER.search(line) or _BARE.match(line)):
        raise InputError("This is no command such as `MIOpenDriver convfp16 -n 8 -c 64`.")
    operator, *rest = line[found.end() :].split(maxsplit=1)
    if not operator.startswith("conv"):
        raise Unstated(f"{operator:.40} is not a convolution")
    return _chosen("convolution", operator, *_TYPES), _flags("".join(rest))


def conv_problems(
    operator: str, flags: dict[str, str], tally: Assuming | None = None, *, is_logged: bool = False
) -> dict[int, Problem]:
    """By direction: 0 is forward, 1 backward for the data, and 2 backward for the weights."""
    dtype, out_dtype = _TYPES[operator]
    mode = _chosen("--mode", flags["mode"], *_OPS)
    rank = int(_chosen("--spatial_dim", flags["spatial_dim"], "2", "3"))
    directions = int(_chosen("--forw", flags["forw"], *"01234567")) or 7
    c, f = _whole(flags, "in_channels"), _whole(flags, "out_channels")
    groups = max(1, _whole(flags, "group_count", 0))
    image, filters, out = (_layout(flags, f"{name}_layout") for name in ("in", "fil", "out"))
    axes = [_axis(flags, name) for name in "dhw"[-rank:]]
    has_depth = any(flags[name] not in ("0", "1", _FLAGS[name][1]) for name in _DEPTHS)
    if tally and rank == 2 and has_depth:
        tally.assume("Without --spatial_dim 3, a command is 2-D, and its depth is not read.")
    if mode == "trans":
        if is_logged:
            f *= groups  # The log gives one group's.
            if tally and any(axis.stride > 1 for axis in axes):
                tally.assume(
                    "MIOpen's log omits a transposed convolution's output padding; 0 is assumed."
                )
        c, f, image, out = f, c, out, image
        axes = [_transposed(axis, flags) for axis in axes]
    else:
        axes = _with_pad_mode(axes, flags["pad_mode"])
    params: dict[str, Param] = {
        **{"n": _whole(flags, "batchsize"), "c": c, "f": f, "groups": groups},
        **{"layout": f"{image}_{filters.replace('n', 'f')}", "out_layout": out},
        **{"dtype": dtype, "out_dtype": out_dtype},
        **axis_params(axes),
    }
    ops = enumerate(_OPS[mode])
    return {bit: make_problem(op, params) for bit, op in ops if directions >> bit & 1}


def _flags(text: str) -> dict[str, str]:
    """A comment, a pipe or a redirection ends the command."""
    words = [
        word.strip("'\"").replace("\\", "")
        for word in re.split(r"\s#|\s\d?>|[|;]|(?<![-\\])&", text)[0].split()
    ]
    flags = {name: default for name, (_, default) in _FLAGS.items()}
    for at in range(0, len(words), 2):
        if words[at] not in _NAMES and words[at].swapcase() in _NAMES:
            raise InputError(
                f"MIOpenDriver has no {words[at]}. Did you mean {words[at].swapcase()}?"
            )
        if words[at] not in _NAMES:
            raise unknown("MIOpenDriver flag", words[at], [f"--{name}" for name in _FLAGS])
        if at + 1 == len(words) or words[at + 1] in _NAMES:
            raise InputError(f"{words[at]} needs a value.")
        flags[_NAMES[words[at]]] = words[at + 1]
    for name, (_, default) in _FIXED.items():
        if flags[name] != default:
            raise InputError(
                f"--{name} {flags[name]} cannot be tracked: a problem has no vectorized layouts "
                "and no casts. Leave the flag out, or the command."
            )
    return flags


def _chosen(what: str, text: str, *choices: str) -> str:
    if text not in choices:
        raise InputError(f"The {what} must be one of {', '.join(choices)}, not {text!r:.40}.")
    return text


def _whole(flags: dict[str, str], name: str, least: int = 1) -> int:
    if not re.fullmatch(r"[0-9]{1,12}", text := flags[name]) or int(text) < least:
        flag = f"--{name} (-{_FLAGS[name][0]})"
        raise InputError(f"{flag} must be a whole number from {least}, not {text!r:.40}.")
    return int(text)


def _layout(flags: dict[str, str], name: str) -> str:
    layout = _chosen(f"--{name}", flags[name], "NCHW", "NHWC", "CHWN", "NCDHW", "NDHWC")
    return layout.lower().replace("d", "")


def _axis(flags: dict[str, str], name: str) -> ConvAxis:
    keys = ("in", "fil", "conv_stride", "pad", "dilation")
    return ConvAxis(name, *(_whole(flags, f"{key}_{name}", int(key != "pad")) for key in keys))


def _with_pad_mode(axes: list[ConvAxis], mode: str) -> list[ConvAxis]:
    """As the driver does it: an odd total is rounded down, and a dilated filter keeps its pads."""
    _chosen("--pad_mode", mode, "default", "same", "valid")
    is_dilated = any(a.dilation > 1 for a in axes) and any(a.window > 1 for a in axes)
    if mode == "default" or is_dilated:
        return axes
    same = [max(a.window - (a.size % a.stride or a.stride), 0) // 2 for a in axes]
    return [a._replace(pad=pad * (mode == "same")) for a, pad in zip(axes, same, strict=True)]


def _transposed(axis: ConvAxis, flags: dict[str, str]) -> ConvAxis:
    name = f"trans_output_pad_{axis.name}"
    if (extra := _whole(flags, name, 0)) >= axis.stride:
        raise InputError(f"--{name} must be less than the stride, {axis.stride}, not {extra}.")
    if (plain := untransposed(axis, extra)).size < 1:
        raise InputError(f"--pad_{axis.name} {axis.pad} leaves the transposed result empty.")
    return plain
