"""Alerts are those of the runs' present labels."""

import pytest

from kernwatch.alerts.listing import get_alert, list_alerts
from kernwatch.history.runs import Scope
from kernwatch.settings import Settings
from nights import large_by


def listed(repo):
    options = {"settings": Settings(), "include_closed": True, "every_branch": True}
    return [alert for alert in list_alerts(repo.store, Scope(), **options) if alert.kind != "stale"]


@pytest.mark.parametrize("label", ["--branch", "--project", "--device"])
def test_an_alert_leaves_with_its_run_and_comes_back_with_it(repo, cli, label):
    repo.grow("main", [f"m{number}" for number in range(1, 9)], checkout=False)
    repo.grow("main", ["stray"], large_by(2), checkout=False)
    (alert,) = listed(repo)
    cli("amend", "main-stray", label, "other")
    assert listed(repo) == []
    assert get_alert(repo.store, alert.id, settings=Settings()).state == "recovered"
    cli("amend", "main-stray", label, getattr(alert, label[2:]))
    assert [(own.id, own.state) for own in listed(repo)] == [(alert.id, "open")]


@pytest.mark.parametrize("label", ["--date", "--commit"])
def test_an_old_run_that_passed_for_the_latest_hides_no_regression_once_amended(repo, cli, label):
    repo.grow("main", [f"m{number}" for number in range(1, 9)], checkout=False)
    repo.grow("main", [f"m{number}" for number in range(9, 15)], large_by(1.5), checkout=False)
    repo.grow("main", ["old"], checkout=False)
    assert [alert.state for alert in listed(repo)] == ["recovered"]
    commit = ["--commit", repo.sha["m2"]] * (label == "--commit")
    cli("amend", "main-old", "--date", "2025-01-02T03:00:00Z", *commit)
    assert [(alert.state, repo.name(alert.commit)) for alert in listed(repo)] == [("open", "m9")]


def test_the_alerts_of_a_line_that_is_gone_are_closed(repo, cli):
    repo.grow("main", ["a"], checkout=False, kind="imported")
    repo.grow("main", ["b"], checkout=False)
    repo.grow("main", ["c"], None, lambda kernel: {"status": "wrong"}, checkout=False)
    assert {alert.branch for alert in listed(repo)} == {"main"}
    for run in ("main-b", "main-c"):
        cli("amend", run, "--branch", "topic")
    assert {(alert.branch, alert.state) for alert in listed(repo)} == {("topic", "open")}
