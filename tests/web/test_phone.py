"""The dashboard on a phone: a 390 px screen, and real touch events."""

import runpy
from dataclasses import replace
from pathlib import Path
from urllib.parse import parse_qs, urlsplit

import pytest
from playwright.sync_api import expect

from kernwatch.store.database import Store
from kernwatch.store.ingest import ingest
from made_up import gemm, result, run, sha

SCRIPT = runpy.run_path(str(Path(__file__).parents[2] / "scripts/screenshots.py"))
layout_faults = SCRIPT["layout_faults"]
# What a browser's own bars leave of the screen.
SCREEN = {"width": 390, "height": 664}
NIGHTS = 30
# The size of a GEMM: its time, and the night from which that is multiplied, and by what.
STEPS = {
    4096: (9000, 8, 1.3),
    2048: (8000, 11, 1.25),
    1024: (7000, 14, 1.2),
    512: (6000, 17, 1.15),
    256: (50, 20, 2.41),
}
FAILS_FROM = {64: 6, 96: 9, 128: 12, 160: 15, 192: 18, 224: 22}
SPED_UP = gemm(3072, "f8E4M3FNUZ")


def night(day):
    results = [
        replace(
            result(gemm(size), time_us * (factor if day >= first else 1)),
            code_hash=f"{size}-{day >= first}",
            code_hash_kind="binary",
        )
        for size, (time_us, first, factor) in STEPS.items()
    ]
    results += [
        result(gemm(size), **({"status": "wrong", "reason": "off"} if day >= first else {}))
        for size, first in FAILS_FROM.items()
    ]
    results.append(result(SPED_UP, 900 if day < 25 else 300))
    return run(f"night{day}", results, day)


@pytest.fixture(scope="module")
def site(serve, tmp_path_factory):
    store = Store(tmp_path_factory.mktemp("phone") / "phone.duckdb")
    ingest(store, [night(day) for day in range(1, NIGHTS + 1)])
    with serve(store) as address:
        yield address


@pytest.fixture(scope="module")
def context(browser):
    phone = browser.new_context(viewport=SCREEN, has_touch=True, is_mobile=True)
    phone.set_default_timeout(120_000)
    phone.new_page()  # It keeps the renderer alive between tests.
    return phone


def middle(locator):
    box = locator.bounding_box()
    return box["x"] + box["width"] / 2, box["y"] + box["height"] / 2


def swipe_up(page, x, y):
    """The finger rests before it lifts, so that the page does not coast on."""
    touch = page.context.new_cdp_session(page)
    steps = [("touchStart", 0), *(("touchMove", up) for up in (*range(20, 121, 20), 120))]
    for kind, up in steps:
        touch.send(
            "Input.dispatchTouchEvent", {"type": kind, "touchPoints": [{"x": x, "y": y - up}]}
        )
    touch.send("Input.dispatchTouchEvent", {"type": "touchEnd", "touchPoints": []})


def test_the_worst_alerts_are_on_the_first_screen_and_two_taps_from_triage(page, site):
    page.goto(site)
    assert layout_faults(page) == []
    rows = page.locator("table[data-name=alerts] tbody tr")
    expect(page.locator(".kw-head")).to_contain_text("last run")
    expect(page.locator(".kw-head")).to_contain_text("1 improvement")
    for words in ("wrong answer", "1.30× slower", "2.41× slower"):
        expect(rows.get_by_role("link", name=words).first).to_be_in_viewport(ratio=1)
    assert not rows.filter(has_text="faster").count()

    page.get_by_role("link", name="2.41× slower").tap()
    jump = page.get_by_role("button", name="Triage")
    expect(jump).to_be_in_viewport(ratio=1)
    assert layout_faults(page) == []
    choice = page.get_by_test_id("stRadio").locator("label", has_text="Acknowledged")
    save = page.get_by_role("button", name="Save", exact=True)
    for target in (jump, choice, save, *page.locator("nav a, .kw-head button").all()):
        assert target.bounding_box()["height"] >= 40, target
    command = page.locator(".kw-commands").first
    copied = command.evaluate("pre => (getSelection().selectAllChildren(pre), `${getSelection()}`)")
    assert copied.strip() == command.text_content() and f"--problem {gemm(256)} " in copied
    assert command.evaluate("pre => pre.scrollWidth <= pre.clientWidth")
    page.evaluate("getSelection().empty()")
    expect(save).not_to_be_in_viewport()
    jump.tap()
    expect(choice).to_be_in_viewport()
    expect(save).to_be_in_viewport()


def test_a_comparison_leads_from_its_verdict_to_its_pickers(page, site):
    page.goto(f"{site}/compare?base={sha('night1')}&head={sha('night30')}")
    jump = page.get_by_role("button", name="Change the comparison")
    expect(jump).to_be_in_viewport(ratio=1)
    assert layout_faults(page) == []
    base = page.locator("[data-parameter=base]")
    expect(base).not_to_be_in_viewport()
    jump.tap()
    expect(base).to_be_in_viewport()


def test_a_swipe_over_a_chart_scrolls_and_a_tap_follows_its_link(page, site):
    page.goto(site)
    assert layout_faults(page) == []
    main, charts = page.get_by_test_id("stMain"), page.locator(".js-plotly-plot")
    assert charts.count() == 2
    for chart in charts.all():
        chart.evaluate("chart => chart.scrollIntoView({block: 'end'})")
        main.evaluate("main => main.scrollBy(0, -40)")
        before = (
            main.evaluate("main => main.scrollTop"),
            chart.evaluate("c => c.layout.yaxis.range"),
        )
        swipe_up(page, *middle(chart.locator(".nsewdrag")))
        page.wait_for_function(
            "top => document.querySelector('[data-testid=stMain]').scrollTop > top", arg=before[0]
        )
        assert chart.evaluate("chart => chart.layout.yaxis.range") == before[1]
        expect(chart.locator(".modebar")).to_be_hidden()
        dates = chart.locator(".xtick text:visible")
        assert dates.count() >= 2 and sha(f"night{NIGHTS}")[:8] in dates.first.text_content()
    assert page.url == f"{site}/"
    crowding = page.add_style_tag(content=".kw-crowded { visibility: visible !important }")
    assert any("overlaps" in fault for fault in layout_faults(page))
    crowding.evaluate("style => style.remove()")

    cell = charts.last.locator(".heatmap-label text", has_text="▼")
    cell.scroll_into_view_if_needed()
    layout_faults(page)
    page.touchscreen.tap(*middle(cell))
    expect(page.locator("nav [aria-current]")).to_have_text("Compare")
    assert parse_qs(urlsplit(page.url).query)["head"] == [sha("night25")]
    assert layout_faults(page) == []


def test_the_theme_holds_at_every_address(page, site):
    app = page.get_by_test_id("stApp")
    page.goto(f"{site}/runs")
    for choice, scheme, address in (("Dark", "dark", "alerts"), ("System", "light", "runs")):
        expect(page.get_by_role("heading", level=1)).to_be_visible()
        page.get_by_test_id("stMainMenu").get_by_role("button").tap()
        page.get_by_role("menuitemradio", name=choice).tap()
        expect(app).to_have_css("color-scheme", scheme)
        page.goto(f"{site}/{address}")
        expect(page.get_by_role("heading", level=1)).to_be_visible()
        assert app.evaluate("app => getComputedStyle(app).colorScheme") == scheme
