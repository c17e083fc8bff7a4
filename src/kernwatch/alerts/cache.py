"""Findings in the user's cache folder, each under a hash of all that it was made from."""

import io
import os
import shutil
import tempfile
import time
import zipfile
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
from pyarrow import ipc

import kernwatch
from kernwatch import paths
from kernwatch.alerts.candidates import Window
from kernwatch.alerts.entries import ROW, Entry
from kernwatch.alerts.findings import Findings, with_block
from kernwatch.alerts.timeline import NightBlock, Timeline
from kernwatch.analysis.arrays import Array
from kernwatch.analysis.differences import with_own_tools
from kernwatch.analysis.earlier_results import with_unreadable_files
from kernwatch.analysis.grid import fit_grid
from kernwatch.formats.records import from_json, to_json
from kernwatch.history.results import load_grid
from kernwatch.model.alert import Alert
from kernwatch.model.alert_settings import AlertSettings
from kernwatch.model.kernel import digest
from kernwatch.store.database import Store

KEPT_DAYS = 30
"""What nobody has used for this long is deleted."""
# Each block's file holds all before it. So only these are kept, for a backfill to go on from.
_LATEST, _EVERY = 4, 8


class _Header(NamedTuple):
    key: str
    own_tools: list[str]
    # For each entry: its alert, base, head, undoes and count of rows.
    alerts: list[tuple[Alert, int, int, tuple[int, ...], int]]


