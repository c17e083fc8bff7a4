"""`kernwatch bisect`"""

from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from kernwatch.cli.backfill import FindLinks, Target, choose_target
from kernwatch.cli.options import Db, Format, Selecting, open_store
from kernwatch.cli.output import Columns, print_json, print_records, printable, say
from kernwatch.cli.running import (
    Building,
    Device,
    Gpus,
    SeriesClock,
    Working,
    choose_clock,
    plan_kernels,
)
from kernwatch.errors import InputError
from kernwatch.model.kernel import Kernel
from kernwatch.model.metric import format_time
from kernwatch.runner.build.pool import has_source, why_unsupported
from kernwatch.runner.measure.cards import lock_cards
from kernwatch.runner.measure.interleave import Interleaver, smallest_change
from kernwatch.runner.releases import Releases, parse_release
from kernwatch.runner.toolchains import Toolchains
from kernwatch.settings import load_settings
from kernwatch.workflows.bisect.revisions import GitLine, ReleaseLine, Revisions
from kernwatch.workflows.bisect.search import (
    TimeBisection,
    bisect_statistic,
    require_statistic,
    value_of,
    value_text,
)
from kernwatch.workflows.bisect.state import Bisection, BisectResult

if TYPE_CHECKING:
    from kernwatch.cli.bisect_alert import Lead

_COLUMNS: Columns = {
    "revision": lambda row: (
        row["revision"][:12] if row["revision"] == row["commit"] else row["revision"]
    ),
    "code": lambda row: (row["code_hash"] or "")[:8],
    "like": lambda row: row["side"],
    ">value": lambda row: None if row["value"] is None else value_text(row["value"]),
    ">time": lambda row: row["time_us"] and format_time(row["time_us"]),
    "remark": lambda row: (row["remark"] or "").partition("\n")[0][:100],
}


@dataclass(frozen=True)
class Walking:
    """Where the revisions come from."""

    find_links: FindLinks = None
    repo: Annotated[
        Path | None, Option(metavar="DIR", help="Bisect this checkout's commits, not releases.")
    ] = None
    build_command: Annotated[
        str | None,
        Option(metavar="COMMAND", help="Builds a commit and installs it with pip; needs --repo."),
    ] = None
    build_timeout: Annotated[
        float, Option(metavar="SECONDS", min=0.001, help="For the build command.")
    ] = 4 * 3600

    def line(self, revisions: list[str], lead: "Lead | None") -> Revisions:
        repo = self.repo or (load_settings().checkout if self.build_command else None)
        if bool(repo) != bool(self.build_command):
            raise InputError("--repo DIR and --build-command COMMAND go together. Give both.")
        if repo and self.build_command:
            ends = revisions or ([lead.alert.base_commit, lead.alert.commit] if lead else [])
            if len(ends) != 2:
                raise InputError("Give two commits, the older first, or --alert ID.")
            return GitLine(repo, ends[0], ends[1], self.build_command, self.build_timeout)
        releases = Releases(self.find_links or (), say)
        if lead and not revisions:
            return ReleaseLine(releases, lead.releases())
        if len(revisions) < 2:
            raise InputError("Give two releases, as in `kernwatch bisect 3.1 3.9`, or --alert ID.")
        return ReleaseLine(releases, [parse_release(text) for text in revisions])


