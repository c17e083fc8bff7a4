"""What an alert says to bisect, and writing the result on it."""

import json

from kernwatch.alerts import listing
from kernwatch.errors import InputError
from kernwatch.history.results import load_results
from kernwatch.history.runs import Scope, list_runs
from kernwatch.model.alert import TRIAGE_STATES
from kernwatch.model.kernel import Kernel
from kernwatch.model.selection import Selection
from kernwatch.ops import parse_problem
from kernwatch.report.links import alert_url
from kernwatch.runner.measure.cards import visible_gpus
from kernwatch.runner.releases import Release, release_of
from kernwatch.workflows.bisect.state import Bisection
from kernwatch.workflows.context import Context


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
        texts = (text for side in (0, 1) for text in self._results(side, "toolchain")[:1])
        found = [release for text in texts if (release := release_of(json.loads(text)))]
        if len(set(found)) != 2:
            raise InputError(
                f"The alert {self.alert.id} does not lie between two IREE releases. Give --repo "
                "DIR and --build-command, or name the releases."
            )
        if found[0] > found[1]:
            raise InputError(
                f"The alert {self.alert.id} goes back from IREE {found[0]} to {found[1]}. Name "
                f"the releases, the oldest first: --alert {self.alert.id} {found[1]} {found[0]}."
            )
        return found

    def require_same_ends(self, session: Bisection) -> None:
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
        listing.set_triage(
            store, alert.id, state, note[: listing.MAX_NOTE], link, settings=settings
        )
        self._context.say(f"Wrote the result on the alert: {alert_url(alert, settings=settings)}")

    def _results(self, side: int, column: str) -> list[str]:
        kernel = self.kernel
        selection = Selection(problem=(kernel.problem.id,), backend=(kernel.backend,))
        rows = load_results(self._store, self._runs[side], selection)
        return list(rows.loc[rows["variant"] == kernel.variant, column])
