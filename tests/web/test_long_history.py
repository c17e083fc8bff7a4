"""A long history opens on the nights round the change, and loses nothing when it is thinned."""

import numpy as np
import pandas as pd
import pytest

from kernwatch.alerts.listing import alert_kernels
from kernwatch.history import window as limits
from kernwatch.history.code import alert_change
from kernwatch.history.window import MOST_POINTS, WINDOW_RUNS, drawn_points, window
from kernwatch.settings import load_settings
from kernwatch.store.database import Store
from kernwatch.store.ingest import ingest
from made_up import sha
from nights import alerts, kernels, night
from web.test_pages import Visit

FEW, STEP, NIGHTS = kernels(3), 40, 300


@pytest.mark.parametrize("places", [(0,), (999,), (500,), (499, 500), (100, 700), (970,)])
def test_a_window_holds_its_commits_and_what_lies_beside_them(places):
    runs = pd.DataFrame({"commit": list(map(str, range(1000)))})
    near = window(runs, list(map(str, places))).index
    assert near[0] <= max(places[0] - 30, 0) and near[-1] >= min(places[-1] + 30, 999)
    assert WINDOW_RUNS <= len(near) <= WINDOW_RUNS + places[-1] - places[0]
    assert len(window(runs, [])) == 1000


@pytest.mark.parametrize("count", [MOST_POINTS + 1, 3650, 10_007])
def test_thinning_keeps_spikes_dips_gaps_and_steps(count):
    values = np.random.default_rng(count).normal(100, 1, count)
    values[[77, 301, 450]] = 150, 50, np.nan
    drawn = drawn_points(values, [200, 201])
    assert {0, 77, 200, 201, 301, 450, count - 1} <= set(drawn) <= set(range(count))
    assert len(drawn) <= MOST_POINTS + 5


def test_pages_open_on_a_window_with_the_whole_a_click_away(db, monkeypatch):
    def made(day):
        ratio = 1.5 if day >= STEP else 1
        fields = {"code_hash": str(ratio), "code_hash_kind": "binary"}
        return night(day, lambda _: ratio * (3 if day == 280 else 1), lambda _: fields, of=FEW)

    ingest(store := Store(db), [made(day) for day in range(1, NIGHTS + 1)])
    (alert,) = (one for one in alerts(store) if one.commit == sha(f"c{STEP}"))

    def commits(visit):
        (line,) = (own for own in visit.traces[0] if own.get("mode") == "lines+markers")
        return [href.rpartition("=")[2] for href in line["customdata"]]

    near = Visit(f"alerts?id={alert.id}")
    assert commits(near) == [sha(f"c{day}") for day in range(1, WINDOW_RUNS + 1)]
    assert commits(Visit(f"kernel?problem={FEW[0].problem}"))[0] == sha("c101")
    monkeypatch.setattr(limits, "MOST_POINTS", 40)
    whole = commits(Visit(near.link("Show the whole history")))
    assert len(whole) < 50
    assert {sha(f"c{day}") for day in (1, STEP - 1, STEP, 280, NIGHTS)} <= set(whole)


def test_the_two_sides_of_a_change_are_found_beyond_a_long_gap(db):
    def made(day):
        there = lambda kernel: None if kernel == FEW[0] and 10 < day < 35 else {}  # noqa: E731
        return night(day, lambda _: 1.5 if day >= 35 else 1, there, of=FEW)

    ingest(store := Store(db), [made(day) for day in range(1, 40)])
    for alert in (one for one in alerts(store) if one.kind == "regression"):
        rows = alert_kernels(store, [alert], settings=load_settings())
        for row in rows[rows["problem"] == FEW[0].problem].itertuples():
            change = alert_change(store, alert, row)
    assert (change.base.commit, change.head.commit) == (sha("c10"), sha("c35"))
