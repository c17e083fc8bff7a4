"""`kernwatch pin`"""

from typing import TYPE_CHECKING, Annotated

from typer import Option

from kernwatch.cli.inspect import Commit
from kernwatch.cli.options import Format, Reading, Selecting, make_context
from kernwatch.cli.output import Columns, as_they_are, print_records, say
from kernwatch.errors import InputError
from kernwatch.model.metric import count_of, format_ratio

if TYPE_CHECKING:
    from kernwatch.workflows.pins import Pinned

_COLUMNS: Columns = {
    **as_they_are("project", "device", "problem", "backend", "variant"),
    "against default": lambda row: format_ratio(row["ratio"]),
    "at commit": lambda row: row["commit"][:12],
    "pinned (UTC)": lambda row: row["time"][:16].replace("T", " "),
}
_WHY_NOT = {
    "default": "whose default is the fastest",
    "noise": "whose winner is within noise of the default",
    "no_default": "whose default has no time to compare with",
    "always_run": "whose winner is a function of a kernel file, which runs anyway",
    "cannot_run": "whose imported winner is nothing that `collect` can run",
}


def pin(
    selecting: Selecting,
    reading: Reading,
    commit: Commit = None,
    listing: Annotated[bool, Option("--list", help="Show the pins instead.")] = False,
    remove: Annotated[bool, Option("--remove", help="End the selected pins instead.")] = False,
    output_format: Format = "table",
) -> None:
    """Pin a sweep's winners, so that later jobs run them beside the default.

    For each problem, backend and device it pins the variant that `results --best` shows, if that
    beats the default beyond noise. It replaces an older pin, and lasts until --remove ends it.
    """
    from kernwatch.workflows.pins import list_pins, pin_winners, remove_pins

    if listing + remove + bool(commit) > 1:
        raise InputError("Give only one of --list, --remove and --commit.")
    context = make_context(reading.db)
    scope, selection = reading.scope(context.settings), selecting.parse(context)
    if listing:
        pins = list_pins(context.open_store(for_reading=True), scope, selection)
        summary = f"{count_of(len(pins), 'pin')}."
    elif remove:
        pins = remove_pins(context.open_store(for_reading=True), scope, selection)
        summary = f"Ended {count_of(len(pins), 'pin')}. The results stay."
    else:
        done = pin_winners(scope, selection, commit, context)
        pins, summary = done.pins, _summary(done)
    print_records([vars(pin) for pin in pins], output_format, _COLUMNS)
    say(summary)


def _summary(done: "Pinned") -> str:
    if not (done.pins or done.left_out):
        return (
            f"Nothing to pin: no selected problem has times of two variants at {done.commit[:12]}. "
            "Collect with --sweep, or give the sweep's --commit."
        )
    known = len(done.pins) - done.new
    lines = [
        f"Pinned {count_of(done.new, 'winner')} of {done.commit[:12]}"
        + (f"; {known:,} already pinned." if known else ".")
    ]
    lines += [
        f"Left out {count_of(count, 'sweep')} {_WHY_NOT[why]}."
        for why, count in done.left_out.items()
    ]
    return "\n".join(lines)
