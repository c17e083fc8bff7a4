"""What code hashes and canaries add to the times. Histories are made up and seeded."""

import numpy as np
import pytest

from kernwatch.analysis.detect import detect
from kernwatch.analysis.detect.types import Timings

GROUP = np.arange(120) // 20


def noisy(nights, noise, series=120, seed=0):
    return 100 * np.exp(np.random.default_rng(seed).normal(0, noise, (series, nights)))


def new_at(times, rows, *nights):
    code = np.ones(times.shape, int)
    for night in nights:
        code[rows, night:] += 1
    return code


def nightly(times):
    return np.broadcast_to(np.arange(1, times.shape[1] + 1), times.shape)


def confirmed(times, **parts):
    result = detect(Timings(times, GROUP[: len(times)], **parts))
    return {(change.series, change.position) for change in result.changes if change.confirmed}


@pytest.mark.parametrize("history", [3, 10, 60])
@pytest.mark.parametrize("noise", [0.003, 0.01, 0.02])
@pytest.mark.parametrize("series", [20, 120])
def test_a_family_with_new_code_is_confirmed_on_its_second_night(history, noise, series):
    times = noisy(history + 2, noise, series)
    times[:20, history:] *= 1.1
    code, family = new_at(times, slice(20), history), {(row, history) for row in range(20)}
    found = confirmed(times, code=code)
    assert found <= family
    assert len(found) >= (20 if noise < 0.02 else 15)
    assert not confirmed(times[:, :-1], code=code[:, :-1])
    assert not confirmed(times)


def test_so_it_is_if_all_code_is_new_every_night():
    times = noisy(22, 0.01)
    times[:20, 20:] *= 1.1
    assert confirmed(times, code=nightly(times)) == {(row, 20) for row in range(20)}


@pytest.mark.parametrize("part", ["code", "runtime"])
def test_a_weak_step_counts_only_where_the_code_or_runtime_is_seldom_new(part):
    times = noisy(60, 0.01)
    starts = {row: 56 - row // 6 % 2 for row in range(0, 120, 6)}
    steps = np.ones(times.shape, int)
    for row, night in starts.items():
        times[row, night:] *= 1.027
        steps[row, night:] = 2

    def found(labels):
        result = detect(Timings(times, np.arange(120), **{part: labels}))
        return sum(change.confirmed and change.series in starts for change in result.changes)

    assert found(steps) >= found(None) + 6
    assert found(nightly(times)) <= found(None) + 1


def test_a_lasting_step_needs_no_new_code():
    times = noisy(40, 0.01)
    times[7, 30:] *= 1.06
    assert confirmed(times, code=np.ones(times.shape, int)) == {(7, 30)}


def test_two_nights_of_new_code_stay_a_change_after_the_revert():
    times = noisy(40, 0.01)
    times[7, 30:32] *= 1.2
    assert confirmed(times, code=new_at(times, 7, 30, 32)) == {(7, 30), (7, 32)}
    assert not confirmed(times, code=new_at(times, 7, 20))


@pytest.mark.parametrize("rebuilt", [nightly, lambda times: new_at(times, slice(None), 5, 28)])
def test_new_code_alone_raises_nothing(rebuilt):
    times = noisy(30, np.linspace(0.01, 0.03, 120)[:, None])
    for nights in (3, 4, 7, 12, 30):
        assert not confirmed(times[:, :nights], code=rebuilt(times)[:, :nights])


@pytest.mark.parametrize(
    ("canary", "rare", "count"),
    [(1, False, 120), (1.1, False, 0), (np.nan, False, 0), (1.1, True, 0), (np.nan, True, 120)],
)
def test_canaries_say_whether_two_slow_nights_of_all_are_the_code(canary, rare, count):
    times, canaries = noisy(22, 0.01), noisy(22, 0.002, series=2)
    times[:, 20:] *= 1.1
    canaries[:, 20:] *= canary
    code = new_at(times, slice(None), 20) if rare else nightly(times)
    assert len(confirmed(times, code=code, canaries=canaries)) == count


def test_steps_between_a_few_releases_are_not_taken_for_noise():
    times = noisy(6, 0.005, series=40)
    times[0] = [100, 111, 100, 101, 137, 139]
    assert (0, 4) in confirmed(times, code=nightly(times))


def test_flips_that_come_with_new_code_are_changes():
    times, nights = noisy(80, 0.01, series=1), (10, 13, 30, 33, 50, 53, 70, 73)
    for first in nights[::2]:
        times[0, first : first + 3] *= 1.3
    assert not confirmed(times)
    assert confirmed(times, code=new_at(times, 0, *nights)) == {(0, night) for night in nights}
