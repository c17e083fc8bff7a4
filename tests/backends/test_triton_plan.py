"""What the Triton backend decides before compiling. None of this needs Triton."""

import re
import tomllib

import pytest

from kernwatch import paths
from kernwatch.backends import Kernel, Unsupported
from kernwatch.backends.triton.plan import TritonPlan
from kernwatch.backends.triton.planners import make_plan
from kernwatch.model.dtypes import DTYPES, DType
from kernwatch.model.kernel import parse_variant, variant_name
from kernwatch.ops import Gemm, make_problem, parse_problem

GEMM = "gemm-4096x4096x4096-nt-f16-f32-f16"
ATTENTION = "attention-b2-h8x2-s1024x1024-d128x128-f16"
SWEEPS = tomllib.loads((paths.KERNELS / "variants" / "triton.toml").read_text())["sweep"]


def plan_of(problem, variant="default", target="sm_90"):
    return make_plan(Kernel(parse_problem(problem), "triton", variant), target)


def test_every_setting_reaches_the_plan():
    plan = plan_of(GEMM, "split_k=4+stages=3+tile=64x128x32+warps=2+waves_per_eu=2", "gfx942")
    product, total = plan.steps
    assert [product.constants[f"TILE_{axis}"] for axis in "MNK"] == [64, 128, 32]
    assert product.options == {"num_warps": 2, "num_stages": 3, "waves_per_eu": 2}
    assert product.programs == 4 * 64 * 32
    assert plan.tensors[total.tensors[0]] == ((1, 4, 4096, 4096), "f32")
    assert TritonPlan.from_json(plan.to_json()) == plan


@pytest.mark.parametrize(
    ("types", "target", "steps"),
    [
        ("f8E4M3FN-bf16", "sm_90", 8),
        ("f8E4M3FN-f16", "sm_90", 1),
        ("f8E4M3FN-bf16", "gfx950", 0),
        ("i8-bf16", "sm_90", 0),
    ],
)
def test_an_imprecise_fp8_sum_is_flushed_as_often_as_its_result_needs(types, target, steps):
    (step,) = plan_of(f"scaled_gemm-4096x4096x4096-row-{types}", target=target).steps
    assert (step.constants["TILE_K"], step.constants["FLUSH"]) == (128, steps)


def test_widened_mx_values_are_noted():
    plans = [
        plan_of("scaled_gemm-64x64x64-mx-f4E2M1FN-bf16", target=t) for t in ("sm_90", "gfx950")
    ]
    emulated, native = (TritonPlan.from_json(plan.to_json()).note for plan in plans)
    assert ("widens the values to bf16" in emulated, native) == (True, None)


def test_the_default_splits_a_long_thin_sum_but_a_named_tile_does_not():
    thin = "gemm-2x1280x8192-nt-f16-f32-f16"
    assert len(plan_of(thin).steps) == 2
    assert len(plan_of(thin, "tile=16x64x64").steps) == 1
    assert len(plan_of(GEMM).steps) == 1


def test_decoding_takes_a_group_of_heads_as_one_tile_and_splits_the_keys():
    step, merge = plan_of("attention-b3-h32x8-s1x4096-d128x128-causal-f16").steps
    assert (step.programs, step.constants["SEQ_Q"]) == (3 * 8 * step.constants["SLICES"], 4)
    assert merge.programs == 3 * 32


@pytest.mark.parametrize(
    ("problem", "wide"),
    [
        (GEMM, False),
        ("gemm-65536x16x32768-nt-f16-f32-f16", True),
        ("gemm-b128-4096x4096x16-nn-f16-f32-f16", True),
        ("attention-b256-h16x16-s4096x128-d128x128-f16", True),
    ],
)
def test_huge_tensors_get_64_bit_offsets(problem, wide):
    assert plan_of(problem).steps[0].constants["WIDE"] is wide


@pytest.mark.parametrize(
    ("problem", "variant", "target", "reason"),
    [
        (GEMM, "tile=128x128", "sm_90", "tile must be MxNxK"),
        (GEMM, "tile=96x128x64", "sm_90", "power of two from 16 to 512"),
        (GEMM, "tile=512x512x16+warps=4", "sm_90", "use more warps"),
        (GEMM, "stages=0", "gfx942", "stages must be a whole number from 1 to 10, not 0"),
        (GEMM, "warps=3", "sm_90", "warps must be a power of two"),
        (GEMM, "warps=many", "sm_90", "not many"),
        (GEMM, "waves_per_eu=2", "sm_90", "AMD targets only"),
        (GEMM, "flags=-O3", "sm_90", "no setting flags"),
        (GEMM, "default", "cpu", "GPUs only"),
        ("gemm-64x64x64-nt-f16-f32-f16", "split_k=4", "sm_90", "too short for 4 slices"),
        (
            "gemm-64x64x64-nt-i8-i32-i8",
            "tile=64x64x16",
            "sm_90",
            "at least 32 for types of under 16",
        ),
        ("gemm-64x64x64-nt-f8E4M3FNUZ-f32-f16", "default", "gfx90a", "no fp8"),
        ("gemm-b2000000000-1x1x1-nt-f16-f32-f16", "default", "gfx942", "too many for one launch"),
        (ATTENTION, "tile=64x64x64", "sm_90", "tile must be MxN,"),
        (ATTENTION, "split_k=32", "sm_90", "too short for 32 slices"),
        ("attention-b1-h1x1-s64x64-d512x64-f16", "default", "sm_90", "head sizes up to 256"),
    ],
)
def test_what_cannot_be_expressed_says_why(problem, variant, target, reason):
    with pytest.raises(Unsupported, match=re.escape(reason)):
        plan_of(problem, variant, target)


@pytest.mark.parametrize("sweep", SWEEPS, ids=lambda sweep: sweep["op"])
def test_sweeps_hold_distinct_variants_under_their_one_name(sweep):
    sizes = dict.fromkeys(("m", "n", "k", "seq_q", "seq_kv", "tokens", "model_dim"), 4096)
    sizes |= {"head_dim_qk": 128, "page_size": 16, "inter_dim": 4096, "experts": 8, "topk": 2}
    dtypes = sweep.get("dtypes", ["i8" if sweep["op"] == "scaled_gemm" else "f16"])
    problem = make_problem(sweep["op"], sizes | {"dtype": dtypes[0]})
    target = {"amd": "gfx942", "nvidia": "sm_90"}[sweep.get("vendors", ["amd"])[0]]
    names = sweep["variants"]
    assert [variant_name(parse_variant(name)) for name in names] == names
    assert len({plan_of(problem.id, name, target).to_json() for name in names}) == len(names)


def test_a_type_that_triton_has_no_name_for_is_unsupported(monkeypatch):
    monkeypatch.setitem(DTYPES, "f64", DType(64, "float64", 2**-53))
    with pytest.raises(Unsupported, match="triton has no f64"):
        make_plan(Kernel(Gemm(m=64, n=64, k=64, dtype="f64"), "triton"), "gfx942")
