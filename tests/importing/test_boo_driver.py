"""Importing the CSV and the console output of iree-turbine's BOO driver."""

import pytest

from kernwatch.errors import InputError
from kernwatch.ops import kernel_of
from reading import results_of, sheet_of

COMMAND = "convbfp16 -n 4 -c 32 -H 20 -W 20 -k 64"
STEM = "4x20x20x32-3x3x64-s1p0-nchw-bf16-bf16"
CONV = f"conv-{STEM}"
IREE = "iree_boo_experimental"
ONE = "9.5,12.5,10.5,0.25,100"
NO = "unsupported stat calculation"
MM = """aten::mm '[[8, 16], [16, 32]]' "['float', 'float']" '[[16, 1], [1, 16]]' "['', '']" """


def header(*backends):
    stats = ("min", "max", "mean", "stddev", "num_dispatches")
    return ",".join(["arguments", *(f"{name} {stat}" for name in backends for stat in stats)])


def row(command, *cells):
    return ",".join(['"{}"'.format(command.replace('"', '""')), *cells])


def kernels(*lines, **hints):
    return [(str(kernel_of(r)), r.status, r.time_us) for r in results_of("x", *lines, **hints)]


def test_each_of_the_drivers_backends_is_its_own_series():
    names = IREE, "iree_boo_legacy", "iree_boo", "torch", "inductor"
    results = kernels(header(*names), row(COMMAND, *[ONE] * 5, ""), backend="mine")
    assert [kernel.removeprefix(f"{CONV} on ") for kernel, _, _ in results] == [
        *("iree", "iree path=boo_legacy", "iree path=boo", "torch", "torch path=inductor")
    ]
    assert kernels(header(IREE), row(COMMAND, ONE), backend="mine")[0][0] == f"{CONV} on mine"


@pytest.mark.parametrize(
    ("command", "kernel"),
    [
        (f"{COMMAND} -F=4 --iter=100 -b 1", f"conv_backward_weights-{STEM} on iree"),
        (f"{COMMAND} -b 1 --splat-input-value 1", f"{CONV} on iree bias=1"),
        (f"{COMMAND} '-!' 6 -I NCDHW", f"{CONV}-d_in=6 on iree"),
        ("gemmfp16 -k 8 -m 16 -n 32 --transB 1", "gemm-8x32x16-nt-f16-f32-f16 on iree"),
        (MM, "gemm-8x32x16-nt-f32-f32-f32 on iree"),
    ],
)
def test_commands(command, kernel):
    assert kernels(header(IREE), row(command, ONE)) == [(kernel, "ok", 10.5)]


@pytest.mark.parametrize(
    ("flags", "cells", "status", "time_us", "is_suspect"),
    [
        ("", f"{NO},{NO},10.5,{NO},300", "ok", 10.5, False),
        ("", f"{NO},{NO},10.5,{NO},287", "ok", 10.5, True),
        ("", "9,12,10.5,1,200", "ok", 21, False),
        ("--iter 200", "9,12,10.5,1,200", "ok", 10.5, False),
        ("", "9,12,10.5,1,97", "ok", 10.5, False),
        ("", "9,12,10.5,1,5000", "ok", 10.5, True),
        ("", ",".join(["N.A."] * 5), "run_failed", None, False),
        ("", ",".join(["incomplete profiling data"] * 5), "invalid", None, False),
    ],
)
def test_the_time_is_one_calls(flags, cells, status, time_us, is_suspect):
    (result,) = results_of("x", header("torch"), row(f"{COMMAND} {flags}", cells))
    assert (result.status, result.time_us, bool(result.suspect)) == (status, time_us, is_suspect)


