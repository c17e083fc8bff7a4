"""Finding the release or commit that changed one kernel."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from kernwatch.alerts import listing
from kernwatch.errors import InputError, KernwatchError, unknown
from kernwatch.history.results import load_results
from kernwatch.history.runs import Scope, list_runs
from kernwatch.model.alert import TRIAGE_STATES
from kernwatch.model.device import Card
from kernwatch.model.kernel import DEFAULT_VARIANT, Kernel
from kernwatch.model.selection import Selection
from kernwatch.ops import parse_problem
from kernwatch.report.links import alert_url
from kernwatch.runner.build.pool import has_source, why_unsupported
from kernwatch.runner.measure.cards import visible_gpus
from kernwatch.runner.measure.interleave import Interleaver, smallest_change
from kernwatch.runner.releases import (
    TOOLS,
    TORCH,
    Release,
    Releases,
    parse_releases,
    release_of,
    tool_of,
)
from kernwatch.runner.revision import IREE
from kernwatch.runner.site import Machine
from kernwatch.workflows.bisect.revisions import GitLine, ReleaseLine, Revisions
from kernwatch.workflows.bisect.search import STATISTICS, TimeBisection, bisect_statistic
from kernwatch.workflows.bisect.state import Bisection, BisectResult, summarize
from kernwatch.workflows.context import Context
from kernwatch.workflows.jobs import choose_machine, plan_kernels
from kernwatch.workflows.options import BuildOptions, WorkerOptions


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


class BisectedAlert:
    """An alert, and its worst kernel in the selection."""

    def __init__(self, alert_id: str, selection: Selection, context: Context) -> None:
        store, settings = context.open_store(), context.settings
        store.require_writable()
        self._store, self._context = store, context
        self.alert = listing.get_alert(store, alert_id, settings=settings)
        row = listing.selected_kernels(store, self.alert, selection, settings=settings).iloc[0]
        self.kernel = Kernel(parse_problem(row.problem), row.backend, row.variant)
        self.clock = row.clock if isinstance(row.clock, str) else None
        # What a codegen alert is about. Other statistics may have moved at other revisions.
        self.statistic = row.worse_code if isinstance(row.worse_code, str) else None
        runs = list_runs(store, Scope())
        self._runs = [runs[runs["run"] == run] for run in (self.alert.base_run, self.alert.run)]

    def where(self, *, only_build: bool) -> tuple[str | None, str | None]:
        """The `--target` and the `--device` that the alert's run stands for."""
        run = self._runs[1].iloc[0]
        target = run.target if isinstance(run.target, str) else None
        statuses = self._results(0, "status") + self._results(1, "status")
        if only_build or run.kind == "built" or "build_failed" in statuses:
            return target, None
        if target == "cpu":
            return None, "cpu"
        visible_gpus(
            self._context.settings.passed_names,
            f"The alert is about {self.alert.device}: bisect it there, or add --codegen STAT to "
            "follow its code, which needs no GPU.",
        )
        return None, "gpu"

    def releases(self) -> list[Release]:
        """Those that built the alert's two sides."""
        backend = self.kernel.backend
        texts = (text for side in (0, 1) for text in self._results(side, "toolchain")[:1])
        found = [release for text in texts if (release := release_of(json.loads(text), backend))]
        if len(set(found)) != 2:
            raise InputError(
                f"The alert {self.alert.id} does not lie between two "
                f"{TOOLS[tool_of(backend) or IREE].title} releases. Give --repo DIR and "
                "--build-command, or name the releases."
            )
        if found[0] > found[1]:
            raise InputError(
                f"The alert {self.alert.id} goes back from {found[0].title} to {found[1]}. Name "
                f"the releases, the oldest first: --alert {self.alert.id} {found[1]} {found[0]}."
            )
        return found

    def require_same_ends(self, session: Bisection) -> None:
        """Only IREE's releases name their commits."""
        for place, wanted in ((0, self.alert.base_commit), (session.last, self.alert.commit)):
            name = session.line.names[place]
            commit = session.line.commit(name, session.build(place).entry)
            if commit and not commit.startswith(wanted):
                raise InputError(
                    f"The alert is about the commit {wanted[:12]}, and IREE {name} is "
                    f"{commit[:12]}. Give --repo DIR and --build-command."
                )

    def add_note(self, note: str) -> None:
        """The alert's state and link stay as they are."""
        store, settings = self._store, self._context.settings
        alert = listing.get_alert(store, self.alert.id, settings=settings)
        history = listing.triage_history(store, alert, settings=settings)
        state = alert.state if alert.state in TRIAGE_STATES else "open"
        link = history[-1].link if history else ""
        listing.add_decision(store, alert, state, note[: listing.MAX_NOTE], link, settings=settings)
        self._context.say(f"Wrote the result on the alert: {alert_url(alert, settings=settings)}")

    def _results(self, side: int, column: str) -> list[str]:
        kernel = self.kernel
        selection = Selection(problem=(kernel.problem.id,), backend=(kernel.backend,))
        rows = load_results(self._store, self._runs[side], selection)
        return list(rows.loc[rows["variant"] == kernel.variant, column])


