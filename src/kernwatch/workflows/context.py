"""What every workflow is given: the settings, where the store is, and where progress goes."""

import os
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from kernwatch import paths
from kernwatch.errors import InputError, JobError
from kernwatch.model.selection import Selection
from kernwatch.model.workload import Workload
from kernwatch.runner.progress import Progress, raise_if_interrupted
from kernwatch.settings import Settings

if TYPE_CHECKING:
    from kernwatch.store.database import Store


@dataclass(frozen=True)
class Context:
    """DuckDB loads only when the store is opened, since `measure` runs without it."""

    settings: Settings
    # Wins over KERNWATCH_DB and the settings.
    db: Path | None = None
    progress: Progress = field(default_factory=Progress)
    # The store as a link pinned it, which is then read in place of the present one.
    pinned: "Store | None" = None

    @property
    def store_path(self) -> Path:
        return self.settings.store_path(self.db)

    def say(self, message: str) -> None:
        self.progress.say(message)

    def open_store(self, *, for_reading: bool = False) -> "Store":
        """The store in the present format, with what a dead collector left in its journal."""
        from kernwatch.store.database import Store
        from kernwatch.store.journal import recover

        if self.pinned:
            return self.pinned
        store = Store(self.store_path)
        if backup := store.try_upgrade():
            self.say(
                f"Upgraded the store {store.path}. Its backup from before is {backup}. Run "
                "`kernwatch check` once, which finds runs with wrong labels."
            )
        if not store.exists and store.logbook_folder.is_dir():
            gone = (
                f"{store.path} is gone, but its journal is there; `kernwatch rebuild` brings it "
                "back."
            )
            if for_reading:  # An empty answer would pass for "no alerts".
                raise JobError(gone)
            self.say(gone)
        elif os.path.exists(store.loss_mark):  # noqa: PTH110
            self.say(
                f"Warning: {store.path} took a lost store's place; `kernwatch rebuild` joins the "
                "two."
            )
        for message in recover(store):
            self.say(message)
        try:
            if not os.path.exists(store.loss_mark):  # noqa: PTH110
                store.require_up_to_date()
        except JobError as error:
            if for_reading:
                raise
            self.say(f"Warning: {error}")  # A night's results must still be kept.
        if for_reading and not store.exists:
            self.say(
                f"There is no store at {store.path} yet; `kernwatch collect` or `import` makes it."
            )
        return store

    def workloads(self) -> list[Workload]:
        """Those of the store, if there is one."""
        from kernwatch.store.database import Store
        from kernwatch.store.workloads import load_workloads

        return load_workloads(Store(self.store_path))

    def resolved(self, selection: Selection) -> Selection:
        """With the workloads that it names."""
        if not selection.workload:
            return selection
        from kernwatch.history.workloads import resolved
        from kernwatch.store.database import Store

        return resolved(Store(self.store_path), selection)

    def require_lasting_store(self, *other_outputs: str) -> None:
        """For a job whose results would be only in the store."""
        chosen = self.db or os.environ.get("KERNWATCH_DB") or self.settings.db
        if paths.in_workspace(self.store_path) and not chosen:
            choices = ", or ".join(["--db FILE or KERNWATCH_DB", *other_outputs])
            raise InputError(
                f"The default store {self.store_path} is in the workflow's workspace, where the "
                f"next checkout step deletes it. Say where the results go: {choices}."
            )

    def record_alert_ids(self, store: "Store") -> None:
        """Before a correction that may close alerts whose ids a killed job never recorded."""
        with suppress(JobError):
            self.refresh_alerts(store)

    def refresh_alerts(self, store: "Store") -> None:
        """After storing, so that the next reader need not wait."""
        from kernwatch.alerts.update import update_alerts

        try:
            update_alerts(store, settings=self.settings)
        except Exception as error:
            raise_if_interrupted()
            raise JobError(
                f"All is stored, but the alerts could not be updated: {error}"
            ) from error
