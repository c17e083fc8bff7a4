"""Toolchains and the list of releases, with the real pip and wheels that hold one empty module."""

import os
import subprocess
import sys
import zipfile
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from importlib import metadata

import pytest

from fake_github import serving
from kernwatch.errors import JobError
from kernwatch.runner import toolchains
from kernwatch.runner.releases import Releases, _has_release, parse_release

ON_CODE = ("--codegen", "spills", "--target", "gfx942", "--problem", "gemm-8x8x8-nn-f32-f32-f32")
NIGHTLY = "3.2.0rc20250120"


def files_of(name, version, requires=(), build=None):
    info = f"{name}-{version}.dist-info"
    needs = "".join(f"Requires-Dist: {text}\n" for text in requires)
    return {
        f"{name}.py": f"BUILD = {build or version!r}",
        f"{info}/METADATA": f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n{needs}",
        f"{info}/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
        f"{info}/RECORD": "",
    }


def wheel(folder, name, version, **more):
    folder.mkdir(parents=True, exist_ok=True)
    with zipfile.ZipFile(path := folder / f"{name}-{version}-py3-none-any.whl", "w") as archive:
        for member, text in files_of(name, version, **more).items():
            archive.writestr(member, text)
    return path


def builds(toolchain, *modules):
    program = "; ".join(f"import {name}; print({name}.BUILD)" for name in modules)
    return subprocess.check_output([toolchain.python, "-c", program], text=True).split()


@pytest.fixture(autouse=True)
def wheels(tmp_path, monkeypatch):
    """All that pip can find."""
    for name in [name for name in os.environ if name.startswith("PIP_")]:
        monkeypatch.delenv(name)
    (folder := tmp_path / "wheels").mkdir()
    settings = {"CONFIG_FILE": os.devnull, "NO_INDEX": 1, "FIND_LINKS": folder, "RETRIES": 0}
    for name, value in (settings | {"DISABLE_PIP_VERSION_CHECK": 1}).items():
        monkeypatch.setenv(f"PIP_{name}", str(value))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return folder


@pytest.fixture
def cuda_torch(tmp_path, wheels, monkeypatch):
    """kernwatch's environment gets a torch that pins its Triton and its cuDNN, as CUDA's does."""
    packages = tmp_path / "site-packages"
    files = files_of("torch", "2.11.0", ['triton==3.6.0; sys_platform == "linux"', "cudnn==9"])
    for name, text in (files | files_of("triton", "3.6.0") | files_of("cudnn", "9")).items():
        (packages / name).parent.mkdir(parents=True, exist_ok=True)
        (packages / name).write_text(text)
    monkeypatch.syspath_prepend(packages)
    for version in ("3.5.0", "3.6.0", "3.7.0"):
        wheel(wheels, "triton", version)
    wheel(wheels, "torch", "2.11.0+another.gpu")
    wheel(wheels, "torch", "2.12.0", requires=["triton==3.7.0"])
    return packages


@pytest.mark.parametrize(
    ("requirement", "triton"), [("Triton", "3.7.0"), ("{fork}", "3.5.0"), ("kernels", "3.5.0")]
)
def test_a_toolchain_holds_another_triton(cuda_torch, wheels, tmp_path, requirement, triton):
    wheel(wheels, "kernels", "1", requires=["torch", "triton==3.5.0"])
    (fork := tmp_path / "fork").mkdir()
    (fork / "pyproject.toml").write_text(
        '[build-system]\nrequires = []\nbuild-backend = "build"\nbackend-path = ["."]'
    )
    (fork / "build.py").write_text(
        "import os, shutil\ndef build_wheel(folder, *_, **__):\n    return os.path.basename("
        f"shutil.copy('{wheels}/triton-3.5.0-py3-none-any.whl', folder))"
    )
    made = toolchains.create("old", [requirement.format(fork=fork)])
    assert builds(made, "triton", "torch") == [triton, "2.11.0"]
    assert "3.6.0" in (cuda_torch / "triton.py").read_text()


def test_a_toolchains_own_packages_win_over_pythonpath(wheels, tmp_path, monkeypatch):
    wheel(wheels, "triton", "3.5.0")
    (tmp_path / "triton.py").write_text("BUILD = 'a checkout'")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    assert builds(toolchains.create("old", ["triton==3.5.0"]), "triton") == ["3.5.0"]


