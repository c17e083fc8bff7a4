"""What the journal folder holds, and what the store expects of it."""

import math
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from kernwatch.errors import InputError
from kernwatch.formats.runfile import read_run_file
from kernwatch.store.database import Connection

_ENDINGS = (".jsonl", ".jsonl.gz", ".open")


class Held(NamedTuple):
    results: int
    complete: bool
    path: Path
    total_us: float


class StoredPart(NamedTuple):
    part: str
    run: str
    results: int
    complete: bool


@dataclass
class Survey:
    # By a part's id, the file that has the most of it.
    parts: dict[str, Held] = field(default_factory=dict)
    unreadable: dict[Path, str] = field(default_factory=dict)

    def covers(self, stored: StoredPart) -> bool:
        held = self.parts.get(stored.part)
        return held is not None and held[:2] >= (stored.results, stored.complete)


def survey(paths: list[Path]) -> Survey:
    """Reads every line. A file that a collector has renamed meanwhile is followed."""
    found = Survey()
    for listed in paths:
        path = present_name(listed)
        try:
            if path.suffix == ".open" and not path.stat().st_size:
                continue
            for data in read_run_file(path):
                total = sum(result.time_us or 0 for result in data.measurements)
                held = Held(len(data.measurements), data.complete, path, total)
                found.parts[data.run.id] = max(held, found.parts.get(data.run.id, held))
        except (InputError, OSError) as error:
            found.unreadable[path] = str(error)
    return found


def run_files(folder: Path) -> list[Path]:
    """Listed twice, since one listing can miss a file that a collector renames just then."""
    paths = {*folder.glob("[!.]*"), *folder.glob("[!.]*")}
    return sorted({present_name(path) for path in paths if path.name.endswith(_ENDINGS)})


def present_name(path: Path) -> Path:
    """A collector renames its file as it ends, and back as it resumes."""
    other = path.with_suffix({".open": ".jsonl", ".jsonl": ".open"}.get(path.suffix, path.suffix))
    return other if not path.exists() and other.exists() else path


def part_named_by(path: Path) -> str:
    return path.name.removesuffix(".gz").removesuffix(".jsonl").removesuffix(".open")


def read_stored_parts(connection: Connection) -> list[StoredPart]:
    query = """SELECT part, run, results, complete FROM parts JOIN runs USING (run_key)
               ORDER BY parts.rowid"""
    return [StoredPart(*row) for row in connection.execute(query).fetchall()]


def read_totals(connection: Connection) -> dict[str, tuple[int, float]]:
    """Each run's count of results, and the sum of their times."""
    query = """SELECT run, count(*), coalesce(sum(time_us), 0)
               FROM results JOIN runs USING (run_key) GROUP BY run"""
    return {row[0]: row[1:] for row in connection.execute(query).fetchall()}


def other_times(
    found: Survey, parts: list[StoredPart], totals: dict[str, tuple[int, float]]
) -> dict[str, Path]:
    """The runs whose files have other times than the store. A changed digit shows in the sum."""
    files: dict[str, list[Held]] = defaultdict(list)
    for part in (part for part in parts if part.part in found.parts):
        files[part.run].append(found.parts[part.part])
    return {
        run: files[run][0].path
        for run, (results, total_us) in totals.items()
        if results == sum(held.results for held in files[run])
        and not math.isclose(total_us, sum(held.total_us for held in files[run]), rel_tol=1e-11)
    }
