"""The commands that show what is stored: `runs`, `results`, `roofline` and `detect`."""

import os
import sys
from collections.abc import Sequence
from functools import partial
from operator import itemgetter
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from kernwatch.cli.options import Format, Reading, Selecting, make_context
from kernwatch.cli.output import (
    Columns,
    Record,
    as_they_are,
    print_records,
    say,
    variant_cell,
)
from kernwatch.errors import InputError
from kernwatch.model.device import listed_devices, listed_peaks
from kernwatch.model.labels import format_labels
from kernwatch.model.metric import (
    NO_REFERENCE,
    count_of,
    format_ratio,
    format_time,
    format_value,
    metric_label,
    three_digits,
)
from kernwatch.settings import load_settings

Commit = Annotated[
    str | None,
    Option(metavar="SHA", help="A commit, tag, branch, run's id or latest~N. [default: latest]"),
]


_RUN_COLUMNS: Columns = {
    "run": lambda row: row["run"],
    "date (UTC)": lambda row: row["date"][:16].replace("T", " "),
    **as_they_are("project", "branch"),
    "commit": lambda row: row["commit"][:12],
    **as_they_are("device", "kind", "state"),
    ">kernels": lambda row: row["kernels"],
    ">ok": lambda row: row["ok"] if row["kind"] != "built" else None,
    ">failed": lambda row: row["failed"],
    "amended from": lambda row: format_labels(row["amended_from"]),
    "hidden because": lambda row: row.get("hidden_reason"),
}


def runs(
    reading: Reading,
    hidden: Annotated[bool, Option("--hidden", help="List the hidden runs instead.")] = False,
    output_format: Format = "table",
) -> None:
    """List the stored runs, in the order of history."""
    from kernwatch.history.runs import RUN_KEYS, list_runs
    from kernwatch.report.records import to_records
    from kernwatch.workflows.amend import with_amendments
    from kernwatch.workflows.maintain import HIDDEN_KEYS, list_hidden

    context = make_context(reading.db)
    store, scope = context.open_store(for_reading=True), reading.scope(context.settings)
    others = list_hidden(store, scope)
    listed = others[[*RUN_KEYS, *HIDDEN_KEYS]] if hidden else list_runs(store, scope)[[*RUN_KEYS]]
    print_records(to_records(with_amendments(store, listed)), output_format, _RUN_COLUMNS)
    if hidden and others.empty:
        say("No run is hidden.")
    elif len(others) and not hidden:
        say(f"Left out: {count_of(len(others), 'hidden run')}, which --hidden lists.")


def _against_default(row: Record) -> str | None:
    return format_ratio(row["time_us"] / row["default_us"]) if row.get("default_us") else None


def _code(row: Record) -> str:
    stats = row["codegen"] or {}
    names = {"vgprs": "registers", "spills": "spills", "matrix_instructions": "matrix"}
    return ", ".join(
        f"{stats[key]} {name}" for key, name in names.items() if stats.get(key) is not None
    )


def _remark(row: Record) -> object:
    remark = row["reason"] or row["suspect"] or row["note"]
    return "; ".join(filter(None, [NO_REFERENCE * (row["checked"] is False), remark]))


def _metric_cell(name: str, unit: str, row: Record) -> str | None:
    return format_value(row["metrics"][name], unit) if name in row["metrics"] else None


_RESULT_COLUMNS: Columns = {
    **as_they_are("problem", "backend"),
    "variant": variant_cell,
    "status": lambda row: "suspect" if row["suspect"] else row["status"],
    ">time": lambda row: row["time_us"] and format_time(row["time_us"]),
    ">noise": lambda row: None if row["noise"] is None else f"±{row['noise']:.1%}",
    ">TFLOP/s": lambda row: row["tflops"] and three_digits(row["tflops"]),
    "against default": _against_default,
}


def _metric_columns(records: Sequence[Record], units: dict[str, str]) -> Columns:
    """An imported metric may have no definition, or the name of another column."""
    names = dict.fromkeys([*units, *sorted({name for row in records for name in row["metrics"]})])
    headings = {name: f">{metric_label(name)}" for name in names}
    return {
        heading + " (metric)" * (heading in _RESULT_COLUMNS): partial(
            _metric_cell, name, units.get(name, "")
        )
        for name, heading in headings.items()
    }


