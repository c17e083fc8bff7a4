"""A branch's history begins with its parent's, up to the fork."""

from dataclasses import replace

import pytest

from kernwatch.alerts import cache
from kernwatch.alerts.listing import (
    alert_kernels,
    get_alert,
    kernel_history,
    list_alerts,
    set_triage,
)
from kernwatch.alerts.pending import unsent_alerts
from kernwatch.alerts.update import update_alerts
from kernwatch.history.branches import load_history
from kernwatch.history.code import alert_change
from kernwatch.history.runs import Scope
from kernwatch.settings import Settings
from kernwatch.store.events import set_hidden
from kernwatch.store.ingest import ingest
from nights import KERNELS, LARGE, large_by, mark_sent, night

SLOW = large_by(1.3)


def m(first, last):
    return [f"m{number}" for number in range(first, last + 1)]


def line(repo, branch):
    runs = load_history(repo.store).projects["iree"].history(branch)
    return [repo.name(commit) for commit in runs["commit"]]


def alerts(repo, branch=None, **options):
    found = list_alerts(repo.store, Scope(branch=branch), settings=Settings(), **options)
    return [alert for alert in found if alert.kind != "stale"]


def news(repo, branch=None):
    return [(alert.kind, repo.name(alert.commit)) for alert in alerts(repo, branch)]


def triage(repo, alert, state):
    set_triage(repo.store, alert.id, state, settings=Settings())


@pytest.fixture(params=["recent", "old"])
def age(request):
    """An alert from long before the fork is in the parent's blocks; a recent one is found again."""
    if request.param == "old":
        request.getfixturevalue("short_blocks")


@pytest.mark.parametrize("main", ["master", "develop"])
def test_the_fork_is_the_nearest_measured_ancestor_wherever_main_goes_on(repo, main):
    repo.commit(main, *m(1, 6))
    repo.measure(main, ["m1", "m2", "m3", "m5", "m6"])
    repo.grow("release", ["r1", "r2", "r3"], after="m4")
    repo.grow("hotfix", ["h1"], after="r2")
    repo.grow(main, ["m7"])
    assert line(repo, "release") == [*m(1, 3), "r1", "r2", "r3"]
    assert line(repo, "hotfix") == [*m(1, 3), "r1", "r2", "h1"]
    assert line(repo, main) == ["m1", "m2", "m3", "m5", "m6", "m7"]


def test_without_git_only_a_shared_commit_is_a_fork(repo):
    repo.grow("main", m(1, 4), checkout=False)
    repo.grow("release", ["r1"], after="m3", checkout=False)
    assert line(repo, "release") == ["r1"]
    repo.measure("release", ["m3"], checkout=False)
    runs = load_history(repo.store).projects["iree"].history("release")
    assert runs["run"].tolist() == ["main-m1", "main-m2", "release-m3", "release-r1"]


def test_gits_ancestry_finds_commits_that_were_stored_by_short_shas(repo):
    runs = [night(repo.day[name]) for name in repo.commit("main", *m(1, 3))]
    for data, commit in zip(runs, repo.sha.values(), strict=True):
        data.run = replace(data.run, revision=replace(data.run.revision, commit=commit[:8]))
    ingest(repo.store, runs)
    repo.grow("release", ["r1"], after="m2")
    history = load_history(repo.store).projects["iree"].history("release")
    assert history["run"].tolist() == ["run-c1-1", "run-c2-2", "release-r1"]


def test_force_pushes_move_only_the_branch_that_was_pushed(repo):
    repo.grow("main", m(1, 4))
    repo.grow("release", ["r1"], after="m3")
    repo.grow("topic", ["t1"], after="m1")
    repo.grow("main", ["n3", "n4"], after="m2")
    repo.grow("topic", ["t2"], after="n3")
    assert line(repo, "main") == ["m1", "m2", "n3", "n4"]
    assert line(repo, "release") == [*m(1, 3), "r1"]
    assert line(repo, "topic") == ["m1", "m2", "n3", "t2"]


def test_a_side_branchs_run_of_a_main_commit_is_not_passed_on(repo):
    repo.commit("main", *m(1, 3))
    repo.measure("main", ["m1", "m3"])
    repo.measure("experiment", ["m2"], large_by(3))
    repo.grow("release", ["r1"], after="m2")
    assert line(repo, "release") == ["m1", "r1"]


def test_latest_the_chart_and_the_noise_go_back_past_the_fork(repo, cli):
    repo.grow("main", m(1, 12))
    repo.grow("release", ["r1", "r2"], after="m10")
    shown = cli("results", "--branch", "release", "--commit", "latest~2", "--format", "json")
    assert {(row["commit"], row["branch"]) for row in shown.json()} == {(repo.sha["m10"], "main")}
    scope = Scope(branch="release")
    (series,) = kernel_history(repo.store, scope, KERNELS[20].problem, settings=Settings())
    assert [*map(repo.name, series.points["commit"])] == [*m(1, 10), "r1", "r2"]
    # It is that of a move between two nights, each of which has 1%.
    assert series.noise / 2**0.5 == pytest.approx(0.01, abs=0.006)
    found = cli("compare", "latest~1", "latest", "--branch", "release", "--format", "json").json()
    assert found["base"] == repo.sha["r1"] and "too little history" not in str(found["notes"])
    assert len(cli("runs", "--branch", "release", "--format", "json").json()) == 2


