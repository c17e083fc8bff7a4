"""Loading a user's kernel, and checking each of its calls. Imported in workers only.

Its inputs are the user's, so none is negated as a built-in kernel's is. Its outputs are still
overwritten between calls, so a call that misses a value is wrong.
"""

import math
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from kernwatch.backends import Backend, Launch
from kernwatch.backends.files import PythonKernel, file_problem
from kernwatch.model.device import Card
from kernwatch.model.dtypes import ELEMENTS
from kernwatch.model.kernel import Kernel, digest
from kernwatch.ops.checking import CHUNK, Check, as_tensors, unravel
from kernwatch.ops.files import COPIES, FileFault, Signature, function_of
from kernwatch.ops.files.script import Script, blaming, tensors_in, type_name
from kernwatch.runner.measure import host
from kernwatch.runner.measure.check import poison

# Takes copies of the inputs. Gives the right outputs, or None if it has changed the inputs.
Reference = Callable[[list[Any]], Any]

_SCALE_SAMPLES = 1 << 20


@dataclass(frozen=True)
class Rules:
    # How a wrong result's reason starts and ends.
    place: str
    advice: str = ""
    reference: Reference | None = None
    in_place: bool = False
    tolerance: float | None = None


class FileChecker:
    """Give the kernel `inputs`, and `record` the output of each of its calls."""

    def __init__(self, inputs: list[Any], rules: Rules) -> None:
        self.inputs, self._rules, self._tensors = inputs, rules, tensors_in(inputs)
        self._originals = _copied(inputs)
        self._memory = {tensor.untyped_storage().data_ptr() for tensor in self._tensors}
        # The lowest and the highest result of each value, and the outputs' types.
        self._bounds: list[Tensor] = []
        self._types: list[torch.dtype] = []
        self._expected: list[Tensor] | None = None
        self._calls = 0
        self._misfit: str | None = None
        # The inputs that stand for the outputs of a kernel that returns nothing.
        self._written: list[Tensor] | None = None

    @property
    def checks(self) -> bool:
        return self._rules.reference is not None

    @torch.no_grad()
    def record(self, output: Any) -> None:
        """Also gives a kernel that works in place its inputs back."""
        self._calls += 1
        outputs = _as_outputs(output)
        if not outputs and self._rules.in_place:
            if self._written is None:
                self._written = [self._tensors[at] for at in self._changed()]
            outputs = self._written
        if self.checks:
            self._widen_bounds(outputs)
        for tensor in outputs:
            is_own = tensor.untyped_storage().data_ptr() not in self._memory
            if self.checks and is_own and _is_writable(tensor):
                poison(tensor)
        if self._rules.in_place:
            for tensor, original in zip(self._tensors, tensors_in(self._originals), strict=True):
                if _is_writable(tensor):
                    tensor.copy_(original)

    def verdict(self) -> Check:
        """Of all calls so far."""
        place = self._rules.place
        if changed := [str(at + 1) for at in self._changed()]:
            inputs = " and ".join(changed)
            return Check(
                None, f"{place} writes to its input {inputs}. If so meant, set IN_PLACE = True"
            )
        if not self.checks:
            return Check(None, None)
        expected = self._right_outputs()
        if misfit := self._misfit or _misfit(self._bounds, expected):
            return Check(None, f"{place} {misfit}")
        worst = 0.0
        for at, (bounds, right) in enumerate(zip(self._bounds, expected, strict=True)):
            check = _compare(bounds, right, self._types[at], self._tolerance(at, right))
            if check.reason:
                which = f" in output {at + 1}" * (len(expected) > 1)
                some = " in some calls" * (not torch.equal(*bounds.nan_to_num()))
                reason = f"{place} is wrong{which}{some}: {check.reason}{self._rules.advice}"
                return replace(check, reason=reason)
            worst = max(worst, check.error or 0)
        return Check(worst, None)

    def _widen_bounds(self, outputs: Sequence[Tensor]) -> None:
        results, types = list(map(_ordered, outputs)), [tensor.dtype for tensor in outputs]
        if self._calls == 1:
            self._bounds, self._types = [x.new_empty(2, *x.shape).copy_(x) for x in results], types
        elif types != self._types or [x.shape for x in results] != [
            b.shape[1:] for b in self._bounds
        ]:
            self._misfit = "returns other shapes or types in a later call than in its first"
        else:
            for (low, high), values in zip(self._bounds, results, strict=True):
                torch.minimum(low, values, out=low)
                torch.maximum(high, values, out=high)

    def _changed(self, tensors: Sequence[Tensor] = ()) -> list[int]:
        pairs = zip(tensors or self._tensors, tensors_in(self._originals), strict=True)
        return [at for at, pair in enumerate(pairs) if not torch.equal(*map(_bits, pair))]

    def _right_outputs(self) -> list[Tensor]:
        """Made after the first call, which so cannot find them in memory that it gets."""
        if self._expected is None and self._rules.reference:
            copies = _copied(self._originals)
            if not (outputs := _as_outputs(self._rules.reference(copies))):
                outputs = [tensors_in(copies)[at] for at in self._changed(tensors_in(copies))]
            if not any(_ordered(tensor).isfinite().any() for tensor in outputs):
                raise FileFault(
                    f"{self._rules.place} cannot be checked: its reference gives no tensor, or "
                    "nothing but NaN and infinity. Return the right output, from valid `inputs`."
                )
            self._expected = outputs
        return self._expected or []

    def _tolerance(self, at: int, right: Tensor) -> float:
        """By the coarsest type on the way, since a kernel may round to it more than once."""
        if not (right.is_floating_point() or right.is_complex()):
            return self._rules.tolerance or 0
        types = [self._types[at], right.dtype, *(tensor.dtype for tensor in self._tensors)]
        roundoff = max((_roundoff(dtype) for dtype in types if dtype.itemsize > 1), default=1)
        return self._rules.tolerance or min(max(16 * roundoff, 1e-4), 2**-5)


