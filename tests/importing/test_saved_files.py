"""Files as people save them give what clean ones give, or say why they cannot."""

import subprocess
import sys

import pytest

from kernwatch.errors import InputError
from kernwatch.formats import table
from kernwatch.formats.foreign import read_sheet
from kernwatch.formats.foreign.cells import read_date
from kernwatch.formats.foreign.sheet import Hints
from kernwatch.formats.problem_lists import read_problem_list
from kernwatch.formats.table import read_number, read_whole

RESULTS = """M,N,K,dtype,tA,tB,mean_microseconds,tflops,ok
1024,16,512,f16,N,T,1234.5,0.0136,True
64,16,1024,bf16,T,N,1.125,1.8641,True
"""
PROBLEMS = "m,n,k,dtype\n1024,16,512,f16\n64,16,1024,bf16\n"


def german(text):
    return text.replace(",", ";").replace(".", ",")


def header(text):
    return text.partition("\n")[0] + "\n"


SAVES = {
    "semicolons and decimal commas": german,
    "thousands points": lambda t: german(t).replace("1024", "1.024").replace("1234", "1.234"),
    "thousands commas": lambda t: t.replace("1024", '"1,024"').replace("1234.5", '"1,234.5"'),
    "thousands spaces": lambda t: t.replace("1024", "1\N{NARROW NO-BREAK SPACE}024"),
    "floats": lambda t: t.replace(",16,", ",16.000000,"),
    "tabs": lambda t: t.replace(",", "\t"),
    "BOM": lambda t: t.encode("utf-8-sig"),
    "UTF-16": lambda t: t.encode("utf-16"),
    "UTF-16 with no BOM": lambda t: t.encode("utf-16-be"),
    "CRLF": lambda t: t.replace("\n", "\r\n"),
    "CR": lambda t: t.replace("\n", "\r"),
    "capitals": str.upper,
    "spaces": lambda t: t.replace(",", " , "),
    "empty rows": lambda t: t.replace("\n", "\n\n,,,\n"),
    "empty columns": lambda t: "".join(f",{line},,\n" for line in t.splitlines()),
    "a title": lambda t: f'Problem list, "März\n\n{t}'.encode("cp1252"),
    "a repeated header": lambda t: t.replace("\n64", f"\n{header(t)}64"),
}


@pytest.mark.parametrize("save", SAVES.values(), ids=SAVES)
def test_results_and_problem_lists_read_the_same(save, write):
    sheet = read_sheet("iree.csv", write("r.csv", save(RESULTS)).read_bytes(), Hints())
    ids = ["gemm-1024x16x512-nt-f16-f32-f16", "gemm-64x16x1024-tn-bf16-f32-bf16"]
    assert [(row.problem.id, row.time_us) for row in sheet.rows] == [
        *zip(ids, (1234.5, 1.125), strict=True)
    ]
    assert (sheet.read, sheet.refused) == (2, [])
    listed = read_problem_list(write("p.csv", save(PROBLEMS))).rows
    assert listed == read_problem_list(write("clean.csv", PROBLEMS)).rows
    assert [row.problem.m for row in listed] == [1024, 64]


def test_one_size_shows_how_to_read_another(write):
    (listed,) = read_problem_list(write("p.csv", "m;n;k\n32.000;5.120;8\n")).rows
    assert (listed.problem.m, listed.problem.n) == (32000, 5120)


@pytest.mark.parametrize("delimiter", [";", "\t"])
def test_an_ambiguous_number_is_refused_with_both_readings(delimiter):
    text = "tag;M;N;K;dtype;tA;tB;mean_microseconds\n6.2;8;8;8;f16;N;N;1,234\n"
    text = text.replace(";", delimiter)
    ((line, why),) = read_sheet("iree.csv", text.encode(), Hints()).refused
    assert line == 2
    assert "1.234 or 1234" in why


@pytest.mark.parametrize("text", ["16.5", "1.05E+06", "1_024", "1,02,4", "nan", "9" * 30, "0x10"])
def test_sizes_that_are_not_whole_or_were_rounded(text):
    with pytest.raises(InputError, match="M "):
        read_whole(text, "M")


