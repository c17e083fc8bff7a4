"""The docs stay in step with the product."""

import re
import runpy
from pathlib import Path

import pytest

from kernwatch.formats.suites import suite_names, suite_problems
from kernwatch.ops import OP_COLUMNS, OPS
from kernwatch.store.database import Store

CHECKOUT = Path(__file__).resolve().parents[1]
PAGES = [CHECKOUT / "README.md", *sorted(CHECKOUT.glob("docs/**/*.md"))]


def test_the_command_reference_is_current():
    script = runpy.run_path(str(CHECKOUT / "scripts/command_reference.py"))
    assert script["PAGE"].read_text() == script["render"](), "run scripts/command_reference.py"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere_and_the_readme_lists_the_page(page):
    for target in re.findall(r"\]\((?!\w+:|#)([^)#]+)", re.sub("`[^`]*`", "", page.read_text())):
        assert (page.parent / target).exists(), target
    assert page == PAGES[0] or str(page.relative_to(CHECKOUT)) in PAGES[0].read_text()


def test_every_table_and_column_is_documented(db):
    page = (CHECKOUT / "docs/store.md").read_text()
    query = """SELECT table_name, column_name FROM duckdb_columns()
               WHERE table_name IN (SELECT table_name FROM duckdb_tables())"""
    with Store(db).read() as connection:
        names = {name for row in connection.execute(query).fetchall() for name in row}
    names -= {column for columns in OP_COLUMNS.values() for column in columns}
    assert [name for name in sorted(names) if f"`{name}`" not in page] == []


@pytest.mark.parametrize("suite", suite_names())
def test_the_suite_table_has_the_real_counts(suite):
    row = re.search(
        rf"^\| `{suite}` \|(.*)", (CHECKOUT / "docs/reference/problems.md").read_text(), re.M
    )
    counts = [int(cell.replace(",", "").strip() or 0) for cell in row[1].split("|")[:3]]
    ops = [problem.op for problem in suite_problems([suite])]
    assert counts == [ops.count(op) for op in OPS]
