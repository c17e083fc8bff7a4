"""How fast an alert with a long range lists its suspects, against `git log` of that range.

    python benchmarks/suspects_speed.py [--commits 5000] [--rounds 9]

The repository is real, and its commits and the nights are made up. "Listing" starts from a store
whose alerts are worked out, and reads the suspects anew. "Describing" is a run's own cost.
"""

import argparse
import subprocess
import tempfile
import timeit
from dataclasses import replace
from pathlib import Path

from kernwatch import git
from kernwatch.alerts import suspects
from kernwatch.alerts.listing import list_alerts
from kernwatch.formats.runfile import packed
from kernwatch.history.projects import load_placer
from kernwatch.history.runs import Scope
from kernwatch.model.run import Measurement, Revision, Run, RunData
from kernwatch.report.suspects import heading, left_out, suspect_records
from kernwatch.runner.checkout import Checkout
from kernwatch.settings import Settings
from kernwatch.store.database import Store
from kernwatch.store.ingest import ingest

BEFORE, AFTER = 8, 3


def make_repository(repo: Path, count: int) -> list[str]:
    subprocess.run(["git", "init", "--quiet", "--initial-branch=main", repo], check=True)
    script = (
        f"commit refs/heads/main\ncommitter Dev {n % 40} <a@example.com> {17 * 10**8 + n} +0000\n"
        f"data <<END\n[Codegen] Change the tile sizes of one more kernel (#{n + 1})\nEND\n"
        for n in range(count)
    )
    git.run_git(repo, "fast-import", "--quiet", given="".join(script))
    return git.run_git(repo, "rev-list", "--reverse", "main").split()


def night(revision: Revision, day: int) -> RunData:
    date, factor = f"2025-01-{day + 1:02}T02:00:00Z", 1.4 if day >= BEFORE else 1
    results = [
        Measurement(
            problem=f"gemm-{size}x{size}x{size}-nt-f16-f32-f16",
            backend="iree",
            status="ok",
            clock="profiler",
            time_us=size * factor * (1 + (day * size // 64) % 5 / 1000),
        )
        for size in range(64, 1024, 64)
    ]
    labels = {"device": "Made-up device", "date": date, "started": date}
    run = Run(id=f"night-{day}", kind="measured", revision=revision, **labels)  # type: ignore[arg-type]
    return RunData(run, results, finished=date, complete=True)


def main(folder: Path, count: int, rounds: int) -> None:
    line = make_repository(repo := folder / "repo", BEFORE + count + AFTER - 1)
    store, settings, sizes = Store(folder / "store.duckdb"), Settings(), []
    for day, commit in enumerate([*line[:BEFORE], *line[-AFTER:]]):
        bare = Revision(project="p", branch="main", commit=commit, commit_date="", order_source="")
        revision = Checkout(repo).with_history(bare, load_placer(store, settings).described)
        ingest(store, [data := night(revision, day)])
        sizes.append(len(packed([data])) - len(packed([night(replace(revision, log=[]), day)])))

    def listing() -> str:
        suspects._read_git.cache_clear()
        (alert,) = (a for a in list_alerts(store, Scope(), settings=settings) if a.suspects)
        shown = len(suspect_records(alert))
        return f"{heading(alert)}, {shown} listed. {left_out(alert, shown)}"

    print(listing())
    ends, nearest = f"{line[BEFORE - 1]}..{line[-AFTER]}", git.first_parents(repo, line[-AFTER])
    calls = {
        "git log": lambda: git.run_git(repo, "log", "--first-parent", "--format=%H %aN %s", ends),
        "Listing": listing,
        "Describing": lambda: Checkout(repo).log(nearest),
    }
    turns = [[timeit.timeit(call, number=1) for call in calls.values()] for _ in range(rounds)]
    best = [min(own) for own in zip(*turns, strict=True)]
    for name, seconds in zip(calls, best, strict=True):
        print(f"{name}: {seconds * 1e3:.0f} ms, ratio {seconds / best[0]:.2f}")
    print(
        f"The log adds {sizes[BEFORE]:,} bytes to that run's file, and {sizes[-1]:,} to the last."
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--commits", type=int, default=5_000)
    parser.add_argument("--rounds", type=int, default=9)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch), options.commits, options.rounds)
