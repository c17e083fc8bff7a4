"""What a visitor picks or types is kept, whatever else happens at that moment. In Chromium."""

import itertools
import re
import shutil
from urllib.parse import parse_qs, urlsplit

import pytest
from playwright.sync_api import expect

from kernwatch.alerts.listing import full_history, get_alert, list_alerts, set_triage
from kernwatch.history.as_of import load_as_of
from kernwatch.history.results import stored_problems
from kernwatch.history.runs import Scope
from kernwatch.settings import Settings
from kernwatch.store.database import Store
from kernwatch.store.ingest import ingest
from made_up import DEVICE, gemm, result, run, sha
from web.story import HOSTILE, NIGHTS, OTHER_DEVICE, SLOWED, STEP, night
from web.test_journeys import heading, settled

# The refresh comes only when a test calls `refresh()`. While `held` is a list, what the browser
# sends waits in it, as on a slow network.
CONTROLS = """
const every = window.setInterval, send = WebSocket.prototype.send;
window.setInterval = (call, ms, ...rest) => {
  if (ms !== 5000) return every(call, ms, ...rest);
  window.refresh = call;
  return every(() => {}, ms);
};
WebSocket.prototype.send = function (data) {
  window.socket = this;
  const copy = data.slice(), first = window.beforeSend;
  window.beforeSend = null;
  if (first) first();
  if (window.held) held.push(() => send.call(this, copy));
  else send.call(this, data);
};
window.releaseOne = () => new Promise((answered) => {
  socket.addEventListener("message", answered, { once: true });
  held.shift()();
}).then(() => null);
window.release = () => { held.forEach((call) => call()); window.held = null; };
"""
BEFORE, AFTER = sha(f"night{STEP - 1}"), sha(f"night{STEP}")
NUMBERS = itertools.count()


@pytest.fixture(scope="module")
def store(story_store, tmp_path_factory):
    own = Store(shutil.copy(story_store.path, tmp_path_factory.mktemp("input") / "own.duckdb"))
    ingest(own, [night(day, OTHER_DEVICE) for day in (STEP - 1, STEP)])
    return own


@pytest.fixture(scope="module")
def site(store, serve):
    with serve(store) as address:
        yield address


@pytest.fixture
def visit(page, site):
    page.add_init_script(CONTROLS)

    def open_page(address):
        page.goto(f"{site}/{address}")
        expect(heading(page)).to_be_visible()
        settled(page)

    return open_page


def store_a_run(store):
    """Of a new problem and tag, so that the pickers are drawn anew."""
    number = next(NUMBERS)
    kernels = [result(gemm(8 + number), tags=[f"new-{number}"])]
    ingest(store, [run(f"night{NIGHTS}", kernels, NIGHTS, id=f"new-{number}", device="Third")])


def picker(page, label):
    return page.get_by_role("combobox", name=label)


def pick(page, label, option):
    picker(page, label).click()
    page.get_by_role("option", name=option).first.click()
    page.keyboard.press("Escape")


def parameters(page):
    return {key: own[0] for key, own in parse_qs(urlsplit(page.url).query).items()}


@pytest.mark.parametrize("moment", ["before", "during", "after"])
def test_a_pick_that_meets_the_refresh_holds(page, visit, store, moment):
    """The refresh leaves at that moment of the pick, before the server has answered either."""
    visit("kernel")
    page.evaluate("window.held = []")
    if moment == "before":
        page.evaluate("refresh()")
        page.wait_for_function("held.length == 1")
    page.evaluate("during => window.beforeSend = during && refresh", moment == "during")
    pick(page, "Op", "conv")
    if moment == "after":
        page.wait_for_function("held.length == 1")
        page.evaluate("refresh()")
    page.wait_for_function("held.length == 2")
    page.evaluate("releaseOne()")
    settled(page)
    store_a_run(store)
    page.evaluate("release()")
    expect(page.locator(".kw-head").first).to_contain_text(
        f"of {len(stored_problems(store))} stored"
    )
    settled(page)
    assert parameters(page) == {"op": "conv"}
    expect(heading(page)).to_have_text("1 problem")


def test_picks_made_before_the_page_answers_add_up(page, visit):
    visit("kernel")
    page.evaluate("window.held = []")
    for label, option in (("Op", "conv"), ("Op", "attention"), ("Tag", "square")):
        pick(page, label, option)
    page.evaluate("release()")
    expect(heading(page)).to_have_text("2 problems")
    assert urlsplit(page.url).query == "op=conv&op=attention&tag=square"
    page.go_back()
    expect(picker(page, "Tag")).to_have_text("All")


def test_an_open_menu_and_half_typed_text_outlast_a_refresh(page, visit, store):
    visit(f"kernel?problem={SLOWED}&device=Third&op=gemm")
    # The notice of the device without this problem goes, so that every field is replaced.
    box = page.get_by_label("Find a problem")
    box.press_sequentially("4096 b")
    ingest(store, [run(f"night{NIGHTS}", [result(SLOWED)], NIGHTS, id="third", device="Third")])
    page.evaluate("refresh()")
    expect(page.locator(".kw-head").first).to_contain_text("on Third")
    settled(page)
    page.keyboard.type("f16\n")
    expect(heading(page)).to_have_text("1 problem")
    assert parameters(page)["q"] == "4096 bf16"

    settled(page)
    picker(page, "Tag").click()
    about = page.locator(".kw-head").first.text_content()
    store_a_run(store)
    page.evaluate("refresh()")
    expect(page.locator(".kw-head").first).not_to_have_text(about)
    settled(page)
    page.get_by_role("option", name=HOSTILE).click()
    expect(picker(page, "Tag")).to_have_text(HOSTILE)
    assert page.evaluate("window.hacked") is None