def test_bindings_in_front_of_a_wheel_are_not_its_release(tmp_path):
    installed = parse_release(metadata.version("iree-base-compiler"))
    (tmp_path / "iree/compiler").mkdir(parents=True)
    assert _has_release(sys.path, installed)
    assert not _has_release([str(tmp_path), *sys.path], installed)


def test_its_triton_stays_when_kernwatchs_own_moves_on(cuda_torch):
    made = toolchains.create("same", ["triton==3.6.0"])
    (cuda_torch / "triton.py").write_text("BUILD = 'upgraded'")
    assert builds(made, "triton") == ["3.6.0"]


def test_torchs_other_pins_hold(cuda_torch, wheels):
    wheel(wheels, "cudnn", "8")
    with pytest.raises(JobError, match="pip could not install cudnn==8"):
        toolchains.create("old", ["cudnn==8"])
    assert toolchains.find("old") is None


def test_a_torch_of_its_own_pins_no_triton_and_goes_when_it_is_left_out(cuda_torch):
    made = toolchains.create("any", ["Torch==2.12.0", "triton<3.6"])
    assert builds(made, "triton", "torch") == ["3.5.0", "2.12.0"]
    toolchains.create("any", ["triton==3.5.0"])
    assert builds(made, "triton", "torch") == ["3.5.0", "2.11.0"]


def test_a_new_wheel_with_the_old_version_is_installed(cuda_torch, tmp_path):
    for build in ("base", "head"):
        path = wheel(tmp_path / build, "compiler", "1.dev0", build=build)
        assert builds(toolchains.create("pull-request", [str(path)]), "compiler") == [build]


class Pages(SimpleHTTPRequestHandler):
    def do_GET(self):
        return self.send_error(503) if "down" in self.path else super().do_GET()

    def log_message(self, *_):
        pass


@pytest.fixture
def site(tmp_path, wheels):
    """pip's own settings find two releases. /nightly/ has a nightly between them."""
    for version in ("3.1.0", "3.2.0"):
        wheel(wheels, "iree_base_compiler", version)
    wheel(tmp_path / "site/nightly", "iree_base_compiler", NIGHTLY)
    (tmp_path / "site/empty").mkdir()
    handler = partial(Pages, directory=tmp_path / "site")
    with serving(ThreadingHTTPServer(("127.0.0.1", 0), handler)) as server:
        yield f"http://me:made-up-password@127.0.0.1:{server.server_port}"


def between(*links):
    listed = Releases(links, print).between(parse_release("3.1"), parse_release("3.2"))
    return [str(release) for release in listed]


def test_a_live_link_adds_its_nightlies_beside_an_index_that_has_no_iree(site, monkeypatch):
    monkeypatch.delenv("PIP_NO_INDEX")
    monkeypatch.setenv("PIP_INDEX_URL", f"{site}/empty/")
    assert between(f"{site}/nightly/") == ["3.1.0", NIGHTLY, "3.2.0"]


@pytest.mark.parametrize(
    ("releases", "links", "cause"),
    [
        ("3.1 3.2", "{0}/nightly/ {0}/down/", "503"),
        ("3.1 3.2", "{}/empty/", "finds no iree-base-compiler"),
        ("3.1 3.2", "/no/such/folder", "no file or folder"),
        (f"3.1 {NIGHTLY} 3.2", "{}/mistyped/", "404"),
    ],
)
def test_a_dead_link_stops_a_bisection(cli, site, releases, links, cause):
    options = [f"--find-links={link}" for link in links.format(site).split()]
    done = cli("bisect", *releases.split(), *options, *ON_CODE, status=3)
    assert cause in done.err and "--find-links" in done.err
    assert "Building" not in done.err and "made-up-password" not in done.err


def test_so_does_a_dead_index(site, monkeypatch):
    monkeypatch.delenv("PIP_NO_INDEX")
    monkeypatch.setenv("PIP_INDEX_URL", f"{site}/down/")
    with pytest.raises(JobError, match=r"/down/iree-base-compiler/.*503"):
        between()


def test_a_dead_link_does_not_give_a_toolchain_the_last_release_instead(cli, site):
    arguments = "nightly", "iree-base-compiler", "--find-links", f"{site}/down/"
    assert "503" in cli("toolchain", "create", *arguments, status=3).err
    assert toolchains.find("nightly") is None


def test_a_nightly_is_no_end_without_the_link_to_its_neighbours(cli, wheels):
    wheel(wheels, "iree_base_compiler", NIGHTLY)
    assert "suspects too" in cli("bisect", "3.1", NIGHTLY, *ON_CODE, status=2).err
