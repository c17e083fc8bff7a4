"""`kernwatch measure`. It must work with no compiler, DuckDB, pandas or Streamlit installed."""

from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from kernwatch.cli.output import say
from kernwatch.cli.progress import ConsoleProgress
from kernwatch.cli.run_summary import require_results, summarise
from kernwatch.cli.running import (
    Measuring,
    Working,
    choose_clock,
    command_line,
    runs_to_measure,
)
from kernwatch.formats.runfile import RunWriter, existing_runs
from kernwatch.runner.job import measure_run, read_folder, start_run
from kernwatch.runner.measure.cards import cards_for_target, lock_cards


def measure(
    folder: Annotated[Path, Argument(metavar="DIR", help="What `kernwatch build --out` wrote.")],
    output: Annotated[
        Path, Option(metavar="FILE", help="The run file. One that exists is added to.")
    ],
    measuring: Measuring,
    working: Working,
) -> None:
    """Check and time a built folder into a run file. Needs no compiler and no store."""
    job = read_folder(folder)
    earlier = existing_runs(output)
    toolchains = working.toolchains()
    cards = cards_for_target(job.build.target, measuring.gpus)
    job = replace(job, origin=command_line(), clock=choose_clock(measuring.clock, cards[0]))
    goes_on = measuring.resume and earlier and job.continues(earlier[-1], cards, measuring.repeat)
    if measuring.resume and not goes_on:
        say(f"{output} ends in no unfinished run of this folder and clock, so a new run starts.")
    last = earlier[-1] if goes_on else None
    runs = runs_to_measure(partial(start_run, job, cards), measuring.repeat, last)
    with lock_cards(cards, say):
        for data, resumed in runs:
            with RunWriter(output) as writer:
                if not resumed:
                    writer.write(data.run)
                try:
                    measure_run(
                        data, job, cards, writer, toolchains, ConsoleProgress(), working.timeout
                    )
                finally:
                    summarise(data, job.clock)
            require_results(data, "ok")
    say(f"Wrote {output}; store it with `kernwatch import {output}`.")
