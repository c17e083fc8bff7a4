import itertools
from types import SimpleNamespace

import pytest

from kernwatch.runner.measure import sampling
from kernwatch.runner.measure.sampling import (
    DeviceEvent,
    LostEvents,
    NoEvents,
    Samples,
    split_calls,
)


def clock_of(times):
    source = itertools.cycle(times)
    return lambda turns: Samples([next(source) for _ in turns])


def test_a_steady_kernel_settles_at_once_despite_a_spike():
    timing = sampling.sample(clock_of([100] * 9 + [900]))
    assert (timing.time_us, timing.settled, len(timing.samples.times_us)) == (100, True, 20)


def test_a_kernel_that_never_settles_is_flagged():
    timing = sampling.sample(clock_of([100, 150]))
    assert not timing.settled
    assert timing.noise > sampling.TARGET_NOISE


def test_a_kernel_is_sampled_until_its_interval_is_tight():
    timing = sampling.sample(clock_of([97, 98, 100, 102, 103, 100, 104, 96, 100]))
    assert (timing.settled, timing.time_us) == (True, 100)
    assert timing.noise <= sampling.TARGET_NOISE
    assert 20 < len(timing.samples.times_us) < sampling.MAX_SAMPLES


@pytest.mark.parametrize(
    ("times_us", "count"), [([10], 20), ([1300], 8), ([9000], 6), ([5e6], 3), ([2000, 2200], 190)]
)
def test_a_longer_kernel_gets_fewer_samples_if_it_is_steady(monkeypatch, times_us, count):
    source, spent = itertools.cycle(times_us), []
    monkeypatch.setattr(sampling, "time", SimpleNamespace(monotonic=lambda: sum(spent) / 1e6))

    def call():
        spent.append(next(source))
        return spent[-1]

    timing = sampling.sample(lambda turns: Samples([call() for _ in turns]))
    assert len(timing.samples.times_us) == count


def trace(text):
    """One event a letter, 10 µs apart and 2 µs long; `|` is the flush and `.` the marker."""
    return [DeviceEvent(10_000 * (place + 1), 2000, name) for place, name in enumerate(text)]


def split(events, calls):
    return split_calls(events, "|", ".", calls)


def test_a_call_is_its_events_without_the_flush_and_the_check():
    samples = split(reversed(trace("||.|fab.xy|fab.xyz||")), calls=2)
    assert samples == Samples(times_us=[6, 6], spans_us=[22, 22], names=["f", "a", "b"])


@pytest.mark.parametrize(
    ("intervals", "time", "span"),
    [
        ([(0, 200), (206, 200)], 400, 406),
        ([(0, 200), (31, 200)], 231, 231),
        ([(0, 200), (10, 20), (50, 20), (300, 10)], 210, 310),
    ],
    ids=["in turn", "side by side", "within another"],
)
def test_overlap_counts_once(intervals, time, span):
    call = [DeviceEvent(100_000 + 1000 * start, 1000 * length, "a") for start, length in intervals]
    samples = split([*trace(".|"), *call, DeviceEvent(900_000, 1000, ".")], calls=1)
    assert (samples.times_us, samples.spans_us) == ([time], [span])


WHOLE = "|.|ab.x|ab.x|ab.x|"


@pytest.mark.parametrize("lost", [place for place, name in enumerate(WHOLE[:-1]) if place])
def test_a_lost_event_never_changes_a_time(lost):
    events = trace(WHOLE)
    if events.pop(lost).name == "x":
        assert split(events, calls=3).times_us == [4, 4, 4]
    else:
        with pytest.raises(LostEvents):
            split(events, calls=3)


@pytest.mark.parametrize("text", [".xa.xa.", ".|a|b.|a|b.", ".|a.b.|a.b."])
def test_a_trace_that_cannot_be_cut_into_calls_gives_no_time(text):
    with pytest.raises(LostEvents):
        split(trace(text), calls=2)


@pytest.mark.parametrize("event", [DeviceEvent(25_000, 0, "a"), DeviceEvent(0, 2000, "a")])
def test_an_event_without_a_time_is_lost(event):
    with pytest.raises(LostEvents, match="no time"):
        split([*trace(".|b."), event], calls=1)


def test_seeing_nothing_is_told_apart():
    with pytest.raises(NoEvents):
        split(trace(".|.x|.x|"), calls=2)
