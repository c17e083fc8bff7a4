"""`kernwatch export`"""

import json
import sys
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from operator import itemgetter
from pathlib import Path
from typing import IO, TYPE_CHECKING, Annotated, Any, Literal

from typer import Option

from kernwatch.cli.options import Reading, Selecting
from kernwatch.cli.output import print_records, say
from kernwatch.errors import InputError
from kernwatch.formats.csv_writer import write_csv, write_rows
from kernwatch.model.kernel import DEFAULT_VARIANT, usual_name
from kernwatch.model.metric import count_of
from kernwatch.model.selection import Selection

if TYPE_CHECKING:
    import pyarrow as pa

    from kernwatch.store.database import Store

_TOOL = "iree-kernel-benchmark"
_ENDINGS = {".csv": "csv", ".json": "json", ".parquet": "parquet"}
_TABLE = ("run", "commit", "device", "problem", "backend", "variant", "status", "time_us")


def export(
    selecting: Selecting,
    reading: Reading,
    output: Annotated[
        Path | None,
        Option("--output", "-o", metavar="PATH", help="Where to write. [default: stdout]"),
    ] = None,
    output_format: Annotated[
        Literal["csv", "json", "parquet", "iree-kernel-benchmark", "table"] | None,
        Option("--format", help="[default: by the ending of --output, or csv]"),
    ] = None,
    commit: Annotated[
        str | None, Option(metavar="SHA", help="A commit, a run's id or latest~N. [default: all]")
    ] = None,
    notes: Annotated[
        Path | None,
        Option(metavar="FILE", help="Also write the alerts' triage notes, as .csv or .json."),
    ] = None,
) -> None:
    """Write the stored results out. `kernwatch import` reads them back.

    In iree-kernel-benchmark's columns, each run, backend and op is a file, so --output is a folder
    unless the selection leaves only one.
    """
    from kernwatch.history.export import export_tables
    from kernwatch.history.runs import find_runs, list_runs, tracked_if_any
    from kernwatch.workflows.hiding import list_hidden

    chosen, selection = _format(output, output_format), selecting.parse()
    store, scope = reading.open()
    _require_targets(store, output, notes)
    runs = list_runs(store, scope)
    counts: Counter[str] = Counter()
    if not commit and (hidden := len(list_hidden(store, scope))):
        say(f"This leaves out {count_of(hidden, 'hidden run')}; `kernwatch backup` keeps all.")
    runs = find_runs(runs, commit) if commit else runs
    if chosen == _TOOL and (others := len(runs) - len(tracked_if_any(runs))):
        runs = tracked_if_any(runs)
        say(f"Left out {count_of(others, 'run')} of pull requests, which would pass for nights.")
    tables = export_tables(store, runs, selection)
    if chosen == _TOOL:
        _write_tool_files(tables, selection, output)
    else:
        _write_results(_counted(tables, counts), chosen, output)
        say(f"Wrote {count_of(counts['rows'], 'result')}{f' to {output}' if output else ''}.")
        _warn_past_limits(counts["rows"], output)
    _write_notes(store, notes)


def _format(output: Path | None, flag: str | None) -> str:
    chosen = flag or (_ENDINGS.get(output.suffix.lower()) if output else "csv")
    if chosen is None:
        raise InputError(
            f"{output} does not end in {', '.join(_ENDINGS)}. Name it so, or give --format."
        )
    if chosen == "parquet" and not output and sys.stdout.isatty():
        raise InputError("Parquet is not text. Give --output FILE.")
    if chosen == "table" and output:
        raise InputError("A table is for the screen. Leave --output out, or give --format csv.")
    return chosen


def _require_targets(store: "Store", output: Path | None, notes: Path | None) -> None:
    targets = [path.resolve() for path in (output, notes) if path]
    if store.path in targets or len(set(targets)) < len(targets):
        raise InputError("--output, --notes and the store must be three different files.")
    if notes and notes.suffix.lower() not in (".csv", ".json"):
        raise InputError(f"--notes takes a file that ends in .csv or .json, not {notes}.")


