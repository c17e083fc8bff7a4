"""What the detector makes of single series and families. Histories are made up and seeded."""

import numpy as np
import pytest

from kernwatch.analysis.detect import detect
from kernwatch.analysis.detect.types import Timings
from kernwatch.errors import InputError


def quiet(series=1, nights=60, noise=0.01, seed=0):
    return 100 * np.exp(np.random.default_rng(seed).normal(0, noise, (series, nights)))


def found(times, **parts):
    return [(c.series, c.position, c.confirmed) for c in detect(Timings(times, **parts)).changes]


def test_a_step_is_described_in_full():
    times = quiet()
    times[0, 30:] *= 1.2
    times[0, 28:30] = np.nan
    result = detect(Timings(times))
    (change,) = result.changes
    assert (change.position, change.previous, change.end) == (30, 27, None)
    assert change.confirmed
    assert (change.before, change.after) == pytest.approx((100, 120), rel=0.005)
    assert change.ratio == pytest.approx(1.2, rel=0.005)
    assert 0.007 < change.noise == result.noise[0] < 0.013
    assert change.evidence > 50
    assert result.levels[0, [0, 59]] == pytest.approx([change.before, change.after])
    assert np.isnan(result.levels[0, 28:30]).all()


@pytest.mark.parametrize("history", [2, 3, 5, 10, 40])
def test_a_large_slowdown_shows_at_once_and_is_confirmed_on_the_third_night(history):
    times = quiet(nights=history + 8)
    times[0, history:] *= 1.5
    for nights in range(1, 9):
        assert found(times[:, : history + nights]) == [(0, history, nights >= 3)]


def test_one_night_of_history_is_enough_for_a_large_slowdown():
    assert found([[10, 15]]) == [(0, 1, False)]
    assert found([[10, 10.3]]) == []


@pytest.mark.parametrize("history", [1, 2, 3, 10, 40])
@pytest.mark.parametrize("bad_nights", [1, 2])
def test_bad_nights_that_revert_leave_nothing(history, bad_nights):
    times = quiet(nights=history + 10)
    times[0, history : history + bad_nights] *= 1.6
    for nights in range(history + bad_nights + 1, history + 11):
        assert found(times[:, :nights]) == []


def test_a_bad_night_does_not_widen_the_threshold():
    times = quiet(nights=20)
    times[0, 15] *= 3
    times[0, 19] *= 1.1
    assert found(times) == [(0, 19, False)]


@pytest.mark.parametrize("gap", [2, 3, 6])
def test_a_second_regression_within_days_is_found_too(gap):
    times = quiet()
    times[0, 30:] *= 1.15
    times[0, 30 + gap :] *= 1.15
    assert found(times[:, : 31 + gap]) == [(0, 30, True), (0, 30 + gap, False)]
    assert found(times) == [(0, 30, True), (0, 30 + gap, True)]


def test_a_drift_is_one_change_over_its_range():
    times = quiet(nights=100, noise=0.005) * np.interp(np.arange(100), [30, 70], [1, 1.2])
    (change,) = detect(Timings(times)).changes
    assert (change.position, change.end) == pytest.approx((31, 70), abs=3)
    assert change.ratio == pytest.approx(1.2, rel=0.01)