@pytest.mark.parametrize(
    ("command", "cells", "is_refused", "why"),
    [
        (f"{COMMAND} -F 6", ONE, False, "several gradients"),
        (f"{COMMAND} -t 0", ",".join(["untimed"] * 5), False, "no time"),
        ("layernorm --input 4x8", ONE, False, "layernorm"),
        ("pool -n 4", "N.A.", False, "pool"),
        ("gemm -F 2", ONE, False, "gradient"),
        (f"{COMMAND} -F 0", ONE, True, "-F must be"),
        (f"{COMMAND} --relu 1", ONE, True, "--relu"),
        ("gemm --batch 2", ONE, True, "--batch"),
        ("aten::mm '[[8'", ONE, True, "four lists"),
        (COMMAND, "9.5,12.5,1", True, "cut short"),
    ],
)
def test_rows_that_are_not_stored(command, cells, is_refused, why):
    sheet = sheet_of("x", header(IREE), row(command, cells))
    ((_, reason),) = sheet.refused if is_refused else sheet.omitted
    assert why in reason


@pytest.mark.parametrize(("verdict", "status"), [("PASS", "ok"), ("FAIL", "wrong")])
def test_numerics_judge_only_iree(verdict, status):
    columns = f"{header(IREE, 'torch')},numerics_verdict,boo_gpu_mean"
    iree, torch = sheet_of("x", columns, row(COMMAND, ONE, ONE, verdict, "0.001")).rows
    assert (iree.status, iree.time_us or iree.printed, torch.status) == (status, 10.5, "ok")


def test_an_unknown_column_is_named():
    with pytest.raises(InputError, match="'fusion'"):
        sheet_of("x", f"{header(IREE)},fusion", row(COMMAND, ONE, "relu"))


def test_old_releases():
    assert kernels("arguments,min_time (us)", f"{COMMAND},7.25") == [
        (f"{CONV} on iree time=min", "ok", 7.25)
    ]
    assert kernels("arguments,iree min time (us),torch min time (us)", f"{COMMAND},N.A.") == [
        (f"{CONV} on iree time=min", "run_failed", None)
    ]
    assert "cut off" in results_of("x", "arguments,min_time (us)", f"{COMMAND},7")[0].suspect
    console = COMMAND, ">>> tensor([...])", ">>> min=7.00us max=9.00us mean=7.50us stddev=0.10us"
    assert kernels(*console) == [(f"{CONV} on iree", "ok", 7.5)]


def printed(backend, time, kernels=1, dispatches=1):
    stats = ">>>\t\tmin=1.00us max=3.00us mean=2.00us stddev=0.10us num_dispatches=100"
    return [
        *[">>>\tconv_2d_bfloat16_forward_dispatch_0", stats] * kernels,
        f">>>\tPer-launch # GPU kernel dispatches ({backend}): {dispatches:.1f}",
        f">>>\tPer-launch GPU mean time ({backend}): {time}us",
    ]


@pytest.mark.parametrize("prefix", ["", "2025-03-04T05:06:07Z \x1b[0m"])
def test_the_console(prefix):
    lines = [
        f"$ iree-boo-driver {COMMAND}",
        *(f">>> {COMMAND}", *printed(IREE, 2.5, 1, 2), *printed("torch", 6.5, 2, 2)),
        *(">>> newnorm --input 4x8", *printed(IREE, 1.5)),
        *(f">>> {COMMAND} -F 2", "Traceback (most recent call last):", *printed("torch", 8.5)),
    ]
    assert kernels(*(prefix + line for line in lines)) == [
        (f"{CONV} on iree", "ok", 5),
        (f"{CONV} on torch", "ok", 6.5),
        (f"conv_backward_data-{STEM} on torch", "ok", 8.5),
        (f"conv_backward_data-{STEM} on iree", "run_failed", None),
    ]


@pytest.mark.parametrize(
    ("lines", "why"),
    [
        (printed(IREE, 2.5), "No command"),
        ([f">>> {COMMAND}", printed(IREE, 25.5)[-1][:-5]], "cut off"),
        ([f">>> {COMMAND}", *printed(IREE, 2.5), *printed(IREE, 9.5)], "two times"),
    ],
)
def test_a_console_time_that_cannot_be_placed_is_refused(lines, why):
    sheet = sheet_of("x", *lines)
    assert (sheet.rows, [why in reason for _, reason in sheet.refused]) == ([], [True])
