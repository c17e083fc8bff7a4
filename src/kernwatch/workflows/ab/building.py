"""Building the two sides of an A/B comparison."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from kernwatch.errors import InputError
from kernwatch.model.kernel import Kernel, not_applied, variant_name
from kernwatch.model.run import Measurement
from kernwatch.runner.build.pool import Build, build_kernels
from kernwatch.runner.measure.interleave import Binary
from kernwatch.runner.progress import Progress
from kernwatch.runner.site import Machine
from kernwatch.workflows.ab.sides import Setup
from kernwatch.workflows.jobs import about_spec


def build_side(
    side: Setup,
    kernels: Sequence[Kernel],
    machine: Machine,
    root: Path,
    progress: Progress,
    jobs: int | None,
) -> tuple[dict[Kernel, Binary], list[str]]:
    """With a sentence on where its tuning spec applied. Elsewhere the side has the usual code."""

    def build(own: Sequence[Kernel]) -> Build:
        target, toolchains, timeout = machine.target, machine.toolchains, machine.timeout
        return build_kernels(
            own, target, toolchains, progress, timeout=timeout, jobs=jobs, root=root
        )

    first, notes = build(kernels), []
    entries = dict(zip(kernels, first.entries, strict=True))
    if side.spec:
        _require_applied(side, [entry for kernel, entry in entries.items() if kernel.spec])
        notes.append(about_spec(side.spec.name, kernels, first))
        missed = [k for k, entry in entries.items() if entry.reason == not_applied(side.spec.name)]
        entries |= zip(missed, build(list(map(_without_spec, missed))).entries, strict=True)
    toolchain_of = machine.toolchains.ensure
    return {k: Binary(entry, root, toolchain_of(k.backend)) for k, entry in entries.items()}, notes


def _without_spec(kernel: Kernel) -> Kernel:
    params = {key: value for key, value in kernel.params.items() if key != "spec"}
    return replace(kernel, variant=variant_name(params), spec=None)


def _require_applied(side: Setup, entries: Sequence[Measurement]) -> None:
    assert side.spec
    others = [entry for entry in entries if entry.reason != not_applied(side.spec.name)]
    if any(entry.status == "built" for entry in others):
        return
    if others:
        raise InputError(
            f"No kernel builds with the tuning spec {side.spec.path}. {others[0].problem}: "
            f"{others[0].reason}"
        )
    raise InputError(
        f"The tuning spec {side.spec.path} matches none of the {len(entries):,} selected IREE "
        "kernels. Select the problems that it was written for, on its target."
    )
