"""Neither its past, nor another's canaries, nor one good run gets a kernel through the gate."""

from dataclasses import replace

import pytest

from kernwatch.store.database import Store
from kernwatch.store.ingest import ingest
from made_up import gemm, result, run
from nights import compare
from quiet_main import KERNELS, NEW_CODE, TWENTY, each, made, pull_request, shard

TWICE, RECOMPILED = each(TWENTY, 2), each(TWENTY, NEW_CODE)
ALL_TWICE, ALL_RECOMPILED = each(KERNELS, 2), each(KERNELS, NEW_CODE)
SLOW_NIGHTS = {
    "a slow machine": ({"slower": ALL_TWICE, "canaries": 2}, "regression"),
    "code that was reverted": ({"slower": TWICE, "changes": RECOMPILED}, "regression"),
    "its own code, in a crowd": ({"slower": TWICE}, "regression"),
}


@pytest.mark.parametrize("case", SLOW_NIGHTS)
def test_no_precedent_passes_new_code_that_is_twice_as_slow(db, case):
    slow, outcome = SLOW_NIGHTS[case]
    main = [made(day, **(slow if day in (3, 6, 9) else {})) for day in range(1, 13)]
    heads = [
        pull_request(TWICE, RECOMPILED, commit="slow"),
        pull_request({}, RECOMPILED, commit="harmless"),
        pull_request(TWICE, commit="unchanged"),
    ]
    ingest(store := Store(db), [*main, *heads])
    gates = [compare(store, "c12", name).gate for name in ("slow", "harmless", "unchanged")]
    assert gates == [outcome, "passed", "passed"]


def test_new_code_that_is_twice_as_slow_is_unchecked_where_its_own_code_often_was(db):
    few = TWENTY[:2]
    main = [made(day, each(few, 2 if day in (3, 6, 9) else 1)) for day in range(1, 13)]
    ingest(store := Store(db), [*main, pull_request(each(few, 2), each(few, NEW_CODE))])
    assert compare(store, "c12", "head").gate == "unchecked"


def slow_head(canaries, factor=2, **options):
    return pull_request(each(KERNELS, factor), ALL_RECOMPILED, canaries=canaries, **options)


def with_checkpoint(data, times=None, **values):
    (old,) = data.checkpoints
    data.checkpoints[:] = [replace(old, canaries_us=times or old.canaries_us, **values)]
    return data


def on_cards(first, second):
    """A head that two cards timed, whose canaries slowed by these factors."""
    changes = {kernel: NEW_CODE | {"card": str(n % 2)} for n, kernel in enumerate(KERNELS)}
    data = pull_request(ALL_TWICE, changes, canaries=first)
    data.checkpoints.extend(replace(c, card="1") for c in made(20, canaries=second).checkpoints)
    return data


def smaller_runs(canaries):
    rest = [slow_head(2, of=KERNELS[:50], id=f"rest-{n}") for n in (1, 2)]
    return [slow_head(canaries, of=TWENTY), *rest]


def shards(first):
    return [slow_head(first if n == 1 else 2, **shard(n)) for n in (1, 2, 3, 4)]


CANARIES = {
    "of other shards": (shards(1), 1),
    "of all shards": (shards(2), 0),
    "of other runs": (smaller_runs(1), 1),
    "of other runs, where its own has none": (smaller_runs(None), 1),
    "of another card": ([on_cards(1, 3)], 1),
    "of another card, where its own has none": ([on_cards(2, None)], 1),
    "compute alone": ([with_checkpoint(slow_head(2), {"compute": 60, "memory": 50})], 1),
    "the other was lost": ([with_checkpoint(slow_head(2), {"compute": 60})], 1),
    "a lower clock": ([with_checkpoint(slow_head(1, 1.2), {"compute": 36, "memory": 50})], 0),
    "another clock": ([with_checkpoint(slow_head(2), telemetry={"canary_clock": "events"})], 1),
    "another torch": ([with_checkpoint(slow_head(2), telemetry={"torch": "3"})], 1),
}


@pytest.mark.parametrize("case", CANARIES)
def test_only_its_own_canaries_excuse_a_kernel(gate, case):
    runs, status = CANARIES[case]
    assert gate(*runs, status=status)["gate"] == ("regression" if status else "passed")


@pytest.mark.parametrize(
    ("statuses", "code", "status"),
    [
        (("run_failed", "run_failed", "ok"), NEW_CODE, 3),
        (("ok", "timeout", "build_failed"), NEW_CODE, 3),
        (("run_failed", "ok"), NEW_CODE, 0),
        (("run_failed", "run_failed", "ok"), {}, 0),
    ],
)
def test_a_changed_kernel_that_fails_in_most_runs_is_unchecked(gate, statuses, code, status):
    runs = [
        pull_request({}, each(TWENTY, code | {"status": own}), id=f"try-{n}")
        for n, own in enumerate(statuses)
    ]
    unchecked = gate(*runs, status=status)["unchecked"]
    assert unchecked == ({"failing in most runs": 20} if status else {})


@pytest.mark.parametrize(("step_us", "cause"), [(1, "unknown"), (4, "machine")])
def test_launch_overhead_needs_kernels_of_different_sizes(db, step_us, cause):
    def night(day):
        times = (74 + step_us * n + 6 * (day == 12) + (day + n) % 3 / 5 for n in range(40))
        results = [result(gemm(64 * n), us, clock="imported") for n, us in enumerate(times, 1)]
        return run(f"c{day}", results, day, kind="imported")

    ingest(Store(db), map(night, range(1, 13)))
    rows = compare(Store(db), "c11", "c12").rows
    assert set(rows.loc[rows["verdict"] == "slower", "cause"]) == {cause}
