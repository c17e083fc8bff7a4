"""What a writer does after it has stored something: warm the cache, and record new ids."""

from dataclasses import replace
from os import W_OK, access

from kernwatch.alerts.current import current_alerts
from kernwatch.alerts.stale import possible_ids
from kernwatch.model.run import now
from kernwatch.settings import Settings
from kernwatch.store import anchors
from kernwatch.store.database import Store
from kernwatch.store.late_anchors import add_missing_anchors


def update_alerts(store: Store, *, settings: Settings) -> None:
    """An id is anchored when it first appears, so that its link outlives the alert."""
    current, time = current_alerts(store, settings=settings), now()
    known = dict(current.facts.by_id)
    new = {
        entry.alert.id: own.anchor(entry, time)
        for own in current.every_line()
        for entry in own.listed
        # One that a branch inherits keeps the id that its first kernel and night give it.
        if entry.alert.id not in known and entry.head > own.timeline.fork
    }
    with store.read() as connection:
        loose = {name for name, _ in anchors.read_unanchored(connection)}
    if unknown := loose - known.keys() - new.keys():
        unknown -= possible_ids(current.history.runs)
        found = {name: current.leads[name] for name in unknown if name in current.leads}
        for name, (own, entry) in (found | current.guess(unknown - found.keys())).items():
            new[name] = replace(own.anchor(entry, time), alert=name)
    known |= new
    if (new or loose & known.keys()) and access(store.path, W_OK):
        with store.write() as connection:
            anchors.add_anchors(connection, new.values())
            add_missing_anchors(connection, [known[name] for name in loose & known.keys()])
