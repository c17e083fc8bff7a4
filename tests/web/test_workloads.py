"""The Workloads page, and what the other pages say of workloads."""

import pytest
from playwright.sync_api import expect

from kernwatch.model.workload import ONLY_TRACKED
from kernwatch.store.database import Store
from kernwatch.store.ingest import ingest
from made_up import sha
from made_up_models import CALLS, HEAD, MLP, NAME, NIGHTS, QKV, STEP, add, night, slowed_store
from web.test_pages import Visit

PAGE = f"workloads?name={NAME}"
BEFORE, AFTER = (sha(f"c{day}") for day in (STEP - 1, STEP))


@pytest.fixture
def store(db):
    add(store := slowed_store(Store(db)))
    return store


def test_the_page_has_the_cost_its_change_and_the_to_do_list(store):
    page = Visit(PAGE)
    assert page.heading == f"{NAME} on iree: 109 ms a token" and ONLY_TRACKED in page.text
    assert "31.2 ms → 109 ms a token" in page.text
    assert page.table("change")[0] == f"{QKV} 80 74.0 µs 1.05 ms ▲ 14.2× slower 78.1 ms"
    # The weights take 31.7 µs to read at 5.3 TB/s.
    assert page.table("win")[0] == f"{QKV} 80 1.05 ms 59.2 µs on torch 79.3 ms 81.5 ms"
    assert [row.split()[-1] for row in page.table("breakdown")] == ["76.9%", "22.0%", "1.2%"]
    assert [trace["name"] for trace in page.traces[0]] == ["iree", "torch"]


def test_a_link_keeps_its_story(store):
    copied = Visit(PAGE).copied_link
    ingest(store, [night(NIGHTS + 1)])
    add(store, CALLS | {HEAD: 100})
    assert Visit(PAGE).heading == f"{NAME} on iree: 158 ms a token"
    page = Visit(copied)
    assert page.heading == f"{NAME} on iree: 109 ms a token" and "A newer version" in page.text


def test_a_missing_kernel_is_named_and_is_no_change(store):
    ingest(store, [night(NIGHTS + 1, {QKV: 1050, MLP: {"status": "wrong", "reason": "off"}})])
    page = Visit(PAGE)
    assert page.heading.endswith("85.3 ms a token, in only 81 of its 161 calls")
    assert page.table("missing") == [f"{MLP} 80 Wrong answer off"]
    assert "faster" not in page.text
    assert page.traces[0][0]["name"] == "iree (in only 81 of its 161 calls)"


def test_a_change_of_a_part_is_not_given_as_one_of_the_whole(db):
    add(store := Store(db))
    ingest(store, [night(1, {QKV: 1050, MLP: None}), night(2, {MLP: None}), night(3)])
    assert Visit("").table("costs") == [f"{NAME} a token 31.2 ms 25.0 ms"]
    assert "85.3 ms → 7.20 ms a token · in only 81 of its 161 calls" in Visit(PAGE).text


def test_the_other_pages_lead_with_the_cost(store):
    overview = Visit("")
    assert overview.table("costs") == [
        f"{NAME} a token 109 ms ▲ 3.50× slower at {AFTER[:8]} 25.0 ms"
    ]
    assert overview.text.index("Workloads On MI300X") < overview.text.index("Last run")
    for address in (overview.link(f"IREE {QKV}"), f"compare?base={BEFORE}&head={AFTER}"):
        page = Visit(address)
        assert "31.2 → 109 ms a token (78.1 ms more)" in page.table("workloads")[0]
        assert Visit(page.link(NAME)).heading == f"{NAME} on iree: 109 ms a token"


def test_it_says_what_to_do_with_none_or_with_no_times(db):
    slowed_store(store := Store(db))
    assert "kernwatch workload add" in Visit("workloads").text
    assert "Unknown workload 'x'" in Visit("workloads?name=x").text
    add(store, {"gemm-3x3x3-nt-f16-f32-f16": 1}, name="<i>new one")
    assert Visit("workloads").table("costs") == ["<i>new one a token Not measured at this commit"]
    page = Visit("workloads?name=<i>new one")
    assert "kernwatch collect --workload '<i>new one'" in page.text


@pytest.mark.slow
def test_on_a_phone_a_choice_is_in_the_link(store, serve, page):
    page.set_viewport_size({"width": 390, "height": 800})
    with serve(store) as site:
        page.goto(site)
        page.get_by_role("link", name=NAME, exact=True).click()
        page.locator(".kw-tabs").get_by_role("link", name="torch").click()
        for _ in range(2):
            expect(page.locator("h1")).to_have_text(f"{NAME} on torch: 25.0 ms a token")
            expect(page.get_by_text("About this workload")).to_be_attached()
            boxes = page.locator("[data-testid=stMain], .kw-table")
            assert boxes.evaluate_all("all => all.every(own => own.scrollWidth <= own.clientWidth)")
            page.goto(page.url)
        answer = page.request.get(f"{site}/api/workloads", params={"commit": BEFORE}).json()
    assert [(own["backend"], own["time_us"]) for own in answer] == [
        ("iree", 31200),
        ("torch", 24960),
    ]
