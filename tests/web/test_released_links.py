"""Each URL parameter of the released manual's pages changes what its page shows."""

import re

import pytest

from kernwatch.web.shell import PAGES
from made_up import DEVICE, gemm, sha
from promises import manual
from web.story import CONV, NIGHTS, OTHER_DEVICE, SLOWED, STEP
from web.test_pages import AFTER, BEFORE, Visit

DEVICES = f"base_device={DEVICE}&head_device={OTHER_DEVICE}"
VARIANTS = "base_variant=default&head_variant=stages%3D3"
# An address, and what only that address shows: in the text, or in the link that it copies.
LINKS = {
    "?commit=latest~2": f"history up to {sha(f'night{NIGHTS - 2}')[:8]}",
    "alerts?state=accepted": "No alert fits these filters",
    "alerts?kind=failure": "1 new failure Open or acknowledged",
    f"compare?base={BEFORE[:8]}&head={AFTER[:8]}": f"base={BEFORE}&head={AFTER}",
    "compare?base=main-3&head=main-5": "base=main-3&head=main-5",
    f"compare?commit={AFTER}&verdict=same": "No change 23",
    f"compare?{DEVICES}": f"{OTHER_DEVICE} against {DEVICE}",
    f"compare?{VARIANTS}&commit={BEFORE}": "stages=3 against default",
    f"kernel?problem={CONV}&commit=main-3": "commit=main-3",
    "kernel?q=4096+bf16": "1 problem of 14 stored",
    f"roofline?commit={AFTER}&base={BEFORE}": "6 kernels moved over 5%",
    f"backends?commit={BEFORE}&reference=iree": "Against iree: torch",
    "runs?run=main-3": "Run main-3",
    f"runs?commit={BEFORE[:8]}": f"Run main-{STEP - 1}",
}
# These have a test each.
OTHERS = ["?last=14", "backends?last=14", "alerts?id=1"]


@pytest.fixture(autouse=True)
def story(story_store, monkeypatch):
    monkeypatch.setenv("KERNWATCH_DB", str(story_store.path))


def test_every_parameter_in_the_manual_has_a_case():
    text = manual.PAGES["docs/reference/dashboard.md"]
    rows = re.findall(r"^\| `/(\w*)` \|.*\|(.*)\|$", text, re.MULTILINE)
    shown = {(page, name) for page, cell in rows for name in re.findall(r"`(\w+)`", cell)}
    tested = {
        (address.partition("?")[0], name)
        for address in (*LINKS, *OTHERS)
        for name in re.findall(r"[?&](\w+)=", address)
    }
    assert len(rows) == 7 and shown <= tested


@pytest.mark.parametrize("address", LINKS)
def test_a_pages_own_parameters(address):
    visit = Visit(address)
    assert "part of the link is unused" not in visit.text
    assert LINKS[address] in f"{visit.text} {visit.copied_link} {visit.heading}"


@pytest.mark.parametrize("page", ["", "backends"])
def test_last_sets_the_length_of_the_trends(page):
    lines = (Visit(f"{page}?op=gemm&last={last}").traces[bool(page)][0] for last in (14, 30))
    assert [len(line["customdata"]) for line in lines] == [14, NIGHTS]


def test_the_start_of_an_alerts_id_opens_it():
    address = Visit("alerts?kind=failure").link("IREE")
    assert Visit(address[:-2]).copied_link.startswith(f"{address}&as_of=")


@pytest.mark.parametrize("page", [page for page in PAGES if page != "workloads"])
def test_every_page_takes_the_scope_and_all_but_runs_the_selection(page):
    scope = f"project=iree&branch=main&device={OTHER_DEVICE}"
    selection = (
        f"op=gemm&dtype=f16,bf16&tag=square&backend=iree&variant=default&problem={gemm(512)}"
    )
    visit = Visit(f"{page}?{scope}&{selection * (page != 'runs')}")
    assert "part of the link is unused" not in visit.text
    assert visit.heading != "This view cannot be shown", visit.text
    assert SLOWED not in visit.text and CONV not in visit.text


@pytest.mark.parametrize(
    ("selection", "count"),
    [
        ("op=conv&op=attention", 2),
        ("dtype=bf16", 6),
        ("tag=square", 13),
        ("suite=quick", 2),
        (f"problem={SLOWED},{CONV}", 2),
    ],
)
def test_the_selection_narrows(selection, count):
    assert Visit(f"kernel?{selection}").heading == f"{count} problems"
