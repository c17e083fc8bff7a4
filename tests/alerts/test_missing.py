"""Kernels that stop being run, and a collector that stops running."""

from dataclasses import replace
from datetime import UTC, datetime, timedelta

import pytest

from kernwatch.alerts.listing import alert_kernels, list_alerts, set_triage
from kernwatch.history.runs import Scope
from kernwatch.model.alert_settings import AlertSettings
from kernwatch.model.run import iso
from kernwatch.settings import Settings
from kernwatch.store.ingest import ingest
from made_up import sha
from nights import LARGE, alerts, night

NIGHTLY = {"suite": ["nightly"]}


def large_are(values):
    return lambda kernel: values if kernel.large else {}


def add(store, days, fields=None, **header):
    ingest(store, [night(day, None, fields, **header) for day in days])


@pytest.mark.parametrize("header", [{"selection": NIGHTLY}, {}, {"kind": "imported"}])
@pytest.mark.parametrize(
    ("values", "words", "verdict"),
    [
        ({"status": "unsupported"}, "became unsupported", "broken"),
        (None, "went missing", "removed"),
    ],
)
def test_they_are_an_alert_until_they_return(store, short_blocks, header, values, words, verdict):
    add(store, range(1, 6), **header)
    add(store, [6], large_are(values), **header)
    (first,) = alerts(store)
    assert (first.kind, first.commit) == ("failure", sha("c6"))
    assert first.title.endswith(f"9 of 9 kernels {words}")
    add(store, range(7, 50), large_are(values), **header)
    (later,) = alerts(store, include_closed=True)
    assert (later.id, later.state, later.confirmed) == (first.id, "open", True)
    rows = alert_kernels(store, [later], settings=Settings())
    assert set(rows["problem"]) == LARGE and set(rows["verdict"]) == {verdict}
    add(store, [50], **header)
    assert [(a.id, a.state) for a in alerts(store, include_closed=True)] == [
        (first.id, "recovered")
    ]


def test_times_that_stay_suspect_are_an_alert(store):
    add(store, [1, 2])
    add(store, range(3, 7), suspect := large_are({"suspect": "lost events", "clock": "events"}))
    assert alerts(store) == []
    add(store, [7], suspect)
    (alert,) = alerts(store)
    assert alert.title.endswith("9 of 9 kernels gave only suspect times")
    assert alert.commit == sha("c3") and "lost events" in alert.evidence[0]
    add(store, [8])
    assert alerts(store) == []


def test_accepting_that_they_are_unsupported_does_not_accept_wrong_answers(store):
    add(store, [1, 2])
    add(store, [3], large_are({"status": "unsupported"}))
    set_triage(store, alerts(store)[0].id, "accepted", settings=Settings())
    add(store, [4], large_are({"status": "unsupported"}))
    assert alerts(store) == []
    add(store, [5], large_are({"status": "wrong"}))
    assert [a.title.endswith("gave wrong answers") for a in alerts(store)] == [True]


@pytest.mark.parametrize(
    "header",
    [{"selection": {"op": ["gemm"]}}, {"selection": NIGHTLY, "complete": False}, {}],
    ids=["another selection", "cut short", "unknown selection"],
)
def test_a_run_that_did_not_set_out_or_get_to_them_is_no_alert(store, header):
    add(store, range(1, 6), selection=NIGHTLY)
    add(store, [6, 7], large_are(None), **header)
    assert alerts(store, include_closed=True) == []


def test_files_with_a_weekly_extra_or_with_only_a_few_kernels_are_no_alert(store):
    for day in range(1, 17):
        add(store, [day], large_are({} if day % 7 == 0 else None), kind="imported")
    add(store, [17], lambda kernel: {} if kernel.size < 300 else None, kind="imported")
    assert alerts(store, include_closed=True) == []


def test_a_kernel_that_moves_to_another_clock_is_not_missing(store):
    add(store, range(1, 4), selection=NIGHTLY)
    add(store, range(4, 7), large_are({"clock": "events"}), selection=NIGHTLY)
    assert alerts(store, include_closed=True) == []


def test_silence_is_measured_between_runs(store):
    start, settings = (
        datetime(2025, 1, 1, tzinfo=UTC),
        Settings(alerts=AlertSettings(overdue_hours=6)),
    )

    def run_at(hours):
        data, time = night(hours + 1), iso(start + timedelta(hours=hours))
        return replace(data, run=replace(data.run, started=time))

    def silences(hours):
        today = start + timedelta(hours=hours)
        found = list_alerts(store, Scope(), settings=settings, include_closed=True, today=today)
        return [(alert.state, alert.title.partition(" for ")[2]) for alert in found]

    ingest(store, map(run_at, range(0, 73, 4)))
    assert silences(75) == []
    assert silences(80) == [("open", "8 h")]
    ingest(store, [run_at(81)])
    assert silences(82) == [("recovered", "9 h")]


def test_a_collector_that_was_marked_fixed_must_run_again(store):
    def silences(days):
        today = datetime.now(UTC) + timedelta(days=days)
        return list_alerts(store, Scope(), settings=Settings(), today=today)

    add(store, range(1, 8))
    set_triage(store, silences(0)[0].id, "fixed", settings=Settings())
    assert silences(1) == [] and [alert.state for alert in silences(2)] == ["open"]