def test_a_pick_without_a_connection_shows_once_there_is_one(page, visit):
    visit("alerts")
    page.context.set_offline(True)
    try:
        page.evaluate("socket.close()")
        expect(page.locator("[data-test-connection-state=CONNECTED]")).to_have_count(0)
        pick(page, "Kind", "failure")
    finally:
        page.context.set_offline(False)
    expect(heading(page)).to_have_text("1 new failure")


def test_another_device_keeps_the_compared_commits(page, visit):
    visit(f"compare?base={BEFORE}&head={AFTER}&device={DEVICE}")
    expect(heading(page)).to_contain_text("Regression")
    pick(page, "Device", OTHER_DEVICE)
    expect(page.locator(".kw-head").first).to_contain_text(OTHER_DEVICE)
    assert parameters(page) == {"base": BEFORE, "head": AFTER, "device": OTHER_DEVICE}


def test_an_error_page_leads_on_by_its_pickers(page, visit):
    """By the keyboard, and to a commit that is typed."""
    early = sha("night2")
    visit(f"roofline?commit={early}&device={OTHER_DEVICE}&dtype=f17")
    expect(page.locator(".kw-notice")).to_contain_text(f"It ran on {DEVICE} (main)")
    picker(page, "Commit").press("Enter")
    page.keyboard.type("latest~1\n")
    expect(page.locator(".kw-notice")).to_contain_text("Unknown type")
    settled(page)
    pick(page, "Type", "f17")
    expect(page.locator(".kw-head").first).to_contain_text(f"on {OTHER_DEVICE} · {AFTER[:8]}")


def alert_of(store, kind):
    return next(a for a in list_alerts(store, Scope(), settings=Settings()) if a.kind == kind)


def save(page):
    settled(page)
    page.get_by_role("button", name="Save", exact=True).click()


def test_a_colleagues_save_is_told_and_leaves_my_form_alone(page, visit, store):
    alert, note = alert_of(store, "regression"), page.get_by_label("Note")
    visit(f"alerts?id={alert.id}")
    page.get_by_text("False alarm", exact=True).click()
    note.press_sequentially("Mine, half")
    set_triage(store, alert.id, "acknowledged", "Theirs", settings=Settings(), by="<b>Bo</b>")
    page.evaluate("refresh()")
    expect(page.get_by_role("status").filter(has_text="Acknowledged by <b>Bo</b>")).to_be_visible()
    settled(page)
    expect(page.get_by_role("radio", name="False alarm")).to_be_checked()
    page.keyboard.type(" typed")
    # Sorting a table draws the page again too.
    page.get_by_role("link", name="Base").click()
    expect(page.get_by_role("link", name="Base ↓")).to_be_visible()

    # This one has not reached the page when Save is pressed.
    settled(page)
    set_triage(store, alert.id, "accepted", settings=Settings(), by="Cy")
    save(page)
    expect(page.get_by_text("Someone else saved first")).to_be_visible()
    expect(page.get_by_role("status").filter(has_text="Accepted by Cy")).to_be_visible()
    save(page)
    expect(page.locator(".kw-head").first).to_contain_text("False alarm")
    assert get_alert(store, alert.id, settings=Settings()).note == "Mine, half typed"
    expect(page.get_by_text("Saved since you opened")).to_have_count(0)


def test_a_run_that_changes_a_pinned_alert_leaves_my_form_alone(page, serve, db):
    ingest(store := Store(db), [night(day) for day in range(1, STEP + 1)])
    alert = alert_of(store, "regression")
    with serve(store) as address:
        page.goto(f"{address}/alerts?id={alert.id}&as_of={load_as_of(store, Settings())}")
        page.get_by_text("Accepted", exact=True).click()
        page.get_by_label("Note").fill("Mine")
        settled(page)
        ingest(store, [night(STEP + 1), night(STEP + 2)])
        expect(page.get_by_text("You decide on")).to_be_visible()
        settled(page)
        save(page)
        expect(page.get_by_text("Accepted by")).to_be_visible()
    now = get_alert(store, alert.id, settings=Settings())
    assert (now.state, now.note) == ("accepted", "Mine")


def test_a_save_empties_the_form_and_empty_fields_erase_nothing(page, visit, store):
    alert, link = alert_of(store, "failure"), "https://example.com/issues/1"
    visit(f"alerts?id={alert.id}")
    page.get_by_text("Acknowledged", exact=True).click()
    fields = {"Note": "Looking", "Link to an issue": link, "Assignee": "Bo", "Your name": "Ann"}
    for label, text in fields.items():
        page.get_by_label(label).fill(text)
    settled(page)
    page.get_by_role("button", name="Save", exact=True).dblclick()
    expect(page.get_by_text("Assigned to Bo by Ann")).to_be_visible()
    expect(page.get_by_text("Your last entry was saved")).to_be_visible()
    for label, text in fields.items():
        expect(page.get_by_label(label)).to_have_value(text * (label == "Your name"))

    save(page)
    expect(page.get_by_text("Nothing was entered")).to_be_visible()
    page.get_by_text("Accepted", exact=True).click()
    save(page)
    expect(page.locator(".kw-head").first).to_contain_text("Accepted")
    now = get_alert(store, alert.id, settings=Settings())
    assert (now.note, now.link, now.assignee) == ("Looking", link, "Bo")
    assert len(full_history(store, now, settings=Settings())) == 3
    expect(page.get_by_text(re.compile("^Looking$"))).to_have_count(1)
