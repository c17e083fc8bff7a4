"""The parts of the Overview page."""

from itertools import chain, zip_longest

import pandas as pd

from kernwatch.history.trends import Times, time_trends
from kernwatch.model.alert import Alert, shown_kind
from kernwatch.model.metric import TIME, count_of
from kernwatch.report.figures import MARKED_RATIO, heat_map
from kernwatch.report.roofline import about_peaks
from kernwatch.report.style import counted, op_name
from kernwatch.web import controls, roofline
from kernwatch.web.alerts import alert_table, load_alerts, no_alerts
from kernwatch.web.charts import chart, choose_window, load_trend_times, trend_charts
from kernwatch.web.headline import headline
from kernwatch.web.markup import Tile, cards, joined, link, muted, notice, section, show, tag
from kernwatch.web.tables import Row, age, commit_link, moment
from kernwatch.web.view import View, timed_runs

_FIRST_ALERTS = 6
_HEAT_NIGHTS = 30
_MOST_FAMILIES = 24


def history(view: View) -> pd.DataFrame:
    """The runs of one branch on all chosen devices, up to the link's commit or the latest."""
    last = view.find(view.runs, view.get("commit")).iloc[-1]
    if view.history.projects[last["project"]].fork(last["branch"]) and not view.scope.branch:
        view.narrow(branch=last["branch"])
    view.pins["commit"] = last["commit"]
    runs = view.runs[
        (view.runs["project"] == last["project"]) & (view.runs["branch"] == last["branch"])
    ]
    if newer := runs.loc[runs["position"] > last["position"], "commit"].nunique():
        notice(
            f"This is history up to {last['commit'][:8]}, with each alert's present state. ",
            link(
                f"Go on to the latest, {count_of(newer, 'commit')} later.", view.here(commit=None)
            ),
        )
    return runs[runs["position"] <= last["position"]]


def open_alerts(view: View, runs: pd.DataFrame) -> list[Alert]:
    """Other projects' alerts count too, so that the first screen hides none."""
    every, project = view.runs, runs["project"].iloc[-1]
    own = every[(every["project"] == project) & (every["branch"] == runs["branch"].iloc[-1])]
    later = set(own.loc[own["position"] > runs["position"].iloc[-1], "commit"])
    alerts = load_alerts(view)
    return [a for a in alerts if not (a.project == project and a.commit in later)]


def summary(view: View, runs: pd.DataFrame, alerts: list[Alert]) -> None:
    last = runs.iloc[-1]
    bad = [alert for alert in alerts if alert.kind != "improvement"]
    last_runs = runs.drop_duplicates("device", keep="last")
    failing = int(last_runs["failed"].sum())
    partial = ", ".join(last_runs.loc[last_runs["state"] == "partial", "device"])
    if bad:
        verdict = f"{counted(bad)} to look at"
    else:
        verdict = no_alerts(runs, f"No open regressions or {'new ' * bool(failing)}failures")
    headline(
        view,
        verdict,
        f"{last['project']} {last['branch']} at "
        + commit_link(view, last["project"], last["commit"]),
        f"{count_of(len(runs), 'run')} of {count_of(runs['commit'].nunique(), 'commit')}",
        tag("span", f"last run {age(runs['date'].max())}", css="kw-whole"),
        partial and tag("span", f"◐ Partial on {partial}", css="kw-slower"),
        failing and not bad and tag("span", f"{failing:,} failing", css="kw-slower"),
        len(alerts) > len(bad) and count_of(len(alerts) - len(bad), "improvement"),
        _fork(view, last),
        _narrowed(view),
        len(runs) > 1
        and link("What the last run changed", view.filtered("compare", head=last["commit"])),
    )


def _fork(view: View, last: pd.Series) -> object:
    if not (fork := view.history.projects[last["project"]].fork(last["branch"])):
        return None
    if not fork.commit:
        return "its fork is unknown, so it inherits no history"
    return f"with the history of {fork.parent} up to " + commit_link(
        view, last["project"], fork.commit
    )


