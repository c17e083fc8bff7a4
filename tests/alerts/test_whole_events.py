"""One event stays one alert, also in noise and with other events around it."""

import gzip

import numpy as np
import pytest

from kernwatch.alerts.followers import drop_weak_changes
from kernwatch.alerts.listing import alert_kernels, get_alert
from kernwatch.analysis.detect.types import Change
from kernwatch.settings import load_settings
from kernwatch.store.ingest import ingest
from made_up import sha
from nights import KERNELS, LARGE, alerts, hashes, kernels, large_by, night

MANY = kernels(60)
MANY_LARGE = {kernel.problem for kernel in MANY if kernel.large}


def test_a_family_is_whole_on_its_first_nights(store):
    def made(day):
        return night(day, large_by(1.12 if day > 8 else 1), of=MANY, noise=0.015)

    ingest(store, map(made, range(1, 9)))
    for day in (9, 10):
        ingest(store, [made(day)])
        (alert,) = alerts(store)
        assert alert.commit == sha("c9") and not alert.confirmed
        assert "m ≥ 1024" in alert.title and "f16 inputs" in alert.title
        found = set(alert_kernels(store, [alert], settings=load_settings())["problem"])
        assert found <= MANY_LARGE and len(found) >= 0.8 * len(MANY_LARGE)


@pytest.mark.parametrize("days", [27, 40])
def test_a_noisy_drift_is_not_told_as_steps(store, days):
    def made(day):
        return night(day, large_by(1.006 ** np.clip(day - 10, 0, 25)), of=MANY, noise=0.015)

    ingest(store, map(made, range(1, days + 1)))
    (alert,) = alerts(store)
    assert alert.drift and alert.kernel_count >= 0.8 * len(MANY_LARGE)


def test_a_step_amid_a_drift_keeps_its_commit_and_recovers(store):
    def made(day):
        def factor(kernel):
            if kernel.dtype == "bf16" and kernel.size <= 640:
                return 1.08 if 22 <= day < 34 else 1
            return large_by(1.006 ** np.clip(day - 10, 0, 25))(kernel)

        return night(day, factor, of=MANY, noise=0.015)

    ingest(store, map(made, range(1, 41)))
    drift, step = sorted(alerts(store, include_closed=True), key=lambda alert: not alert.drift)
    assert (drift.drift, drift.state) == (True, "open")
    assert (step.commit, step.kernel_count, step.state) == (sha("c22"), 10, "recovered")


def test_the_same_code_that_stays_slow_is_no_noise_though_spikes_leave_it_unconfirmed(store):
    random = np.random.default_rng(0)

    def made(day):
        def factor(kernel):
            spike = 1.1 if random.random() < 0.04 else 1
            return spike * (1.08 if kernel == KERNELS[20] and day > 12 else 1)

        return night(day, factor, hashes())

    ingest(store, map(made, range(1, 17)))
    (alert,) = (alert for alert in alerts(store) if alert.commit == sha("c13"))
    assert (alert.cause, alert.confirmed) == ("machine", False)


@pytest.mark.parametrize("has_hashes", [False, True])
@pytest.mark.parametrize("overshot", [1, 2])
def test_a_partial_fix_is_not_blamed(store, overshot, has_hashes):
    def made(day):
        stage = (day >= 13) + (day >= 13 + overshot)
        code = hashes(lambda kernel: kernel.large * stage) if has_hashes else None
        return night(day, large_by((1, 2, 1.3)[stage]), code)

    ingest(store, map(made, range(1, 25)))
    (alert,) = (alert for alert in alerts(store) if alert.kind == "regression")
    assert (alert.base_commit, alert.commit) == (sha("c12"), sha("c13"))


@pytest.mark.parametrize(("has_hashes", "base"), [(False, "c12"), (True, "c15")])
def test_a_step_as_a_bad_spell_ends_is_dated_by_its_code_or_else_spans_the_spell(
    store, has_hashes, base
):
    def made(day):
        code = hashes(lambda kernel: kernel.large and day >= 16) if has_hashes else None
        return night(day, lambda k: 1.4 if 13 <= day < 16 or (k.large and day >= 16) else 1, code)

    ingest(store, map(made, range(1, 28)))
    (alert,) = alerts(store)
    assert (alert.base_commit, alert.commit) == (sha(base), sha("c16"))


def test_a_family_that_is_slow_from_the_second_night_is_confirmed(store):
    ingest(store, [night(day, large_by(1.3 if day > 1 else 1)) for day in range(1, 8)])
    (alert,) = alerts(store)
    assert alert.confirmed and alert.commit == sha("c2")


