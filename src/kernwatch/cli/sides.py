"""Which two sides `compare` and `comment` hold against each other."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from kernwatch.cli.options import Reading
from kernwatch.errors import InputError
from kernwatch.github import current_event
from kernwatch.model.selection import Selection
from kernwatch.settings import reviewing_checkout, unused_settings

if TYPE_CHECKING:
    from kernwatch.history.compare import Comparison

_SUFFIXES = (".csv", ".json", ".jsonl", ".gz", ".zip")


@dataclass(frozen=True)
class SideOptions:
    base: Annotated[
        str | None,
        Argument(metavar="[BASE]", help="A commit, a run's id, latest~N, or a result file."),
    ] = None
    head: Annotated[
        str | None, Argument(metavar="[HEAD]", help="The same, for the side under test.")
    ] = None
    pr: Annotated[
        int | None,
        Option(metavar="N", min=1, help="The pull request. [default: that of the workflow]"),
    ] = None

    @contextmanager
    def settings(self) -> Iterator[None]:
        """Within it, the checked-out branch has no say in the settings."""
        with reviewing_checkout(self.base or "", self.head or ""):
            try:
                yield
            except InputError as error:
                raise InputError(" ".join([str(error), *unused_settings()])) from error

    def compare(self, selection: Selection, reading: Reading) -> "Comparison":
        from kernwatch.history.code import latest_head
        from kernwatch.history.compare import compare_commits
        from kernwatch.workflows.result_files import compare_files

        if self.base is None:
            store, scope = reading.open()
            head = self._workflows_head() or latest_head(store, scope, self.pr or 0)
            return compare_commits(store, scope, selection, None, head)
        if self.head is None:
            raise InputError(f"Give a HEAD after {self.base}, or neither side for a pull request.")
        files = [side for side in (self.base, self.head) if self._is_path(side)]
        if len(files) == 2:
            return compare_files(self.base, self.head, selection, reading.device)
        if files:
            raise InputError(
                f"{files[0]} names a file, and the other side does not. Give two files, or store "
                "it with `kernwatch import` and give two commits."
            )
        return compare_commits(*reading.open(), selection, self.base, self.head)

    def _workflows_head(self) -> str | None:
        event = current_event()
        pull_request = event and event.pull_request
        if event and self.pr in (None, pull_request and pull_request.number):
            return event.commit
        if self.pr is None:
            raise InputError("Give BASE and HEAD, or --pr N. Only GitHub Actions needs neither.")
        return None

    @staticmethod
    def _is_path(side: str) -> bool:
        """A folder that is named after a commit takes `./` before it."""
        return "/" in side or (len(side) < 256 and Path(side).is_file()) or side.endswith(_SUFFIXES)