@pytest.mark.parametrize("rate", [1.02, 1.05])
def test_the_stairs_that_siblings_fit_to_a_steep_drift_are_no_shared_noise(rate):
    times = quiet(series=48, nights=34)
    times[:9] *= rate ** np.maximum(np.arange(34) - 13, 0)
    changes = detect(Timings(times, np.arange(48) // 24)).changes
    assert [(change.series, change.end is None) for change in changes] == [
        (row, False) for row in range(9)
    ]


def test_a_long_stay_at_the_usual_one_of_two_levels_is_no_step():
    times = quiet(nights=70)
    times[0, [5, 6, 12, 13, 20, 21, 27, 28, 35, 36]] /= 2
    assert found(times) == []


def test_slowdowns_too_small_to_tell_add_up():
    times = quiet(nights=100, noise=0.001) * 1.01 ** (np.arange(100) // 20)
    (change,) = detect(Timings(times)).changes
    assert (change.position, change.end) == (20, 80)
    assert change.ratio == pytest.approx(1.04, abs=0.003)


@pytest.mark.parametrize("stay", [1, 4, 8])
@pytest.mark.parametrize("seed", range(3))
def test_a_series_that_flips_alerts_only_beyond_both_levels(stay, seed):
    high = np.repeat(np.random.default_rng(seed).random(160 // stay) < 0.4, stay)
    times = quiet(nights=160, seed=seed) * np.where(high, 1.2, 1)
    result = detect(Timings(times))
    assert result.unstable.tolist() == [True]
    assert result.changes == ()
    times[0, 140:] *= 1.7
    assert found(times) == [(0, 140, True)]


def test_thousands_of_unchanged_series_raise_nothing():
    noise = np.linspace(0.01, 0.03, 3000)[:, None]
    times = quiet(3000, 50, noise)
    for nights in (3, 7, 15, 50):
        result = detect(Timings(times[:, :nights], np.arange(3000) // 50))
        assert not [change for change in result.changes if change.confirmed]
        assert len(result.changes) <= 3
        assert result.unstable.sum() <= 3


def test_siblings_lower_the_evidence_asked():
    times = quiet(400, 40)
    times[:10, 36:] *= 1.2
    times[10:20, 36:] *= 1.03

    def small_ones(group):
        return sum(10 <= series < 20 and sure for series, _, sure in found(times, group=group))

    assert small_ones(np.arange(400) // 20) >= 8
    assert small_ones(np.arange(400)) <= 3


def test_noise_is_borrowed_from_series_of_like_size():
    times = np.vstack([quiet(200, 4, 0.15) / 100, quiet(200, 4, 0.005, seed=1) * 10])
    times[[0, 300], 3] = times[[0, 300], :3].mean(axis=1) * 1.15
    assert found(times) == [(300, 3, False)]


def test_noisy_samples_keep_a_young_series_quiet():
    assert found([[10, 10, 13]] * 2, noise_hint=[0.01, 0.2]) == [(0, 2, False)]


def test_the_smallest_change_is_a_setting():
    times = quiet(noise=0.002)
    times[0, 30:] *= 1.04
    assert len(detect(Timings(times)).changes) == 1
    assert detect(Timings(times), min_change=0.05).changes == ()


def test_rounding_is_not_a_change_but_a_step_in_a_constant_series_is():
    times = np.full((3, 40), 1.0)
    times[1] = quiet(1, 40, 0.003)[0].round() / 100
    times[2, 20:] = 1.1
    assert found(times) == [(2, 20, True)]


@pytest.mark.parametrize("bad", [0, -5, np.nan, np.inf, 1e300])
def test_invalid_times_are_gaps(bad):
    times = quiet(8)
    times[0, 20:30] = times[1] = times[:, -1] = bad
    result = detect(Timings(times))
    assert result.changes == ()
    assert np.isnan(result.levels[0, 20:30]).all()
    assert np.isnan(result.noise[1])


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("seed", range(60))
def test_any_history_gives_a_consistent_answer(seed):
    rng = np.random.default_rng(seed)
    shape = rng.choice([0, 1, 2, 7, 30]), rng.choice([0, 1, 2, 3, 4, 5, 6, 9, 14, 50])
    steps = (rng.random(shape) < 0.1) * rng.normal(0, 0.5, shape) + (rng.random(shape[1]) < 0.1)
    times = np.exp(steps.cumsum(axis=1) + rng.normal(0, rng.choice([0, 0.02, 2]), shape))
    times[rng.random(shape) < rng.choice([0, 0.2, 0.9])] = np.nan
    machine = (rng.random(shape) < rng.choice([0, 0.05, 0.5])).cumsum(axis=1) % 3
    given = times.copy()
    result = detect(Timings(times, rng.integers(3, size=shape[0]), machine))
    np.testing.assert_array_equal(times, given)
    np.testing.assert_array_equal(np.isfinite(result.levels), np.isfinite(times))
    for change in result.changes + sum((shift.changes for shift in result.shifts), ()):
        between = times[change.series, change.previous : change.position + 1]
        assert np.isfinite(between).tolist() == [True, *[False] * (len(between) - 2), True]
        assert 0 < change.ratio < np.inf
    assert all(abs(np.log(change.ratio)) > 0.014 for change in result.changes)


def test_parts_that_do_not_fit_are_refused():
    with pytest.raises(InputError, match="one row per series"):
        detect(Timings([1.0, 2.0]))
    with pytest.raises(InputError, match=r"group has shape \(1,\)"):
        detect(Timings(quiet(2), group=["a"]))