def test_a_machine_shift_two_nights_later_does_not_excuse_a_regression(store):
    def made(day):
        def factor(kernel):
            return large_by(1.1 if day >= 15 else 1)(kernel) * (1.1 if day >= 17 else 1)

        return night(day, factor, hashes(lambda kernel: kernel.large and day >= 15), noise=0.004)

    ingest(store, map(made, range(1, 31)))
    found = [(alert.cause, alert.commit) for alert in alerts(store)]
    assert found == [("code", sha("c15")), ("machine", sha("c17"))]


def test_a_fix_closes_its_alert_though_the_machine_has_slowed_since(store):
    def made(day):
        slow = 8 <= day < 26

        def factor(kernel):
            return large_by(1.12 if slow else 1)(kernel) * (1.07 if day >= 17 else 1)

        return night(day, factor, hashes(lambda kernel: kernel.large and slow))

    ingest(store, map(made, range(1, 26)))
    assert [alert.kind for alert in alerts(store)] == ["regression", "machine"]
    ingest(store, map(made, range(26, 32)))
    assert [alert.kind for alert in alerts(store)] == ["machine"]


def test_siblings_do_not_vouch_for_a_far_smaller_move():
    def step(series, ratio, evidence):
        return Change(series, 9, 8, None, 100, 100 * ratio, 0.015, evidence, True)

    family = [step(series, 1.4, 90) for series in range(5)]
    small_but_sure, carried_along = step(5, 1.05, 30), step(6, 1.02, 3)
    assert drop_weak_changes([*family, small_but_sure, carried_along]) == [*family, small_but_sure]


def test_a_merged_id_does_not_pass_to_a_bad_night(store):
    late = {kernel for kernel in KERNELS if kernel.large and kernel.size > 1300}

    def made(day, bad=1):
        return night(day, lambda kernel: bad * large_by(1.4 if day >= 10 else 1)(kernel))

    # Some kernels' slowdown is first dated a night late, until a second run fills their gap.
    first = night(10, lambda kernel: 1 if kernel in late else large_by(1.4)(kernel))
    ingest(store, [*map(made, range(1, 10)), first, made(11)])
    ids = {alert.commit: alert.id for alert in alerts(store)}
    assert len(ids) == 2
    ingest(store, [night(10, large_by(1.4), seed=seed, id=f"again-{seed}") for seed in (1, 2)])
    ingest(store, [made(12)])
    assert len(alerts(store)) == 1
    ingest(store, [made(13, bad=1.3)])
    assert get_alert(store, ids[sha("c11")], settings=load_settings()).id == ids[sha("c10")]


def test_the_title_of_launch_overhead_gives_microseconds(store):
    def made(day):
        return night(day, lambda kernel: 1 + 3 * (day > 15) / kernel.usual_us, noise=0.002)

    ingest(store, map(made, range(1, 31)))
    (alert,) = alerts(store)
    start, added = alert.title.removesuffix(" µs slower").split(" small kernels, each about ")
    assert start.startswith("Machine: IREE launch overhead: ")
    assert float(added) == pytest.approx(3, rel=0.1)


def test_the_title_tells_of_a_kernel_far_beyond_the_median(store):
    def factor(kernel):
        return large_by(20 if kernel.size == 1280 else 1.5)(kernel)

    ingest(store, [night(1, noise=0), night(2, factor, noise=0)])
    (alert,) = alerts(store)
    assert alert.title.endswith("9 of 9 kernels, 1.50× slower (up to 20.0×)")
    usual = {round(kernel.usual_us, 4) for kernel in KERNELS if kernel.problem in LARGE}
    assert set(alert_kernels(store, [alert], settings=load_settings())["base_us"]) == {
        float(f"{us:.6g}") for us in usual
    }


@pytest.mark.parametrize("name", ["history.csv", "history.csv.gz"])
def test_detect_reads_a_history_as_a_spreadsheet_saves_it(cli, tmp_path, name):
    rows = [f"007;{at};{10 + 5 * (at >= 6)},{at % 3}" for at in range(12)]

    def save(last):
        data = "\r\n".join(["Nightly", "Series;Position;Value", *rows, last]).encode("utf-16")
        (tmp_path / name).write_bytes(gzip.compress(data) if name.endswith("gz") else data)
        return tmp_path / name

    assert cli("detect", save("007;12;#N/A"), "--format", "json").json() == [
        {"series": "007", "position": 6, "ratio": pytest.approx(1.5, abs=0.02)}
    ]
    assert "line 15" in cli("detect", save("007;x;1"), status=2).err
