"""The gate passes only what it checked, on twelve quiet nights of 165 kernels."""

import random

import pytest

from kernwatch.formats.runfile import RunWriter
from kernwatch.store.database import Store
from kernwatch.store.ingest import ingest
from made_up import sha
from nights import alerts
from quiet_main import (
    IREE,
    KERNELS,
    NEW_CODE,
    NEW_COMPILER,
    NEW_RUNTIME,
    PLUGIN,
    SKIPPED,
    TWENTY,
    each,
    made,
    pull_request,
    shard,
)

TWICE, RECOMPILED = each(TWENTY, 2), each(TWENTY, NEW_CODE)
CUT_SHORT = {"complete": False, "planned": len(KERNELS)}
BUILT = {"kind": "built", "of": IREE, "canaries": None}


def twenty(**values):
    return each(TWENTY, values)


def after(base, *head, **options):
    """Main's thirteenth night, and a pull request that forks there."""
    return [base, pull_request(*head, base=["c13"], **options)]


def code(**statistics):
    return each(IREE, SKIPPED | {"code_hash": str(statistics), "codegen": statistics or None})


REGRESSIONS = {
    "a new runtime slows all": (
        [pull_request(each(IREE, 2), each(IREE, NEW_RUNTIME))],
        "110 kernels slower",
    ),
    "a new runtime slows twenty": (
        [pull_request(TWICE, each(IREE, NEW_RUNTIME))],
        "20 kernels slower",
    ),
    "a new runtime launches slower": (
        [pull_request({k: 1 + 2 / k.usual_us for k in IREE}, each(IREE, NEW_RUNTIME))],
        "kernels slower",
    ),
    "an edited plugin keeps its stand-in hash": (
        [pull_request(each(PLUGIN, 50))],
        "15 kernels slower",
    ),
    "unsupported": ([pull_request({}, twenty(status="unsupported"))], "20 kernels broken"),
    "the base was cut short": (
        after(made(13, of=KERNELS[:50], **CUT_SHORT), TWICE, RECOMPILED),
        "20 kernels slower",
    ),
    "the base was suspect": (
        after(made(13, TWICE, twenty(suspect="lost events")), TWICE, RECOMPILED),
        "20 kernels slower",
    ),
    "the base fell back to another clock": (
        after(made(13, TWICE, twenty(clock="events")), TWICE, RECOMPILED),
        "20 kernels slower",
    ),
    "the base timed out": (
        after(made(13, {}, twenty(status="timeout")), TWICE, RECOMPILED),
        "20 kernels slower",
    ),
    "every backend slows, with no hashes and the canaries still": (
        [pull_request(each(KERNELS, 1.3), each(KERNELS, {"code_hash": None}))],
        "165 kernels slower",
    ),
    "the canaries slowed less": (
        [pull_request(each(IREE, 2), each(IREE, NEW_CODE), canaries=1.65)],
        "110 kernels slower",
    ),
    "a run that stopped already shows it": (
        [pull_request(TWICE, RECOMPILED, of=TWENTY, **CUT_SHORT)],
        "20 kernels slower; not fully checked",
    ),
    "worse code": (
        after(made(13, {}, code(spills=0), **BUILT), {}, code(spills=40), **BUILT),
        "110 kernels with worse code",
    ),
}
UNCHECKED = {
    "stopped after one": ([pull_request(of=KERNELS[:1], **CUT_SHORT)], "did not finish"),
    "stopped after none": ([pull_request(of=[], **CUT_SHORT)], "did not finish"),
    "fewer results than planned": ([pull_request(of=IREE, planned=165)], "did not finish"),
    "one shard of the base's four": (
        [
            *(made(13, **shard(n, "base")) for n in (1, 2, 3, 4)),
            pull_request(base=["c13"], **shard(1)),
        ],
        "did not finish",
    ),
    "another shard than the base's": (
        after(made(13, **shard(1, "base")), **shard(2)),
        "did not finish",
    ),
    "one shard, and all of it timed again": (
        [pull_request(**shard(1)), pull_request(of=shard(1)["of"], id="again")],
        "did not finish",
    ),
    "stopped, beside a smaller run that finished": (
        [pull_request(of=IREE[:5], **CUT_SHORT), pull_request(of=IREE[:9], id="small")],
        "did not finish",
    ),
    "invalid": ([pull_request({}, twenty(status="invalid"))], "20 kernels with an invalid time"),
    "new code, never timed": (
        [pull_request({}, each(TWENTY, SKIPPED | NEW_CODE))],
        "20 kernels never timed",
    ),
    "a new runtime, never timed": (
        [pull_request({}, each(IREE, SKIPPED | NEW_RUNTIME))],
        "110 kernels never timed",
    ),
    "a plugin, never timed": ([pull_request({}, each(PLUGIN, SKIPPED))], "15 kernels never timed"),
    "suspect": ([pull_request(TWICE, twenty(suspect="why"))], "20 kernels with a suspect time"),
    "another clock": (
        [pull_request(TWICE, twenty(clock="events"))],
        "20 kernels timed on another clock",
    ),
    "all on another clock": (
        [pull_request({}, each(KERNELS, {"clock": "events"}))],
        "165 kernels timed on another clock",
    ),
    "samples too wild to tell": (
        [pull_request(TWICE, twenty(noise=2.0, **NEW_CODE))],
        "20 kernels much slower but too noisy",
    ),
    "new code with no statistics": (
        after(made(13, {}, code(spills=0), **BUILT), {}, code(), **BUILT),
        "110 kernels with no code statistics",
    ),
}
PASSING = {
    "unchanged": ([pull_request()], "No regression"),
    "a smaller selection": ([pull_request(of=TWENTY)], "No regression; 145 not run"),
    "the base's one shard": (after(made(13, **shard(2, "base")), **shard(2)), "No regression"),
    "all four shards": ([pull_request(**shard(n)) for n in (1, 2, 3, 4)], "No regression"),
    "a shard's second try": (
        [
            *(pull_request(**shard(n), complete=n != 2) for n in (1, 2, 3, 4)),
            pull_request(**shard(2) | {"id": "again"}),
        ],
        "No regression",
    ),
    "cancelled, and then run again": (
        [pull_request(of=IREE, **CUT_SHORT), pull_request(id="again")],
        "No regression",
    ),
    "suspect, and then timed again": (
        [pull_request(TWICE, twenty(suspect="why")), pull_request(of=TWENTY, id="again")],
        "No regression",
    ),
    "a new compiler that changes nothing": (
        [pull_request({}, each(IREE, SKIPPED | NEW_COMPILER))],
        "No regression; 110 skipped as identical",
    ),
    "new kernels": (
        [pull_request(TWICE, twenty(variant="stages=3"), noise=0.005)],
        "No regression; 20 with no baseline",
    ),
    "mended": (after(made(13, {}, twenty(status="timeout"))), "No regression; 20 fixed"),
    "the code check": (
        after(made(13, {}, code(spills=0), **BUILT), {}, code(spills=0, vgprs=9), **BUILT),
        "No kernel stopped building",
    ),
    "the same binaries on the same runtime": (
        [pull_request(each(IREE, 2), each(IREE, NEW_COMPILER))],
        "Slower overall, with no kernel to blame; 110 slower by the machine",
    ),
    "the canaries slowed as much": (
        [pull_request(each(KERNELS, 2), each(IREE, NEW_RUNTIME | NEW_CODE), canaries=2)],
        "Slower overall, with no kernel to blame; 165 slower by the machine",
    ),
}