def _narrowed(view: View) -> object:
    """The filters are further down, and the verdict must not pass for that of all kernels."""
    names = [name for key in view.selection.parameters() for name in view.parameters.get(key, [])]
    return names and tag("b", f"only {', '.join(names)}")


def freshness(view: View, runs: pd.DataFrame, alerts: list[Alert]) -> None:
    """Each device's last run: in three cards for one device, else in a card each."""
    overdue = {alert.device for alert in alerts if alert.kind == "stale"}
    own = runs[runs["branch"] == view.all_runs.loc[runs.index, "branch"]]
    by_date = (own if len(own) else runs).sort_values("date")
    by_date["planned"] = by_date[["planned", "kernels"]].max(axis=1)
    by_date["dropped"] = -by_date.groupby(["device", "kind"])["planned"].diff().fillna(0)
    # Those with times first, and of those the newest.
    last_runs = by_date.drop_duplicates("device", keep="last")[::-1]
    last_runs = last_runs.sort_values("kind", key=lambda kind: kind == "built", kind="stable")
    items = []
    for run in last_runs.to_dict("records"):
        when, done, failed = _about(view, run, run["device"] in overdue)
        if len(last_runs) == 1:
            items += [when, done, failed]
        else:
            facts = [f"{done.value} {done.label}".lower(), done.remark, failed.remark]
            items.append(when._replace(remark=joined(facts)))
    cards(items)


def _about(view: View, run: Row, overdue: bool) -> tuple[Tile, Tile, Tile]:
    when = tag("span", f"● Overdue: {age(run['date'])}", css="kw-slower") if overdue else None
    label, done = ("Tried", run["kernels"]) if run["kind"] == "built" else ("Timed", run["ok"])
    why = f"why {run['failed']:,} failed" if run["failed"] else "the run"
    return (
        Tile(f"Last run on {run['device']}", when or age(run["date"]), moment(run["date"])),
        Tile(label, f"{done:,} of {run['planned']:,}", _completeness(run)),
        Tile(
            "Failed",
            f"{run['failed'] or 'None'}",
            link(f"See {why}", view.to("runs", run=run["run"])),
        ),
    )


def _completeness(run: Row) -> object:
    """A run that did all it planned may still have planned less than the one before."""
    if run["state"] == "partial":
        return tag("span", f"◐ Partial: stopped after {run['kernels']:,}", css="kw-slower")
    state = {"built": "Built only, no times", "imported": "Imported"}.get(run["kind"], "Complete")
    skipped = run["kernels"] - run["ok"] - run["failed"] if run["kind"] == "measured" else 0
    fewer = f"◐ {run['dropped']:,.0f} fewer than the run before"
    return joined(
        [
            state,
            skipped and f"{skipped:,} skipped",
            run["dropped"] > 0 and tag("span", fewer, css="kw-slower"),
        ]
    )


def inbox(view: View, alerts: list[Alert]) -> None:
    alert_table(view, worst_first(alerts), _FIRST_ALERTS)


def worst_first(alerts: list[Alert]) -> list[Alert]:
    """`alerts` are in the Alerts page's order: by kind, and then by cost.

    Failures, the costliest slowdowns and the largest ones alternate, so that many of one sort
    cannot hide another. One overdue run and one broken build join them. Everything else follows,
    in the order given.
    """
    slowdowns = [a for a in alerts if a.kind == "regression" and a.metric == TIME.name]
    lists = (
        [alert for alert in alerts if alert.kind == "failure"],
        slowdowns,
        sorted(slowdowns, key=lambda alert: -(alert.ratio or 1)),
        [alert for alert in alerts if alert.kind == "stale"][:1],
        [alert for alert in alerts if shown_kind(alert) == "broken_build"][:1],
    )
    alternating = filter(None, chain.from_iterable(zip_longest(*lists)))
    return list({alert.id: alert for alert in (*alternating, *alerts)}.values())


