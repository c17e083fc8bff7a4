"""What becomes an alert, and for what cause."""

from datetime import UTC, datetime

import numpy as np
import pytest

from kernwatch.alerts.listing import alert_kernels, kernel_history, list_alerts
from kernwatch.analysis.differences import Difference
from kernwatch.history.runs import Scope
from kernwatch.settings import load_settings
from kernwatch.store.ingest import ingest
from made_up import result, run, sha
from nights import KERNELS, LARGE, alerts, hashes, kernels, large_by, night

ONE = KERNELS[20]


def stepping(factor, before=None, after=None, *, at=16, days=30, **options):
    return [
        night(day, *((None, before) if day < at else (factor, after)), **options)
        for day in range(1, days + 1)
    ]


def history(store, kernel=ONE):
    every = kernel_history(store, Scope(), kernel.problem, settings=load_settings())
    return [series for series in every if series.backend == kernel.backend]


def test_a_family_that_slows_is_one_alert_with_a_telling_title(store):
    ingest(store, stepping(large_by(1.4), hashes(), hashes(lambda kernel: kernel.large)))
    (alert,) = alerts(store)
    assert alert.title == "IREE GEMM with m ≥ 1024 and f16 inputs: 9 of 9 kernels, 1.40× slower"
    assert (alert.kind, alert.cause, alert.confirmed) == ("regression", "code", True)
    assert (alert.base_commit, alert.commit) == (sha("c15"), sha("c16")) and alert.blames_commits
    assert set(alert_kernels(store, [alert], settings=load_settings())["problem"]) == LARGE
    (series,) = history(store)
    assert series.changes[["point", "alert"]].values.tolist() == [[15, alert.id]]
    assert series.points["level_us"].iloc[-1] == pytest.approx(1.4 * ONE.usual_us, rel=0.01)


def test_titles_find_tags_and_sizes_that_do_not_fill_a_tile(store):
    sizes = [*range(128, 2048, 128), 200, 520, 777, 1000, 1500]
    tagged = {256, 768, 1280, 1920}

    def made(day):
        results = []
        for m in sizes:
            factor = (1.5 if m % 128 else 0.5 if m in tagged else 1) ** (day > 5)
            problem = f"gemm-{m}x64x64-nt-f16-f32-f16"
            results.append(result(problem, m * factor, tags=["llama"] * (m in tagged)))
        return run(f"c{day}", results, day)

    ingest(store, map(made, range(1, 11)))
    assert [alert.title for alert in alerts(store)] == [
        "IREE GEMM with m not a multiple of 16: 5 of 5 kernels, 1.50× slower",
        "IREE GEMM with the tag llama: 4 of 4 kernels, 2.00× faster",
    ]


def test_two_nights_are_enough_for_a_large_slowdown_of_nearly_everything(store):
    ingest(store, stepping(lambda kernel: 1.5, at=2, days=2, kind="imported"))
    (alert,) = alerts(store)
    assert (alert.kind, alert.cause, alert.confirmed) == ("regression", "unknown", False)
    assert alert.kernel_count == len(KERNELS)


def test_alerts_are_ranked_by_time_lost(store):
    def factor(day):
        return lambda k: (3 if k.size <= 256 and day > 8 else 1) * large_by(1.1)(k) ** (day > 16)

    ingest(store, [night(day, factor(day)) for day in range(1, 25)])
    assert [round(alert.ratio, 1) for alert in alerts(store)] == [1.1, 3.0]


def test_thousands_of_unchanged_kernels_raise_no_alert(store):
    of = kernels(1000)
    ingest(store, [night(day, of=of, noise=0.02) for day in range(1, 11)])
    assert alerts(store) == []


def test_unchanged_nights_on_a_hosts_clock_raise_no_alert(store):
    for day in range(1, 7):
        ingest(store, [night(day, None, hashes(clock="host"), noise=0.2)])
        assert alerts(store) == []


def test_a_second_regression_within_days_is_found_too(store):
    ingest(store, [night(d, large_by(1.2 ** ((d > 12) + (d > 16)))) for d in range(1, 25)])
    assert {alert.commit for alert in alerts(store)} == {sha("c13"), sha("c17")}


def test_small_slowdowns_that_add_up_are_one_drift(store):
    ingest(store, [night(d, large_by(1.006 ** np.clip(d - 15, 0, 30))) for d in range(1, 61)])
    (alert,) = alerts(store)
    assert alert.drift and "drifting" in alert.title
    assert alert.ratio == pytest.approx(1.006**30, abs=0.03)
    days = [int(name.split("-")[-1]) for name in (alert.base_run, alert.run)]
    assert days == [pytest.approx(15, abs=4), pytest.approx(45, abs=4)]


def test_a_series_that_flips_is_unstable_and_alerts_only_beyond_both_levels(store):
    flips = np.random.default_rng(5).random(60) < 0.4

    def made(day, ratio):
        return night(day, lambda kernel: ratio if kernel == ONE else 1)

    ingest(store, [made(day + 1, 1.2 if up else 1) for day, up in enumerate(flips)])
    assert history(store)[0].unstable and alerts(store) == []
    ingest(store, [made(day, 1.8) for day in range(61, 67)])
    assert [alert.kernel_count for alert in alerts(store)] == [1]


def test_kernels_that_missed_the_night_join_its_alert(store):
    runs = stepping(large_by(1.4))
    runs[15] = night(16, large_by(1.4), lambda kernel: None if kernel.size > 1400 else {})
    ingest(store, runs)
    (alert,) = alerts(store)
    assert (alert.commit, alert.kernel_count) == (sha("c16"), len(LARGE))


