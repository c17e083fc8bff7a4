"""The kernels that need no timing, because the base has timed the very same code."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from kernwatch.backends.registry import backend_classes, get_backend
from kernwatch.collect.build import Build
from kernwatch.collect.toolchains import Toolchains
from kernwatch.measure.worker import Worker, WorkerError
from kernwatch.model.kernel import Kernel
from kernwatch.model.run import Measurement


def identical_entries(
    build: Build, base: Sequence[Measurement], commit: str, toolchains: Toolchains
) -> list[Measurement]:
    """As results, which keep the status `built`. Of a kernel's `base` results the last counts."""
    before: dict[Kernel, Measurement] = {result.kernel: result for result in base}
    pairs = [
        (entry, before[entry.kernel])
        for entry in build.entries
        if entry.status == "built" and entry.kernel in before and before[entry.kernel].code_hash
    ]
    libraries = {entry.backend for entry, _ in pairs if not entry.code_hash}
    versions = {name: _library_versions(name, build.target, toolchains) for name in libraries}
    reason = f"not timed: its code is identical to that of {commit[:12]}"
    return [
        replace(entry, reason=reason, code_hash=old.code_hash)
        if entry.code_hash
        else replace(entry, reason=reason, code_hash=old.code_hash, toolchain=old.toolchain)
        for entry, old in pairs
        if _is_same(entry, old, versions)
    ]


def _is_same(entry: Measurement, old: Measurement, versions: Mapping[str, dict[str, str]]) -> bool:
    """A library's code cannot be hashed, so its version speaks for it, if it has one."""
    if entry.code_hash:
        return entry.code_hash == old.code_hash
    return bool(old.toolchain) and versions[entry.backend] == old.toolchain


def _library_versions(backend: str, target: str, toolchains: Toolchains) -> dict[str, str]:
    try:
        with Worker(
            "kernwatch.backends.registry:instantiate",
            backend_classes()[backend],
            python=toolchains.ensure(backend).python,
            environment=get_backend(backend).environment(target),
        ) as worker:
            return dict(worker.call("runtime_versions", timeout=120))
    except WorkerError:
        return {}  # Its kernels are tried, and say what is wrong.
