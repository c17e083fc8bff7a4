"""Comparisons of noisy runs, with and without hashes: what fails the gate, and what does not."""

import runpy
from types import SimpleNamespace

import numpy as np
import pytest

from kernwatch import paths
from kernwatch.store.ingest import ingest
from kernwatch.workflows.collect import may_fail_the_gate
from made_up import sha
from nights import KERNELS, alerts, compare, hashes, kernels, night, with_verdict
from quiet_main import KERNELS as THREE_BACKENDS

gate_errors = SimpleNamespace(**runpy.run_path(str(paths.ROOT / "benchmarks/gate_errors.py")))


def rates(noise, change, nights=10, trials=6, **options):
    return gate_errors.rates(list(gate_errors.made_up(noise, nights, trials)), change, **options)


@pytest.mark.parametrize("noise", ["t3 1%", "t3 5%", "spikes", "two levels"])
def test_heavy_tails_seldom_fail_the_gate_and_a_much_slower_kernel_does(noise):
    unchanged = rates(noise, "none", trials=12)
    assert unchanged["exit_1"] + unchanged["exit_3"] <= 0.1
    assert with_last_nights(noise, 1, 3.5 if noise == "t3 5%" else 2.5)


@pytest.mark.parametrize("measured", [False, True])
@pytest.mark.parametrize("nights", [0, 10])
def test_many_moderate_slowdowns_are_evidence_together(nights, measured):
    found = rates("normal 2%", "20 by 1.1", nights, measured=measured)
    assert found["exit_1"] == 1 and found["slowed_blamed"] > 0.5 and found["others_blamed"] < 0.06
    assert rates("normal 2%", "none", nights, measured=measured)["exit_1"] == 0


@pytest.mark.parametrize("nights", [0, 10])
def test_a_familys_evidence_counts_for_its_weaker_members(nights):
    found = rates("normal 5%", "family", nights, trials=4)
    assert found["slowed_blamed"] >= 0.95 and found["others_blamed"] < 0.08


def with_last_nights(noise, *factors):
    """Whether the gate fails a kernel that ends on these factors, the base's and the head's."""
    ((times, families),) = gate_errors.made_up(noise, 10, 1)
    times[0, -len(factors) :] = np.median(times[0]) * np.array(factors)
    return gate_errors.judge(times, families)["regression"][0]


def test_undoing_the_bases_jump_passes_only_where_times_often_jump():
    assert not with_last_nights("t3 1%", 0.5, 1)
    assert with_last_nights("t3 1%", 0.5, 2) and with_last_nights("t3 1%", 0.5, 0.5, 1)
    assert with_last_nights("normal 1%", 0.5, 1)


def test_one_bad_night_hides_no_later_slowdown():
    ((times, families),) = gate_errors.made_up("normal 1%", 10, 1)
    times[::4, 5] *= 1.6
    times[0, -1] *= 1.12
    assert np.flatnonzero(gate_errors.judge(times, families)["regression"]).tolist() == [0]


@pytest.mark.parametrize("slow_then", [20, 165])
def test_two_nights_on_which_many_were_slow_do_not_let_the_same_slowdown_pass(slow_then):
    ((times, families),) = gate_errors.made_up("normal 2%", 14, 1)
    times[:slow_then, [3, 8]] *= 2
    assert not gate_errors.judge(times, families)["regression"].any()
    times[:20, -1] *= 1.5
    rows = gate_errors.judge(times, families)
    assert rows["regression"][:20].all() and rows["noise"].max() < 0.05


@pytest.mark.parametrize(
    ("is_spared", "gate"),
    [
        (lambda kernel: False, "passed"),
        (lambda kernel: kernel.backend == "plugin", "regression"),
        (lambda kernel: kernel.size % 320 == 0, "regression"),
    ],
    ids=["none", "one backend", "one in five"],
)
def test_kernels_that_held_still_leave_the_machine_no_guess(store, is_spared, gate):
    options = {"of": THREE_BACKENDS, "kind": "imported"}
    ingest(store, [night(1, **options), night(2, lambda k: 1 if is_spared(k) else 1.4, **options)])
    found = compare(store, "c1", "c2")
    assert found.gate == gate
    together = [line for one in found.findings for line in one.evidence if "together" in line]
    assert len(together) == (gate == "passed")


def launching_slower(of, spared=lambda place, kernel: False):
    return {k: 1 + 20 / k.usual_us * (not spared(place, k)) for place, k in enumerate(of)}.get


