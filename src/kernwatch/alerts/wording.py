"""Titles and evidence. Alerts are stored with their sentences, so these are below `report`."""

_OUTCOMES = {
    "code": "the code is the cause",
    "machine": "the code is not the cause; the machine is",
    "noise": "the code is not the cause, and the move has passed",
    "unknown": "not settled",
}


def outcome(cause: str) -> str:
    """What timing an alert's binaries again showed."""
    return _OUTCOMES[cause]
