"""`doctor --measure`: whether a card's clocks read true, and its cache flush works."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from kernwatch.collect.doctor import DoctorCheck
from kernwatch.collect.lane import card_environment, profiles
from kernwatch.measure.worker import Worker, WorkerError
from kernwatch.model.device import Card
from kernwatch.model.units import format_bytes, format_time

SPINS_US = (50, 1000)
# What each clock may add to a kernel's time, and how far the card's clock rate may wander.
_OVERHEAD_US = {"profiler": 5, "events": 15, "host": 200}
_RATE_TOLERANCE = 0.05
# A read that misses the cache must take this much longer, or nothing can be told from it.
_MIN_MISS_RATIO, _CPU_MIN_MISS_RATIO = 1.1, 1.5
# The share of that extra time that a read after the flush must take.
_MIN_FLUSHED_SHARE = 0.7
_SECONDS = 120

PROFILER_FIX = (
    "Runs fall back to another clock by themselves; --clock events skips the attempt. On ROCm, "
    "try another torch: its wheel brings the profiler, which loses events before ROCm 7.2.2."
)
_REPORT = "report it with the output of `kernwatch doctor --measure --format json`"


def check_timing(card: Card, clock: str | None, flush: bool) -> Iterator[DoctorCheck]:
    """The profiler has a worker of its own, so that its crash costs no other check."""
    if profiles(card, clock):
        try:
            with _start(card) as worker:
                if fault := worker.call("start_profiler", timeout=_SECONDS):
                    raise WorkerError(fault)
                yield _spin(worker, card, "profiler")
        except WorkerError as error:
            subject = f"{card.label} profiler clock"
            yield DoctorCheck(subject, "failed", str(error), error.log or None, PROFILER_FIX)
    try:
        with _start(card) as worker:
            for fallback in ("host",) if card.vendor == "cpu" else ("events", "host"):
                yield _spin(worker, card, fallback)
            check = judge_flush(card, worker.call("read_us", flush, timeout=_SECONDS))
            if not flush:
                fix = check.fix and "Leave out --no-flush."
                check = replace(check, detail=f"with --no-flush, {check.detail}", fix=fix)
            yield check
    except WorkerError as error:
        fix = f"Check the driver and the card's free memory. If it lasts, {_REPORT}."
        yield DoctorCheck(f"{card.label} timing", "failed", str(error), error.log or None, fix)


def judge_clock(card: Card, clock: str, read_us: Sequence[float]) -> DoctorCheck:
    pairs = list(zip(SPINS_US, read_us, strict=True))
    short = any(read < known * (1 - _RATE_TOLERANCE) for known, read in pairs)
    long = any(read > known * (1 + _RATE_TOLERANCE) + _OVERHEAD_US[clock] for known, read in pairs)
    state, fix = "ok", None
    if long and not short and clock == "host":
        state = "warning"
        fix = "The host is busy or slow to launch. Stop other work before you use this clock."
    elif short or long:
        state = "failed"
        fix = (
            "Make sure that nothing else uses the card and that its clock rate is steady. If it "
            f"lasts, choose another --clock, and {_REPORT}."
        )
    readings = (f"{format_time(read)} for a spin of {format_time(known)}" for known, read in pairs)
    values = {f"spin_{known}_us": round(read, 2) for known, read in pairs}
    detail = f"reads {' and '.join(readings)}"
    return DoctorCheck(f"{card.label} {clock} clock", state, detail, fix=fix, values=values)


def judge_flush(card: Card, read_us: Mapping[str, float]) -> DoctorCheck:
    cached, flushed, uncached = (read_us[name] for name in ("cached", "flushed", "uncached"))
    detail = (
        f"reading {format_bytes(card.llc_bytes // 4)} takes {format_time(flushed)} after the "
        f"flush, {format_time(cached)} from the cache and {format_time(uncached)} from memory"
    )
    state, fix = "ok", None
    if uncached < cached * (_CPU_MIN_MISS_RATIO if card.vendor == "cpu" else _MIN_MISS_RATIO):
        # A virtual machine's CPU may have little of the cache that it reports.
        state = "warning" if card.vendor == "cpu" else "failed"
        detail += ", which are too close to show whether the flush works"
        fix = f"Stop other work that uses this cache, and try again. If it lasts, {_REPORT}."
    elif flushed - cached < _MIN_FLUSHED_SHARE * (uncached - cached):
        state = "failed"
        detail += ", so the flush leaves data in the cache"
        fix = f"Do not trust the times of memory-bound kernels on this card, and {_REPORT}."
    values = {f"{name}_us": round(time, 2) for name, time in read_us.items()}
    return DoctorCheck(f"{card.label} cache flush", state, detail, fix=fix, values=values)


def _spin(worker: Worker, card: Card, clock: str) -> DoctorCheck:
    return judge_clock(card, clock, worker.call("spin_us", clock, SPINS_US, timeout=_SECONDS))


def _start(card: Card) -> Worker:
    service = "kernwatch.measure.calibration:Calibration"
    return Worker(service, replace(card, index=0), environment=card_environment(card))
