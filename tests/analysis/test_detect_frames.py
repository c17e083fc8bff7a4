"""The detector on a long table."""

import numpy as np
import pandas as pd
import pytest

from kernwatch.analysis.detect.frames import detect_frame
from kernwatch.errors import InputError


@pytest.fixture
def frame():
    rows = [("flat", 10 * night, 5.0) for night in range(20)]
    rows += [("step", 10 * night, 5.0 if night < 12 else 6.0) for night in range(20)]
    return pd.DataFrame(rows, columns=["series", "position", "value"])


def test_the_answer_keeps_names_and_positions_in_any_row_order(frame):
    answer = detect_frame(frame.sample(frac=1, random_state=0))
    assert answer.to_dict("records") == [
        {"series": "step", "position": 120, "ratio": pytest.approx(1.2)}
    ]


def test_only_confirmed_changes_are_answered(frame):
    assert detect_frame(frame[frame["position"] <= 130]).empty


def test_repeats_count_once_and_invalid_times_not_at_all(frame):
    repeats = [
        frame,
        frame,
        frame.assign(value=50.0),
        frame.assign(value=0),
        frame.assign(value=-1),
    ]
    pd.testing.assert_frame_equal(detect_frame(pd.concat(repeats)), detect_frame(frame))


def test_a_change_of_machine_is_no_change(frame):
    machine = np.where(frame["position"] < 120, "a", "b")
    assert detect_frame(frame.assign(machine=machine, group=None)).empty


def test_an_empty_table_gives_an_empty_answer(frame):
    answer = detect_frame(frame[:0])
    assert (len(answer), list(answer.columns)) == (0, ["series", "position", "ratio"])


@pytest.mark.parametrize(
    ("column", "value", "message"),
    [
        ("position", "monday", "'monday' as its position"),
        ("position", 1.5, "whole number"),
        ("series", None, "must be a name"),
        ("value", "5 ms", "'5 ms' as its value"),
    ],
)
def test_bad_cells_are_named(frame, column, value, message):
    with pytest.raises(InputError, match=message):
        detect_frame(frame.assign(**{column: value}))


def test_a_missing_column_is_named(frame):
    with pytest.raises(InputError, match="no column value"):
        detect_frame(frame.drop(columns="value"))


def test_a_table_too_large_to_spread_is_refused():
    numbers = np.arange(10_000)
    with pytest.raises(InputError, match="over the limit"):
        detect_frame(pd.DataFrame({"series": numbers, "position": numbers, "value": 1.0}))