def _counted(tables: Iterable["pa.Table"], counts: Counter[str]) -> Iterator["pa.Table"]:
    for table in tables:
        counts["rows"] += len(table)
        yield table


@contextmanager
def _opened(path: Path | None, *, binary: bool = False) -> Iterator[IO[Any]]:
    """An older file stays until the new one is whole."""
    if path is None:
        yield sys.stdout.buffer if binary else sys.stdout
        return
    if path.is_dir():
        raise InputError(f"{path} is a folder. Give the name of a file.")
    path.parent.mkdir(parents=True, exist_ok=True)
    in_place = path.is_symlink() or (path.exists() and not path.is_file())  # Such as /dev/stdout.
    target = path if in_place else path.with_name(f".{path.name}.part")
    try:
        with (
            target.open("wb") if binary else target.open("w", newline="", encoding="utf-8") as file
        ):
            yield file
        if not in_place:
            target.replace(path)
    finally:
        if not in_place:
            target.unlink(missing_ok=True)


def _write_results(tables: Iterable["pa.Table"], chosen: str, output: Path | None) -> None:
    from kernwatch.formats import export_writer as writer

    if chosen == "table":
        columns = {name: itemgetter(name) for name in _TABLE}
        print_records(list(writer.records_of(tables)), chosen, columns)
        return
    write = {"csv": writer.write_as_csv, "json": writer.write_as_json}.get(chosen)
    with _opened(output, binary=write is None) as file:
        (write or writer.write_as_parquet)(tables, file)


def _warn_past_limits(rows: int, output: Path | None) -> None:
    from kernwatch.formats.sources import MAX_FILE_BYTES
    from kernwatch.formats.table import MAX_LINES

    if rows >= MAX_LINES or (output and output.stat().st_size > MAX_FILE_BYTES):
        say("That is more than `kernwatch import` takes in one file; a selection splits it.")


def _write_tool_files(
    tables: Iterable["pa.Table"], selection: Selection, output: Path | None
) -> None:
    from kernwatch.formats.export_writer import records_of, tool_files

    variant = usual_name(selection.variant[0]) if len(selection.variant) == 1 else DEFAULT_VARIANT
    left_out: Counter[str] = Counter()
    files = tool_files(records_of(tables), variant, left_out)
    targets: Iterable[tuple[Path | None, list[dict[str, Any]]]]
    if output and output.suffix.lower() != ".csv":
        targets = ((output / name, rows) for name, rows in files)
    else:
        targets = [(output, rows) for _, rows in _the_only_one(files)]
    sizes = []
    for path, rows in targets:
        with _opened(path) as file:
            write_csv(rows, file)
        sizes.append(len(rows))
    for why, count in left_out.items():
        say(f"Left out {count_of(count, 'result')} {why}.")
    say(f"Wrote {count_of(sum(sizes), 'result')} in {count_of(len(sizes), 'file')}.")


def _the_only_one(files: Iterator[tuple[str, Any]]) -> list[tuple[str, Any]]:
    first, second = next(files, None), next(files, None)
    if first and second:
        raise InputError(
            f"{_TOOL} keeps each run, backend and op in a file of its own. Give --output a folder, "
            "or choose one with --commit, --backend and --op."
        )
    return [first] if first else []


def _write_notes(store: "Store", path: Path | None) -> None:
    from kernwatch.alerts.listing import triage_records
    from kernwatch.formats.foreign.triage_notes import COLUMNS

    records = triage_records(store)
    if path is None:
        if records:
            say(f"The store has {count_of(len(records), 'triage note')}; --notes FILE writes them.")
        return
    with _opened(path) as file:
        if path.suffix.lower() == ".csv":
            write_rows(COLUMNS, records, file)
        else:
            file.write(json.dumps(records, indent=2) + "\n")
    say(f"Wrote {count_of(len(records), 'triage note')} to {path}.")
