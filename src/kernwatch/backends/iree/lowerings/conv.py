"""Convolution and its gradients.

A tensor's channels are split into groups in `@main`'s signature, which moves no bytes.
"""

from collections.abc import Mapping, Sequence

from kernwatch.backends.iree.mlir import (
    Function,
    Lowering,
    Program,
    Value,
    accumulation,
    template,
    tensor_type,
    zero_of,
)
from kernwatch.model.dtypes import WIDE_FLOATS
from kernwatch.model.problem import TensorSpec
from kernwatch.ops import Unsupported
from kernwatch.ops.conv_base import ConvProblem

# By the axes of the image, the filter and the result.
_NAMED_OPS = {
    ("nhwc", "hwcf", "nhwf"): "conv_2d_nhwc_hwcf",
    ("nhwc", "fhwc", "nhwf"): "conv_2d_nhwc_fhwc",
    ("nchw", "fchw", "nfhw"): "conv_2d_nchw_fchw",
    ("ndhwc", "dhwcf", "ndhwf"): "conv_3d_ndhwc_dhwcf",
    ("ncdhw", "fcdhw", "nfdhw"): "conv_3d_ncdhw_fcdhw",
    ("nhwgc", "gfhwc", "nhwgf"): "conv_2d_nhwgc_gfhwc",
    ("ngchw", "gfchw", "ngfhw"): "conv_2d_ngchw_gfchw",
    ("nhwg", "hwg", "nhwg"): "depthwise_conv_2d_nhwc_hwc",
    ("nhwg", "hwgf", "nhwgf"): "depthwise_conv_2d_nhwc_hwcm",
    ("nghw", "ghw", "nghw"): "depthwise_conv_2d_nchw_chw",
    ("ndhwg", "dhwg", "ndhwg"): "depthwise_conv_3d_ndhwc_dhwc",
    ("ndhwg", "dhwgf", "ndhwgf"): "depthwise_conv_3d_ndhwc_dhwcm",
    ("ngdhw", "gdhw", "ngdhw"): "depthwise_conv_3d_ncdhw_cdhw",
}


def _letters(problem: ConvProblem, *, squeeze: bool = True) -> tuple[str, ...]:
    """The axes of the image, the filter and the result. c and f count within a group, g.

    With `squeeze`, a depthwise convolution has no c, and no f unless it has a channel multiplier.
    """
    g, c, f = "g" * (problem.groups > 1), "c", "f"
    if squeeze and g and problem.c == problem.groups:
        c, f = "", "f" * (problem.f > problem.groups)
    pixel = [axis.name for axis in problem.axes]
    names = ["n", g + c, *pixel], [g + f, c, *pixel], ["n", g + f, *pixel]
    return tuple("".join(own[at] for at in problem.order(role)) for role, own in enumerate(names))


