"""A made-up history for the dashboard's tests, with something for every page to show."""

import random
from dataclasses import replace

from kernwatch.model.device import Card, Peak
from kernwatch.model.run import Checkpoint
from made_up import DEVICE, gemm, result, run

NIGHTS, STEP = 24, 17
SIZES = (256, 512, 1024, 2048, 3072, 4096)
CONV = "conv-1x34x34x64-3x3x64-s1p0-nhwc-f16-f32"
ATTENTION = "attention-b1-h8x8-s1024x1024-d64x64-f16"
SLOWED = gemm(4096)
OTHER_DEVICE = "Other made-up device"
HOSTILE = "<img src=x onerror=window.hacked=1>[x](javascript:alert(1))"


def usual_us(problem, backend):
    size = int(problem.split("-")[1].partition("x")[0]) if problem.startswith("gemm") else 900
    return (8 + size**3 / 2e8) * (1.5 if backend == "iree" else 1)


def night(day, device=DEVICE):
    """IREE's f16 GEMMs get 20% slower at STEP, and its convolution stops building two later."""
    noise = random.Random(f"{device}{day}")
    results = []
    for problem in [*(gemm(s, t) for t in ("f16", "bf16") for s in SIZES), CONV, ATTENTION]:
        for backend in ("iree", "torch"):
            family = backend == "iree" and problem in map(gemm, SIZES)
            slowed = family and day >= STEP and device == DEVICE
            time_us = usual_us(problem, backend) * noise.gauss(1.2 if slowed else 1, 0.004)
            row = result(
                problem,
                time_us,
                backend=backend,
                tags=[HOSTILE if problem == SLOWED else "square"],
                samples_us=[time_us * noise.gauss(1, 0.003) for _ in range(12)],
                toolchain={"iree": "3.14"} if backend == "iree" else {"torch": "2.13"},
                card="card-0" if day < 8 else "card-1",
            )
            if backend == "iree":
                stats = {"vgprs": 96, "spills": 40 * slowed, "lds_bytes": 0}
                stats["matrix_instructions"] = 64
                code_hash = "bad0" if slowed else "f00d0"
                row = replace(row, code_hash=code_hash, code_hash_kind="binary", codegen=stats)
            if (problem, backend, device) == (CONV, "iree", DEVICE) and day >= STEP + 2:
                row = result(problem, status="build_failed", reason=HOSTILE, log="line one\n<b>2")
            results.append(row)
    results.append(result(gemm(1024), usual_us(gemm(1024), "iree") * 0.8, variant="stages=3"))
    data = run(
        f"night{day}",
        results,
        day,
        id=f"{'main' if device == DEVICE else 'other'}-{day}",
        device=device,
        cards=[Card(device, "gfx942", compute_units=8)],
        peaks=[Peak(dtype, 600, 3000, "measured") for dtype in ("f16", "bf16")],
    )
    data.checkpoints.append(
        Checkpoint(card="card-1", phase="start", time=data.run.date, canaries_us={"compute": 77})
    )
    return data


def history():
    return [*map(night, range(1, NIGHTS + 1)), night(NIGHTS, OTHER_DEVICE)]