@pytest.mark.parametrize("case", REGRESSIONS)
def test_a_regression_is_1(gate, case):
    runs, words = REGRESSIONS[case]
    found = gate(*runs, status=1)
    assert found["verdict"].startswith("Regression: ") and words in found["verdict"]
    failing = [row for row in found["rows"] if row["gate"] == "regression"]
    assert {row["verdict"] for row in failing} <= {"slower", "broken", "worse"}
    assert {row["cause"] for row in failing} <= {"code", "unknown"}


@pytest.mark.parametrize("case", UNCHECKED)
def test_what_was_not_checked_is_3(gate, case):
    runs, words = UNCHECKED[case]
    found = gate(*runs, status=3, flags=["--allow-no-baseline"])
    assert found["verdict"].startswith("Not fully checked: ") and words in found["verdict"]
    assert found["gate"] == "unchecked"


@pytest.mark.parametrize("case", PASSING)
def test_what_was_checked_is_0(gate, case):
    runs, words = PASSING[case]
    found = gate(*runs, status=0)
    assert found["verdict"].startswith(words) and found["gate"] == "passed"


@pytest.mark.parametrize(
    "head",
    [
        pull_request(device="Another"),
        pull_request({}, each(KERNELS, {"variant": "stages=3"})),
    ],
)
def test_no_baseline_is_3_unless_it_is_allowed(gate, head):
    assert gate(head, status=3)["verdict"].startswith("No baseline")
    assert gate(status=0, flags=["--allow-no-baseline"])["gate"] == "no_baseline"


