"""Occupancy, against the figure that LLVM gives for the same kernel."""

import json
import re
import subprocess
import sys
from itertools import product
from pathlib import Path

import pytest

from kernwatch.alerts.wording import explain
from kernwatch.analysis.differences import fault_of
from kernwatch.backends import Kernel
from kernwatch.backends.assembly import amd_stats
from kernwatch.backends.iree import IreeBackend
from kernwatch.model.occupancy import LDS_GRANULARITY, RDNA_LIMITS, occupancy
from kernwatch.ops import parse_problem
from kernwatch.runner.toolchains import Toolchains

GEMM = Kernel(parse_problem("gemm-256x256x256-nt-f16-f32-f32"), "iree")


def cases():
    """A workgroup has a wave on each SIMD and whole blocks of LDS: LLVM rounds other cases up."""
    for target, block in LDS_GRANULARITY.items():
        modes = product((32, 64), (2, 4)) if target in RDNA_LIMITS else [(64, 4)]
        for wave, simds in modes:
            features = f"+wavefrontsize{wave}{',+cumode' * (simds == 2)}"
            for vgprs, blocks in [*product((8, 49, 65, 97, 121, 256), [1]), (8, 9), (97, 43)]:
                yield target, features, vgprs, blocks * block, wave * simds


def test_each_target_and_mode_agrees_with_llvm():
    python = Toolchains({}, print).ensure("triton").python
    command = [python, Path(__file__).with_name("llvm_occupancy.py")]
    done = subprocess.run(command, input=json.dumps([*cases()]), capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    limits = set()
    for case, listing in zip(cases(), json.loads(done.stdout), strict=True):
        stats = amd_stats(listing, case[0], {})
        assert stats["occupancy"] == int(re.search(r"; Occupancy: (\d+)", listing)[1]), case
        limits.add(stats["occupancy_limit"])
    assert limits == {"registers", "lds", "hardware"}


@pytest.mark.parametrize("target", ["gfx1100", "gfx1201"])
def test_an_iree_build_agrees_with_llvm(target, tmp_path):
    source = IreeBackend().source(GEMM, target)
    command = [Path(sys.executable).with_name("iree-compile"), "-", *source.flags, "-o=module"]
    command += ["--pass-remarks-analysis=kernel-resource-usage"]
    command += ["--iree-hal-dump-executable-intermediates-to=."]
    done = subprocess.run(command, input=source.text, cwd=tmp_path, capture_output=True, text=True)
    (listing,) = tmp_path.glob("*.rocmasm")
    stats = amd_stats(listing.read_text(), target, {})
    assert stats["occupancy"] == int(re.search(r"\[waves/SIMD\]: (\d+)", done.stderr)[1])


def test_rdna_allocates_lds_in_blocks_of_1024():
    assert occupancy("gfx1100", 32, 42 * 1024, 128, 32) == (3, "lds")
    assert occupancy("gfx1100", 32, 42 * 1024 + 4, 128, 32) == (2, "lds")


def test_a_stored_result_without_occupancy_is_no_better_and_no_worse():
    stored = {"dispatches": 1, "vgprs": 256, "lds_bytes": 65536, "threads": 128}
    now = stored | {"occupancy": 2, "occupancy_limit": "lds", "lds_granularity": 1024}
    for sides in ((stored, now), (now, stored)):
        assert fault_of(*sides) is None
        assert "occupancy" not in explain(*sides)


@pytest.mark.parametrize(("target", "fault"), [("gfx1100", "occupancy"), ("gfx942", None)])
def test_fewer_waves_count_where_the_launch_fills_the_targets_card(target, fault):
    launch = {"workgroups": 256, "threads": 128, "lds_granularity": LDS_GRANULARITY[target]}
    assert fault_of(launch | {"occupancy": 8}, launch | {"occupancy": 2}) == fault
