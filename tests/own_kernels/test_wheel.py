"""From a wheel, outside the checkout: an edit that slows a kernel is found and alerted on."""

import os
import shutil
import subprocess
import sys

import pytest

from kernel_project import EXAMPLES, ON_CPU, at, elementwise, write
from made_up import sha

GELU = """
import torch

SHAPES = [{"n": 4096}]

def inputs(n): return [torch.randn(n)]
def reference(x): return torch.nn.functional.gelu(x.double())
def run(x):
    for _ in range(1):
        out = torch.nn.functional.gelu(x)
    return out
"""


@pytest.mark.slow
@pytest.mark.usefixtures("brief_processes")
def test_a_slower_edit_is_blamed_on_the_code(tmp_path, cli_process, monkeypatch):
    build = [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path]
    subprocess.run(build, cwd=EXAMPLES.parent, check=True, capture_output=True)
    shutil.unpack_archive(*tmp_path.glob("*.whl"), tmp_path / "site", "zip")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "site"), prepend=os.pathsep)
    monkeypatch.chdir(write(tmp_path / "team", {"bench/add.mlir": elementwise()}))
    where = [sys.executable, "-c", "import kernwatch; print(kernwatch.__file__)"]
    assert subprocess.check_output(where, text=True).startswith(str(tmp_path))

    # A thousand times the work, which no busy machine hides.
    for day, source in enumerate((GELU, GELU.replace("range(1)", "range(1000)")), 1):
        write(tmp_path / "team", {"bench/gelu.py": source})
        cli_process("collect", "--kernels", "bench", *ON_CPU, *at(day))
    compared = cli_process("compare", sha("c1"), sha("c2"), "--format", "json").json()
    rows = {row["op"]: row for row in compared["rows"]}
    assert (rows["gelu"]["verdict"], rows["gelu"]["cause"]) == ("slower", "code")
    assert rows["add"]["ratio"] and rows["add"]["cause"] != "code"
    (alert,) = cli_process("alerts", "--op", "gelu", "--format", "json").json()
    assert (alert["kind"], alert["cause"]) == ("regression", "code")
    assert "--kernels bench/gelu.py" in alert["reproduce"]
