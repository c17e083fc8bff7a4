"""`kernwatch confirm`"""

from contextlib import closing
from functools import partial
from operator import itemgetter
from typing import Annotated

from typer import Argument, Option

from kernwatch.cli.options import Db, Format, Names, Selecting, open_store
from kernwatch.cli.output import Columns, print_json, print_records, printable, say
from kernwatch.cli.running import SeriesClock, Working, choose_clock
from kernwatch.errors import JobError
from kernwatch.model.kernel import DEFAULT_VARIANT
from kernwatch.model.metric import format_ratio, format_time
from kernwatch.runner.measure.cards import lock_cards
from kernwatch.workflows.confirm import USUAL_KERNELS

_COLUMNS: Columns = {
    "problem": itemgetter("problem"),
    "backend": itemgetter("backend"),
    "variant": lambda row: row["variant"] if row["variant"] != DEFAULT_VARIANT else None,
    ">stored base": lambda row: format_time(row["stored_base_us"]),
    ">stored head": lambda row: format_time(row["stored_head_us"]),
    ">old now": lambda row: row["base_us"] and format_time(row["base_us"]),
    ">new now": lambda row: row["head_us"] and format_time(row["head_us"]),
    ">in turns": lambda row: row["ratio"] and format_ratio(row["ratio"]),
    "cause": itemgetter("cause"),
}


def confirm(
    alert_id: Annotated[str, Argument(metavar="ALERT", help="Its id, or the start of it.")],
    selecting: Selecting,
    working: Working,
    kernels: Annotated[
        int, Option(metavar="N", min=1, help="How many of its worst kernels to run.")
    ] = USUAL_KERNELS,
    gpus: Annotated[
        str | None, Option(metavar="LIST", help="The GPUs to choose among. [default: all]")
    ] = None,
    clock: SeriesClock = None,
    old_toolchain: Annotated[
        str | None,
        Option(metavar="NAME", help="Run the old binary in this toolchain: its name or its path."),
    ] = None,
    find_links: Annotated[
        Names, Option(metavar="URL", help="Where pip finds the nightly that an old binary needs.")
    ] = None,
    db: Db = None,
    output_format: Format = "table",
) -> None:
    """Run an alert's old and new binary in turns, and settle it as code, machine or noise.

    It takes the card that measured the alert, or else another of its model.
    """
    from kernwatch.alerts.listing import alert_url, get_alert, outcome
    from kernwatch.cli.confirming import Judges, card_for, cards_here, find_case, settle
    from kernwatch.runner.releases import Releases
    from kernwatch.runner.toolchains import resolve

    store = open_store(db, for_reading=True)
    store.require_writable()
    alert = get_alert(store, alert_id)
    toolchains, old = working.toolchains(), resolve(old_toolchain) if old_toolchain else None
    cards = cards_here(store, alert, gpus)
    chosen_clock = choose_clock(clock, cards[0]) if clock else None
    case = find_case(store, alert, selecting.parse(), kernels, toolchains, old_toolchain=old)
    card = card_for(case, cards)
    turn, releases = partial(lock_cards, [card], say), Releases(find_links or (), say)
    with closing(Judges(working.timeout, releases, clock=chosen_clock, turn=turn)) as judges:
        cause, rows = settle(store, case, card, judges)
    alert = get_alert(store, alert.id)
    if output_format == "json":
        after = {key: getattr(alert, key) for key in ("id", "kind", "state", "confirmed", "title")}
        print_json(after | {"cause": cause, "url": alert_url(alert), "kernels": rows})
    else:
        print_records(rows, output_format, _COLUMNS)
    summary = f"{cause}: {outcome(cause)}. The alert {alert.id} is {alert.state}."
    if output_format == "table":
        print(printable(f"\n{summary}\n{alert_url(alert)}"))
    else:
        say(summary)
    if cause == "unknown":
        raise JobError("The alert was not settled; the lines above say why.")