def test_a_renamed_tag_goes_on_with_its_series(store):
    ingest(store, stepping(large_by(1.4), lambda k: {"tags": ["a"]}, lambda k: {"tags": ["b"]}))
    assert len(history(store)) == 1
    assert alert_kernels(store, alerts(store), settings=load_settings())["tags"].tolist() == [
        ["b"]
    ] * len(LARGE)


def test_a_new_tool_on_one_commit_is_named_and_no_commit_is_blamed(store):
    old = hashes(toolchain={"triton": "3.5"})
    new = hashes(lambda kernel: kernel.large, toolchain={"triton": "3.6"})
    ingest(store, stepping(large_by(1.3), old, new, commit="wheel"))
    (alert,) = alerts(store)
    assert alert.confirmed and alert.title.endswith("after triton 3.5 → 3.6")
    assert not alert.blames_commits
    assert history(store)[0].events.values.tolist() == [
        [15, [Difference("tool", "triton", "3.5", "3.6")]]
    ]


@pytest.mark.parametrize(
    ("factor", "fields", "backends"),
    [
        (lambda kernel: 1.1, None, ("iree", "torch")),
        (lambda kernel: 1.1, hashes(), ("iree",)),
        (lambda kernel: 1 + 3 / kernel.usual_us, None, ("iree",)),
        (large_by(1.3), hashes(), ("iree",)),
    ],
    ids=["backends", "same code", "overhead", "same code in one family"],
)
def test_the_machine_makes_one_alert(store, factor, fields, backends):
    ingest(store, stepping(factor, fields, fields, of=kernels(backends=backends)))
    (alert,) = alerts(store)
    assert (alert.kind, alert.cause, alert.blames_commits) == ("machine", "machine", False)


def test_a_regression_on_the_night_of_a_machine_shift_is_still_told(store):
    after = hashes(lambda kernel: kernel.large)
    ingest(store, stepping(lambda kernel: 1.1 * large_by(1.5)(kernel), hashes(), after))
    regression, machine = alerts(store)
    assert (regression.cause, regression.kernel_count) == ("code", len(LARGE))
    assert machine.kind == "machine"


def test_another_card_is_marked_and_raises_no_regression(store):
    def factor(kernel):
        return 1.05 + kernel.size / 20_000

    ingest(store, stepping(factor, lambda k: {"card": "a"}, lambda k: {"card": "b"}))
    assert [alert.kind for alert in alerts(store)] == ["machine"]
    assert history(store)[0].events.values.tolist() == [[15, [Difference("card", new="b")]]]


def test_a_regression_on_the_night_of_a_new_card_is_still_told(store):
    after = hashes(lambda kernel: kernel.large, card="b")
    ingest(store, stepping(large_by(1.5), hashes(card="a"), after))
    assert [(alert.cause, alert.kernel_count) for alert in alerts(store)] == [("code", len(LARGE))]


def test_a_new_model_starts_new_series(store):
    later = [night(day, lambda kernel: 2, device="Newer") for day in range(9, 15)]
    ingest(store, [*(night(day) for day in range(1, 9)), *later])
    assert alerts(store) == [] and len(history(store)) == 2


def test_gaps_say_why_and_a_time_that_cannot_be_used_is_no_alert(store):
    gaps = {
        3: None,
        4: {"status": "unsupported"},
        5: {"time_us": -1.0},
        6: {"time_us": 1e6, "suspect": "lost events", "clock": "events"},
        8: {"status": "build_failed", "reason": "no layout", "clock": None},
    }

    def made(day):
        return night(day, None, lambda kernel: gaps.get(day, {}) if kernel == ONE else {})

    ingest(store, map(made, range(1, 9)))
    (series,) = history(store)
    missing = series.points.loc[series.points["time_us"].isna(), "status"].tolist()
    assert missing == ["not_run", "unsupported", "invalid", "suspect", "build_failed"]
    (alert,) = alerts(store)
    assert (alert.kind, alert.commit, alert.ratio) == ("failure", sha("c8"), None)
    assert alert.title.endswith("failed to build") and "no layout" in alert.evidence[0]
    ingest(store, [made(9)])
    closed = {a.title.split("kernel ")[1]: a for a in alerts(store, include_closed=True)}
    assert closed.keys() == {"went missing", "became unsupported", "failed to build"}
    assert {a.state for a in closed.values()} == {"recovered"}
    assert closed["failed to build"].id == alert.id


def test_settings_mute_kernels_and_set_the_smallest_change(store, configure):
    ingest(store, stepping(large_by(1.1)))
    assert len(alerts(store)) == 1
    configure("[alerts]\nmin_change = 0.2")
    assert alerts(store) == []
    configure('[alerts]\nmute = ["gemm-1024x*", "torch:*"]')
    assert [alert.kernel_count for alert in alerts(store)] == [len(LARGE) - 1]


def test_an_overdue_run_is_one_alert_that_the_next_run_closes(store, configure):
    def on(day, **options):
        return list_alerts(
            store,
            Scope(),
            today=datetime(2025, 1, day, 9, tzinfo=UTC),
            **options,
            settings=load_settings(),
        )

    ingest(store, [night(1), night(2)])
    assert on(20) == []  # Two runs are no schedule.
    ingest(store, [night(day) for day in range(3, 8)])
    assert on(8) == []
    (stale,) = on(12)
    assert (stale.kind, stale.title) == ("stale", "No results from Made-up device for 5 days")
    ingest(store, [night(13)])
    assert [(a.id, a.state) for a in on(13, include_closed=True)] == [(stale.id, "recovered")]
    configure("[alerts]\noverdue_hours = 6")
    assert len(on(13)) == 1
