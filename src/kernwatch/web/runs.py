"""The parts of the Runs page."""

import pandas as pd
from markupsafe import Markup

from kernwatch.errors import InputError, unknown
from kernwatch.history.results import RunDetail, run_detail
from kernwatch.history.runs import find_runs, in_scope, is_latest
from kernwatch.model.labels import format_labels
from kernwatch.model.metric import count_of, format_bytes, format_duration
from kernwatch.model.run import DIRTY
from kernwatch.ops import sort_ops
from kernwatch.report.style import STATUS_NAMES, implementation, op_name
from kernwatch.web import controls
from kernwatch.web.headline import headline
from kernwatch.web.markup import facts, joined, link, muted, notice, section, show, tag
from kernwatch.web.tables import (
    BACKEND,
    PROBLEM,
    Column,
    Row,
    age,
    commit_link,
    download,
    moment,
    number,
    sha,
    table,
    text,
    time_column,
)
from kernwatch.web.view import View
from kernwatch.workflows.amend import with_amendments
from kernwatch.workflows.maintain import list_hidden

_MOST_REASONS = 30
_MOST_NAMED = 12
_ORDERS = {
    "git": "git ancestry",
    "date": "the date given",
    "wheel": "the date in the wheel's version",
    "measured": "when it was first measured",
}


def _listed(view: View) -> pd.DataFrame:
    """The newest first."""
    commit = view.get("commit")
    runs = view.runs
    if commit:
        runs = view.find(runs, commit) if is_latest(commit) else find_runs(runs, commit)
    # As they are stored; what a branch inherits is listed only by its commit.
    runs = view.all_runs.loc[runs.index] if commit else in_scope(view.all_runs, view.scope)
    return runs.sort_values(["date", "run_key"], ascending=False)


def chosen(view: View) -> pd.Series:
    runs, wanted = _listed(view), view.get("run")
    if wanted and (runs := view.all_runs[view.all_runs["run"] == wanted]).empty:
        if wanted in set(view.query(list_hidden, view.scope)["run"]):
            raise InputError(f"The run {wanted} is hidden; `kernwatch unhide` brings it back.")
        raise unknown("run", wanted, view.all_runs["run"])
    view.pins["run"] = runs["run"].iloc[0]
    return runs.iloc[0]


def _detail(view: View, run: pd.Series) -> RunDetail:
    return view.query(run_detail, int(run["run_key"]))


def summary(view: View, run: pd.Series) -> None:
    if run["kind"] == "built":
        done = f"{count_of(int(run['kernels']), 'kernel')} tried for {run['target']}"
    else:
        planned = int(max(run["planned"], run["kernels"]))
        done = f"{run['ok']:,} of {count_of(planned, 'kernel')} timed"
    failed = f"{run['failed']:,} failed" if run["failed"] else "none failed"
    partial = (
        f"Partial run, stopped after {run['kernels']:,}: " if run["state"] == "partial" else ""
    )
    headline(
        view, f"{partial}{done}, {failed}", f"Run {run['run']}", run["device"], age(run["date"])
    )


def listing(view: View) -> None:
    def when(row: Row) -> object:
        words = moment(row["date"])
        if row["run"] == view.pins["run"]:
            return tag("b", words, " ◂")
        return link(words, view.here(run=row["run"]))

    if view.get("commit") or view.all_runs[["project", "branch", "device"]].nunique().max() > 1:
        with controls.bar():
            controls.choose_scope(view, clears=["run", "commit"])
            if view.get("commit"):
                controls.choose_commit(view, view.runs, blank="All", clears=["run"])
    runs = _listed(view)
    seconds = (runs["finished"] - runs["started"]).dt.total_seconds()
    columns = [
        Column("Run", when, ("date", "run")),
        Column("Commit", lambda row: sha(row["commit"]), ("position", "commit", "project")),
        *([text("Project", "project")] if runs["project"].nunique() > 1 else []),
        text("Branch", "branch"),
        text("Device", "device"),
        Column("State", _state, ("state", "kind")),
        number("Kernels", "kernels"),
        number("Timed", "ok"),
        number("Failed", "failed"),
        number("Took", "seconds", format_duration),
    ]
    # Imports and builds are stored in one go, so their start and end say nothing.
    rows = runs.assign(
        seconds=seconds.where(runs["kind"] == "measured"),
        ok=runs["ok"].astype("Int64").mask(runs["kind"] == "built"),
    )
    table(view, "runs", rows, columns, first=8)
    if len(hidden := view.query(list_hidden, view.scope)):
        notice(
            f"{count_of(len(hidden), 'run')} {'is' if len(hidden) == 1 else 'are'} hidden, and on ",
            "no page. See which and why with ",
            tag("code", "kernwatch runs --hidden"),
            ".",
        )


