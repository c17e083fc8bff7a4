"""The sentences that say what became of an alert."""

from datetime import datetime

from kernwatch.alerts.wording import outcome
from kernwatch.model.alert import Confirmation, Triage
from kernwatch.model.alert_settings import Mute

SHOWN_AGAIN = "Later runs show the move again."
CREPT = (
    "No step was seen: it crept up, or changed during a long absence. It is measured from the last "
    "level that was reported."
)
ADDED_UP = (
    "No one kernel moved beyond its noise, so each is given their common move. The table has the "
    "times that they showed."
)
CLOSED = {
    "hidden": "Closed: one of its runs is hidden.",
    "moved": "Closed: one of its runs has moved.",
    "dropped": "Closed: its commit is no longer on the branch.",
    "muted": "Closed: its kernels are muted.",
    "min_change": "Closed: its change is under the setting min_change.",
    "passed": "Closed: later runs did not reproduce it.",
    "noise": "Closed: running its binaries again showed only noise.",
    "regrouped": "Closed: these kernels are no longer part of it.",
}
CLOSED_IN_BRIEF = {
    "hidden": "run hidden",
    "moved": "run moved",
    "dropped": "commit dropped",
    "muted": "muted",
    "min_change": "under min_change",
    "passed": "not reproduced",
    "noise": "noise",
    "regrouped": "kernels left it",
}


def is_before(time: str, other: str) -> bool:
    return bool(other) and datetime.fromisoformat(time) < datetime.fromisoformat(other)


def _moment(time: str) -> str:
    return f"{time[:16].replace('T', ' ')} UTC"


def _marked(decision: Triage) -> str:
    return f"marked {decision.state.replace('_', ' ')} on {decision.time[:10]}"


def run_again(found: Confirmation) -> list[str]:
    return [f"Run again at {_moment(found.time)}: {outcome(found.cause)}.", *found.evidence]


def beyond_decision(decision: Triage) -> str:
    return (
        f"This is on top of the alert {decision.alert}, which was {_marked(decision)}, and is "
        "measured from the level seen then."
    )


def overruled(decision: Triage) -> str:
    since = "still show it" if decision.state == "fixed" else "have confirmed it"
    return f"Open again: it was {_marked(decision)}, but later runs {since}."


def no_longer_machine(decision: Triage) -> str:
    return f"Open again: it was {_marked(decision)}, when it seemed to be the machine."


def mute_sentence(mute: Mute) -> str:
    patterns, reason = ", ".join(mute.kernels), f": {mute.reason}" if mute.reason else "."
    if mute.has_ended:
        return f"The mute of {patterns} ended on {mute.until}{reason}"
    until = f" until {mute.until}" if mute.until else ""
    return f"Muted{until}, {patterns}{reason}"


def small_slowdowns(title: str, workload: str) -> str:
    return f"Small slowdowns add up in {workload}: {title}"


def inherited(branch: str, alert_id: str) -> str:
    return f"Inherited from {branch}, where it is the alert {alert_id}."


def kernels_elsewhere(alert_id: str) -> str:
    return f"Some of its kernels are in the alert {alert_id}, which is not closed."
