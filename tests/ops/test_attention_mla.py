"""Absorbed MLA decode, against the attention that it stands for."""

import pytest
import torch

from attention_cases import attend, check
from checks import iree_fault, torch_fault
from kernwatch.errors import InputError
from kernwatch.ops import parse_problem

SMALL = "mla_decode-b2-h4-s10-l32-r8-d24-f32"


def test_flops_and_bytes_count_the_cache_once():
    problem = parse_problem(SMALL)
    assert problem.flops == 2 * 80 * (40 + 32)
    assert problem.bytes == 4 * (8 * 40 + 20 * 40 + 8 * 32)


@pytest.mark.parametrize(
    ("old", "new", "reason"), [("f32", "i8", "takes f16"), ("r8", "r0", "from 1")]
)
def test_bad_parameters_are_refused(old, new, reason):
    with pytest.raises(InputError, match=reason):
        parse_problem(SMALL.replace(old, new))


def test_it_equals_attention_over_each_heads_expanded_keys():
    problem = parse_problem(SMALL)
    _, cache = problem.make_inputs("cpu", 1)
    generator = torch.Generator().manual_seed(1)
    q = torch.randn(2, 4, 1, 24, generator=generator)
    up = torch.randn(4, 32, 16, generator=generator) / 32**0.5
    latent, rotary = cache[:, None].expand(-1, 4, -1, -1).split([32, 8], dim=3)
    out = attend(q, torch.cat([latent @ up, rotary], dim=3), latent)
    absorbed = torch.cat([q[..., :16] @ up.mT, q[..., 16:]], dim=3)
    assert check(problem, [absorbed[:, :, 0], cache], out[:, :, 0]).reason is None


def test_faults_are_wrong_at_a_real_size():
    problem = parse_problem("mla_decode-b1-h16-s8192-l512-r64-d192-bf16")
    inputs = problem.make_inputs("cpu", 1)
    q, cache = (tensor[:, None] for tensor in inputs)

    def error(q=q, keys=cache, first_value=0, scale=192**-0.5):
        values = keys[..., first_value : first_value + 512]
        return check(problem, inputs, attend(q, keys, values, scale=scale)[:, 0]).error

    assert error() < 0.3
    assert error(scale=576**-0.5) > 5
    assert error(first_value=64) > 5
    assert error(q[..., :512], cache[..., :512]) > 5
    assert error(keys=cache[:, :, :-1]) > 2


def test_real_kernels_are_right_on_a_cpu(tmp_path):
    problem = "mla_decode-b2-h8-s200-l96-r32-d48-bf16"
    assert (iree_fault(problem, tmp_path), torch_fault(problem)) == (None, None)
