"""Users' kernels in comparisons and alerts: with no reference, and in files that cannot be read."""

from dataclasses import replace

import pytest

import kernwatch
from kernwatch.alerts.listing import alert_kernels
from kernwatch.settings import load_settings
from kernwatch.store.ingest import ingest
from made_up import run, sha
from nights import alerts, compare
from own_kernels import MARK, SCALES, SYNTAX_ERROR, own_night


@pytest.mark.parametrize("checked", [False, True])
def test_a_time_with_no_reference_is_marked_and_judged(store, cli, checked):
    nights = (own_night(day, 1 + (day > 6), checked=checked) for day in range(1, 9))
    ingest(store, nights)
    quiet = compare(store, "c5", "c6")
    assert quiet.gate == "passed" and (f"3 kernels with {MARK}" in quiet.verdict) != checked

    sides = "compare", sha("c6"), sha("c7"), "--fail-on-regression"
    (alert,) = alerts(store)
    texts = [cli(*sides, "--format", form, status=1).out for form in ("table", "markdown")]
    texts += [cli(*words).out for words in (["results"], ["alerts", alert.id])]
    for text in texts:
        rows = [line for line in text.splitlines() if SCALES[0].id in line and "torch" in line]
        assert rows and all((MARK in row) != checked for row in rows)
    assert (MARK in alert.title) != checked
    assert set(alert_kernels(store, [alert], settings=load_settings())["checked"]) == {checked}


@pytest.mark.parametrize("form", ["json", "csv", "parquet"])
def test_checked_cached_and_metrics_survive_export_and_import(store, cli, tmp_path, form):
    ingest(store, [own_night(1)])
    file, copy = tmp_path / f"results.{form}", tmp_path / "copy.duckdb"
    cli("export", "--op", "scale,shift", "--format", form, "--output", file)
    kernwatch.import_files(file, db=copy)
    rows = cli("results", "--format", "json", "--db", copy).json()
    assert rows == cli("results", "--format", "json").json()
    flags = [(row["checked"], row["cached"]) for row in rows]
    assert flags == [(False, None)] * 3 + [(True, True)]
    assert rows[-1]["metrics"] == {"compile_s": 0.5, "binary_bytes": 12_000, "idle_us": 2}


def test_an_edit_of_a_kernel_file_is_the_commits_doing(store):
    ingest(store, [own_night(day, 1 + (day > 6)) for day in range(1, 9)])
    (alert,) = alerts(store)
    assert (alert.cause, alert.changed) == ("code", ["the kernel's source"])
    assert alert.blames_commits and "may not be to blame" not in " ".join(alert.evidence)


def test_a_file_that_cannot_be_read_breaks_its_kernels_until_it_is_mended(store):
    ingest(store, [own_night(day, unreadable=day > 3) for day in range(1, 6)])
    report = compare(store, "c3", "c4")
    broken = report.rows[report.rows["verdict"] == "broken"]
    assert report.gate == "regression" and set(broken["problem"]) == {own.id for own in SCALES}
    assert set(broken["reason"]) == {SYNTAX_ERROR} and "new" not in report.verdict
    assert compare(store, "c4", "c5").gate == "passed"

    (alert,) = alerts(store)
    assert (alert.verdict, alert.kernel_count, alert.commit) == ("broken", 3, sha("c4"))
    assert alert.title == "torch scale: 3 of 3 kernels failed to build"
    assert alert.confirmed and SYNTAX_ERROR in " ".join(alert.evidence)
    ingest(store, [own_night(6)])
    assert compare(store, "c5", "c6").gate == "passed" and not alerts(store)


def test_a_file_that_was_not_selected_breaks_nothing(store):
    head = own_night(2)
    head = run("c2", head.measurements[-1:], 2)
    ingest(store, [own_night(1), head])
    assert compare(store, "c1", "c2").gate == "passed"


@pytest.mark.parametrize(("factor", "gate"), [(3, "regression"), (0.5, "passed")])
def test_a_file_that_is_rewritten_in_triton_is_held_against_its_torch(store, factor, gate):
    def in_triton(data):
        own = [
            replace(r, backend="triton") if "scale" in r.problem else r for r in data.measurements
        ]
        return replace(data, measurements=own)

    # An older Triton of it is no baseline.
    nights = [in_triton(own_night(1, 9)), own_night(2), in_triton(own_night(3, factor))]
    ingest(store, nights)
    report = compare(store, "c2", "c3")
    ratios = report.rows.loc[report.rows["op"] == "scale", "ratio"].tolist()
    assert (report.gate, ratios) == (gate, pytest.approx([factor] * 3, rel=0.01))
