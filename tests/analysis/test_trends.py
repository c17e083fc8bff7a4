import numpy as np
import pandas as pd
import pytest

from kernwatch.analysis.trends import (
    BEST,
    VENDOR,
    family_steps,
    fixed_mean,
    one_series_each,
    reference_times,
)

GAP = np.nan


def kernels(*rows):
    frame = pd.DataFrame(rows, columns=["backend", "variant", "clock"])
    return frame.assign(problem="p", op="gemm", dtype="f16")


def test_a_kernel_that_drops_out_does_not_move_the_mean():
    means, count = fixed_mean(np.array([[2, 2, 2], [8, 8, 8], [900, GAP, 900]]))
    assert (means.tolist(), count) == (pytest.approx([4, 4, 4]), 2)


@pytest.mark.parametrize("night", [0, 1, 2])
def test_a_fragment_of_a_night_is_a_gap_and_does_not_shrink_the_set(night):
    times = np.full((10, 3), 5.0)
    times[1:, night] = GAP
    means, count = fixed_mean(times)
    assert (np.flatnonzero(np.isnan(means)).tolist(), count) == ([night], 10)


def test_a_family_is_held_against_its_own_last_night_on_shared_kernels():
    family = kernels(("iree", "default", "c"), ("iree", "x=1", "c"))
    (step,) = family_steps(family, np.array([[10, GAP, 12], [GAP, GAP, 500]])).itertuples()
    assert (step.base_point, step.point, step.kernels) == (0, 2, 1)
    assert step.ratio == pytest.approx(1.2)


def test_backends_meet_untuned_and_only_on_one_clock():
    series = kernels(
        ("iree", "default", "profiler"),
        ("iree", "stages=3", "profiler"),
        ("torch", "default", "profiler"),
        ("hipblaslt", "default", "profiler"),
        ("triton", "stages=2", "profiler"),
        ("wave", "default", "host"),
    )
    times = np.array([[30.0], [1], [25], [20], [10], [2]])
    field = one_series_each(series, times)
    assert field.index.tolist() == [0, 2, 3, 4, 5]
    np.testing.assert_equal(reference_times(field, times, VENDOR)[:, 0], [20, GAP, GAP, 20, GAP])
    np.testing.assert_equal(reference_times(field, times, BEST)[:, 0], [10, 10, 10, 10, GAP])
