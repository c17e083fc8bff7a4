"""Worse code on the pages, from two real builds for gfx942 under made-up commits."""

from dataclasses import replace

import pytest

from kernwatch.model.kernel import Kernel
from kernwatch.ops import parse_problem
from kernwatch.runner.build.pool import build_kernels
from kernwatch.runner.progress import Progress
from kernwatch.runner.toolchains import Toolchains
from kernwatch.store.database import Store
from kernwatch.store.ingest import ingest
from made_up import gemm, result, run
from nights import alerts
from web.test_pages import Visit

CRAMPED = "tile=256x256x32"


@pytest.fixture(scope="module")
def builds():
    """As if the compiler had begun to choose a tile that the registers cannot hold."""
    wanted = [Kernel(parse_problem(gemm(2048)), "iree", name) for name in ("default", CRAMPED)]
    good, bad = build_kernels(
        wanted, "gfx942", Toolchains({}, print), Progress(), timeout=300
    ).entries
    return good, replace(bad, variant="default", source_hash=good.source_hash)


def alert_of(db, *entries):
    where = {"kind": "built", "device": "gfx942", "target": "gfx942"}
    ingest(Store(db), [run(f"c{day}", [e], day, **where) for day, e in enumerate(entries, 1)])
    (alert,) = alerts(Store(db))
    return alert


def downloads(visit):
    return " ".join(button.proto.label for button in visit.app.get("download_button"))


def test_new_spills_are_explained_with_their_diff_and_bundle(db, builds):
    alert = alert_of(db, *builds)
    spills = f"spills 0 → {builds[1].codegen['spills']:,}"
    listed = Visit("alerts").text
    assert spills in listed and "1 code warning" in listed and "Broken build" not in listed
    (row,) = Visit("compare").table("compare")
    assert "Worse code" in row and spills in row and "µs" not in row
    page = Visit(f"alerts?id={alert.id}")
    assert f"bisect --alert {alert.id} --codegen spills" in page.text
    assert "kernwatch confirm" not in page.text
    for visit in (page, Visit(f"kernel?problem={gemm(2048)}")):
        assert "+++ new/assembly.s" in visit.text and "bundle" in downloads(visit)


def test_a_build_that_breaks_is_not_called_a_warning(db, builds):
    broken = result(gemm(2048), status="build_failed", reason="crash")
    alert = alert_of(db, builds[0], broken)
    assert alert.kind == "codegen" and "1 broken build to look at" in Visit("").text
    for address in ("alerts?kind=codegen", f"alerts?id={alert.id}"):
        text = Visit(address).text
        assert "✕ Broken build" in text and "◆" not in text


def test_an_evicted_build_is_told_with_the_command_that_makes_it(db, builds):
    alert = alert_of(db, replace(builds[0], artifact="evicted"), builds[1])
    page = Visit(f"alerts?id={alert.id}")
    assert "lacks the old build" in page.text and "--again --target gfx942" in page.text
    assert "bundle" not in downloads(page)