def test_a_regression_that_main_fixed_after_the_fork_stays_open_until_the_branch_does(repo, age):
    repo.grow("main", m(1, 8))
    repo.grow("main", m(9, 22), SLOW)
    (on_main,) = alerts(repo)
    repo.grow("main", m(23, 27))
    triage(repo, on_main, "fixed")
    repo.grow("release", ["r1"], SLOW, after="m21")
    repo.grow("hotfix", ["h1"], SLOW, after="r1")
    assert news(repo) == []
    assert news(repo, "release") == news(repo, "hotfix") == [("regression", "m9")]
    (alert,) = alerts(repo, "release")
    assert alert.kernel_count == len(LARGE) and alert.ratio == pytest.approx(1.3, abs=0.02)
    assert f"Inherited from main, where it is the alert {on_main.id}." in alert.evidence
    kernel = alert_kernels(repo.store, [alert], settings=Settings())
    assert alert_change(repo.store, alert, kernel.iloc[0]).base.run == "main-m8"

    repo.grow("release", ["r2", "r3", "r4"])
    assert get_alert(repo.store, alert.id, settings=Settings()).state == "recovered"
    assert news(repo, "release") == [] and news(repo, "hotfix") == [("regression", "m9")]


def test_what_recovered_before_the_fork_is_no_news(repo, age):
    repo.grow("main", m(1, 8))
    repo.grow("main", m(9, 18), SLOW)
    repo.grow("main", m(19, 22))
    repo.grow("release", ["r1"], after="m22")
    assert news(repo) == news(repo, "release") == []


def test_mains_decisions_hold_on_the_branch_until_it_makes_its_own(repo, age):
    repo.grow("main", m(1, 8))
    repo.grow("main", m(9, 22), SLOW)
    (on_main,) = alerts(repo)
    triage(repo, on_main, "accepted")
    repo.grow("release", ["r1"], SLOW, after="m22")
    assert news(repo, "release") == []
    triage(repo, on_main, "open")
    (alert,) = alerts(repo, "release")
    triage(repo, on_main, "false_alarm")
    assert news(repo, "release") == []
    triage(repo, alert, "open")
    assert news(repo, "release") == [("regression", "m9")] and news(repo) == []


def test_a_branchs_own_slowdown_is_not_accepted_with_mains(repo):
    repo.grow("main", m(1, 10))
    repo.grow("main", m(11, 16), SLOW)
    triage(repo, alerts(repo)[0], "accepted")
    repo.grow("release", ["r1", "r2", "r3"], large_by(2.6), after="m11")
    assert {alert.kind for alert in alerts(repo, "release")} == {"regression"}
    assert max(alert.ratio for alert in alerts(repo, "release")) > 1.9


def test_an_inherited_alert_goes_to_each_channel_once(repo):
    def unsent(channel):
        found = unsent_alerts(repo.store, Scope(branch="release"), channel, settings=Settings())
        return [repo.name(alert.commit) for alert in found]

    repo.grow("main", m(1, 8))
    repo.grow("main", m(9, 22), SLOW)
    mark_sent(repo.store, "team", alerts(repo)[0])
    repo.grow("release", ["r1"], SLOW, after="m22")
    assert unsent("team") == [] and unsent("releases") == ["m9"]
    repo.grow("release", ["r2", "r3"], large_by(2))
    assert unsent("team") == ["r2"]


def test_a_branchs_first_build_that_gains_spills_raises_an_alert(repo):
    def built(spills):
        code = {"vgprs": 100, "spills": spills, "lds_bytes": 0, "matrix_instructions": 8}
        values = {"status": "built", "clock": None, "code_hash": f"h{spills}", "codegen": code}
        return None, lambda kernel: values

    repo.grow("main", m(1, 3), *built(0), kind="built")
    repo.grow("clean", ["c1"], *built(0), after="m2", kind="built")
    repo.grow("release", ["r1"], *built(200), after="m2", kind="built")
    (alert,) = alerts(repo, "release")
    assert (alert.kind, alert.base_commit) == ("codegen", repo.sha["m2"])
    assert news(repo, "clean") == news(repo) == []


def test_a_night_reads_no_other_branch_and_a_new_branch_only_recent_nights(
    repo, monkeypatch, short_blocks
):
    repo.grow("main", m(1, 50))
    repo.grow("release", ["r1"], after="m45")
    update_alerts(repo.store, settings=Settings())
    read, load = [], cache.load_grid
    monkeypatch.setattr(cache, "load_grid", lambda s, runs: read.append(len(runs)) or load(s, runs))
    repo.grow("main", ["m51"])
    repo.grow("topic", ["t1"], after="m51")
    update_alerts(repo.store, settings=Settings())
    assert read == [24, 24]


def test_hiding_the_fix_opens_the_alert_again(repo, age):
    repo.grow("main", m(1, 8))
    repo.grow("main", m(9, 22), SLOW)
    (alert,) = alerts(repo)
    repo.grow("main", m(23, 25))
    assert news(repo) == []
    for name in m(23, 25):
        set_hidden(repo.store, f"main-{name}", hidden=True)
    assert [own.id for own in alerts(repo)] == [alert.id]


def test_a_hidden_run_is_no_evidence_of_a_fork(repo):
    repo.grow("main", m(1, 6), checkout=False)
    repo.grow("main", m(7, 12), SLOW, checkout=False)
    repo.grow("release", ["r1"], SLOW, after="m12", checkout=False)
    repo.measure("release", ["m12"], SLOW, checkout=False)
    assert news(repo, "release") == [("regression", "m7")]
    set_hidden(repo.store, "release-m12", hidden=True)
    assert alerts(repo, "release", include_closed=True) == []
