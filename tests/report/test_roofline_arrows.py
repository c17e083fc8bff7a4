"""Of many moves, a roofline draws the largest and counts the rest."""

import pandas as pd

from kernwatch.analysis.roofline import largest_moves, moves
from kernwatch.history.runs import Scope, list_runs
from kernwatch.history.trends import load_roofline
from kernwatch.model.selection import Selection
from kernwatch.report.roofline import about_moves, lay_out, roofline_figure
from kernwatch.store.database import Store
from kernwatch.store.ingest import ingest
from made_up import gemm, result, run


def moved(*rows):
    return pd.DataFrame(rows, columns=["intensity", "base_tflops", "tflops"])


def test_many_large_speed_ups_leave_room_for_a_small_slowdown():
    many = moved(*((2**n, 1, 10 + n) for n in range(30)), (0.1, 11, 10))
    assert list(largest_moves(many).index) == [30, *range(29, 21, -1)]
    assert about_moves(many, 1.05) == (
        "31 kernels moved over 5%: 1 slower and 30 faster. "
        "Arrows show the largest that do not overlap: 9 drawn, 22 not."
    )
    assert about_moves(many[:0], 1.05) == "0 kernels moved over 5%."


def test_no_arrow_lies_on_a_larger_one():
    column = moved((100, 50, 40), (105, 60, 20), (100, 30, 45), (100, 2, 3), (200, 50, 40))
    assert sorted(largest_moves(column).index) == [1, 3, 4]


def test_a_move_without_an_arrow_is_in_its_points_label(db):
    times = {1000: 300, 1010: 200, 500: 100}
    before = run("a", [result(gemm(size), 100) for size in times])
    after = run("b", [result(gemm(size), time_us) for size, time_us in times.items()], 2)
    ingest(store := Store(db), [before, after])
    runs = list_runs(store, Scope())
    base, head = (load_roofline(store, runs[n : n + 1], Selection()) for n in (0, 1))
    figure = roofline_figure(lay_out(head, ""), moves(base.points, head.points, 1.05))
    (points,) = (trace for trace in figure.data if trace.name == "iree")
    labels = {size: next(text for text in points.text if gemm(size) in text) for size in times}
    assert [points.text[n] for n in points.selectedpoints] == [labels[1000]]
    assert labels[1010].endswith("2.00× slower than the base") and "base" not in labels[500]
    assert len(figure.data[-1].y) == 3
