"""How soon each page draws on a large store, against a bare Streamlit page with one chart.

    python benchmarks/dashboard_speed.py [--store FILE] [--rounds N]

The store is generated: 6,000 series by 365 nights of made-up times. `--store` keeps it for the
next time. Pages and the bare page are opened in turn, so that a busy machine slows both alike.
"""

import argparse
import os
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from statistics import median

import numpy as np
import psutil
from made_up_history import History, problem
from playwright.sync_api import sync_playwright
from streamlit.proto.BackMsg_pb2 import BackMsg
from streamlit.proto.ForwardMsg_pb2 import ForwardMsg
from websockets.sync.client import connect

from kernwatch.alerts.listing import list_alerts
from kernwatch.history.runs import Scope
from kernwatch.settings import load_settings
from kernwatch.store.database import Store

BARE_PAGE = """
import numpy as np, plotly.graph_objects as go, streamlit as st
x, y = np.random.default_rng(0).random((2, 6000))
st.plotly_chart(go.Figure(go.Scattergl(x=x, y=y, mode="markers")))
"""
QUIET = ("gpu", "quic", "background-networking", "component-update", "sync")
CHART, TABLE = ".js-plotly-plot .main-svg .xtick", ".kw-table"


@contextmanager
def serve(folder, *command):
    """Gives the address and the process. `command` ends with its port flag."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    arguments = [sys.executable, "-m", *map(str, command), str(port)]
    server = subprocess.Popen(arguments, cwd=folder, stdout=subprocess.DEVNULL)
    try:
        while server.poll() is None:
            with suppress(OSError), socket.create_connection(("127.0.0.1", port)):
                break
            time.sleep(0.2)
        yield f"127.0.0.1:{port}", server
    finally:
        server.kill()
        server.wait()


def server_seconds(address, server, path):
    """From a new session's request to the end of its script: by the clock, and on the CPU."""
    process = psutil.Process(server.pid)
    request = BackMsg()
    request.rerun_script.page_name, _, request.rerun_script.query_string = path.partition("?")
    url = f"ws://{address}/_stcore/stream"
    with connect(url, subprotocols=["streamlit"], max_size=None, proxy=None) as stream:
        start, busy = time.perf_counter(), sum(process.cpu_times()[:2])
        stream.send(request.SerializeToString())
        while not (message := ForwardMsg.FromString(stream.recv())).HasField("script_finished"):
            if message.delta.new_element.HasField("exception"):
                sys.exit(f"/{path} failed: {message.delta.new_element.exception.message}")
        return time.perf_counter() - start, sum(process.cpu_times()[:2]) - busy


def browser_seconds(context, url, selector):
    with context.new_page() as page:
        start = time.perf_counter()
        page.goto(url, wait_until="commit")
        page.wait_for_function(f"document.querySelector('{selector}')", timeout=300_000)
        return time.perf_counter() - start


def peak_bytes(server):
    """Linux keeps the peak; elsewhere this is the present size."""
    with suppress(OSError):
        status = Path(f"/proc/{server.pid}/status").read_text()
        return int(status.partition("VmHWM:")[2].split()[0]) * 1024
    return psutil.Process(server.pid).memory_info().rss


def every_page(store):
    """Each one's path, and what shows that it is drawn."""
    worst = next(
        alert
        for alert in list_alerts(store, Scope(), settings=load_settings(), include_closed=True)
        if alert.kind == "regression"
    )
    charts = ("", f"alerts?id={worst.id}", "compare", f"kernel?problem={problem(0).id}")
    pages = dict.fromkeys((*charts, "roofline", "backends"), CHART)
    return pages | dict.fromkeys(("alerts", "runs", "report", "kernel?q=gemm"), TABLE)


def page_name(path):
    return "/" + path.partition("=")[0].removesuffix("?problem")


def measure(folder, store, pages, rounds):
    (folder / "bare.py").write_text(BARE_PAGE)
    options = ("headless=true", "address=127.0.0.1", "fileWatcherType=none", "port")
    flags = ["--browser.gatherUsageStats=false", *(f"--server.{option}" for option in options)]
    with ExitStack() as stack:
        bare, _ = stack.enter_context(serve(folder, "streamlit", "run", "bare.py", *flags))
        command = ("kernwatch", "dashboard", "--db", store.path, "--port")
        address, server = stack.enter_context(serve(folder, *command))
        first = {path: server_seconds(address, server, path) for path in pages}
        warm = {
            path: np.median([server_seconds(address, server, path) for _ in range(3)], axis=0)
            for path in pages
        }
        browser = stack.enter_context(sync_playwright()).chromium.launch(
            executable_path=shutil.which("chromium"), args=[f"--disable-{name}" for name in QUIET]
        )
        context, drawn = browser.new_context(), defaultdict(list)
        visits = {"bare": (f"http://{bare}", CHART)}
        visits |= {path: (f"http://{address}/{path}", shown) for path, shown in pages.items()}
        for _ in range(rounds + 1):
            for path, visit in visits.items():
                drawn[path].append(browser_seconds(context, *visit))
                print(f"{path[:12]:12}{drawn[path][-1]:7.2f} s", file=sys.stderr)
        # The first round fills the browser's cache.
        return first, warm, {p: median(own[1:]) for p, own in drawn.items()}, peak_bytes(server)


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--store", type=Path)
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        store = Store(arguments.store or Path(name) / "large.duckdb")
        if not store.exists:
            History(365).fill(store)
        # A collector works out the alerts when it stores a run, so the pages find them done.
        pages = every_page(store)
        first, warm, drawn, memory = measure(Path(name), store, pages, arguments.rounds)
    print(f"{'page':12}{'drawn':>9}{'/ bare':>8}{'server, warm (CPU)':>22}{'first (CPU)':>22}")
    for path in pages:
        times = f"{drawn[path]:7.2f} s{drawn[path] / drawn['bare']:8.2f}"
        shares = "".join(
            f"{wall:11.2f} s ({cpu:4.2f} s)" for wall, cpu in (warm[path], first[path])
        )
        print(f"{page_name(path):12}{times}{shares}")
    print(f"{'bare':12}{drawn['bare']:7.2f} s")
    print(f"Peak memory of the server: {memory / 1e6:,.0f} MB. Load: {os.getloadavg()[0]:.1f}.")


if __name__ == "__main__":
    main()