def test_a_run_of_nothing_with_no_baseline_is_3(gate):
    gate(pull_request(of=[], device="Another"), status=3, flags=["--allow-no-baseline"])


def test_a_selection_must_name_what_exists(gate):
    gate(pull_request(), status=0, flags=["--tag", "f16"])
    for flag, names in {
        "tag": "f16,f61",
        "backend": "iree,eeri",
        "variant": "default,stages=9",
        "problem": f"{IREE[0].problem},gemm-1x2x3-nt-f16-f32-f16",
        "suite": "nihgtly",
    }.items():
        assert f"Unknown {flag}" in gate(status=2, flags=[f"--{flag}", names])
    gate(status=3, flags=["--op", "conv", "--allow-no-baseline"])


def test_the_nearest_earlier_result_may_be_old_and_is_the_bases_branchs(gate):
    line = [f"c{day}" for day in range(60, 0, -1)]
    later = [made(day, of=IREE[:2], ancestors=line[61 - day :]) for day in range(13, 61)]
    elsewhere = made(59, TWICE, branch="other", commit="other", ancestors=line[2:])
    head = pull_request(TWICE, RECOMPILED, base=line[:48])
    assert "20 kernels slower" in gate(*later, elsewhere, head, status=1)["verdict"]


def test_the_first_line_counts_what_is_muted(gate, tmp_path, monkeypatch):
    (settings := tmp_path / "team.toml").write_text('[alerts]\nmute = ["iree:*"]')
    monkeypatch.setenv("KERNWATCH_CONFIG", str(settings))
    head = pull_request(TWICE, RECOMPILED | {IREE[0]: {"status": "invalid"}})
    line = gate(head, status=0)["verdict"]
    assert line.startswith("20 muted regressions; 1 muted kernel unchecked")


def test_the_terminal_and_the_comment_have_the_same_first_line(gate, cli):
    line = gate(pull_request(TWICE, twenty(suspect="why")), status=3)["verdict"]
    table, comment = cli("compare", "--pr", 7).out, cli("comment", "--pr", 7, "--dry-run").out
    assert table.startswith(line) and comment.startswith(f"### {line}")
    assert table.count(" unchecked ") == comment.count("| unchecked |") == 20


def test_files_are_gated_too(cli, tmp_path):
    for name, data in {"base": made(1), "head": made(2, of=IREE, **CUT_SHORT)}.items():
        with RunWriter(tmp_path / f"{name}.jsonl") as writer:
            writer.write(data.run, *data.measurements)
            writer.end(complete=data.complete)
    rows = [f"{kernel.problem},{kernel.usual_us}" for kernel in IREE]
    for name, own in {"base": rows, "head": [*rows[1:], "gemm-cut-sho,5"]}.items():
        (tmp_path / f"{name}.csv").write_text("\n".join(["problem,time_us", *own]))
    for suffix, words in {"jsonl": "110 of 165 kernels", "csv": "were refused"}.items():
        files = (tmp_path / f"{name}.{suffix}" for name in ("base", "head"))
        assert (
            words
            in cli("compare", *files, "--fail-on-regression", "--backend", "iree", status=3).err
        )


def test_an_imported_time_is_unchecked_only_if_the_base_had_a_sound_one(cli, db):
    doubted = twenty(suspect="above the peak")
    changes = enumerate([doubted, doubted, {}, doubted], 1)
    ingest(Store(db), [made(day, {}, own, kind="imported") for day, own in changes])
    assert "20 with no baseline" in cli("compare", sha("c1"), sha("c2"), "--fail-on-regression").out
    cli("compare", sha("c3"), sha("c4"), "--fail-on-regression", status=3)


