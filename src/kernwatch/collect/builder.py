"""The worker that builds kernels into the cache."""

import json
import traceback
from dataclasses import replace
from pathlib import Path
from typing import Any

from kernwatch.backends.assembly import write_compressed
from kernwatch.backends.base import BuildError, Source, Unsupported
from kernwatch.backends.registry import instantiate
from kernwatch.collect import cache
from kernwatch.measure.environment import added_to_this_worker
from kernwatch.measure.worker import describe, shorten, shorten_reason
from kernwatch.model.hashing import digest
from kernwatch.model.kernel import Kernel
from kernwatch.model.run import Measurement
from kernwatch.secrecy import redact


class Builder:
    """Runs in a worker, in the backend's toolchain."""

    def __init__(self, backend: str, target: str) -> None:
        self._backend, self._target = instantiate(backend), target
        self._versions = self._backend.compiler_versions()

    def versions(self) -> dict[str, str]:
        return self._versions

    def name(self, kernel: Kernel) -> tuple[Measurement, str | None]:
        """What is known before compiling, and the entry's name if there is anything to compile."""
        result, source = self._prepare(kernel)
        return result, cache.entry_name(result, self._target) if source else None

    def build(self, kernel: Kernel, root: str) -> tuple[Measurement, bool]:
        """The outcome, and whether it came from the cache."""
        result, source = self._prepare(kernel)
        if source is None:
            return result, False
        folder = Path(root) / cache.entry_name(result, self._target)
        if cached := cache.look_up(result, folder, retry_failed=bool(added_to_this_worker())):
            return cached, True
        return cache.with_outcome(result, self._compile(kernel, source, folder), folder), False

    def _prepare(self, kernel: Kernel) -> tuple[Measurement, Source | None]:
        result = Measurement.of(kernel, "built", toolchain=self._versions)
        try:
            source = self._backend.source(kernel, self._target)
        except Unsupported as error:
            return replace(result, status="unsupported", reason=str(error)), None
        if source is None:
            return result, None
        flags = list(source.flags)
        return replace(result, source_hash=digest(source.text), flags_hash=digest(flags)), source

    def _compile(self, kernel: Kernel, source: Source, folder: Path) -> dict[str, Any]:
        outcome: dict[str, Any]
        with cache.scratch_for(folder) as scratch:
            try:
                outcome = self._verdict(kernel, source, scratch)
                recipe = {"source": source.text, "flags": list(source.flags)}
                write_compressed(scratch / cache.RECIPE_FILE, json.dumps(recipe).encode())
                (scratch / cache.OUTCOME_FILE).write_text(json.dumps(outcome))
                cache.put_in_place(scratch, folder)
            except Exception as error:
                # Not the compiler's verdict on this source, so it is not kept.
                log = shorten(traceback.format_exc())
                outcome = {"status": "build_failed", "reason": describe(error), "log": log}
        return outcome

    def _verdict(self, kernel: Kernel, source: Source, scratch: Path) -> dict[str, Any]:
        try:
            code = self._backend.compile(kernel, source, self._target, scratch)
        except Unsupported as error:
            return {"status": "unsupported", "reason": redact(str(error))}
        except BuildError as error:
            if "No space left on device" in error.log:
                raise OSError(f"no space left in {scratch.parent}") from error
            reason, log = shorten_reason(str(error)), shorten(error.log)
            return {"status": "build_failed", "reason": reason, "log": log}
        return {"code_hash": code.hash, "codegen": code.stats}