def bisect(request: Bisect, context: Context) -> BisectResult:
    """The same request again resumes one that did not finish."""
    if request.codegen and request.codegen not in STATISTICS:
        raise unknown("statistic", request.codegen, STATISTICS)
    if request.codegen and request.clock:
        raise InputError("--codegen times nothing, so leave --clock out.")
    from_alert = BisectedAlert(request.alert, request.selection, context) if request.alert else None
    if from_alert:
        request = _completed(request, from_alert)
    if request.codegen and not request.names_machine:
        raise InputError("--codegen needs to know what to build for. Add --target gfx942, say.")
    line = _revisions(request, from_alert, context)
    if line.tool == TORCH and (request.codegen or request.target):
        raise InputError(
            "torch has nothing to build, so its releases are bisected by time. Leave out --target "
            "and --codegen."
        )
    kernel, machine = _kernel_and_machine(request, from_alert, line.tool or IREE, context)
    _require_bisectable(kernel, machine.target, line)
    card = machine.cards[0] if machine.cards and not request.codegen else None
    if from_alert and card and card.device != from_alert.alert.device:
        context.say(f"The alert is from {from_alert.alert.device}, and this is {card.device}.")
    context.say(f"Bisecting {kernel} for {machine.target} over {len(line.names):,} {line.noun}s.")

    setup, pass_env = card and (card.device, machine.clock), machine.toolchains.pass_env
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
            note = f"Bisected on {card.device if card else machine.target}. {summarize(result)}"
            try:
                from_alert.add_note(note)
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


def _completed(request: Bisect, from_alert: BisectedAlert) -> Bisect:
    """With the alert's statistic and machine, where the request names none."""
    if request.build_command or tool_of(from_alert.kernel.backend) != TORCH:
        _require_code(from_alert.kernel)
    if not (request.codegen or request.device or request.gpus or request.clock):
        request = replace(request, codegen=from_alert.statistic)
    if request.names_machine:
        return request
    target, device = from_alert.where(only_build=bool(request.codegen))
    return replace(request, target=target, device=device)


def _revisions(request: Bisect, from_alert: BisectedAlert | None, context: Context) -> Revisions:
    given, command = request.revisions or (), request.build_command
    repo = request.repo or (context.settings.checkout if command else None)
    if bool(repo) != bool(command):
        raise InputError("--repo DIR and --build-command COMMAND go together. Give both.")
    if repo and command:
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
    backends = [from_alert.kernel.backend] if from_alert else request.selection.backend
    return ReleaseLine(releases, parse_releases(given, backends))


def _kernel_and_machine(
    request: Bisect, from_alert: BisectedAlert | None, tool: str, context: Context
) -> tuple[Kernel, Machine]:
    selection = request.selection
    backends = (from_alert.kernel.backend,) if from_alert else selection.backend or (tool,)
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
        return from_alert.kernel, machine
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


def _require_bisectable(kernel: Kernel, target: str, line: Revisions) -> None:
    if reason := why_unsupported(kernel, target):
        raise InputError(f"Cannot bisect {kernel}: {reason}. Choose another kernel or target.")
    if line.tool != TORCH:
        _require_code(kernel)
    if line.tool and line.tool != tool_of(kernel.backend):
        raise InputError(
            f"These releases are {TOOLS[line.tool].title}'s. Give --backend {line.tool}, or for "
            f"{kernel.backend} give --repo DIR and --build-command."
        )
