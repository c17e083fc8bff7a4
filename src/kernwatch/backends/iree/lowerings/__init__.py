"""The MLIR of each op. A module here that has a tuple `LOWERINGS` gives IREE those ops."""

from kernwatch.backends.base import declared_in
from kernwatch.backends.iree.lowerings import gemm_forms
from kernwatch.backends.iree.mlir import Lowering, Program
from kernwatch.model.kernel import Kernel
from kernwatch.ops import Gemm, Unsupported

BY_OP: dict[str, Lowering] = {own.op: own for own in declared_in(__name__, "LOWERINGS")}


def lower(kernel: Kernel) -> Program:
    """In the form that its variant names. It needs no compiler, and tuning keeps its signature."""
    lowering, form = BY_OP[kernel.problem.op], kernel.params.get("form")
    if form is None:
        return lowering.default(kernel.problem)
    if form not in lowering.forms:
        others = " or ".join(lowering.forms)
        advice = f"give {others}" if others else "it has only its default"
        raise Unsupported(f"{lowering.op} has no form={form}; {advice}")
    return lowering.forms[form](kernel.problem)


def text_for_compiler(kernel: Kernel) -> str:
    """Its MLIR as the installed compiler spells it, which for GEMM's forms differs by release."""
    text, form = lower(kernel).text, kernel.params.get("form")
    if form and isinstance(kernel.problem, Gemm) and kernel.problem.op == Gemm.op:
        return gemm_forms.text_for_compiler(kernel.problem, form)
    return text
