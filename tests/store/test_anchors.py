"""Facts that come without an anchor get one, and no anchor that comes from outside does harm."""

from dataclasses import replace

import duckdb
import pytest

from kernwatch.alerts.listing import get_alert
from kernwatch.alerts.pending import unsent_alerts
from kernwatch.alerts.update import update_alerts
from kernwatch.history.runs import Scope
from kernwatch.model.alert import AnchorKernel, Confirmation, Triage
from kernwatch.report.links import source_url
from kernwatch.settings import Settings
from kernwatch.store import logbook
from kernwatch.store.anchors import pack
from kernwatch.store.database import Store
from kernwatch.store.events import add_triage
from kernwatch.store.ingest import ingest
from made_up import gemm, sha
from nights import KERNELS, alerts, large_by, night
from released import IDS

FEW = [kernel for kernel in KERNELS if kernel.size % 128 == 0]


def morning(day):
    return f"2025-01-{day:02}T09:00:00Z"


def altered(path, *statements):
    with duckdb.connect(path) as connection:
        for statement in statements:
            connection.execute(statement.format(**IDS))
    return Store(path)


def decided(name, day, state):
    return f"INSERT INTO triage VALUES ('{{{name}}}', '{morning(day)}', '{state}', 'seen', '')"


def shown(store, name):
    return get_alert(store, IDS[name], settings=Settings())


def test_format_1s_decisions_cover_what_had_been_measured_by_then(released):
    """The made-up runs are from long before the decisions that the fixture has."""
    store = altered(
        released,
        "DELETE FROM triage",
        "DELETE FROM confirmations",
        decided("heir", 12, "false_alarm"),
        decided("reopened", 22, "false_alarm"),
        decided("failing", 14, "false_alarm"),
        decided("divided", 19, "fixed"),
        decided("flash", 6, "false_alarm"),
        "INSERT INTO confirmations VALUES "
        "('{flash}', 'nvidia-6', '2025-01-06T08:00:00Z', 'code', [], 1)",
    )
    states = {name: shown(store, name).state for name in IDS}
    assert {name for name in IDS if states[name] != "open"} == {"heir", "merged", "flash"}
    assert {shown(store, name).note for name in ("reopened", "failing", "divided")} == {"seen"}


def test_a_format_1_alert_that_was_sent_as_confirm_found_it_is_not_sent_again(released):
    store = altered(
        released,
        "UPDATE notifications SET channel = 'team'",
        "INSERT INTO confirmations VALUES "
        "('{efficient}', 'nvidia-11', '2025-01-11T08:00:00Z', 'code', [], 1)",
    )
    assert shown(store, "efficient").kind == "regression"
    unsent = unsent_alerts(store, Scope(), "team", settings=Settings())
    assert [one.id for one in unsent if one.kind != "stale"] == [IDS["unsent"]]


def test_a_merged_id_leads_to_its_heir_however_far_apart_they_were(released):
    store = altered(
        released, "UPDATE alerts SET base_run = 'amd-1', run = 'amd-2' WHERE id = '{merged}'"
    )
    assert shown(store, "merged") == shown(store, "heir")
    assert (shown(store, "heir").id, shown(store, "heir").state) == (IDS["heir"], "open")


def test_an_id_stays_with_its_alert_though_a_larger_one_has_split_off(released):
    store = altered(
        released,
        "UPDATE alerts SET split_from = if(id = '{divided}', '{split}', NULL)",
        "UPDATE triage SET alert = '{split}' WHERE alert = '{divided}'",
    )
    for name, count in (("split", 1), ("divided", 3)):
        alert = shown(store, name)
        assert (alert.id, alert.kernel_count, alert.state) == (IDS[name], count, "accepted")


def note_from_a_table(db, nights, seen):
    """The alert that a store with the nights `seen` shows is accepted, and only the note kept."""
    ingest(first := Store(db.with_name("first.duckdb")), seen)
    (alert,) = alerts(first)
    ingest(store := Store(db), nights)
    add_triage(store, [Triage(alert.id, seen[-1].run.started.replace("T02", "T09"), "accepted")])
    update_alerts(store, settings=Settings())
    return get_alert(store, alert.id, settings=Settings()), alerts(store)


