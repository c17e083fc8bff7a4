"""Verdicts and causes between two commits."""

from unittest.mock import Mock

import numpy as np
import pytest

from kernwatch.errors import InputError
from kernwatch.history.compare import compare_devices, compare_variants
from kernwatch.history.runs import Scope
from kernwatch.model.run import Checkpoint
from kernwatch.model.selection import Selection
from kernwatch.report.comparison import describe_comparison
from kernwatch.settings import Settings
from kernwatch.store.ingest import ingest
from made_up import DEVICE
from nights import KERNELS, LARGE, compare, hashes, kernels, large_by, night, with_verdict

ONE = KERNELS[10]


def only_one(ratio):
    return lambda kernel: ratio if kernel == ONE else 1


def pair(store, base, head, **selection):
    ingest(store, [base, head])
    return compare(store, "c1", "c2", **selection)


def at_one_commit(question, store, *names):
    facts = question(store, Scope(), Selection(), "latest", names, Settings())
    return describe_comparison(facts, Settings(), ())


def causes(comparison):
    return set(comparison.rows.loc[comparison.rows["verdict"] == "slower", "cause"])


def test_one_slower_kernel_is_seen_with_no_history(store):
    found = pair(store, night(1), night(2, only_one(1.2)))
    assert with_verdict(found, "slower") == {ONE.problem}
    worst = found.rows.iloc[0]
    assert worst.ratio == pytest.approx(1.2, abs=0.04)
    assert 0.005 < worst.noise < 0.02 < worst.threshold < 0.12
    assert found.has_regression and worst.cause == "unknown"


def test_a_family_that_slowed_is_seen_while_the_median_stands_still(store):
    of = kernels(100)
    slow = {kernel.problem for kernel in of if kernel.dtype == "f16" and kernel.size >= 4800}
    found = pair(
        store, night(1, of=of), night(2, lambda k: 1.05 if k.problem in slow else 1, of=of)
    )
    assert found.rows["ratio"].median() == pytest.approx(1, abs=0.005)
    assert len(with_verdict(found, "slower") & slow) >= 0.85 * len(slow)
    assert len(with_verdict(found, "slower") - slow) <= 1
    assert "f16 inputs" in found.findings[0].title and "m ≥ 4" in found.findings[0].title


def test_nearly_all_kernels_slowing_unevenly_is_no_noise(store):
    uneven = dict(zip(KERNELS, np.random.default_rng(1).uniform(1.2, 3, 48), strict=True))
    found = pair(store, night(1), night(2, uneven.get))
    assert len(with_verdict(found, "slower")) == 48 and causes(found) == {"unknown"}


def test_thousands_of_unchanged_kernels_pass(store):
    of = kernels(500, ("iree", "triton"))
    found = pair(store, night(1, of=of, noise=0.02), night(2, of=of, noise=0.02))
    assert found.compared == 2000 and not found.findings
    assert found.verdict.startswith("No regression")


def test_a_move_within_a_noisy_kernels_own_history_is_not_slower(store):
    swings = np.exp(np.random.default_rng(3).normal(0, 0.1, 30))
    swings[-1] = 1
    ingest(store, [night(day + 1, only_one(swing)) for day, swing in enumerate(swings)])
    ingest(store, [night(31, lambda kernel: 1.2 if kernel in (ONE, KERNELS[3]) else 1)])
    found = compare(store, "c30", "c31")
    assert with_verdict(found, "slower") == {KERNELS[3].problem}
    assert ONE.problem in with_verdict(found, "unclear")


def test_the_other_level_of_a_two_level_kernel_is_not_slower(store):
    flips = np.random.default_rng(2).random(30) < 0.4
    ingest(store, [night(day + 1, only_one(1.2 if up else 1)) for day, up in enumerate(flips)])
    ingest(store, [night(31), night(32, only_one(1.2)), night(33, only_one(1.9))])
    assert not compare(store, "c31", "c32").has_regression
    assert with_verdict(compare(store, "c31", "c33"), "slower") == {ONE.problem}


