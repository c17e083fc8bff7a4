"""`kernwatch roofline`"""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from kernwatch.cli.options import Reading, Selecting
from kernwatch.cli.output import say
from kernwatch.errors import InputError
from kernwatch.model.device import listed_devices
from kernwatch.model.metric import count_of
from kernwatch.model.selection import Selection

if TYPE_CHECKING:
    from kernwatch.history.trends import Roofline


def roofline(
    selecting: Selecting,
    reading: Reading,
    plot: Annotated[Path, Option(metavar="OUT", help="The file to draw: .png, .svg or .html.")],
    files: Annotated[
        list[str] | None,
        Argument(metavar="[FILE]...", help="Result files to draw in place of the store."),
    ] = None,
    commit: Annotated[
        str | None,
        Option(metavar="SHA", help="A commit, a run's id or latest~N. [default: latest]"),
    ] = None,
) -> None:
    """Draw a roofline, with each type under its own ceiling."""
    from kernwatch.report.roofline import lay_out, require_drawable, save_roofline

    require_drawable(plot)
    selection = selecting.parse()
    if files and commit:
        raise InputError("--commit chooses from the store. Leave it out, or give no files.")
    refused = 0
    if files:
        drawn, source, refused = _from_files(_split(files), reading.device, selection)
    else:
        drawn, source = _from_store(reading, commit, selection)
    if drawn.points.empty:
        raise InputError(
            f"Nothing to draw: {source} has no valid time that fits the selection. Widen it, or "
            "see `kernwatch results`."
        )
    save_roofline(lay_out(drawn, source), plot)
    if drawn.left_out:
        say(f"Left out {count_of(drawn.left_out, 'kernel')} with no time or a suspect one.")
    if drawn.without_peak:
        say(
            f"No ceiling for {', '.join(drawn.without_peak)} on {drawn.device}. Peaks are known "
            f"for --device {', '.join(listed_devices())}."
        )
    say(f"Drew {count_of(len(drawn.points), 'kernel')} into {plot}.")
    if refused:
        raise InputError(f"The chart lacks {count_of(refused, 'refused row')}, named above.")


def _split(arguments: list[str]) -> list[str]:
    """`a.csv,b.csv` is two files, unless one has that very name."""
    lists = ([text] if Path(text).exists() else text.split(",") for text in arguments)
    return list(dict.fromkeys(name.strip() for names in lists for name in names if name.strip()))


def _from_store(
    reading: Reading, commit: str | None, selection: Selection
) -> tuple["Roofline", str]:
    from kernwatch.history.runs import LATEST, find_runs, list_runs
    from kernwatch.history.trends import load_roofline

    store, scope = reading.open()
    runs = list_runs(store, scope)
    timed = runs[runs["ok"] > 0]
    if timed.empty and not runs.empty:
        raise InputError("No run here has a time to draw. `kernwatch collect` measures kernels.")
    runs = find_runs(runs, commit) if commit else find_runs(timed, LATEST)
    source = f"{runs['project'].iloc[0]} {runs['commit'].iloc[0][:8]}"
    return load_roofline(store, runs, selection), source


def _from_files(
    files: list[str], device: str | None, selection: Selection
) -> tuple["Roofline", str, int]:
    import pandas as pd

    from kernwatch.history.trends import load_roofline
    from kernwatch.workflows.result_files import open_files

    if not files:
        raise InputError("Give the name of a result file, or none to draw the store.")
    backend = selection.backend[0] if len(selection.backend) == 1 and len(files) == 1 else None
    with open_files(files, device=device, backend=backend) as opened:
        for note in opened.notes:
            say(note)
        named = [runs.assign(file=file) for file, runs in zip(files, opened.runs, strict=True)]
        runs = pd.concat(named)
        if device and (on_device := runs["device"].str.lower() == device.lower()).any():
            runs = runs[on_device]
        source = Path(files[0]).name if len(files) == 1 else count_of(len(files), "file")
        return load_roofline(opened.store, runs, selection), source, opened.refused_rows