@pytest.mark.parametrize(
    ("ratio", "day"),
    [
        (lambda day: 1 if day < 12 else 1.4 if day == 12 else 4, 12),
        (lambda day: 1.02 ** max(day - 8, 0), 16),
    ],
    ids=["step", "drift"],
)
def test_a_note_from_a_table_leaves_open_what_came_after_it(db, ratio, day):
    nights = [night(own, large_by(ratio(own)), of=FEW) for own in range(1, 29)]
    accepted, (excess,) = note_from_a_table(db, nights, nights[:day])
    assert (accepted.state, excess.state) == ("accepted", "open")
    assert accepted.ratio == pytest.approx(ratio(day), rel=0.05)
    assert excess.ratio == pytest.approx(ratio(28) / ratio(day), rel=0.05)


def test_a_note_from_a_table_finds_an_alert_that_a_backfill_has_moved(db):
    def made(day, **header):
        return night(day, large_by(1.3 if day >= 10 else 1), of=FEW, **header)

    seen = [made(day) for day in (*range(1, 9), 16, 17, 18)]
    later = [made(day, started=morning(20)) for day in range(9, 16)]
    accepted, others = note_from_a_table(db, seen + later, seen)
    assert (accepted.state, accepted.commit, others) == ("accepted", sha("c10"), [])


def test_a_damaged_decision_is_a_loss_though_its_anchor_is_sound(history, cli):
    history.path.unlink()
    events = history.logbook_folder / logbook.EVENTS
    events.write_text(events.read_text().replace("on it", "on i7"))
    assert "has a damaged line" in cli("rebuild", status=3).err


EVIL = "<a href=javascript:x>[x](https://evil.example) $(x)"
KERNEL = AnchorKernel(gemm(1024), "iree", "default", "profiler", 9.0, 99.0, 0.0, 0.0, EVIL, EVIL)
EDITS = [
    *({key: EVIL} for key in ("kind", "verdict", "cause", "state", "date", "id", "line")),
    *({key: EVIL} for key in ("link", "note", "project", "run", "base_run", "commit")),
    *({"ratio": ratio} for ratio in (0, -1, 1e308, None)),
    *({"date": date, "run": "gone"} for date in ("0001-01-01", "9999-12-31T00:00:00+05:00")),
    {"kernel_count": -(10**30), "recovered_count": 10**30, "time_lost_us": -1e308},
    {"base_run": "run-c13-13", "run": "run-c1-1"},
    {"verdict": "broken"},
]
BODIES = [
    {"alert": EVIL, "time": EVIL},
    {"last_run": EVIL, "kernels": EVIL},
    *({"kernels": pack([KERNEL._replace(base_us=us)] * 2)} for us in (0.0, -1.0, 1e-320, None)),
    {"kernels": pack([KERNEL._replace(problem=EVIL), KERNEL._replace(backend=EVIL, noise=-1.0)])},
]


@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_no_imported_anchor_stops_a_command_or_gives_a_link(history, cli, tmp_path):
    (alert,) = alerts(history)
    with history.read() as connection:
        real = next(e for e in logbook.stored_events(connection) if e.kind == "anchor")
    bodies = [{"shown": real.body["shown"] | edit} for edit in EDITS] + BODIES
    names, events = [f"abcdef{number:04}" for number in range(len(bodies))], []
    for name, body in (*zip(names, bodies, strict=True), (EVIL, {})):
        events.append(replace(real, subject=name, body=real.body | body).sealed())
        events.append(logbook.event_of(Triage(name, real.time, "acknowledged")))
    events += map(
        logbook.event_of,
        (Triage(names[-1], real.time, EVIL), Confirmation(names[-1], "", real.time, EVIL, [], 0)),
    )
    (folder := tmp_path / "other.runs/.logbook").mkdir(parents=True)
    (folder / logbook.EVENTS).write_bytes(logbook.text_of(event.line() for event in events))
    cli("import", history.journal_folder / "run-c1-1.jsonl.gz", folder.parent, status=None)
    with history.read() as connection:
        assert {e.id for e in events} <= {e.id for e in logbook.stored_events(connection)}

    assert get_alert(history, alert.id, settings=Settings()).state == "acknowledged"
    cli("alerts", "--all")
    cli("notify", "--dry-run")
    for name in names:
        if (done := cli("alerts", name, "--format", "json", status=None)).status:
            assert "Unknown alert" in done.err
        else:
            (record,) = done.json()
            assert EVIL not in [record[key] for key in ("id", "state", "link", "note", "kind")]
            cli("alerts", name)
    cli("check")
    assert source_url("iree", "../../x#").endswith("/iree/commit/..%2F..%2Fx%23")
