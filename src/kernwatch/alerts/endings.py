"""Whether an alert that is over has recovered, or was closed by something else."""

from collections.abc import Callable
from typing import NamedTuple

from kernwatch.alerts import notices
from kernwatch.alerts.closed import by_settings, elsewhere, why_closed
from kernwatch.alerts.current import CurrentAlerts
from kernwatch.alerts.people import kernels_of
from kernwatch.model.alert import Alert, AnchorKernel
from kernwatch.store.anchors import unpack

RECOVERED = "recovered"


class Ending(NamedTuple):
    # RECOVERED, or a key of `notices.CLOSED`.
    reason: str
    sentences: list[str]
    # Whether the alert goes on for other kernels than these.
    is_partial: bool = False


def kernels_shown(
    current: CurrentAlerts, name: str, is_chosen: Callable[[str, str], bool] | None
) -> list[AnchorKernel]:
    """All that were ever recorded under this id."""
    every = (one for own in current.facts.anchors if own.alert == name for one in unpack(own))
    return list({one[:4]: one for one in every if not is_chosen or is_chosen(*one[:2])}.values())


def ending_of(
    current: CurrentAlerts, alert: Alert, shown: list[AnchorKernel], back_at: str | None
) -> Ending:
    """For the `shown` kernels, none of which is still affected in the alert.

    `back_at` is the commit at which those that it still has had recovered.
    """
    if not current.find(alert.id, alert.line):
        return Ending(*why_closed(current, current.facts.by_id[alert.id], shown))
    kept = {one[:2] for one in kernels_of(current, alert)}
    gone = [one for one in shown if one[:2] not in kept]
    if found := by_settings(current.settings, gone, alert.metric, len(shown)):
        return Ending(*found)
    if back_at:
        return Ending(RECOVERED, [f"Back at {back_at[:8]}."])
    if gone and len(gone) == len(shown):
        anchor = current.facts.by_id.get(alert.id)
        where = elsewhere(current, anchor, gone) if anchor else []
        return Ending("regrouped", [notices.CLOSED["regrouped"], *where])
    return Ending("noise", [notices.CLOSED["noise"]])
