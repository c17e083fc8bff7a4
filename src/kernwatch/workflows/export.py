"""Writing stored results and triage notes out, in forms that `import` reads back."""

import json
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import IO, Any, TextIO

import pandas as pd
import pyarrow as pa

from kernwatch import files
from kernwatch.alerts.listing import triage_records
from kernwatch.errors import InputError
from kernwatch.formats import export_writer as writer
from kernwatch.formats.foreign.own_columns import NOTE_COLUMNS
from kernwatch.formats.sources import MAX_FILE_BYTES
from kernwatch.formats.store_data import COLUMN
from kernwatch.formats.table import MAX_LINES, write_csv, write_rows
from kernwatch.history.export import export_tables, pack_store, stored_parts
from kernwatch.history.references import load_references
from kernwatch.history.runs import Scope, list_runs, tracked_if_any
from kernwatch.model.kernel import DEFAULT_VARIANT, usual_name
from kernwatch.model.metric import count_of
from kernwatch.model.selection import Selection
from kernwatch.store.database import Store
from kernwatch.workflows.context import Context
from kernwatch.workflows.maintain import list_hidden

_TOOL = "iree-kernel-benchmark"
_ENDINGS = {".csv": "csv", ".json": "json", ".parquet": "parquet"}

Target = Path | TextIO


@dataclass(frozen=True)
class Export:
    # A file or an open stream; for iree-kernel-benchmark's columns, also a folder.
    output: Target
    # None goes by the file's ending. `table` writes nothing, and returns the records.
    format: str | None = None
    scope: Scope = field(default_factory=Scope)
    selection: Selection = field(default_factory=Selection)
    commit: str | None = None
    notes: Path | None = None


@dataclass
class Exported:
    results: int = 0
    # Only in the format `table`.
    records: list[dict[str, Any]] = field(default_factory=list)


def export(request: Export, context: Context) -> Exported:
    chosen = _choose_format(request.output, request.format)
    store = context.open_store(for_reading=True)
    _require_targets(store, request.output, request.notes)
    runs = list_runs(store, request.scope)
    if request.commit:
        runs = load_references(store, context.settings).find(request.scope, request.commit)
    hidden = 0 if request.commit else len(list_hidden(store, request.scope))
    cells = []
    is_unfiltered = not request.commit and request.selection == Selection()
    if chosen in _ENDINGS.values() and is_unfiltered:
        cells = _pack_the_rest(store, runs, hidden, context)
    if hidden and not cells:
        context.say(
            f"This leaves out {count_of(hidden, 'hidden run')}; `kernwatch backup` keeps all."
        )
    if chosen == _TOOL and (others := len(runs) - len(tracked := tracked_if_any(runs))):
        runs = tracked
        context.say(
            f"Left out {count_of(others, 'run')} of pull requests, which would pass for nights."
        )
    tables = export_tables(store, runs, request.selection, cells)
    if chosen == _TOOL:
        exported = _write_tool_files(tables, request, context)
    else:
        exported = _write_results(tables, chosen, request.output, context)
    _write_notes(store, request.notes, context)
    return exported


def _pack_the_rest(store: Store, runs: pd.DataFrame, hidden: int, context: Context) -> list[str]:
    """The cells that make the export whole. If it cannot be, it says why."""
    rows, stored = int(runs["kernels"].sum()), len(stored_parts(store))
    if others := stored - len(runs) - hidden:
        why = f"the project, branch or device leaves out {count_of(others, 'run')}"
    elif not 0 < rows < MAX_LINES:
        why = f"`kernwatch import` takes 1 to {MAX_LINES - 1:,} rows in a file, and it has {rows:,}"
    else:
        notes = count_of(len(triage_records(store)), "triage note")
        context.say(
            f"The column {COLUMN} holds the rest of the store for `kernwatch import`, with "
            f"{count_of(hidden, 'hidden run')} and {notes}. Delete it to share only the rows."
        )
        return pack_store(store, rows)
    if stored:
        context.say(
            f"This export has results only, with no decisions or git ancestry: {why}. "
            "`kernwatch backup` keeps all."
        )
    return []