def results(
    selecting: Selecting,
    reading: Reading,
    commit: Commit = None,
    best: Annotated[bool, Option("--best", help="Only the fastest variant of each sweep.")] = False,
    output_format: Format = "table",
) -> None:
    """Show the results of a commit: one row for each kernel and run."""
    from kernwatch.history.results import commit_results, metric_units
    from kernwatch.report.records import result_records

    context = make_context(reading.db)
    store, scope = context.open_store(for_reading=True), reading.scope(context.settings)
    runs, rows = commit_results(
        store, scope, selecting.parse(context), commit, settings=context.settings, best=best
    )
    varying = as_they_are(
        *(name for name in ("project", "device", "run") if rows[name].nunique() > 1)
    )
    records = result_records(rows)
    metrics = _metric_columns(records, metric_units(store))
    columns = {**varying, **_RESULT_COLUMNS, **metrics, "code": _code, "remark": _remark}
    print_records(records, output_format, columns)
    if output_format == "table" and not runs.empty:
        devices = ", ".join(runs["device"].unique())
        say(f"{count_of(len(rows), 'result')} of {runs['commit'].iloc[0][:12]} on {devices}.")
        if best and rows.empty:
            say(
                "No problem has times of two variants. Collect with --sweep on a GPU, or --variant."
            )


def roofline(
    selecting: Selecting,
    reading: Reading,
    plot: Annotated[Path, Option(metavar="OUT", help="The file to draw: .png, .svg or .html.")],
    files: Annotated[
        list[str] | None,
        Argument(metavar="[FILE]...", help="Result files to draw in place of the store."),
    ] = None,
    commit: Commit = None,
) -> None:
    """Draw a roofline, with each type under its own ceiling."""
    from kernwatch.workflows.roofline import DrawRoofline, draw_roofline

    context = make_context(reading.db)
    scope = reading.scope(context.settings)
    done = draw_roofline(
        DrawRoofline(plot, files or [], commit, scope, selecting.parse(context)), context
    )
    drawn, refused = done.roofline, done.refused_rows
    if drawn.left_out:
        say(f"Left out {count_of(drawn.left_out, 'kernel')} with no usable time or no FLOP count.")
    if drawn.without_peak and listed_peaks(drawn.device):
        say(f"No ceiling for {', '.join(drawn.without_peak)}: {drawn.device} has no peak for it.")
    elif drawn.without_peak:
        say(
            f"No ceiling for {', '.join(drawn.without_peak)} on {drawn.device}. Peaks are known "
            f"for --device {', '.join(listed_devices())}."
        )
    say(f"Drew {count_of(len(drawn.points), 'kernel')} into {plot}.")
    if refused:
        raise InputError(f"The chart lacks {count_of(refused, 'refused row')}, named above.")


_CHANGE_COLUMNS: Columns = {
    "series": itemgetter("series"),
    ">position": itemgetter("position"),
    ">change": lambda row: format_ratio(row["ratio"]),
}


def detect(
    file: Annotated[
        Path, Argument(metavar="FILE", help="A CSV of series,position,value[,group,machine].")
    ],
    output_format: Format = "table",
) -> None:
    """Run the alerts' detector on a history of times, with no store."""
    if "numpy" not in sys.modules:
        # The matrices are small, so more threads would only spin.
        os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    from kernwatch.analysis.detect.frames import detect_frame
    from kernwatch.formats.history import read_history

    history, min_change = read_history(file), load_settings().alerts.min_change
    try:
        changes = detect_frame(history, min_change)
    except InputError as error:
        raise InputError(f"{file}: {error}") from error
    if output_format == "csv" and changes.empty:
        print(",".join(changes.columns))
    print_records(changes.to_dict("records"), output_format, _CHANGE_COLUMNS)
    say(f"{count_of(len(changes), 'change')} in {history['series'].nunique():,} series.")