@pytest.mark.parametrize("seed", range(3))
def test_an_unchanged_pair_on_a_hosts_clock_passes(store, seed):
    options = {"fields": lambda kernel: {"clock": "host"}, "noise": 0.15, "seed": seed}
    assert not pair(store, night(1, **options), night(2, **options)).has_regression


def test_twice_the_time_on_a_hosts_clock_fails_unless_the_code_is_the_same(store):
    twice = (ONE, KERNELS[3])
    found = pair(
        store,
        night(1, None, hashes(clock="host"), noise=0.05),
        night(2, lambda k: 2 if k in twice else 1, hashes(lambda k: k == ONE, clock="host")),
    )
    assert with_verdict(found, "slower") == {ONE.problem} and found.has_regression
    assert KERNELS[3].problem in with_verdict(found, "unclear")


def test_changed_code_is_the_cause_and_a_new_tool_is_named(store):
    old = hashes(toolchain={"triton": "3.5"})
    new = hashes(lambda kernel: kernel.large, toolchain={"triton": "3.6"})
    (finding,) = pair(store, night(1, None, old), night(2, large_by(1.4), new)).findings
    assert (finding.cause, finding.changed) == ("code", ["triton 3.5 → 3.6"])
    assert finding.title.endswith("after triton 3.5 → 3.6") and not finding.blames_commits


@pytest.mark.parametrize(("slow", "cause"), [(large_by(1.4), "machine"), (only_one(1.4), "noise")])
def test_the_same_code_is_never_the_cause_and_fails_no_gate(store, slow, cause):
    found = pair(store, night(1, None, hashes()), night(2, slow, hashes()))
    assert causes(found) == {cause} and not found.has_regression


def test_unrelated_backends_moving_together_are_the_machine(store):
    of = kernels(backends=("iree", "torch"))
    found = pair(store, night(1, of=of), night(2, lambda k: 1.12 * large_by(1.5)(k), of=of))
    real, machine = found.findings
    assert (real.cause, real.kernel_count) == ("unknown", len(LARGE))
    assert machine.cause == "machine" and "Unrelated backends" in machine.evidence[1]
    assert set(found.rows.loc[found.rows["regression"], "problem"]) == LARGE


@pytest.mark.parametrize(("canary", "cause"), [(1.15, "machine"), (1, "unknown")])
def test_canaries_tell_whether_the_machine_moved(store, canary, cause):
    base, head = night(1), night(2, lambda kernel: 1.15)
    for data, time_us in ((base, 50), (head, 50 * canary)):
        times = {"compute": time_us, "memory": 30}
        data.checkpoints = [
            Checkpoint(card="a", phase="start", time=data.finished, canaries_us=times)
        ]
    assert causes(pair(store, base, head)) == {cause}


def test_the_same_microseconds_on_all_small_kernels_are_the_machine(store):
    found = pair(store, night(1), night(2, lambda kernel: 1 + 3 / kernel.usual_us))
    assert causes(found) == {"machine"} and "launch overhead" in found.findings[0].evidence[1]


def test_small_kernels_slowed_by_one_factor_are_not_the_machine(store):
    found = pair(store, night(1), night(2, lambda kernel: 1.3 if kernel.size <= 512 else 1))
    assert causes(found) == {"unknown"}


def test_means_cover_the_kernels_valid_on_both_sides(store):
    a, b, c, d, e, f, g = KERNELS[:7]
    base = {a: None, b: {"status": "run_failed"}, g: {"status": "timeout"}}
    head = {
        c: None,
        d: {"status": "wrong", "reason": "off by 3"},
        e: {"time_us": 1e9, "suspect": "above the peak"},
        f: {"time_us": 0.0},
        g: {"status": "timeout"},
    }
    found = pair(
        store,
        night(1, None, lambda kernel: base.get(kernel, {}), noise=0),
        night(2, lambda kernel: 1.01, lambda kernel: head.get(kernel, {}), noise=0),
    )
    assert (found.compared, found.geomean_ratio) == (41, pytest.approx(1.01))
    whys = ("added", "fixed", "removed", "broken", "suspect", "invalid", "failing on both sides")
    assert found.left_out == dict.fromkeys(whys, 1)
    assert found.rows.iloc[0][["problem", "reason"]].tolist() == [d.problem, "off by 3"]
    assert found.verdict.startswith("Regression: 1 kernel broken")


