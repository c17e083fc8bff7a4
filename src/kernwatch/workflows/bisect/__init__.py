"""Finding the release or commit that changed one kernel."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from kernwatch.errors import InputError, KernwatchError, unknown
from kernwatch.formats.kernel_files import read_spec
from kernwatch.model.device import Card
from kernwatch.model.kernel import DEFAULT_VARIANT, Kernel
from kernwatch.model.metric import TIME, metric_label
from kernwatch.model.selection import Selection
from kernwatch.ops.files import FileProblem
from kernwatch.runner.build.artifacts import spec_name
from kernwatch.runner.build.pool import has_source, why_unsupported
from kernwatch.runner.measure.interleave import Interleaver, smallest_change
from kernwatch.runner.releases import TOOLS, TORCH, Releases, parse_releases, tool_of
from kernwatch.runner.revision import IREE
from kernwatch.runner.site import Machine
from kernwatch.workflows.bisect.alert import NOTE_START, BisectedAlert
from kernwatch.workflows.bisect.own_files import content_of
from kernwatch.workflows.bisect.revisions import GitLine, ReleaseLine, Revisions
from kernwatch.workflows.bisect.search import BISECTABLE, TimeBisection, bisect_statistic
from kernwatch.workflows.bisect.state import Bisection, BisectResult, summarize
from kernwatch.workflows.context import Context
from kernwatch.workflows.jobs import additions_of, choose_machine, plan_kernels
from kernwatch.workflows.options import BuildOptions, WorkerOptions
from kernwatch.workflows.own_kernels import selected_backends

_NEEDS_COMMAND = (
    "--repo DIR needs --build-command COMMAND, unless both commits have the kernel's own file or "
    "tuning spec. --kernels FILE and --spec FILE say where those are."
)


@dataclass(frozen=True)
class Bisect:
    """Each field is named as its flag."""

    # Two releases or commits, the older first, or a list of releases.
    revisions: Sequence[str] | None = None
    selection: Selection = field(default_factory=Selection)
    # Supplies the revisions, kernel and device that are not given, and gets the result as a note.
    alert: str | None = None
    # A statistic of the code, to bisect on in place of time.
    codegen: str | None = None
    # Each is FILE or NAME=FILE, and joins the settings' tuning specs.
    spec: list[str] | None = None
    target: str | None = None
    device: str | None = None
    gpus: str | None = None
    clock: str | None = None
    find_links: Sequence[str] | None = None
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
    if request.codegen and request.codegen not in BISECTABLE:
        raise unknown("statistic", request.codegen, BISECTABLE)
    if request.codegen and request.clock:
        raise InputError("--codegen times nothing, so leave --clock out.")
    from_alert = BisectedAlert(request.alert, request.selection, context) if request.alert else None
    if from_alert:
        request = _completed(request, from_alert)
    if request.codegen and not request.names_machine:
        raise InputError("--codegen needs to know what to build for. Add --target gfx942, say.")
    line = _revisions(request, from_alert, context)
    kernel, machine = _kernel_and_machine(request, from_alert, line.tool or IREE, context)
    _require_bisectable(kernel, request, machine.target, line)
    if isinstance(line, GitLine):
        _follow_own_files(line, kernel, machine, context)
    elif from_alert and from_alert.was_edited:
        context.say("Its file or tuning spec was edited too. Every release gets the same one.")
    card = machine.cards[0] if machine.cards and not request.codegen else None
    if from_alert and card and card.device != from_alert.alert.device:
        context.say(f"The alert is from {from_alert.alert.device}, and this is {card.device}.")
    context.say(f"Bisecting {kernel} for {machine.target} over {len(line.names):,} {line.noun}s.")

    setup = card and (card.device, machine.clock), content_of(kernel)
    pass_env = machine.toolchains.pass_env
    session = Bisection(line, kernel, machine.target, setup, machine.timeout, context.say, pass_env)
    with session:
        if request.restart:
            session.finish()
        session.resume()
        if from_alert and not request.revisions and line.tool in (None, IREE):
            from_alert.require_same_ends(session)
        if card:
            result = _bisect_time(session, card, machine.clock, request, context)
        else:
            result = bisect_statistic(session, request.codegen)
        if from_alert:
            from_alert.require_edit_followed(result)
            note = f"{NOTE_START} {card.device if card else machine.target}. {summarize(result)}"
            try:
                from_alert.narrow(result)
                from_alert.add_note(note)
            except KernwatchError:
                context.say(note)
                raise
        session.finish()
    return result


def _bisect_time(
    session: Bisection, card: Card, clock: str | None, request: Bisect, context: Context
) -> BisectResult:
    kernel = session.kernel
    wanted = context.settings.alerts.min_change_of(kernel.problem.id, kernel.backend)
    min_change = smallest_change(card, wanted)
    with Interleaver(
        card, request.timeout, clock=clock, pass_env=session.pass_env, say=context.say
    ) as timer:
        return TimeBisection(session, timer, min_change).run(fewest_builds=request.fewest_builds)


def _completed(request: Bisect, from_alert: BisectedAlert) -> Bisect:
    """With the alert's statistic and machine, where the request names none."""
    alert, backend = from_alert.alert, from_alert.key.backend
    if not from_alert.is_file and (request.build_command or tool_of(backend) != TORCH):
        _require_code(backend)
    is_of_time = alert.metric == TIME.name
    if not (request.codegen or (is_of_time and (request.device or request.gpus or request.clock))):
        request = replace(request, codegen=from_alert.statistic)
    if not (is_of_time or request.codegen):
        raise InputError(
            f"The alert {alert.id} is about {metric_label(alert.metric)}, which a bisection cannot "
            "follow. --codegen code_hash finds where the kernel's code changed."
        )
    if request.names_machine:
        return request
    target, device = from_alert.where(only_build=bool(request.codegen))
    return replace(request, target=target, device=device)


