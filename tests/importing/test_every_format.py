"""What holds for each format, tried on the examples in `data/formats`. Their times are made up."""

import csv
import io
import random
import re
from pathlib import Path

import pytest

from kernwatch.errors import InputError
from kernwatch.formats.foreign import read_sheet
from kernwatch.formats.foreign.checks import checked
from kernwatch.formats.foreign.labels import label
from kernwatch.formats.foreign.registry import FORMATS
from kernwatch.formats.foreign.sheet import Hints
from reading import accounted

DATA = Path(__file__).with_name("data")
EXAMPLES = sorted(path for path in (DATA / "formats").rglob("*") if path.is_file())
JSON_ONLY = {
    "google-benchmark": DATA / "google_benchmark.json",
    "pytest-benchmark": DATA / "pytest_benchmark.json",
}


def each(paths):
    return pytest.mark.parametrize("path", paths, ids=lambda p: str(p.relative_to(DATA)))


def device_of(path):
    return "H100-SXM" if "H100-SXM" in path.parts else "MI300X"


def read(path, data=None):
    hints = Hints(device=device_of(path), commit="abc1234")
    sheet = accounted(read_sheet(path.name, path.read_bytes() if data is None else data, hints))
    if sheet.rows:
        label(sheet, path.name, path.name)
    return sheet


def meaning(sheet):
    rows = (checked(row, sheet.device) for row in sheet.rows)
    return [
        (*(text.lower() for text in row.key), row.status, row.time_us, bool(row.suspect))
        for row in rows
    ], len(sheet.refused)


def test_each_format_has_an_example():
    named = {path.relative_to(DATA).parts[1] for path in EXAMPLES}
    assert named | {*JSON_ONLY, "run file", "triage notes"} == {own.name for own in FORMATS}


@each(EXAMPLES)
def test_an_example_is_read_as_its_format(path):
    sheet = read(path)
    assert sheet.format == path.relative_to(DATA).parts[1]
    assert sheet.rows and not sheet.refused


def resaved(delimiter, cell=str, **options):
    def save(text):
        saved = io.StringIO()
        rows = ([cell(own) for own in row] for row in csv.reader(io.StringIO(text)))
        csv.writer(saved, delimiter=delimiter, **options).writerows(rows)
        return saved.getvalue()

    return save


def with_decimal_comma(cell):
    return cell.replace(".", ",") if re.fullmatch(r" *-?\d+\.\d+(e[+-]\d+)?", cell) else cell


def as_markdown(text):
    header, *rows = resaved("|")(text).splitlines()
    rule = "|".join(["---"] * (header.count("|") + 1))
    return "".join(f"|{line}|\n" for line in (header, rule, *rows))


ANY_TEXT = {
    "CRLF": lambda text: text.replace("\n", "\r\n"),
    "CR": lambda text: text.replace("\n", "\r"),
    "BOM": lambda text: text.encode("utf-8-sig"),
    "UTF-16": lambda text: text.encode("utf-16"),
    "no last line end": str.rstrip,
    "trailing spaces": lambda text: text.replace("\n", "  \n"),
    "empty rows": lambda text: text.replace("\n", "\n\n"),
}
NOT_JSON = {
    "a title": lambda text: f"Nightly results, lab 3\n\n{text}",
    "a code fence": lambda text: f"```\n{text}```\n",
}
CASES = {"lower case": str.lower, "upper case": str.upper}
# In their commands, -f and -F are different flags.
CASE_SENSITIVE = ("MIOpenDriver", "iree-boo-driver")
CSV_ONLY = {
    "semicolons and decimal commas": resaved(";", with_decimal_comma),
    "tabs": resaved("\t"),
    "all quoted": resaved(",", quoting=csv.QUOTE_ALL),
    "empty cells": lambda text: text.replace("\n", ",,\n,,,\n"),
    "Markdown": as_markdown,
}


