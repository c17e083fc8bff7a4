"""The manual and the reference stay in step with the product."""

import re
import runpy
import shlex
from pathlib import Path
from types import SimpleNamespace

import pytest
import typer

from kernwatch.cli.app import app

CHECKOUT = Path(__file__).resolve().parents[1]
README, REFERENCE = CHECKOUT / "README.md", CHECKOUT / "docs/reference"
MANUAL = [README, *sorted(CHECKOUT.glob("docs/*.md"))]
PAGES = [*MANUAL, *sorted(REFERENCE.glob("*.md"))]
MAX_WORDS = 9_000
BLOCK = re.compile(r"^```(\w*)\n(.*?)^```", re.M | re.S)

# Phrases of the manual, as templates of the reference would write them.
FROM_THE_CODE = {
    "measuring.md": [
        "get up to {{ (1000 * code('WARM_UP_SECONDS')) | number }} ms",
        "within ±{{ code('TARGET_NOISE') | percent }}",
        "after {{ code('SAMPLING_SECONDS') | duration }} or {{ code('MAX_SAMPLES') }} samples",
        "at least {{ code('MIN_SAMPLES') }} samples",
    ],
    "regressions.md": [
        "{{ code('TRIAGE_STATES')[1:-1] | names }} and `{{ code('TRIAGE_STATES')[-1] }}`",
    ],
}


def name_of(page):
    return str(page.relative_to(CHECKOUT))


@pytest.fixture(scope="module")
def generator():
    return SimpleNamespace(**runpy.run_path(str(CHECKOUT / "scripts/reference/generate.py")))


def test_the_reference_is_current(generator):
    written = {page.name: page.read_text() for page in REFERENCE.iterdir()}
    assert written == generator.render(), "run scripts/reference/generate.py"


@pytest.mark.parametrize(
    ("in_code", "complaint"),
    [("abc", r"Not described: \['c'\]"), ("a", r"Not in the code: \['b'\]")],
)
def test_the_reference_describes_all_that_the_code_has_and_no_more(generator, in_code, complaint):
    rows = "| `a`, `b` | Not `c` |\n"
    assert generator.describes(rows, "ab") == rows
    with pytest.raises(generator.OutOfStep, match=complaint):
        generator.describes(rows, in_code)


@pytest.mark.parametrize("name", FROM_THE_CODE)
def test_the_manual_has_the_values_of_the_code(generator, name):
    text = " ".join((CHECKOUT / "docs" / name).read_text().split())
    for phrase in FROM_THE_CODE[name]:
        assert generator.jinja().from_string(phrase).render() in text


@pytest.mark.parametrize(
    ("heading", "constant"),
    [("Verdict | Meaning", "VERDICTS"), ("Cause | Evidence", "CAUSES"), ("Kind |", "KINDS")],
)
def test_the_manual_explains_each_verdict_cause_and_kind(generator, heading, constant):
    table = (CHECKOUT / "docs/regressions.md").read_text().partition(f"| {heading}")[2]
    rows = table.partition("\n\n")[0].partition("\n")[2]
    assert generator.describes(rows, generator.code(f"model:{constant}"))


def links(page):
    prose = re.sub("`[^`]*`", "", BLOCK.sub("", page.read_text()))
    for target in re.findall(r"\]\((?!\w+:)([^)]+)\)", prose):
        path, _, anchor = target.partition("#")
        yield (page.parent / path).resolve() if path else page, anchor


def anchors(page):
    headings = re.findall(r"^#+ (.*)", BLOCK.sub("", page.read_text()), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_links_lead_to_a_file_and_a_heading(page):
    for file, anchor in links(page):
        assert file.exists()
        assert not anchor or anchor in anchors(file), f"{name_of(file)}#{anchor}"


def test_every_page_is_in_an_index_and_every_image_is_shown():
    indexed = {file for index in (README, REFERENCE / "README.md") for file, _ in links(index)}
    assert set(PAGES) - indexed == {README}
    linked = {file for page in PAGES for file, _ in links(page)}
    assert set(CHECKOUT.glob("docs/images/*")) <= linked


def command_lines():
    """Those of the shell blocks, and those in backticks that have a flag."""
    for page in PAGES:
        text = page.read_text()
        shell = "".join(body for language, body in BLOCK.findall(text) if language == "sh")
        start = r"(?:(?:\.venv/bin/)?kernwatch|python3? collector/run\.py) "
        lines = re.findall(rf"^{start}(?: '[^']*'|\\\n|[^\n])*", shell, re.M)
        for line in lines + re.findall(r"`(kernwatch \w[^`]* --[^`]*)`", BLOCK.sub("", text)):
            program, *words = shlex.split(line.replace("\\\n", ""), comments=True)
            yield words if program.endswith("kernwatch") else ["collect", *words[1:]]


def test_every_command_line_parses():
    root, lines = typer.main.get_command(app), list(command_lines())
    assert {"collect", "bisect", "doctor", "toolchain"} <= {words[0] for words in lines}
    for words in lines:
        command, arguments = root, list(words)
        while hasattr(command, "commands"):
            command = command.commands[arguments.pop(0)]
        command.make_context(shlex.join(words), arguments)


def test_the_manual_is_short():
    assert sum(len(page.read_text().split()) for page in MANUAL) <= MAX_WORDS