def charts(view: View, runs: pd.DataFrame) -> None:
    """Trends on one device; until there are two commits, its roofline."""
    if (timed := timed_runs(runs)).empty:
        _choices(view)
        show(
            muted("Nothing was timed here. "),
            link("Code statistics", view.to("kernel")),
            muted(" need no GPU."),
        )
        return
    last = view.one_device(timed[timed["commit"] == timed["commit"].iloc[-1]])
    times = load_trend_times(view, last)
    if len(times.points) > 1:
        _trends(view, times, last)
    else:
        _roofline(view, last)


def _choices(view: View) -> None:
    with controls.bar():
        controls.choose_scope(view, clears=["commit"])
        choose_window(view)
        controls.choose_filters(view)


def _roofline(view: View, last: pd.DataFrame) -> None:
    """Of the types that most kernels have, unless the link names some."""
    drawn = roofline.load(view, last)
    if drawn.type_groups and not view.selection.dtype:
        drawn = roofline.load(view, last, drawn.type_groups[0])
    section(
        joined([f"Roofline of {drawn.device}", ", ".join(drawn.dtypes)], ": "),
        f"{about_peaks(drawn).capitalize()}. Trends start with the second commit.",
    )
    _choices(view)
    if len(drawn.points):
        roofline.picture(view, drawn, None)
    else:
        show(muted("No timed kernel with a FLOP count fits these filters."))


def _trends(view: View, times: Times, last: pd.DataFrame) -> None:
    device = last["device"].iloc[-1]
    section(
        f"Trends on {device}",
        "Mean time relative to each line's first commit, so up is slower. Each line covers a fixed "
        "set of kernels, counted in the legend.",
    )
    _choices(view)
    trend, steps = view.remember(
        ("trends", view.address),
        lambda: time_trends(times, view.selection),
    )
    if trend.empty:
        show(muted("No kernel that fits these filters was timed at two commits."))
    commits = times.points["commit"].tolist()

    def to_comparison(night: int, op: str, backend: str) -> str:
        return view.filtered("compare", head=commits[night], device=device, op=op, backend=backend)

    trend_charts(view, trend, times.points, "its first commit", to_comparison)
    _families(view, times, steps, device)


def _families(view: View, times: Times, steps: pd.DataFrame, device: str) -> None:
    first = max(1, len(times.points) - _HEAT_NIGHTS)
    if (steps := steps[steps["point"] >= first]).empty:
        return
    level, families = "", steps["family"].nunique()
    if families > _MOST_FAMILIES:
        moved = ~steps["ratio"].between(1 / MARKED_RATIO, MARKED_RATIO)
        steps = steps[steps["family"].isin(steps.loc[moved, "family"])]
        level = f" Not shown: {families - steps['family'].nunique()} that never moved that much."

    def links() -> list[str]:
        commits, runs = times.points["commit"].tolist(), times.points["run"].tolist()
        found = []
        for step in steps.itertuples():
            names = runs if commits[step.point] == commits[step.base_point] else commits
            sides = {"base": names[step.base_point], "head": names[step.point], "device": device}
            family = {"backend": step.backend, "op": step.op, "dtype": step.dtype}
            found.append(view.filtered("compare", **sides, **family))
        return found

    def names() -> list[str]:
        parts = zip(steps["backend"], steps["op"].map(op_name), steps["dtype"], strict=True)
        return [" ".join(filter(pd.notna, own)) for own in parts]

    section(
        "Families by commit",
        "Each commit against the one before: ▲ slower or ▼ faster by over 2%. "
        f"Click a cell to compare the two.{level}",
    )
    if steps.empty:
        return
    chart(
        view,
        "Heat map of each family's change at each commit",
        lambda: heat_map(
            steps.assign(point=steps["point"] - first, href=links(), family=names()),
            times.points[first:],
        ),
    )
