"""Which runs a comparison and a trend are made of."""

from dataclasses import replace

import pytest

from kernwatch.alerts.listing import get_alert, kernel_history
from kernwatch.alerts.update import update_alerts
from kernwatch.errors import InputError
from kernwatch.history.runs import Scope
from kernwatch.model.selection import Selection
from kernwatch.settings import load_settings
from kernwatch.store.ingest import ingest
from kernwatch.workflows.compare import compare_commits
from made_up import sha
from nights import KERNELS, LARGE, alerts, compare, hashes, large_by, night, with_verdict


def chain(last):
    """The ancestors of the commit after `c{last}`, down to a root that never ran."""
    return [f"c{number}" for number in range(last, -1, -1)]


def on_main(days):
    return [night(day, ancestors=chain(day - 1)) for day in days]


def trend(store):
    (series,) = kernel_history(store, Scope(), KERNELS[0].problem, settings=load_settings())
    return series.points


def test_a_commit_measured_again_counts_once_by_its_median(store):
    repeats = [night(2, lambda k, f=f: f, noise=0, id=f"repeat-{f}") for f in (1, 5, 1.01)]
    ingest(store, [night(1, noise=0), *repeats])
    ingest(store, repeats)
    assert compare(store, "c1", "c2").geomean_ratio == pytest.approx(1.01)
    assert trend(store)["runs"].tolist() == [1, 3]
    assert alerts(store) == []


def test_only_equal_fingerprints_are_repeats(store):
    old, new = hashes(driver="6.1"), hashes(driver="6.2")
    runs = [night(1, None, old), night(2, None, old), night(2, None, old, id="again")]
    later = {"id": "new-driver", "started": "2025-01-03T23:00:00Z"}
    ingest(store, [*runs, night(2, lambda kernel: 1.5, new, **later)])
    assert compare(store, "c1", "c2").geomean_ratio == pytest.approx(1.5, abs=0.01)
    assert trend(store)["runs"].tolist() == [1, 2, 1]
    (alert,) = alerts(store)
    assert (alert.kind, alert.changed) == ("machine", ["driver 6.1 → 6.2"])
    assert alert.base_commit == alert.commit and not alert.blames_commits


def test_a_wrong_answer_is_not_outvoted_by_its_repeats(store):
    wrong = night(2, None, lambda kernel: {"status": "wrong"} if kernel.large else {}, id="a")
    ingest(store, [night(1), wrong, night(2)])
    assert with_verdict(compare(store, "c1", "c2"), "broken") == LARGE


def test_a_regression_measured_again_is_still_one_and_stays_out_of_main(store):
    ingest(store, on_main(range(1, 11)))
    for day in range(11, 17):
        ingest(store, [night(day, large_by(1.2), commit="pr", branch="pr", ancestors=chain(10))])
        assert with_verdict(compare(store, "c10", "pr"), "slower") == LARGE
    assert len(trend(store)) == 10 and alerts(store) == []


def test_a_base_with_no_run_gives_way_to_its_nearest_measured_ancestor(store):
    head = night(9, large_by(1.4), commit="pr", branch="pr", ancestors=chain(5))
    ingest(store, [*on_main([1, 2, 7]), head])
    found = compare(store, "c5", "pr")
    assert found.base == sha("c2") and found.has_regression
    assert "3 commits back" in found.notes[0] and sha("c2") in found.url


def test_the_branch_under_test_is_no_baseline_for_itself(store):
    first = night(3, large_by(1.4), commit="p1", branch="pr", ancestors=chain(1))
    head = night(4, large_by(1.4), commit="p3", branch="pr", ancestors=["p2", "p1", *chain(1)])
    ingest(store, [*on_main([1]), first, head])
    assert compare(store, "p2", "p3").base == sha("c1")


def test_with_no_measured_ancestor_there_is_no_baseline(store):
    ingest(store, on_main([5]))
    found = compare(store, "c3", "c5")
    assert found.base is None and found.geomean_ratio is None
    assert found.verdict.startswith("No baseline") and "No regression" not in found.verdict


def test_imported_and_measured_times_never_join(store):
    ingest(store, [night(1, kind="imported"), night(2, large_by(2))])
    assert compare(store, "c1", "c2").verdict.startswith("No baseline")
    assert alerts(store) == []


def test_a_force_push_takes_its_orphans_out_of_the_trend(store):
    lost = [night(6, large_by(1.5), commit="lost", ancestors=chain(5))]
    ingest(store, on_main(range(1, 6)) + lost)
    update_alerts(store, settings=load_settings())
    (alert,) = alerts(store)
    ingest(store, [night(7, commit="new", ancestors=chain(5))])
    assert sha("lost") not in set(trend(store)["commit"]) and len(trend(store)) == 6
    assert alerts(store) == []
    closed = get_alert(store, alert.id, settings=load_settings())
    assert closed.state == "recovered" and "no longer on the branch" in closed.evidence[0]
    assert compare_commits(
        store, Scope(), Selection(), "latest~1", "latest", settings=load_settings()
    ).base == sha("c5")


def test_an_old_commit_measured_late_lands_in_its_place(store):
    (late,) = on_main([3])
    late.run = replace(late.run, date="2025-03-01T00:00:00Z", started="2025-03-01T00:00:00Z")
    ingest(store, [*on_main([1, 2, 4, 5]), late])
    assert trend(store)["commit"].tolist() == [sha(f"c{day}") for day in range(1, 6)]
    assert compare_commits(
        store, Scope(), Selection(), sha("c3"), "latest", settings=load_settings()
    ).head == sha("c5")


def test_two_runs_of_one_commit_are_compared_by_their_ids(store):
    ingest(store, [night(1, id="first"), night(1, large_by(2), id="second")])
    found = compare_commits(
        store, Scope(), Selection(), "first", "second", settings=load_settings()
    )
    assert with_verdict(found, "slower") == LARGE and "base=first" in found.url
    with pytest.raises(InputError, match="Both sides"):
        compare(store, "c1", "c1")


def test_a_short_sha_that_fits_two_commits_is_refused(store):
    runs = [night(1), night(2)]
    for data, commit in zip(runs, ("abcd1" * 8, "abcd2" * 8), strict=True):
        data.run = replace(data.run, revision=replace(data.run.revision, commit=commit))
    ingest(store, runs)
    assert (
        compare_commits(
            store, Scope(), Selection(), "abcd1", "ABCD2", settings=load_settings()
        ).compared
        == 48
    )
    with pytest.raises(InputError, match=f"{'abcd1' * 8}, {'abcd2' * 8}"):
        compare_commits(store, Scope(), Selection(), "abcd", "abcd2", settings=load_settings())
    with pytest.raises(InputError):
        compare_commits(store, Scope(), Selection(), "0" * 40, "abcd2", settings=load_settings())
