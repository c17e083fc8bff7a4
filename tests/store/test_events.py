import json
from dataclasses import replace

from kernwatch.model.alert import Confirmation, Triage
from kernwatch.model.kernel import digest
from kernwatch.store import events, logbook
from kernwatch.store.database import Store
from nights import blank_anchor

LATER = {
    "time": "2025-03-01T00:00:00Z",
    "author": "é",
    "kind": "budget",
    "subject": "run-c1-1",
    "body": {"hidden": [1, {"a": None}], "state": 2.5},
}
LATER["id"] = digest(*(LATER[key] for key in ("time", "kind", "subject", "body")))


def stored(store):
    with store.read() as connection:
        return logbook.stored_events(connection)


def test_an_unknown_kind_is_kept_through_rebuild_backup_and_import(
    history, cli, contents, tmp_path
):
    before = contents(history)
    with (history.logbook_folder / logbook.EVENTS).open("a") as file:
        file.write(json.dumps(LATER) + "\n")
    assert cli("check", "--format", "json", status=3).json()[0]["subject"] == "budget"
    cli("rebuild")
    after = contents(history)
    after["FROM events"] = [row for row in after["FROM events"] if LATER["id"] not in row]
    assert after == before
    cli("backup", backup := tmp_path / "backup.duckdb")
    cli("import", Store(backup).journal_folder, "--db", other := tmp_path / "other.duckdb")
    for store in (history, Store(backup), Store(other)):
        assert LATER in map(vars, stored(store))


def test_an_old_logbook_and_exported_notes_add_nothing_to_the_migrated_store(released, cli):
    store, other = Store(released), Store(released.with_name("other.duckdb"))
    cli("import", store.journal_folder, "--db", other.path)
    before = stored(store)
    assert {event.id for event in stored(other)} == {event.id for event in before}
    notes = released.with_name("notes.csv")
    cli("export", "--output", released.with_name("all.csv"), "--notes", notes, "--op", "conv")
    cli("import", notes, other.journal_folder)
    assert stored(store) == before


def test_the_newest_note_applies_and_of_two_with_one_time_the_last(db):
    first = Triage("a", "2025-01-02T00:00:00Z", "accepted")
    notes = [first, replace(first, state="open"), replace(first, time="2025-01-01T00:00:00.5Z")]
    assert events.add_triage(Store(db), notes * 2) == 3
    times = "2025-01-02T00:00:00.000250Z", "2025-01-01T00:00:00Z"
    tries = [Confirmation("a", "r", time, "code", ["“x”", "null"], 3) for time in times]
    for confirmation in tries:
        events.add_confirmation(Store(db), confirmation, blank_anchor(confirmation))
    with Store(db).read() as connection:
        assert [note.state for note in events.read_triage(connection)[1:]] == ["accepted", "open"]
        assert events.read_confirmations(connection) == tries


def test_hiding_applies_after_a_mark_from_a_clock_that_was_ahead(db):
    store = Store(db)
    with store.write() as connection:
        ahead = logbook.Hiding("run", "2999-01-01T00:00:00Z", True, "")
        logbook.add_events(connection, [logbook.event_of(ahead)])
    for hidden in (False, True):
        events.set_hidden(store, "run", hidden=hidden)
        with store.read() as connection:
            assert bool(events.read_hidden_names(connection)) == hidden


def test_a_note_that_rotted_in_the_logbook_is_mended_from_the_store(history, cli, contents):
    before, path = contents(history), history.logbook_folder / logbook.EVENTS
    path.write_text(path.read_text().replace("on it", "on i7"))
    cli("rebuild")
    assert contents(history) == before
