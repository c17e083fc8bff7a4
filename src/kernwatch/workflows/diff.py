"""Two builds of a kernel side by side: their assembly's diff, and a zip for a compiler bug."""

import difflib
import shutil
import subprocess
import tempfile
from dataclasses import dataclass, field, replace
from pathlib import Path

from kernwatch.alerts.listing import get_alert, selected_kernels
from kernwatch.alerts.wording import explain_change
from kernwatch.errors import InputError, JobError
from kernwatch.history.baselines import match_runs
from kernwatch.history.code import CodeChange, alert_change, run_change
from kernwatch.history.references import load_references
from kernwatch.history.runs import Scope
from kernwatch.model.kernel import KernelKey
from kernwatch.model.run import StoredResult
from kernwatch.model.selection import Selection
from kernwatch.ops.files import COPIES
from kernwatch.report.bundle import DiffSide, edited_files, make_bundle
from kernwatch.runner.build.artifacts import Artifacts, find_artifacts, rebuild_caveats
from kernwatch.runner.build.sample import sample_build
from kernwatch.runner.releases import TORCH
from kernwatch.store.database import Store
from kernwatch.workflows.compare import compare_commits
from kernwatch.workflows.context import Context

_SIDES = ("old", "new")


@dataclass(frozen=True)
class Builds:
    old: DiffSide
    new: DiffSide
    # What changed in the code's statistics.
    explanation: str | None
    # The path of a user's kernel file.
    file: str | None = None

    @classmethod
    def find(cls, change: CodeChange) -> "Builds":
        if not has_code(change):
            raise InputError(
                f"kernwatch has no code of {change.head.result.key} on both sides. A library has "
                "no binary, and neither has an imported time or a build that timed out."
            )
        old, new = (
            DiffSide(name, own, build_files(own, change.file))
            for name, own in zip(_SIDES, (change.base, change.head), strict=True)
        )
        return cls(old, new, explain_change(change), change.file)

    @property
    def summary(self) -> str:
        old, new = self.old.stored, self.new.stored
        what = self.explanation or new.result.reason or old.result.reason or "the code is the same"
        if not self.gone and (edited := edited_files(self.old, self.new)):
            what += f"; edited: {', '.join(name.removeprefix(f'{COPIES}/') for name in edited)}"
        return f"{new.result.key}, {old.commit[:8]} → {new.commit[:8]}: {what}."

    @property
    def gone(self) -> list[DiffSide]:
        return [side for side in (self.old, self.new) if side.files.source is None]

    def how_to_restore(self) -> tuple[str, list[str]]:
        """A sentence on what is `gone`, and the commands that bring it back."""
        names = " and the ".join(f"{s.name} build ({s.stored.commit[:8]})" for s in self.gone)
        sentences = [
            f"This machine's cache lacks the {names}: evicted, or made on another machine.",
            *rebuild_caveats((side.stored.result for side in self.gone), self.file),
            f"To build again{', which needs no GPU' * (self.new.stored.result.backend != TORCH)}:",
        ]
        return " ".join(sentences), list(dict.fromkeys(side.files.rebuild for side in self.gone))

    def diff(self) -> str | None:
        """Unified. None unless both sides have assembly, and empty if it is equal."""
        old, new = self.old, self.new
        if old.files.assembly is None or new.files.assembly is None:
            return None
        return _unified(
            {old.assembly_path: old.files.assembly, new.assembly_path: new.files.assembly}
        )

    def source_diff(self) -> str:
        """Of a user's kernel files and tuning specs."""
        return "".join(
            _unified(
                {
                    f"{side.name}/{name}": side.files.named_files.get(name, b"").decode(
                        errors="replace"
                    )
                    for side in (self.old, self.new)
                }
            )
            for name in edited_files(self.old, self.new)
        )

    def bundle(self) -> bytes:
        return make_bundle(self.old, self.new, self.explanation, self.diff(), self.source_diff())


