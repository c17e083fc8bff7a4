"""What `make install` ends up with. For torch, pip is replaced: its ROCm index is far away."""

import importlib.util
import subprocess
import sys
import tomllib
import venv
from pathlib import Path

import pytest

from kernwatch.runner import toolchains

SCRIPT = Path(__file__).resolve().parents[1] / "scripts/install.py"
ROCM, CUDA, CPU = "2.9.1+rocm6.4", "2.10.0+cu128", "2.8.0+cpu"


def environment_with(folder, torch):
    venv.create(folder, symlinks=True)
    (folder / "bin/pip").touch()
    (packages,) = folder.glob("lib/*/site-packages")
    if torch:
        files = {
            "torch/__init__.py": "",
            "torch/version.py": f"hip = {'rocm' in torch}\ncuda = {'+cu' in torch}",
            "torch-0.dist-info/METADATA": f"Name: torch\nVersion: {torch}",
        }
        for name, text in files.items():
            (packages / name).parent.mkdir(exist_ok=True)
            (packages / name).write_text(text)
    return packages


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Gives pip's torch requests, and the torch that the environment could import without them."""
    spec = importlib.util.spec_from_file_location("install", SCRIPT)
    script = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(script)
    requests = []

    def pip(python, *arguments):
        if "--constraint" in arguments:
            arguments = Path(arguments[arguments.index("--constraint") + 1]).read_text().split()
        requests.extend(word for word in arguments if word.startswith("torch=="))

    def run(amd, users=None, own=None):
        packages = environment_with(tmp_path / "user", users)
        environment_with(tmp_path / "own", own)
        monkeypatch.setattr(script, "pip", pip)
        monkeypatch.setenv("ROCM_PATH", str(tmp_path / "rocm"))
        monkeypatch.setattr(script, "AMD_DRIVER", tmp_path if amd else tmp_path / "absent")
        monkeypatch.setattr(sys, "executable", str(tmp_path / "user/bin/python"))
        monkeypatch.setattr(script.site, "getsitepackages", lambda: [str(packages)])
        script.install(tmp_path / "own")
        found = script.find_torch(tmp_path / "own/bin/python")
        return set(requests), found and found.version

    return run


@pytest.mark.parametrize(
    ("amd", "users", "own", "kept"),
    [(True, ROCM, None, ROCM), (False, CUDA, None, CUDA), (True, CUDA, ROCM, ROCM)],
)
def test_a_gpu_torch_is_kept(install, amd, users, own, kept):
    assert install(amd, users, own) == ({f"torch=={kept}"}, kept)


@pytest.mark.parametrize("users", [None, CUDA, CPU])
def test_an_amd_host_gets_a_rocm_torch(install, users):
    assert install(True, users) == ({"torch==2.13.0+rocm7.2"}, None)


def test_any_other_host_gets_the_tested_torch(install):
    assert install(False, CPU) == ({"torch==2.13.0"}, None)


def test_a_cuda_torch_on_an_amd_host_is_reported_and_not_replaced(install):
    with pytest.raises(SystemExit, match="has a CUDA torch"):
        install(True, own=CUDA)


@pytest.mark.parametrize("whose", ["users", "own"])
def test_a_gpu_torch_that_is_too_old_is_reported_and_not_replaced(install, whose):
    with pytest.raises(SystemExit, match=r"has torch 2\.8\.0\+rocm6\.4, and kernwatch needs 2\.9"):
        install(True, **{whose: "2.8.0+rocm6.4"})


# Like setuptools, it writes into the folder that it builds.
BUILD_BACKEND = """
import zipfile
def build_wheel(folder, config_settings=None, metadata_directory=None):
    open("amdsmi.egg-info", "w").close()
    name = "amdsmi-1-py3-none-any.whl"
    with zipfile.ZipFile(f"{folder}/{name}", "w") as wheel:
        wheel.write("amdsmi.py")
        facts = "Metadata-Version: 2.1\\nName: amdsmi\\nVersion: 1"
        wheel.writestr("amdsmi-1.dist-info/METADATA", facts)
        wheel.writestr("amdsmi-1.dist-info/WHEEL", "Wheel-Version: 1.0\\nRoot-Is-Purelib: true")
        wheel.writestr("amdsmi-1.dist-info/RECORD", "")
    return name
"""


@pytest.mark.parametrize(
    ("changes", "said"),
    [
        ({}, "Installed amdsmi"),
        ({"backend.py": "raise OSError"}, "Cannot install amdsmi"),
        ({"amdsmi.py": "raise KeyError('libamd_smi.so')"}, "does not load"),
    ],
)
def test_amdsmi_comes_from_a_copy_of_rocms_folder(
    install, tmp_path, monkeypatch, capsys, changes, said
):
    source = tmp_path / "rocm/share/amd_smi"
    source.mkdir(parents=True)
    project = '[build-system]\nrequires = []\nbuild-backend = "backend"\nbackend-path = ["."]'
    files = {"pyproject.toml": project, "backend.py": BUILD_BACKEND, "amdsmi.py": ""} | changes
    for name, text in files.items():
        (source / name).write_text(text)
    (tmp_path / "pip").symlink_to(Path(importlib.util.find_spec("pip").origin).parent)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    install(True, own=ROCM)
    assert said in capsys.readouterr().out
    assert bool(list(tmp_path.glob("own/lib/*/site-packages/amdsmi.py"))) == (not changes)
    assert {file.name for file in source.iterdir()} == set(files)


def test_the_commands_work_with_the_oldest_typer_allowed(db):
    project = tomllib.loads((SCRIPT.parents[1] / "pyproject.toml").read_text())["project"]
    (oldest,) = (r.replace(">=", "==") for r in project["dependencies"] if r.startswith("typer"))
    name = oldest.replace("==", "-")
    toolchains.find(name) or toolchains.create(name, [oldest])
    python = toolchains.resolve(name).python

    def run(*arguments):
        return subprocess.check_output([python, *arguments], text=True)

    assert run("-c", "import typer; print(typer.__version__)").startswith(oldest.split("==")[1])
    assert "--fail-on-regression" in run("-m", "kernwatch", "compare", "--help")
    assert run("-m", "kernwatch", "runs", "--format", "json").strip() == "[]"
