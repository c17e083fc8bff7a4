"""`kernwatch doctor`"""

import textwrap
from collections.abc import Iterator
from dataclasses import asdict, replace
from typing import Annotated

from typer import Option

from kernwatch.backends.registry import get_backend
from kernwatch.cli.options import Format, Names
from kernwatch.cli.output import print_records, printable, say
from kernwatch.cli.running import Clock, Device, Gpus, Working, choose_clock
from kernwatch.errors import InputError, JobError
from kernwatch.model.selection import Selection
from kernwatch.runner.measure.cards import choose_cards
from kernwatch.secrecy import redact
from kernwatch.workflows.doctor import Doctor, DoctorCheck, describe_machine

_INDENT = " " * 8


def doctor(
    working: Working,
    backend: Annotated[
        Names, Option(metavar="NAME", help="Try only these, installing them if need be.")
    ] = None,
    device: Device = None,
    gpus: Gpus = None,
    clock: Clock = None,
    measure: Annotated[
        bool, Option("--measure", help="Also test each clock and the cache flush.")
    ] = False,
    no_flush: Annotated[
        bool, Option("--no-flush", help="Switch the flush off for its test, which must then fail.")
    ] = False,
    output_format: Format = "table",
) -> None:
    """Say what this machine can build and measure, and how to fix what it cannot."""
    if no_flush and not measure:
        raise InputError("--no-flush changes only a test of --measure; add that.")
    backends = Selection.parse(backend=backend).backend
    for name in backends:
        get_backend(name)
    toolchains = working.toolchains()

    def all_checks() -> Iterator[DoctorCheck]:
        yield from describe_machine()
        try:
            cards = choose_cards(device, gpus)
        except JobError as error:
            cards = []
            fix = "Follow that advice, or give --device cpu. `kernwatch build` needs no GPU."
            yield DoctorCheck("device", "failed", str(error), fix=fix)
        chosen = choose_clock(clock, cards[0] if cards else None)
        yield from Doctor(
            backends, toolchains, working.timeout, say, chosen, measure, not no_flush
        ).diagnose(cards)

    checks = []
    for check in all_checks():
        checks.append(replace(check, detail=redact(check.detail)))
        if output_format == "table":  # Line by line, so that a hang shows where it is.
            _print(checks[-1])
    if output_format != "table":
        print_records([asdict(check) for check in checks], output_format, {})
    if failed := [check.subject for check in checks if check.state == "failed"]:
        raise JobError(f"These checks failed: {', '.join(failed)}.")


def _print(check: DoctorCheck) -> None:
    lines = [f"{check.state:8}{check.subject:22} {check.detail}"]
    if check.log:
        lines.append(textwrap.indent(check.log.rstrip(), f"{_INDENT}| "))
    if check.fix:
        lines.append(f"{_INDENT}Fix: {check.fix}")
    print(printable("\n".join(lines)), flush=True)
