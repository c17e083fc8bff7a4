"""What a night, a comparison and each page cost at 6,000 series by 365 nights, and by 3,650.

    python benchmarks/scale.py [--folder DIR] [--nights 365 3650] [--rounds 3] [--decide]

Each job runs in a fresh process, and its imports are not timed. A page is the server's share of its
first visit, with nothing cached. `--folder` keeps the generated stores for the next time.
`--decide` accepts every alert before the nights. Exits with 1 if a job grows by more than its limit
in the longer history, or takes 2 GB.
"""

import argparse
import multiprocessing
import os
import shutil
import sys
import tempfile
import time
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import psutil
from dashboard_speed import every_page, page_name, peak_bytes, serve, server_seconds
from made_up_history import History

from kernwatch.alerts import update
from kernwatch.alerts.listing import anchor_now, list_alerts
from kernwatch.formats.runfile import RunWriter, read_run_file
from kernwatch.history.runs import Scope
from kernwatch.model.alert import Triage
from kernwatch.settings import Settings
from kernwatch.store.database import Store
from kernwatch.store.events import add_triage
from kernwatch.store.ingest import ingest
from kernwatch.workflows.alerts import ListAlerts, inbox
from kernwatch.workflows.compare import Compare, compare
from kernwatch.workflows.context import Context

FROM_NOTHING, UPDATE, NIGHT = "All alerts, from nothing", "A night: alerts", "A night: both"
MOST_GROWTH, MOST_BYTES = {FROM_NOTHING: 12, UPDATE: 1.3, NIGHT: 1.3}, 2e9


def fill(store, nights):
    History(nights).fill(store)


def ingest_file(store, path):
    ingest(store, read_run_file(path))


def update_alerts(store):
    update.update_alerts(store, settings=Settings())


def list_open(store):
    inbox(ListAlerts(), Context(Settings(), store.path))


def accept_all(store):
    alerts = list_alerts(store, Scope(), settings=Settings())
    anchors = [anchor_now(store, alert, settings=Settings()) for alert in alerts]
    add_triage(store, [Triage(one.alert, one.time, "accepted") for one in anchors], anchors)


def compare_last(store):
    compare(Compare("latest~1", "latest"), Context(Settings(), store.path))


def timed(job, path, *arguments):
    start, busy = time.perf_counter(), time.process_time()
    job(Store(path), *arguments)
    return time.perf_counter() - start, time.process_time() - busy, peak_bytes(psutil.Process())


def fresh(job, path, *arguments):
    """Seconds by the clock and on the CPU, and the peak of memory."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(timed, job, path, *arguments).result()


def measure(kept, scratch, nights, rounds, decide):
    original, path = kept / f"{nights}.duckdb", scratch / f"copy-{nights}.duckdb"
    if not original.exists():
        fresh(fill, original, nights)
    shutil.copy(original, path)
    costs, history = defaultdict(list), History(nights)
    costs[FROM_NOTHING].append(fresh(update_alerts, path))
    if decide:
        fresh(accept_all, path)
    for night in range(1, rounds + 1):
        data, file = history.whole_run(night), scratch / f"{nights}-{night}.jsonl"
        with RunWriter(file) as writer:
            writer.write(data.run, *data.checkpoints, *data.measurements)
            writer.end(complete=True)
        both = fresh(ingest_file, path, file), fresh(update_alerts, path)
        costs["A night: ingest"].append(both[0])
        costs[UPDATE].append(both[1])
        costs[NIGHT].append((*np.sum(both, axis=0)[:2], max(cost[2] for cost in both)))
        costs["List the alerts"].append(fresh(list_open, path))
        costs["Compare"].append(fresh(compare_last, path))
    pages = every_page(store := Store(path))
    for _ in range(rounds):
        with serve(scratch, "kernwatch", "dashboard", "--db", path, "--port") as (address, server):
            server_seconds(address, server, "kernel")  # Pays for the imports.
            for page in pages:
                seconds = server_seconds(address, server, page)
                costs[f"Page {page_name(page)}"].append((*seconds, peak_bytes(server)))
    alerts = len(list_alerts(store, Scope(), settings=Settings(), include_closed=True))
    print(f"{nights:,} nights: {path.stat().st_size / 1e6:,.0f} MB, {alerts:,} alerts.", flush=True)
    path.unlink()
    return {
        job: (*np.median(own, axis=0)[:2], np.max(own, axis=0)[2]) for job, own in costs.items()
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--folder", type=Path)
    parser.add_argument("--nights", type=int, nargs=2, default=[365, 3650])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--decide", action="store_true")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        os.environ["XDG_CACHE_HOME"] = name
        folders = arguments.folder or Path(name), Path(name)
        short, long = (
            measure(*folders, nights, arguments.rounds, arguments.decide)
            for nights in arguments.nights
        )
    headings = (f"{nights:,} nights: clock, CPU, peak" for nights in arguments.nights)
    print(f"{'':26}{''.join(f'{heading:>32}' for heading in headings)}{'ratio: clock, CPU':>20}")
    for job in short:
        cells = (f"{a:11.2f} s{b:7.2f} s{c / 1e6:7,.0f} MB" for a, b, c in (short[job], long[job]))
        ratios = "".join(f"{long[job][at] / short[job][at]:10.2f}" for at in (0, 1))
        print(f"{job:26}{''.join(cells)}{ratios}")
    grew = any(long[job][1] / short[job][1] > most for job, most in MOST_GROWTH.items())
    peak = max(cost[2] for costs in (short, long) for cost in costs.values())
    sys.exit(bool(grew or peak > MOST_BYTES))


if __name__ == "__main__":
    main()
