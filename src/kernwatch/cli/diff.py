"""`kernwatch diff`"""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from kernwatch.cli.options import Reading, Selecting
from kernwatch.cli.output import printable, say
from kernwatch.errors import InputError, JobError
from kernwatch.model.kernel import Kernel
from kernwatch.model.selection import Selection
from kernwatch.ops import parse_problem

if TYPE_CHECKING:
    from kernwatch.history.code import CodeChange
    from kernwatch.history.runs import Scope
    from kernwatch.store.database import Store


def diff(
    first: Annotated[
        str, Argument(metavar="ALERT|BASE", help="An alert's id; or a commit, a run or latest~N.")
    ],
    selecting: Selecting,
    reading: Reading,
    head: Annotated[str | None, Argument(metavar="[HEAD]", help="The other commit.")] = None,
    bundle: Annotated[
        Path | None,
        Option(metavar="FILE", help="Write a zip to attach to a compiler bug, and print no diff."),
    ] = None,
) -> None:
    """Show how a kernel's assembly changed: in an alert, or between two commits.

    It takes the worst kernel that the selection admits.
    """
    from kernwatch.workflows.diff import Builds

    (store, scope), selection = reading.open(), selecting.parse()
    if head is None:
        change = _of_alert(store, first, selection)
    else:
        change = _of_commits(store, scope, selection, first, head)
    builds = Builds.find(change.base, change.head)
    old, new = change.base.result, change.head.result
    what = change.explanation or new.reason or old.reason or "the code is the same"
    say(f"{new.key}, {change.base.commit[:8]} → {change.head.commit[:8]}: {what}.")
    if builds.gone:
        sentence, commands = builds.how_to_restore()
        raise JobError("\n  ".join([sentence, *commands]))
    if bundle:
        bundle.parent.mkdir(parents=True, exist_ok=True)
        bundle.write_bytes(builds.bundle(change.explanation))
        say(f"Wrote {bundle}.")
    elif (text := builds.diff()) is None:
        say("One side has no assembly, so there is no diff; --bundle has its source and its log.")
    else:
        print(printable(text), end="")


def _of_alert(store: "Store", alert_id: str, selection: Selection) -> "CodeChange":
    from kernwatch.alerts.listing import get_alert, selected_kernels
    from kernwatch.history.code import alert_change

    alert = get_alert(store, alert_id)
    return alert_change(store, alert, selected_kernels(store, alert, selection).iloc[0])


def _of_commits(
    store: "Store", scope: "Scope", selection: Selection, base: str, head: str
) -> "CodeChange":
    from kernwatch.history.baselines import match_runs
    from kernwatch.history.code import run_change
    from kernwatch.history.compare import compare_commits

    comparison = compare_commits(store, scope, selection, base, head)
    rows = comparison.rows[~comparison.rows["verdict"].isin(("added", "removed"))]
    if rows.empty:
        raise InputError(f"No selected kernel is on both sides. {comparison.verdict}")
    differ = rows[(rows["code"] == "changed") | rows["verdict"].isin(("broken", "fixed"))]
    row = (differ if len(differ) else rows).iloc[0]
    if len(differ) > 1:
        say(f"The code of {len(differ):,} kernels changed; --problem chooses another.")
    kernel = Kernel(parse_problem(row.problem), row.backend, row.variant)
    changes = (
        run_change(store, match.base, match.head, kernel)
        for match in match_runs(store, scope, base, head).matches
        if match.head["device"].iloc[0] == row.device
    )
    return next(change for change in changes if change)
