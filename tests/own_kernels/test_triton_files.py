"""The Triton example, traced and compiled for gfx942 with no GPU."""

import pytest

from kernel_project import EXAMPLES, Project, at, place, write
from kernwatch.ops.files import KernelFile
from kernwatch.ops.files.script import Script

MORE = """

SHAPES = SHAPES[:1]


@triton.jit
def odd_block(out):
    tl.store(out + tl.arange(0, 3), 0)


def run_transposed(x):
    return run(x.t().contiguous())


def run_broken(x):
    odd_block[(1,)](x)
"""
SOURCE = (EXAMPLES / "kernels/softmax.py").read_text() + MORE


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    """The second commit moves the file, edits one variant, and saves it as Windows does."""
    edited = "\N{BOM}# One more line.\n" + SOURCE.replace("BLOCK=1024", "BLOCK=256")
    files = {"old/softmax.py": SOURCE, "new/softmax.py": edited.replace("\n", "\r\n")}
    project = Project(write(tmp_path_factory.mktemp("triton"), files))
    for day, folder in enumerate(("old", "new"), 1):
        project.run("build", "--kernels", folder, "--target", "gfx942", "--jobs", 1, *at(day))
    return project


def test_each_variant_has_its_device_code(project):
    rows = [project.results(1)["softmax", variant] for variant in ("default", "online")]
    assert len({row["code_hash"] for row in rows}) == 2
    for row in rows:
        assert (row["problem"], row["backend"]) == ("softmax-cols=1024-rows=4096", "triton")
        assert (row["status"], row["code_hash_kind"]) == ("built", "binary")
        assert row["codegen"]["vgprs"] > 0 and row["codegen"]["workgroups"] == 4096
        assert row["metrics"]["binary_bytes"] > 0


def test_the_code_hash_follows_the_device_code_and_not_the_file(project):
    old, new = project.results(1), project.results(2)
    assert old["softmax", "default"]["code_hash"] == new["softmax", "default"]["code_hash"]
    assert new["softmax", "online"]["code_hash"] not in (
        None,
        old["softmax", "online"]["code_hash"],
    )


def test_torchs_operators_beside_a_launch_need_no_gpu_either(project):
    assert project.results(1)["softmax", "transposed"]["codegen"]["workgroups"] == 1024


def test_a_compile_error_names_the_kernels_line(project):
    row = project.results(1)["softmax", "broken"]
    assert row["status"] == "build_failed" and "power of 2" in row["reason"]
    assert row["reason"].startswith(place(project.folder / "old/softmax.py", "tl.arange(0, 3)"))


def test_a_cpu_says_why_it_leaves_the_file_out(project):
    project.run("build", "--kernels", "old", "--target", "cpu", *at(3), status=2)
    assert "imports Triton, which needs a GPU" in project.said


def test_what_the_inputs_are_made_of_counts_as_code(tmp_path, monkeypatch):
    # A script turns this off for the rest of its process.
    monkeypatch.setattr("sys.dont_write_bytecode", False)

    def hashed(length, other):
        text = (
            f"LENGTH = {length}\nOTHER = {other}\ndef size(): return LENGTH\ndef inputs(): size()"
        )
        file = KernelFile("made.py", {"made.py": text.encode()})
        return Script(file, file.copy_to(tmp_path / f"{length}-{other}")).code_of_inputs()

    assert hashed(16, 1) == hashed(16, 2) != hashed(4096, 1)
