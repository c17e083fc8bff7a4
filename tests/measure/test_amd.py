import os
from types import SimpleNamespace

import pytest
import torch

from kernwatch.backends import hip_library
from kernwatch.backends.iree import device as iree_device
from kernwatch.backends.registry import get_backend
from kernwatch.errors import InputError, JobError
from kernwatch.model.device import listed_peaks, missing_type
from kernwatch.runner.measure import cards, gpus, host, nvidia
from kernwatch.runner.measure.gpus import MachineSurvey

GIB = 1 << 30
GENERIC = "AMD Radeon Graphics"


@pytest.fixture(autouse=True)
def survey_here(monkeypatch):
    """The fakes live in this process, so the survey must too."""
    monkeypatch.setattr(
        cards, "_survey", lambda _, name, *given: getattr(MachineSurvey(), name)(*given)
    )
    for mask in host.MASKS:
        monkeypatch.delenv(mask, raising=False)


@pytest.mark.parametrize(
    ("properties", "device"),
    [
        ({}, "MI300X"),
        ({"name": "MI300X-O"}, "MI300X"),
        ({"name": GENERIC}, "MI300X"),
        ({"name": GENERIC, "total_memory": 256 * GIB}, "MI325X"),
        ({"name": GENERIC, "multi_processor_count": 228, "total_memory": 96 * GIB}, "MI300A"),
        ({"name": "AMD Instinct MI308X OAM", "multi_processor_count": 80}, "MI308X"),
        ({"multi_processor_count": 80}, "MI308X"),
        ({"multi_processor_count": 38, "total_memory": 24 * GIB}, "MI300X 38/304CU"),
        (
            {"name": GENERIC, "multi_processor_count": 38, "total_memory": 32 * GIB},
            "MI325X 38/304CU",
        ),
        (
            {
                "name": "AMD Instinct MI250X/MI250",
                "gcnArchName": "gfx90a",
                "multi_processor_count": 110,
            },
            "MI250X",
        ),
        (
            {
                "name": "AMD Instinct MI250X/MI250",
                "gcnArchName": "gfx90a",
                "multi_processor_count": 104,
            },
            "MI250",
        ),
        (
            {"name": GENERIC, "gcnArchName": "gfx1100", "multi_processor_count": 48},
            "Radeon Graphics gfx1100 48CU",
        ),
    ],
)
def test_a_card_is_named_for_its_product(rocm, properties, device):
    rocm(properties)
    assert cards.choose_cards(None, None)[0].device == device


def test_the_arch_loses_its_suffixes_and_the_flush_is_not_sized_by_l2(rocm):
    rocm({})
    (card,) = gpus.list_gpus()
    assert (card.target, card.llc_bytes, card.torch_device) == ("gfx942", 256 << 20, "cuda:0")


def test_a_partition_is_another_device_with_its_share_of_the_peak(rocm, root):
    rocm({"multi_processor_count": 38, "total_memory": 24 * GIB})
    root("sys/bus/pci/devices/0000:c0:00.0/current_compute_partition", "CPX\n")
    root("sys/bus/pci/devices/0000:c0:00.0/current_memory_partition", "NPS4\n")
    (card,) = gpus.list_gpus()
    assert card.device == "MI300X CPX/NPS4 38/304CU"
    assert {p.dtype: p.tflops for p in listed_peaks(card.device)}["f16"] == 1307.4 / 8


def test_the_memory_mode_alone_makes_another_device_with_the_whole_peak(rocm, amdsmi):
    rocm({})
    amdsmi("0000:c0:00.0", gpu_compute_partition="N/A", gpu_memory_partition="NPS4")
    assert gpus.list_gpus()[0].device == "MI300X SPX/NPS4"
    assert listed_peaks("MI300X SPX/NPS4") == listed_peaks("MI300X")


def test_telemetry_goes_by_pci_address_and_survives_gaps(rocm, amdsmi):
    rocm({}, {})
    amdsmi(
        "0000:c1:00.0",
        clock_info={("gfx",): {"clk": 1900, "max_clk": "N/A"}},
        temp_metric={("hotspot", "current"): 61},
        power_info={"current_socket_power": "N/A"},
        power_cap_info={"power_cap": 750_000_000},
        gpu_process_list=[
            {"pid": os.getpid(), "memory_usage": {"vram_mem": GIB}},
            {"pid": -1, "memory_usage": {"vram_mem": GIB}},
            {"pid": -2, "memory_usage": {"vram_mem": "N/A"}},
            {"pid": -3, "memory_usage": {"vram_mem": 0}},
        ],
    )
    first, second = map(gpus.telemetry, gpus.list_gpus())
    assert set(first.values()) == {None}
    assert {key: value for key, value in second.items() if value is not None} == {
        "clock_mhz": 1900,
        "temperature_c": 61,
        "power_cap_w": 750,
        "other_processes": 2,
    }


