"""Every page on every kind of store and link, run without a browser."""

import html
import json
import re
from urllib.parse import parse_qs

import pytest
from streamlit.testing.v1 import AppTest

from kernwatch import paths
from kernwatch.store.database import Store
from kernwatch.store.ingest import ingest
from kernwatch.web.access import is_local
from kernwatch.web.shell import PAGES
from made_up import DEVICE, gemm, result, run, sha
from web.story import CONV, NIGHTS, OTHER_DEVICE, SLOWED, STEP
from web.walk import picks

BEFORE, AFTER, LAST = (sha(f"night{day}") for day in (STEP - 1, STEP, NIGHTS))
STATS = {"vgprs": 77, "spills": 3, "lds_bytes": 0, "matrix_instructions": 8}
IMPORTED = {"clock": "imported", "noise": None}
STORES = {
    "one run": [run("a", [result(gemm(64), samples_us=[99, 101])])],
    "builds": [
        run(
            name,
            [result(gemm(64), status="built", clock=None, code_hash=name, codegen=STATS)],
            day,
            kind="built",
            device="gfx942",
            target="gfx942",
        )
        for day, name in enumerate("ab", 1)
    ],
    "imported": [
        run(name, [result(gemm(64), 90 + day, **IMPORTED)], day, kind="imported", device="MI300X")
        for day, name in enumerate("ab", 1)
    ],
    "all failed": [run("a", [result(gemm(64), status="wrong", reason="off")], complete=False)],
    "nothing measured": [run("a", [], complete=False, planned=5)],
}


class Visit:
    def __init__(self, address):
        page, _, query = address.removeprefix("./").partition("?")
        app = AppTest.from_file(paths.ROOT / (f"pages/{page}.py" if page else "app.py"))
        app.query_params.update(parse_qs(query))
        app.run(timeout=120)
        assert not app.exception, app.exception[0].stack_trace
        self.app = app
        self.html = "".join(element.proto.body for element in app.get("html")[1:])
        self.text = words(self.html)
        self.heading = words(re.search("<h1>(.*?)</h1>", self.html)[1])
        self.traces = [json.loads(c.proto.spec)["data"] for c in app.get("plotly_chart")]

    @property
    def copied_link(self):
        return html.unescape(re.search('data-link="(.*?)"', self.html)[1])

    def link(self, text):
        return html.unescape(re.search(f'href="([^"]*)"[^>]*>{text}', self.html)[1])

    def table(self, name):
        body = re.search(f'data-name="{name}".*?<tbody>(.*?)</tbody>', self.html)[1]
        return [words(row) for row in body.split("</tr>")[:-1]]


def words(markup):
    return " ".join(html.unescape(re.sub("<[^>]*>", " ", markup)).split())


@pytest.fixture
def story(story_store, monkeypatch):
    monkeypatch.setenv("KERNWATCH_DB", str(story_store.path))


def test_an_empty_store_says_how_to_fill_it(db):
    for page in PAGES:
        assert "kernwatch collect" in Visit(page).text
    assert not db.exists()


def test_a_file_that_is_no_store_is_explained(db):
    db.write_text("problem,time\n" * 9)
    assert "is not a kernwatch store" in Visit("").text


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "expected"),
    [
        ("one run", {"": "No baseline", "compare": "No baseline", "roofline": "no known peak"}),
        ("builds", {"roofline": "Nothing was timed", f"kernel?problem={gemm(64)}": "VGPRs"}),
        ("imported", {"roofline": "data sheet", "backends": "No kernel here can be held against"}),
        (
            "all failed",
            {"": "Partial", "runs": "Wrong answer", f"kernel?problem={gemm(64)}": "off"},
        ),
        ("nothing measured", {"runs": "0 of 5 kernels"}),
    ],
)
def test_each_page_is_of_use_on_a_thin_store(db, kind, expected):
    ingest(Store(db), STORES[kind])
    problem = [f"kernel?problem={gemm(64)}"] if STORES[kind][0].measurements else []
    for address in (*PAGES, *problem):
        visit = Visit(address)
        assert "cannot be shown" not in visit.heading, visit.text
        assert expected.get(address, "") in visit.text
        assert not re.search(r"\b(nan|None\b(?! See| beyond| found)|NaT)", visit.text), visit.text