def _copied(inputs: list[Any]) -> list[Any]:
    def copy(tensor: Tensor) -> Tensor:
        return tensor.detach().clone().requires_grad_(tensor.requires_grad)

    return list(tree_map_only(Tensor, copy, inputs))


def _as_outputs(result: Any) -> list[Tensor]:
    leaves = (leaf for leaf in tree_leaves(result) if isinstance(leaf, Tensor | int | float))
    return [torch.as_tensor(leaf).detach() for leaf in leaves]


def _is_writable(tensor: Tensor) -> bool:
    """A broadcast tensor is not."""
    return all(step or size < 2 for size, step in zip(tensor.shape, tensor.stride(), strict=True))


def _bits(tensor: Tensor) -> Tensor:
    """So that NaN equals itself."""
    return tensor.detach().contiguous().view(-1).view(torch.uint8)


def _ordered(tensor: Tensor) -> Tensor:
    """In a type that torch can take minima of."""
    if tensor.is_complex():
        return torch.view_as_real(tensor.resolve_conj())
    if tensor.is_floating_point():
        return tensor.half() if tensor.element_size() == 1 else tensor
    return tensor if tensor.dtype.is_signed else tensor.long()


def _roundoff(dtype: torch.dtype) -> float:
    return torch.finfo(dtype).eps / 2 if dtype.is_floating_point else 0


def _misfit(bounds: Sequence[Tensor], expected: Sequence[Tensor]) -> str | None:
    if not bounds:
        return "returns no tensor. Return its output, or write to an input and set IN_PLACE = True"
    found, right = [list(b.shape[1:]) for b in bounds], [list(_ordered(x).shape) for x in expected]
    if found != right:
        shapes = (", ".join(map(str, side)) for side in (found, right))
        return "returns the shape {}, and its reference {}".format(*shapes)
    return None


def _compare(bounds: Tensor, right: Tensor, dtype: torch.dtype, tolerance: float) -> Check:
    """A value may be off by `tolerance` of its own size and of the typical one, and by rounding."""
    values, results = _ordered(right).to(bounds.device).reshape(-1), bounds.reshape(2, -1)
    least, typical = 0.5, _typical_size(values)
    if right.is_floating_point() or right.is_complex():
        limits = torch.finfo(dtype if dtype.is_floating_point else torch.float32)
        # A type that would round the right values to zero is no excuse for zeros.
        least = min(limits.tiny * limits.eps, typical / 8 or math.inf)
    slack = max(tolerance * typical, least) + least * dtype.is_floating_point
    worst, off, place = 0.0, 0, (0, 0)
    for start in range(0, len(values), CHUNK):
        expected = values[start : start + CHUNK].double()
        got = results[:, start : start + CHUNK].double()
        allowed = expected.abs() * (tolerance + 2 * _roundoff(dtype)) + slack
        errors = ((got - expected).abs_() / allowed).nan_to_num_(math.inf, math.inf)
        errors.masked_fill_((got == expected) | (got.isnan() & expected.isnan()), 0)
        if (largest := errors.max().item()) > 1:
            off += int((errors.amax(dim=0) > 1).sum())
        if largest > worst:
            side, at = unravel(int(errors.argmax()), errors.shape)
            worst, place = largest, (side, start + at)
    if not off:
        return Check(worst, None)
    index = list(unravel(place[1], bounds.shape[1:]))
    example = f"{results[place].item():.6g} at {index} where {values[place[1]].item():.6g} is right"
    reason = f"{off:,} of {len(values):,} values are off, the worst {example}"
    if worst < 64 and tolerance:
        reason += f". TOLERANCE, now {tolerance:.2g}, can allow for a lower precision"
    return Check(worst if math.isfinite(worst) else None, reason)


