"""A page, its CSV and its JSON agree; notes follow the filters; columns sort by what they show."""

import csv
import json
import re
from dataclasses import replace

import httpx
import pytest
from playwright.sync_api import expect

from kernwatch.store.database import Store
from kernwatch.store.ingest import ingest
from made_up import gemm, result, run, sha
from web.story import CONV, STEP, night
from web.test_journeys import heading, settled
from web.test_pages import Visit

SIDES = f"compare?base={sha(f'night{STEP - 1}')}&head={sha(f'night{STEP}')}"
FAILING, SUSPECT, NEW = gemm(8), gemm(16), gemm(32)


def odd_night(day):
    """With a kernel of each finer outcome. The step's night was measured long after its commit."""
    data = night(day)
    data.measurements.append(result(FAILING, status="wrong", reason="off"))
    data.measurements.append(result(SUSPECT, suspect="throttled" if day == STEP else None))
    if day >= STEP - 1:
        data.measurements.append(result(NEW, backend="triton"))
    date = "2025-03-01T02:00:00Z" if day == STEP else data.run.date
    return replace(data, run=replace(data.run, date=date))


@pytest.fixture(scope="module")
def odd_store(tmp_path_factory):
    store = Store(tmp_path_factory.mktemp("odd") / "odd.duckdb")
    ingest(store, map(odd_night, range(8, 23)))
    return store


@pytest.fixture(scope="module")
def site(odd_store, serve):
    with serve(odd_store) as address:
        yield address


@pytest.fixture
def odd(odd_store, monkeypatch):
    monkeypatch.setenv("KERNWATCH_DB", str(odd_store.path))


def column(page, table, label):
    return page.locator(f'table[data-name={table}] td[data-label="{label}"]')


def saved_rows(page):
    settled(page)
    with page.expect_download() as download:
        page.get_by_role("button", name="Download CSV").last.click()
    return list(csv.DictReader(download.value.path().read_text().splitlines()))


def assert_agree(saved, records):
    """In every key that both have."""
    for row, record in zip(saved, records, strict=True):
        for key in row.keys() & record.keys():
            value = record[key]
            if isinstance(value, bool | float):
                assert json.loads(row[key].lower()) == value, key
            elif not isinstance(value, list):
                assert row[key] == (value or ""), key


def test_a_comparison_its_csv_and_its_json_have_the_same_rows(page, site):
    for query, count, words in [
        ("outcome=differ", 7, "Unchecked"),
        ("verdict=same&backend=iree&dtype=f16&op=gemm&more=compare", 2, "No time on either side"),
    ]:
        page.goto(f"{site}/{SIDES}&{query}")
        shown = column(page, "compare", "Problem")
        expect(shown).to_have_count(count)
        expect(page.locator("table[data-name=compare]")).to_contain_text(words)
        saved, rows = saved_rows(page), httpx.get(f"{site}/api/{SIDES}&{query}").json()["rows"]
        assert shown.all_text_contents() == [row["problem"] for row in rows]
        assert saved[0].keys() - rows[0].keys() == set()
        assert_agree(saved, rows)
        for cell, row in zip(column(page, "compare", "Change").all(), saved, strict=True):
            assert cell.text_content().startswith("Unchecked") == (row["outcome"] == "unchecked")


def test_alerts_agree_and_sort_by_the_date_that_they_show(page, site):
    page.goto(f"{site}/alerts?state=all")
    alerts = httpx.get(f"{site}/api/alerts?state=all").json()
    expect(column(page, "alerts", "Since")).to_have_count(len(alerts))
    assert_agree(saved_rows(page), alerts)
    days = sorted(alert["since"][:10] for alert in alerts)
    assert days != [alert["since"][:10] for alert in sorted(alerts, key=lambda own: own["date"])]
    for expected in (days[::-1], days):
        page.get_by_role("link", name="Since").click()
        expect(column(page, "alerts", "Since")).to_contain_text(expected)

    slower = next(alert for alert in alerts if alert["kind"] == "regression")
    page.goto(f"{site}/alerts?id={slower['id']}")
    expect(heading(page)).to_have_text(slower["title"])
    problems = [row["problem"] for row in slower["kernels"]]
    expect(column(page, "kernels", "Problem")).to_have_text(problems)


def cells(visit, label):
    found = re.findall(f'<td[^>]*data-label="{label}">(.*?)</td>', visit.html)
    return [re.sub("<[^>]*>", "", cell) for cell in found]


def test_words_sort_as_shown_with_empty_cells_last(odd):
    every = f"{SIDES}&outcome=all&more=compare"
    sizes = cells(Visit(f"{every}&sort=problem&op=gemm"), "Problem")
    sizes = [int(re.search(r"\d+", problem)[0]) for problem in sizes]
    assert sizes == sorted(sizes) and sizes[0] == 8
    for order in ("cause", "-cause"):
        causes = cells(Visit(f"{every}&sort={order}"), "Cause")
        assert causes[:7] == ["Code"] * 6 + [""]
    details = cells(Visit(f"{every}&sort=-reason"), "Details")
    shown = [own.casefold() for own in details if own]
    assert len(shown) == 8 and shown == sorted(shown, reverse=True) and all(details[:8])


def test_notes_follow_the_filters(odd):
    note = "the noise of 1 kernel is judged"
    assert note in Visit(f"{SIDES}&backend=triton").text
    assert "too little history" not in Visit(f"{SIDES}&backend=torch").text


def test_the_count_of_arrows_follows_the_filters(odd):
    arrows = f"roofline?commit={sha(f'night{STEP}')}&base={sha(f'night{STEP - 1}')}"
    assert "6 kernels moved" in Visit(arrows).text
    assert "1 kernel moved" in Visit(f"{arrows}&problem={gemm(4096)}").text


def test_notes_on_the_base_and_on_repeats_follow_the_filters(db, cli):
    rows = [result(gemm(64)), result(gemm(128)), result(CONV, backend="torch")]
    runs = [run("a", rows), run("b", rows[2:], 2), run("c", rows, 3), run("c", rows[2:], 4)]
    ingest(Store(db), runs)

    def notes(*flags):
        done = cli("compare", sha("b"), sha("c"), *flags, "--format", "json")
        return " ".join(json.loads(done.out)["notes"])

    assert "no result for 2 kernels" in notes() and "Repeats" in notes()
    assert "no result for 1 kernel " in (one := notes("--problem", gemm(64)))
    assert "Repeats" not in one and "no result for" not in notes("--op", "conv")
