"""The build cache, and the worker that builds kernels into it.

An entry is a folder named by the hash of the source, flags, target and compiler versions. It
appears whole or not at all, so collectors can share the cache.
"""

import contextlib
import json
import os
import shutil
import tempfile
import time
import traceback
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from kernwatch import paths
from kernwatch.backends import Backend, BuildError, Source, Unsupported
from kernwatch.backends.assembly import write_compressed
from kernwatch.backends.base import checked_metrics, cpu_seconds
from kernwatch.backends.files import backend_of
from kernwatch.backends.registry import instantiate
from kernwatch.model.kernel import Kernel, digest, flags_of, mlir_file_of
from kernwatch.model.metric import BINARY_SIZE, BUILT_IN_METRICS, COMPILE_TIME
from kernwatch.model.run import Measurement
from kernwatch.runner.measure import host
from kernwatch.runner.variables import added_to_this_worker
from kernwatch.runner.worker import describe, shorten, shorten_reason
from kernwatch.secrecy import redact

MAX_BYTES = 10 << 30
# Raise this when an entry's files, code hash or statistics change.
_LAYOUT = 3
OUTCOME_FILE = "outcome.json"
# The source and the flags, as the backend gave them.
RECIPE_FILE = "recipe.json.gz"
# The metrics that the backend declared when it was built, and the built-in ones.
_METRICS_FILE = "declared-metrics.txt"
_DAY = 86400

# An entry's files, by their paths within it.
Files = dict[str, bytes]


def cache_root() -> Path:
    return paths.cache_folder() / "builds"


def cold_root() -> tempfile.TemporaryDirectory[str]:
    """An empty stand-in for the cache."""
    paths.cache_folder().mkdir(parents=True, exist_ok=True)
    return tempfile.TemporaryDirectory(prefix="cold-", dir=paths.cache_folder())


def entry_name(result: Measurement, target: str) -> str:
    """From a build's result alone, so that the source of a failed one can be found again."""
    machine = host.cpu_features() if target == "cpu" else None
    named_files = [_file_stamp(flag.partition("=")[2]) for flag in flags_of(result.variant)]
    inputs = (result.problem, result.source_hash, result.flags_hash, named_files)
    return digest(_LAYOUT, result.backend, target, machine, result.toolchain, inputs)


def look_up(
    result: Measurement, folder: Path, backend: Backend, *, retry_failed: bool = False
) -> Measurement | None:
    """`result` with the outcome that the entry `folder` holds, which then counts as used.

    An entry that was built with other metrics than the backend's is dropped. With `retry_failed` so
    is a failure, whose cause may have been a variable that `pass_env` lacked.
    """
    try:
        outcome = json.loads((folder / OUTCOME_FILE).read_text())
        file = folder / _METRICS_FILE
        stale = _metrics_text(backend) != (file.read_text("utf-8") if file.exists() else "")
        if stale or (retry_failed and outcome.get("status") == "build_failed"):
            (folder / OUTCOME_FILE).unlink()
            return None
        os.utime(folder)
    except (OSError, ValueError):
        return None
    return replace(with_outcome(result, outcome, folder), cached=True)


def _metrics_text(backend: Backend) -> str:
    metrics = (*BUILT_IN_METRICS, *backend.metrics)
    return "".join(f"{metric.name} {metric.unit}\n" for metric in metrics)


def exists(folder: Path) -> bool:
    """Whether the entry `folder` is there. It then counts as used."""
    with contextlib.suppress(OSError):
        os.utime(folder)
    return (folder / OUTCOME_FILE).exists()


def pack(folder: Path) -> Files:
    """An entry, for another machine's cache."""
    files = (path for path in folder.rglob("*") if path.is_file())
    return {str(path.relative_to(folder)): path.read_bytes() for path in files}


def unpack(files: Files, folder: Path) -> None:
    folder.parent.mkdir(parents=True, exist_ok=True)
    with scratch_for(folder) as scratch:
        for name, content in files.items():
            (scratch / name).parent.mkdir(parents=True, exist_ok=True)
            (scratch / name).write_bytes(content)
        put_in_place(scratch, folder)


@contextlib.contextmanager
def scratch_for(folder: Path) -> Iterator[Path]:
    scratch = Path(tempfile.mkdtemp(prefix="unfinished-", dir=folder.parent))
    try:
        yield scratch
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def put_in_place(scratch: Path, folder: Path) -> None:
    scratch.chmod(0o755)
    if folder.exists() and not (folder / OUTCOME_FILE).exists():
        shutil.rmtree(folder)
    with contextlib.suppress(OSError):  # Another builder finished first.
        scratch.rename(folder)


def with_outcome(result: Measurement, outcome: dict[str, Any], folder: Path) -> Measurement:
    result = replace(result, **outcome)
    if result.status != "built":
        return replace(result, artifact=None)
    kind = "binary" if result.code_hash else None
    return replace(result, artifact=folder.name, code_hash_kind=kind)


