"""A decision covers what its author saw, and nothing else."""

import hashlib

import numpy as np
import pytest

from kernwatch.alerts.listing import alert_kernels, get_alert, set_triage, triage_history
from kernwatch.alerts.pending import record_confirmation, unsent_alerts
from kernwatch.alerts.update import update_alerts
from kernwatch.errors import InputError
from kernwatch.history.runs import Scope
from kernwatch.report.markdown import alert_markdown
from kernwatch.report.webhook import text_digest
from kernwatch.settings import Settings
from kernwatch.store.database import Store
from kernwatch.store.ingest import ingest
from made_up import sha
from nights import KERNELS, LARGE, alerts, hashes, large_by, mark_sent, night

SETTINGS = Settings()
ONE = KERNELS[20]


def add(store, days, factor=1, fields=None, **header):
    factor = factor if callable(factor) else large_by(factor)
    ingest(store, [night(day, factor, fields, **header) for day in days])
    update_alerts(store, settings=SETTINGS)


def decide(store, alert, state, note=""):
    return set_triage(store, alert.id, state, note, settings=SETTINGS)


def now(store, alert):
    return get_alert(store, alert.id, settings=SETTINGS)


def rows(store, alert):
    return alert_kernels(store, [alert], settings=SETTINGS)


def unsent(store):
    return [
        a for a in unsent_alerts(store, Scope(), "team", settings=SETTINGS) if a.kind != "stale"
    ]


@pytest.fixture
def store(store):
    add(store, range(1, 13))
    return store


@pytest.fixture
def alert(store):
    """A slowdown of 30% on the 13th night, confirmed by the 16th."""
    add(store, range(13, 17), 1.3)
    (found,) = alerts(store)
    return found


@pytest.mark.parametrize("state", ["accepted", "acknowledged"])
def test_a_second_step_on_the_next_night_is_a_new_alert_for_the_excess(store, state):
    add(store, [13], 1.4)
    first = decide(store, *alerts(store), state, "for accuracy")
    ids = set()
    for day in range(14, 20):
        add(store, [day], 4)
        (excess,) = (a for a in alerts(store) if a.id != first.id)
        assert (excess.state, excess.note, excess.kernel_count) == ("open", "", len(LARGE))
        assert (excess.base_commit, excess.commit) == (sha("c13"), sha("c14"))
        assert excess.ratio == pytest.approx(4 / 1.4, rel=0.03)
        old = now(store, first)
        assert (old.id, old.state, old.note) == (first.id, state, "for accuracy")
        assert (old.base_commit, old.commit) == (sha("c12"), sha("c13"))
        assert old.ratio == pytest.approx(1.4, rel=0.02)
        ids.add(excess.id)
    assert len(ids) == 1 and excess.confirmed
    add(store, range(20, 24), 1.4)
    assert now(store, excess).state == "recovered" and now(store, first).state == state


def test_an_accepted_step_that_only_stays_is_quiet(store):
    add(store, [13], 1.4)
    first = decide(store, *alerts(store), "accepted")
    for days in ([14], [15], range(16, 22), range(22, 50)):
        add(store, days, 1.4)
        assert [(a.id, a.state) for a in alerts(store, include_closed=True)] == [
            (first.id, "accepted")
        ]


def test_an_accepted_drift_that_goes_on_is_open_from_the_accepted_level(store):
    def drift(days):
        ingest(store, [night(day, large_by(1.007 ** (day - 12))) for day in days])

    drift(range(13, 32))
    first = decide(store, *alerts(store), "accepted")
    assert first.ratio == pytest.approx(1.14, abs=0.03) and alerts(store) == []
    drift(range(32, 71))
    (more,) = alerts(store)
    assert (more.state, more.base_commit, more.drift) == ("open", first.commit, True)
    assert more.ratio * first.ratio == pytest.approx(1.5, abs=0.04)
    assert first.id in " ".join(more.evidence)
    assert (now(store, first).state, now(store, first).commit) == ("accepted", first.commit)


@pytest.mark.parametrize("state", ["false_alarm", "accepted", "fixed"])
def test_a_decision_about_a_blip_does_not_cover_a_later_slowdown(store, state):
    add(store, [13], 1.3)
    decide(store, *alerts(store), state)
    add(store, [14])
    for day in range(15, 20):
        add(store, [day], 1.3)
        (lasting,) = alerts(store)
        assert (lasting.state, lasting.kernel_count) == ("open", len(LARGE))


