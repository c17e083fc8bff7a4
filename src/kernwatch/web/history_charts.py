"""One kernel's time and metrics along history."""

from functools import cache

import pandas as pd

from kernwatch.alerts.listing import kernel_history
from kernwatch.history.results import metric_history, metric_units
from kernwatch.history.runs import ALIKE, Scope
from kernwatch.history.series import Series
from kernwatch.history.window import MOST_POINTS, WINDOW_RUNS, window
from kernwatch.model.kernel import DEFAULT_VARIANT, KernelKey
from kernwatch.model.metric import count_of, metric_label
from kernwatch.report.history_figure import history_figure, metric_figure
from kernwatch.web.charts import chart
from kernwatch.web.markup import link, muted, show
from kernwatch.web.view import View


def _around(view: View, commits: tuple[str, ...]) -> tuple[str, ...]:
    """No commit stands for the whole history."""
    return commits if view.one_of("history", ("all", "near"), "near") == "near" else ()


def load_history(view: View, scope: Scope, problem: str, *commits: str) -> list[Series]:
    around = _around(view, commits)
    return view.remember(
        ("history", scope, problem, around),
        lambda: kernel_history(view.store, scope, problem, settings=view.settings, around=around),
    )


def pick_series(
    every: list[Series], backend: str, variant: str, clock: str | None
) -> Series | None:
    """A kernel's series on this clock, or else its longest."""
    own = [series for series in every if (series.backend, series.variant) == (backend, variant)]
    return max(
        own, key=lambda one: (one.clock == clock, one.points["time_us"].count()), default=None
    )


def history_chart(
    view: View, focus: Series, others: list[Series], marked: tuple[str, str] | None
) -> None:
    @cache
    def start(backend: str, variant: str) -> str:
        return view.to(
            "kernel",
            problem=focus.problem,
            device=focus.device,
            backend=backend,
            variant=None if variant == DEFAULT_VARIANT else variant,
        )

    def href(series: Series, commit: str) -> str:
        return f"{start(series.backend, series.variant)}&commit={commit}"

    runs = view.all_runs
    chart(view, "Time at each commit", lambda: history_figure(focus, others, runs, href, marked))
    _extent(view, len(focus.points), focus.runs_left_out)


def _extent(view: View, nights: int, left_out: int) -> None:
    if left_out:
        whole = link("Show the whole history", view.here(history="all"), data_stay="")
        show(muted(f"{nights:,} nights. Not shown: {count_of(left_out, 'run')}. "), whole)
    elif view.get("history") == "all" and nights > WINDOW_RUNS:
        thinned = ", drawn by their steps, highs and lows" * (nights > MOST_POINTS)
        near = link("Show the nights round this commit", view.here(history=None), data_stay="")
        show(muted(f"All {nights:,} nights{thinned}. "), near)


def load_metrics(view: View, run: str, kernel: KernelKey, *commits: str) -> dict[str, pd.DataFrame]:
    """The nights of each metric that the kernel has on several, in the line of `run`."""
    own = view.all_runs[view.all_runs["run"] == run]
    if own.empty:
        return {}
    last = own.iloc[0]
    runs = view.history.projects[last["project"]].history(last["branch"])
    runs = runs[(runs[ALIKE] == last[ALIKE]).all(axis=1)]
    if runs.empty:
        return {}
    near = window(runs, _around(view, (last["commit"], *commits)))
    nights = view.query(metric_history, near, kernel)
    start = view.to("kernel", **kernel._asdict(), device=last["device"])
    nights = nights.assign(
        commit_date=nights["run"].map(runs.set_index("run")["commit_date"]),
        left_out=len(runs) - len(near),
        href=f"{start}&commit=" + nights["commit"],
    )
    every = {name: nights[f"metric:{name}"] for name in view.query(metric_units)}
    return {
        name: nights.assign(value=values)
        for name, values in every.items()
        if values.count() > 1 and values.abs().max() > 0
    }


def metric_chart(
    view: View, name: str, nights: pd.DataFrame, backend: str, marked: tuple[str, str]
) -> None:
    unit, description = view.query(metric_units)[name], f"{metric_label(name)} at each commit"
    chart(view, description, lambda: metric_figure(nights, unit, backend, marked))
    _extent(view, len(nights), nights["left_out"].iloc[0])
