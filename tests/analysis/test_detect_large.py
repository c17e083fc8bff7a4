"""No large step that lasts is lost. Histories are made up and seeded."""

import numpy as np
import pytest

from kernwatch.analysis.detect import detect
from kernwatch.analysis.detect.types import Timings


def found(times, **parts):
    changes = detect(Timings(np.atleast_2d(times), **parts)).changes
    return [(c.position, pytest.approx(c.ratio, rel=0.03), c.confirmed) for c in changes]


@pytest.mark.parametrize(
    ("times", "expected"),
    [
        ([100, 200, 200], [(1, 2, False)]),
        ([100, 120, 120], [(1, 1.2, False)]),
        ([100, 200, 200, 200], [(1, 2, True)]),
        ([100, *[120] * 40], [(1, 1.2, True)]),
        ([100, 100, 200, 200], [(2, 2, False)]),
        ([100, 200, 400], [(1, 2, False), (2, 2, False)]),
        ([*[100] * 9, 140, 400, 400, 400], [(9, 1.4, True), (10, 2.86, True)]),
        ([*[100] * 9, 140, 400], [(9, 1.4, False), (10, 2.86, False)]),
        ([*[100] * 9, 130, 100, 130, 130], [(11, 1.3, False)]),
        ([*[100] * 9, 130, 100, 130, 130, 130], [(11, 1.3, True)]),
        ([*[130] * 9, 100, 130, 100, 100, 100], [(9, 0.77, True)]),
        ([200, 100, 100, 100, 100, 100, 100], []),
        ([100, 200, 100, 200, 200, 100, 200], []),
    ],
)
def test_the_shortest_histories(times, expected):
    assert found(times) == expected


@pytest.mark.parametrize("kind", ["plain", "gaps", "swap", "pool", "spell", "stairs", "flips"])
@pytest.mark.parametrize("seed", range(20))
def test_a_large_step_that_lasts_is_reported(kind, seed):
    rng = np.random.default_rng(seed)
    series, start = rng.choice([1, 3, 9, 40]), rng.choice([1, 2, 3, 5, 12, 40])
    nights = start + rng.choice([6, 15, 40])
    logs = rng.normal(0, rng.choice([0, 0.003, 0.01]), (series, nights))
    moved = np.arange(series) < series * rng.choice([0.1, 0.5, 1])
    size = np.log(rng.choice([1.22, 1.5, 4]))
    logs[moved, start:] += size
    machine, since = np.zeros(logs.shape, int), start - 3
    if kind == "gaps":
        logs[:, 1:-3][rng.random((series, nights - 4)) < 0.4] = np.nan
    elif kind == "swap":
        machine[:, max(start + rng.integers(-2, 3), 1) :] = 1
    elif kind == "pool":
        machine[:] = rng.integers(3, size=nights)
    elif kind == "spell" and start > 4:
        first = start + rng.integers(-3, 2)
        logs[:, first : first + rng.integers(1, 5)] += 0.3 * rng.uniform(0.9, 1.1, (series, 1))
    elif kind == "stairs":
        logs[moved, start:] += 0.25 * np.arange(nights - start).clip(max=rng.integers(1, 4))
    elif kind == "flips" and start == 40:
        logs[np.ix_(moved, [5, 6, 15, 16, 25, 26])] += size
    result = detect(Timings(np.exp(logs), np.arange(series) % rng.choice([1, 3]), machine))
    reported = np.zeros(series)
    for change in result.changes + sum((shift.changes for shift in result.shifts), ()):
        reported[change.series] += np.log(change.ratio) * (change.position >= since)
    assert (reported[moved] > 0.7 * size).all()
    assert (reported[~moved] < 0.1).all()


def test_a_step_during_a_long_bad_spell_outlasts_it():
    times = 100 * np.exp(np.random.default_rng(0).normal(0, 0.01, (60, 60)))
    times[:, 30:36] *= 1.2
    times[7, 30:] *= 1.3
    assert found(times, group=np.arange(60) // 15) == [(30, 1.3, True)]


def test_a_bad_spell_that_ended_last_night_is_no_change():
    times = 100 * np.exp(np.random.default_rng(0).normal(0, 0.01, (60, 60)))
    times[:, 56:59] *= np.linspace(1.1, 1.3, 60)[:, None]
    assert found(times, group=np.arange(60) // 15) == []
