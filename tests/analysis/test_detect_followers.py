"""Which kernels of a family join its step. Histories are made up and seeded."""

from types import SimpleNamespace

import numpy as np
import pytest

from kernwatch.alerts.followers import followers
from kernwatch.analysis.detect import detect
from kernwatch.analysis.detect.types import Timings

FAMILIES = np.arange(180) // 60
START = 15


def joined(ratios, nights, seed, code=0):
    times = 100 * np.exp(np.random.default_rng(seed).normal(0, 0.05, (180, START + nights)))
    times[: len(ratios), START:] *= ratios[:, None]
    grid = SimpleNamespace(time=times, families=FAMILIES, code=np.zeros(times.shape, int) + code)
    found = detect(Timings(times, FAMILIES, code=grid.code))
    steps, changed = list(found.changes), np.zeros(times.shape, bool)
    for step in steps:
        changed[step.series, step.position] = True
    steps += followers(grid, steps, START, found.noise, changed, np.full(len(changed), 0.015))
    return {step.series for step in steps}


@pytest.mark.parametrize(("nights", "least"), [(1, 54), (2, 56), (10, 58)])
@pytest.mark.parametrize("seed", range(3))
def test_a_family_that_all_moved_takes_in_its_weakest(nights, least, seed):
    rows = joined(np.linspace(1.05, 1.9, 60), nights, seed)
    assert rows <= set(range(60))
    assert len(rows) >= least


@pytest.mark.parametrize("nights", [1, 2, 10])
@pytest.mark.parametrize("moved", [10, 30, 55])
def test_kernels_that_held_still_stay_out(nights, moved):
    assert joined(np.linspace(1.4, 1.9, moved), nights, 0) == set(range(moved))


def test_new_code_says_nothing_about_kernels_without_it():
    code = np.ones((180, START + 1), int)
    code[:57, START] = 2
    assert joined(np.r_[np.linspace(1.05, 1.9, 57), 1.1, 1.1, 1.1], 1, 0, code) <= set(range(57))
