"""The Compare page, the API and the command give one answer."""

import pytest

from kernwatch.settings import Settings
from kernwatch.store.database import Store
from kernwatch.store.ingest import ingest
from kernwatch.web.api import QUESTIONS
from kernwatch.web.view import View
from made_up import sha
from quiet_main import IREE, SKIPPED, TWENTY, each, made, pull_request
from web.test_pages import Visit


def test_unchecked_kernels_are_in_every_first_line(cli, db):
    head = pull_request(each(TWENTY, 2), each(TWENTY, {"clock": "events"}))
    ingest(Store(db), [made(12), head])
    printed = cli("compare", "--pr", 7, "--format", "json").json()
    served = QUESTIONS["compare"].answer(
        View("compare", Store(db), {"head": [sha("head")]}, Settings())
    )
    page = Visit(f"compare?head={sha('head')}&verdict=unchecked")
    assert served == printed and printed["verdict"].startswith(page.heading)
    assert page.heading.startswith("Not fully checked: 20 kernels timed on another clock")
    assert "Unchecked 20" in page.text and "Unchecked: timed on another clock" in page.text


@pytest.mark.parametrize(("verdict", "count"), [("worse", 110), ("unclear", 0)])
def test_the_api_selects_worse_code(db, verdict, count):
    old, new = (
        each(IREE, SKIPPED | {"code_hash": str(n), "codegen": {"spills": n}}) for n in (0, 9)
    )
    ingest(Store(db), [made(1, {}, old, kind="built"), made(2, {}, new, kind="built")])
    served = QUESTIONS["compare"].answer(
        View("compare", Store(db), {"verdict": [verdict]}, Settings())
    )
    assert len(served["rows"]) == count
