import pytest

from kernwatch.model.device import Card
from kernwatch.runner.measure.host import mask_for

ROCR, HIP, CUDA = (f"{name}_VISIBLE_DEVICES" for name in ("ROCR", "HIP", "CUDA"))


@pytest.mark.parametrize(
    ("given", "entry"),
    [
        ({}, "2"),
        ({ROCR: "4,5,6,7"}, "2"),
        ({ROCR: "4,5,6,7", HIP: "3,1,0"}, "0"),
        ({CUDA: "7,6,5"}, "5"),
        ({HIP: "1,1,3,6", CUDA: "7,6,5"}, "6"),
        ({HIP: "GPU-aa,GPU-bb,GPU-cc"}, "GPU-cc"),
    ],
)
def test_an_amd_worker_sees_its_card_within_the_users_masks(given, entry):
    assert mask_for(Card("MI300X", "gfx942", index=2), given) == {HIP: entry, CUDA: entry}


def test_nvidia_reads_only_its_own_mask_and_a_cpu_none():
    given = {HIP: "1,2", CUDA: "5,MIG-aa"}
    assert mask_for(Card("H200", "sm_90", index=1), given) == {CUDA: "MIG-aa"}
    assert mask_for(Card("Xeon", "cpu"), given) == {}