def _choose_format(output: Target, flag: str | None) -> str:
    if not isinstance(output, Path):
        if flag == "parquet" and output.isatty():
            raise InputError("Parquet is not text. Give --output FILE.")
        return flag or "csv"
    if flag == "table":
        raise InputError("A table is for the screen. Leave --output out, or give --format csv.")
    if chosen := flag or _ENDINGS.get(output.suffix.lower()):
        return chosen
    raise InputError(
        f"{output} does not end in {', '.join(_ENDINGS)}. Name it so, or give --format."
    )


def _require_targets(store: Store, output: Target, notes: Path | None) -> None:
    targets = [path.resolve() for path in (output, notes) if isinstance(path, Path)]
    if store.path in targets or len(set(targets)) < len(targets):
        raise InputError("--output, --notes and the store must be three different files.")
    if notes and notes.suffix.lower() not in (".csv", ".json"):
        raise InputError(f"--notes takes a file that ends in .csv or .json, not {notes}.")


@contextmanager
def _opened(target: Target, *, binary: bool = False) -> Iterator[IO[Any]]:
    """An older file stays until the new one is whole."""
    if not isinstance(target, Path):
        yield target.buffer if binary else target
        return
    if target.is_dir():
        raise InputError(f"{target} is a folder. Give the name of a file.")
    # Such as /dev/stdout.
    in_place = target.is_symlink() or (target.exists() and not target.is_file())
    with (
        nullcontext(target) if in_place else files.replacing(target) as path,
        path.open("wb") if binary else path.open("w", newline="", encoding="utf-8") as file,
    ):
        yield file


def _write_results(
    tables: Iterable[pa.Table], chosen: str, output: Target, context: Context
) -> Exported:
    exported = Exported()

    def counted() -> Iterator[pa.Table]:
        for table in tables:
            exported.results += len(table)
            yield table

    if chosen == "table":
        exported.records = list(writer.records_of(counted()))
    else:
        write = {"csv": writer.write_as_csv, "json": writer.write_as_json}.get(chosen)
        with _opened(output, binary=write is None) as file:
            (write or writer.write_as_parquet)(counted(), file)
    path = output if isinstance(output, Path) else None
    context.say(f"Wrote {count_of(exported.results, 'result')}{f' to {path}' if path else ''}.")
    if exported.results >= MAX_LINES or (path and path.stat().st_size > MAX_FILE_BYTES):
        context.say(
            "That is more than `kernwatch import` takes in one file; a selection splits it."
        )
    return exported


def _write_tool_files(tables: Iterable[pa.Table], request: Export, context: Context) -> Exported:
    output, variants = request.output, request.selection.variant
    variant = usual_name(variants[0]) if len(variants) == 1 else DEFAULT_VARIANT
    left_out: Counter[str] = Counter()
    named = writer.tool_files(writer.records_of(tables), variant, left_out)
    targets: Iterable[tuple[Target, list[dict[str, Any]]]]
    if isinstance(output, Path) and output.suffix.lower() != ".csv":
        targets = ((output / name, rows) for name, rows in named)
    elif len(targets := [(output, rows) for _, rows in islice(named, 2)]) > 1:
        raise InputError(
            f"{_TOOL} keeps each run, backend and op in a file of its own. Give --output a folder, "
            "or choose one with --commit, --backend and --op."
        )
    sizes = []
    for target, rows in targets:
        with _opened(target) as file:
            write_csv(rows, file)
        sizes.append(len(rows))
    for why, count in left_out.items():
        context.say(f"Left out {count_of(count, 'result')} {why}.")
    context.say(f"Wrote {count_of(sum(sizes), 'result')} in {count_of(len(sizes), 'file')}.")
    return Exported(sum(sizes))


def _write_notes(store: Store, path: Path | None, context: Context) -> None:
    records = triage_records(store)
    notes = count_of(len(records), "triage note")
    if path:
        with _opened(path) as file:
            if path.suffix.lower() == ".csv":
                write_rows(NOTE_COLUMNS, records, file)
            else:
                file.write(json.dumps(records, indent=2) + "\n")
        context.say(f"Wrote {notes} to {path}.")
    elif records:
        context.say(f"The store has {notes}; --notes FILE writes them as a table.")
