"""How long `kernwatch import` takes to find that years of published folders hold nothing new.

    python benchmarks/published_speed.py [--nights 3650]

Each night is a folder of 16 empty files under the names that `publish` gives: an import that
opened one would call its folder half uploaded. It runs as the real command, start-up included.
"""

import argparse
import subprocess
import sys
import tempfile
import time
from datetime import UTC, datetime, timedelta
from pathlib import Path

from kernwatch.formats.published import MANIFEST, RUN_FILE, Place
from kernwatch.model.run import Revision, Run, RunData, iso
from kernwatch.store.database import Store
from kernwatch.store.ingest import ingest

FIRST = datetime(2015, 1, 1, tzinfo=UTC)
NAMES = [MANIFEST, RUN_FILE, *(f"other_{number}.csv" for number in range(14))]
REVISION = Revision(
    project="made-up", branch="main", commit="abcd123", commit_date=iso(FIRST), order_source="date"
)


def night(number: int) -> RunData:
    date = iso(FIRST + timedelta(days=number))
    run = Run(id=date, kind="built", revision=REVISION, device="made-up", date=date, started=date)
    return RunData(run, finished=date, complete=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nights", type=int, default=3650)
    nights = [night(number) for number in range(parser.parse_args().nights)]
    with tempfile.TemporaryDirectory() as home:
        ingest(store := Store(Path(home, "store.duckdb")), nights)
        for data in nights:
            place = Place.of(data.run.id, [data])
            (folder := Path(home, "bucket", place.folder)).mkdir(parents=True)
            for name in NAMES:
                (folder / place.name(name)).touch()
        command = [sys.executable, "-m", "kernwatch", "import", f"{home}/bucket"]
        start = time.perf_counter()
        subprocess.run([*command, "--db", str(store.path)], check=True)
        print(f"{len(nights):,} nights: {time.perf_counter() - start:.1f} s")


if __name__ == "__main__":
    main()
