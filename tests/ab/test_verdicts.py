"""From rounds to intervals and verdicts, on a made-up GPU whose true ratios are known."""

import random
from dataclasses import replace
from pathlib import Path

import pytest

from kernwatch.model.device import Card
from kernwatch.model.metric import format_interval
from kernwatch.model.run import Measurement, now
from kernwatch.runner.measure.interleave import Binary, Interleaver, Timed
from kernwatch.runner.plan import Plan
from kernwatch.runner.site import Machine
from kernwatch.runner.toolchains import Toolchains
from kernwatch.settings import Settings
from kernwatch.workflows.ab import timing
from kernwatch.workflows.ab.outcome import Outcome
from kernwatch.workflows.ab.sides import Setup

CARD = Card(device="H100-SXM", target="sm_90", uuid="made-up")
MACHINE = Machine("sm_90", Toolchains({}, print), 60, [CARD])


class MadeUpGpu(Interleaver):
    """An entry's `time_us` is its true time. Each process is off by a little for good."""

    def __init__(self, scatter, drift=0.0, lost=0.0):
        super().__init__(CARD, 60, locked=True, round_seconds=0.1)
        self.draw, self.scatter, self.drift, self.lost = random.Random(0), scatter, drift, lost
        self.levels, self.speed = {}, 1.0

    def _start_workers(self, binaries):
        for place, binary in enumerate(binaries):
            level = binary.entry.time_us * self.draw.gauss(1, 0.0012) + self.draw.gauss(0, 0.05)
            self.levels[place] = level
        self.speed = 1.0
        return list(range(len(binaries)))

    def _check(self, key, binary):
        return Timed(replace(binary.entry, status="ok", clock="profiler", checked=True))

    def _call(self, key, entry, method, *more):
        if method == "verify":
            return entry
        self.speed *= 1 + self.drift
        time = self.levels[key] * self.speed * self.draw.lognormvariate(0, self.scatter)
        suspect = "lost events" if self.draw.random() < self.lost else None
        return replace(entry, time_us=time, samples_us=[time], suspect=suspect)


def compared(times, ratio, gpu, *, same_code=False, idle=(0, 0)):
    def side(place, time, code, idle_us):
        entry = Measurement(
            problem=f"gemm-{place + 1}x64x64-nn-f16-f32-f16",
            backend="triton",
            status="built",
            time_us=time,
            code_hash=code,
            code_hash_kind="binary",
            codegen={"dispatches": 1},
            toolchain={"triton": "3.6.0"},
            metrics={"idle_us": idle_us},
        )
        return Binary(entry, Path())

    new = "a" if same_code else "b"
    pairs = [
        timing.BuiltPair(side(place, time, "a", idle[0]), side(place, time * ratio, new, idle[1]))
        for place, time in enumerate(times)
    ]
    with gpu:
        results = [timing._time_pair(pair, gpu) for pair in pairs]
    sides, plan = [Setup("base", "old"), Setup("head", "new")], Plan([], "", None, {})
    return Outcome(sides, MACHINE, [plan, plan], results, [], now(), ()).compare(
        "time_us", Settings()
    )


EVERY_SIZE = [2 * 1.03**step for step in range(200)]
LARGE = [time for time in EVERY_SIZE if time >= 50]


@pytest.mark.parametrize("drift", [0, 0.002])
def test_new_code_that_is_as_fast_passes(drift):
    report = compared(EVERY_SIZE, 1, MadeUpGpu(0.003, drift))
    rows = report.rows
    assert report.gate == "passed"
    assert not rows["verdict"].isin(["slower", "faster"]).any()
    assert ((rows["ratio_low"] <= 1) & (rows["ratio_high"] >= 1)).mean() >= 0.95


@pytest.mark.parametrize(
    ("ratio", "verdict", "gate"), [(1.02, "slower", "regression"), (1 / 1.02, "faster", "passed")]
)
def test_two_percent_shows_in_large_kernels(ratio, verdict, gate):
    report = compared(LARGE, ratio, MadeUpGpu(0.003))
    rows = report.rows
    assert (report.gate, set(rows["verdict"]), set(rows["cause"])) == (gate, {verdict}, {"code"})
    assert ((rows["ratio_low"] <= ratio) & (rows["ratio_high"] >= ratio)).mean() >= 0.95
    assert rows["ratio"].tolist() == pytest.approx((rows["head_us"] / rows["base_us"]).tolist())
    assert not any("commit" in line for finding in report.findings for line in finding.evidence)


def test_noise_that_could_hide_a_slowdown_passes_nothing():
    report = compared(LARGE, 1.08, MadeUpGpu(0.15))
    assert "passed" not in set(report.rows.loc[report.rows["ratio"] > 1, "gate"])
    assert report.unchecked["too noisy to tell"] > len(LARGE) / 2


def test_identical_code_shows_its_move_and_fails_no_gate():
    report = compared(LARGE[:5], 1.05, MadeUpGpu(0.003), same_code=True)
    seen = report.rows[["verdict", "cause", "explanation"]].drop_duplicates().to_numpy().tolist()
    assert (report.gate, seen) == ("passed", [["slower", "noise", "identical code"]])


@pytest.mark.parametrize(("idle", "gate"), [((2, 900), "regression"), ((2, 40), "passed")])
def test_a_stall_between_launches_fails_the_gate(idle, gate):
    assert compared([400], 1, MadeUpGpu(0.003), idle=idle).gate == gate


@pytest.mark.parametrize(("lost", "gate"), [(0.2, "passed"), (0.9, "unchecked"), (1, "unchecked")])
def test_lost_rounds_are_made_up_for_or_leave_the_kernel_unchecked(lost, gate):
    assert compared(LARGE[:20], 1, MadeUpGpu(0.003, lost=lost)).gate == gate


def test_no_loss_of_rounds_lets_a_slowdown_pass():
    for lost in (0.05, 0.5):
        rows = compared(LARGE, 3, MadeUpGpu(0.003, lost=lost)).rows
        assert set(rows["gate"]) == ({"regression"} if lost < 0.1 else {"regression", "unchecked"})


@pytest.mark.parametrize(
    ("ends", "words"),
    [
        ((0.99, 1.02), "−1.0% to +2.0%"),
        ((16.5, 16.8), "16.5× to 16.8× slower"),
        ((0.25, 0.5), "2.00× to 4.00× faster"),
    ],
)
def test_an_interval_reads_like_its_ratio(ends, words):
    assert format_interval(*ends) == words