@pytest.mark.parametrize("of", [kernels(40), THREE_BACKENDS], ids=["one backend", "three"])
@pytest.mark.parametrize("nights", [1, 10])
def test_launch_overhead_for_part_of_a_run_is_the_machine(store, of, nights):
    options = {"of": of, "noise": 0.05, "kind": "imported"}
    slower = launching_slower(of, lambda place, _: place >= 0.75 * len(of))
    ingest(store, [night(day + 1, **options) for day in range(nights)])
    ingest(store, [night(20, slower, **options)])
    found = compare(store, f"c{nights}", "c20")
    causes = found.rows.loc[found.rows["verdict"] == "slower", "cause"]
    assert set(causes) == {"machine"} and len(causes) >= 25
    assert any("launch overhead" in note for note in found.notes)
    if nights > 1:
        assert {alert.kind for alert in alerts(store)} == {"machine"}


def test_microseconds_that_one_type_gains_are_not_the_machine(store):
    slower = launching_slower(KERNELS, lambda _, kernel: kernel.dtype == "bf16")
    ingest(store, [night(1), night(2, slower)])
    rows = compare(store, "c1", "c2").rows
    assert set(rows.loc[rows["verdict"] == "slower", "cause"]) == {"unknown"}


def test_a_slowdown_beside_launch_overhead_still_fails(store):
    overhead = launching_slower(KERNELS, lambda place, _: place >= 36)
    head = night(2, lambda k: overhead(k) * (1.5 if k == KERNELS[23] else 1), kind="imported")
    ingest(store, [night(1, kind="imported"), head])
    rows = compare(store, "c1", "c2").rows
    assert list(rows.loc[rows["regression"], "problem"]) == [KERNELS[23].problem]


@pytest.mark.parametrize("nights", [1, 3, 10])
def test_the_stated_noise_allows_for_what_a_fresh_process_does(store, cli, nights):
    """As on an H100: a very short kernel gains 0.9 µs, and a long one meets the power limit."""
    of = kernels(40)
    jumps = {of[0]: 1 + 0.9 / of[0].usual_us, of[-1]: 1.045}
    options = {"of": of, "noise": 0.002}
    ingest(store, [night(day + 1, None, hashes(), **options) for day in range(nights)])
    ingest(store, [night(20, lambda k: jumps.get(k, 1), hashes(lambda _: True), **options)])
    sides = ("compare", sha(f"c{nights}"), sha("c20"), "--all", "--fail-on-regression")
    rows = cli(*sides, "--format", "json").json()["rows"]
    assert all(abs(np.log(row["ratio"])) < 4 * row["noise"] for row in rows)
    assert np.median([row["noise"] for row in rows]) < 0.01
    assert {row["short_history"] for row in rows} == {nights < 6}
    assert ("(short history)" in cli(*sides).out) == (nights < 6)


@pytest.mark.parametrize(
    ("samples", "ratio", "gate"),
    [
        (np.linspace(0.95, 1.05, 20), 1.08, "passed"),
        (np.linspace(0.5, 1.5, 20), 1.25, "regression"),
        ([*np.ones(19), 3], 1.08, "regression"),
    ],
    ids=["wandering", "wild", "one outlier"],
)
def test_a_long_kernel_may_move_as_far_as_its_samples_wander(store, samples, ratio, gate):
    one = KERNELS[-1]

    def made(day, factor=1, new=False):
        def fields(kernel):
            own = {"samples_us": [one.usual_us * factor * share for share in samples]}
            return hashes(lambda _: new)(kernel) | (own if kernel == one else {})

        return night(day, lambda k: factor if k == one else 1, fields, noise=0.002)

    ingest(store, [*map(made, range(1, 11)), made(11, ratio, new=True)])
    assert compare(store, "c10", "c11").gate == gate


@pytest.mark.parametrize("nights", [1, 10])
@pytest.mark.parametrize(
    ("added_us", "repeats", "gate"),
    [(0.9, 1, "passed"), (1.3, 1, "regression"), (0.3, 3, "passed"), (0.6, 3, "regression")],
)
def test_a_short_kernel_may_jump_in_one_process_but_no_further(
    store, nights, added_us, repeats, gate
):
    def slower(kernel):
        return 1 + added_us / kernel.usual_us * (kernel == KERNELS[0])

    ingest(store, [night(day + 1, None, hashes(), noise=0.002) for day in range(nights)])
    new = hashes(lambda _: True)
    ingest(store, [night(20, slower, new, noise=0.002, seed=n, id=f"r{n}") for n in range(repeats)])
    assert compare(store, f"c{nights}", "c20").gate == gate


