"""The released manual's settings, problem list, SQL, notebook and backend work."""

import os
import re
import tomllib
from pathlib import Path

import pytest

import kernwatch
import kernwatch.backends
from promises.manual import BASE, HEAD, PAGES, PROBLEM, blocks
from promises.recording import select


def test_the_settings_file(cli, filled, webhook, monkeypatch):
    (text,) = blocks("docs/reference/collecting.md", "toml")
    text = text.replace("/srv/kernwatch/", "").replace("/srv/iree", ".")
    Path("kernwatch.toml").write_text(re.sub(r"https://hooks[^\"]*", webhook.url, text))
    for name in "KERNWATCH_DB", "KERNWATCH_CONFIG":
        monkeypatch.delenv(name)
    cli("notify")
    assert webhook.received[0]["alerts"][0]["url"].startswith("https://perf.example.com/alerts?id=")


def test_the_settings_of_alerts(cli, filled, monkeypatch):
    def compared():
        return cli("compare", BASE, HEAD, "--format", "json").json()["rows"]

    assert min(row["threshold"] or 1 for row in compared()) < 0.3
    (text,) = blocks("docs/alerts.md", "toml")
    Path("own.toml").write_text(text.replace("0.03 ", "0.3 "))
    monkeypatch.setenv("KERNWATCH_CONFIG", "own.toml")
    rows = compared()
    assert min(row["threshold"] or 1 for row in rows) == pytest.approx(0.3)
    for row in rows:
        named = f"{row['backend']}:{row['problem']}"
        assert row["muted"] == bool(re.search(":gemm-128x|^torch:conv-", named))
    assert any(row["muted"] for row in rows)


def test_the_problem_list_and_the_ids(cli, tmp_path):
    def listed(*selection):
        return {row["problem"] for row in cli("problems", *selection, "--format", "json").json()}

    page = "docs/reference/problems.md"
    (tmp_path / "own.csv").write_text(*blocks(page, "csv"))
    assert listed("--problems", tmp_path / "own.csv") == {
        "gemm-4096x4096x4096-nt-f16-f32-f16",
        "gemm-1x32000x5120-nt-bf16-f32-bf16",
    }
    ids = re.findall(r"^\| `((?:gemm|conv|attention)-.*?)`", PAGES[page], re.M)
    assert len(ids) == 4 and listed("--problem", ",".join(ids)) == set(ids)


def test_the_query(filled):
    rows = select(filled, re.search('"(SELECT .*)"', PAGES["docs/store.md"])[1])
    assert len(rows) == 5 and all(row["tflops"] > 100 for row in rows)


def test_the_notebook(cli, filled, capsys):
    (code,) = blocks("docs/reference/python.md", "python")
    exec(code.replace("gemm-4096x4096x4096-nt-f16-f32-f16", PROBLEM), names := {})
    assert f"/compare?base={BASE}" in capsys.readouterr().out
    assert set(names["latest"]["op"]) == {"gemm"} and set(names["rows"]["backend"]) == {"iree"}
    assert names["history"]["commit"].nunique() == 2

    store = kernwatch.open_store(str(filled))
    scope = {"project": "iree", "branch": "main", "device": "H100-SXM"}
    filters = scope | {"suite": "nightly", "op": "conv", "dtype": "f16", "problem": [PROBLEM]}
    filters |= {"backend": "iree", "variant": "default"}
    filters["tag"] = store.results(**filters)["tags"].iloc[0][0]
    assert len(store.runs(**scope)) == 2
    assert len(store.results(commit=BASE, **filters)) == 1
    assert list(store.compare(base=BASE, head=HEAD, **filters)["verdict"]) == ["broken"]
    assert list(store.alerts(all=True, **filters)["kind"]) == ["failure"]
    with pytest.raises(kernwatch.InputError):
        store.results("0000000")
    for error in kernwatch.InputError, kernwatch.JobError:
        assert issubclass(error, kernwatch.KernwatchError)


def test_the_names_for_backends():
    names = "Attention Backend BuildError Card Code Conv Gemm Kernel Launch Source Unsupported"
    assert set(names.split()) <= set(dir(kernwatch.backends))


# Every member in the manual's table of the interface, which its example does not all use.
AHEAD_OF_TIME = """
import os

from kernwatch.backends import BuildError, Code, Source


class Ahead(Backend):
    ops, vendors, variant_keys = ("gemm",), ("cpu",), ("tile",)
    module, requirements, on_torch_stream = "torch", (), True

    def environment(self, target):
        return {"AHEAD_TARGET": target}

    def compiler_versions(self):
        return {"ahead-compiler": "1"}

    def runtime_versions(self):
        return {"ahead-runtime": "2"}

    def source(self, kernel, target):
        if kernel.problem.trans_a:
            raise Unsupported("no transposes")
        return Source(text=kernel.problem.dtype, flags=[kernel.params.get("tile", "none")])

    def compile(self, kernel, source, target, folder):
        if source.text != "f32":
            raise BuildError("only f32", "a log")
        (folder / "binary").write_text(source.flags[0])
        return Code(hash=f"hash-{source.flags[0]}", stats={"vgprs": 7})

    def load(self, kernel, inputs, card, folder):
        a, b = inputs
        assert [a.shape, b.shape] == [spec.shape for spec in kernel.problem.inputs]
        note = f"{(folder / 'binary').read_text()} on {os.environ['AHEAD_TARGET']}"
        return Launch(call=lambda: [a @ b], output=lambda result: result[0], note=note)

    def release(self, card):
        pass
"""


@pytest.mark.slow
@pytest.mark.usefixtures("brief_processes")
def test_the_example_backend_and_the_whole_interface(cli, cli_process, tmp_path, monkeypatch):
    (code,), (project,) = (blocks("docs/extending.md", kind) for kind in ("python", "toml"))
    ((group, points),) = tomllib.loads(project)["project"]["entry-points"].items()
    points["ahead"] = "einsum_backend:Ahead"
    (tmp_path / "einsum_backend.py").write_text(code + AHEAD_OF_TIME)
    (installed := tmp_path / "einsum_backend-1.0.dist-info").mkdir()
    (installed / "METADATA").write_text("Name: einsum-backend\nVersion: 1.0\n")
    lines = [f"[{group}]", *(f"{name} = {place}" for name, place in points.items())]
    (installed / "entry_points.txt").write_text("\n".join(lines))
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)

    plain, turned = "gemm-8x9x10-nn-f32-f32-f32", "gemm-b2-8x9x10-tt-f32-f32-f32"
    whole = "gemm-8x8x8-nn-i8-i32-i32"
    selection = ["--backend", "einsum,ahead", "--problem", f"{plain},{turned},{whole}"]
    cli_process("collect", "--device", "cpu", "--cold", *selection, "--variant", "default,tile=8")
    rows = cli("results", "--format", "json").json()
    found = {(row["backend"], row["problem"], row["variant"]): row for row in rows}
    for backend, statuses in {
        "einsum": ["ok", "ok", "unsupported"],
        "ahead": ["ok", "unsupported", "build_failed"],
    }.items():
        assert [found[backend, p, "default"]["status"] for p in (plain, turned, whole)] == statuses
    tuned = found["ahead", plain, "tile=8"]
    assert (tuned["code_hash"], tuned["note"]) == ("hash-8", "8 on cpu") and tuned["time_us"] > 0
    assert tuned["codegen"]["vgprs"] == 7
    assert tuned["toolchain"].items() >= {"ahead-compiler": "1", "ahead-runtime": "2"}.items()
