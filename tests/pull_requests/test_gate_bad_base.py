"""One bad night at the base neither turns the gate off nor fails an honest pull request."""

import pytest

from made_up import sha
from quiet_main import IREE, KERNELS, NEW_CODE, NEW_RUNTIME, TWENTY, each, made, pull_request

WRONG, TIMEOUT, CRASH, UNBUILT, UNSUPPORTED = (
    {"status": status}
    for status in ("wrong", "timeout", "run_failed", "build_failed", "unsupported")
)
MAINS_CODE = {"code_hash": "main's"}
TWICE = {"factor": 2}
# A kernel's last nights on main, which end with the base; its head; and its verdict and gate.
STORIES = [
    ([TIMEOUT], WRONG | NEW_CODE, "broken regression"),
    ([TIMEOUT], UNSUPPORTED, "broken regression"),
    ([CRASH], UNBUILT | {"code_hash": None}, "broken regression"),
    ([CRASH], TIMEOUT | NEW_CODE, "broken regression"),
    ([CRASH, None], WRONG | NEW_CODE, "broken regression"),
    ([TIMEOUT], TIMEOUT | NEW_CODE, "same passed"),
    ([WRONG], WRONG | NEW_CODE, "same passed"),
    ([CRASH | MAINS_CODE], WRONG | MAINS_CODE, "same passed"),
    ([CRASH | MAINS_CODE], TIMEOUT | NEW_CODE, "same passed"),
    ([CRASH] * 4, WRONG | NEW_CODE, "same passed"),
    *(([bad], TWICE | NEW_CODE, "slower regression") for bad in (UNBUILT, WRONG, UNSUPPORTED)),
    ([WRONG] * 3, TWICE | NEW_CODE, "slower regression"),
    ([None, None, None, TIMEOUT], TWICE | NEW_CODE, "slower regression"),
    ([WRONG], TWICE | NEW_CODE | {"suspect": "why"}, "unclear unchecked"),
    ([WRONG], TWICE | NEW_CODE | {"clock": "events"}, "unclear unchecked"),
    ([WRONG], NEW_CODE, "fixed passed"),
    ([WRONG] * 4, TWICE | NEW_CODE, "fixed passed"),
    ([TWICE], TWICE | NEW_CODE, "slower regression"),
    ([TWICE], TWICE | NEW_RUNTIME, "slower regression"),
    ([TWICE], {"factor": 1.2} | NEW_CODE, "slower regression"),
    ([TWICE], NEW_CODE, "same passed"),
    ([TWICE], TWICE, "same passed"),
    ([TWICE | MAINS_CODE], TWICE | NEW_CODE, "same passed"),
    ([TWICE | NEW_RUNTIME], TWICE | NEW_RUNTIME | NEW_CODE, "same passed"),
    ([TWICE | {"driver": "2"}], TWICE | NEW_CODE | {"driver": "2"}, "same passed"),
    ([TWICE] * 2, TWICE | NEW_CODE, "same passed"),
]


def told(values):
    """The factors and the changes of a night."""
    factors = {kernel: (own or {}).get("factor", 1) for kernel, own in values.items()}
    return factors, {
        kernel: own and {name: value for name, value in own.items() if name != "factor"}
        for kernel, own in values.items()
    }


def test_each_kernel_is_held_against_its_last_sound_night(gate):
    stories = dict(zip(IREE[::-1], STORIES, strict=False))
    line, nights = [f"c{day}" for day in range(16, 0, -1)], []
    for back in (4, 3, 2, 1):
        values = {kernel: own[-back] for kernel, (own, *_) in stories.items() if len(own) >= back}
        nights.append(made(17 - back, *told(values), ancestors=line[back:], noise=0.002))
    values = {kernel: own for kernel, (_, own, _) in stories.items()}
    head = pull_request(*told(values), base=line[:4], noise=0.002)
    rows = [row for row in gate(*nights, head, status=1)["rows"] if row["backend"] == "iree"]
    found = {row["problem"]: f"{row['verdict']} {row['gate']}" for row in rows}
    assert [found[kernel.problem] for kernel in stories] == [story[2] for story in STORIES]


@pytest.mark.parametrize(
    ("slow", "canaries", "heads_slow", "heads_canaries", "status"),
    [
        (KERNELS, 2, TWENTY, 1, 1),
        (KERNELS, 2, [], 1, 0),
        (TWENTY, 2, TWENTY, 2, 0),
        (IREE[-30:], 1, IREE[-30:], 1, 0),
    ],
    ids=["a slow head", "an honest head", "the canaries stay slow", "unchanged kernels stay slow"],
)
def test_a_slow_night_is_no_baseline_unless_the_machine_stayed_slow(
    gate, slow, canaries, heads_slow, heads_canaries, status
):
    head = pull_request(
        each(heads_slow, 2), each(TWENTY, NEW_CODE), base=["c13"], canaries=heads_canaries
    )
    gate(made(13, each(slow, 2), canaries=canaries), head, status=status)


def test_the_first_line_names_new_kernels_that_fail_and_a_missing_device(gate):
    head = pull_request({}, each(TWENTY, WRONG | {"variant": "stages=3"}), noise=0.005)
    line = gate(made(12, device="Another", id="another"), head, status=0)["verdict"]
    assert line.startswith("No regression; 20 new kernels failing; not run on Another; 20 not run")


def test_refused_rows_are_unchecked_until_they_are_mended(cli, db, tmp_path):
    def imported(commit, of, bad=(), *, backend="iree"):
        rows = [f"{k.problem}{'?' * (k in bad)},{backend},{k.usual_us}" for k in of]
        (file := tmp_path / "times.csv").write_text("\n".join(["problem,backend,time_us", *rows]))
        labels = ("--commit", sha(commit), "--device", "Card", "--date", "2025-01-01")
        cli("import", file, *labels, status=2 if bad else 0)

    def gate(head, status, *flags):
        return cli("compare", sha("base"), sha(head), "--fail-on-regression", *flags, status=status)

    imported("base", IREE[1:])
    imported("head", IREE[-50:], TWENTY)
    assert "refused rows" in gate("head", 3).err
    imported("head", TWENTY, backend="torch")
    imported("head", IREE[-50:], TWENTY[:5])
    cli("import", db.with_suffix(".runs"), "--db", tmp_path / "rebuilt.duckdb")
    gate("head", 3)
    gate("head", 3, "--db", tmp_path / "rebuilt.duckdb")
    imported("head", IREE[-50:])
    assert "refused" not in gate("head", 3).err
    imported("head", IREE)
    assert gate("head", 0).out.startswith("No regression")

    imported("lacks nothing", IREE, IREE[:1])
    gate("lacks nothing", 0)


@pytest.mark.parametrize(("memory", "status"), [(1, 1), (2, 0)])
def test_after_a_failed_base_it_takes_both_canaries_to_excuse(gate, memory, status):
    head = pull_request(each(IREE, 2), each(KERNELS, NEW_CODE), of=IREE, base=["c13"])
    head.checkpoints[0].canaries_us["compute"] *= 2
    head.checkpoints[0].canaries_us["memory"] *= memory
    gate(made(13, {}, each(IREE, WRONG), of=IREE), head, status=status)
