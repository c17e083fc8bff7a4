"""A zip for a compiler bug: two builds of a kernel, and the commands that reproduce each."""

import io
import json
import zipfile
from collections.abc import Iterator
from dataclasses import dataclass

from kernwatch.model.metric import format_ratio, format_time
from kernwatch.model.run import Measurement, StoredResult
from kernwatch.runner.build.artifacts import Artifacts, benchmark_command, install_command

_FACTS = (
    *("problem", "backend", "variant", "status", "reason", "toolchain", "driver"),
    *("code_hash", "codegen", "clock", "time_us"),
)
_ABOUT_THE_TOOL = (
    "`iree-benchmark-module` runs on zeros, and its times include the host's share of each call. "
    "So they differ from those above, most for a short kernel."
)


@dataclass(frozen=True)
class DiffSide:
    name: str
    stored: StoredResult
    files: Artifacts

    @property
    def assembly_path(self) -> str:
        return f"{self.name}/assembly.{'ptx' if str(self.stored.target)[:3] == 'sm_' else 's'}"


def make_bundle(old: DiffSide, new: DiffSide, explanation: str | None, diff: str | None) -> bytes:
    files: dict[str, str | bytes | None] = {"README.md": _readme(old, new, explanation)}
    files["assembly.diff"] = diff
    for side in (old, new):
        source = "source.mlir" if side.files.compile_command else "source.txt"
        files[f"{side.name}/{source}"] = side.files.source
        files |= {f"{side.name}/{name}": own for name, own in side.files.named_files.items()}
        files[side.assembly_path] = side.files.assembly
        files[f"{side.name}/error.log"] = side.stored.result.log
        files[f"{side.name}/build.json"] = json.dumps(_facts(side.stored), indent=2)
    packed = io.BytesIO()
    with zipfile.ZipFile(packed, "w", zipfile.ZIP_DEFLATED) as archive:
        for path, content in files.items():
            if content:
                archive.writestr(path, content)
    return packed.getvalue()


def _facts(stored: StoredResult) -> dict[str, object]:
    where = {"commit": stored.commit, "run": stored.run, "target": stored.target}
    return where | {key: getattr(stored.result, key) for key in _FACTS}


def _readme(old: DiffSide, new: DiffSide, explanation: str | None) -> str:
    head = new.stored
    parts = [f"# {head.result.key}, built for {head.target}"]
    parts += _times(old.stored.result, head.result)
    parts += [f"From old to new: {explanation}."] * bool(explanation)
    for side in (old, new):
        parts += _section(side)
    parts += [_ABOUT_THE_TOOL] * any("iree-benchmark-module" in part for part in parts)
    return "\n\n".join(parts) + "\n"


def _times(old: Measurement, new: Measurement) -> Iterator[str]:
    are_usable = all(side.status == "ok" and not side.suspect for side in (old, new))
    if are_usable and old.time_us and new.time_us and old.clock == new.clock:
        times = f"{format_time(old.time_us)} → {format_time(new.time_us)}"
        yield f"{times} on the `{new.clock}` clock: {format_ratio(new.time_us / old.time_us)}."


def _section(side: DiffSide) -> Iterator[str]:
    result = side.stored.result
    yield f"## {side.name}: {side.stored.commit}"
    facts = [f"- {name} {version}" for name, version in result.toolchain.items()]
    yield "\n".join(facts + [f"- {result.status}: {result.reason}"] * bool(result.reason))
    if compiling := side.files.compile_command:
        install = install_command(result)
        yield "From this folder" + (":" if install else ", with that build's tools on PATH:")
        setting_up = ["python3 -m venv env", ". env/bin/activate", install] if install else []
        timing = benchmark_command(result, str(side.stored.target))
        steps = [f"cd {side.name}", *setting_up, compiling, timing, "cd .."]
        yield "\n".join(f"    {step}" for step in steps if step)
    yield from ("With kernwatch:", f"    {side.files.rebuild}")