@dataclass(frozen=True)
class Diff:
    # An alert's id; or, with a `head`, the base commit.
    first: str
    head: str | None = None
    scope: Scope = field(default_factory=Scope)
    selection: Selection = field(default_factory=Selection)
    # Where to write a zip for a compiler bug, in place of returning the diff.
    bundle: Path | None = None


def diff(request: Diff, context: Context) -> str | None:
    """The unified diff of the worst selected kernel's assembly, or else of its files."""
    store, settings = context.open_store(for_reading=True), context.settings
    if request.head is None:
        alert = get_alert(store, request.first, settings=settings)
        worst = selected_kernels(store, alert, request.selection, settings=settings).iloc[0]
        builds = Builds.find(alert_change(store, alert, worst))
        if worst.recovered:
            context.say("Each selected kernel of this alert has recovered since.")
    else:
        builds = Builds.find(_commits_change(store, request, request.head, context))
    context.say(builds.summary)
    if builds.gone:
        sentence, commands = builds.how_to_restore()
        raise JobError("\n  ".join([sentence, *commands]))
    if request.bundle:
        request.bundle.parent.mkdir(parents=True, exist_ok=True)
        request.bundle.write_bytes(builds.bundle())
        context.say(f"Wrote {request.bundle}.")
        return None
    if not (text := builds.diff() or builds.source_diff()) and builds.diff() is None:
        context.say(
            "One side has no assembly, so there is no diff; --bundle has its source and its log."
        )
    return text


def _commits_change(store: Store, request: Diff, head: str, context: Context) -> CodeChange:
    """Of the worst kernel in the selection whose code changed, if any did."""
    base, scope, selection = request.first, request.scope, request.selection
    comparison = compare_commits(store, scope, selection, base, head, settings=context.settings)
    rows = comparison.rows[~comparison.rows["verdict"].isin(("added", "removed"))]
    if rows.empty:
        raise InputError(f"No selected kernel is on both sides. {comparison.verdict}")
    differ = rows[(rows["code"] == "changed") | rows["verdict"].isin(("broken", "fixed"))]
    row = (differ if len(differ) else rows).iloc[0]
    if len(differ) > 1:
        context.say(f"The code of {len(differ):,} kernels changed; --problem chooses another.")
    kernel = KernelKey(row.problem, row.backend, row.variant)
    matches = match_runs(load_references(store, context.settings), scope, base, head).matches
    changes = (
        run_change(store, match.base, match.head, kernel)
        for match in matches
        if match.device == row.device
    )
    return next(change for change in changes if change)


def has_code(change: CodeChange) -> bool:
    """Whether kernwatch compiled both sides, or tried to."""
    return all(side.target and side.result.source_hash for side in (change.base, change.head))


def build_files(side: StoredResult, file: str | None = None) -> Artifacts:
    """From the build cache, or else from the sample."""
    files = find_artifacts(side.result, str(side.target), file=file)
    if files.folder or not (own := sample_build(side.result, str(side.target))):
        return files
    return replace(
        files, assembly=own.assembly, source=own.source, compile_command=own.compile_command
    )


def _unified(texts: dict[str, str]) -> str:
    """difflib can take minutes over a long listing, so it only stands in for a missing `diff`."""
    if shutil.which("diff") is None:
        (old_name, old), (new_name, new) = texts.items()
        lines = old.splitlines(keepends=True), new.splitlines(keepends=True)
        return "".join(difflib.unified_diff(*lines, old_name, new_name))
    with tempfile.TemporaryDirectory() as folder:
        for name, text in zip(_SIDES, texts.values(), strict=True):
            Path(folder, name).write_text(text, encoding="utf-8")
        command = ["diff", "-a", "-u", *(f"--label={label}" for label in texts), *_SIDES]
        return subprocess.run(command, cwd=folder, capture_output=True, encoding="utf-8").stdout
