import pytest
from hypothesis import given
from hypothesis import strategies as st

from kernwatch.errors import InputError
from kernwatch.model.kernel import parse_variant, variant_name
from kernwatch.ops import LAYOUTS, make_problem, parse_problem

size, switch = st.integers(1, 40), st.integers(0, 1)
dtype = st.sampled_from(["f32", "f16", "bf16", "i8", "f8E4M3FNUZ", "f8E4M3FN"])


def problems_of(op, **columns):
    return st.fixed_dictionaries(columns).map(lambda values: make_problem(op, values))


gemms = problems_of(
    "gemm", batch=size, m=size, n=size, k=size, trans_a=switch, trans_b=switch, dtype=dtype
)
convs = problems_of(
    "conv",
    n=size,
    h_in=st.integers(5, 40),
    w_in=st.integers(5, 40),
    c=size,
    f=size,
    kh=st.integers(1, 5),
    kw=st.integers(1, 5),
    stride=st.integers(1, 3),
    pad=st.integers(0, 2),
    layout=st.sampled_from(LAYOUTS),
    dtype=dtype,
)
attentions = problems_of(
    "attention",
    batch=size,
    heads_q=st.just(6),
    heads_kv=st.sampled_from([1, 2, 6]),
    seq_q=size,
    seq_kv=size,
    head_dim_qk=size,
    head_dim_v=size,
    causal=switch,
    dtype=dtype,
)


@given(gemms | convs | attentions)
def test_an_id_gives_its_problem_back(problem):
    assert parse_problem(problem.id) == problem


@given(attentions)
def test_attention_counts_only_the_pairs_that_its_mask_leaves(p):
    pairs = sum(
        not p.causal or key <= query + p.seq_kv - p.seq_q
        for query in range(p.seq_q)
        for key in range(p.seq_kv)
    )
    assert p.flops == 2 * p.batch * p.heads_q * pairs * (p.head_dim_qk + p.head_dim_v)


@pytest.mark.parametrize(
    ("problem", "flops", "size"),
    [
        ("gemm-b2-3x5x7-tn-f16-f32-f32", 420, 2 * (21 * 2 + 35 * 2 + 15 * 4)),
        ("gemm-3x5x7-nt-i8-i32-i8", 210, 21 + 35 + 15),
        # The output is 2 x 4 x 3 x 5.
        ("conv-2x8x6x3-3x3x5-s2p1-nhwc-f16-f32", 2 * 120 * 27, 288 * 2 + 135 * 2 + 120 * 4),
        ("attention-b1-h4x2-s3x5-d8x16-f8E4M3FN", 2 * 4 * 15 * 24, 96 + 80 + 160 + 192 * 2),
    ],
)
def test_flops_and_bytes(problem, flops, size):
    assert (parse_problem(problem).flops, parse_problem(problem).bytes) == (flops, size)


@pytest.mark.parametrize(
    ("op", "columns", "message"),
    [
        ("gemm", {"m": 0, "n": 1, "k": 1}, "m must be a whole number"),
        ("gemm", {"m": 1.5, "n": 1, "k": 1}, "m must be a whole number"),
        ("gemm", {"m": 1, "n": 1}, "needs a value for k"),
        ("gemm", {"m": 2**30, "n": 2**30, "k": 1}, "1 PiB"),
        ("gemm", {"m": 1, "n": 1, "k": 1, "dtype": "i8", "out_dtype": "f16"}, "cannot give"),
        ("gemm", {"m": 1, "n": 1, "k": 1, "dtype": "f64"}, "Unknown type"),
        ("conv", {"h_in": 2, "c": 1, "kh": 3, "f": 1}, "does not fit"),
        ("attention", {"heads_q": 3, "heads_kv": 2, "seq_q": 1, "head_dim_qk": 1}, "multiple"),
    ],
)
def test_a_bad_shape_is_refused(op, columns, message):
    with pytest.raises(InputError, match=message):
        make_problem(op, columns)


def test_a_variant_has_one_name():
    assert variant_name(parse_variant("tile=8x8+stages=3")) == "stages=3+tile=8x8"
    flags = parse_variant("tile=8x8+flags=--features=+a,+b   --other")
    assert flags == {"tile": "8x8", "flags": "--features=+a,+b --other"}
    assert variant_name({}) == "default"
