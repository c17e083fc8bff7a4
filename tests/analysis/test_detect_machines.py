"""How the detector tells a machine from its kernels. Histories are made up and seeded."""

import numpy as np
import pytest

from kernwatch.analysis.detect import detect
from kernwatch.analysis.detect.types import Timings

GROUP = np.arange(60) // 15


@pytest.fixture
def times():
    return 100 * np.exp(np.random.default_rng(0).normal(0, 0.01, (60, 60)))


def places(result):
    return [(change.series, change.position) for change in result.changes]


@pytest.mark.parametrize("nights", [1, 2, 3, 4])
def test_a_bad_spell_is_shared_noise(times, nights):
    times[:, 30 : 30 + nights] *= np.linspace(1.1, 1.3, 60)[:, None]
    result = detect(Timings(times, GROUP, ["a"] * 60))
    assert (result.changes, result.shifts) == ((), ())


def test_two_spells_in_a_row_are_the_machine_too(times):
    times[:, 30:37] *= np.linspace(1.05, 1.4, 60)[:, None]
    result = detect(Timings(times, GROUP))
    assert result.changes == ()
    assert [shift.position for shift in result.shifts] == [30, 37]


def test_a_step_is_found_under_larger_shared_noise(times):
    times *= np.exp(np.random.default_rng(1).normal(0, 0.05, 60))
    times[7, 40:] *= 1.05
    result = detect(Timings(times, GROUP))
    (change,) = [change for change in result.changes if change.confirmed]
    assert (change.series, change.position) == (7, pytest.approx(40, abs=1))


@pytest.mark.parametrize("start", [30, 55, 56, 57, 58, 59])
def test_a_lasting_shift_is_reported_apart_with_every_series(times, start):
    times[:, start:] *= 1.2
    result = detect(Timings(times, GROUP, ["a"] * 60))
    assert result.changes == ()
    (shift,) = result.shifts
    assert (shift.machine, shift.position, shift.previous) == ("a", start, start - 1)
    assert (shift.confirmed, shift.swap) == (start <= 55, False)
    assert [change.ratio for change in shift.changes] == pytest.approx([1.2] * 60, rel=0.04)
    assert result.levels[:, -1] == pytest.approx(120, rel=0.01)


def test_a_series_that_moves_far_more_than_its_machine_is_a_change(times):
    times[:, 30:] *= 1.1
    times[3, 30:] *= 1.5
    times[4, 30:] /= 1.1
    result = detect(Timings(times, GROUP))
    assert places(result) == [(3, 30)]
    assert result.changes[0].ratio == pytest.approx(1.5, rel=0.01)


@pytest.mark.parametrize("start", [30, 57, 59])
def test_controls_that_hold_still_clear_the_machine(times, start):
    times[3:, start:] *= 1.2
    result = detect(
        Timings(times, GROUP, code=np.where((np.arange(60) < 3)[:, None], np.ones(60, int), 0))
    )
    assert result.shifts == ()
    assert places(result) == [(series, start) for series in range(3, 60)]


@pytest.mark.parametrize("start", [30, 57, 58, 59])
def test_one_family_alone_is_never_the_machine(times, start):
    times[:, start:] *= 1.2
    result = detect(Timings(times))
    assert result.shifts == ()
    assert places(result) == [(series, start) for series in range(60)]


@pytest.mark.parametrize(("start", "nights"), [(1, 2), (2, 3), (2, 4), (3, 6), (30, 31), (30, 60)])
@pytest.mark.parametrize("group", [None, GROUP])
def test_most_series_changing_by_differing_amounts_are_changes(times, start, nights, group):
    ratios = np.where(np.arange(60) % 10, np.linspace(1.2, 3, 60), 1)
    times[:, start:] *= ratios[:, None]
    result = detect(Timings(times[:, :nights], group))
    assert result.shifts == ()
    assert places(result) == [(series, start) for series in np.flatnonzero(ratios > 1)]
    assert [change.ratio for change in result.changes] == pytest.approx(ratios[ratios > 1], 0.05)


