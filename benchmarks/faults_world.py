"""For faults.py: a store under test, what it has acknowledged, and the rules that it must keep."""

import json
import random
import re
import shutil
from collections import Counter
from collections.abc import Callable
from datetime import date, timedelta
from itertools import count
from pathlib import Path
from typing import NamedTuple

from faults_process import Done, run

from kernwatch.formats.runfile import write_packed
from kernwatch.model.kernel import digest
from kernwatch.model.run import Measurement, Revision, Run, RunData
from kernwatch.store.database import Store

PROBLEMS = [f"gemm-{size}x{size}x{size}-nn-f32-f32-f32" for size in range(8, 104, 8)]
COLLECTED = 3
_DEVICE = "Made-up device"
_SLOW_FROM = 9
_AMENDED = "night-2025-01-02"


class Job(NamedTuple):
    """A command that adds `rows` rows under `key`: a commit's results, a note or a branch."""

    arguments: list[object]
    key: str
    rows: int


class World:
    def __init__(self, folder: Path, seed: int) -> None:
        """Starts with made-up nights, which have one alert."""
        self.folder, self.random = folder, random.Random(seed)
        self.db = folder / "store/kernwatch.duckdb"
        self.acknowledged: Counter[str] = Counter()
        self.violations: list[str] = []
        self._numbers = count(1)
        nights = [self.run_file() for _ in range(_SLOW_FROM + 1)]
        self.must("import", *(job.arguments[1] for job in nights))
        self.acknowledged.update({job.key: job.rows for job in nights})
        alerts = json.loads(self.must("alerts", "--format", "json").out)
        self.alert = next(alert["id"] for alert in alerts if alert["kind"] != "stale")

    def run_file(self) -> Job:
        commit, day, times = self._night()
        when = f"{day}T02:00:00Z"
        revision = Revision(
            project="iree", branch="main", commit=commit, commit_date=when, order_source="date"
        )
        named = {"id": f"night-{day}", "kind": "measured", "device": _DEVICE, "planned": len(times)}
        results = [
            Measurement(problem=name, backend="iree", status="ok", clock="profiler", time_us=time)
            for name, time in times.items()
        ]
        header = Run(revision=revision, date=when, started=when, **named)
        path = self.folder / f"{day}.jsonl.gz"
        write_packed(path, RunData(header, results, finished=when, complete=True))
        return Job(["import", path], commit, len(results))

    def table(self) -> Job:
        commit, day, times = self._night()
        path = self.folder / f"{day}.csv"
        path.write_text("problem,time_us\n" + "".join(f"{p},{t}\n" for p, t in times.items()))
        flags = ["--commit", commit, "--date", day, "--device", _DEVICE, "--backend", "iree"]
        return Job(["import", path, *flags], commit, len(times))

    def any_import(self) -> Job:
        return self.random.choice([self.run_file, self.table])()

    def triage(self) -> Job:
        note = f"note {self.random.getrandbits(64):x}"
        return Job(["triage", self.alert, "acknowledged", "--note", note], note, 1)

    def amend(self) -> Job:
        branch = f"branch-{self.random.getrandbits(64):x}"
        return Job(["amend", _AMENDED, "--branch", branch], branch, 1)

    def collect(self) -> Job:
        """Really measured, on this CPU."""
        commit = f"{self.random.getrandbits(159) + (1 << 159):x}"
        selection = ["--backend", "torch", "--problem", ",".join(PROBLEMS[:COLLECTED])]
        flags = ["--device", "cpu", "--commit", commit, "--confirm-seconds", 0]
        return Job(["collect", *selection, *flags], commit, COLLECTED)

    def _night(self) -> tuple[str, date, dict[str, float]]:
        number = next(self._numbers)
        times = {
            name: (500 + index) * self.random.gauss(1, 0.003) * (1.4 if slow else 1)
            for index, name in enumerate(PROBLEMS)
            for slow in [number >= _SLOW_FROM and index < 4]
        }
        return (digest(number) * 2)[:40], date(2025, 1, 1) + timedelta(number), times

    def attempt(self, *arguments: object, prepare: Callable[[], None] | None = None) -> Done:
        done = run(*arguments, "--db", self.db, prepare=prepare)
        self.require_orderly(done, arguments[0])
        return done

    def must(self, *arguments: object, prepare: Callable[[], None] | None = None) -> Done:
        done = self.attempt(*arguments, prepare=prepare)
        self.require(done.status == 0, f"{arguments[0]} failed: {done.err[-400:]}")
        return done

    def must_refuse(self, done: Done, advice: str) -> None:
        fine = done.status in (2, 3) and re.search(advice, done.err)
        self.require(
            fine, f"status {done.status}, and no advice like {advice!r}: {done.err[-400:]}"
        )

    def require_orderly(self, done: Done, name: object) -> None:
        self.require(done.status is not None, f"{name} hung")
        self.require("Traceback" not in done.err, f"{name} gave a traceback: {done.err[-800:]}")

    def require(self, holds: object, violation: str) -> None:
        if not holds:
            self.violations.append(violation)

    def finish(self, job: Job) -> None:
        """Does what a user would after a fault: looks, and runs the job again unless it is done."""
        found = self.stored()[job.key]
        kind = job.arguments[0]
        self.require(kind == "collect" or found in (0, job.rows), f"{kind} left {found} rows")
        if kind == "import" or found < job.rows:
            self.must(*job.arguments, *["--resume"] * (kind == "collect"))
        self.acknowledged[job.key] = job.rows
        self.audit()

    def stored(self, db: Path | None = None) -> Counter[str]:
        query = """SELECT commit FROM results JOIN runs USING (run_key)
                   UNION ALL SELECT note FROM triage
                   UNION ALL SELECT labels ->> 'branch' FROM amendments"""
        amended = """SELECT branch, arg_max(labels ->> 'branch', time)
                     FROM runs JOIN amendments USING (run) GROUP BY run, branch"""
        with Store(db or self.db).read() as connection:
            for branch, wanted in connection.execute(amended).fetchall():
                self.require(branch == wanted, f"amended to {wanted}, but on {branch}")
            return Counter(key for (key,) in connection.execute(query).fetchall())

    def values(self, db: Path | None = None) -> list[list[tuple[object, ...]]]:
        """Every time, label and event."""
        tables = (
            "SELECT * EXCLUDE (kernel_key) FROM all_measurements",
            "FROM events",
            "FROM commits",
        )
        with Store(db or self.db).read() as connection:
            return [connection.execute(f"{table} ORDER BY ALL").fetchall() for table in tables]

    def tidy(self) -> None:
        """Removes the copies that commands keep, which would fill the disk."""
        for pattern in ("*.before-*", "*.runs/**/*.damaged"):
            for kept in [*self.db.parent.glob(pattern)]:
                kept.unlink()

    def audit(self) -> None:
        """The store holds exactly what was acknowledged."""
        stored = self.stored()
        self.require(not self.acknowledged - stored, f"lost: {self.acknowledged - stored}")
        self.require(not stored - self.acknowledged, f"doubled: {stored - self.acknowledged}")
        self.acknowledged = stored  # One violation is reported once.

    def audit_journal(self) -> None:
        """`check` finds no error, and the journal alone gives the same store."""
        self.must("check")
        before = self.must("alerts", "--all", "--format", "json").out
        self.db.write_bytes(self.random.randbytes(20_000))
        self.must("rebuild")
        self.audit()
        after = self.must("alerts", "--all", "--format", "json").out
        self.require(_identities(before) == _identities(after), "a rebuild changed the alerts")

    def move_to(self, folder: Path) -> None:
        shutil.move(self.db.parent, folder / "store")
        self.db = folder / "store" / self.db.name


def _identities(alerts: str) -> list[tuple[str, str, str]]:
    return sorted((one["id"], one["state"], one["note"]) for one in json.loads(alerts or "[]"))
