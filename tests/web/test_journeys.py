"""The dashboard as people use it, in Chromium."""

import csv
import re
import shutil
from dataclasses import replace
from urllib.parse import parse_qs, urlsplit

import pytest
from hatchling.builders.wheel import WheelBuilder
from playwright.sync_api import expect

from kernwatch import paths
from kernwatch.store.database import Store
from kernwatch.store.ingest import ingest
from made_up import sha
from web.story import CONV, HOSTILE, NIGHTS, SLOWED, STEP, night


@pytest.fixture
def own_store(story_store, tmp_path):
    return Store(shutil.copy(story_store.path, tmp_path / "own.duckdb"))


@pytest.fixture
def unpacked_wheel(tmp_path):
    (wheel,) = WheelBuilder(str(paths.ROOT)).build(directory=str(tmp_path), versions=["standard"])
    shutil.unpack_archive(wheel, tmp_path / "installed", "zip")
    return str(tmp_path / "installed")


def heading(page):
    return page.get_by_role("heading", level=1)


def settled(page):
    """Streamlit replaces a page piece by piece."""
    expect(page.locator("[data-test-script-state=notRunning]")).to_be_visible()
    expect(page.locator("[data-stale=true]")).to_have_count(0)


def copied(page, button):
    page.get_by_role("button", name=button).click()
    page.wait_for_function("navigator.clipboard.readText().then(Boolean)")
    text = page.evaluate("navigator.clipboard.readText()")
    page.evaluate("navigator.clipboard.writeText('')")
    return text


def click_point(page, point):
    """Plotly takes a click for the point that it shows as hovered."""
    point.scroll_into_view_if_needed()
    settled(page)
    point.hover(force=True)
    expect(page.locator(".kw-pointing")).to_be_visible()
    page.mouse.down()
    page.mouse.up()


def open_regression(page, address):
    page.goto(address)
    page.get_by_role("link", name=re.compile("6 kernels.*slower")).click()
    expect(heading(page)).to_contain_text("slower")
    settled(page)


def test_overview_to_alert_to_kernel_and_back(page, site):
    open_regression(page, site)
    before, after = sha(f"night{STEP - 1}"), sha(f"night{STEP}")
    commits = page.get_by_role("link", name=f"{before[:8]} → {after[:8]}")
    expect(commits).to_have_attribute("href", re.compile(f"/compare/{before}...{after}$"))
    expect(page.locator(".js-plotly-plot")).to_contain_text("% slower")
    page.get_by_role("link", name=SLOWED).click()
    expect(heading(page)).to_have_text(SLOWED)
    expect(page.locator(".kw-cards")).to_contain_text(f"at {after[:8]}")
    expect(page.locator("table[data-name=code]")).to_contain_text("Spills")
    page.go_back()
    expect(heading(page)).to_contain_text("slower")


def test_a_roofline_point_opens_its_kernel(page, site):
    page.goto(f"{site}/roofline?backend=torch&op=attention")
    click_point(page, page.locator(".point.plotly-customdata"))
    expect(heading(page)).to_contain_text("attention-")
    assert parse_qs(urlsplit(page.url).query)["backend"] == ["torch"]


def test_search_and_a_table_as_csv(page, site):
    page.goto(f"{site}/kernel")
    page.get_by_label("Find a problem").fill("4096 f16 gemm")
    page.keyboard.press("Enter")
    expect(heading(page)).to_have_text("1 problem")
    settled(page)
    with page.expect_download() as download:
        page.get_by_role("button", name="Download CSV").click()
    (row,) = csv.DictReader(download.value.path().read_text().splitlines())
    assert (row["problem"], row["tags"]) == (SLOWED, HOSTILE)


def test_text_from_files_shows_as_typed(page, site):
    page.goto(f"{site}/runs?run=main-{NIGHTS}")
    page.locator("summary", has_text=HOSTILE).click()
    expect(page.locator("details pre")).to_have_text("line one\n<b>2")
    page.get_by_role("link", name=CONV).click()
    expect(heading(page)).to_have_text(CONV)
    expect(page.locator(".kw-notice")).to_contain_text(HOSTILE)
    assert page.evaluate("window.hacked") is None
    assert not page.locator("img[src=x], a[href^=javascript]").count()