def _state(row: Row) -> object:
    if row["state"] == "partial":
        return tag("span", "◐ Partial", css="kw-slower")
    return {"built": "Built only", "imported": "Imported"}.get(row["kind"], "Complete")


def setup(view: View, run: pd.Series) -> None:
    detail = _detail(view, run)
    cards = [
        joined(
            [
                card["reported_name"] or card["device"],
                card["target"],
                card["compute_units"] and count_of(card["compute_units"], "compute unit"),
                card["memory_bytes"] and format_bytes(card["memory_bytes"]),
                card["uuid"],
            ]
        )
        for card in detail.cards
    ]
    versions = {
        f"Versions for {backend}": joined(
            f"{name} {value[:12] if name.endswith('commit') else value}"
            for name, value in own.items()
        )
        for backend, own in detail.versions.items()
    }
    (was,) = view.query(with_amendments, run.to_frame().T)["amended_from"]
    order = muted(f", placed in history by {_ORDERS[run['order_source']]}")
    commit = commit_link(view, run["project"], run["commit"]) + order
    if run["branch"].endswith(DIRTY):
        commit = run["commit"][:8] + muted(", a made-up SHA, in no branch's history")
    section("Setup")
    facts(
        {
            "Commit": f"{run['project']} " + commit,
            "Amended from": format_labels(was),
            "Host": run["host"] if pd.notna(run["host"]) else None,
            "Hardware": joined(cards, Markup("<br>")),
            "Driver": joined(detail.drivers),
            "Clock": joined(detail.clocks),
            **versions,
            "From": joined((tag("code", origin) for origin in detail.origins), Markup("<br>")),
        }
    )


def canaries(view: View, run: pd.Series) -> None:
    detail = _detail(view, run)
    if detail.canary_names:
        section("Canaries", "Kernels whose code never changes. If they moved, the machine did.")
        columns = [
            *([text("Card", "card")] if detail.canaries["card"].nunique() > 1 else []),
            Column(
                "When",
                lambda row: f"{row['phase'].capitalize()}, {moment(row['time'])}",
                ("time", "phase"),
            ),
            *(time_column(name.capitalize(), f"{name}_us") for name in detail.canary_names),
        ]
        table(view, "canaries", detail.canaries, columns)


def troubles(view: View, run: pd.Series) -> None:
    """Kernels without a usable time, grouped by their reason."""
    if (rows := _detail(view, run).troubles).empty:
        return
    rows = view.with_kernel_links(rows, device=run["device"], commit=run["run"])
    groups = [own for _, own in rows.groupby(["status", "backend", "pattern"], sort=False)]
    groups.sort(key=lambda own: (not own["failed"].iloc[0], -len(own)))
    section("Failures and skips", f"{count_of(len(rows), 'kernel')}, by reason.")
    show(*map(_reason, groups[:_MOST_REASONS]))
    rest = len(groups) - _MOST_REASONS
    columns = [PROBLEM, BACKEND, text("Status", "status"), text("Reason", "reason")]
    remark = muted(f"{count_of(rest, 'more reason')} in the CSV") if rest > 0 else None
    download("failures", rows, columns, remark)


def _reason(rows: pd.DataFrame) -> Markup:
    first = rows.iloc[0]
    status = tag(
        "span", STATUS_NAMES[first["status"]], css="kw-slower" if first["failed"] else None
    )
    ops = ", ".join(map(op_name, sort_ops(rows["op"])))
    count = f"{count_of(len(rows), 'kernel')} on {first['backend']} ({ops})"
    names = [
        link(row.problem + implementation("", row.variant), row.href)
        for row in rows.head(_MOST_NAMED).itertuples()
    ]
    more = len(rows) > _MOST_NAMED and muted(f"and {len(rows) - _MOST_NAMED:,} more")
    return tag(
        "details",
        tag(
            "summary",
            joined(
                [status, count, muted("such as " * (rows["reason"].nunique() > 1), first["reason"])]
            ),
        ),
        tag("p", joined([*names, more], ", ")),
        tag("pre", first["log"]) if pd.notna(first["log"]) else None,
    )
