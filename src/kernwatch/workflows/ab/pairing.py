"""Which kernels each side has, and which two are held against each other."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from kernwatch.backends.registry import backend_classes, get_backend
from kernwatch.errors import InputError
from kernwatch.model.device import vendor_of
from kernwatch.model.kernel import DEFAULT_VARIANT, Kernel, parse_variant, variant_name
from kernwatch.model.metric import count_of
from kernwatch.model.selection import Selection
from kernwatch.ops.files import FileProblem
from kernwatch.runner.build.pool import has_source, why_unsupported
from kernwatch.runner.plan import Additions, Plan, make_plan
from kernwatch.runner.revision import IREE
from kernwatch.runner.site import Machine
from kernwatch.workflows.ab.sides import Setup
from kernwatch.workflows.context import Context


class Pair(NamedTuple):
    """A side is None where it lacks the kernel."""

    base: Kernel | None
    head: Kernel | None


@dataclass(frozen=True)
class Pairing:
    pairs: list[Pair]
    plans: list[Plan]
    # Sentences about the kernels that were left out.
    notes: list[str]


def pair_kernels(
    selection: Selection, sides: Sequence[Setup], machines: Sequence[Machine], context: Context
) -> Pairing:
    target, selections = machines[0].target, _selections(selection, sides, machines[0], context)
    plans = []
    for side, own, machine in zip(sides, selections, machines, strict=True):
        files = list(map(Path, context.settings.kernels))
        specs = [side.spec] if side.spec else []
        additions = Additions(files, specs, timeout=machine.timeout, say=context.say)
        plans.append(
            make_plan(
                own, target, machine.toolchains, compiler_flags=side.flags, additions=additions
            )
        )
    if suite := plans[1].default_suite:
        context.say(f"Using the {suite} suite; --suite, --problem or --kernels chooses others.")
    ops = [{kernel.problem.op for kernel in plan.kernels} for plan in plans]
    # Two files that the user named are compared, whatever they are called.
    by_shape = any(side.kernels for side in sides) and list(map(len, ops)) == [1, 1]
    base, head = (_by_partner(plan.kernels, sides, by_shape) for plan in plans)
    every = [Pair(base.get(key), head.get(key)) for key in {**head, **base}]
    left_out = {pair: why for pair in every if (why := _why_left_out(pair, sides, machines[0]))}
    pairs = [pair for pair in every if pair not in left_out]
    reasons = list(left_out.values())
    notes = [
        f"Left out {count_of(reasons.count(why), 'kernel')} {why}."
        for why in dict.fromkeys(reasons)
    ]
    if names := sorted(set(filter(None, map(_with_one_script, pairs)))):
        notes.append(
            f"Only one side has a .py file beside {', '.join(names)}, so the sides may have "
            "other inputs and another reference. Copy it to the other."
        )
    if not any(all(pair) or _has_fault(pair) for pair in pairs):
        raise InputError(" ".join(["The sides have no kernel in common.", *notes, *_first(plans)]))
    return Pairing(pairs, plans, notes)


def _selections(
    selection: Selection, sides: Sequence[Setup], machine: Machine, context: Context
) -> list[Selection]:
    """If only one side names a backend or a variant, the other has the selected or usual one."""
    if not (selection.backend or selection.kernels):
        selection = replace(selection, backend=_affected_backends(sides, machine.target))
    selections = [selection, selection]
    for key, usual in (("backend", IREE), ("variant", DEFAULT_VARIANT)):
        if any(named := [getattr(side, key) for side in sides]):
            given = getattr(selection, key)
            if len(given) > (not all(named)):
                raise InputError(f"The sides differ in their {key}, so leave out --{key}.")
            names: list[Any] = [(name or next(iter(given), usual),) for name in named]
            selections = [
                replace(own, **{key: name}) for own, name in zip(selections, names, strict=True)
            ]
    has_spec = any(side.spec for side in sides)
    for place, side in enumerate(sides):
        own = selections[place]
        if has_spec:
            spec = {"spec": side.spec.name} if side.spec else {}
            settings = map(parse_variant, own.variant or [DEFAULT_VARIANT])
            own = replace(own, variant=tuple(variant_name(one | spec) for one in settings))
        if sides[1 - place].kernels and not (side.kernels or own.kernels):
            if not context.settings.kernels:
                raise InputError(
                    f"Only one side has kernels=. Give the other --{side.name} kernels=PATH."
                )
            own = replace(own, kernels=tuple(map(Path, context.settings.kernels)))
        selections[place] = replace(own, kernels=side.kernels or own.kernels)
    return selections


def _affected_backends(sides: Sequence[Setup], target: str) -> tuple[str, ...]:
    """Empty for all. The others would be the same on both sides."""
    base, head = (side.backends for side in sides)
    if base is None or head is None:
        return ()
    affected = [name for name in backend_classes() if name in base | head]
    here = [name for name in affected if vendor_of(target) in get_backend(name).vendors]
    if affected and not here:
        raise InputError(
            f"{affected[0]} does not run on {target}. With no GPU, add --target gfx942, say."
        )
    return tuple(here)


def _by_partner(
    kernels: Sequence[Kernel], sides: Sequence[Setup], by_shape: bool
) -> dict[tuple[str, ...], Kernel]:
    """By what is left of a kernel's name without that in which the sides differ."""
    differs = {
        key for key in ("backend", "variant", "flags", "spec") for s in sides if getattr(s, key)
    }
    found: dict[tuple[str, ...], Kernel] = {}
    for kernel in kernels:
        problem, variant = kernel.problem, kernel.variant
        if "=" in variant:
            variant = variant_name({k: v for k, v in kernel.params.items() if k not in differs})
        key = (
            problem.id.removeprefix(problem.op * by_shape),
            "" if "backend" in differs or isinstance(problem, FileProblem) else kernel.backend,
            "" if "variant" in differs else variant,
        )
        if (other := found.setdefault(key, kernel)) is not kernel:
            raise InputError(
                f"{other} and {kernel} have one partner on the other side. Select one of them."
            )
    return found


def _with_one_script(pair: Pair) -> str | None:
    files = [k.problem.file for k in pair if k and isinstance(k.problem, FileProblem)]
    scripts = {bool(file.script) for file in files if file.is_mlir}
    return files[-1].name if len(scripts) > 1 else None


def _has_fault(pair: Pair) -> bool:
    problems = (kernel.problem for kernel in pair if kernel)
    return any(isinstance(problem, FileProblem) and problem.fault for problem in problems)


def _why_left_out(pair: Pair, sides: Sequence[Setup], machine: Machine) -> str | None:
    kernels = [kernel for kernel in pair if kernel]
    if _has_fault(pair):
        return None
    if len(kernels) == 1 and any(s.backend or s.variant or s.flags or s.spec for s in sides):
        return "that only one side can have"
    if not machine.cards and not all(has_source(kernel.backend) for kernel in kernels):
        return "with nothing to compile"
    unsupported = [why_unsupported(kernel, machine.target) for kernel in kernels]
    return f"that neither side supports on {machine.target}" if all(unsupported) else None


def _first(plans: Sequence[Plan]) -> list[str]:
    return [
        f"The {name}'s first is {plan.kernels[0]}."
        for name, plan in zip(("base", "head"), plans, strict=True)
        if plan.kernels
    ]
