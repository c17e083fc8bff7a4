"""Grouped GEMM and MoE: their routing, their counts, their checks both ways, torch and IREE."""

from collections import Counter

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional

from checks import HOPPER, fault_of, iree_fault, iree_statistics, torch_fault
from kernwatch.errors import InputError
from kernwatch.ops import Unsupported, make_problem, parse_problem
from kernwatch.ops.routing import ROUTINGS, expert_loads, most_tiles
from kernwatch.runner.measure import host

GROUPED = "grouped_gemm-e6-100x48x256-skewed-bf16"
MOE = "moe-e16top8-40x128x64-skewed-bf16"


def expert_of_row(ends):
    return torch.bucketize(torch.arange(int(ends[-1])), ends, right=True)


@given(st.integers(1, 60), st.integers(1, 9), st.integers(0, 20), st.sampled_from(ROUTINGS))
def test_each_token_goes_to_topk_different_experts(tokens, topk, spare, routing):
    routing = routing if spare else "even"
    sizes = {"tokens": tokens, "topk": topk, "experts": topk + spare, "routing": routing}
    problem = make_problem("moe", sizes | {"model_dim": 1, "inter_dim": 1})
    *_, weights, ends, token_of_row, rows_of_token = problem.make_inputs("cpu", seed=tokens)
    assert sorted(rows_of_token.flatten().tolist()) == list(range(tokens * topk))
    assert token_of_row[rows_of_token].tolist() == [[token] * topk for token in range(tokens)]
    experts = expert_of_row(ends)[rows_of_token]
    assert all(len(set(own)) == topk for own in experts.tolist())
    loads = sorted(Counter(experts.flatten().tolist()).values(), reverse=True)
    assert loads == [load for load in problem.loads if load]
    assert weights.min() >= 0.5 / topk
    assert sum(-(-load // 16) for load in loads) <= most_tiles(tokens * topk, topk + spare, 16)


def test_loads_follow_from_the_problem_and_only_their_order_from_the_seed():
    assert expert_loads("even", 10, 4, 10) == (3, 3, 2, 2)
    assert expert_loads("skewed", 1100, 4, 1100) == (601, 300, 199, 0)
    assert expert_loads("skewed", 1100, 4, 550) == (550, 331, 219, 0)
    problem = parse_problem(GROUPED)
    one, other = (
        problem.make_inputs("cpu", seed)[2].diff(prepend=torch.zeros(1)) for seed in (1, 2)
    )
    assert one.tolist() != other.tolist()
    assert sorted(one.tolist()) == sorted(other.tolist()) == sorted(problem.loads)


@pytest.mark.parametrize(
    ("problem", "flops", "size"),
    [
        ("grouped_gemm-e4-10x6x8-even-bf16", 960, (80 + 4 * 48 + 60) * 2 + 16),
        ("grouped_gemm-e4-10x6x8-skewed-bf16", 960, (80 + 3 * 48 + 60) * 2 + 16),
        ("grouped_gemm-e64-2x6x8-even-f32", 192, (16 + 2 * 48 + 12) * 4 + 256),
        ("moe-e4top2-5x6x8-even-bf16", 2880, (60 + 4 * 144) * 2 + 16 + 3 * 40),
        ("moe-e8top2-1x6x8-even-f16-gated=0", 384, (12 + 2 * 96) * 2 + 32 + 3 * 8),
    ],
)
def test_only_routed_rows_and_their_experts_count(problem, flops, size):
    problem = parse_problem(problem)
    assert (problem.family, problem.flops, problem.bytes) == ("grouped_gemm", flops, size)


@pytest.mark.parametrize(
    ("problem", "error"),
    [
        ("moe-e2top3-5x6x8-even-bf16", r"topk \(3\) must be at most experts"),
        ("moe-e2top2-5x6x8-skewed-bf16", "leaves an expert empty"),
        ("grouped_gemm-e1-5x6x8-skewed-bf16", "leaves an expert empty"),
        ("grouped_gemm-e2000000000-5x6x8-skewed-bf16", "at most 4,096"),
        ("moe-e8top8-400000000x1x1-even-bf16", "tokens times topk"),
        ("moe-e8-top2-5x6x8-even-bf16", "Ids of moe look like moe-e4top2-"),
        ("grouped_gemm-e2-5x6x8-random-bf16", "even, skewed"),
    ],
)
def test_routing_that_cannot_be_is_refused(problem, error):
    with pytest.raises(InputError, match=error):
        parse_problem(problem)


def grouped(reroute):
    def compute(_, x, weights, ends):
        return (weights[reroute(expert_of_row(ends))].float() @ x.float()[:, :, None])[:, :, 0]

    return compute


def moe(reroute=lambda experts: experts, reweigh=lambda weights: weights, order=1):
    """In bf16 throughout, and adding one expert at a time, which rounds the most."""

    def compute(_, x, up, down, weights, ends, __, rows_of_token):
        experts, total = reroute(expert_of_row(ends))[rows_of_token], torch.zeros_like(x)
        for own, weight in zip(experts.T, reweigh(weights).T, strict=True):
            gate, value = (up[own] @ x[:, :, None]).chunk(2, dim=1)[::order]
            result = (down[own] @ (functional.silu(gate) * value))[:, :, 0]
            total += result * weight.to(x.dtype)[:, None]
        return total

    return compute


def one_row_to_the_next_expert(experts):
    last_of_first = int((experts == experts[0]).sum()) - 1
    return experts.index_fill(0, torch.tensor(last_of_first), experts[last_of_first + 1])


def empty_expert_not_skipped(experts):
    return experts.unique(return_inverse=True)[1]


@pytest.mark.parametrize(("problem", "compute"), [(GROUPED, grouped), (MOE, moe)])
def test_a_token_sent_to_the_wrong_expert_is_caught(problem, compute):
    assert fault_of(problem, compute(lambda experts: experts)) is None
    assert "values are off" in fault_of(problem, compute(one_row_to_the_next_expert))
    assert "values are off" in fault_of(problem, compute(empty_expert_not_skipped))


@pytest.mark.parametrize(
    "compute", [moe(reweigh=lambda weights: weights.roll(1, 1)), moe(order=-1)]
)
def test_swapped_weights_or_gates_are_caught(compute):
    assert "values are off" in fault_of(MOE, compute)


def test_the_weight_of_a_tokens_only_expert_counts():
    problem = "moe-e8top1-64x64x64-even-bf16"
    assert fault_of(problem, moe()) is None
    assert "values are off" in fault_of(problem, moe(reweigh=torch.ones_like))


def test_a_result_of_zero_may_be_right():
    problem = parse_problem("moe-e1top1-1x8x1-even-f32")
    x, *others = problem.make_inputs("cpu", seed=1)
    assert problem.check([0 * x, *others], [0 * x[None]]).reason is None


@pytest.fixture
def sync_modes(monkeypatch):
    """In place of CUDA's watch for reads on the host."""
    modes = []
    monkeypatch.setattr(torch.cuda, "set_sync_debug_mode", modes.append)
    return modes


@pytest.mark.parametrize(
    "problem", [GROUPED, MOE, "moe-e4top2-9x16x24-even-f32-gated=0-activation=gelu"]
)
def test_torchs_grouped_gemm_passes(problem, sync_modes):
    assert torch_fault(problem, HOPPER) is None
    assert sync_modes == ["error", "default"]


@pytest.mark.parametrize("problem", [GROUPED, MOE])
def test_torchs_loop_over_the_experts_is_never_timed(problem, sync_modes, monkeypatch):
    def reads_on_the_host(*_):
        raise RuntimeError("called a synchronizing CUDA operation")

    with pytest.raises(Unsupported, match="only a loop over the experts"):
        torch_fault(problem, host.cpu_card())
    monkeypatch.setattr(torch, "_grouped_mm", reads_on_the_host)
    with pytest.raises(Unsupported, match="only a loop over the experts"):
        torch_fault(problem, HOPPER)
    assert sync_modes == ["error", "default"]


@pytest.mark.parametrize(
    "problem",
    [
        "grouped_gemm-e5-150x24x40-skewed-f16",
        "grouped_gemm-e16-5x8x8-even-f32",
        "moe-e6top3-17x40x24-even-bf16-gated=0-activation=gelu",
    ],
)
def test_iree_computes_it(problem, tmp_path):
    assert iree_fault(problem, tmp_path) is None


def test_iree_gives_it_matrix_instructions(tmp_path):
    statistics = iree_statistics("grouped_gemm-e8-512x256x512-skewed-bf16", "gfx942", tmp_path)
    assert statistics["matrix_kind"] == "v_mfma_f32_16x16x16_bf16"
    assert statistics["reduction_tile"] and statistics["tile"].count("x") == 2, "Not the routing's."