class FindingsCache:
    """One store's, for one set of settings. Where it cannot be written, only time is lost."""

    def __init__(self, store: Store, settings: AlertSettings) -> None:
        self.store, self.settings = store, settings
        self._folder = paths.cache_folder() / "alerts" / digest(str(store.path))[:16]
        self._muted = settings.muted_patterns
        shares = settings.min_change, settings.min_changes
        self._rules = digest(_method(), shares, self._muted, settings.own_tools)
        # Each line's last two blocks by key, for a dashboard whose cache folder is read-only.
        self._held: dict[str, dict[str, Findings]] = {}

    def is_for(self, settings: AlertSettings) -> bool:
        return (settings, settings.muted_patterns) == (self.settings, self._muted)

    def of_line(self, timeline: Timeline) -> Findings:
        """A block's key covers all before it. So a branch goes on from its parent's blocks."""
        blocks, keys = timeline.blocks(), [self._rules]
        for block in blocks:
            runs = timeline.between(block.first, block.end)
            keys.append(digest(keys[-1], block, timeline.mark(runs)))
        # The last block changes every night, so its file is named after its line.
        names = [*keys[:-1], self._name(timeline)]
        kept = [n for n in range(1, len(names)) if n % _EVERY == 0 or n > len(blocks) - _LATEST]
        for count in kept:
            with suppress(OSError):
                os.utime(self._folder / names[count])
        findings, done = Findings.empty(), 0
        held = self._held.setdefault(timeline.line.key, {})
        for count in range(len(blocks), 0, -1):
            if found := held.get(keys[count]) or self._read(names[count], keys[count]):
                findings, done = found, count
                break
        for count, block in enumerate(blocks[done:], done + 1):
            self._held[timeline.line.key] = held = {keys[count - 1]: findings}
            findings = with_block(findings, self._window(timeline, block), self.settings)
            if count in kept:
                self._write(names[count], keys[count], findings)
        held[keys[-1]] = findings
        if done < len(blocks):
            self._prune()
        return findings

    def entry(self, key: str, make: Callable[[], Entry]) -> Entry:
        key = digest(self._rules, key)
        if found := self._read(key, key):
            with suppress(OSError):
                os.utime(self._folder / key)
            return found.entries[0]
        self._write(key, key, Findings([made := make()], pd.DataFrame(), []))
        return made

    def latest(
        self, timeline: Timeline, subject: str, key: str, make: Callable[[], Findings]
    ) -> Findings:
        """For what changes every night: a line has one file for each subject."""
        name, key = self._name(timeline, subject), digest(self._rules, key)
        if (found := self._read(name, key)) is None:
            self._write(name, key, found := make())
        return found

    def _name(self, timeline: Timeline, subject: str = "") -> str:
        """A link to an earlier time must not displace the present's file."""
        return digest(self._rules, timeline.line.key, subject, self.store.mark)

    def _window(self, timeline: Timeline, block: NightBlock) -> Window:
        runs = timeline.runs[timeline.between(block.first, block.end)]
        grid = with_own_tools(with_unreadable_files(load_grid(self.store, runs)), self.settings)
        nights = np.array([timeline.night_of[run] for run in grid.points["run"]])
        return Window(block, runs, grid, nights, fit_grid(grid, self.settings))

    def _read(self, name: str, key: str) -> Findings | None:
        """The archive's checksums show a damaged file."""
        damaged = OSError, EOFError, ValueError, KeyError, RuntimeError, zipfile.BadZipFile
        with suppress(*damaged), zipfile.ZipFile(self._folder / name) as archive:
            made_of, own_tools, alerts = from_json(_Header, archive.read("alerts"))
            if made_of == key:
                kernels, series = (_columns(archive.read(own)) for own in ("kernels", "series"))
                every = np.zeros(len(kernels["series"]), ROW)
                for column, values in kernels.items():
                    every[column] = values
                rows = np.split(every, np.cumsum([alert[-1] for alert in alerts]))
                entries = [
                    Entry(alert, base, head, own, undoes)
                    for (alert, base, head, undoes, _), own in zip(alerts, rows, strict=False)
                ]
                return Findings(entries, pd.DataFrame(series), own_tools)
        return None

    def _write(self, name: str, key: str, findings: Findings) -> None:
        alerts = [(e.alert, e.base, e.head, e.undoes, len(e.rows)) for e in findings.entries]
        rows = np.concatenate([np.zeros(0, ROW), *(e.rows for e in findings.entries)], dtype=ROW)
        kernels = pa.table({column: rows[column] for column in ROW.names or ()})
        with suppress(OSError):
            self._folder.mkdir(parents=True, exist_ok=True)
            # Readers fill the cache too, and hold no lock.
            with tempfile.TemporaryDirectory(dir=self._folder) as scratch:
                with zipfile.ZipFile(unfinished := Path(scratch, name), "w") as archive:
                    archive.writestr("alerts", to_json([key, findings.own_tools, alerts]))
                    archive.writestr("kernels", _to_bytes(kernels))
                    archive.writestr(
                        "series",
                        _to_bytes(pa.Table.from_pandas(findings.series, preserve_index=False)),
                    )
                unfinished.replace(self._folder / name)

    def _prune(self) -> None:
        oldest = time.time() - KEPT_DAYS * 86400
        for path in (*self._folder.glob("*"), *self._folder.parent.glob("*")):
            with suppress(OSError):
                if path.stat().st_mtime < oldest:
                    shutil.rmtree(path) if path.is_dir() else path.unlink()


@cache
def _method() -> str:
    """A hash of the code that finds alerts, so that another version never reads this one's."""
    package = Path(kernwatch.__file__).parent
    folders = "alerts", "analysis", "history", "model", "ops"
    files = [file for folder in folders for file in (package / folder).rglob("*.py")]
    return digest(
        [file.read_text("utf-8") for file in sorted([*files, package / "store/history.py"])]
    )


def _to_bytes(table: pa.Table) -> bytes:
    options = ipc.IpcWriteOptions(compression="zstd", use_threads=False)
    with ipc.new_stream(content := io.BytesIO(), table.schema, options=options) as writer:
        writer.write_table(table)
    return content.getvalue()


def _columns(content: bytes) -> dict[str, Array]:
    table = ipc.open_stream(content).read_all()
    return {name: table[name].to_numpy() for name in table.column_names}
