"""`MIOpenDriver conv` commands, as people list them and as `MIOPEN_ENABLE_LOGGING_CMD=1` logs."""

import re
import warnings
from collections.abc import Iterator
from pathlib import Path

from kernwatch.errors import InputError, InputWarning, unknown
from kernwatch.model.problem import Param
from kernwatch.ops import Problem, make_problem
from kernwatch.ops.conv_base import ConvAxis

# After the driver's name, or at the start of a line that `uniq -c` may have numbered.
_COMMAND = re.compile(r"(?:\bMIOpenDriver(?:\.exe)?[ \t]+|^[ \t\d]*(?=conv\w*[ \t]+-))(\w+)(.*)")
_SEARCH = "LogCmdFindConvolution"
# The types of the inputs and of the output. fp8 is the MI300's, as in every other list.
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
    "pad_val": "r",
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
# For the bits 1, 2 and 4 of --forw. A transposed convolution is the gradient of a plain one.
_OPS = {
    "conv": ("conv", "conv_backward_data", "conv_backward_weights"),
    "trans": ("conv_backward_data", "conv", "conv_backward_weights"),
}


def lists_commands(text: str) -> bool:
    return any(_commands(text))


def read_commands(text: str, path: Path) -> list[Problem]:
    """Each problem once. One bad command stops the list, as a bad row of a CSV does."""
    problems: dict[Problem, None] = {}
    seen, others = set(), []
    convs = []
    for number, line, command in _commands(text):
        if command[1].startswith("conv"):
            convs.append((number, line))
        else:
            others.append(command[1])
    # A search is followed by its call, which has a line of its own, unless the log was filtered.
    calls = [(number, line) for number, line in convs if _SEARCH not in line] or convs
    if len(calls) < len(convs):
        _warn(
            f"{path}: Skipped its {len(convs) - len(calls):,} {_SEARCH} lines, which are no calls."
        )
    for number, line in calls:
        if line not in seen:
            seen.add(line)
            try:
                problems |= dict.fromkeys(command_problems(line))
            except InputError as error:
                raise InputError(f"{path}, line {number}: {error}") from error
    if others:
        names = ", ".join(dict.fromkeys(others))
        _warn(
            f"{path}: Skipped {len(others):,} of its commands, which are no convolutions: {names}."
        )
    return list(problems)


def _commands(text: str) -> Iterator[tuple[int, str, re.Match[str]]]:
    """A line that ends in a backslash goes on in the next, and has the number of its last."""
    begun: list[str] = []
    for number, part in enumerate([*text.splitlines(), ""], 1):
        begun.append(part.rstrip().removesuffix("\\"))
        if part.rstrip().endswith("\\"):
            continue
        line, begun = " ".join(begun), []
        if not line.lstrip().startswith("#") and (command := _COMMAND.search(line)):
            yield number, line, command


def command_problems(line: str) -> list[Problem]:
    """The problems of one command, one for each direction. Any prefix may come first."""
    if not (command := _COMMAND.search(line)):
        raise InputError("This is no command such as `MIOpenDriver convfp16 -n 8 -c 64`.")
    dtype, out_dtype = _TYPES[_chosen("convolution", command[1], *_TYPES)]
    flags = _flags(command[2])
    mode = _chosen("--mode", flags["mode"], *_OPS)
    rank = int(_chosen("--spatial_dim", flags["spatial_dim"], "2", "3"))
    directions = int(_chosen("--forw", flags["forw"], *"01234567")) or 7
    c, f = _whole(flags, "in_channels"), _whole(flags, "out_channels")
    groups = max(1, _whole(flags, "group_count", 0))
    image, filters, out = (_layout(flags, f"{name}_layout") for name in ("in", "fil", "out"))
    axes = [_axis(flags, name) for name in "dhw"[-rank:]]
    if mode == "trans":
        if "LogCmd" in line:
            f *= groups  # The log gives one group's.
            if any(axis.stride > 1 for axis in axes):
                _warn("MIOpen's log omits a transposed convolution's output padding; 0 is assumed.")
        c, f, image, out = f, c, out, image
        axes = [_transposed(axis, flags) for axis in axes]
    else:
        axes = _with_pad_mode(axes, flags["pad_mode"])
    params: dict[str, Param] = {
        **{"n": _whole(flags, "batchsize"), "c": c, "f": f, "groups": groups},
        **{"layout": f"{image}_{filters.replace('n', 'f')}", "out_layout": out},
        **{"dtype": dtype, "out_dtype": out_dtype},
    }
    for name, size, window, stride, pad, dilation in axes:
        if (name, size, window, pad) != ("d", 1, 1, 0):  # Else it is 2-D.
            own = {"stride": stride, "pad": pad, "dilation": dilation if window > 1 else 1}
            params |= {f"{key}_{name}".removesuffix("_h"): value for key, value in own.items()}
            params |= {f"{name}_in": size, f"k{name}": window}
    return [make_problem(op, params) for bit, op in enumerate(_OPS[mode]) if directions >> bit & 1]


def _flags(text: str) -> dict[str, str]:
    """By their long names, with defaults. A comment, a pipe or a redirection ends the command."""
    words = [
        word.strip("'\"").replace("\\", "")
        for word in re.split(r"\s#|\s\d?>|[|;&]", text)[0].split()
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
    """That of the plain convolution whose image is the transposed one's result."""
    name = f"trans_output_pad_{axis.name}"
    if (extra := _whole(flags, name, 0)) >= axis.stride:
        raise InputError(f"--{name} must be less than the stride, {axis.stride}, not {extra}.")
    size = (axis.size - 1) * axis.stride + axis.span - 2 * axis.pad + extra
    if size < 1:
        raise InputError(f"--pad_{axis.name} {axis.pad} leaves the transposed result empty.")
    return axis._replace(size=size)


def _warn(message: str) -> None:
    warnings.warn(message, InputWarning, stacklevel=1)