def test_a_false_alarm_opens_again_with_its_note_only_if_it_was_unconfirmed(store):
    add(store, [13], 1.3)
    mark_sent(store, "team", *alerts(store))
    first = decide(store, *alerts(store), "false_alarm", "a hot card?")
    assert not first.confirmed and alerts(store) == []
    add(store, range(14, 17), 1.3)
    (again,) = alerts(store)
    assert (again.id, again.state, again.note) == (first.id, "open", "a hot card?")
    assert unsent(store) == [again] and again.evidence[0].startswith("Open again")
    assert "Open again" in text_digest([again], "", SETTINGS)["text"]
    decide(store, again, "false_alarm")
    add(store, range(17, 25), 1.3)
    assert alerts(store) == []


def test_fixed_holds_until_two_later_commits_are_still_slow(store, alert):
    decide(store, alert, "fixed")
    add(store, [17, 18], 1.3, commit="c16")
    add(store, [19], 1.3)
    assert alerts(store) == []
    add(store, [20], 1.3)
    assert [(a.id, a.state) for a in alerts(store)] == [(alert.id, "open")]
    add(store, [21, 22])
    assert now(store, alert).state == "fixed"


def test_fixed_lapses_too_where_the_commit_never_changes(store, alert):
    decide(store, alert, "fixed")
    add(store, range(17, 23), 1.3, commit="c16")
    assert [(a.id, a.state) for a in alerts(store)] == [(alert.id, "open")]


@pytest.mark.parametrize("state", ["accepted", "acknowledged", "false_alarm"])
def test_a_decision_on_one_kernel_does_not_cover_eight_more(store, state):
    def only_one(kernel):
        return None if kernel.large and kernel != ONE else {}

    add(store, range(13, 17), 1.3, only_one, selection={"problem": [ONE.problem]})
    first = decide(store, *alerts(store), state)
    add(store, range(17, 21), 1.3)
    (eight,) = (a for a in alerts(store) if a.id != first.id)
    assert eight.state == "open" and set(rows(store, eight)["problem"]) == LARGE - {ONE.problem}
    assert "8 of" in eight.title
    assert (now(store, first).state, now(store, first).kernel_count) == (state, 1)


@pytest.mark.parametrize("state", ["open", "acknowledged"])
def test_a_recovered_alert_cannot_be_opened_and_says_why(store, alert, cli, state):
    decide(store, alert, "acknowledged")
    add(store, range(17, 21))
    assert now(store, alert).state == "recovered"
    assert "has recovered" in cli("triage", alert.id, state, status=2).err
    assert len(triage_history(store, alert, settings=SETTINGS)) == 1
    assert decide(store, alert, "fixed").state == "fixed"
    with pytest.raises(InputError, match="has recovered"):
        decide(store, alert, state)


def test_a_reader_writes_nothing_and_its_settings_are_its_own(store, alert, cli, configure):
    def files():
        paths = (
            path
            for path in store.path.parent.rglob("*")
            if path.is_file() and path.suffix != ".toml"
        )
        return {path: hashlib.sha256(path.read_bytes()).digest() for path in paths}

    ingest(store, [night(17, large_by(2))])
    before, shared = files(), alerts(store)
    configure('[alerts]\nmute = ["*"]')
    assert {one["kind"] for one in cli("alerts", "--all", "--format", "json").json()} == {"stale"}
    assert "muted" in cli("alerts", alert.id).out
    configure("")
    assert cli("alerts", shared[0].id, "--format", "json").json()[0]["state"] == "open"
    assert files() == before and alerts(store) == shared and len(shared) == 2


def test_what_still_is_slow_leads_an_alert_whose_worst_kernel_recovered(store, alert, cli):
    worst = rows(store, alert)["problem"].tolist()
    add(store, range(17, 21), lambda k: 1 if k.problem in worst[:3] else large_by(1.3)(k))
    (record,) = cli("alerts", alert.id, "--format", "json").json()
    assert [row["recovered"] for row in record["kernels"]] == [False] * 6 + [True] * 3
    lead = record["kernels"][0]["problem"]
    assert lead in worst[3:5] and lead in record["reproduce"]
    text = alert_markdown(now(store, alert), rows(store, alert), settings=SETTINGS)
    assert all(text.index(lead) < text.index(back) for back in worst[:3])


def test_a_kernel_that_is_half_way_back_has_not_recovered(store, alert):
    add(store, range(17, 25), 1.12)
    assert (now(store, alert).state, now(store, alert).recovered_count) == ("open", 0)


@pytest.mark.parametrize("state", ["accepted", "false_alarm"])
def test_living_with_a_slow_machine_accepts_no_regression(store, state):
    add(store, range(13, 17), 1, hashes())
    add(store, [17], lambda kernel: 1.7, hashes())
    (machine,) = alerts(store)
    assert decide(store, machine, state).kind == "machine" and alerts(store) == []
    add(store, range(18, 26), 1.5, hashes(lambda kernel: kernel.large))
    (found,) = alerts(store)
    assert (found.kind, found.state, found.commit) == ("regression", "open", sha("c18"))


