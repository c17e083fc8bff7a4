"""The report on a period agrees with `alerts` and `compare`."""

from dataclasses import replace
from datetime import datetime

import numpy as np
import pytest

from kernwatch.alerts.listing import anchor_now, kernel_history
from kernwatch.alerts.update import update_alerts
from kernwatch.history.nights import device_nights
from kernwatch.history.runs import Scope, list_runs
from kernwatch.model.alert import Triage
from kernwatch.report.documents import shaded_range
from kernwatch.settings import load_settings
from kernwatch.store.database import Store
from kernwatch.store.events import add_triage
from kernwatch.store.ingest import ingest
from kernwatch.web.api import QUESTIONS
from kernwatch.web.view import View
from made_up import gemm, result, run
from nights import LARGE, alerts, large_by, night
from team_project import HOME, configure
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
        **{"closed": 1, "ageing": 1, "open": 1, "open_improvements": 0, "missing_nights": 1},
    }
    assert ids(report["closed"]) == ids(a for a in every if a["kind"] == "stale")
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


def test_every_page_links_commits_to_the_stored_repository(cli, accepted):
    *_, before, last = sorted(cli("runs", "--format", "json").json(), key=lambda own: own["date"])
    commit = f"{HOME}/commit/{last['commit']}"
    links = {
        "": commit,
        "workloads": commit,
        f"runs?run={last['run']}": commit,
        f"kernel?problem={week.ATTENTION[0].problem}": commit,
        "compare": f"{HOME}/compare/{before['commit']}...{last['commit']}",
    }
    assert [page for page, url in links.items() if url not in Visit(page).html] == []


def test_an_owners_report_has_their_alerts_and_their_kernels(cli, accepted):
    report = cli("report", "--owner", "gemm-team", "--format", "json").json()
    assert (report["accepted"], len(report["ageing"])) == ([], 1)
    net = report["devices"][0]["net_change"]
    # Of the three sizes that have an owner, IREE's bf16 kernels are another team's.
    assert {own["name"]: own["compared"] for own in net["backends"]} == {"iree": 3, "triton": 6}
    page = Visit(report["url"].rpartition("/")[2])
    assert page.heading == report["summary"] and "owner gemm-team" in page.text
    assert "owner" not in page.link("<code>")
    assert "Unknown owner" in cli("report", "--owner", "nope", status=2).err


@pytest.fixture
def summary(cli, monkeypatch, tmp_path):
    configure(monkeypatch, tmp_path, "[alerts]\noverdue_hours = 1e9")

    def first_line(*flags):
        out = cli("report", "--since", "3d", "--until", "2025-01-12", *flags).out
        return out.partition("\n")[0]

    return first_line


def test_the_first_line_is_no_all_clear_unless_the_net_change_passes(db, summary):
    store, slower = Store(db), large_by(1.4)
    ingest(store, [night(day, slower if day > 10 else None) for day in range(1, 13)])
    ingest(store, [night(day) for day in range(13, 18)])
    assert summary() == "No alert opened; the net change has a regression"
    ingest(store, [night(d, id=f"other{d}", device="Other", complete=d < 12) for d in range(9, 13)])
    unchecked = "No alert opened; the net change is not fully checked"
    assert summary("--device", "Other") == unchecked


def test_a_branch_is_not_due_on_the_nights_of_the_main_one(cli, db, summary):
    def made(day, last, **header):
        return night(day, ancestors=[f"c{n}" for n in range(last, 0, -1)], **header)

    runs = [made(day, day - 1) for day in range(1, 9)]
    ingest(Store(db), [*runs, made(11, 8, commit="fix", branch="release")])
    assert summary("--branch", "release") == "No alert opened"
    assert "too seldom" in cli("report", "--until", "2025-01-12", "--branch", "release").out


def test_a_further_note_does_not_accept_an_alert_again(db, summary):
    ingest(store := Store(db), [night(d, large_by(1.4 if d > 6 else 1)) for d in range(1, 13)])
    anchor = anchor_now(store, *alerts(store), settings=load_settings())

    def accept(day, by):
        time = f"2025-01-{day:02}T12:00:00+00:00"
        decision = Triage(anchor.alert, time, "accepted", by=by)
        add_triage(store, [decision], [replace(anchor, time=time)])
        return summary()

    assert [accept(9, "Cy"), accept(11, "Cy")] == ["No alert opened"] * 2
    assert accept(12, "Bo") == "0 alerts opened, 1 accepted"


def test_a_drift_keeps_its_opening_date_as_it_grows(cli, db, summary):
    store, dates, openings = Store(db), set(), set()
    for days in (range(1, 19), range(19, 25)):
        ingest(store, [night(day, large_by(1.03 ** max(day - 10, 0))) for day in days])
        update_alerts(store, settings=load_settings())
        (drift,) = cli("report", "--format", "json").json()["ageing"]
        dates.add(drift["date"])
        openings.add(drift["time"])
    assert (len(dates), len(openings)) == (2, 1)
    assert summary().startswith("1 alert opened; 1 still open")
    assert summary("--until", "2025-01-23").startswith("No alert opened; 1 still open, 1 of them")


def test_an_open_improvement_is_counted_and_a_late_acceptance_is_warned_of(cli, db, summary):
    def factor(day):
        return lambda k: (
            1 + 0.4 * (k.large and 6 < day < 10) - 0.3 * (k.dtype == "bf16" and day > 4)
        )

    ingest(store := Store(db), [night(day, factor(day)) for day in range(1, 14)])
    assert summary() == "0 alerts opened, 1 fixed or recovered; 1 open improvement"
    still_open, recovered = alerts(store, include_closed=True)
    assert "already recovered" in cli("triage", recovered.id, "accepted").err
    cli("triage", still_open.id, "--assign", "Bo", "--note", "yours now")
    done = cli("triage", still_open.id, "accepted")
    assert "Warning" not in done.err and "assigned to Bo" in done.out and "yours now" in done.out


def test_a_saved_alert_shades_its_own_nights_of_a_commit_that_has_many(db):
    nights = [night(day, large_by(1.4 if day > 8 else 1), commit="one") for day in range(1, 13)]
    ingest(store := Store(db), nights)
    (series,) = kernel_history(store, Scope(), min(LARGE), settings=load_settings())
    assert shaded_range(*alerts(store), series.points) == (7, 8)
