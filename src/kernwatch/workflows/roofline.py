"""Drawing the roofline of a stored commit, or of result files."""

from dataclasses import dataclass, field
from pathlib import Path

import pandas as pd

from kernwatch.errors import InputError
from kernwatch.history.references import load_references
from kernwatch.history.runs import LATEST, Scope, find_runs, main_line
from kernwatch.history.trends import Roofline, load_roofline
from kernwatch.model.metric import count_of
from kernwatch.model.selection import Selection
from kernwatch.report.roofline import lay_out, require_drawable, save_roofline
from kernwatch.workflows.context import Context
from kernwatch.workflows.result_files import open_files


@dataclass(frozen=True)
class DrawRoofline:
    plot: Path
    # In place of the store. `a.csv,b.csv` is two files, unless one has that very name.
    files: list[str] = field(default_factory=list)
    commit: str | None = None
    scope: Scope = field(default_factory=Scope)
    selection: Selection = field(default_factory=Selection)


@dataclass(frozen=True)
class DrawnRoofline:
    roofline: Roofline
    # What the chart's title calls its results.
    source: str
    refused_rows: int = 0


def draw_roofline(request: DrawRoofline, context: Context) -> DrawnRoofline:
    require_drawable(request.plot)
    if request.files and request.commit:
        raise InputError("--commit chooses from the store. Leave it out, or give no files.")
    drawn = (_of_files if request.files else _of_store)(request, context)
    if drawn.roofline.points.empty:
        raise InputError(
            f"Nothing to draw: {drawn.source} has no valid time with a FLOP count that fits the "
            "selection. Widen it, or see `kernwatch results`."
        )
    save_roofline(lay_out(drawn.roofline, drawn.source), request.plot)
    return drawn


def _of_store(request: DrawRoofline, context: Context) -> DrawnRoofline:
    store = context.open_store(for_reading=True)
    references, commit = load_references(store, context.settings), request.commit
    scope = request.scope.with_default_project(context.settings.project)
    runs = references.history.in_scope(scope)
    timed = runs[runs["ok"] > 0]
    if timed.empty and not runs.empty:
        raise InputError("No run here has a time to draw. `kernwatch collect` measures kernels.")
    if commit:
        runs = references.find(references.narrowed(scope, commit), commit)
    else:
        line = references.history.reachable(main_line(timed, context.settings.branch))
        runs = find_runs(line, LATEST)
    source = f"{runs['project'].iloc[0]} {runs['commit'].iloc[0][:8]}"
    return DrawnRoofline(load_roofline(store, runs, request.selection), source)


def _of_files(request: DrawRoofline, context: Context) -> DrawnRoofline:
    lists = ([text] if Path(text).exists() else text.split(",") for text in request.files)
    files = list(dict.fromkeys(name.strip() for names in lists for name in names if name.strip()))
    if not files:
        raise InputError("Give the name of a result file, or none to draw the store.")
    selection, device = request.selection, request.scope.device
    backend = selection.backend[0] if len(selection.backend) == 1 and len(files) == 1 else None
    with open_files(files, device=device, backend=backend) as opened:
        for note in opened.notes:
            context.say(note)
        runs = pd.concat(own.assign(file=f) for f, own in zip(files, opened.runs, strict=True))
        if device and (on_device := runs["device"].str.lower() == device.lower()).any():
            runs = runs[on_device]
        elif device and not runs["kind"].eq("imported").any():
            named = ", ".join(runs["device"].unique())
            raise InputError(f"These runs are of {named}, not {device}. Leave --device out.")
        source = Path(files[0]).name if len(files) == 1 else count_of(len(files), "file")
        roofline = load_roofline(opened.store, runs, selection)
        return DrawnRoofline(roofline, source, sum(opened.refused))
