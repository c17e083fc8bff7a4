"""The window, the backward pass and paged decode: parameters, counts and the output check."""

import pytest
import torch

from attention_cases import attend, check, visible
from checks import iree_fault, torch_fault
from kernwatch.errors import InputError
from kernwatch.formats.suites import suite_problems
from kernwatch.model.device import Card
from kernwatch.ops import Unsupported, attention_base, checking, make_problem, parse_problem

WINDOW = "attention-b1-h4x2-s3x8-d8x16-causal-f16-window=2"
BACKWARD = "attention_backward-b2-h4x2-s3x5-d8x16-causal-bf16"
PAGED = "paged_attention-b4-h4x2-s32-d8x16-p8-f16"
LONG_PAGED = "paged_attention-b2-h4x1-s8192-d128x128-p16-bf16"


def windowed(problem, q, k, v, more=0):
    return attend(q, k, v, visible(problem, problem.window + more))


def gradients(problem, q, k, v, _out, _lse, d_out):
    leaves = [x.double().requires_grad_() for x in (q, k, v)]
    return torch.autograd.grad(attend(*leaves, visible(problem)), leaves, d_out.double())


def fused_gradients(problem, *inputs, fault=None):
    """With P, dS and each query head's share of dK and dV rounded, as in flash attention."""

    def rounded(x):
        return x.to(inputs[0].dtype).float()

    def summed(x):
        shares = rounded(x).unflatten(1, (problem.heads_kv, -1))
        return shares[:, :, fault == "a head left out" :].sum(2)

    q, k, v, out, lse, d_out = (x.float() for x in inputs)
    k, v = (x.repeat_interleave(problem.group, 1) for x in (k, v))
    mask = visible(problem).tril(-1) if fault == "no diagonal" else visible(problem)
    weights = rounded((q @ k.mT * problem.scale - lse[..., None]).exp() * mask)
    delta = 0 if fault == "no row sum" else (d_out * out).sum(3, keepdim=True)
    d_scores = rounded(weights * (d_out @ v.mT - delta) * problem.scale)
    if fault == "a tile left out":
        d_scores[..., -32:, :32] = 0
    return d_scores @ k, summed(d_scores.mT @ q), summed(weights.mT @ d_out)


def paged(q, k, v, table, lengths, v_table=None):
    results = []
    for at, length in enumerate(lengths.tolist()):
        keys, values = (
            torch.cat([pool[page] for page in pages[at].tolist()], dim=1)[None, :, :length]
            for pool, pages in ((k, table), (v, table if v_table is None else v_table))
        )
        results.append(attend(q[None, at, :, None], keys, values)[0, :, 0])
    return torch.stack(results)


def swapped(table, one, other):
    """In the last sequence only."""
    table = table.clone()
    table[-1, [one, other]] = table[-1, [other, one]]
    return table


@pytest.mark.parametrize(
    ("problem_id", "flops", "size"),
    [
        # Each of 3 queries sees 2 keys, and 4 of the 8 keys are read.
        (WINDOW, 2 * 4 * 6 * 24, 2 * (4 * 3 * 24 + 2 * 4 * 24)),
        ("attention-b1-h1x1-s6x4-d8x8-causal-f32-window=3", 2 * (1 + 2 + 3 + 3) * 16, 4 * 160),
        # 3 + 4 + 5 pairs. Q, dQ, O and dO; K, dK, V and dV; and the log-sum-exp.
        (BACKWARD, 2 * 8 * 12 * (24 + 32), 2 * (24 * 48 + 20 * 48) + 4 * 24),
        # 32, 28, 24 and 20 keys in 4, 4, 3 and 3 pages.
        (PAGED, 2 * 4 * 104 * 24, 2 * (16 * 24 + 104 * 2 * 24) + 4 * (14 + 4)),
    ],
)
def test_flops_and_bytes_count_what_is_used(problem_id, flops, size):
    problem = parse_problem(problem_id)
    assert (problem.id, problem.flops, problem.bytes) == (problem_id, flops, size)


@pytest.mark.parametrize(
    ("problem_id", "change", "reason"),
    [
        (WINDOW, {"causal": 0}, "needs causal"),
        (WINDOW, {"window": 8}, "hides none"),
        (WINDOW, {"window": -1}, "whole number from 0"),
        (BACKWARD, {"seq_q": 6}, "at most seq_kv"),
        (BACKWARD, {"heads_kv": 3}, "multiple"),
        (BACKWARD, {"dtype": "f8E4M3FN"}, "takes f16"),
        (PAGED, {"heads_kv": 3}, "multiple"),
        (PAGED, {"page_size": 1}, "from 2"),
        (PAGED, {"batch": 2**30}, "at most"),
        (PAGED, {"dtype": "i8"}, "takes f16"),
    ],
)
def test_bad_parameters_are_refused(problem_id, change, reason):
    problem = parse_problem(problem_id)
    with pytest.raises(InputError, match=reason):
        make_problem(problem.op, problem.params | change)


