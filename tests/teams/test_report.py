"""The report on a period agrees with `alerts` and `compare`."""

from datetime import datetime

import numpy as np
import pytest

from kernwatch.history.nights import device_nights
from kernwatch.history.runs import Scope, list_runs
from kernwatch.settings import load_settings
from kernwatch.store.database import Store
from kernwatch.store.ingest import ingest
from kernwatch.web.api import QUESTIONS
from kernwatch.web.view import View
from made_up import gemm, result, run
from team_project import configure
from teams import week
from web.test_pages import Visit


@pytest.fixture(scope="module")
def filled(tmp_path_factory):
    store = Store(tmp_path_factory.mktemp("week") / "week.duckdb")
    return store, week.fill(store, tmp_path_factory.mktemp("repository"))


@pytest.fixture
def accepted(cli, filled, monkeypatch, tmp_path):
    monkeypatch.setenv("KERNWATCH_DB", str(filled[0].path))
    configure(monkeypatch, tmp_path)
    return filled[1]


def ids(alerts):
    return {alert["id"] for alert in alerts}


def test_its_counts_are_those_of_the_list_of_alerts(cli, accepted):
    report = cli("report", "--since", "7d", "--format", "json").json()
    every = cli("alerts", "--all", "--format", "json").json()
    changes = [alert for alert in every if alert["kind"] != "stale"]
    by_state = {
        state: ids(a for a in changes if a["state"] == state) for state in ("open", "recovered")
    }
    assert ids(report["opened"]) == ids(a for a in every if a["date"] >= report["since"])
    assert (
        ids(report["accepted"]) == ids(a for a in every if a["state"] == "accepted") == {accepted}
    )
    assert (ids(report["fixed"]), ids(report["ageing"])) == (
        by_state["recovered"],
        by_state["open"],
    )
    assert report["counts"] == {
        **{"opened": 2, "fixed": 1, "accepted": 1, "false_alarms": 0},
        **{"ageing": 1, "open": 1, "missing_nights": 1},
    }
    assert (report["accepted"][0]["by"], report["ageing"][0]["owner"]) == ("Cy", "gemm-team")
    assert report["fixed"][0]["time"].startswith(str(week.date_of(17)))
    assert report["devices"][0]["missing_nights"] == [str(week.date_of(week.SKIPPED))]


def test_its_net_change_is_that_of_compare(cli, accepted):
    net = cli("report", "--format", "json").json()["devices"][0]["net_change"]
    commits = {own["date"][:10]: own["commit"] for own in cli("runs", "--format", "json").json()}
    sides = [commits[str(week.date_of(day))] for day in (15, week.TODAY)]
    whole = cli("compare", *sides, "--format", "json").json()
    for key in ("base", "head", "geomean_ratio", "verdict", "gate", "workloads"):
        assert net[key] == whole[key]
    assert net["workloads"][0]["verdict"] == "slower"
    parts = [("op", own) for own in net["families"]] + [("backend", own) for own in net["backends"]]
    assert [own["name"] for _, own in parts] == ["attention", "gemm", "iree", "triton"]
    for key, own in parts:
        part = cli("compare", *sides, f"--{key}", own["name"], "--format", "json").json()
        assert (own["geomean_ratio"], own["compared"]) == (
            pytest.approx(part["geomean_ratio"]),
            part["compared"],
        )
    assert net["families"][0]["geomean_ratio"] == pytest.approx(1.3, rel=0.02)


def test_an_earlier_period_has_only_its_own_events(cli, accepted):
    flags = "--since", week.date_of(9), "--until", week.date_of(12), "--format", "json"
    report = cli("report", *flags).json()
    assert {name: count for name, count in report["counts"].items() if count} == {
        "opened": 1,
        "ageing": 1,
        "open": 1,
    }
    assert report["devices"][0]["net_change"]["gate"] == "regression"


def test_the_command_the_page_and_the_api_agree(cli, accepted, filled):
    page, record = Visit("report"), cli("report", "--format", "json").json()
    table, markdown = (cli("report", "--format", name).out for name in ("table", "markdown"))
    for text in (page.text, table, markdown):
        for words in (record["summary"], accepted, "accepted by Cy", "Bo Chen", "tiny-model"):
            assert words in text
    assert "\x1b" not in table and "@octocat" not in markdown and "<img" not in markdown + page.html
    assert page.link("IREE attention") == f"./alerts?id={accepted}"
    pins = {name: record[name] for name in ("since", "until")}
    view = View("report", filled[0], {name: [own] for name, own in pins.items()}, load_settings())
    assert QUESTIONS["report"].answer(view) == record
    assert "until=" in page.copied_link and Visit(page.copied_link).heading == page.heading


def test_a_period_with_no_runs_is_no_good_news(cli, db):
    assert cli("report").out.startswith("No runs in this period")
    ingest(Store(db), [run(f"c{day}", [result(gemm(64))], day) for day in range(1, 9)])
    assert cli("report").out.startswith(
        "No runs in this period; 1 still open, 1 of them ageing; 7 nights missing"
    )
    earlier = Visit(Visit("report").link("See the week"))
    assert "Net change on" in earlier.text and "No runs" not in earlier.heading
    assert cli("report", "--until", "2025-01-01").out.startswith("No baseline yet")
    assert cli("report", "--until", "2025-01-07").out.startswith("No alert opened\n")
    (overdue,) = cli("alerts", "--format", "json").json()
    cli("triage", overdue["id"], "accepted")
    assert cli("report").out.startswith("No runs in this period; 0 alerts opened, 1 accepted\n")


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--since", "week"], "like 7d"),
        (["--since", "0d"], "is empty"),
        (["--since", "9999-01-01"], "is empty"),
        (["--until", "0001-01-01"], "is empty"),
        (["--until", "soon"], "not a date"),
        (["--device", "nope"], "Unknown device"),
    ],
)
def test_a_bad_period_is_refused(cli, accepted, flags, words):
    assert words in cli("report", *flags, status=2).err


WEEKDAYS = [day for day in range(1, 29) if np.is_busday(f"2025-01-{day:02}")]


@pytest.mark.parametrize(
    ("days", "missing"),
    [
        (range(1, 29), []),
        ([*range(1, 22), 24, 25, 26, 27], [22, 23]),
        (WEEKDAYS, []),
        ([day for day in WEEKDAYS if day != 23], [23]),
        (range(1, 8), [21, 22, 23, 24, 25, 26, 27]),
        ([23, 24, 26, 27], [25]),
        ([2, 22], []),
    ],
)
def test_a_night_is_missing_where_the_device_usually_runs(db, days, missing):
    runs = [run(f"c{day}", [result(gemm(64))], day, complete=day != 27) for day in days]
    ingest(Store(db), runs)
    period = datetime(2025, 1, 21, 9), datetime(2025, 1, 28, 9)
    (found,) = device_nights(list_runs(Store(db), Scope()), *period)
    assert [day.day for day in found.missing] == missing
    assert [day.day for day in found.partial] == [27] * (27 in days)
