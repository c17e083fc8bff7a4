"""What holds for any history, any order of arrival and any decisions."""

import shutil
from contextlib import suppress
from dataclasses import asdict

import numpy as np
import pytest

from kernwatch import paths
from kernwatch.alerts import current
from kernwatch.alerts.listing import alert_kernels, get_alert, set_triage
from kernwatch.alerts.update import update_alerts
from kernwatch.errors import InputError
from kernwatch.model.alert import DISMISSED_STATES, TRIAGE_STATES
from kernwatch.settings import Settings
from kernwatch.store.database import Store
from kernwatch.store.ingest import ingest
from nights import alerts, kernels, night

SETTINGS, KERNELS, NIGHTS = Settings(), kernels(10), 64
SEEDS = range(3)


@pytest.fixture(autouse=True)
def own_cache(short_blocks, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


def made_up_history(random):
    """Runs with steps, reverts, drifts, stairs, blips, gaps and failures; and the true levels."""
    shape, nights = (len(KERNELS), NIGHTS), np.arange(NIGHTS)
    logs, blips, edits, fields = np.zeros(shape), np.zeros(shape), np.zeros(shape, int), {}
    for _ in range(9):
        first, start = random.integers(len(KERNELS)), random.integers(1, NIGHTS - 2)
        rows, length = slice(first, first + random.choice([1, 4, 10])), random.integers(2, 30)
        size = np.log(random.choice([0.7, 1.04, 1.12, 1.3, 1.5, 3]))
        during = (nights >= start) & (nights < start + length)
        match random.choice(["step", "step", "revert", "drift", "stairs", "blip", "gone", "all"]):
            case "step":
                logs[rows] += size * (nights >= start)
                edits[rows] += nights >= start
            case "revert":
                logs[rows] += size * during
                edits[rows] += during
            case "drift":
                logs[rows] += size * np.clip((nights - start) / (length + 8), 0, 1)
            case "stairs":
                logs[rows] += 0.006 * np.clip(nights - start, 0, None)
            case "blip":
                blips[rows, start] += abs(size)
            case "all":
                logs += np.log(1.1) * (nights >= start)
            case "gone":
                what = random.choice([None, {"status": "unsupported"}, {"status": "wrong"}])
                fields |= {(k, day): what for k in KERNELS[rows][:4] for day in nights[during][:6]}
    has_hashes, noise = random.random() < 0.5, random.choice([0.004, 0.01, 0.02])

    def made(day):
        def values(kernel):
            own, at = fields.get((kernel, day), {}), KERNELS.index(kernel)
            code = {"code_hash": f"{kernel}{edits[at, day]}"} if has_hashes else {}
            return own if own is None else own | code | {"tags": [f"since-{day // 20}"]}

        factors = dict(zip(KERNELS, np.exp(logs + blips)[:, day].tolist(), strict=True))
        seed = int(random.integers(1000))
        return night(day + 1, factors.get, values, of=KERNELS, noise=noise, seed=seed)

    usual = np.array([kernel.usual_us for kernel in KERNELS])
    return [made(day) for day in range(NIGHTS)], usual[:, None] * np.exp(logs)


def rows_of(store, alert):
    return alert_kernels(store, [alert], settings=SETTINGS)


def ids_aside(store):
    found = []
    for alert in alerts(store, include_closed=True):
        rows = rows_of(store, alert).drop(columns=["alert", "record"])
        found.append(str(asdict(alert) | {"id": "", "kernels": rows.to_json()}))
    return sorted(found)


@pytest.mark.parametrize("seed", SEEDS)
def test_alerts_depend_on_the_results_alone_and_no_id_is_lost(tmp_path, seed):
    random = np.random.default_rng([1, seed])
    runs, _ = made_up_history(random)
    ingest(at_once := Store(tmp_path / "at-once.duckdb"), runs)
    wanted = ids_aside(at_once)
    assert len(wanted) > 2

    store, shown = Store(tmp_path / "shuffled.duckdb"), {}
    # From nearly in order, with a few late runs, to no order at all.
    order = np.argsort(np.arange(NIGHTS) + random.normal(0, [2, 10, 1000][seed % 3], NIGHTS))
    for batch in np.split(order, np.sort(random.choice(range(1, NIGHTS), 6, replace=False))):
        ingest(store, [runs[at] for at in batch])
        update_alerts(store, settings=SETTINGS)
        for alert in alerts(store, include_closed=True):
            shown[alert.id] = alert, set(rows_of(store, alert)["problem"])
    assert ids_aside(store) == wanted

    final = {
        a.id: (a, set(rows_of(store, a)["problem"])) for a in alerts(store, include_closed=True)
    }
    shutil.rmtree(paths.cache_folder())
    current._kept.clear()
    assert ids_aside(store) == wanted
    assert {alert.id for alert in alerts(store, include_closed=True)} == final.keys()
    for name, (then, problems) in shown.items():
        led_to = get_alert(store, name, settings=SETTINGS)
        assert led_to.verdict == then.verdict and problems & set(rows_of(store, led_to)["problem"])
        same = (then.verdict, then.base_commit, then.commit, problems)
        heirs = [
            a.id for a, own in final.values() if (a.verdict, a.base_commit, a.commit, own) == same
        ]
        assert not heirs or led_to.id in heirs


def test_a_cache_that_is_damaged_or_cannot_be_written_changes_nothing(store, tmp_path, monkeypatch):
    ingest(store, made_up_history(np.random.default_rng(0))[0][:30])
    wanted = alerts(store, include_closed=True)
    files = [file for file in paths.cache_folder().rglob("*") if file.is_file()]
    for file in files:
        content = bytearray(file.read_bytes())
        content[len(content) // 2] ^= 1
        file.write_bytes(content)
    current._kept.clear()
    assert files and alerts(store, include_closed=True) == wanted
    monkeypatch.setenv("XDG_CACHE_HOME", str(files[0]))
    current._kept.clear()
    assert wanted and alerts(store, include_closed=True) == wanted


@pytest.mark.parametrize("seed", SEEDS)
def test_no_decision_hides_kernels_that_stay_slow(store, seed):
    random = np.random.default_rng([2, seed])
    runs, true_us = made_up_history(random)
    # For each kernel: the date of the latest change that was dismissed, and its level.
    decided = {kernel.problem: ("", true_us[at, 0]) for at, kernel in enumerate(KERNELS)}
    checked, fixed_on = 0, {}
    stops = np.sort(random.choice(range(2, NIGHTS), 11, replace=False)).tolist()
    for start, stop in zip([0, *stops], [*stops, NIGHTS], strict=True):
        ingest(store, runs[start:stop])
        bad = [alert for alert in alerts(store) if alert.kind != "improvement"]
        rows = alert_kernels(store, bad, settings=SETTINGS)
        told = set(rows.loc[~rows["recovered"], "problem"])
        for kernel, own in zip(KERNELS, true_us[:, max(stop - 6, 0) : stop], strict=True):
            is_waiting = stop - fixed_on.get(kernel.problem, -2) < 2
            if own.min() > 1.2 * decided[kernel.problem][1] and not is_waiting:
                checked += 1
                assert kernel.problem in told, (kernel, stop)
        every = alerts(store, include_closed=True)
        for alert in (every[at] for at in random.integers(len(every) or 1, size=2 * bool(every))):
            alert = get_alert(store, alert.id, settings=SETTINGS)
            state = random.choice([*TRIAGE_STATES, "accepted", "accepted"])
            rows = rows_of(store, alert).dropna(subset="ratio")
            with suppress(InputError):
                set_triage(store, alert.id, state, settings=SETTINGS)
                is_final = state in DISMISSED_STATES and (alert.confirmed or state == "accepted")
                for problem, head_us in rows[["problem", "head_us"]].to_numpy():
                    if state in ("fixed", "false_alarm"):
                        fixed_on[problem] = stop
                    if is_final and alert.date >= decided[problem][0]:
                        decided[problem] = alert.date, head_us
    assert checked
