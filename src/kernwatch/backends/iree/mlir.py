"""Writing MLIR: by filling a template of `kernels/mlir/`, or op by op with `Function`."""

import struct
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from string import Template
from typing import Any, NamedTuple

from kernwatch import paths
from kernwatch.model.dtypes import DTYPES, accumulator_of, is_integer
from kernwatch.model.problem import TensorSpec


class Program(NamedTuple):
    text: str
    # The inputs and then the outputs as `@main` has them: the problem's bytes, in any shape.
    signature: tuple[TensorSpec, ...]


@dataclass(frozen=True)
class Lowering:
    """How an op is given to IREE. Each function takes a problem, and may raise `Unsupported`."""

    op: str
    default: Callable[[Any], Program]
    # The parameters outside the op's stem that it handles.
    params: Sequence[str] = ()
    # Other ways to write the same computation, for the variant key `form`.
    forms: Mapping[str, Callable[[Any], Program]] = field(default_factory=dict)


@dataclass(frozen=True)
class Value:
    """A tensor in a `Function`. It prints as its SSA name."""

    name: str
    shape: tuple[int, ...]
    dtype: str

    @property
    def type(self) -> str:
        return tensor_type(self.shape, self.dtype)

    def __str__(self) -> str:
        return self.name


# A tensor with its indices, such as "n, h * 2 + r, c".
Indexed = tuple[Value, str]


class Function:
    """The function `@main`. Each method adds ops to it, and gives their result."""

    def __init__(self, *arguments: TensorSpec) -> None:
        self.arguments = [Value(f"%arg{at}", *spec) for at, spec in enumerate(arguments)]
        self._lines: list[str] = []

    def program(self, *results: Value) -> Program:
        arguments = ", ".join(f"{value}: {value.type}" for value in self.arguments)
        body = "\n".join([*self._lines, f"return {operands(results)}"]).replace("\n", "\n  ")
        types = ", ".join(value.type for value in results)
        return Program(
            f"func.func @main({arguments}) -> ({types}) {{\n  {body}\n}}\n",
            tuple(TensorSpec(value.shape, value.dtype) for value in (*self.arguments, *results)),
        )

    def define(self, op: str) -> str:
        """The name of the one result of any op."""
        name = f"%{len(self._lines)}"
        self._lines.append(f"{name} = {op}")
        return name

    def tensor(self, op: str, shape: Sequence[int], dtype: str) -> Value:
        """For an op whose text ends with its result's type, which is added here."""
        return Value(self.define(f"{op} {tensor_type(shape, dtype)}"), tuple(shape), dtype)

    def constant(self, number: float, dtype: str = "f32") -> str:
        literal = f32_literal(number) if dtype == "f32" else repr(number)
        return self.define(f"arith.constant {literal} : {dtype}")

    def zero(self, dtype: str) -> str:
        return self.define(f"arith.constant {zero_of(dtype)} : {dtype}")

    def empty(self, shape: Sequence[int], dtype: str) -> Value:
        return self.tensor("tensor.empty() :", shape, dtype)

    def zeros(self, shape: Sequence[int], dtype: str) -> Value:
        zero, empty = self.zero(dtype), self.empty(shape, dtype)
        fill = f"linalg.fill ins({zero} : {dtype}) outs({operands([empty])}) ->"
        return self.tensor(fill, shape, dtype)

    def generic(
        self, loops: Mapping[str, int], inputs: Sequence[Indexed], out: str, dtype: str, body: str
    ) -> Value:
        """A `linalg.generic` over `loops`. Those that `out` does not name are summed, from zero.

        `body` has `%x0`, `%x1`… and the sum so far, `%partial`, and it defines `%next`.
        """
        kept = out.split(", ")
        shape = [loops[name] for name in kept]
        init = (self.empty if len(kept) == len(loops) else self.zeros)(shape, dtype)
        maps = affine_maps(list(loops), [*(indices for _, indices in inputs), out])
        kinds = ", ".join('"parallel"' if name in kept else '"reduction"' for name in loops)
        values = [value for value, _ in inputs]
        scalars = "".join(f"%x{at}: {value.dtype}, " for at, value in enumerate(values))
        lines = "".join(f"  {line.strip()}\n" for line in body.splitlines() if line.strip())
        op = (
            f"linalg.generic {{\n  indexing_maps = {maps},\n  iterator_types = [{kinds}]\n}} "
            f"{f'ins({operands(values)}) ' if values else ''}outs({operands([init])}) {{\n"
            f"^bb0({scalars}%partial: {dtype}):\n{lines}  linalg.yield %next : {dtype}\n}} ->"
        )
        return self.tensor(op, shape, dtype)

    def contract(self, loops: Mapping[str, int], left: Indexed, right: Indexed, out: str) -> Value:
        """A sum of products, in f32 or i32."""
        dtype = left[0].dtype
        acc = accumulator_of(dtype)
        body = multiply_add(dtype, acc, "x0", "x1")
        return self.generic(loops, [left, right], out, acc, body)

    def convert(self, value: Value, dtype: str) -> Value:
        if value.dtype == dtype:
            return value
        op = f"arith.{conversion(value.dtype, dtype)} {operands([value])} to"
        return self.tensor(op, value.shape, dtype)

    def gather(self, table: Value, indices: Value) -> Value:
        """The entries of `table`'s first axis that `indices` name."""
        picked = self.empty((*indices.shape, *table.shape[1:]), table.dtype)
        op = (
            f"iree_linalg_ext.gather dimension_map = [0] ins({operands([table, indices])}) "
            f"outs({operands([picked])}) ->"
        )
        return self.tensor(op, picked.shape, picked.dtype)


