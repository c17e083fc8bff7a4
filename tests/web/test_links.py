"""A link that was copied, printed or posted keeps its story when more runs arrive."""

import json
import re
import shutil
from dataclasses import replace

import httpx
import pytest
from playwright.sync_api import expect

from kernwatch.alerts.listing import list_alerts, set_triage
from kernwatch.alerts.update import update_alerts
from kernwatch.history.runs import Scope
from kernwatch.settings import Settings
from kernwatch.store.database import Store
from kernwatch.store.events import set_hidden
from kernwatch.store.ingest import ingest
from made_up import DEVICE, sha
from web.story import NIGHTS, SLOWED, STEP, night
from web.test_journeys import copied, heading, settled
from web.test_pages import Visit, words

BEFORE, AFTER = (sha(f"night{day}") for day in (STEP - 1, STEP))
SIDES = f"compare?base={BEFORE}&head={AFTER}"
HOME = "https://perf.example.com/gpu/"


def again(day, like, name):
    """Another run of a night's commit, with the results of another night."""
    return replace(night(like), run=replace(night(day).run, id=name))


# Runs of both commits that undo the regression, and nights on which it has recovered.
LATER = [
    *(again(STEP, day, f"again-{day}") for day in (1, 2)),
    again(STEP - 1, STEP, "base-again"),
    *(again(day, day - NIGHTS, f"main-{day}") for day in range(NIGHTS + 1, NIGHTS + 5)),
]


@pytest.fixture
def store(story_store, db):
    store = Store(shutil.copy(story_store.path, db))
    update_alerts(store, settings=Settings())
    return store


def regression(store):
    alerts = list_alerts(store, Scope(), settings=Settings())
    return next(alert for alert in alerts if alert.kind == "regression")


def story_of(visit):
    """Without what a page says about its link."""
    body = visit.html[visit.html.index("<h1>") :]
    body = re.sub("With the newer runs.*?</div>|<h2>Triage.*", "", body, flags=re.DOTALL)
    return words(body), visit.traces


def test_a_copied_comparison_keeps_its_verdict_and_tells_of_newer_runs(page, serve, store):
    with serve(store, KERNWATCH_URL=HOME) as address:
        page.goto(f"{address}/{SIDES}")
        expect(heading(page)).to_contain_text("6 kernels slower")
        settled(page)
        link, summary = copied(page, "Copy link"), copied(page, "Copy Markdown")
        assert link.startswith(f"{HOME}compare?") and "127.0.0.1" not in summary
        assert f"]({link})" in summary
        path, table = link.removeprefix(HOME), page.locator("table[data-name=compare]")
        seen, answer = table.text_content(), httpx.get(f"{address}/api/{path}").json()
        as_of = path[path.index("as_of=") :]
        routes = [f"{address}/api/{name}?{as_of}" for name in ("results", "alerts")]
        answers = [httpx.get(route).raise_for_status().json() for route in routes]

        ingest(store, LATER)
        page.goto(f"{address}/{path}")
        expect(page.get_by_text("leaves out 7 newer runs")).to_be_visible()
        expect(heading(page)).to_contain_text("6 kernels slower")
        expect(table).to_have_text(seen)
        assert httpx.get(f"{address}/api/{path}").json() == answer
        assert [httpx.get(route).json() for route in routes] == answers
        assert httpx.get(f"{address}/api/{SIDES}&as_of=00000000").status_code == 404

        table.get_by_role("link", name=SLOWED).click()
        expect(heading(page)).to_have_text(SLOWED)
        assert as_of in page.url
        page.go_back()
        expect(heading(page)).to_contain_text("6 kernels slower")
        page.get_by_role("link", name="See the present view").click()
        expect(heading(page)).to_contain_text("No regression")


@pytest.mark.slow
def test_the_copied_link_of_every_page_keeps_its_story(store):
    alert, problem = regression(store), f"kernel?problem={SLOWED}"
    at = f"commit={AFTER}"
    pages = ["", "alerts", f"alerts?id={alert.id}", f"{problem}&{at}", f"roofline?{at}", "runs"]
    pages += [f"backends?{at}", "report?since=2025-01-10&until=2025-02-20"]
    links = [Visit(address).copied_link for address in pages]
    seen = [story_of(Visit(link)) for link in links]
    ingest(store, LATER)
    update_alerts(store, settings=Settings())
    for link, story in zip(links, seen, strict=True):
        visit = Visit(link)
        assert "leaves out 7 newer runs" in visit.text
        assert story_of(visit) == story
    pinned = Visit(links[2])
    assert "With the newer runs" in pinned.text


def test_printed_and_posted_links_are_pinned(store, cli):
    texts = [
        cli("compare", BEFORE, AFTER).out,
        cli("comment", BEFORE, AFTER, "--dry-run").out,
        cli("alerts", regression(store).id, "--format", "markdown").out,
        cli("report", "--since", "2025-01-10", "--format", "markdown").out,
        json.dumps(cli("notify", "--dry-run").out),
    ]
    as_of = re.search("as_of=[0-9a-f-]+", Visit(SIDES).copied_link)[0]
    for text in texts:
        links = re.findall(r"localhost:8501/([^\s)|]+)", text)
        assert links and all(as_of in link for link in links), text


def test_a_page_says_what_its_link_could_not_pin(store, tmp_path, monkeypatch):
    link = Visit(f"{SIDES}&device={DEVICE}").copied_link
    assert "no newer ones exist" in Visit(link).text
    alert = regression(store)
    ingest(store, [night(NIGHTS + 1), night(NIGHTS + 2)])
    set_hidden(store, f"main-{NIGHTS + 2}", hidden=True)
    text = Visit(link).text
    assert "leaves out 1 newer run" in text and "may differ" not in text

    set_triage(store, alert.id, "accepted", settings=Settings())
    set_hidden(store, "main-3", hidden=True)
    (settings := tmp_path / "other.toml").write_text("[alerts]\nmin_change = 0.03\n")
    monkeypatch.setenv("KERNWATCH_CONFIG", str(settings))
    visit = Visit(link)
    assert "6 accepted regressions" in visit.heading
    assert all(own in visit.text for own in ("were hidden", "new decisions", "alert settings"))

    for as_of, why in (("00000000", "never had exactly"), ("<b>", "as_of=<b> is cut short")):
        visit = Visit(f"{SIDES}&as_of={as_of}")
        assert "This is the present view" in visit.text and why in visit.text
