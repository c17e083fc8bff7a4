"""Suspects, owners and decisions on the Alerts page and over HTTP, in a browser and on a server."""

import httpx
import pytest
from playwright.sync_api import expect

from kernwatch.store.database import Store
from nights import alerts, large_by
from team_project import HOME, HOSTILE, OWNERS, TeamRepository

TOKEN = {"Authorization": "Bearer open-sesame"}


@pytest.fixture(scope="module")
def served(tmp_path_factory, serve):
    folder = tmp_path_factory.mktemp("people")
    repo, store = TeamRepository(folder / "repo"), Store(folder / "store.duckdb")
    repo.store_nights(store, range(1, 7))
    repo.land(("Retile large GEMMs (#101)", "Bo Chen"), HOSTILE)
    repo.store_nights(store, range(7, 10), large_by(1.4))
    (settings := folder / "kernwatch.toml").write_text(OWNERS)
    with serve(store, KERNWATCH_TOKEN="open-sesame", KERNWATCH_CONFIG=str(settings)) as address:
        yield address, alerts(store)[0].id


def test_from_an_owners_list_to_the_suspects_a_bug_report_and_an_assignee(page, served):
    address, alert = served
    rows = page.locator("table[data-name=alerts] tbody tr")
    page.goto(f"{address}/alerts?unowned=1")
    expect(rows).to_contain_text(["Overdue"])
    page.get_by_role("combobox", name="Owner").click()
    page.get_by_role("option", name="gemm-team").click()
    expect(rows).to_contain_text(["3 suspects, by Ann Lee and Bo Chen"])
    expect(rows).to_have_count(1)

    rows.get_by_role("link", name="IREE GEMM").click()
    suspects = page.locator("table[data-name=suspects]")
    expect(suspects).to_contain_text("<img src=x onerror=alert(1)>")
    expect(suspects.get_by_role("link", name="#101")).to_have_attribute("href", f"{HOME}/pull/101")
    assert suspects.locator("img").count() == 0
    issue = page.get_by_role("link", name="Open an issue").get_attribute("href")
    assert issue.startswith(f"{HOME}/issues/new?title=IREE")

    page.get_by_label("Token, to triage").fill("open-sesame")
    page.get_by_label("Token, to triage").press("Enter")
    page.get_by_label("Assignee").fill("<b>Bo</b>")
    page.get_by_label("Your name").fill("Ann")
    page.get_by_role("button", name="Save", exact=True).click()
    expect(page.get_by_text("Assigned to <b>Bo</b> by Ann")).to_be_visible()
    (record,) = httpx.get(f"{address}/api/alerts?assignee=<b>Bo</b>&owner=gemm-team").json()
    assert (record["id"], record["state"]) == (alert, "open")


def test_a_bot_decides_only_with_the_token(served):
    address, alert = served

    def post(headers=TOKEN, **body):
        body = {"id": alert, "state": "accepted"} | body
        return httpx.post(f"{address}/api/triage", json=body, headers=headers, timeout=120)

    refusals = [
        (401, post({})),
        (401, post({"Authorization": "Bearer wrong"})),
        (403, post(TOKEN | {"Host": "rebound.example"})),
        (405, httpx.get(f"{address}/api/triage", headers=TOKEN)),
        (400, httpx.post(f"{address}/api/triage", content=b"\xff[", headers=TOKEN)),
        *((400, post(**bad)) for bad in ({"stat": "x"}, {"state": None}, {"state": "maybe"})),
        *((400, post(**bad)) for bad in ({"link": "javascript:x"}, {"by": "a\nb"}, {"note": 1})),
        (404, post(id="f" * 10)),
        (413, post(note="x" * 300_000)),
    ]
    assert [answer.status_code for _, answer in refusals] == [status for status, _ in refusals]
    assert all(answer.json()["error"] for _, answer in refusals)
    post(state="acknowledged")
    answer = post(by="release-bot", note="Meant", assign="Cy").json()
    assert (answer["state"], answer["note"], answer["assignee"]) == ("accepted", "Meant", "Cy")
    assert [decision["by"] for decision in answer["decisions"]] == ["token", "release-bot"]
    post(state="open", assign="none")
