"""A zip for a compiler bug: two builds of a kernel, and the commands that reproduce each."""

import io
import json
import re
import shlex
import sys
import zipfile
from collections.abc import Iterator
from dataclasses import dataclass

from kernwatch import paths
from kernwatch.model.metric import (
    BUILT_IN_METRICS,
    NO_REFERENCE,
    format_move,
    format_ratio,
    format_time,
)
from kernwatch.model.run import Measurement, StoredResult
from kernwatch.ops.files import COPIES, function_of
from kernwatch.report.markdown import inert
from kernwatch.runner.build.artifacts import (
    Artifacts,
    benchmark_command,
    install_command,
    python_install_commands,
)

_FACTS = (
    *("problem", "backend", "variant", "status", "reason", "toolchain", "driver"),
    *("code_hash", "codegen", "clock", "time_us", "metrics", "checked"),
)
_ABOUT_THE_TOOL = (
    "`iree-benchmark-module` runs on zeros, and its times include the host's share of each call. "
    "So they differ from those above, most for a short kernel."
)
_ABOUT_INDICES = (
    "Its integer inputs are zeros too. As a routing, a page table or lengths, they make it do "
    "other work than was timed. To time the same work, give them as `--input=@FILE.npy`."
)
_SCRIPT = "benchmark.py"
_ABOUT_THE_SCRIPT = (
    f"`{_SCRIPT}` repeats the call on the same inputs, and its times include the host's share. So "
    "they differ from those above, most for a short kernel."
)


@dataclass(frozen=True)
class DiffSide:
    name: str
    stored: StoredResult
    files: Artifacts

    @property
    def assembly_path(self) -> str:
        return f"{self.name}/assembly.{'ptx' if str(self.stored.target)[:3] == 'sm_' else 's'}"

    @property
    def is_python(self) -> bool:
        return bool(self.files.problem and not self.files.problem.file.is_mlir)


def edited_files(old: DiffSide, new: DiffSide) -> list[str]:
    """Of a user's kernel files and tuning specs."""
    before, after = old.files.named_files, new.files.named_files
    return [name for name in sorted(before | after) if before.get(name) != after.get(name)]


def make_bundle(
    old: DiffSide, new: DiffSide, explanation: str | None, diff: str | None, source_diff: str
) -> bytes:
    files: dict[str, str | bytes | None] = {"README.md": _readme(old, new, explanation)}
    files |= {"assembly.diff": diff or None, "source.diff": source_diff or None}
    if new.is_python:
        files[_SCRIPT] = (paths.KERNELS / "bundle" / _SCRIPT).read_bytes()
    for side in (old, new):
        source = "source.mlir" if side.files.compile_command else "source.txt"
        files[f"{side.name}/{source}"] = None if side.is_python else side.files.source
        files |= {f"{side.name}/{name}": own for name, own in side.files.named_files.items()}
        files[side.assembly_path] = side.files.assembly
        files[f"{side.name}/error.log"] = side.stored.result.log or None
        files[f"{side.name}/build.json"] = json.dumps(_facts(side.stored), indent=2)
    packed = io.BytesIO()
    with zipfile.ZipFile(packed, "w", zipfile.ZIP_DEFLATED) as archive:
        for path, content in files.items():
            if content is not None:
                archive.writestr(path, content)
    return packed.getvalue()


def _facts(stored: StoredResult) -> dict[str, object]:
    where = {"commit": stored.commit, "run": stored.run, "target": stored.target}
    return where | {key: getattr(stored.result, key) for key in _FACTS}


