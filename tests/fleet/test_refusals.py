"""A cluster that cannot do the job gives an error that says why, and never a hang."""

import os
import shutil
import socket
import subprocess
import sys
import threading

import pytest

from kernwatch import paths
from kernwatch.runner.fleet import services
from made_up import gemm

IREE = ["--backend", "iree", "--problem", gemm(8, "f32")]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--wait", "5"], "go with --scheduler"),
        (["--scheduler", " "], "is empty"),
        (["--scheduler", "ftp://127.0.0.1:1"], "is not an address"),
        (["--scheduler", "tcp://127.0.0.1:1", "--gpus", "0"], "ROCR_VISIBLE_DEVICES"),
    ],
)
def test_bad_options(cli, options, message):
    assert message in cli("collect", *options, status=2).err


def test_without_dask(cli, monkeypatch):
    monkeypatch.setitem(sys.modules, "distributed", None)
    assert "install distributed" in cli("collect", "--scheduler", "tcp://127.0.0.1:1", status=3).err


def test_one_machine_never_imports_dask():
    modules = "import sys, kernwatch.cli.collect, kernwatch.workflows.collect; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", modules], text=True).split()
    assert "kernwatch.runner.site" in loaded
    assert not {"dask", "distributed"} & set(loaded)


def test_an_edit_to_the_code_that_decides_a_result_makes_another_release(tmp_path, monkeypatch):
    copy = shutil.copytree(paths.PACKAGE, tmp_path / "copy", ignore=shutil.ignore_patterns("*.pyc"))
    monkeypatch.setattr(paths, "PACKAGE", copy)
    releases = [services._release()]
    for name in ("runner/measure/clocks", "runner/fleet/site", "ops/gemm", "backends/base"):
        path = copy / f"{name}.py"
        path.write_text(path.read_text() + "\n")
        releases.append(services._release())
    assert releases[0] == services.RELEASE and len(set(releases)) == len(releases)


def test_a_scheduler_that_never_answers(cli):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        address = f"tcp://127.0.0.1:{silent.getsockname()[1]}"
        done = cli("collect", "--scheduler", address, "--wait", 1, status=3)
    assert f"Cannot reach a Dask scheduler at {address}" in done.err


def test_workers_that_do_not_fit_and_a_lost_scheduler(cli, cluster, tmp_path):
    done = cli(*cluster.collect, "--wait", 1, status=3)
    assert f"dask worker {cluster.address} --resources GPU=1" in done.err

    cluster.add("old", PRETEND_RELEASE="0.0.1")
    cluster.ready()
    assert "it has kernwatch 0.0.1" in cli(*cluster.collect, status=3).err

    # This worker's IREE is the real one, dressed as a nightly.
    package = tmp_path / "path/iree_base_compiler-1.0rc20200101.dist-info"
    package.mkdir(parents=True)
    (package / "METADATA").write_text("Name: iree-base-compiler\nVersion: 1.0rc20200101\n")
    cluster.add("behind", PYTHONPATH=os.pathsep.join([str(package.parent), *sys.path]))
    cluster.ready()
    done = cli(*cluster.collect, *IREE, status=3)
    assert "No worker can be used" in done.err
    assert "its iree compiler is" in done.err

    done = cli(*cluster.collect, "--model", "H100", "--wait", 1, status=3)
    assert "Devices seen: 'MI300X'" in done.err

    threading.Timer(1, cluster.scheduler.kill).start()
    assert "is lost" in cli(*cluster.collect, "--model", "H100", status=3).err
