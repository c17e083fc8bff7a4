"""The sample's assembly is real, and is there on a machine that has built nothing."""

import json
import shlex
import zipfile

import pytest

from kernwatch.alerts.listing import alert_kernels, list_alerts
from kernwatch.backends import assembly
from kernwatch.formats.runfile import read_run_file
from kernwatch.history.code import alert_change
from kernwatch.history.runs import Scope
from kernwatch.model.kernel import digest
from kernwatch.runner.build.cache import cache_root
from kernwatch.runner.build.sample import ARCHIVE, SampleBuild, build_key, sample_build
from kernwatch.settings import Settings
from kernwatch.workflows.diff import Builds, has_code
from kernwatch.workflows.importing import sample_store
from web.test_pages import Visit


@pytest.fixture(scope="module")
def sample(tmp_path_factory):
    """Its store, in a cache that has nothing else."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        yield sample_store()
        assert not cache_root().exists()


@pytest.fixture(scope="module")
def alerts(sample):
    """The first dozen that the code caused."""
    listed = list_alerts(sample, Scope(), settings=Settings())
    return [own for own in listed if own.cause == "code"][:12]


@pytest.fixture(scope="module")
def slowdown(alerts):
    return next(alert for alert in alerts if alert.kind == "regression")


@pytest.fixture
def visit(sample, monkeypatch):
    monkeypatch.setenv("KERNWATCH_DB", str(sample.path))
    return Visit


def downloads(page):
    return [button.proto.label for button in page.app.get("download_button")]


def test_each_build_has_the_hashes_that_the_sample_stores(tmp_path):
    runs = (run for file in ARCHIVE.parent.glob("*.jsonl.gz") for run in read_run_file(file))
    stored = {
        (result.problem, build_key(result, data.run.target)): (result, data.run.target)
        for data in runs
        for result in data.measurements
    }
    with zipfile.ZipFile(ARCHIVE) as archive:
        texts = {problem: archive.read(problem).decode() for problem in archive.namelist()}
    assert texts and ARCHIVE.stat().st_size < 700_000
    for problem, text in texts.items():
        assert not any(folder in text for folder in ("/tmp/", "/home/", "/root/", "site-packages"))
        for key, fields in json.loads(text).items():
            build, (result, target) = SampleBuild(**fields), stored[problem, key]
            assert digest(build.source) == result.source_hash
            assert digest(shlex.split(build.compile_command)[2:-3]) == result.flags_hash
            code = build.assembly and assembly.save(
                build.assembly, build.launches, target, tmp_path, {}
            )
            assert (code and code.hash) == result.code_hash, result.key


def test_the_worst_kernel_of_each_main_alert_has_both_its_builds(sample, alerts):
    worst = alert_kernels(sample, alerts, settings=Settings()).groupby("alert").head(1)
    by_id = {alert.id: alert for alert in alerts}
    changes = [alert_change(sample, by_id[row.alert], row) for row in worst.itertuples()]
    sides = [side for own in changes if has_code(own) for side in (own.base, own.head)]
    assert len(sides) > len(alerts)
    assert [own.result.key for own in sides if not sample_build(own.result, own.target)] == []


def test_the_command_prints_the_diff_and_writes_a_whole_bundle(sample, slowdown, cli, tmp_path):
    diff = cli("diff", slowdown.id, "--db", sample.path).out
    assert diff.startswith("--- old/assembly.ptx\n+++ new/assembly.ptx\n@@")
    cli("diff", slowdown.id, "--db", sample.path, "--bundle", tmp_path / "bug.zip")
    with zipfile.ZipFile(tmp_path / "bug.zip") as bundle:
        assert bundle.read("assembly.diff").decode().strip() == diff.strip()
        assert {"old/source.mlir", "new/source.mlir"} < set(bundle.namelist())
        assert bundle.read("README.md").count(b"iree-compile source.mlir") == 2


def test_the_alert_and_its_kernel_show_the_diff(slowdown, visit):
    alert = visit(f"alerts?id={slowdown.id}")
    kernel = visit(alert.link("gemm-"))
    for page in (alert, kernel):
        assert "+++ new/assembly.ptx" in page.text and "Download the diff" in downloads(page)
    assert "Download the assembly" in downloads(kernel)


def test_the_search_leads_to_an_alert_by_its_id(slowdown, visit):
    page = visit(f"kernel?q={slowdown.id}")
    assert page.link("Open the alert") == f"./alerts?id={slowdown.id}"


def test_a_kernel_that_is_not_shipped_offers_no_download(sample, slowdown, visit):
    row = alert_kernels(sample, [slowdown], settings=Settings()).iloc[-1]
    assert len(Builds.find(alert_change(sample, slowdown, row)).gone) == 2
    place = f"device={slowdown.device}&commit={slowdown.commit}&backend=iree"
    page = visit(f"kernel?problem={row.problem}&{place}")
    assert "kernwatch backfill" in page.text and set(downloads(page)) == {"Download CSV"}
