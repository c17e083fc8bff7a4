"""The report, a comparison and an alert as files that leave the network."""

import re

import pytest

from kernwatch.store.database import Store
from team_project import HOME
from teams import week

DASHBOARD = "http://perf.corp.example:8501"


@pytest.fixture(scope="module")
def filled(tmp_path_factory):
    store = Store(tmp_path_factory.mktemp("week") / "week.duckdb")
    return store, week.fill(store, tmp_path_factory.mktemp("repository"))


@pytest.fixture
def files(cli, filled, monkeypatch):
    """By the address of the page that saves the same."""
    monkeypatch.setenv("KERNWATCH_DB", str(filled[0].path))
    monkeypatch.setenv("KERNWATCH_URL", DASHBOARD)
    commands = {
        "report": ["report"],
        "compare?base=latest~17&head=latest": ["compare", "latest~17", "latest"],
        f"alerts?id={filled[1]}": ["alerts", filled[1]],
    }
    return {page: cli(*words, "--format", "html").out for page, words in commands.items()}


def test_each_file_reads_whole_with_no_network(browser, files, tmp_path):
    page, asked = browser.new_context(offline=True).new_page(), []
    page.on("request", lambda request: asked.append(request.url))
    for address, text in files.items():
        (path := tmp_path / "saved.html").write_text(text)
        for width in (390, 1440):
            page.set_viewport_size({"width": width, "height": 900})
            page.goto(path.as_uri())
            assert page.evaluate("document.documentElement.scrollWidth") == width
            cut = (
                "[...document.querySelectorAll('.scroll')].some(e => e.scrollWidth > e.clientWidth)"
            )
            assert not page.evaluate(cut)
        shown = page.inner_text("body")
        assert "for accuracy <!channel> @octocat #12 <img src=x" in shown and "Cy" in shown
        widths = page.evaluate("[...document.images].map(image => image.naturalWidth > 0)")
        assert widths == [True] * address.startswith("alerts")
        links = page.evaluate("[...document.links].map(link => link.href)")
        assert bool(links) == address.startswith("alerts")
        assert all(link.startswith(HOME) for link in links)
        assert "corp.example" not in text and "<script" not in text
    assert all(url.startswith(("file:", "data:")) for url in asked)


def test_a_private_git_host_is_not_linked(cli, files, filled, monkeypatch):
    monkeypatch.setenv("KERNWATCH_SOURCE_URL", "https://github.com.corp.example/acme/kernels")
    text = cli("alerts", filled[1], "--format", "html").out
    assert "Bo Chen" in text and "href" not in text and "corp.example" not in text


@pytest.mark.slow
def test_each_page_saves_the_file_that_its_command_prints(files, filled, serve, page):
    def timeless(text):
        return re.sub(r"\d\d:\d\d", "", text).strip()

    with serve(filled[0]) as site:
        for address, text in files.items():
            page.goto(f"{site}/{address}")
            with page.expect_download() as saving:
                page.get_by_role("button", name="Save as HTML").first.click()
            assert timeless(saving.value.path().read_text()) == timeless(text)
