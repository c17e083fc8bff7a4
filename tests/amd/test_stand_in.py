"""The stand-in itself: its masks, and that its made-up times cannot pass for a card's."""

import tomllib
from pathlib import Path

import pytest

from kernwatch.model.device import listed_peaks

CHECKOUT = Path(__file__).parents[2]
LIST_CARDS = """
import ctypes, os
hip = ctypes.CDLL(os.environ["STAND_IN_LIBRARY"])
count, uuid = ctypes.c_int(), (ctypes.c_char * 16)()
hip.hipGetDeviceCount(ctypes.byref(count))
for ordinal in range(count.value):
    hip.hipDeviceGetUuid(uuid, ordinal)
    print(end=uuid[-1].decode())
"""


@pytest.mark.parametrize(
    ("masks", "cards"),
    [
        ({}, "01234567"),
        ({"ROCR": "6,GPU-57a2d12000000002,4", "HIP": "2,1"}, "42"),
        ({"ROCR": "3", "HIP": "3"}, ""),
        ({"HIP": "1", "CUDA": "2"}, "1"),
        ({"HIP": "", "CUDA": "2"}, ""),
        ({"CUDA": "5,5,1,9,2"}, "51"),
    ],
)
def test_masks_apply_as_on_rocm(machine, masks, cards):
    variables = {f"{name}_VISIBLE_DEVICES": mask for name, mask in masks.items()}
    assert machine.python("-c", LIST_CARDS, **variables).stdout == cards


def test_left_alone_iree_reaches_for_every_visible_card(machine):
    program = (
        "import torch; from kernwatch.runner.measure.gpus import list_gpus;"
        "from kernwatch.backends.iree.device import open_device; open_device(list_gpus()[3])"
    )
    machine.python("-c", program)
    assert [(peer.card, peer.detail) for peer in machine.logged("peer")] == [
        (3, other) for other in "0124567"
    ]


def test_its_cards_are_no_product(machine):
    program = "from kernwatch.runner.measure.gpus import *"
    program += "; print(*{card.device for card in list_gpus()})"
    device = machine.python("-c", program).stdout.strip()
    assert device == "Stand-in gfx942 7CU"
    assert not listed_peaks(device)


@pytest.mark.parametrize("missing", ["KERNWATCH_DB", "PYTEST_CURRENT_TEST"])
def test_it_does_not_start_outside_a_test(machine, missing):
    machine.kernwatch("--help")
    del machine.environment[missing]
    assert "made up" in machine.kernwatch("--help", status=1).stderr


def test_it_does_not_start_on_another_store(machine, tmp_path_factory):
    store = tmp_path_factory.mktemp("user") / "store.duckdb"
    arguments = "collect", "--device", "gpu", "--problem", "gemm-64x32x48-nt-f32-f32-f32"
    assert "made up" in machine.kernwatch(*arguments, KERNWATCH_DB=store, status=1).stderr
    assert not list(store.parent.iterdir())


def test_it_is_in_no_wheel():
    project = tomllib.loads((CHECKOUT / "pyproject.toml").read_text())
    wheel = project["tool"]["hatch"]["build"]["targets"]["wheel"]
    stand_in = Path(__file__).with_name("stand_in")
    for path in (*wheel["only-include"], *wheel["force-include"]):
        assert not stand_in.is_relative_to(CHECKOUT / path)
        assert not (CHECKOUT / path).is_relative_to(stand_in)
