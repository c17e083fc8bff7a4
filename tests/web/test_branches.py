"""The pages of a store with a release branch and a second project."""

from playwright.sync_api import expect

from kernwatch.store.database import Store
from kernwatch.store.ingest import ingest
from made_up import sha
from nights import large_by, night


def test_a_branch_shows_what_it_inherits_and_a_page_names_its_project(db, serve, page, cli):
    main = [night(day, large_by(1.3 if 8 < day < 15 else 1)) for day in range(1, 20)]
    release = night(20, large_by(1.3), branch="release/1.1", ancestors=["c13"])
    ingest(Store(db), [*main, release, night(21, project="triton")])
    cli("amend", main[0].run.id, "--branch", "<b>old</b>")
    with serve(Store(db)) as site:
        page.goto(f"{site}/runs?run={main[0].run.id}")
        expect(page.get_by_text("Amended from")).to_be_visible()
        expect(page.get_by_text("branch main", exact=True)).to_be_visible()
        page.goto(site)
        expect(page.get_by_text("This is the project iree. Switch to triton.")).to_be_visible()
        expect(page.locator("h1")).not_to_contain_text("regression to look at")
        page.goto(f"{site}/?commit=release/1.1")
        expect(page.locator("h1")).to_have_text("1 regression to look at")
        expect(page.get_by_text(f"history of main up to {sha('c13')[:8]}")).to_be_visible()
        page.goto(f"{site}/compare?base=main&head=release/1.1")
        expect(page.locator("h1")).to_contain_text("9 kernels slower")
        link = page.get_by_text("Copy link").get_attribute("data-link")
        assert f"base={sha('c19')}&head={sha('c20')}" in link