def _typical_size(values: Tensor) -> float:
    """The root mean square, but a few huge values, such as a mask's, do not raise it far."""
    step = (len(values) // _SCALE_SAMPLES) | 1
    sizes = values[::step].double().abs()
    sizes = sizes[sizes.isfinite() & (sizes > 0)]
    if not len(sizes):
        return 0
    return min(sizes.square().mean().sqrt().item(), 16 * sizes.quantile(0.25).item())


@dataclass(frozen=True)
class LoadedFile:
    launch: Launch
    checker: FileChecker
    # None for MLIR.
    python: PythonKernel | None = None


def load_file(kernel: Kernel, backend: Backend, card: Card, folder: Path) -> LoadedFile:
    """From the copy in its build's `folder`. Raises `FileFault`."""
    problem, device = file_problem(kernel), card.torch_device
    # With line numbers in it, Triton's code would change with every line added above a kernel.
    os.environ["TRITON_DISABLE_LINE_INFO"] = "1"
    with torch.device(device):
        script = Script(problem.file, folder / COPIES) if problem.file.script else None
    if problem.signature:
        return _load_mlir(kernel, script, backend, card, folder)
    assert script is not None
    if (shape := script.shapes().get(problem.id)) is None:
        raise script.fault(
            "SHAPES", f"here SHAPES lacks {problem.id}. List the same on each machine."
        )
    inputs, name = script.inputs(shape, device), function_of(kernel.variant)
    python = PythonKernel(script, kernel.variant, inputs)
    rules = _rules(script, f"{script.place_of(name)}: `{name}`", device)
    return LoadedFile(Launch(python.call), FileChecker(inputs, rules), python)


def _rules(script: Script, place: str, device: str) -> Rules:
    function = script.function("reference")

    def reference(inputs: list[Any]) -> Any:
        assert function is not None
        with torch.device(device), blaming(script.file):
            return function(*inputs)

    return Rules(place, "", function and reference, script.in_place, script.tolerance)


def _load_mlir(
    kernel: Kernel, script: Script | None, backend: Backend, card: Card, folder: Path
) -> LoadedFile:
    from kernwatch.backends.iree.files import cpu_build

    problem, device, note = file_problem(kernel), card.torch_device, None
    signature = problem.signature
    assert signature is not None
    if script and script.function("inputs"):
        inputs = _fitting(script.inputs({}, device), signature, script, device)
    else:
        inputs = _random_inputs(signature, device, int(digest(str(kernel))[:8], 16))
    place = f"{problem.file.name}:{signature.line}: @{signature.function}"
    rules = _rules(script, place, device) if script else Rules(place)

    def launch_on(tensors: list[Tensor], on: Card, build: Path) -> Launch:
        launch = backend.load(kernel, tensors, on, build)

        def output(result: Any) -> list[Tensor]:
            flat = zip(as_tensors(launch.output(result)), signature.outputs, strict=True)
            return [tensor.reshape(spec.shape) for tensor, spec in flat]

        return replace(launch, output=output)

    def on_cpu(copies: list[Tensor]) -> list[Tensor]:
        launch = launch_on([tensor.cpu() for tensor in copies], host.cpu_card(), Path(build))
        return as_tensors(launch.output(launch.call()))

    if rules.reference is None:
        ask = f"Give a `reference` in {Path(problem.file.name).stem}.py"
        if isinstance(build := cpu_build(folder), Path):
            advice = f", by IREE's CPU backend. Either that or {card.target}'s code is wrong. {ask}"
            rules = replace(rules, reference=on_cpu, advice=advice)
        else:
            note = f"IREE's CPU backend cannot build it ({build[:120]}). {ask}"
    launch = replace(launch_on(inputs, card, folder), note=note)
    return LoadedFile(launch, FileChecker(inputs, rules))


def _torch_type(element: str) -> torch.dtype:
    found: torch.dtype = getattr(torch, ELEMENTS[element].torch_name)
    return found


def _random_inputs(signature: Signature, device: str, seed: int) -> list[Tensor]:
    """An integer of over 8 bits may be an index, so it stays below every tensor's sizes."""
    generator, inputs = torch.Generator(device).manual_seed(seed), []
    indices = min((size for shape, _ in signature.inputs for size in shape if size > 1), default=2)
    for shape, element in signature.inputs:
        dtype = _torch_type(element)
        if dtype.is_floating_point:
            values = torch.randn(shape, generator=generator, device=device)
        else:
            low, high = {"i1": (0, 2), "i8": (-128, 128), "ui8": (0, 256)}.get(
                element, (0, indices)
            )
            values = torch.randint(low, high, shape, generator=generator, device=device)
        inputs.append(values.to(dtype))
    return inputs


def _fitting(inputs: list[Any], signature: Signature, script: Script, device: str) -> list[Tensor]:
    """The module takes them as bytes, so any other type or size would go unseen."""
    wanted = [f"{element}{list(shape)}" for shape, element in signature.inputs]
    found = [
        f"{type_name(x.dtype)}{list(x.shape)}" if isinstance(x, Tensor) else type(x).__name__
        for x in inputs
    ]
    if found != wanted:
        given, taken = ", ".join(found), ", ".join(wanted)
        raise script.fault(
            "inputs", f"`inputs` gives {given}; @{signature.function} takes {taken}."
        )
    return [tensor.detach().to(device).contiguous() for tensor in inputs]
