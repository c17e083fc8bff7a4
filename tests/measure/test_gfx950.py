"""MI350X and MI355X: their names from what a fake driver reports, their peaks, and real builds."""

import pytest

from kernwatch.backends import Kernel, Unsupported
from kernwatch.backends.iree import IreeBackend
from kernwatch.model.device import listed_devices, listed_peaks
from kernwatch.ops import parse_problem
from kernwatch.runner.measure import gpus

GFX950 = {
    "name": "AMD Radeon Graphics",
    "gcnArchName": "gfx950:sramecc+:xnack-",
    "multi_processor_count": 256,
    "total_memory": 288 << 30,
}
SYSFS = "sys/bus/pci/devices/0000:c0:00.0"


def tflops(device):
    return {peak.dtype: peak.tflops for peak in listed_peaks(device)}


@pytest.mark.parametrize(
    ("properties", "pci_id", "device"),
    [
        ({"name": "AMD Instinct MI355X"}, "", "MI355X"),
        ({"name": "AMD Instinct MI350X VF"}, "", "MI350X"),
        ({"name": "AMD Instinct MI355 OAM"}, "", "MI355X"),
        ({}, "0x75a3", "MI355X"),
        ({}, "0x75b0", "MI350X"),
        # The two have the same compute units and memory.
        ({}, "", "Radeon Graphics gfx950 256CU"),
        ({"name": "AMD Instinct MI350P", "multi_processor_count": 128}, "", "MI350P gfx950 128CU"),
    ],
)
def test_a_card_is_named_for_its_product(rocm, root, properties, pci_id, device):
    rocm(GFX950 | properties)
    root(f"{SYSFS}/device", f"{pci_id}\n")
    (card,) = gpus.list_gpus()
    assert (card.device, card.target, card.llc_bytes) == (device, "gfx950", 256 << 20)


def test_a_partition_has_its_share_of_the_fp4_peak(rocm, root):
    rocm(GFX950 | {"multi_processor_count": 32, "total_memory": 36 << 30})
    root(f"{SYSFS}/device", "0x75a0\n")
    root(f"{SYSFS}/current_compute_partition", "CPX\n")
    root(f"{SYSFS}/current_memory_partition", "NPS2\n")
    (card,) = gpus.list_gpus()
    assert card.device == "MI350X CPX/NPS2 32/256CU"
    assert tflops(card.device)["f4E2M1FN"] == pytest.approx(9200 / 8, rel=0.01)


def test_e5m2_has_the_peak_of_e4m3_on_every_device():
    for peaks in map(tflops, listed_devices()):
        assert peaks.get("f8E5M2") == peaks.get("f8E4M3FN")
        assert peaks.get("f8E5M2FNUZ") == peaks.get("f8E4M3FNUZ")
    assert "f8E5M2" in tflops("MI355X") and "f8E5M2FNUZ" in tflops("MI300X")


def test_a_tile_may_use_the_larger_lds(tmp_path):
    iree = IreeBackend()
    kernel = Kernel(parse_problem("gemm-512x512x512-nt-f16-f32-f16"), "iree", "tile=256x128x128")
    with pytest.raises(Unsupported, match="allows 65,536"):
        iree.source(kernel, "gfx942")
    stats = iree.compile(kernel, iree.source(kernel, "gfx950"), "gfx950", tmp_path).stats
    assert 64 << 10 < stats["lds_bytes"] <= 160 << 10
    assert stats["matrix_kind"] == "v_mfma_f32_16x16x32_f16"
