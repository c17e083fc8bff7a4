"""The manual's Python runs as it is printed."""

import os
import re
import tomllib
from collections import defaultdict

import pytest

import kernwatch
from kernwatch import paths

SMALL = "gemm-8x9x10-nn-f32-f32-f32"


def blocks(page, language):
    text = (paths.ROOT / "docs" / page).read_text()
    return re.findall(rf"^```{language}\n(.*?)^```", text, re.M | re.S)


@pytest.mark.slow
@pytest.mark.usefixtures("brief_processes")
def test_the_kernel_file_the_backend_the_op_and_the_metric(cli_process, tmp_path, monkeypatch):
    modules = ("scale", "einsum_backend", "softmax_op", "sized_backend")
    for module, code in zip(modules, blocks("extending.md", "python"), strict=True):
        (tmp_path / f"{module}.py").write_text(code)
    points = defaultdict(dict, {"kernwatch.backends": {"sized": "sized_backend:Sized"}})
    for text in blocks("extending.md", "toml"):
        for group, own in tomllib.loads(text)["project"]["entry-points"].items():
            points[group] |= own
    (installed := tmp_path / "manual-1.0.dist-info").mkdir()
    (installed / "METADATA").write_text("Name: manual\nVersion: 1.0\n")
    with (installed / "entry_points.txt").open("w") as file:
        for group, own in points.items():
            print(f"[{group}]", *map("=".join, own.items()), sep="\n", file=file)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)

    softmax = re.search(r"--problem (softmax\S+)", "".join(blocks("extending.md", "sh")))[1]
    labels = ("--device", "cpu", "--commit", "abcd1234")
    own = "--suite", "softmax", "--kernels", tmp_path / "scale.py"
    cli_process("collect", *labels, "--op", "softmax,scale", *own)
    cli_process("collect", *labels, "--problem", f"{SMALL},{softmax}", "--backend", "sized,torch")
    rows = kernwatch.open_store().results().query("status == 'ok'")
    assert sorted(rows.query("op == 'softmax'")["problem"]) == [
        "softmax-rows=4-cols=4096-dtype=f32",
        "softmax-rows=64-cols=256",
        softmax,
    ]
    assert list(rows.query("op == 'scale'")["checked"]) == [True, True]
    assert list(rows.query("backend == 'sized'")["metrics"]) == [{"input_bytes": 4 * (80 + 90)}]


def test_the_notebook(db, tmp_path, monkeypatch, capsys):
    """Only what the reader would fill in is replaced: the kernels, and the alert's id."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "old-results").mkdir()
    problem = "gemm-1024x1024x1024-nt-f16-f32-f16"
    for day, time in enumerate([100, 101, 100, 101, 100, 200, 201, 200], 1):
        row = f"{problem},iree,{time},{day:08x},2024-01-0{day}"
        for name in (f"old-results/{day}.csv", "old.csv" if time < 150 else "new.csv"):
            (tmp_path / name).write_text(f"problem,backend,time_us,commit,date\n{row}")
    (code,) = blocks("getting-started.md", "python")
    few = f'problem="{SMALL}", backend="torch", commit="abcd1234", date="2023-01-01"'
    code = code.replace('suite="quick"', few).replace('"784c"', 'store.alerts()["id"][0]')
    exec(code, names := {})
    assert list(names["files"]["ratio"]) == [2]
    assert list(names["latest"]["time_us"]) == [200]
    assert "/compare?base=" in capsys.readouterr().out
    assert list(names["store"].decisions()["note"]) == ["Needed for accuracy"]
