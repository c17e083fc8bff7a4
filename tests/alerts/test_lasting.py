"""Ids, states and triage, as nights are added."""

import duckdb
import pytest

from kernwatch.alerts.listing import (
    alert_kernels,
    get_alert,
    kernel_history,
    set_triage,
    triage_history,
    triage_records,
)
from kernwatch.alerts.update import update_alerts
from kernwatch.errors import InputError
from kernwatch.history.runs import Scope
from kernwatch.settings import load_settings
from kernwatch.store.database import Store
from kernwatch.store.ingest import ingest
from made_up import sha
from nights import KERNELS, LARGE, alerts, hashes, large_by, night


def add(store, days, ratio=1):
    ingest(store, [night(day, large_by(ratio)) for day in days])
    update_alerts(store, settings=load_settings())


@pytest.fixture
def alert(store):
    """A slowdown of 30% on the 13th night, confirmed by the 16th."""
    add(store, range(1, 13))
    add(store, range(13, 17), 1.3)
    (found,) = alerts(store)
    return found


def test_a_slowdown_is_unconfirmed_at_first_and_keeps_its_id_and_triage(store):
    add(store, range(1, 13))
    add(store, [13], 1.3)
    (first,) = alerts(store)
    assert not first.confirmed
    set_triage(
        store,
        first.id[:6],
        "acknowledged",
        "on it",
        "https://example.com/1",
        settings=load_settings(),
    )
    for day in range(14, 18):
        add(store, [day], 1.3)
        (later,) = alerts(store)
        assert (later.id, later.state) == (first.id, "acknowledged")
    assert later.confirmed


def test_one_bad_night_closes_with_no_improvement_and_no_wider_threshold(store):
    add(store, range(1, 21))
    noise = kernel_history(store, Scope(), min(LARGE), settings=load_settings())[0].noise
    add(store, [21], 1.5)
    (alert,) = alerts(store)
    for day in range(22, 24):
        add(store, [day])
        assert alerts(store, include_closed=True) == []
        closed = get_alert(store, alert.id, settings=load_settings())
        assert (closed.id, closed.state, closed.cause) == (alert.id, "recovered", "noise")
    assert (
        kernel_history(store, Scope(), min(LARGE), settings=load_settings())[0].noise < 1.3 * noise
    )
    add(store, [24], 1.15)
    (again,) = alerts(store)
    assert again.commit == sha("c24") and again.id != alert.id


def test_a_backfill_narrows_the_range_and_keeps_the_id(store):
    add(store, range(1, 11))
    add(store, range(15, 20), 1.3)
    (wide,) = alerts(store)
    add(store, [11, 12])
    add(store, [13, 14], 1.3)
    (narrow,) = alerts(store)
    assert (narrow.id, narrow.base_commit, narrow.commit) == (wide.id, sha("c12"), sha("c13"))


def test_an_alert_closes_when_its_kernels_recover_and_tells_no_improvement(store, alert):
    for day in range(17, 21):
        add(store, [day])
        assert [(a.id, a.state) for a in alerts(store, include_closed=True)] == [
            (alert.id, "recovered")
        ]
    add(store, range(21, 26), 1.3)
    (second,) = alerts(store)
    assert (
        second.id != alert.id
        and get_alert(store, alert.id, settings=load_settings()).state == "recovered"
    )


def test_an_alert_stays_open_while_some_kernels_are_slow(store, alert):
    ingest(
        store, [night(d, lambda k: large_by(1.3)(k) if k.size > 1500 else 1) for d in (17, 18, 19)]
    )
    (still,) = alerts(store)
    assert (still.id, still.recovered_count) == (alert.id, len(LARGE) - 1)


def test_after_accepted_the_new_level_is_the_baseline(store, alert):
    set_triage(store, alert.id, "accepted", settings=load_settings())
    add(store, range(17, 21), 1.3)
    assert alerts(store) == []
    add(store, range(21, 26))
    assert [found.kind for found in alerts(store)] == ["improvement"]
    assert get_alert(store, alert.id, settings=load_settings()).state == "accepted"


def test_losing_an_improvement_is_a_regression(store):
    add(store, range(1, 11))
    add(store, range(11, 19), 0.7)
    assert [found.kind for found in alerts(store)] == ["improvement"]
    add(store, range(19, 24))
    assert [found.kind for found in alerts(store)] == ["regression"]


def test_an_alert_that_is_regrouped_keeps_its_link_and_triage(store):
    def some(kernel):
        return kernel.large and kernel.size > 1300

    ingest(store, [night(day, None, hashes()) for day in range(1, 13)])
    ingest(store, [night(13, large_by(1.3), lambda k: hashes(some)(k) if some(k) else {})])
    before = alerts(store)
    assert {alert.cause for alert in before} == {"code", "unknown"}
    (smaller,) = (alert for alert in before if alert.cause == "code")
    set_triage(store, smaller.id, "acknowledged", "mine", settings=load_settings())
    ingest(store, [night(13, large_by(1.3), hashes(lambda k: k.large), id="with-hashes")])
    # With another fingerprint this is a night of its own. Both alerts must survive it.
    for alert in before:
        assert get_alert(store, alert.id, settings=load_settings()).state in (
            "open",
            "acknowledged",
        )
    assert get_alert(store, smaller.id, settings=load_settings()).state == "acknowledged"
    assert set(alert_kernels(store, alerts(store), settings=load_settings())["problem"]) == LARGE


def test_a_store_made_again_has_the_same_ids(store, alert, tmp_path):
    again = Store(tmp_path / "again.duckdb")
    ingest(again, [night(day, large_by(1.3 if day > 12 else 1)) for day in range(16, 0, -1)])
    assert [found.id for found in alerts(again)] == [alert.id]


def test_a_store_that_cannot_be_written_is_still_up_to_date(store, alert, cli_process):
    ingest(store, [night(17, lambda kernel: 3 if kernel == KERNELS[0] else large_by(1.3)(kernel))])
    revision = store.revision
    with duckdb.connect(store.path, read_only=True):
        listed = cli_process("alerts", "--format", "json").json()
    assert store.revision == revision
    assert [found["id"] for found in listed if found["kind"] != "stale"] == [
        found.id for found in alerts(store)
    ]
    assert len(alerts(store)) == 2


def test_triage_keeps_its_history_and_can_be_taken_back(store, alert):
    set_triage(store, alert.id, "false alarm", "'; DROP TABLE triage; --", settings=load_settings())
    assert alerts(store) == []
    assert set_triage(store, alert.id, "open", settings=load_settings()).state == "open"
    assert [
        (item.state, item.note) for item in triage_history(store, alert, settings=load_settings())
    ] == [
        ("false_alarm", "'; DROP TABLE triage; --"),
        ("open", ""),
    ]
    assert [record["alert"] for record in triage_records(store)] == [alert.id] * 2


def test_bad_triage_is_refused_and_not_stored(store, alert):
    for arguments, message in [
        (("nothing", "fixed"), "Unknown alert"),
        ((alert.id, "recovered"), "Unknown state"),
        ((alert.id, "fixed", "x" * 10_001), "Shorten it"),
        ((alert.id, "fixed", "", "javascript:alert(1)"), "not a link"),
    ]:
        with pytest.raises(InputError, match=message):
            set_triage(store, *arguments, settings=load_settings())
    assert triage_records(store) == []
