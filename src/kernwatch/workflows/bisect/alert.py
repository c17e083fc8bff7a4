"""What a bisection takes from an alert, and writes back on it."""

import json
from dataclasses import replace
from pathlib import Path

from kernwatch import git
from kernwatch.alerts import listing
from kernwatch.alerts.suspects import MAX_SUSPECTS
from kernwatch.errors import InputError
from kernwatch.formats.kernel_files import spec_name_of
from kernwatch.history.code import CodeChange, alert_change
from kernwatch.history.results import load_results
from kernwatch.history.runs import Scope, list_runs
from kernwatch.model.alert import TRIAGE_STATES, Bisected
from kernwatch.model.kernel import Kernel, KernelKey
from kernwatch.model.metric import BINARY_SIZE
from kernwatch.model.run import DEFAULT_PROJECT, same_commit
from kernwatch.model.selection import Selection
from kernwatch.ops import parse_problem
from kernwatch.report.links import alert_url
from kernwatch.runner.build.artifacts import find_artifacts, spec_name
from kernwatch.runner.checkout import Checkout
from kernwatch.runner.measure.cards import visible_gpus
from kernwatch.runner.releases import TOOLS, Release, release_of, tool_of
from kernwatch.runner.revision import IREE
from kernwatch.store.events import add_fact
from kernwatch.workflows.bisect.revisions import GitLine
from kernwatch.workflows.bisect.state import Bisection, BisectResult
from kernwatch.workflows.context import Context

NOTE_START = "Bisected on"


class BisectedAlert:
    """An alert, and its worst kernel in the selection."""

    def __init__(self, alert_id: str, selection: Selection, context: Context) -> None:
        store, settings = context.open_store(), context.settings
        store.require_writable()
        self._store, self._context = store, context
        self.alert = listing.get_alert(store, alert_id, settings=settings)
        row = listing.selected_kernels(store, self.alert, selection, settings=settings).iloc[0]
        self.key = KernelKey(row.problem, row.backend, row.variant)
        self.is_file = bool(row.record.file)
        # Only a user's file or tuning spec must be found again.
        self._change: CodeChange | None = None
        if self.is_file or spec_name(row.variant):
            self._change = alert_change(store, self.alert, row)
        self.clock = row.clock if isinstance(row.clock, str) else None
        # What a codegen alert is about. Other statistics may have moved at other revisions.
        self.statistic = row.worse_code if isinstance(row.worse_code, str) else None
        if self.alert.metric == BINARY_SIZE.name:
            self.statistic = BINARY_SIZE.name
        runs = list_runs(store, Scope())
        self._runs = [runs[runs["run"] == run] for run in (self.alert.base_run, self.alert.run)]

    @property
    def was_edited(self) -> bool:
        """Whether the kernel's file or tuning spec differs between the alert's sides."""
        change = self._change
        return bool(change and change.base.result.source_hash != change.head.result.source_hash)

    def stored_kernel(self) -> Kernel | None:
        """With the file and spec of the new side's build. None if the build cache lacks those."""
        key = self.key
        if self._change is None:
            return Kernel(parse_problem(key.problem), key.backend, key.variant)
        head = self._change.head
        kept = find_artifacts(head.result, str(head.target))
        problem = kept.problem if self.is_file else parse_problem(key.problem)
        if problem is None or (spec_name(key.variant) and kept.spec is None):
            return None
        spec = kept.spec
        paths = {spec_name_of(name): own for name, own in self._context.settings.specs.items()}
        if spec and (path := paths.get(spec.name)):
            spec = replace(spec, path=Path(path))  # Where a checkout has it.
        return Kernel(problem, key.backend, key.variant, spec=spec)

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
        backend = self.key.backend
        texts = (text for side in (0, 1) for text in self._results(side, "toolchain")[:1])
        found = [release for text in texts if (release := release_of(json.loads(text), backend))]
        if len(set(found)) != 2 and self.was_edited:
            raise InputError(
                f"The file or tuning spec of {self.key} was edited within the alert, as `kernwatch "
                f"diff {self.alert.id}` shows. Give --repo DIR, the checkout that holds it."
            )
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

    def require_edit_followed(self, result: BisectResult) -> None:
        """If both ends were built from one source, they say nothing of an edit between them."""
        session, alert = result.session, self.alert
        line, ends = session.line, (session.steps[at].entry for at in (0, session.last))
        if not (isinstance(line, GitLine) and self.was_edited) or result.blames:
            return
        commits = alert.base_commit, alert.commit
        is_spanned = all(any(same_commit(name, own) for name in line.names) for own in commits)
        if is_spanned and len({entry and entry.source_hash for entry in ends}) == 1:
            session.finish()
            spec = spec_name(self.key.variant)
            flags = ["--kernels FILE"] * self.is_file + [f"--spec {spec}=FILE"] * bool(spec)
            raise InputError(
                f"The file or tuning spec of {self.key} was edited within the alert, as `kernwatch "
                f"diff {alert.id}` shows, but that edit was not found in {line.repo}. If it is "
                f"committed there, say where with {' and '.join(flags)}."
            )

    def narrow(self, result: BisectResult) -> None:
        """Its suspects become the commits that are left, if those are its project's."""
        store, settings, session = self._store, self._context.settings, result.session
        line, (low, high) = session.line, result.places
        if not result.blames:
            return
        if isinstance(line, GitLine):
            if not Checkout(line.repo).find(self.alert.commit):
                return
            base, head, names = line.names[low], line.names[high], line.names[high:low:-1]
            log, count = git.describe_commits(line.repo, names[:MAX_SUSPECTS]), len(names)
        else:
            # Only IREE's releases name their commits.
            ends = [line.commit(line.names[at], session.steps[at].entry) for at in (low, high)]
            if line.tool != IREE or self.alert.project.lower() != DEFAULT_PROJECT or not all(ends):
                return
            (base, head), log, count = map(str, ends), [], 0
        alert = listing.get_alert(store, self.alert.id, settings=settings)
        anchor = listing.anchor_now(store, alert, settings=settings)
        add_fact(store, Bisected(alert.id, anchor.time, base, head, log, count), anchor)

    def add_note(self, note: str) -> None:
        """The alert's state and link stay as they are, and so do who decided it and why."""
        store, settings = self._store, self._context.settings
        alert = listing.get_alert(store, self.alert.id, settings=settings)
        history = listing.triage_history(store, alert, settings=settings)
        state = alert.state if alert.state in TRIAGE_STATES else "open"
        link = history[-1].link if history else ""
        decided = next((one for one in reversed(history) if one.state == state != "open"), None)
        reason, by = (decided.note, decided.by) if decided else ("", git.user_name())
        note = " ".join(filter(None, [reason.partition(NOTE_START)[0].strip(), note]))
        note = note[: listing.MAX_NOTE]
        listing.add_decision(store, alert, state, note, link, settings=settings, by=by)
        self._context.say(f"Wrote the result on the alert: {alert_url(alert, settings=settings)}")

    def _results(self, side: int, column: str) -> list[str]:
        kernel = self.key
        selection = Selection(problem=(kernel.problem,), backend=(kernel.backend,))
        rows = load_results(self._store, self._runs[side], selection)
        return list(rows.loc[rows["variant"] == kernel.variant, column])
