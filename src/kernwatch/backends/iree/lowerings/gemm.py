"""GEMM as a `linalg.generic`. `gemm_forms` declares it, with the other forms."""

from kernwatch.backends.iree.mlir import (
    Program,
    accumulation,
    multiply_add,
    template,
    tensor_type,
)
from kernwatch.model.dtypes import is_integer
from kernwatch.model.problem import TensorSpec
from kernwatch.ops import Gemm


def default(problem: Gemm) -> Program:
    return Program(generic(problem), signature(problem))


def signature(problem: Gemm) -> tuple[TensorSpec, ...]:
    """A batch of one has no axis."""
    first = int(problem.batch == 1)
    tensors = (*problem.inputs, problem.output)
    return tuple(TensorSpec(shape[first:], dtype) for shape, dtype in tensors)


def generic(problem: Gemm, *, dynamic_m: bool = False, attributes: str = "") -> str:
    a_dims, b_dims, out_dims = axes(problem)
    read_m = f"%axis = arith.constant {a_dims.index('m')} : index\n%m = tensor.dim %a, %axis : !a"
    return template("gemm").substitute(
        _gemm_fields(problem, "?" if dynamic_m else problem.m, attributes),
        prologue=read_m if dynamic_m else "",
        dynamic_sizes="%m" if dynamic_m else "",
        dims=", ".join([*out_dims, "k"]),
        a_dims=", ".join(a_dims),
        b_dims=", ".join(b_dims),
    )


def split_k(problem: Gemm, slices: int, *, attributes: str = "") -> str:
    """Written out, because the compiler's own switch for this skips a linalg.generic."""
    a_dims, b_dims, out_dims = axes(problem)
    sizes = {"s": slices, "b": problem.batch, "m": problem.m, "n": problem.n}
    sizes["k"] = problem.k // slices
    fields = _gemm_fields(problem, problem.m, attributes)
    for name, dims in (("a", a_dims), ("b", b_dims)):
        sliced = dims.replace("k", "sk")
        shape = [sizes[dim] for dim in sliced]
        groups = [[sliced.index(part) for part in dim.replace("k", "sk")] for dim in dims]
        fields[f"{name}_dims"] = ", ".join(sliced)
        fields[f"sliced_{name}"] = tensor_type(shape, problem.dtype)
        fields[f"slicing_{name}"] = f"{groups} output_shape {shape}"
    return template("gemm_split_k").substitute(
        fields,
        parts=tensor_type([sizes[dim] for dim in f"s{out_dims}"], problem.acc_dtype),
        add="arith.addi" if is_integer(problem.acc_dtype) else "arith.addf",
    )


def axes(problem: Gemm) -> tuple[str, str, str]:
    """The axes of A, B and the result, a letter each."""
    batch = "b" if problem.batch > 1 else ""
    a_dims = "km" if problem.trans_a else "mk"
    b_dims = "nk" if problem.trans_b else "kn"
    return batch + a_dims, batch + b_dims, batch + "mn"


def _gemm_fields(problem: Gemm, m: int | str, attributes: str) -> dict[str, str]:
    a_dims, b_dims, out_dims = axes(problem)
    sizes = {"b": problem.batch, "m": m, "n": problem.n, "k": problem.k}

    def tensor(dims: str, dtype: str) -> str:
        return tensor_type([sizes[dim] for dim in dims], dtype)

    return accumulation(problem.dtype, problem.acc_dtype, problem.out_dtype) | {
        "a": tensor(a_dims, problem.dtype),
        "b": tensor(b_dims, problem.dtype),
        "acc": tensor(out_dims, problem.acc_dtype),
        "out": tensor(out_dims, problem.out_dtype),
        "out_dims": ", ".join(out_dims),
        "parallel": ", ".join(['"parallel"'] * len(out_dims)),
        "attributes": f"attrs = {{{attributes}}}" if attributes else "",
        "multiply_add": multiply_add(problem.dtype, problem.acc_dtype),
    }