def test_gpus_are_chosen_by_ordinal_and_no_mask_is_set(rocm):
    rocm(*[{}] * 8)
    assert [card.uuid for card in cards.choose_cards("gpu", "3-5,7")] == [
        "card-3",
        "card-4",
        "card-5",
        "card-7",
    ]
    assert not set(host.MASKS) & set(os.environ)
    with pytest.raises(InputError, match="no GPU 8"):
        cards.choose_cards(None, "8")


def test_unlike_cards_do_not_share_a_run(rocm):
    rocm({}, {"name": "AMD Instinct MI325X"})
    with pytest.raises(InputError, match="GPU 1 is MI325X"):
        cards.choose_cards(None, "0-1")


def test_masks_that_leave_no_gpu_are_named(rocm, monkeypatch):
    rocm()
    monkeypatch.setenv("ROCR_VISIBLE_DEVICES", "3")
    monkeypatch.setenv("HIP_VISIBLE_DEVICES", "3")
    with pytest.raises(JobError, match="ROCR_VISIBLE_DEVICES='3' and HIP_VISIBLE_DEVICES='3'"):
        cards.choose_cards(None, None)


def test_a_gpu_that_torch_cannot_use_is_an_error_and_not_a_cpu_run(rocm, monkeypatch):
    rocm()
    monkeypatch.setattr(torch.version, "hip", None)
    with pytest.raises(JobError, match=r"AMD GPU \(/dev/kfd\).*not a ROCm build.*--device cpu"):
        cards.choose_cards(None, None)
    assert cards.choose_cards("cpu", None)[0].target == "cpu"


def test_a_card_without_its_driver_is_noticed(root, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    root("sys/bus/pci/devices/0000:17:00.0/vendor", "0x10de")
    root("sys/bus/pci/devices/0000:17:00.0/class", "0x030200")
    with pytest.raises(JobError, match="/dev/nvidiactl is missing"):
        cards.choose_cards(None, None)


@pytest.mark.parametrize(
    ("reported", "device"),
    [
        ("NVIDIA H100 80GB HBM3", "H100-SXM"),
        ("NVIDIA H200", "H200"),
        ("NVIDIA H100 NVL", "H100 NVL"),
    ],
)
def test_nvidia_names(reported, device):
    properties = SimpleNamespace(
        name=reported,
        major=9,
        minor=0,
        uuid="u",
        multi_processor_count=1,
        total_memory=1,
        L2_cache_size=1,
    )
    assert nvidia.identify(properties, 0, "").device == device


@pytest.mark.parametrize(
    ("target", "has"),
    [
        ("gfx942", ["f8E4M3FNUZ"]),
        ("gfx950", ["f8E4M3FN"]),
        ("sm_90", ["f8E4M3FN"]),
        ("gfx90a", []),
        ("sm_80", []),
    ],
)
def test_each_target_has_one_fp8_family(target, has):
    assert [t for t in ("f8E4M3FNUZ", "f8E4M3FN") if not missing_type(t, target)] == has


def test_rocblas_may_not_forward_to_hipblaslt():
    variables = get_backend("rocblas").environment("gfx942")
    assert variables["ROCBLAS_USE_HIPBLASLT"] == variables["PYTORCH_TUNABLEOP_ENABLED"] == "0"
    assert variables["DISABLE_ADDMM_CUDA_LT"] == variables["DISABLE_ADDMM_HIP_LT"] == "1"
    assert "ROCBLAS_USE_HIPBLASLT" not in get_backend("hipblaslt").environment("gfx942")


@pytest.fixture
def open_hip(rocm, tmp_path, monkeypatch):
    """Opens IREE's device on the second card, with a driver that maps `also` when it is made."""
    rocm({}, {})
    maps = tmp_path / "maps"
    maps.write_text("7f00-7f01 r-xp 0 08:01 12 /venv/torch/lib/libamdhip64.so\n")
    monkeypatch.setattr(hip_library, "_MAPS", maps)
    monkeypatch.setenv("IREE_HIP_DYLIB_PATH", "/opt/rocm/lib")

    def open_device(paths, also=""):
        def get_driver(name):
            assert (name, os.environ["IREE_HIP_DYLIB_PATH"]) == (
                "hip",
                "file:/venv/torch/lib/libamdhip64.so",
            )
            maps.write_text(maps.read_text() + also)
            listed = [{"device_id": i, "path": path} for i, path in enumerate(paths)]
            return SimpleNamespace(query_available_devices=lambda: listed, create_device=dict)

        monkeypatch.setattr(iree_device.rt, "get_driver", get_driver)
        return iree_device.open_device.__wrapped__(gpus.list_gpus()[1])[1]["device_id"]

    return open_device


def test_iree_opens_torchs_card_with_torchs_hip_library(open_hip):
    assert open_hip(["GPU-card-1", "GPU-card-0"]) == 0
    assert open_hip(["GPU-card-1", "GPU-card-1"]) == 1


def test_a_second_hip_runtime_is_refused(open_hip):
    with pytest.raises(RuntimeError, match="two HIP runtimes"):
        open_hip(
            ["GPU-card-0", "GPU-card-1"],
            "7f02-7f03 r-xp 0 08:01 13 /opt/rocm/lib/libamdhip64.so.7\n",
        )