@pytest.mark.parametrize(("share", "status"), [(0.4, 0), (1.2, 3)])
def test_imported_launch_overhead_passes_only_while_it_is_small(cli, db, share, status):
    added_us = share * min(kernel.usual_us for kernel in KERNELS)
    slower = {kernel: 1 + added_us / kernel.usual_us for kernel in KERNELS}
    options = {"changes": each(KERNELS, {"code_hash": None}), "canaries": None, "kind": "imported"}
    ingest(Store(db), [made(1, **options), made(2, slower, **options)])
    done = cli("compare", sha("c1"), sha("c2"), "--fail-on-regression", status=status)
    assert "slower by the machine" in done.out
    assert ("may be launch overhead" in done.out) == bool(status)


def test_a_plugins_stand_in_hash_makes_no_machine_alert_but_its_binarys_does(gate, db):
    ingest(Store(db), [made(day, each(PLUGIN, 50)) for day in (13, 14, 15)])
    assert [(a.kind, a.cause) for a in alerts(Store(db))] == [("regression", "unknown")]
    binaries = each(PLUGIN, {"artifact": "a"})
    gate(*after(made(13, {}, binaries, id="again", seed=1), each(PLUGIN, 2), binaries), status=0)


@pytest.mark.parametrize("seed", range(3))
def test_a_quiet_pull_request_with_a_new_compiler_and_runtime_passes(gate, seed):
    changes = each(IREE, NEW_RUNTIME) | each(TWENTY, NEW_RUNTIME | NEW_CODE)
    assert gate(pull_request({}, changes, seed=seed), status=0)["verdict"].startswith("No regr")


STATUSES = [{"status": s} for s in ("built", "unsupported", "invalid", "timeout", "wrong")]
TIMES = [{"suspect": "why"}, {"clock": "events"}, {"clock": "host"}, {"noise": 3.0}, {"time_us": 0}]
# Each leaves the binary or the runtime in doubt.
HASHES = [NEW_CODE, {"code_hash": None}, NEW_RUNTIME, {"toolchain": {}}, NEW_CODE | NEW_RUNTIME]


def disguised(rng, name):
    """The runs of a head in which some kernels are twice as slow, however it may hide them."""
    slow = rng.choice(
        [KERNELS, IREE, IREE[:20], PLUGIN, *(rng.sample(KERNELS, n) for n in (1, 20))]
    )
    hashes, hiding = rng.choice(HASHES), rng.choice([{}] * 10 + STATUSES + TIMES)
    others = rng.sample(KERNELS, rng.choice([0, 0, 5, 160]))
    changes = {kernel: rng.choice([{}, SKIPPED, None]) for kernel in others}
    changes |= each(slow, hashes | hiding)
    slower = each(rng.choice([slow, KERNELS]), 2)
    options = {"commit": name, "canaries": rng.choice([1, 1, 1, None, 0.5, 1.3, 1.6])}
    rest = [kernel for kernel in KERNELS if kernel not in slow]
    parts = rng.choice(
        [
            *[[{}]] * 5,
            [{"of": rest[: rng.randrange(166)], "planned": 165, "complete": rng.random() < 0.5}],
            [{"of": rest, **CUT_SHORT}, {"of": rest, "id": f"{name}-again"}],
            [shard(n, name) for n in rng.sample([1, 2, 3, 4], rng.randint(1, 4))],
            [{"seed": n, "id": f"{name}-{n}"} for n in range(3)],
        ]
    )
    return [pull_request(slower, changes, **options | part) for part in parts]


def test_twice_the_time_never_passes(gate, cli, db):
    heads = {f"head{seed}": disguised(random.Random(seed), f"head{seed}") for seed in range(24)}
    ingest(Store(db), [data for runs in heads.values() for data in runs])
    statuses = set()
    for name in heads:
        done = cli("compare", sha("c12"), sha(name), "--fail-on-regression", status=None)
        assert done.status in (1, 3) and "No regression" not in done.out, name
        statuses.add(done.status)
    assert statuses == {1, 3}
