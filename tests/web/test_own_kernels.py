"""The pages for metrics, for users' kernels and for named times."""

import pytest

import kernwatch
from kernwatch.store.database import Store
from kernwatch.store.ingest import ingest
from made_up import sha
from own_kernels import MARK, SCALES, SHIFT, own_night
from web.test_api import in_process
from web.test_pages import Visit

SIDES = f"compare?base={sha('c6')}&head={sha('c7')}"
NAME = "<b>Llama</b> 3, *decode*"


@pytest.fixture(scope="module")
def own(tmp_path_factory):
    store = Store(tmp_path_factory.mktemp("own") / "store.duckdb")
    later = [own_night(day, 2, idle_us=901, binary_bytes=15_000) for day in (7, 8)]
    ingest(store, [*map(own_night, range(1, 7)), *later])
    return store.path


@pytest.fixture(scope="module")
def named(tmp_path_factory):
    folder = tmp_path_factory.mktemp("named")
    rows = [
        f'"{name}",{(20 + day % 3 / 100) * (1.5 if day > 6 and name == NAME else 1)},'
        f"{sha(f'c{day}')},2025-01-0{day}"
        for day in range(1, 10)
        for name in (NAME, "resnet50")
    ]
    (folder / "times.csv").write_text("\n".join(["name,time_ms,commit,date", *rows]))
    kernwatch.import_files(folder / "times.csv", device="MI300X", db=folder / "store.duckdb")
    return folder / "store.duckdb"


@pytest.fixture
def visit(monkeypatch):
    def on(path, address):
        monkeypatch.setenv("KERNWATCH_DB", str(path))
        return Visit(address)

    return on


@pytest.mark.parametrize(
    "address", ["", "alerts", SIDES, "roofline", "kernel?problem=scale-n%3D1000000"]
)
def test_a_kernel_with_no_reference_is_marked(visit, own, address):
    assert MARK in visit(own, address).text


def test_a_checked_kernel_is_not_marked_and_has_its_metrics(visit, own):
    text = visit(own, "kernel?problem=shift-n%3D8").text
    assert MARK not in text and "14.6 KiB" in text and "901 µs" in text
    assert "500 ms, from an earlier job's build" in text


def test_a_kernels_page_says_how_to_run_its_file_again(visit, own):
    assert "collect --kernels k/scale.py" in visit(own, "kernel?problem=scale-n%3D1000000").text


def test_a_comparison_leads_to_each_metric_that_moved(visit, own):
    page = visit(own, SIDES)
    assert "1 kernel with worse idle time" in page.heading
    assert "binary size 11.7 KiB → 14.6 KiB (+25.0%) · does not fail the gate" in page.text
    alone = visit(own, page.link("See these kernels"))
    assert "worse idle time" in alone.heading and "2.00 µs 901 µs" in alone.text
    assert SCALES[0].id not in alone.text
    assert "Unknown metric 'size'" in visit(own, f"{SIDES}&metric=size").text


def test_the_api_compares_a_metric(own, monkeypatch):
    monkeypatch.setenv("KERNWATCH_DB", str(own))
    (row,) = in_process("GET", f"{SIDES}&metric=binary_bytes").json()["rows"]
    assert (row["base_value"], row["head_value"], row["ratio"]) == (12_000, 15_000, 1.25)
    assert in_process("GET", f"{SIDES}&metric=size").status_code == 400


def test_a_metrics_alert_has_a_page(visit, own):
    page = visit(own, visit(own, "alerts").link(f"torch {SHIFT.id}: 1 kernel, idle time"))
    assert "2.00 µs 901 µs" in page.text and "--metric idle_us" in page.text
    assert page.traces[0][0]["text"][-1].endswith("901 µs")


@pytest.mark.parametrize(
    ("address", "words"),
    [
        ("", "1.50× slower"),
        (SIDES, "1 kernel slower"),
        (f"{SIDES}&metric=idle_us", "with a value of idle_us"),
        ("kernel?q=llama", "1 problem"),
        ("kernel?problem=model-resnet50", "20.0 ms"),
        ("roofline", "No timed kernel with a FLOP count"),
        ("backends", "imported"),
        ("runs", "2 of 2 kernels timed"),
    ],
)
def test_pages_show_named_times(visit, named, address, words):
    assert words in visit(named, address).text


def test_a_named_times_alert_leads_to_its_name_as_text(visit, named):
    alert = visit(named, visit(named, "alerts").link("imported model"))
    page = visit(named, alert.link("model-"))
    assert "&lt;b&gt;Llama&lt;/b&gt; 3, *decode*" in page.html and "<b>Llama" not in page.html


def test_a_saved_ab_has_its_sides_and_intervals_and_names_no_commit(visit, tmp_path):
    db, sides = (
        tmp_path / "store.duckdb",
        {"base": {"backend": "iree"}, "head": {"backend": "torch"}},
    )
    saved = kernwatch.ab(problem="gemm-64x64x64-nn-f32-f32-f32", save=True, db=db, **sides)
    text = visit(db, saved.attrs["url"].rpartition("/")[2]).text
    assert "A/B: backend=iree → backend=torch" in text and "95% interval" in text
    assert "github.com" not in text
    assert visit(db, "").heading.startswith("No history yet")
    assert "a made-up SHA" in visit(db, "runs").text
