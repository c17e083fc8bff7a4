"""Releases of Triton and torch, and local builds of IREE, as toolchains."""

import os
import subprocess
import zipfile
from contextlib import closing
from dataclasses import replace
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path

import pytest

from kernwatch.errors import InputError, JobError
from kernwatch.formats.runfile import read_run_file
from kernwatch.runner import toolchains, torch_builds
from kernwatch.runner.build.pool import compiler_versions
from kernwatch.runner.measure.host import cpu_card
from kernwatch.runner.measure.interleave import Binary
from kernwatch.runner.releases import Releases, parse_release, parse_releases, release_of
from kernwatch.runner.toolchains import Toolchains
from kernwatch.settings import Settings
from kernwatch.store.database import Store
from kernwatch.store.ingest import ingest
from kernwatch.workflows.confirm import Confirm, Confirmer
from kernwatch.workflows.confirm.judge import Suspect
from kernwatch.workflows.context import Context
from made_up import result, run
from nights import alerts

GEMM = "gemm-64x64x64-nn-f32-f32-f32"
FOR_MI300 = "--target", "gfx942", "--problem", "gemm-256x256x256-nt-f16-f32-f32"
IREE = metadata.version("iree-base-compiler")
# The newest that needs a linker from elsewhere.
OLD_TRITON = "3.4.0"
TORCH, _, TORCH_LABEL = metadata.version("torch").partition("+")


@pytest.fixture
def wheels(tmp_path, monkeypatch):
    """All that pip can find from here on."""
    (folder := tmp_path / "wheels").mkdir()
    monkeypatch.delenv("PIP_CONSTRAINT", raising=False)
    monkeypatch.setenv("PIP_CONFIG_FILE", os.devnull)
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    monkeypatch.setenv("PIP_FIND_LINKS", str(folder))
    return folder


@pytest.fixture(scope="module")
def new_triton(isolated_from_the_user):
    """The release that the backend gets on first use. The old one is installed too."""
    Releases((), print).toolchain(parse_release(OLD_TRITON, "triton"))
    return compiler_versions("triton", "gfx942", Toolchains({}, print))["triton"]


def test_tritons_releases_are_a_project_in_the_order_of_their_numbers(cli, new_triton, wheels):
    done = cli("backfill", f"triton={new_triton}", f"triton={OLD_TRITON}", *FOR_MI300)
    assert "Installing" not in done.err
    (row,) = cli("results", "--format", "json").json()
    assert (row["project"], row["toolchain"]["triton"]) == ("triton", new_triton)
    (old,) = cli("results", "--commit", "3.4", "--format", "json").json()
    assert (old["toolchain"]["triton"], old["status"]) == (OLD_TRITON, "built")
    assert "+++ new/assembly.s" in cli("diff", f"v{OLD_TRITON}", new_triton).out

    (wheels / "triton-3.4.9-py3-none-any.whl").touch()
    ends = OLD_TRITON, new_triton, "--backend", "triton"
    found = cli("bisect", *ends, *FOR_MI300, "--format", "json").json()
    assert (found["outcome"], found["suspects"]) == ("range", ["3.4.9", new_triton])
    assert (found["base_commit"], found["commit"]) == (old["commit"], row["commit"])


@pytest.mark.slow
def test_a_triton_file_says_whose_releases_are_meant(cli, new_triton, wheels):
    (wheels / f"triton-{OLD_TRITON}-py3-none-any.whl").touch()
    file = Path(__file__).parents[2] / "examples/kernels/softmax.py"
    kernel = "--kernels", file, "--problem", "softmax-cols=1024-rows=4096", "--target", "gfx942"
    found = cli("bisect", OLD_TRITON, new_triton, *kernel, "--format", "json").json()
    assert (found["backend"], found["suspects"]) == ("triton", [new_triton])
    assert [step["status"] for step in found["steps"]] == ["built", "built"]


@pytest.mark.parametrize("is_python", [False, True])
def test_confirm_runs_an_old_side_on_its_own_triton(new_triton, wheels, is_python):
    """Python gets it at once, and a binary when the present Triton refuses it."""
    tools = Toolchains({}, print)
    usual = tools.ensure("triton")
    sides = (
        Binary(
            result("p", backend="triton", artifact="a", toolchain={"triton": own}), Path(), usual
        )
        for own in (OLD_TRITON, new_triton)
    )
    with closing(Confirmer(Confirm(""), None, [], tools, Context(Settings()))) as confirmer:
        suspect = confirmer.with_toolchains(Suspect(*sides, 1, 2, is_python))
        fallback = confirmer.judge(cpu_card(), None).own_toolchain(suspect.base.entry)
    assert fallback.name == f"triton-{OLD_TRITON}"
    assert (suspect.base.toolchain, suspect.head.toolchain) == (
        fallback if is_python else usual,
        usual,
    )


def slow_torch(folder, version):
    """A wheel that is the installed torch under another number, with a pause in `mm`."""
    real = Path(find_spec("torch").origin)
    start = (
        f"__path__.append({str(real.parent)!r}); __file__ = {str(real)!r}\n"
        "exec(compile(open(__file__).read(), __file__, 'exec'))\n"
        "def mm(*given, _mm=mm, **more):\n"
        "    __import__('time').sleep(0.02)\n"
        "    return _mm(*given, **more)\n"
    )
    info, stated = f"torch-{version}.dist-info", real.with_name("version.py").read_text()
    files = {
        "torch/__init__.py": start,
        "torch/version.py": f"{stated}\n__version__ = {version!r}",
        f"{info}/METADATA": f"Metadata-Version: 2.1\nName: torch\nVersion: {version}\n",
        f"{info}/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
        f"{info}/RECORD": "",
    }
    with zipfile.ZipFile(folder / f"torch-{version}-py3-none-any.whl", "w") as archive:
        for name, text in files.items():
            archive.writestr(name, text)