def copy_name(place: int, file: Path) -> str:
    """Of an entry's copy of the file that one of its flags names, which may since have changed."""
    return f"flag-{place}{file.suffix}"


def _file_stamp(path: str) -> str | None:
    """A flag may name a file, such as a tuning spec, whose content decides the build."""
    return digest(Path(path).read_bytes().hex()) if os.path.isfile(path) else None  # noqa: PTH113


def prune(root: Path, max_bytes: int = MAX_BYTES) -> None:
    """Once a day, drop the least recently used entries over the cap, but none used that day."""
    marker = root / ".pruned"
    yesterday = time.time() - _DAY
    with contextlib.suppress(OSError):  # Another collector may be pruning too.
        if marker.exists() and marker.stat().st_mtime > yesterday:
            return
        marker.touch()
        entries = [(entry.stat().st_mtime, entry) for entry in root.iterdir() if entry.is_dir()]
        total = 0
        for used, entry in sorted(entries, reverse=True):
            total += sum(file.stat().st_size for file in entry.rglob("*"))
            if used < yesterday and (total > max_bytes or entry.name.startswith("unfinished-")):
                shutil.rmtree(entry, ignore_errors=True)


class Builder:
    """The worker that builds kernels into the cache, in the backend's toolchain."""

    def __init__(self, backend: str, target: str) -> None:
        self._backend, self._target = instantiate(backend), target
        self._versions = self._backend.compiler_versions()

    def versions(self) -> dict[str, str]:
        return self._versions

    def name(self, kernel: Kernel) -> tuple[Measurement, str | None]:
        """What is known before compiling, and the entry's name if there is anything to compile."""
        result, source = self._prepare(kernel)
        return result, entry_name(result, self._target) if source else None

    def build(self, kernel: Kernel, root: str) -> tuple[Measurement, bool]:
        """The outcome, and whether it came from the cache."""
        result, source = self._prepare(kernel)
        if source is None:
            return result, False
        folder = Path(root) / entry_name(result, self._target)
        retry = bool(added_to_this_worker())
        if cached := look_up(result, folder, self._backend, retry_failed=retry):
            return cached, True
        return with_outcome(result, self._compile(kernel, source, folder), folder), False

    def _prepare(self, kernel: Kernel) -> tuple[Measurement, Source | None]:
        result = Measurement.of(kernel, "built", toolchain=self._versions)
        try:
            source = backend_of(kernel, self._backend).source(kernel, self._target)
        except Unsupported as error:
            return replace(result, status="unsupported", reason=str(error)), None
        if source is None:
            return result, None
        others = sorted((name, content.hex()) for name, content in source.files.items())
        return replace(
            result,
            toolchain=self._versions | dict(source.versions),
            source_hash=digest(source.text, *others),
            flags_hash=digest(list(source.flags)),
        ), source

    def _compile(self, kernel: Kernel, source: Source, folder: Path) -> dict[str, Any]:
        outcome: dict[str, Any]
        with scratch_for(folder) as scratch:
            try:
                outcome = self._verdict(kernel, source, scratch)
                recipe = {"source": source.text, "flags": list(source.flags)}
                write_compressed(scratch / RECIPE_FILE, json.dumps(recipe).encode())
                for place, file in enumerate(map(mlir_file_of, source.flags)):
                    if file and str(file) in source.files:
                        (scratch / copy_name(place, file)).write_bytes(source.files[str(file)])
                    elif file and file.is_file():
                        shutil.copyfile(file, scratch / copy_name(place, file))
                (scratch / _METRICS_FILE).write_text(_metrics_text(self._backend), "utf-8")
                (scratch / OUTCOME_FILE).write_text(json.dumps(outcome))
                put_in_place(scratch, folder)
            except Exception as error:
                # Not the compiler's verdict on this source, so it is not kept.
                log = shorten(traceback.format_exc())
                outcome = {"status": "build_failed", "reason": describe(error), "log": log}
        return outcome

    def _verdict(self, kernel: Kernel, source: Source, scratch: Path) -> dict[str, Any]:
        started = cpu_seconds()
        try:
            code = backend_of(kernel, self._backend).compile(kernel, source, self._target, scratch)
        except Unsupported as error:
            return {"status": "unsupported", "reason": redact(str(error))}
        except BuildError as error:
            if "No space left on device" in error.log:
                raise OSError(f"no space left in {scratch.parent}") from error
            reason, log = shorten_reason(str(error)), shorten(error.log)
            return {"status": "build_failed", "reason": reason, "log": log}
        seconds = cpu_seconds() - started if code.compile_s is None else code.compile_s
        own = {COMPILE_TIME.name: round(seconds, 3), BINARY_SIZE.name: code.binary_bytes}
        metrics = {name: float(value) for name, value in own.items() if value}
        metrics |= checked_metrics(self._backend, code.metrics)
        return {
            "code_hash": code.hash,
            "codegen": code.stats,
            "metrics": metrics,
            "reason": code.remark and shorten_reason(code.remark),
        }
