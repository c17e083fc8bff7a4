"""How much writers slow down the slowest answer to many readers of /api/.

    python benchmarks/dashboard_rush.py [--store FILE] [--readers N] [--seconds S] [--rounds N]

The store is generated: 6,000 series by 365 nights of made-up times. `--store` keeps it for the
next time, and is only copied. Each rush starts just after a night has arrived, as a morning does.
Readers ask again as soon as they have an answer. In every other rush, two writers upload a night
and one records a decision, each a second after its last.
"""

import argparse
import json
import os
import shutil
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import count, cycle
from pathlib import Path
from statistics import median
from urllib.request import ProxyHandler, Request, build_opener

from dashboard_speed import serve
from made_up_history import History

from kernwatch.formats.runfile import packed
from kernwatch.store.database import Store

TOKEN = "made-up"
QUESTIONS = ("alerts", "alerts", "alerts", "compare")


def send(address, route, body=None):
    headers = {"Authorization": f"Bearer {TOKEN}"}
    request = Request(f"http://{address}/api/{route}", body, headers)
    with build_opener(ProxyHandler({})).open(request, timeout=600) as answer:
        return answer.read()


def repeat(work, until, pause):
    """The seconds that each call took."""
    times = []
    while (start := time.perf_counter()) < until:
        work()
        times.append(time.perf_counter() - start)
        time.sleep(pause)
    return times


def rush(readers, writers, seconds):
    until = time.perf_counter() + seconds
    with ThreadPoolExecutor(len(readers) + len(writers)) as pool:
        jobs = [
            [pool.submit(repeat, work, until, pause) for work in own]
            for own, pause in ((readers, 0), (writers, 1))
        ]
    return [[one for job in own for one in job.result()] for own in jobs]


def measure(address, arguments):
    history, numbers = History(365), count()
    most = arguments.rounds * (4 + arguments.seconds // 2)
    nights = iter([packed([history.whole_run(night)]) for night in range(1, most + 1)])
    alerts = cycle(own["id"] for own in json.loads(send(address, "alerts")))

    def upload():
        send(address, "runs", next(nights))

    def decide():
        decision = {"id": next(alerts), "state": "acknowledged", "note": str(next(numbers))}
        send(address, "triage", json.dumps(decision).encode())

    routes = zip(cycle(QUESTIONS), range(arguments.readers))
    readers = [lambda route=route: send(address, route) for route, _ in routes]
    slowest = {"alone": [], "with writers": []}
    for _ in range(arguments.rounds):
        for name, writers in zip(slowest, ([], [upload, upload, decide]), strict=True):
            upload()
            reads, writes = rush(readers, writers, arguments.seconds)
            slowest[name].append(max(reads))
            line = f"{name:13}{len(reads):6} answers, median {median(reads):5.2f} s"
            line += f", slowest {max(reads):5.2f} s"
            print(line + (f"; {len(writes)} writes, slowest {max(writes):.2f} s" if writes else ""))
    ratio = median(slowest["with writers"]) / median(slowest["alone"])
    print(f"Writers make the slowest answer {ratio:.2f} times as slow.", end=" ")
    print(f"Load: {os.getloadavg()[0]:.1f}.")


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--store", type=Path)
    parser.add_argument("--readers", type=int, default=20)
    parser.add_argument("--seconds", type=int, default=15)
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        store = Store(arguments.store or Path(name) / "large.duckdb")
        if not store.exists:
            History(365).fill(store)
        copy = shutil.copyfile(store.path, Path(name) / "copy.duckdb")
        os.environ["KERNWATCH_TOKEN"] = TOKEN
        with serve(name, "kernwatch", "dashboard", "--db", copy, "--port") as (address, _):
            measure(address, arguments)


if __name__ == "__main__":
    main()
