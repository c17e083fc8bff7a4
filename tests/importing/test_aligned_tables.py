"""Tables that are printed into a log, with spaces between their columns."""

import pytest

from kernwatch.formats.table import read_tables
from printing import printed

TABLE = printed("title", "M,name,Triton [FP16] (Time (ms))", "1.0,a,0.5", "2.0,b,NaN")
ROWS = [["1.0", "a", "0.5"], ["2.0", "b", "NaN"]]


def tables_in(*lines):
    return read_tables("\n".join(lines), lambda columns: "m" in columns and len(columns) > 2)


def rows_of(table):
    return [cells[1:] for _, cells in table.rows]


@pytest.mark.parametrize(
    "change",
    [
        str,
        lambda line: " ".join(line.split()),
        "2025-01-02T03:04:05.6789012Z {}".format,
        "[rank0]: {}".format,
        "(Worker pid=12) [12:00:01] {}".format,
        "> \x1b[32m{}\x1b[0m\n".format,
    ],
)
def test_as_people_paste_it(change):
    (table,) = tables_in(*map(change, TABLE))
    assert table.columns == ("", "m", "name", "triton_fp16_time_ms")
    assert rows_of(table) == ROWS


def test_words_that_end_with_a_column_are_one_heading_or_cell():
    (table,) = tables_in(*printed("", "M,name,Flash Attention", "1.0,a,0.5", "2.0,b c,0.7"))
    assert table.headings[1:] == ["M", "name", "Flash Attention"]
    assert rows_of(table)[1] == ["2.0", "b c", "0.7"]


def test_lines_of_the_log_are_no_rows():
    (table,) = tables_in("run -m 1 -n 2", *TABLE[:3], "a slow row", TABLE[3], "3 passed in 0.5s")
    assert (table.line, rows_of(table)) == (3, ROWS)


def test_rows_end_where_an_unknown_table_starts():
    other = printed("other", "size,kind,rate", "8.0,c,9.0", "9.0,d,9.5")
    first, second = tables_in(*TABLE, *other, *TABLE)
    assert rows_of(first) == rows_of(second) == ROWS
    assert (first.unknown_below, second.unknown_below) == ([6], [])


def test_rows_need_no_numbers():
    (table,) = tables_in("M N time", "8 16 0.5", "4 16 0.25", "size kind rate", "1 2 3")
    assert rows_of(table) == [["8", "16", "0.5"], ["4", "16", "0.25"]]


def test_a_wrapped_table_is_joined():
    first = "     M  name  \\", "0  1.0     a   ", "1  2.0     b   "
    (table,) = tables_in(*first, "", "   time", "0   0.5", "1   NaN")
    assert (table.columns, rows_of(table)) == (("", "m", "name", "time"), ROWS)
