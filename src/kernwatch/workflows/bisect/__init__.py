"""Finding the release or commit that changed one kernel."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from kernwatch.errors import InputError, KernwatchError, unknown
from kernwatch.model.device import Card
from kernwatch.model.kernel import DEFAULT_VARIANT, Kernel
from kernwatch.model.selection import Selection
from kernwatch.runner.build.pool import has_source, why_unsupported
from kernwatch.runner.measure.interleave import Interleaver, smallest_change
from kernwatch.runner.releases import Releases, parse_release
from kernwatch.runner.site import Machine
from kernwatch.workflows.bisect.alert import BisectedAlert
from kernwatch.workflows.bisect.result import BisectResult, summarize
from kernwatch.workflows.bisect.revisions import GitLine, ReleaseLine, Revisions
from kernwatch.workflows.bisect.search import STATISTICS, TimeBisection, bisect_statistic
from kernwatch.workflows.bisect.state import Bisection
from kernwatch.workflows.context import Context
from kernwatch.workflows.jobs import choose_machine, plan_kernels
from kernwatch.workflows.options import BuildOptions, WorkerOptions


@dataclass(frozen=True)
class Bisect:
    """Each field is named as its flag."""

    # Two releases or commits, the older first, or a list of releases.
    revisions: Sequence[str] = ()
    selection: Selection = field(default_factory=Selection)
    # Supplies the revisions, kernel and device that are not given, and gets the result as a note.
    alert: str | None = None
    # A statistic of the code, to bisect on in place of time.
    codegen: str | None = None
    target: str | None = None
    device: str | None = None
    gpus: str | None = None
    clock: str | None = None
    find_links: Sequence[str] = ()
    repo: Path | None = None
    build_command: str | None = None
    build_timeout: float = 4 * 3600
    fewest_builds: bool = False
    timeout: float = 300
    restart: bool = False

    @property
    def names_machine(self) -> bool:
        return bool(self.target or self.device or self.gpus)


def bisect(request: Bisect, context: Context) -> BisectResult:
    """The same request again resumes one that did not finish."""
    if request.codegen and request.codegen not in STATISTICS:
        raise unknown("statistic", request.codegen, STATISTICS)
    if request.codegen and request.clock:
        raise InputError("--codegen times nothing, so leave --clock out.")
    about = BisectedAlert(request.alert, request.selection, context) if request.alert else None
    if about:
        request = _completed(request, about)
    if request.codegen and not request.names_machine:
        raise InputError("--codegen needs to know what to build for. Add --target gfx942, say.")
    line = _revisions(request, about, context)
    kernel, machine = _kernel_and_machine(request, about, context)
    _require_fit(kernel, machine.target, line)
    card = machine.cards[0] if machine.cards and not request.codegen else None
    if about and card and card.device != about.alert.device:
        context.say(f"The alert is from {about.alert.device}, and this is {card.device}.")
    context.say(f"Bisecting {kernel} for {machine.target} over {len(line.names):,} {line.noun}s.")

    question, pass_env = card and (card.device, machine.clock), machine.toolchains.pass_env
    session = Bisection(
        line, kernel, machine.target, question, machine.timeout, context.say, pass_env
    )
    with session:
        if request.restart:
            session.finish()
        session.resume()
        if about and not request.revisions:
            about.require_same_ends(session)
        if card:
            result = _bisect_time(session, card, machine.clock, request, context)
        else:
            result = bisect_statistic(session, request.codegen)
        if about:
            note = f"Bisected on {card.device if card else machine.target}. {summarize(result)}"
            try:
                about.add_note(note)
            except KernwatchError:
                context.say(note)
                raise
        session.finish()
    return result


def _bisect_time(
    session: Bisection, card: Card, clock: str | None, request: Bisect, context: Context
) -> BisectResult:
    min_change = smallest_change(card, context.settings.alerts.min_change)
    with Interleaver(
        card, request.timeout, clock=clock, pass_env=session.pass_env, say=context.say
    ) as timer:
        return TimeBisection(session, timer, min_change).run(fewest_builds=request.fewest_builds)


def _completed(request: Bisect, about: BisectedAlert) -> Bisect:
    """With the alert's statistic and machine, where the request names none."""
    _require_code(about.kernel)
    if not (request.codegen or request.device or request.gpus or request.clock):
        request = replace(request, codegen=about.statistic)
    if request.names_machine:
        return request
    target, device = about.where(only_build=bool(request.codegen))
    return replace(request, target=target, device=device)


def _revisions(request: Bisect, about: BisectedAlert | None, context: Context) -> Revisions:
    given, command = request.revisions, request.build_command
    repo = request.repo or (context.settings.checkout if command else None)
    if bool(repo) != bool(command):
        raise InputError("--repo DIR and --build-command COMMAND go together. Give both.")
    if repo and command:
        ends = given or ([about.alert.base_commit, about.alert.commit] if about else [])
        if len(ends) != 2:
            raise InputError("Give two commits, the older first, or --alert ID.")
        return GitLine(repo, ends[0], ends[1], command, request.build_timeout)
    releases = Releases(request.find_links, context.say)
    if about and not given:
        return ReleaseLine(releases, about.releases())
    if len(given) < 2:
        raise InputError("Give two releases, as in `kernwatch bisect 3.1 3.9`, or --alert ID.")
    return ReleaseLine(releases, [parse_release(text) for text in given])


def _kernel_and_machine(
    request: Bisect, about: BisectedAlert | None, context: Context
) -> tuple[Kernel, Machine]:
    selection = request.selection
    backends = (about.kernel.backend,) if about else selection.backend or ("iree",)
    machine = choose_machine(
        WorkerOptions(timeout=request.timeout),
        context,
        target=request.target,
        backends=backends,
        device=request.device,
        gpus=request.gpus,
        clock=request.clock,
        series_clock=about.clock if about else None,
    )
    if about:
        return about.kernel, machine
    variants = selection.variant or (DEFAULT_VARIANT,)
    selection = replace(selection, backend=backends, variant=variants)
    kernels = plan_kernels(selection, BuildOptions(), machine).kernels
    if len(kernels) != 1:
        raise InputError(
            f"A bisection follows one kernel, and this selection has {len(kernels):,}. Name it "
            "with --problem ID; `kernwatch problems` lists the ids."
        )
    return kernels[0], machine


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
