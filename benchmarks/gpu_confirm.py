"""Whether `confirm` separates slower code from a busy card.

    kernwatch build --target sm_90 --problem gemm-3456x1024x2048-nn-f16-f32-f32 \\
        --backend iree --variant default,tile=128x128x64 --out BUILT_FOLDER
    python benchmarks/gpu_confirm.py BUILT_FOLDER

The faster variant stands for the old binary. Against the slower one, the verdict must be `code`.
Against itself, measured beside a competing process, it must not be: neither with the hashes hidden,
so that the times alone decide, nor with them. Exits with 1 if a verdict is wrong. Needs no store
and no compiler, and takes a folder built for a CPU too.
"""

import argparse
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from kernwatch.model.alert_settings import AlertSettings
from kernwatch.model.metric import format_ratio
from kernwatch.runner.job import read_folder
from kernwatch.runner.measure.cards import choose_cards, lock_cards
from kernwatch.runner.measure.interleave import Binary, Interleaver
from kernwatch.settings import load_settings
from kernwatch.workflows.confirm.judge import Judge, Suspect, explain

# It keeps off the card until it is told to start, and ends by itself if it is forgotten.
COMPETITOR = """
import sys, time, torch
if device := sys.stdin.readline().strip():
    size, dtype = (1024, torch.float32) if device == "cpu" else (8192, torch.float16)
    a, b = (torch.randn(size, size, dtype=dtype, device=device) for _ in range(2))
    (a @ b)[0, 0].item()
    print("running", flush=True)
    end = time.monotonic() + 300
    while time.monotonic() < end:
        [a @ b for _ in range(8)][-1][0, 0].item()
"""
SECONDS_FOR_A_CASE = 10
STARTED = time.monotonic()


def log(text: str) -> None:
    print(f"[{time.monotonic() - STARTED:4.0f} s] {text}", flush=True)


@contextmanager
def waiting_competitor() -> Iterator[subprocess.Popen[str]]:
    pipe = subprocess.PIPE
    command = [sys.executable, "-c", COMPETITOR]
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True) as process:
        try:
            yield process
        finally:
            process.kill()


def start(competitor: subprocess.Popen[str], device: str) -> None:
    assert competitor.stdin and competitor.stdout
    print(device, file=competitor.stdin, flush=True)
    if competitor.stdout.readline().strip() != "running":
        sys.exit("The competing process did not start.")
    time.sleep(2)  # For the card to reach its power limit.
    log(f"A competing process runs, with the pid {competitor.pid}.")


def measure(timer: Interleaver, binaries: list[Binary]) -> list[Binary]:
    """Each with the result that a night would store: that of its last turn without lost events."""
    stored = []
    timed = timer.time(binaries, lambda now: not any(one.result.suspect for one in now))
    for binary, one in zip(binaries, timed, strict=True):
        if not one.ok or one.result.suspect:
            sys.exit(f"{one.result.key}: {one.result.reason or one.result.suspect}")
        stored.append(replace(binary, entry=one.result))
    return stored


def check(judge: Judge, case: str, base: Binary, head: Binary, *, is_code: bool) -> bool:
    base_us, head_us = base.entry.time_us, head.entry.time_us
    assert base_us and head_us
    judge = replace(judge, deadline=time.monotonic() + SECONDS_FOR_A_CASE)
    verdict = judge.settle(Suspect(base, head, base_us, head_us))
    right = (verdict.cause == "code") == is_code
    log(f"{case}: stored {base_us:.1f} → {head_us:.1f} µs, {format_ratio(head_us / base_us)}")
    log(f"    {verdict.cause} ({'right' if right else 'WRONG'}): {explain(verdict)}")
    return right


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--problem", default="gemm-3456x1024x2048-nn-f16-f32-f32")
    parser.add_argument("--fast", default="tile=128x128x64", help="the old binary's variant")
    parser.add_argument("--slow", default="default", help="the new binary's variant")
    arguments = parser.parse_args()
    build = read_folder(arguments.folder).build
    built = {(e.problem, e.backend, e.variant): e for e in build.entries if e.artifact}
    wanted = [(arguments.problem, "iree", variant) for variant in (arguments.fast, arguments.slow)]
    if missing := [" ".join(kernel) for kernel in wanted if kernel not in built]:
        sys.exit(f"{arguments.folder} lacks {' and '.join(missing)}.")

    with waiting_competitor() as competitor:
        pass_env = load_settings().passed_names
        card = choose_cards("cpu" if build.target == "cpu" else "gpu", None, pass_env)[0]
        log(f"{arguments.problem} on {card.device}")
        with (
            lock_cards([card], log),
            Interleaver(card, timeout=60, pass_env=pass_env, locked=True) as timer,
        ):
            judge = Judge(timer, AlertSettings())
            fast, slow = measure(timer, [Binary(built[kernel], build.root) for kernel in wanted])
            case = f"{fast.entry.variant} → {slow.entry.variant}, {fast.entry.clock} clock"
            right = [check(judge, case, fast, slow, is_code=True)]

            start(competitor, card.torch_device)
            _, busy = measure(timer, [fast, fast])  # Twice, which keeps both workers.
            case = "One binary under two names, still beside it"
            right.append(check(judge, case, disguised(fast), busy, is_code=False))
            right.append(check(judge, "One binary, still beside it", fast, busy, is_code=False))
            competitor.kill()
            competitor.wait()
            time.sleep(1)
            right.append(check(judge, "One binary, alone again", fast, busy, is_code=False))
    log(f"{sum(right)} of {len(right)} verdicts are right.")
    sys.exit(not all(right))


def disguised(binary: Binary) -> Binary:
    """The same files, by a hash and a name that do not give them away."""
    entry = binary.entry
    return replace(binary, entry=replace(entry, code_hash=None, artifact=f"./{entry.artifact}"))


if __name__ == "__main__":
    main()