@each(EXAMPLES)
def test_it_reads_the_same_as_people_save_it(path):
    text, clean = path.read_text(), meaning(read(path))
    saves = ANY_TEXT | ({} if path.suffix == ".json" else NOT_JSON | CASES)
    saves |= CSV_ONLY if path.suffix == ".csv" and text.count(";") < text.count(",") else {}
    if re.search(r"\d\.\d", text.partition("\n")[0]):  # Markdown needs a header.
        saves.pop("Markdown", None)
    if path.parent.name in CASE_SENSITIVE:
        for name in CASES:
            sheet = read(path, saves.pop(name)(text).encode())
            assert sheet.refused and not sheet.rows
    differing = {}
    for name, save in saves.items():
        saved = save(text)
        try:
            found = meaning(read(path, saved if isinstance(saved, bytes) else saved.encode()))
        except InputError as error:
            found = error
        if found != clean:
            differing[name] = found
    assert not differing


JUNK = (
    *("", "0", "-1", "nan", "inf", "1e999", "1e-999", "9" * 40, "9" * 5000, "0.0", "1,5", "١٢"),
    *(
        '"',
        "'",
        "\0",
        "\n",
        ",",
        ";",
        "|",
        " ",
        "(",
        "]",
        "{}",
        "[]",
        "null",
        "true",
        "²",
        "\\ud800",
    ),
)


def damaged(text, chance):
    lines, words = text.splitlines(keepends=True), re.split(r"([\w.+-]+)", text)
    match chance.randrange(6):
        case 0:
            return text[: chance.randrange(len(text))]
        case 1:
            return text[chance.randrange(len(text)) :]
        case 2:
            return "".join(chance.choices(lines, k=len(lines)))
        case 3:
            start = chance.randrange(len(text))
            return text[:start] + chance.choice(JUNK) + text[start + chance.randrange(40) :]
    for at in chance.choices(range(1, len(words), 2), k=chance.randint(1, 3)):
        words[at] = chance.choice(JUNK if chance.random() < 0.7 else words[1::2])
    return "".join(words)


@each([*EXAMPLES, *JSON_ONLY.values()])
def test_a_damaged_file_gives_a_result_or_a_clear_refusal(path, request):
    text, chance = path.read_text(), random.Random(path.name)
    for _ in range(request.config.getoption("fuzz_rounds")):
        data = damaged(text, chance).encode()
        try:
            reasons = [why for _, why in read(path, data).refused]
        except InputError as error:
            reasons = [str(error)]
        assert all(10 < len(why) < 2000 for why in reasons), data


@each([path for path in EXAMPLES if path.suffix != ".json"])
def test_a_file_that_is_cut_short_gives_no_other_problem(path):
    """A table's last cell may lose digits unseen, but a row never becomes another kernel's."""
    data, kernels = path.read_bytes(), {row.problem.id for row in read(path).rows}
    for end in range(len(data) - 1, max(len(data) - 400, 0), -3):
        try:
            sheet = read(path, data[:end])
        except InputError:
            continue
        assert {row.problem.id for row in sheet.rows} <= kernels, data[:end]


def test_a_folder_of_damaged_files_is_stored_whole_or_not_at_all(cli, write, db, lazy_alerts):
    chance, paths = random.Random(1), [p for p in EXAMPLES if device_of(p) == "MI300X"]
    for number, path in enumerate(paths * 3):
        folder = write(f"{number}/{path.name}", damaged(path.read_text(), chance)).parent.parent
    where = "--commit", "abc1234", "--device", "MI300X", "--date", "2025-01-01"
    reports = cli("import", folder, *where, "--format", "json", status=2).json()
    counts = "stored", "known", "summaries", "omitted", "refused"
    assert all(report["read"] == sum(map(report.get, counts)) for report in reports)
    assert not any(report["results"] for report in reports if report["error"])
    stored = cli("export", "--format", "json").json()
    assert len(stored) == sum(report["results"] for report in reports) > 0
    cli("check")