@pytest.mark.slow
def test_every_page_fits_a_dark_phone(page, site):
    page.emulate_media(color_scheme="dark")
    page.set_viewport_size({"width": 390, "height": 800})
    page.goto(f"{site}/runs")
    for name in ("Overview", "Alerts", "Compare", "Kernel", "Roofline", "Backends"):
        page.get_by_role("navigation").get_by_role("link", name=name).click()
        expect(page.locator("nav [aria-current]")).to_have_text(name)
        settled(page)
        assert page.get_by_test_id("stMain").evaluate("main => main.scrollWidth") <= 390
        assert not page.get_by_test_id("stException").count()
    light = re.compile(r"rgb\(2\d\d, 2\d\d, 2\d\d\)")
    expect(heading(page)).to_have_css("color", light)


@pytest.mark.slow
def test_a_new_run_appears_and_a_copied_link_stays(page, browser, serve, own_store, unpacked_wheel):
    """This server runs from a wheel, outside the checkout."""
    with serve(own_store, PYTHONPATH=unpacked_wheel) as address:
        page.goto(f"{address}/compare?device=Made-up+device")
        page.get_by_role("combobox", name="Backend").click()
        page.get_by_role("option", name="torch").click()
        page.keyboard.press("Escape")
        expect(page.locator(".kw-cards")).to_contain_text("of 14 kernels")
        settled(page)
        link, summary = copied(page, "Copy link"), copied(page, "Copy Markdown")
        assert f"]({address}/compare?base={sha(f'night{NIGHTS - 1}')}" in summary
        seen = page.locator("table[data-name=compare]").text_content()

        ingest(own_store, [night(NIGHTS + 1)])
        expect(page.locator(".kw-head")).to_contain_text(sha(f"night{NIGHTS + 1}")[:8])

        stranger = browser.new_page()
        stranger.goto(link)
        expect(stranger.locator("table[data-name=compare]")).to_have_text(seen)
        stranger.close()


@pytest.mark.slow
def test_triage_survives_a_restart(page, serve, own_store):
    """The second server is `streamlit run`, under a sub-path and with a token."""
    with serve(own_store) as address:
        open_regression(page, address)
        page.get_by_text("Acknowledged", exact=True).click()
        page.get_by_label("Note").fill(HOSTILE)
        # A decision is about what its author saw, and these runs arrive while the page is open.
        for day in range(STEP, NIGHTS + 1):
            again = night(day)
            again.run = replace(again.run, id=f"again-{day}")
            again.measurements = [
                replace(row, time_us=row.time_us * 1.5)
                for row in again.measurements
                if row.code_hash == "bad0"
            ]
            ingest(own_store, [again])
        page.get_by_role("button", name="Save", exact=True).click()
        expect(page.get_by_text("so nothing was saved")).to_be_visible()
        expect(page.locator(".kw-head")).to_contain_text("Open")
        settled(page)
        page.get_by_role("button", name="Save", exact=True).click()
        expect(page.locator(".kw-head")).to_contain_text("Acknowledged")

    command = (
        "streamlit",
        "run",
        paths.ROOT / "app.py",
        "--server.baseUrlPath=kw",
        "--server.port",
    )
    with serve(own_store, command, KERNWATCH_TOKEN="sesame") as address:
        open_regression(page, f"{address}/kw")
        expect(page.locator(".kw-head")).to_contain_text("Acknowledged")
        expect(page.locator("p", has_text=HOSTILE)).to_be_visible()
        token, save = (
            page.get_by_label("Token, to triage"),
            page.get_by_role("button", name="Save", exact=True),
        )
        token.fill("wrong")
        token.press("Enter")
        expect(page.get_by_text("not this server's token")).to_be_visible()
        expect(save).to_have_count(0)
        token.fill("sesame")
        token.press("Enter")
        expect(save).to_be_visible()
