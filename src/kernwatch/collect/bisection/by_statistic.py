"""Bisecting on a statistic of the compiled code. Nothing is run."""

from typing import Any

from kernwatch.collect.bisection.search import Side, narrow
from kernwatch.collect.bisection.session import Finding, Session, Step
from kernwatch.errors import InputError, unknown
from kernwatch.model.occupancy import is_unrounded

STATISTICS = (
    *("builds", "matrix_instructions", "spills", "occupancy", "code_hash", "vgprs", "sgprs"),
    *("lds_bytes", "scratch_bytes", "occupancy_limit", "instructions", "matrix_kind", "threads"),
    *("dispatches", "workgroups", "pipeline", "tile", "reduction_tile"),
)
# Where none is named: the first of these that differs between the ends.
_TELLING = STATISTICS[:5]
# For these, None is a value and not a lack of one.
_MAY_BE_NONE = ("matrix_kind", "pipeline", "tile", "reduction_tile")


def require_statistic(name: str) -> None:
    if name not in STATISTICS:
        raise unknown("statistic", name, STATISTICS)


def value_of(step: Step, statistic: str) -> Any:
    """None if the revision cannot tell."""
    entry = step.entry
    if statistic == "builds":
        # A compiler that ran out of time has given no verdict on the source.
        return entry.status == "built" if entry and entry.status != "timeout" else None
    if statistic == "code_hash":
        return step.code
    if entry is None or statistic not in (entry.codegen or {}):
        return None
    value = (entry.codegen or {})[statistic]
    return "none" if value is None and statistic in _MAY_BE_NONE else value


def bisect_statistic(session: Session, statistic: str | None) -> Finding:
    # A resumed step with such an occupancy is built again, so that all steps count LDS alike.
    for place, saved in list(session.steps.items()):
        if saved.entry and is_unrounded(saved.entry.codegen or {}):
            del session.steps[place]
    about_building = statistic in (None, "builds")
    session.require_ends(lambda step: step.entry if about_building else step.code)
    first, last = session.steps[0], session.steps[session.last]
    if statistic is None:
        statistic = next((name for name in _TELLING if _differs(first, last, name)), "code_hash")
        session.require_ends(lambda step: value_of(step, statistic) is not None)
        session.say(f"Bisecting on {statistic}; --codegen chooses another statistic.")
    old, new = value_of(first, statistic), value_of(last, statistic)
    if old is None or new is None:
        known = [name for name in STATISTICS if value_of(first, name) is not None]
        raise InputError(
            f"Code for {session.target} does not tell {statistic}. Choose from: {', '.join(known)}."
        )
    if old == new:
        alike = f"has {statistic} {value_text(old)}"
        if statistic == "builds":
            alike = "builds" if old else "fails to build"
        return session.not_reproduced(f"{alike} both")
    first.side, last.side = "old", "new"

    def side(place: int) -> Side:
        step = session.build(place)
        step.side = _nearer(value_of(step, statistic), old, new)
        return step.side

    step = narrow(range(session.last + 1), side)
    before, after = (value_of(session.steps[place], statistic) for place in step)
    what = f"{statistic} {value_text(before)} → {value_text(after)}"
    if (before, after) != (old, new):
        what += f" (over the whole range {value_text(old)} → {value_text(new)})"
    return session.blame(step, what, statistic=statistic)


def _differs(first: Step, last: Step, statistic: str) -> bool:
    old, new = value_of(first, statistic), value_of(last, statistic)
    return old is not None and new is not None and old != new


def _nearer(value: Any, old: Any, new: Any) -> Side:
    """A count that leaves or reaches zero is a change in kind, however small."""
    if value is None:
        return None
    if isinstance(old, str):
        return "old" if value == old else "new"
    if not (old and new):
        return "old" if bool(value) == bool(old) else "new"
    return "old" if abs(value - old) < abs(value - new) else "new"


def value_text(value: Any) -> str:
    if isinstance(value, bool):
        return "yes" if value else "no"
    return f"{value:g}" if isinstance(value, float) else str(value)
