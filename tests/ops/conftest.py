"""Installs plug-ins for one test, in this process and its children."""

import os
import sys
from pathlib import Path

import pytest

from kernwatch.backends.registry import backend_classes
from kernwatch.ops import registry

EXAMPLE = Path(__file__).parents[1] / "plugins/example"


def forget_plugins():
    for cached in (backend_classes, registry._plugins, registry._load, registry.parse_problem):
        cached.cache_clear()


@pytest.fixture
def install(monkeypatch):
    def add(folder):
        monkeypatch.syspath_prepend(folder)
        monkeypatch.setenv("PYTHONPATH", str(folder), prepend=os.pathsep)
        forget_plugins()

    yield add
    forget_plugins()


@pytest.fixture
def example(install):
    install(EXAMPLE)


@pytest.fixture
def install_op(install, tmp_path):
    """Call it with pairs of texts to replace in the example, and the names of its softmax."""

    def add(*changes, names=("softmax",)):
        text = (EXAMPLE / "example_ops.py").read_text()
        for old, new in changes:
            assert old in text
            text = text.replace(old, new, 1)
        metadata = tmp_path / "site/edited-1.0.dist-info"
        metadata.mkdir(parents=True)
        (metadata / "METADATA").write_text("Name: edited\nVersion: 1.0\n")
        points = "".join(f"{name} = edited_ops:Softmax\n" for name in names)
        (metadata / "entry_points.txt").write_text(f"[kernwatch.ops]\n{points}")
        (tmp_path / "site/edited_ops.py").write_text(text)
        install(tmp_path / "site")

    yield add
    sys.modules.pop("edited_ops", None)