def operands(values: Sequence[Value]) -> str:
    """As in `%a, %b : tensor<4xf16>, tensor<4xf16>`."""
    return f"{', '.join(map(str, values))} : {', '.join(value.type for value in values)}"


def affine_maps(loops: Sequence[str], results: Sequence[str]) -> str:
    maps = (f"affine_map<({', '.join(loops)}) -> ({own})>" for own in results)
    return f"[{', '.join(maps)}]"


def f32_literal(number: float) -> str:
    return "0x" + struct.pack(">f", number).hex().upper()


@cache
def template(name: str) -> Template:
    return Template((paths.KERNELS / "mlir" / f"{name}.mlir").read_text(encoding="utf-8"))


def tensor_type(shape: Sequence[object], dtype: str) -> str:
    return f"tensor<{'x'.join(map(str, (*shape, dtype)))}>"


def zero_of(dtype: str) -> str:
    return "0" if is_integer(dtype) else "0.0"


def accumulation(dtype: str, acc: str, out: str) -> dict[str, str]:
    return {"in_type": dtype, "acc_type": acc, "zero": zero_of(acc), "finish": finish(acc, out)}


def multiply_add(dtype: str, acc: str, x: str = "x", y: str = "y") -> str:
    """Define %next as %partial plus the product of the scalars named `x` and `y`."""
    extend, kind = ("extsi", "i") if is_integer(dtype) else ("extf", "f")
    lines, factors = [], f"%{x}, %{y}"
    if dtype != acc:
        lines = [f"%wide_{name} = arith.{extend} %{name} : {dtype} to {acc}" for name in (x, y)]
        factors = f"%wide_{x}, %wide_{y}"
    lines.append(f"%product = arith.mul{kind} {factors} : {acc}")
    lines.append(f"%next = arith.add{kind} %partial, %product : {acc}")
    return "\n    ".join(lines)


def conversion(source: str, wanted: str) -> str:
    """The op of `arith` between two different types."""
    if is_integer(source):
        return "trunci" if is_integer(wanted) else "sitofp"
    return "extf" if DTYPES[wanted].bits > DTYPES[source].bits else "truncf"


def converted(name: str, scalar: str, source: str, wanted: str) -> str:
    """A line of a body that defines `name` as `scalar` in another type, or in the same."""
    op = "bitcast" if source == wanted else conversion(source, wanted)
    return f"{name} = arith.{op} {scalar} : {source} to {wanted}"


def finish(acc: str, out: str) -> str:
    """Return %sum in the result type."""
    if acc == out:
        return "return %sum : !out"
    return f"%result = arith.{conversion(acc, out)} %sum : !acc to !out\n  return %result : !out"