@pytest.mark.slow
def test_torchs_releases_are_collected_confirmed_and_bisected(cli, wheels, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    slow_torch(wheels, f"2.39.0+{TORCH_LABEL}".rstrip("+"))
    file, kernel = tmp_path / "runs.jsonl", ("--device", "cpu", "--problem", GEMM)
    cli("backfill", "2.39", TORCH, "--backend", "torch", *kernel, "--output", file)
    (row,) = cli("results", "--format", "json").json()
    assert (row["project"], row["toolchain"]["torch"][:6]) == ("torch", "2.39.0")

    new, old = (data.measurements[0] for data in read_run_file(file))
    store, header = Store(tmp_path / "nights.duckdb"), {"device": row["device"], "target": "cpu"}
    results = [replace(old, time_us=10, noise=0.002)] * 8 + [replace(new, noise=0.002)] * 3
    ingest(store, [run(f"c{day}", [one], day, **header) for day, one in enumerate(results, 1)])
    (alert,) = alerts(store)
    confirmed = cli("confirm", alert.id, "--db", store.path, "--format", "json").json()
    assert confirmed["cause"] == "code" and "its own runtime" in confirmed["kernels"][0]["why"]
    found = cli("bisect", "--alert", alert.id, "--db", store.path, "--format", "json").json()
    assert (found["suspects"], found["commit"]) == (["2.39.0"], row["commit"])


def test_a_torch_for_another_kind_of_device_is_not_taken(monkeypatch):
    monkeypatch.setattr(torch_builds, "kind_in", lambda _: "ROCm")
    listed = ["2.10.0", "2.10.0+cu128", "2.10.0+rocm7.0", "2.9.0", "2.9.0+cpu"]
    assert torch_builds.choose_build("2.10.0", listed) == "2.10.0+rocm7.0"
    with pytest.raises(JobError, match=r"a ROCm build.*kinds: 2\.9\.0, 2\.9\.0\+cpu"):
        torch_builds.choose_build("2.9.0", listed)


@pytest.mark.parametrize(
    ("texts", "backends", "title"),
    [
        (["3.9"], [], "IREE 3.9.0"),
        (["3.5", "triton==3.6"], ["iree"], "Triton 3.5.0"),
        (["v2.10"], ["hipblaslt"], "torch 2.10.0"),
    ],
)
def test_a_release_is_of_the_tool_that_is_named_or_selected(texts, backends, title):
    assert parse_releases(texts, backends)[0].title == title


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (("backfill", "triton=3.5", "torch=2.10"), "one tool's"),
        (("backfill", "3.5", "--backend", "triton,torch"), "Whose release"),
        (("backfill", "triton=3.1"), "3.3 or later"),
        (("backfill", "triton=3.5", "--device", "cpu"), "--target gfx942"),
        (("backfill", "torch=2.10", "--target", "gfx942"), "nothing to build"),
        (("bisect", "torch=2.9", "2.10", "2.11", *FOR_MI300), "bisected by time"),
        (("bisect", "triton=3.4", "3.5", "3.6", *FOR_MI300, "--backend", "iree"), "are Triton's"),
    ],
)
def test_bad_input_is_refused(cli, arguments, cause):
    assert cause in cli(*arguments, status=2).err


@pytest.fixture
def build_folder(tmp_path):
    """As CMake lays it out. Its compiler runs the installed one, and states no version."""
    iree = Path(find_spec("iree.compiler").origin).parents[1]
    (tool := tmp_path / "iree build/tools/iree-compile").parent.mkdir(parents=True)
    says = '[ "$1" = --version ] && echo "IREE compiler version (unknown)" && exit'
    tool.write_text(f'#!/bin/sh\n{says}\nexec "{iree}/compiler/_mlir_libs/iree-compile" "$@"\n')
    tool.chmod(0o755)
    (bindings := tool.parents[1] / "runtime/bindings/python").mkdir(parents=True)
    (bindings / "iree").symlink_to(iree)
    return tool.parents[1]


def versions_with(reference):
    return compiler_versions("iree", "cpu", Toolchains({"iree": str(reference)}, print))


def test_a_build_folder_brings_its_runtime_and_goes_by_its_content(
    cli, build_folder, tmp_path, monkeypatch
):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    program = "import iree.runtime, iree._runtime_libs as own; print(own.__path__[0])"
    python = toolchains.resolve(str(build_folder)).python
    assert subprocess.check_output([python, "-c", program], text=True).startswith(str(build_folder))
    flags = "--toolchain", f"iree={build_folder}", "--commit", "ab" * 20, "--backend", "iree"
    cli("build", "--target", "cpu", "--problem", GEMM, *flags)
    (row,) = cli("results", "--format", "json").json()
    assert (row["status"], row["toolchain"]["iree-compiler"]) == ("built", "unversioned")
    assert release_of(row["toolchain"]) is None

    binary = (build_folder / "tools/iree-compile").rename(tmp_path / "compiler-before")
    assert versions_with(binary) == row["toolchain"]
    binary.write_text(f"{binary.read_text()}# Rebuilt.\n")
    assert versions_with(binary) != row["toolchain"]
    with pytest.raises(InputError, match="a build folder with tools/iree-compile"):
        toolchains.resolve(str(build_folder))


def test_a_release_that_is_asked_for_wins_over_iree_tool_path(build_folder, monkeypatch):
    monkeypatch.setenv("IREE_TOOL_PATH", str(build_folder / "tools"))
    assert release_of(versions_with("default")) is None
    assert str(release_of(versions_with(IREE))) == IREE
