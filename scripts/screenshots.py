"""Takes every page of the sample on a phone and a desktop, light and dark, and checks the layout.

    python scripts/screenshots.py FOLDER [--only NAME ...]
    python scripts/screenshots.py --manual

It exits with 1 if a page shows an error or scrolls sideways, or a chart's text is cut or overlaps.
"""

import argparse
import json
import shutil
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import product
from pathlib import Path
from urllib.request import urlopen

from playwright.sync_api import Browser, Page, sync_playwright

IMAGES = Path(__file__).parents[1] / "docs" / "images"
PHONE, DESKTOP, MANUAL = 390, 1440, 1360
PATIENCE_SECONDS = 180
# `{alert}` is the first regression that is listed.
VIEWS = {
    "overview": "",
    "workload-list": "workloads",
    "workloads": "workloads?name=llama3-8b-decode&backend=iree",
    "alert-list": "alerts",
    "alert": "alerts?id={alert}",
    "compare": "compare?base=e4a3b040&head=89ece87b&device=H100-SXM",
    "report": "report",
    "kernel-list": "kernel",
    "kernel": "kernel?problem=gemm-1024x1280x5120-nt-bf16-f32-bf16&backend=iree&device=H100-SXM",
    "roofline": "roofline?device=H100-SXM&dtype=f16&dtype=bf16",
    "roofline-arrows": "roofline?device=H100-SXM&base=e4a3b040",
    "backends": "backends?device=H100-SXM",
    "run-list": "runs",
    "run": "runs?device=H100-SXM",
}
# Each picture, and the element below which it ends.
MANUAL_PICTURES = {
    "overview": "[data-testid=stPlotlyChart]",
    "workloads": ".kw-table >> nth=1",
    "alert": "[data-testid=stPlotlyChart]",
    "compare": "[data-testid=stPlotlyChart]",
    "kernel-dark": "[data-testid=stPlotlyChart]",
    "roofline": "[data-testid=stPlotlyChart]",
    "backends": "[data-testid=stPlotlyChart] >> nth=1",
}
_DRAWN = """() => document.querySelector(".kw h1")
  && document.querySelector("[data-test-script-state=notRunning]")
  && !document.querySelector("[data-stale=true], [data-testid=stSkeleton]")
  && [...document.querySelectorAll("[data-testid=stPlotlyChart]")].every(
    (chart) => chart.querySelector(".nsewdrag"))"""
_FAULTS = """() => {
  const faults = [], main = document.querySelector("[data-testid=stMain]");
  if (main.scrollWidth > main.clientWidth) faults.push("the page scrolls sideways");
  if (main.querySelector("[data-testid=stException]") || !main.querySelector(".kw-head"))
    faults.push("the page shows an error");
  const shared = (a, b, low, high) => Math.min(a[high], b[high]) - Math.max(a[low], b[low]);
  for (const chart of main.querySelectorAll("[data-testid=stPlotlyChart]")) {
    const frame = chart.getBoundingClientRect(), earlier = [];
    const shown = (element) => element.checkVisibility({ visibilityProperty: true });
    if (![...chart.querySelectorAll(".xtick text")].some(shown))
      faults.push(`${chart.ariaLabel}: no label along the bottom`);
    for (const text of chart.querySelectorAll(".main-svg text")) {
      const box = text.getBoundingClientRect(), name = `${chart.ariaLabel}: "${text.textContent}"`;
      if (!box.width || !shown(text)) continue;
      if (shared(box, frame, "left", "right") < box.width - 1
          || shared(box, frame, "top", "bottom") < box.height - 2) faults.push(`${name} is cut`);
      // A line's box is higher than its letters.
      const [, other] = earlier.find(([own]) =>
        shared(box, own, "left", "right") > 1 && shared(box, own, "top", "bottom") > 5) ?? [];
      if (other) faults.push(`${name} overlaps "${other}"`);
      earlier.push([box, text.textContent]);
    }
  }
  return faults;
}"""


@contextmanager
def serve_sample() -> Iterator[str]:
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [sys.executable, "-m", "kernwatch", "dashboard", "--sample", "--port", str(port)]
    server, deadline = subprocess.Popen(command), time.monotonic() + PATIENCE_SECONDS
    try:
        while True:
            try:
                socket.create_connection(("127.0.0.1", port), 1).close()
                break
            except OSError:
                if server.poll() is not None or time.monotonic() > deadline:
                    sys.exit("The dashboard did not start.")
                time.sleep(0.2)
        yield f"http://127.0.0.1:{port}"
    finally:
        server.kill()
        server.wait()


def addresses(site: str) -> dict[str, str]:
    with urlopen(f"{site}/api/alerts?kind=regression", timeout=PATIENCE_SECONDS) as answer:
        alert = json.load(answer)[0]
    return {name: f"{site}/{path.format(alert=alert['id'])}" for name, path in VIEWS.items()}


def new_page(browser: Browser, width: int, theme: str) -> Page:
    page = browser.new_page(
        viewport={"width": width, "height": 844},
        color_scheme="dark" if theme == "dark" else "light",
        has_touch=width == PHONE,
        is_mobile=width == PHONE,
    )
    page.set_default_timeout(PATIENCE_SECONDS * 1000)
    return page


def wait_until_drawn(page: Page) -> None:
    """Plotly draws a chart again to fit its labels, and says nothing when it has finished."""
    before = None
    while True:
        page.wait_for_function(_DRAWN)
        if before == (before := page.get_by_test_id("stMain").inner_html()):
            return
        page.wait_for_timeout(300)


def layout_faults(page: Page) -> list[str]:
    wait_until_drawn(page)
    return list(page.evaluate(_FAULTS))


def take(page: Page, address: str, file: Path, last: str | None = None) -> list[str]:
    """Saves the page, down to the element `last`, and returns its faults."""
    page.goto(address)
    faults = layout_faults(page)
    # Streamlit scrolls inside the window, so a "full page" would be the first screen.
    box = page.locator(last or "[data-testid=stMainBlockContainer]").first.bounding_box()
    size = page.viewport_size
    assert box and size
    page.set_viewport_size({"width": size["width"], "height": int(box["y"] + box["height"]) + 12})
    page.screenshot(path=file)
    page.set_viewport_size(size)
    print(file, *faults, sep="\n  ", flush=True)
    return faults


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    target = parser.add_mutually_exclusive_group(required=True)
    target.add_argument("folder", nargs="?", type=Path, help="where the screenshots go")
    target.add_argument("--manual", action="store_true", help="make the pictures in docs/images")
    parser.add_argument("--only", nargs="+", choices=VIEWS, default=VIEWS, metavar="NAME")
    options, faults = parser.parse_args(), []
    with serve_sample() as site, sync_playwright() as playwright:
        # With none on PATH, Playwright takes its own.
        program = shutil.which("chromium") or shutil.which("chromium-browser")
        browser = playwright.chromium.launch(executable_path=program, args=["--disable-gpu"])
        views = {name: url for name, url in addresses(site).items() if name in options.only}
        if options.manual:
            for picture, last in MANUAL_PICTURES.items():
                name, _, theme = picture.partition("-")
                if name in views:
                    with new_page(browser, MANUAL, theme) as page:
                        faults += take(page, views[name], IMAGES / f"{picture}.png", last)
        else:
            for width, theme in product((PHONE, DESKTOP), ("light", "dark")):
                with new_page(browser, width, theme) as page:
                    for name, url in views.items():
                        faults += take(page, url, options.folder / f"{name}-{width}-{theme}.png")
    return 1 if faults else 0


if __name__ == "__main__":
    sys.exit(main())