def test_a_family_that_regresses_for_three_nights_is_not_shared_noise(times):
    times[:15, 30:33] *= 1.2
    expected = [(series, night) for series in range(15) for night in (30, 33)]
    assert places(detect(Timings(times, GROUP))) == expected


@pytest.mark.parametrize("swap", [1, 30, 58, 59])
def test_another_card_is_marked_and_raises_nothing(times, swap):
    machine = np.tile(np.where(np.arange(60) < swap, "old", "new"), (60, 1))
    times[:, swap:] *= np.linspace(1.0, 1.4, 60)[:, None]
    result = detect(Timings(times, GROUP, machine))
    assert result.changes == ()
    assert [(s.machine, s.position, s.swap) for s in result.shifts] == [("new", swap, True)]
    assert result.shifts[0].ratio == pytest.approx(1.2, rel=0.01)


@pytest.mark.parametrize("hosts", [2, 5, 60])
def test_a_step_is_found_on_a_pool_of_unequal_machines(times, hosts):
    rng = np.random.default_rng(2)
    machine = np.tile(rng.permutation(60) % hosts, (60, 1))
    times *= rng.uniform(1, 1.3, hosts)[machine]
    times[7, 40:] *= 1.1
    result = detect(Timings(times, GROUP, machine))
    assert places(result) == [(7, 40)]


@pytest.mark.parametrize("start", [1, 30, 51])
def test_spells_that_overlap_leave_no_step_behind(times, start):
    felt = np.random.default_rng(1).uniform(0.7, 1.3, (2, 60, 1))
    times[:, start : start + 4] *= 1.06 ** felt[0]
    times[:, start + 3 : start + 7] *= 1.25 ** felt[1]
    result = detect(Timings(times, GROUP))
    assert not [change for change in result.changes if change.confirmed]
    assert result.levels[:, -1] == pytest.approx(100, rel=0.02)


def test_an_odd_first_night_of_several_families_is_not_confirmed(times):
    times[::2, 0] /= 1.5
    result = detect(Timings(times, GROUP))
    assert places(result) == [(series, 1) for series in range(0, 60, 2)]
    assert not any(change.confirmed for change in result.changes)


def test_a_step_is_found_under_noise_that_only_a_twin_shares(times):
    times[[7, 8]] *= np.exp(np.random.default_rng(1).normal(0, 0.04, 60))
    times[7, 45:] *= 1.07
    assert (7, pytest.approx(45, abs=1)) in places(detect(Timings(times, GROUP)))


def test_a_brief_level_needs_more_nights_where_outliers_are_common(times):
    def confirmed(own):
        own[7, 27:] *= 1.12
        return [c.confirmed for c in detect(Timings(own, GROUP)).changes if c.series == 7]

    spiky = times * np.where(np.random.default_rng(1).random(times.shape) < 0.05, 1.1, 1)
    spiky[7] = times[7]
    assert confirmed(times[:, :30].copy()) == [True]
    assert confirmed(spiky[:, :30].copy()) == [False]
    assert confirmed(spiky[:, :36].copy()) == [True]


def test_the_order_of_the_series_is_no_matter():
    rng = np.random.default_rng(0)
    logs = rng.standard_t(4, (2100, 24)) * rng.uniform(0.005, 0.03, (2100, 1))
    logs += rng.normal(0, 0.02, 24) + 0.1 * (rng.random(logs.shape) < 0.01).cumsum(axis=1)
    logs[:, 12:] += 0.1
    times, group, order = np.exp(logs).round(2), np.arange(2100) // 30, rng.permutation(2100)
    plain, shuffled = detect(Timings(times, group)), detect(Timings(times[order], group[order]))
    assert sorted((order[row], night) for row, night in places(shuffled)) == places(plain)
    assert shuffled.levels == pytest.approx(plain.levels[order], rel=1e-4)
