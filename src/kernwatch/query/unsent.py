"""The runs that are still to be published, noted beside the store under a hash of the address."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from kernwatch.model.hashing import digest
from kernwatch.store.database import Store


@dataclass(frozen=True)
class Unsent:
    """A file for each run, so that several publishers need no lock."""

    store: Store
    key: str

    @property
    def _folder(self) -> Path:
        return self.store.journal_folder / ".unsent" / self.key

    def add(self, runs: Iterable[str]) -> None:
        for run in runs:
            self._folder.mkdir(parents=True, exist_ok=True)
            (self._folder / digest(run)).touch()

    def among(self, runs: Iterable[str]) -> list[str]:
        noted = {note.name for note in self._folder.glob("*")}
        return [run for run in runs if digest(run) in noted] if noted else []

    def remove(self, runs: Iterable[str]) -> None:
        for run in runs:
            (self._folder / digest(run)).unlink(missing_ok=True)
