"""What this machine can build and measure, in enough detail to diagnose a failure from afar."""

from dataclasses import dataclass


@dataclass(frozen=True)
class DoctorCheck:
    subject: str
    # ok, warning, failed, or info for a plain fact.
    state: str
    detail: str
    log: str | None = None
    # What to do about a warning or a failure.
    fix: str | None = None
    # The numbers in `detail`, where it gives a measurement.
    values: dict[str, float] | None = None