def test_the_suites_ids_round_trip_and_their_problems_are_of_a_bounded_size():
    problems = [p for p in suite_problems(["training", "serving"]) if p.family == "attention"]
    assert {"attention", "attention_backward", "paged_attention"} <= {p.op for p in problems}
    for problem in problems:
        assert parse_problem(problem.id) == problem
        assert problem.flops < 300e9
        assert sum(spec.bytes for spec in (*problem.inputs, *problem.outputs)) < 3e9


@pytest.mark.parametrize("chunk", [150, 3000, checking.CHUNK])
@pytest.mark.parametrize(
    ("problem_id", "right"),
    [
        ("attention-b2-h4x2-s20x30-d8x4-causal-f32-window=7", windowed),
        ("attention-b1-h2x2-s30x20-d8x8-causal-f32-window=1", windowed),
        ("attention-b1-h2x1-s30x30-d8x8-causal-f32-window=29", windowed),
        ("attention_backward-b2-h4x2-s20x30-d8x4-causal-f32", gradients),
        ("attention_backward-b2-h2x2-s30x20-d4x8-f32", gradients),
        ("paged_attention-b5-h6x3-s30-d8x4-p4-f32", lambda _, *inputs: paged(*inputs)),
    ],
)
def test_the_reference_is_right_in_blocks_of_any_size(problem_id, right, chunk, monkeypatch):
    monkeypatch.setattr(checking, "CHUNK", chunk)
    problem = parse_problem(problem_id)
    inputs = problem.make_inputs("cpu", 1)
    outputs = checking.as_tensors(right(problem, *inputs))
    assert check(problem, inputs, outputs).error < 0.1
    for output in outputs:
        output[(-1,) * output.ndim] += 0.01
    assert check(problem, inputs, outputs).reason.startswith(f"{len(outputs)} of")


@pytest.fixture
def f16_products(monkeypatch):
    """The reference as a GPU makes it. Gives the products that it has taken in f16."""
    products = []

    def bmm(left, right, out_dtype):
        products.append((left.dtype, right.dtype))
        return left.to(out_dtype) @ right.to(out_dtype)

    monkeypatch.setattr(attention_base, "widens_products", lambda _: True)
    monkeypatch.setattr(checking, "CHUNK", 1 << 15)
    monkeypatch.setattr(torch, "bmm", bmm)
    return products


@pytest.mark.parametrize(
    ("problem_id", "in_f16", "most"),
    [
        ("attention-b1-h4x2-s512x512-d64x64-causal-f16", True, 0.2),
        ("attention-b1-h2x1-s8x131072-d16x16-f16", True, 0.2),
        ("attention-b1-h2x2-s300x600-d128x32-causal-bf16-window=77", True, 0.2),
        ("attention-b1-h4x2-s512x512-d64x64-causal-f32", False, 0.1),
        ("attention-b1-h1x1-s256x256-d64x64-f16", False, 0.1),
    ],
)
def test_a_long_reference_on_the_matrix_units_is_right(f16_products, problem_id, in_f16, most):
    problem = parse_problem(problem_id)
    inputs = problem.make_inputs("cpu", 1)
    output = windowed(problem, *inputs)
    assert check(problem, inputs, output).error < most
    assert set(f16_products) == ({(torch.half, torch.half)} if in_f16 else set())
    output[0, -1, -1, -1] += 4 * problem.tolerance * output[0, -1, -1].square().mean().sqrt()
    assert check(problem, inputs, output).reason.startswith("1 of")


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("queries", [1, 64])
def test_a_long_window_that_is_off_by_one_is_wrong(queries, seed):
    problem = parse_problem(f"attention-b1-h1x1-s{queries}x8192-d128x128-causal-bf16-window=4096")
    inputs = problem.make_inputs("cpu", seed)
    short, right, long = (
        check(problem, inputs, windowed(problem, *inputs, more)).error for more in (-1, 0, 1)
    )
    assert right < 0.3
    assert min(short, long) > 5