def test_numbers():
    assert read_number("1.234.567,5", "x", ",") == read_number("1'234'567.5", "x") == 1234567.5
    assert read_number("1,5E-03", "x", ",") == 0.0015
    assert read_whole("1E+06", "x") == 1_000_000
    assert read_whole("1.024", "x", None) == 1024


def test_bad_rows_are_refused_by_line_and_spoil_no_other():
    good = RESULTS.splitlines()[1]
    bad = [good.replace("f16", '"f16'), good.replace("1024", "1,024"), good[:-14], "x" + good]
    text = header(RESULTS) + "".join(f"{row}\n{good}\n" for row in bad)
    sheet = read_sheet("iree.csv", text.encode(), Hints())
    assert [line for line, _ in sheet.refused] == [2, 4, 6, 8]
    assert [row.line for row in sheet.rows] == [3, 5, 7, 9]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("m,n,k\n1,2,3\n1,two,3\n", "line 3: n must be a number"),
        ("m,n,k,dtpye\n1,2,3,f32\n", "dtpye"),
        ("m,n,k,dtype\n1,2,3\n", "line 2.*cut short"),
        ("problem,m\ngemm-1x2x3-nn-f16-f32-f16,7\n", "does not fit the id"),
        ("tag,m,n,k,remarks\na,1,2,3,x\nTotal,1,2,3,\n", "line 3: This row adds up"),
        ("1,2,3\n", "No line is a header"),
    ],
)
def test_a_bad_problem_list_is_refused_whole(text, message, write):
    with pytest.raises(InputError, match=message):
        read_problem_list(write("p.csv", text))


def test_the_limit_on_lines():
    with pytest.raises(InputError, match="limit of 2,000,000 lines"):
        read_sheet("iree.csv", (RESULTS + "\n" * table.MAX_LINES).encode(), Hints())


@pytest.mark.parametrize(
    "encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-32", "cp1252"]
)
@pytest.mark.parametrize("tag", ["März", "€5", "Ünï", "„groß“", "µs"])
def test_a_short_file_keeps_its_text(tag, encoding):
    text = f"m,n,k,tag\n8,8,8,{tag}\n"
    assert table.decode(text.encode(encoding)) == text


def test_the_encoding_is_told_from_the_whole_file():
    text = "8,8,8,plain\n" * 30_000 + "8,8,8,März\n"
    assert table.decode(text.encode("cp1252")) == table.decode(text.encode()) == text
    assert table.decode("名前,m,n,k\n層,8,8,8\n".encode("utf-16-le")).startswith("名前")


@pytest.mark.parametrize(
    ("text", "date"),
    [
        ("2025/03/04", "2025-03-04T00:00:00Z"),
        ("2025.03.04", "2025-03-04T00:00:00Z"),
        ("03.04.2025 14:30", "2025-04-03T14:30:00Z"),
        ("3-Apr-2025 14:30:05", "2025-04-03T14:30:05Z"),
        ("Apr 3, 2025", "2025-04-03T00:00:00Z"),
        ("3/14/2025 2:30 PM", "2025-03-14T14:30:00Z"),
        ("Fri, 14 Mar 2025 02:00:00 GMT", "2025-03-14T02:00:00Z"),
        ("2025-03-14T02:00:00+02:00", "2025-03-14T00:00:00Z"),
    ],
)
def test_a_date_with_one_reading(text, date):
    assert read_date(text) == date


@pytest.mark.parametrize(
    "text",
    [
        *("03/04/2025", "03-04-2025", "14.03.25", "14-Mar-25", "250314", "45730", "2025/13/03"),
        *("March 2025", "2025", "2025-03", "14 March", "02:00", "Monday", "Mon March 2025", ""),
        *("14 Mar 2025 02:00 PST", "14 Mar 2025 02:00 UTC+2", "31.02.2025", "9" * 400),
    ],
    ids=lambda text: text[:30],
)
def test_an_ambiguous_or_partial_date_is_refused(text):
    with pytest.raises(InputError, match="is not a date"):
        read_date(text)


def test_problem_lists_need_no_heavy_library():
    code = "import sys, kernwatch.formats.suites; print(*sys.modules)"
    loaded = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, check=True
    )
    assert not {"pandas", "duckdb", "fsspec", "pyarrow"}.intersection(loaded.stdout.split())
