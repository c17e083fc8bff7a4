"""Slowdowns that no one kernel shows, and that add up in a workload."""

import numpy as np
import pytest

from kernwatch.alerts.listing import alert_kernels, set_triage
from kernwatch.alerts.pending import new_suspects
from kernwatch.history.runs import Scope
from kernwatch.settings import load_settings
from kernwatch.store.database import Store
from kernwatch.store.ingest import ingest
from made_up import sha
from made_up_models import add
from nights import alerts, compare, kernels, night

KERNELS = kernels(30)
CALLED = KERNELS[10:30] + KERNELS[40:]
CALLS = {kernel.problem: round(1e5 / kernel.usual_us) for kernel in CALLED}
STEP = 20


@pytest.fixture
def store(db):
    add(store := Store(db), CALLS)
    return store


def fill(store, factor, days=range(1, 31), fields=None, **options):
    """`factor` and `fields` take the day and the kernel."""

    def one(day):
        values = fields and (lambda kernel: fields(day, kernel))
        return night(day, lambda kernel: factor(day, kernel), values, of=KERNELS, **options)

    ingest(store, map(one, days))


def slightly(day, kernel):
    return 1.013 if day >= STEP and kernel in CALLED else 1


def test_they_are_an_alert_though_no_kernel_is(store, tmp_path):
    fill(without := Store(tmp_path / "without.duckdb"), slightly, noise=0.002)
    assert alerts(without) == []
    fill(store, slightly, noise=0.002)
    (alert,) = alerts(store)
    assert (alert.kind, alert.confirmed, alert.commit) == ("regression", True, sha(f"c{STEP}"))
    assert alert.title.startswith("Small slowdowns add up in llama3-70b decode")
    assert alert.workloads[0].ratio == pytest.approx(1.013, abs=0.001)
    rows = alert_kernels(store, [alert], settings=load_settings())
    assert set(rows["problem"]) == set(CALLS) and rows["ratio"].nunique() == len(CALLS)
    assert new_suspects(store, Scope(), [alert.run], settings=load_settings()) == []
    report = compare(store, f"c{STEP - 1}", f"c{STEP}")
    assert report.headline.startswith("Small slowdowns add up in llama3-70b decode")


def test_they_may_come_one_at_a_time(store):
    def factor(day, kernel):
        return 1.014 if kernel in CALLED and day >= 10 + CALLED.index(kernel) / 2 else 1

    fill(store, factor, range(1, 41), noise=0.002)
    (alert,) = (alert for alert in alerts(store) if alert.found_in)
    assert alert.drift and alert.workloads[0].ratio == pytest.approx(1.0125, abs=0.0025)


def test_a_large_slowdown_neither_hides_them_nor_counts_twice(store):
    large = CALLED[0]
    fill(store, lambda day, k: 5 if k == large and day >= STEP else slightly(day, k), noise=0.002)
    first, second = alerts(store)
    assert (first.found_in, first.kernel_count, second.kernel_count) == ("", 1, len(CALLS) - 1)
    assert second.workloads[0].ratio == pytest.approx(1.0127, abs=0.001)


def test_what_an_alert_leaves_of_a_change_is_reported_too(store):
    fill(
        store,
        lambda day, k: 1.03 if day >= STEP and k in CALLED[:16] else slightly(day, k),
        noise=0.002,
    )
    ratios = [alert.workloads[0].ratio for alert in alerts(store)]
    assert ratios == pytest.approx([1 + 0.4 * 0.03, 1 + 0.6 * 0.013], abs=0.001)


def test_one_kernel_that_is_most_of_the_cost_counts_too(db):
    add(store := Store(db), CALLS | {CALLED[0].problem: 10**7})
    fill(
        store, lambda day, kernel: slightly(day, kernel) if kernel == CALLED[0] else 1, noise=0.001
    )
    (alert,) = alerts(store)
    rows = alert_kernels(store, [alert], settings=load_settings())
    assert rows["problem"].iloc[0] == CALLED[0].problem


def test_a_faster_kernel_does_not_mask_them_in_a_comparison(store):
    def factor(day, kernel):
        return 1 if day < STEP else 0.5 if kernel == CALLED[0] else 1.02 if kernel in CALLED else 1

    fill(store, factor, range(1, STEP + 1), noise=0.004)
    assert compare(store, f"c{STEP - 1}", f"c{STEP}").workloads[0].verdict == "slower"


def test_what_all_kernels_share_from_run_to_run_is_noise(store):
    shared = np.random.default_rng(0).normal(1, 0.015, 31)
    fill(store, lambda day, kernel: shared[day], noise=0.003)
    reports = [compare(store, f"c{day}", f"c{day + 1}") for day in range(24, 30)]
    assert max(abs(report.workloads[0].ratio - 1) for report in reports) > 0.015
    assert {report.workloads[0].verdict for report in reports} == {"same"}


def test_a_decision_holds_and_a_fix_closes_it(store):
    fill(store, slightly, range(1, STEP + 5), noise=0.002)
    (alert,) = alerts(store)
    set_triage(store, alert.id, "acknowledged", settings=load_settings())
    fill(store, slightly, range(STEP + 5, 36), noise=0.002)
    assert [(a.id, a.state) for a in alerts(store)] == [(alert.id, "acknowledged")]
    fill(store, lambda day, kernel: 1, range(36, 42), noise=0.002)
    found = [(a.id, a.state) for a in alerts(store, include_closed=True) if a.found_in]
    assert found == [(alert.id, "recovered")]


def test_unchanged_code_is_not_blamed(store):
    fill(store, slightly, fields=lambda day, kernel: {"code_hash": kernel.problem}, noise=0.002)
    assert alerts(store) == []


@pytest.mark.parametrize("seed", range(4))
def test_noise_and_gaps_raise_none(store, seed):
    shared = np.random.default_rng(seed).normal(1, 0.004, 61)

    def fields(day, kernel):
        return None if KERNELS.index(kernel) % 4 == 0 and 15 < day < 30 else {}

    fill(store, lambda day, kernel: shared[day], range(1, 61), fields, noise=0.02, seed=seed)
    assert not [alert for alert in alerts(store, include_closed=True) if alert.found_in]