@pytest.mark.parametrize(
    ("address", "message"),
    [
        ("?device=Made-up+devise", f"Choose from: {DEVICE}"),
        ("alerts?id=zzz", "Unknown alert"),
        ("alerts?state=done", "Unknown state"),
        (f"compare?base=ffff&head={LAST}", f"The newest are {LAST[:12]}"),
        ("compare?base_device=x", "needs both"),
        (f"kernel?problem={gemm(4095)}", SLOWED),
        (f"kernel?problem={SLOWED}&backend=triton", "Choose from: iree, torch"),
        ("kernel?problem=big", "not a problem id"),
        ("roofline?dtype=f17", "Unknown type"),
        ("roofline?base=ffff", "Unknown commit"),
        ("backends?reference=x", "Unknown reference"),
        ("runs?run=main-99", "The nearest are: main-9"),
    ],
)
def test_a_link_to_something_unknown_says_so(story, address, message):
    visit = Visit(address)
    assert visit.heading == "This view cannot be shown"
    assert message in visit.text


def test_a_parameter_that_a_page_lacks_is_not_dropped_silently(story):
    assert "no devcie filter" in Visit("roofline?devcie=x").text
    assert "Unknown last '7'" in Visit("?last=7").text


@pytest.mark.slow
@pytest.mark.parametrize(
    "address", ["", "compare", "roofline", "backends", "runs", "kernel?problem="]
)
def test_a_copied_link_shows_the_same_after_another_night(db, address):
    def timed(name, day):
        time_us = 100 if day < 3 else 200
        kernels = [result(gemm(512), time_us), result(gemm(512), 50, backend="torch")]
        return run(name, kernels, day, device="MI300X")

    ingest(Store(db), [timed("first", 1), timed("a", 2), timed("b", 3)])
    address += gemm(512) if address.endswith("=") else ""
    first = Visit(address)
    ingest(Store(db), [timed("c", 4)])
    again, latest = Visit(first.copied_link), Visit(address)
    assert again.copied_link == first.copied_link != latest.copied_link
    assert sha("b")[:8] in again.text
    assert again.heading == first.heading


def test_the_overview_leads_from_a_cell_to_its_comparison(story):
    (line,), (heat,) = Visit("?op=gemm&dtype=f16&backend=iree").traces
    assert f"head={LAST}" in line["customdata"][-1]
    assert [index + 2 for index, sign in enumerate(heat["text"][0]) if sign] == [STEP]
    assert Visit(heat["customdata"][0][STEP - 2]).heading.startswith("Regression: 6 kernels")


def test_the_overview_says_when_a_run_has_fewer_kernels_than_the_one_before(db):
    kernels = [result(gemm(size)) for size in (32, 64, 128)]
    ingest(Store(db), [run("a", kernels, 1), run("b", kernels[:1], 2)])
    assert "2 fewer than the run before" in Visit("").text


def test_compare_sorts_and_narrows_by_its_url(story):
    visit = Visit(f"compare?base={BEFORE}&head={LAST}&device={DEVICE}")
    assert CONV in visit.table("compare")[0]
    slower = Visit(visit.link("▲ Slower 6") + "&sort=base_us").table("compare")
    assert len(slower) == 6
    assert gemm(256) in slower[0]


def test_every_part_of_a_page_follows_an_edit_of_the_settings(story, tmp_path, monkeypatch):
    monkeypatch.setenv("KERNWATCH_CONFIG", str(settings := tmp_path / "kernwatch.toml"))
    address = f"compare?base={BEFORE}&head={AFTER}&device={DEVICE}"
    settings.write_text("")
    assert "▲ Slower 6" in Visit(address).text
    settings.write_text("[alerts]\nmin_change = 0.5")
    visit = Visit(address)
    assert visit.heading == "Slower overall, with no kernel to blame"
    assert "▲ Slower 6" not in visit.text
    assert "Regression" not in re.search('data-text="(.*?)"', visit.html)[1]