def _sizes(problem: ConvProblem, role: int) -> dict[str, int]:
    groups = problem.groups
    pixel = zip(problem.axes, problem.torch_shape(role)[2:], strict=True)
    sizes = {"n": problem.n, "g": groups, "c": problem.c // groups, "f": problem.f // groups}
    return sizes | {axis.name: size for axis, size in pixel}


def _signature(problem: ConvProblem, letters: Sequence[str]) -> tuple[TensorSpec, ...]:
    return tuple(
        TensorSpec(tuple(map(_sizes(problem, role).__getitem__, letters[role])), spec.dtype)
        for role, spec in zip(problem.roles, (*problem.inputs, problem.output), strict=True)
    )


def _along(letters: str, values: Mapping[str, int], others: int = 0) -> list[int]:
    return [values.get(letter, others) for letter in letters]


def _pads(problem: ConvProblem, letters: str) -> list[int]:
    return _along(letters, {axis.name: axis.pad for axis in problem.axes})


def _pad_indices(rank: int) -> str:
    return ", ".join(f"%{name}: index" for name in "ijklmn"[:rank])


# Forward, as a named op or in the torch dialect.


def _named_letters(problem: ConvProblem) -> tuple[str, ...] | None:
    """A depthwise convolution whose layout has no op of its own may still fit a grouped one."""
    choices = _letters(problem), _letters(problem, squeeze=False)
    return next((letters for letters in choices if letters in _NAMED_OPS), None)


def _default(problem: ConvProblem) -> Program:
    if (letters := _named_letters(problem)) is None:
        return _generic(problem)
    image, filters, out = signature = _signature(problem, letters)
    pads = _pads(problem, letters[0])
    padded = [size + 2 * pad for size, pad in zip(image.shape, pads, strict=True)]
    text = template("conv").substitute(
        accumulation(problem.dtype, problem.acc_dtype, problem.out_dtype),
        image=tensor_type(*image),
        padded=tensor_type(padded, problem.dtype),
        filters=tensor_type(*filters),
        acc=tensor_type(out.shape, problem.acc_dtype),
        out=tensor_type(*out),
        in_zero=zero_of(problem.dtype),
        pads=", ".join(map(str, pads)),
        indices=_pad_indices(len(pads)),
        name=_NAMED_OPS[letters[0], letters[1], letters[2]],
        dilations=_dense(problem.per_axis("dilation")),
        strides=_dense(problem.per_axis("stride")),
    )
    return Program(text, signature)


def _dense(values: list[int]) -> str:
    return f"dense<{values if len(set(values)) > 1 else values[0]}> : vector<{len(values)}xi64>"


def _generic_form(problem: ConvProblem) -> Program:
    if _named_letters(problem) is None:
        raise Unsupported("linalg has no named op for this convolution, so its default is generic")
    return _generic(problem)


def _torch_form(problem: ConvProblem) -> Program:
    """Other layouts than torch's are permuted before and after, as in an exported model."""
    if problem.dtype not in WIDE_FLOATS:
        raise Unsupported(f"torch has no {problem.dtype} convolution")
    if problem.out_dtype != problem.dtype:
        raise Unsupported(
            f"torch's {problem.dtype} convolution gives {problem.dtype}, not {problem.out_dtype}"
        )
    lines: list[str] = []

    def define(op: str) -> str:
        lines.append(f"%{len(lines)} = {op}")
        return f"%{len(lines) - 1}"

    def ints(values: Sequence[int]) -> str:
        items = ", ".join([define(f"torch.constant.int {value}") for value in values])
        kinds = ", ".join(["!torch.int"] * len(values))
        return define(f"torch.prim.ListConstruct {items} : ({kinds}) -> !torch.list<int>")

    def permuted(value: str, order: list[int], source: str, wanted: str) -> str:
        if order == sorted(order):
            return value
        types = f"{source}, !torch.list<int> -> {wanted}"
        return define(f"torch.aten.permute {value}, {ints(order)} : {types}")

    signature = (*problem.inputs, problem.output)
    stored, viewed = (
        [f"!torch.vtensor<{list(shape)},{problem.dtype}>" for shape in shapes]
        for shapes in ([spec.shape for spec in signature], map(problem.torch_shape, range(3)))
    )
    arguments = []
    for role, order in enumerate(map(problem.order, range(2))):
        back = [order.index(at) for at in sorted(order)]
        arguments.append(permuted(f"%arg{role}", back, stored[role], viewed[role]))
    arguments.append(define("torch.constant.none"))
    arguments += [ints(problem.per_axis(name)) for name in ("stride", "pad", "dilation")]
    arguments += [define("torch.constant.bool false"), ints([0] * len(problem.axes))]
    arguments.append(define(f"torch.constant.int {problem.groups}"))
    kinds = f"!torch.none, {'!torch.list<int>, ' * 3}!torch.bool, !torch.list<int>, !torch.int"
    types = f"{viewed[0]}, {viewed[1]}, {kinds} -> {viewed[2]}"
    result = define(f"torch.aten.convolution {', '.join(arguments)} : {types}")
    result = permuted(result, problem.order(2), viewed[2], stored[2])
    body = "\n  ".join([*lines, f"return {result} : {stored[2]}"])
    head = f"func.func @main(%arg0: {stored[0]}, %arg1: {stored[1]}) -> {stored[2]}"
    return Program(f"{head} {{\n  {body}\n}}\n", signature)


# Any direction, as a `linalg.generic`.


def _generic(problem: ConvProblem) -> Program:
    """Forward, or the filter's gradient: both slide over the padded image."""
    letters = _letters(problem)
    main = Function(*_signature(problem, letters)[:2])
    tensors = dict(zip(problem.roles, main.arguments, strict=False))
    pads = _pads(problem, letters[0])
    tensors[0] = _padded(main, tensors[0], pads, pads)
    slides = {a.name: f"{a.name} * {a.stride} + k{a.name} * {a.dilation}" for a in problem.axes}
    return _contracted(main, problem, tensors, slides, pixels=2)


def _backward_data(problem: ConvProblem) -> Program:
    """The flipped filter slides over the gradient, which has zeros where a stride skipped."""
    letters = _letters(problem)
    main = Function(*_signature(problem, letters)[:2])
    gradient, filters = main.arguments
    tensors = {
        2: _spread(main, problem, gradient, letters[2]),
        1: _flipped(main, filters, letters[1]),
    }
    slides = {a.name: f"{a.name} + k{a.name} * {a.dilation}" for a in problem.axes}
    return _contracted(main, problem, tensors, slides, pixels=0)


def _contracted(
    main: Function,
    problem: ConvProblem,
    tensors: Mapping[int, Value],
    slides: Mapping[str, str],
    pixels: int,
) -> Program:
    """The loops d, h and w run over tensor number `pixels`. `slides` index the other image."""
    window = {f"k{axis.name}": axis.window for axis in problem.axes}
    renamed = {pixels: {}, 1: {name[1]: name for name in window}, 2 - pixels: slides}
    indices = {
        role: [renamed[role].get(letter, letter) for letter in letters]
        for role, letters in enumerate(_letters(problem))
    }
    out = problem.roles[2]
    # The sliding operand comes first, as in the named ops.
    left, right = 2 - pixels, 2 if out == 1 else 1
    sizes = _sizes(problem, pixels) | window
    loops = {name: sizes[name] for name in (*indices[out], *indices[right])}
    operands = [(tensors[role], ", ".join(indices[role])) for role in (left, right)]
    total = main.contract(loops, operands[0], operands[1], ", ".join(indices[out]))
    return main.program(main.convert(total, problem.out_dtype))


def _padded(main: Function, value: Value, low: list[int], high: list[int]) -> Value:
    if not any(low + high):
        return value
    op = (
        f"tensor.pad {value} low{low} high{high} {{\n^bb0({_pad_indices(len(low))}):\n"
        f"  tensor.yield {main.zero(value.dtype)} : {value.dtype}\n}} : {value.type} to"
    )
    return main.tensor(op, list(map(sum, zip(value.shape, low, high, strict=True))), value.dtype)


def _spread(main: Function, problem: ConvProblem, gradient: Value, letters: str) -> Value:
    """With each value at the last pixel under its filter, among zeros."""
    shape, counts = list(gradient.shape), list(gradient.shape)
    skipped, low = [0] * len(shape), [0] * len(shape)
    for axis in problem.axes:
        at, start = letters.index(axis.name), axis.span - 1 - axis.pad
        shape[at] = axis.size + axis.span - 1
        # A value whose filter lay wholly on the padding reaches no pixel.
        skipped[at] = max(0, -(start // axis.stride))
        counts[at] = min(axis.out, (shape[at] - 1 - start) // axis.stride + 1) - skipped[at]
        low[at] = start + skipped[at] * axis.stride
    if min(counts) < 1:
        return main.zeros(shape, gradient.dtype)
    if counts != list(gradient.shape):
        part = f"{gradient}{skipped} {counts} {[1] * len(shape)} : {gradient.type} to"
        gradient = main.tensor(f"tensor.extract_slice {part}", counts, gradient.dtype)
    steps = _along(letters, {axis.name: axis.stride for axis in problem.axes}, 1)
    if max(steps) == 1:
        high = [size - count - first for size, count, first in zip(shape, counts, low, strict=True)]
        return _padded(main, gradient, low, high)
    place = f"{main.zeros(shape, gradient.dtype)}{low} {counts} {steps}"
    insert = f"tensor.insert_slice {gradient} into {place} : {gradient.type} into"
    return main.tensor(insert, shape, gradient.dtype)


def _flipped(main: Function, filters: Value, letters: str) -> Value:
    loops = dict(zip(letters, filters.shape, strict=True))
    flipped = [letter for letter in letters if letter in "dhw" and loops[letter] > 1]
    if not flipped:
        return filters
    lines = [f"%{letter} = linalg.index {at} : index" for at, letter in enumerate(letters)]
    for letter in flipped:
        last = main.constant(loops[letter] - 1, "index")
        lines.append(f"%back_{letter} = arith.subi {last}, %{letter} : index")
    place = ", ".join(f"%back_{own}" if own in flipped else f"%{own}" for own in letters)
    lines.append(f"%next = tensor.extract {filters}[{place}] : {filters.type}")
    return main.generic(loops, [], ", ".join(letters), filters.dtype, "\n".join(lines))


_PARAMS = (
    *("layout", "out_layout", "groups", "dilation", "stride_w", "pad_w", "dilation_w"),
    *("d_in", "kd", "stride_d", "pad_d", "dilation_d"),
)
LOWERINGS = (
    Lowering("conv", _default, _PARAMS, {"generic": _generic_form, "torch": _torch_form}),
    Lowering("conv_backward_data", _backward_data, _PARAMS),
    Lowering("conv_backward_weights", _generic, _PARAMS),
)
