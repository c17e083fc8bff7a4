"""GEMM's forms: the default of `gemm`, and those that front ends emit."""

from collections.abc import Callable

from kernwatch.backends.iree import compiler
from kernwatch.backends.iree.lowerings import gemm
from kernwatch.backends.iree.mlir import Function, Lowering, Program, affine_maps, operands
from kernwatch.model.dtypes import WIDE_FLOATS
from kernwatch.model.problem import TensorSpec
from kernwatch.ops import Gemm, Unsupported


def _named(problem: Gemm) -> Program:
    transposes = problem.trans_a or problem.trans_b
    return _linalg(problem, f"{_matmul(problem)} {_maps(problem) if transposes else ''}".strip())


def _named_transpose(problem: Gemm) -> Program:
    """As up to release 3.6, which had an op for each single transpose."""
    if problem.trans_a == problem.trans_b:
        return _named(problem)
    return _linalg(problem, f"{_matmul(problem)}_transpose_{'a' if problem.trans_a else 'b'}")


def _contract(problem: Gemm) -> Program:
    return _linalg(problem, f"linalg.contract {_maps(problem)}")


def _matmul(problem: Gemm) -> str:
    return "linalg.batch_matmul" if problem.batch > 1 else "linalg.matmul"


def _maps(problem: Gemm) -> str:
    axes = gemm.axes(problem)
    return f"indexing_maps = {affine_maps([*axes[-1], 'k'], [', '.join(own) for own in axes])}"


def _linalg(problem: Gemm, op: str) -> Program:
    *inputs, out = gemm.signature(problem)
    main = Function(*inputs)
    init = main.zeros(out.shape, problem.acc_dtype)
    op += f"\n  ins({operands(main.arguments)}) outs({operands([init])}) ->"
    return main.program(main.convert(main.tensor(op, out.shape, init.dtype), out.dtype))


def _torch(problem: Gemm) -> Program:
    """As torch exports `a @ b.mT` and the like."""
    if problem.dtype not in WIDE_FLOATS:
        raise Unsupported(f"torch has no mm or bmm for {problem.dtype} on a GPU")
    if problem.acc_dtype != "f32":
        raise Unsupported(f"torch's mm and bmm sum in f32, not {problem.acc_dtype}")
    if problem.out_dtype != problem.dtype:
        raise Unsupported(f"torch's mm and bmm give their inputs' type, not {problem.out_dtype}")
    a, b, out = signature = gemm.signature(problem)
    rank = len(out.shape)
    lines = [f"%rows = torch.constant.int {rank - 2}", f"%columns = torch.constant.int {rank - 1}"]
    factors = {}
    for name, spec, transposed in (("%a", a, problem.trans_a), ("%b", b, problem.trans_b)):
        if transposed:
            *batch, rows, columns = spec.shape
            factors[f"{name}_t"] = swapped = _vtensor(TensorSpec((*batch, columns, rows), a.dtype))
            lines.append(
                f"{name}_t = torch.aten.transpose.int {name}, %rows, %columns : "
                f"{_vtensor(spec)}, !torch.int, !torch.int -> {swapped}"
            )
        else:
            factors[name] = _vtensor(spec)
    op, result = "bmm" if problem.batch > 1 else "mm", _vtensor(out)
    types = ", ".join(factors.values())
    lines.append(f"%out = torch.aten.{op} {', '.join(factors)} : {types} -> {result}")
    body = "\n  ".join([*lines, f"return %out : {result}"])
    head = f"func.func @main(%a: {_vtensor(a)}, %b: {_vtensor(b)}) -> {result}"
    return Program(f"{head} {{\n  {body}\n}}\n", signature)


def _vtensor(spec: TensorSpec) -> str:
    return f"!torch.vtensor<[{','.join(map(str, spec.shape))}],{spec.dtype}>"


# Each form's spellings, the oldest first, and what a compiler that parses none of them lacks.
_SPELLINGS: dict[str, tuple[tuple[Callable[[Gemm], Program], ...], str]] = {
    "named": ((_named_transpose, _named), "named op for this layout"),
    "contract": ((_contract,), "linalg.contract"),
    "torch": ((_torch,), "torch dialect"),
}


def text_for_compiler(problem: Gemm, form: str) -> str:
    """The oldest spelling that the installed compiler parses, which its front ends emitted."""
    spellings, needed = _SPELLINGS[form]
    # Sizes and types do not decide it, so one probe serves every problem of a layout.
    batch, trans_a, trans_b = min(problem.batch, 2), problem.trans_a, problem.trans_b
    probe = Gemm(batch=batch, m=2, n=2, k=2, trans_a=trans_a, trans_b=trans_b, dtype="f32")
    for spell in spellings:
        if compiler.parses(spell(probe).text):
            return spell(problem).text
    raise Unsupported(f"this IREE compiler has no {needed}")


_FORMS = {form: spellings[-1] for form, (spellings, _) in _SPELLINGS.items()}
LOWERINGS = (Lowering("gemm", gemm.default, forms=_FORMS),)