@pytest.mark.parametrize(
    ("added_us", "is_new", "again"), [(0.9, True, True), (0.9, False, False), (-0.7, True, False)]
)
def test_a_changed_kernel_that_is_slower_but_unclear_is_timed_again(store, added_us, is_new, again):
    one = KERNELS[0]
    factors, code = {one: 1 + added_us / one.usual_us}, hashes(lambda _: is_new)
    ingest(store, [night(1, None, hashes(), noise=0.002)])
    ingest(store, [night(2, lambda k: factors.get(k, 1), code, noise=0.002)])
    rows = compare(store, "c1", "c2").rows
    assert with_verdict(compare(store, "c1", "c2"), "unclear") == {one.problem}
    assert may_fail_the_gate(rows) == ({(one.problem, "iree", "default")} if again else set())


def test_steady_unchanged_kernels_show_that_a_new_compilers_scatter_is_no_noise(store):
    of = kernels(40, ("iree", "torch"))
    moves = dict(
        zip(of[:80], np.exp(np.linspace(-0.12, 0.12, 80))[np.arange(80) * 37 % 80], strict=True)
    )
    new = hashes(lambda kernel: kernel in moves)
    ingest(store, [night(1, None, hashes(), of=of, noise=0.003)])
    ingest(store, [night(2, lambda k: moves.get(k, 1), new, of=of, noise=0.003)])
    rows = compare(store, "c1", "c2").rows
    far = (rows["ratio"] > 1.09) & (rows["base_us"] > 20)
    assert far.sum() >= 5 and rows.loc[far, "regression"].all()
    assert not rows.loc[rows["ratio"] < 1.02, "regression"].any()


def test_the_stated_noise_covers_what_the_same_code_did_on_a_few_nights(store):
    one = KERNELS[10]
    nights = enumerate([1, 1.08, 1, 1], 1)
    ingest(
        store,
        [night(d, lambda k, f=f: f if k == one else 1, hashes(), noise=0) for d, f in nights],
    )
    noise = compare(store, "c3", "c4").rows.set_index("problem")["noise"]
    assert 2 * noise[one.problem] == pytest.approx(np.log(1.08)) and noise.median() < 0.01


def test_an_alert_states_the_noise_of_a_move_as_compare_does(store, cli):
    ingest(store, [night(d, lambda k, d=d: 1.5 if k.large and d > 30 else 1) for d in range(1, 32)])
    (alert,) = (own for own in cli("alerts", "--format", "json").json() if own["kernels"])
    rows = compare(store, "c30", "c31").rows
    for noise in ([row["noise"] for row in alert["kernels"]], rows["noise"]):
        assert np.median(noise) == pytest.approx(0.01 * np.sqrt(2), rel=0.25)
    assert not any(row["short_history"] for row in alert["kernels"])


@pytest.mark.parametrize(
    ("ratio", "toolchain", "gate"),
    [(3, {}, "unchecked"), (1.4, {}, "passed"), (3, {"iree-runtime": "1"}, "passed")],
)
def test_equal_hashes_excuse_a_large_slowdown_only_with_a_known_runtime(
    store, ratio, toolchain, gate
):
    same = hashes(toolchain=toolchain)
    ingest(store, [night(1, None, same), night(2, lambda k: ratio if k.large else 1, same)])
    found = compare(store, "c1", "c2")
    assert found.gate == gate and len(with_verdict(found, "slower")) == 9


def test_a_kernel_that_the_heads_file_leaves_out_is_unchecked(cli, tmp_path):
    files = [tmp_path / "base.csv", tmp_path / "head.csv"]
    for file, of in zip(files, (KERNELS, KERNELS[:-2]), strict=True):
        file.write_text("\n".join(["problem,time_us", *(f"{k.problem},{k.usual_us}" for k in of)]))
    gate = ("--fail-on-regression", "--backend", "iree")
    done = cli("compare", *files, *gate, status=3)
    assert done.out.startswith("Not fully checked: 2 kernels missing from the head's files")
    assert "--problem" in done.err
    cli("compare", *files, *gate, "--dtype", "f16")
    cli("compare", *files[::-1], *gate)
