"""Choosing what to fetch of the runs and corrections that `publish` wrote."""

import io
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property, partial

from kernwatch.errors import KernwatchError
from kernwatch.formats.published import (
    RUN_FILE,
    IncompleteUploadError,
    Parts,
    Upload,
    covers,
    split_corrections,
    split_uploads,
    state_of,
)
from kernwatch.formats.sources import File
from kernwatch.history.export import stored_parts
from kernwatch.store.database import Store
from kernwatch.workflows.corrections import Incoming
from kernwatch.workflows.import_reports import Report


@dataclass
class NewUploads:
    """Picks the published runs to fetch. The store says what is known, so no list goes stale."""

    # None takes every whole upload.
    store: Store | None
    # None takes no corrections.
    corrections: Incoming | None = None
    # Each upload that was not taken, and why: None if the store has it.
    skipped: list[tuple[Upload, KernwatchError | None]] = field(default_factory=list)

    def choose(self, files: list[File]) -> Iterator[File]:
        """The run file of each new and whole upload, and all files of other origin."""
        uploads, others = split_uploads(files)
        corrections, others = split_corrections(others)
        if self.corrections:
            self.corrections.add(corrections, uploads)
        for upload in uploads:
            try:
                if file := self._run_file(upload):
                    yield file
                else:
                    self.skipped.append((upload, None))
            except KernwatchError as error:
                self.skipped.append((upload, error))
        yield from others

    def finish(self) -> Iterator[Report]:
        """Once the chosen runs are stored. Reports on all that was not chosen."""
        yield from (_skipped(upload, why) for upload, why in self.skipped)
        if self.corrections:
            self.corrections.finish()
            for name, outcome in self.corrections.outcomes.items():
                if isinstance(outcome, KernwatchError):
                    yield Report(name, error=outcome)
                else:
                    yield Report(name, skipped="correction", correction=outcome)

    def _run_file(self, upload: Upload) -> File | None:
        parts, states = self._known
        if upload.state in states:
            return None
        manifest = upload.manifest()
        if not manifest.parts:
            raise IncompleteUploadError("its manifest names no run")
        if covers(parts, manifest.parts):
            return None
        opener = partial(io.BytesIO, upload.run_file(manifest))
        return replace(upload.files[RUN_FILE], open=opener, named=True, published=True)

    @cached_property
    def _known(self) -> tuple[Parts, set[str]]:
        """A run is published whole, or shard by shard. Any other mix needs its manifest read."""
        runs = stored_parts(self.store).values() if self.store else ()
        parts = {name: progress for run in runs for name, progress in run.items()}
        return parts, {*map(state_of, runs), *(state_of({name: parts[name]}) for name in parts)}


def _skipped(upload: Upload, why: KernwatchError | None) -> Report:
    name = f"{upload.folder}/*.{upload.mark}.*"
    if isinstance(why, IncompleteUploadError):
        return Report(name, skipped="incomplete", why_incomplete=str(why))
    return Report(name, error=why) if why else Report(name, skipped="known")
