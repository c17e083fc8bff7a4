"""Which of the files that `publish` wrote an import needs."""

import io
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property, partial

from kernwatch.errors import KernwatchError
from kernwatch.formats.published import (
    RUN_FILE,
    NotWholeError,
    Parts,
    Upload,
    covers,
    split_uploads,
    state_of,
)
from kernwatch.formats.sources import File
from kernwatch.query.whole_runs import stored_parts
from kernwatch.store.database import Store


@dataclass
class News:
    """The store's own parts say what is known, so no list of imported folders can go stale."""

    # None takes every whole upload.
    store: Store | None
    # Each upload that was not taken, and why: None if the store has it.
    left: list[tuple[Upload, KernwatchError | None]] = field(default_factory=list)

    def choose(self, files: list[File]) -> Iterator[File]:
        """The run file of each new and whole upload, and all files of other origin."""
        uploads, others = split_uploads(files)
        for upload in uploads:
            try:
                if file := self._run_file(upload):
                    yield file
                else:
                    self.left.append((upload, None))
            except KernwatchError as error:
                self.left.append((upload, error))
        yield from others

    def _run_file(self, upload: Upload) -> File | None:
        parts, states = self._known
        if upload.state in states:
            return None
        manifest = upload.manifest()
        if not manifest.parts:
            raise NotWholeError("its manifest names no run")
        if covers(parts, manifest.parts):
            return None
        opener = partial(io.BytesIO, upload.run_file(manifest))
        return replace(upload.files[RUN_FILE], open=opener, named=True, published=True)

    @cached_property
    def _known(self) -> tuple[Parts, set[str]]:
        """A run is published whole, or shard by shard. Any other mix costs a look at a manifest."""
        runs = stored_parts(self.store).values() if self.store else ()
        parts = {name: progress for run in runs for name, progress in run.items()}
        return parts, {*map(state_of, runs), *(state_of({name: parts[name]}) for name in parts)}