def test_a_kernel_that_became_unsupported_is_broken(store):
    head = night(2, None, lambda kernel: {"status": "unsupported"} if kernel == ONE else {})
    found = pair(store, night(1), head)
    assert with_verdict(found, "broken") == {ONE.problem} and found.has_regression
    assert found.findings[0].title.endswith("became unsupported")


def test_times_of_different_clocks_are_never_compared(store):
    found = pair(store, night(1), night(2, large_by(3), lambda kernel: {"clock": "events"}))
    assert found.compared == 0 and found.unchecked == {"timed on another clock": 48}


def test_built_runs_show_what_stopped_building_and_no_times(store):
    def built(failing):
        return lambda k: {"status": "build_failed" if k == failing else "built", "clock": None}

    found = pair(store, *(night(d, None, built(k), kind="built") for d, k in ((1, 0), (2, ONE))))
    assert with_verdict(found, "broken") == {ONE.problem} and found.geomean_ratio is None
    assert found.rows[["base_us", "head_us", "ratio"]].isna().all(axis=None)


def test_a_filter_narrows_the_rows_and_the_gate(store):
    found = pair(store, night(1), night(2, large_by(1.4)), dtype=["bf16"])
    assert found.compared == 24 and not found.has_regression and "dtype=bf16" in found.url
    assert compare(store, "c1", "c2", op=["conv"]).gate == "unchecked"


def test_a_muted_kernel_is_shown_and_fails_no_gate(store, configure):
    configure(f'[alerts]\nmute = ["iree:{ONE.problem[:12]}*"]')
    found = pair(store, night(1), night(2, only_one(2)))
    assert with_verdict(found, "slower") == {ONE.problem} and not found.has_regression


def test_two_devices_are_compared_and_labelled_so(store):
    ingest(store, [night(1), night(1, lambda kernel: 2, device="Other", id="other")])
    found = at_one_commit(compare_devices, store, DEVICE, "Other")
    assert found.verdict == f"Other against {DEVICE}: geomean 2.00× slower over 48 kernels."
    assert len(with_verdict(found, "slower")) == 48 and not found.has_regression
    with pytest.raises(InputError, match="Both sides are the device Other"):
        at_one_commit(compare_devices, store, "Other", "Other")


@pytest.mark.parametrize(
    "ask",
    [
        lambda store: compare(store, "c1", "c2"),
        lambda store: at_one_commit(compare_devices, store, DEVICE, "Other"),
        lambda store: at_one_commit(compare_variants, store, "default", "tuned"),
    ],
    ids=["commits", "devices", "variants"],
)
def test_a_comparison_opens_the_store_once(store, monkeypatch, ask):
    tuned = night(2, fields=lambda _: {"variant": "tuned"}, id="t")
    ingest(store, [night(1), night(2), night(2, device="Other", id="o"), tuned])
    monkeypatch.setattr(store, "read", Mock(wraps=store.read))
    assert ask(store).compared == len(KERNELS)
    assert store.read.call_count == 1


def test_two_variants_are_compared_where_both_exist(store):
    tuned = night(1, lambda k: 0.5, lambda k: {"variant": "stages=3"} if k.large else None, id="t")
    ingest(store, [night(1), tuned])
    found = at_one_commit(compare_variants, store, "default", "stages=3")
    assert with_verdict(found, "faster") == set(found.rows["problem"]) == LARGE
    assert found.geomean_ratio == pytest.approx(0.5)


def test_a_compiler_that_moves_every_kernel_both_ways_is_not_taken_for_noise(store):
    factors = [0.05, 0.2, 0.5, 2, 3, 9]
    moved = {kernel: factors[place % 6] for place, kernel in enumerate(KERNELS)}
    ingest(store, [night(1, fields=hashes()), night(2, moved.get, hashes(lambda _: True))])
    comparison = compare(store, "c1", "c2")
    assert with_verdict(comparison, "slower") == {k.problem for k, f in moved.items() if f > 1}
    assert with_verdict(comparison, "faster") == {k.problem for k, f in moved.items() if f < 1}