def _readme(old: DiffSide, new: DiffSide, explanation: str | None) -> str:
    head = new.stored
    parts = [f"# {inert(head.result.key)}, built for {inert(head.target)}"]
    parts += _changes(old.stored.result, head.result)
    parts += [f"From old to new: {inert(explanation)}."] * bool(explanation)
    if edited := edited_files(old, new):
        parts.append(f"The sides differ in {inert(', '.join(edited))}, as source.diff shows.")
    for side in (old, new):
        parts += _section(side)
    parts += [_ABOUT_THE_TOOL] * any("iree-benchmark-module" in part for part in parts)
    parts += [_ABOUT_INDICES] * any(re.search(r"--input=\w*xi(32|64)\b", part) for part in parts)
    parts += [_ABOUT_THE_SCRIPT] * new.is_python
    return "\n\n".join(parts) + "\n"


def _is_timed(result: Measurement) -> bool:
    return result.status == "ok" and not result.suspect


def _changes(old: Measurement, new: Measurement) -> Iterator[str]:
    are_usable = _is_timed(old) and _is_timed(new) and old.clock == new.clock
    if are_usable and old.time_us and new.time_us:
        times = f"{format_time(old.time_us)} → {format_time(new.time_us)}"
        clock = f"`{new.clock}`" if str(new.clock).isalpha() else inert(new.clock)
        yield f"{times} on the {clock} clock: {format_ratio(new.time_us / old.time_us)}."
    if moves := [
        format_move(own.name, old.metrics[own.name], new.metrics[own.name], own.unit)
        for own in BUILT_IN_METRICS
        if own.name in old.metrics and own.name in new.metrics
    ]:
        yield f"Other metrics: {'; '.join(moves)}."


def _section(side: DiffSide) -> Iterator[str]:
    result = side.stored.result
    yield f"## {side.name}: {inert(side.stored.commit)}"
    facts = [f"time {format_time(result.time_us)}"] if _is_timed(result) and result.time_us else []
    facts += [NO_REFERENCE] * (result.checked is False)
    facts += [f"{name} {version}" for name, version in result.toolchain.items()]
    facts += [f"{result.status}: {result.reason}"] * bool(result.reason)
    yield "\n".join(f"- {inert(fact)}" for fact in facts)
    installs, steps = _python_steps(side) if side.is_python else _mlir_steps(side)
    if steps:
        elsewhere = "those versions installed" if side.is_python else "that build's tools on PATH"
        yield "From this folder" + (":" if installs else f", with {elsewhere}:")
        setting_up = ["python3 -m venv env", ". env/bin/activate", *installs] if installs else []
        yield _block(side, [*setting_up, *steps, *["deactivate"] * bool(installs)])
    yield "With kernwatch:"
    yield _block(side, [side.files.rebuild])


def _mlir_steps(side: DiffSide) -> tuple[list[str], list[str]]:
    """The commands that install the tools, and those that use them."""
    result, files = side.stored.result, side.files
    if not files.compile_command:
        return [], []
    timing = benchmark_command(result, str(side.stored.target), files.problem)
    installs, steps = [install_command(result)], [files.compile_command, timing]
    return list(filter(None, installs)), list(filter(None, steps))


def _python_steps(side: DiffSide) -> tuple[list[str], list[str]]:
    result, problem = side.stored.result, side.files.problem
    assert problem
    sizes = [f"{key}={value}" for key, value in problem.params.items() if type(value) is int]
    file, function = f"{COPIES}/{problem.file.name}", function_of(result.variant)
    device = "cpu" if side.stored.target == "cpu" else "cuda"
    timing = shlex.join(["python", f"../{_SCRIPT}", file, function, device, *sizes])
    # A build's torch need not be one for its target, and pip may know a module by another name.
    known = {*sys.stdlib_module_names, "torch", "triton", "numpy"}
    can_install = result.status == "ok" and known.issuperset(problem.file.imports)
    return python_install_commands(result) if can_install else [], [timing]


def _block(side: DiffSide, commands: list[str]) -> str:
    """Every line is indented, so that no text in a command can end the block."""
    lines = "\n".join([f"cd {side.name}", *commands, "cd .."]).splitlines()
    return "\n".join(f"    {line}" for line in lines)