def test_devices_and_variants_are_compared_and_labelled_so(story):
    commits = Visit("compare")
    devices, variants = (Visit(commits.link(f"Two {kind}")) for kind in ("devices", "variants"))
    assert f"{OTHER_DEVICE} against {DEVICE}" in devices.heading
    assert "stages=3 against default" in variants.heading


def test_changing_one_side_keeps_the_other(story):
    assert (
        picks("compare", Visit("compare"))["base", BEFORE] == f"compare?base={BEFORE}&head={LAST}"
    )


def test_backends_stand_against_the_vendor_and_sweeps_have_a_winner(story):
    visit = Visit(f"backends?commit={BEFORE}")
    assert re.fullmatch(r"Against the vendor's library: iree 1\.(49|50|51)× slower", visit.heading)
    assert "4096x4096x4096" in visit.table("losses")[0]
    (winner,) = visit.table("sweeps")
    assert "stages=3" in winner


def test_a_failing_kernel_is_a_gap_with_its_reason_as_text(story):
    traces = {trace["name"]: trace for trace in Visit(f"kernel?problem={CONV}").traces[0]}
    reasons = traces["No valid time"]["text"]
    assert len(reasons) == NIGHTS - STEP - 1
    assert reasons[0].startswith("Did not build: &lt;img")


def test_a_kernel_that_a_commit_lacks_says_which_result_it_shows(db):
    ingest(Store(db), [run("a", [result(gemm(64))]), run("b", [result(gemm(32))], 2)])
    text = Visit(f"kernel?problem={gemm(64)}&commit={sha('b')}").text
    assert f"so this is its result at {sha('a')[:8]}" in text


def test_a_pull_request_is_compared_with_where_it_forked(db):
    kernels = [result(gemm(64))]
    runs = [run("a", kernels, 1), run("b", kernels, 2, ancestors=["a"])]
    ingest(Store(db), [*runs, run("p", kernels, 3, branch="pr-1", ancestors=["a"])])
    assert f"base={sha('a')}&head={sha('p')}" in Visit("compare?branch=pr-1").copied_link


def test_a_visitor_from_elsewhere_cannot_triage(story):
    visit = Visit(Visit("alerts?kind=regression").link("IREE"))
    assert "Read-only" in visit.app.caption[0].value
    assert not visit.app.radio


@pytest.mark.parametrize(
    ("address", "headers", "local"),
    [
        ("127.0.0.1", {"Host": "localhost:8501"}, True),
        ("::1", {"Host": "[::1]:8501"}, True),
        ("0.0.0.0", {"Host": "localhost:8501"}, False),
        (None, {"Host": "localhost:8501"}, False),
        ("127.0.0.1", {"Host": "perf.example.com"}, False),
        ("127.0.0.1", {"Host": "127.0.0.1:8501", "X-Forwarded-For": "192.0.2.1"}, False),
    ],
)
def test_only_loopback_without_a_proxy_is_local(address, headers, local):
    assert is_local(address, headers) == local


def test_every_kind_of_alert_has_a_page(story):
    links = re.findall(r'href="(./alerts\?id=\w+)"[^>]*>([^<]*)', Visit("alerts").html)
    assert len(links) == 3
    for address, title in links:
        assert Visit(address).heading == html.unescape(title)


def test_a_commit_that_was_only_built_does_not_hide_the_last_timed_one(db):
    ingest(Store(db), [*STORES["one run"], STORES["builds"][1]])
    assert sha("a")[:8] in Visit("roofline").text
    assert Visit(f"backends?commit={sha('b')}").heading == "Nothing was timed here"
    assert sha("a") in Visit("").traces[0][0]["customdata"][0]


def test_the_tab_that_is_shown_keeps_both_sides(story):
    address = f"compare?base={BEFORE}&head={LAST}"
    assert Visit(address).link("Two commits") == f"./{address}"