@pytest.mark.parametrize(
    "fault", [None, "no row sum", "no diagonal", "a head left out", "a tile left out"]
)
def test_a_fused_backward_pass_is_right_unless_it_has_a_fault(fault):
    problem = parse_problem("attention_backward-b1-h4x1-s512x512-d128x128-causal-bf16")
    inputs = problem.make_inputs("cpu", 1)
    error = check(problem, inputs, fused_gradients(problem, *inputs, fault=fault)).error
    assert error > 3 if fault else error < 0.5


@pytest.mark.parametrize(("batch", "seq_kv"), [(1, 64), (4, 128), (3, 16), (2, 1)])
def test_a_sequence_ends_inside_a_page_and_only_used_slots_hold_values(batch, seq_kv):
    problem = parse_problem(f"paged_attention-b{batch}-h1x1-s{seq_kv}-d8x8-p16-f16")
    (*_, v, table, lengths), other = (problem.make_inputs("cpu", seed) for seed in (1, 2))
    assert lengths[-1] % 16 and 0 < lengths.min() <= lengths.max() <= seq_kv
    assert torch.equal(lengths, other[4])
    assert len(table.unique()) == table.numel() < len(v)
    assert (v.abs().amax(3) < 100).sum() == lengths.sum()


def test_a_page_out_of_order_is_wrong_where_it_changes_the_result():
    problem = parse_problem(LONG_PAGED)
    q, k, v, table, lengths = inputs = problem.make_inputs("cpu", 1)
    last, only_last = problem.lengths[-1] // 16, torch.tensor([0, 1])

    def error(*changed):
        return check(problem, inputs, paged(q, k, v, *changed)).error

    assert error(swapped(table, 3, 200), lengths) < 0.3
    assert error(table, lengths, swapped(table, 3, 200)) > 2
    assert error(swapped(table, 3, last), lengths) > 100
    assert error(torch.arange(table.numel()).view_as(table), lengths) > 100
    assert error(table, lengths - only_last) > 5
    assert error(table, lengths + only_last) > 5
    assert error(table.roll(-1, 1), lengths - 16) > 5, "Its first page is skipped."


@pytest.mark.parametrize("target", ["sm_90", "gfx942"])
def test_a_gpu_gives_flash_attention_the_window(target, monkeypatch):
    def flash(q, k, v, _cum_q, _cum_k, rows, keys, *, window_size_left, window_size_right, **_):
        """As flash attention defines its window, on batch × length × heads × head size."""
        ahead = torch.arange(keys) - torch.arange(keys - rows, keys)[:, None]
        mask = (-window_size_left <= ahead) & (ahead <= window_size_right)
        return attend(*(x.transpose(1, 2) for x in (q, k, v)), mask).transpose(1, 2), None

    monkeypatch.setattr(torch.backends.cuda, "can_use_flash_attention", lambda _: True)
    monkeypatch.setattr(torch.ops.aten, "_flash_attention_forward", flash)
    for queries in (32, 8):
        problem = parse_problem(f"attention-b1-h4x2-s{queries}x32-d16x16-causal-f16-window=5")
        inputs = problem.make_inputs("cpu", 1)
        launch = problem.torch_call(inputs, Card("GPU", target))
        assert check(problem, inputs, launch.output(launch.call())).reason is None
        assert bool(launch.note) == (target == "gfx942" and queries == 8)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_torch_times_only_a_fused_backward_kernel():
    problem, card = parse_problem(BACKWARD), Card("cpu", "cpu")
    with pytest.raises(Unsupported, match="no fused attention"):
        problem.torch_call(problem.make_inputs("cpu", 1), card)
    problem = parse_problem(BACKWARD.replace("d8x16", "d8x8"))
    launch = problem.torch_call(problem.make_inputs("cpu", 1), card)
    with torch.profiler.profile() as profile:
        launch.call()
    ran = {event.name for event in profile.events() if "aten::_scaled_dot" in event.name}
    assert ran == {"aten::_scaled_dot_product_flash_attention_for_cpu_backward"}


@pytest.mark.parametrize(
    ("problem_id", "backends"),
    [
        ("attention-b1-h4x2-s40x300-d32x32-causal-bf16-window=100", ["iree", "torch"]),
        ("attention_backward-b1-h4x2-s48x64-d32x32-causal-bf16", ["iree", "torch"]),
        ("attention_backward-b2-h2x2-s33x20-d16x16-f32", ["iree", "torch"]),
        ("paged_attention-b3-h8x2-s100-d32x16-p16-f16", ["iree"]),
    ],
)
def test_real_kernels_are_right_on_a_cpu(problem_id, backends, tmp_path):
    assert iree_fault(problem_id, tmp_path) is None
    assert "torch" not in backends or torch_fault(problem_id) is None