def bisect(
    selecting: Selecting,
    walking: Walking,
    revisions: Annotated[
        list[str] | None,
        Argument(metavar="[OLD NEW]", help="Two releases or commits, or a list of releases."),
    ] = None,
    alert: Annotated[
        str | None,
        Option(
            metavar="ID", help="Take the range and kernel from it, and write the finding on it."
        ),
    ] = None,
    codegen: Annotated[
        str | None,
        Option(metavar="STAT", help="Bisect on a statistic of the code, such as spills: no GPU."),
    ] = None,
    target: Target = None,
    device: Device = None,
    gpus: Gpus = None,
    clock: SeriesClock = None,
    fewest_builds: Annotated[
        bool, Option("--fewest-builds", help="Build fewer revisions, and time more of them.")
    ] = False,
    timeout: Annotated[
        float, Option(metavar="SECONDS", min=0.001, help="For each compile, first call and timing.")
    ] = 300,
    restart: Annotated[bool, Option("--restart", help="Forget an unfinished attempt.")] = False,
    output_format: Format = "table",
    db: Db = None,
) -> None:
    """Find the release or commit that changed one kernel. The same command again resumes it."""
    if codegen:
        require_statistic(codegen)
        if clock:
            raise InputError("--codegen times nothing, so leave --clock out.")
    lead = None
    if alert:
        from kernwatch.cli.bisect_alert import Lead

        lead = Lead(open_store(db), alert, selecting.parse())
        _require_code(lead.kernel)
        codegen = codegen or (None if device or gpus or clock else lead.statistic)
        if not (target or device or gpus):
            target, device = lead.where(only_build=bool(codegen))
    if codegen and not (target or device or gpus):
        raise InputError("--codegen needs to know what to build for. Add --target gfx942, say.")
    line = walking.line(revisions or [], lead)
    compilers = Selecting(backend=[lead.kernel.backend] if lead else selecting.backend or ["iree"])
    built_for, cards = choose_target(target, device, gpus, clock, Working(None, timeout), compilers)
    card = None if codegen or not cards else cards[0]
    chosen_clock = choose_clock(clock, card, lead.clock if lead else None) if card else None
    kernel = lead.kernel if lead else _one_kernel(selecting, built_for)
    _require_fit(kernel, built_for, line)
    if lead and card and card.device != lead.alert.device:
        say(f"The alert is from {lead.alert.device}, and this is {card.device}.")
    say(f"Bisecting {kernel} for {built_for} over {len(line.names):,} {line.noun}s.")
    with ExitStack() as cleanup:
        question = (card.device, chosen_clock) if card else None
        session = cleanup.enter_context(Bisection(line, kernel, built_for, question, timeout, say))
        if restart:
            session.finish()
        session.resume()
        if lead and not revisions:
            lead.require_same_ends(session)
        if card:
            turn = partial(lock_cards, [card], say)
            timer = cleanup.enter_context(Interleaver(card, timeout, turn, clock=chosen_clock))
            min_change = smallest_change(card, load_settings().alerts.min_change)
            finding = TimeBisection(session, timer, min_change).run(fewest_builds=fewest_builds)
        else:
            finding = bisect_statistic(session, codegen)
        _print(_record(session, finding), output_format)
        if lead:
            lead.write(f"Bisected on {card.device if card else built_for}. {finding.summary}")
        session.finish()


def _one_kernel(selecting: Selecting, target: str) -> Kernel:
    selecting = replace(
        selecting, backend=selecting.backend or ["iree"], variant=selecting.variant or ["default"]
    )
    kernels = plan_kernels(target, selecting, Building(), Toolchains({}, say)).kernels
    if len(kernels) != 1:
        raise InputError(
            f"A bisection follows one kernel, and this selection has {len(kernels):,}. Name it "
            "with --problem ID; `kernwatch problems` lists the ids."
        )
    return kernels[0]


def _require_code(kernel: Kernel) -> None:
    if not has_source(kernel.backend):
        raise InputError(f"{kernel.backend} compiles nothing, so it has no code to bisect.")


def _require_fit(kernel: Kernel, target: str, line: Revisions) -> None:
    if reason := why_unsupported(kernel, target):
        raise InputError(f"Cannot bisect {kernel}: {reason}. Choose another kernel or target.")
    _require_code(kernel)
    if isinstance(line, ReleaseLine) and kernel.backend != "iree":
        raise InputError(
            f"Releases are IREE's. For {kernel.backend}, give --repo DIR and --build-command."
        )


def _record(session: Bisection, finding: BisectResult) -> dict[str, Any]:
    line, kernel = session.line, session.kernel
    steps = {
        place: {
            "revision": line.names[place],
            "commit": line.commit(line.names[place], step.entry),
            "code_hash": step.code,
            "side": step.side,
            "value": value_of(step, finding.statistic) if finding.statistic else None,
            "status": step.status or (step.entry.status if step.entry else "build_failed"),
            "time_us": step.time_us,
            "remark": step.remark,
        }
        for place, step in sorted(session.steps.items())
    }
    low, high = finding.step or (-1, -1)
    return {
        "outcome": finding.outcome,
        "summary": finding.summary,
        "problem": kernel.problem.id,
        "backend": kernel.backend,
        "variant": kernel.variant,
        "target": session.target,
        "statistic": finding.statistic,
        "ratio": finding.ratio,
        "base_commit": steps[low]["commit"] if finding.step else None,
        "commit": steps[high]["commit"] if finding.step else None,
        "suspects": line.names[low + 1 : high + 1],
        "revisions": len(line.names),
        "binaries_timed": len({step.code for step in session.steps.values() if step.status}),
        "steps": list(steps.values()),
    }


def _print(record: dict[str, Any], output_format: str) -> None:
    if output_format == "json":
        print_json(record)
        return
    print_records(record["steps"], output_format, _COLUMNS)
    if output_format == "csv":
        say(record["summary"])
        return
    print(f"\n{printable(record['summary'])}")
    timed = f", and timed {record['binaries_timed']:,} binaries" * bool(record["binaries_timed"])
    say(f"Built {len(record['steps']):,} of {record['revisions']:,} revisions{timed}.")