def _revisions(request: Bisect, from_alert: BisectedAlert | None, context: Context) -> Revisions:
    given, command, settings = request.revisions or (), request.build_command, context.settings
    was_edited = from_alert and from_alert.was_edited and not given
    repo = request.repo or (settings.checkout if command or was_edited else None)
    if command and not repo:
        raise InputError("--build-command COMMAND needs --repo DIR. Give both.")
    if repo:
        own_files = request.selection.kernels, request.spec, settings.kernels, settings.specs
        if not (command or from_alert or any(own_files)):
            raise InputError(_NEEDS_COMMAND)
        ends = given or (
            [from_alert.alert.base_commit, from_alert.alert.commit] if from_alert else []
        )
        if len(ends) != 2:
            raise InputError("Give two commits, the older first, or --alert ID.")
        return GitLine(repo, ends[0], ends[1], command, request.build_timeout)
    releases = Releases(request.find_links or (), context.say)
    if from_alert and not given:
        return ReleaseLine(releases, from_alert.releases())
    if len(given) < 2:
        raise InputError("Give two releases, as in `kernwatch bisect 3.1 3.9`, or --alert ID.")
    return ReleaseLine(releases, parse_releases(given, _backends(request, from_alert, context)))


def _backends(
    request: Bisect, from_alert: BisectedAlert | None, context: Context
) -> tuple[str, ...]:
    if from_alert:
        return (from_alert.key.backend,)
    return selected_backends(request.selection, context.settings.kernels)


def _kernel_and_machine(
    request: Bisect, from_alert: BisectedAlert | None, tool: str, context: Context
) -> tuple[Kernel, Machine]:
    backends = _backends(request, from_alert, context) or (tool,)
    machine = choose_machine(
        WorkerOptions(timeout=request.timeout),
        context,
        target=request.target,
        backends=backends,
        device=request.device,
        gpus=request.gpus,
        clock=request.clock,
        series_clock=from_alert.clock if from_alert else None,
    )
    if from_alert:
        return _kernel_of_alert(request, from_alert, machine, context), machine
    specs = tuple(f"spec={read_spec(text).name}" for text in request.spec or ())
    variants = request.selection.variant or specs or (DEFAULT_VARIANT,)
    selection = replace(request.selection, backend=backends, variant=variants)
    return _only_kernel(selection, request, machine, context), machine


def _kernel_of_alert(
    request: Bisect, from_alert: BisectedAlert, machine: Machine, context: Context
) -> Kernel:
    """A file or spec that the request names wins over the stored build's."""
    key, files, settings = from_alert.key, request.selection.kernels, context.settings
    stored, spec = from_alert.stored_kernel(), spec_name(key.variant)
    if stored and not (files or request.spec):
        return stored
    selection = Selection(problem=(key.problem,), backend=(key.backend,), variant=(key.variant,))
    lacks_file = from_alert.is_file and not (
        files or selected_backends(replace(selection, backend=()), settings.kernels)
    )
    lacks_spec = spec and not (request.spec or settings.specs)
    if wanted := ["--kernels FILE"] * lacks_file + [f"--spec {spec}=FILE"] * bool(lacks_spec):
        why = "Name each of its files" if stored else "This machine's cache lacks its build"
        raise InputError(f"Cannot bisect {key}. {why}: give {' and '.join(wanted)}.")
    return _only_kernel(replace(selection, kernels=files), request, machine, context)


def _only_kernel(
    selection: Selection, request: Bisect, machine: Machine, context: Context
) -> Kernel:
    building = BuildOptions(spec=request.spec)
    additions = additions_of(context, building, machine.timeout)
    kernels = plan_kernels(selection, building, machine, additions).kernels
    if len(kernels) != 1:
        raise InputError(
            f"A bisection follows one kernel, and this selection has {len(kernels):,}. Name it "
            "with --problem ID; `kernwatch problems` lists the ids."
        )
    return kernels[0]


def _follow_own_files(line: GitLine, kernel: Kernel, machine: Machine, context: Context) -> None:
    followed = line.follow(kernel, machine.toolchains.ensure(kernel.backend))
    if followed:
        context.say(f"Each commit gives its own {' and '.join(map(str, followed))}.")
    elif not line.installs:
        raise InputError(_NEEDS_COMMAND)


def _require_code(backend: str) -> None:
    if not has_source(backend):
        raise InputError(f"{backend} compiles nothing, so it has no code to bisect.")


def _require_bisectable(kernel: Kernel, request: Bisect, target: str, line: Revisions) -> None:
    problem = kernel.problem
    if isinstance(problem, FileProblem) and problem.fault:
        raise InputError(f"Cannot bisect {problem.fault}")
    if reason := why_unsupported(kernel, target):
        raise InputError(f"Cannot bisect {kernel}: {reason}. Choose another kernel or target.")
    if line.tool and line.tool != tool_of(kernel.backend):
        raise InputError(
            f"These releases are {TOOLS[line.tool].title}'s. Give --backend {line.tool}, or for "
            f"{kernel.backend} give --repo DIR and --build-command."
        )
    if line.tool != TORCH and not isinstance(problem, FileProblem):
        _require_code(kernel.backend)
    if (request.codegen or request.target) and not has_source(kernel.backend):
        raise InputError(
            f"{kernel.backend} has nothing to build, so it is bisected by time. Leave out --target "
            "and --codegen."
        )