def test_growth_that_reruns_show_belongs_to_their_commit(store):
    add(store, [13], 1.2)
    decide(store, *alerts(store), "accepted")
    for name in ("again", "once-more"):
        add(store, [13], 2, id=name)
    add(store, range(14, 19), 2)
    (more,) = alerts(store)
    assert (more.base_commit, more.commit) == (sha("c12"), sha("c13"))


def test_an_id_and_its_decision_stay_when_the_first_slow_run_is_dated_earlier(store, alert, cli):
    add(store, range(17, 21), 1.3)
    decide(store, alert, "accepted")
    cli("amend", alert.run, "--date", "2025-01-04")
    assert (now(store, alert).state, now(store, alert).commit) == ("accepted", sha("c14"))
    assert alerts(store) == []


def test_a_sent_machine_alert_is_sent_again_as_a_regression_and_then_no_more(store):
    add(store, range(13, 25), 1, hashes())
    add(store, range(25, 29), 1.3, hashes())
    (machine,) = alerts(store)
    mark_sent(store, "team", machine)
    assert machine.kind == "machine" and unsent(store) == []
    record_confirmation(store, machine, "code", [], settings=SETTINGS)
    (regression,) = unsent(store)
    assert (regression.id, regression.kind) == (machine.id, "regression")
    mark_sent(store, "team", regression)
    add(store, range(29, 33), 1.3, hashes())
    assert unsent(store) == []


def test_a_sent_drift_is_sent_again_only_once_it_has_grown_by_a_tenth(store):
    def drift(days):
        ingest(store, [night(day, large_by(1.007 ** (day - 12))) for day in days])

    drift(range(13, 32))
    mark_sent(store, "team", *alerts(store))
    drift(range(32, 38))
    assert unsent(store) == []
    drift(range(38, 55))
    assert len(unsent(store)) == 1


@pytest.mark.parametrize("cause", ["noise", "machine"])
def test_clearing_the_code_does_not_clear_what_comes_after(store, cause):
    add(store, [13], 1.3)
    record_confirmation(store, *alerts(store), cause, [], settings=SETTINGS)
    assert [a.kind for a in alerts(store)] == ["machine"] * (cause == "machine")
    add(store, [14], 3)
    assert any(a.kind == "regression" and a.ratio > 2 for a in alerts(store))


def test_a_restore_after_a_backfill_keeps_the_id_the_note_and_what_was_sent(store, cli, tmp_path):
    cli("rebuild")  # Writes the run files.
    cli("backup", backup := tmp_path / "backup.duckdb")
    add(store, range(15, 19), 1.3)
    (first,) = alerts(store)
    mark_sent(store, "team", first)
    decide(store, first, "open", "looking")
    add(store, [13, 14], 1.3)
    cli("restore", backup)
    (same,) = alerts(store)
    assert (same.id, same.note, same.commit) == (first.id, "looking", sha("c13"))
    assert unsent(store) == []


@pytest.mark.parametrize("label", ["--project", "--branch", "--device"])
def test_a_decision_follows_its_runs_when_they_are_all_amended(db, cli, label):
    add(store := Store(db), [1])
    add(store, [2], 1.5)
    (alert,) = alerts(store)
    decide(store, alert, "accepted", "kept")
    for day in (1, 2):
        cli("amend", f"run-c{day}-{day}", label, "other")
    moved = now(store, alert)
    assert (moved.id, moved.state, moved.note) == (alert.id, "accepted", "kept")
    assert getattr(moved, label[2:]) == "other" and "Closed" not in moved.evidence[0]


def test_notes_from_a_table_cover_only_what_was_measured_before_them(store, cli, tmp_path):
    ingest(store, [night(day, large_by(1.007 ** (day - 12))) for day in range(13, 71)])
    (drift,) = alerts(store)
    notes = tmp_path / "notes.csv"
    notes.write_text(f"alert,time,state,note,link\n{drift.id},2025-02-03T12:00:00Z,accepted,,\n")
    cli("import", notes)
    (more,) = alerts(store)
    assert now(store, drift).state == "accepted"
    assert now(store, drift).ratio == pytest.approx(1.007**19, abs=0.03)
    assert more.ratio == pytest.approx(1.007**39, abs=0.04)


def test_slowdowns_under_min_change_are_an_alert_once_they_add_up(store, short_blocks):
    def stairs(days):
        ingest(store, [night(day, large_by(1.01 ** (day // 24))) for day in days])

    stairs(range(13, 168))
    assert alerts(store) == []
    stairs(range(168, 336))
    found = alerts(store)
    assert set(alert_kernels(store, found, settings=SETTINGS)["problem"]) == LARGE
    assert np.prod([one.ratio for one in found]) == pytest.approx(1.01**13, abs=0.03)
    for one in found:
        decide(store, one, "accepted")
    assert alerts(store) == []
