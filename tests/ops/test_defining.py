"""What an op from a plug-in gets for free, and what it is told when it is broken."""

from dataclasses import dataclass

import pytest

from kernwatch.backends import Backend, Conv, Kernel
from kernwatch.backends.registry import BUILT_IN, get_backend
from kernwatch.errors import InputError
from kernwatch.ops import (
    built_in_ops,
    example_problem,
    make_problem,
    op_words,
    param,
    parse_problem,
    sort_ops,
)
from kernwatch.runner.build.pool import why_unsupported

SMALL, WIDE = "softmax-rows=64-cols=256", "softmax-rows=4-cols=4096-dtype=f32"


@pytest.fixture
def ids(cli):
    return lambda *flags: [p["problem"] for p in cli("problems", *flags, "--format", "json").json()]


@pytest.fixture
def shapes(tmp_path):
    def write(text):
        (tmp_path / "shapes.csv").write_text(text)
        return tmp_path / "shapes.csv"

    return write


@pytest.mark.parametrize(
    ("scale", "spelled"),
    [(1, ""), (2, "-scale=2.0"), (-1e-9, "-scale=-1e-09"), (1e20, "-scale=1e20")],
)
def test_an_id_leaves_out_defaults_and_gives_its_problem_back(example, scale, spelled):
    problem = make_problem("softmax", {"rows": 64, "cols": 256, "scale": scale, "dtype": "f16"})
    assert problem.id == SMALL + spelled
    assert parse_problem(problem.id) == problem


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("softmax-rows=64", "needs a value for cols"),
        ("softmax-rows=0-cols=1", "rows must be a whole number"),
        ("softmax-rows=x-cols=1", "is not a problem id"),
        (f"{SMALL}-scale=nan", "scale must be a finite number"),
        (f"{SMALL}-dtype=f64", "Unknown type"),
        (f"{SMALL}-axis=1", "Unknown softmax parameter 'axis'"),
        (f"{SMALL}-dtype=f16", f"The nearest is {SMALL}\\."),
        ("sofmax-rows=1-cols=1", "plug-in must be installed"),
    ],
)
def test_a_bad_id_is_refused(example, text, words):
    with pytest.raises(InputError, match=words):
        parse_problem(text)


def test_it_can_be_selected_in_every_way(example, ids, cli, shapes):
    assert ids("--op", "softmax") == ids("--suite", "softmax") == [SMALL, WIDE]
    assert ids("--tag", "wide") == ids("--op", "softmax", "--dtype", "f32") == [WIDE]
    assert ids("--problem", "softmax-rows=1-cols=2") == ["softmax-rows=1-cols=2"]
    mixed = shapes("Rows,cols,scale,m,n,k\n64,256,0.5,,,\n,,,1,2,3\n")
    assert ids("--problems", mixed) == [f"{SMALL}-scale=0.5", "gemm-1x2x3-nn-f16-f32-f16"]
    written = cli("problems", "--op", "softmax,lookup", "--format", "csv").out
    assert ids("--problems", shapes(written)) == ids("--op", "softmax,lookup")
    error = cli("problems", "--problems", shapes("rows,cols,sclae\n1,2,3\n"), status=2).err
    assert "Unknown softmax column 'sclae'" in error
    assert "Unknown op 'sofmax'" in cli("problems", "--op", "sofmax", status=2).err


def test_its_shapes_may_be_a_file(install_op, ids, shapes):
    listed = shapes("rows,cols,suite\n64,256,quick\n")
    install_op(
        ("    rows: int", f"    shapes = __import__('pathlib').Path('{listed}')\n    rows: int")
    )
    assert ids("--suite", "quick", "--op", "softmax") == [SMALL]


def test_columns_that_fit_two_ops_need_the_op(example, ids, cli, shapes):
    both = shapes("rows,cols,entries,width,picks\n1,1,1,1,1\n")
    assert "fit the ops lookup and softmax" in cli("problems", "--problems", both, status=2).err


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ("from dataclasses", "import absent\nfrom dataclasses", "No module named 'absent'"),
        ("(Problem)", "", "no subclass"),
        ("@dataclass(frozen=True, kw_only=True)", "", "needs the decorator"),
        ('op = "softmax"', 'op = "other"', "the name of its entry point"),
        ('op = "softmax"', 'op = family = "softmax"', "family must be one of"),
        ("scale: float", "status: float", "parameter status needs another name"),
        ("scale: float", "device: float", "parameter device needs another name"),
        ("scale: float", "N: float", "lower-case"),
        ("scale: float", "scale: list", "must be an int, a float or a str"),
        ("def inputs", "def operands", "lacks inputs"),
        ("def output", "def result", "lacks output"),
        ("def reference", "def right", "lacks reference"),
        ("@property\n    def inputs", "def inputs", "inputs needs the decorator @property"),
        ("return self.inputs[0]", "return self.inputs", "must be tuples of TensorSpec"),
        ("5 * self.rows", "5 * self.height", "AttributeError"),
        ('"tag": "wide"', '"tga": "wide"', "Unknown softmax column 'tga'"),
    ],
)
def test_a_broken_op_stops_only_what_needs_it(install_op, cli, old, new, words):
    install_op((old, new))
    assert words in cli("problems", "--op", "softmax", status=3).err.splitlines()[-1]
    others = cli("problems", "--suite", "quick")
    assert "gemm-" in others.out
    assert words in others.err


def test_two_ops_cannot_share_a_name(example, install_op, cli, ids):
    install_op(names=("softmax", "gemm"))
    assert "are both called softmax" in cli("problems", "--op", "softmax", status=3).err
    done = cli("problems", "--suite", "quick", "--op", "gemm")
    assert "gemm is a built-in op" in done.err
    assert "gemm-" in done.out


@dataclass(frozen=True, kw_only=True)
class LaterConv(Conv):
    later_stride: int = param(lambda conv: conv.stride)


def test_a_new_parameter_changes_no_id_and_no_backend_ignores_it():
    sizes = {"h_in": 9, "c": 8, "kh": 3, "f": 8, "stride": 2}
    usual, unequal = LaterConv(**sizes), LaterConv(**sizes, later_stride=1)
    assert (usual.id, unequal.id) == (Conv(**sizes).id, f"{usual.id}-later_stride=1")
    for backend in ("iree", "wave"):
        assert why_unsupported(Kernel(usual, backend), "gfx942") is None
        assert "parameter later_stride" in why_unsupported(Kernel(unequal, backend), "gfx942")


def test_a_backend_gets_only_the_ops_and_parameters_that_it_lists(example, faulty):
    plain, scaled = parse_problem(WIDE), parse_problem(f"{SMALL}-scale=2.0")
    assert get_backend("miscomputing").ops is Backend.ops
    names = (*BUILT_IN, "miscomputing", "stepwise")
    assert [name for name in names if get_backend(name).has_op("softmax")] == ["torch", "stepwise"]
    assert why_unsupported(Kernel(plain, "miscomputing"), "cpu") == "miscomputing has no softmax"
    assert why_unsupported(Kernel(plain, "stepwise"), "cpu") is None
    assert "parameter scale" in why_unsupported(Kernel(scaled, "stepwise"), "cpu")
    assert why_unsupported(Kernel(scaled, "torch"), "cpu") is None


def test_torch_lacks_an_op_without_a_torch_call(install_op):
    install_op(("def torch_call", "def unused"))
    assert why_unsupported(Kernel(parse_problem(SMALL), "torch"), "cpu") == "torch has no softmax"


def test_examples_and_words(example):
    assert [example_problem(op).id for op in ("gemm", "conv", "attention", "softmax")] == [
        "gemm-128x128x128-nt-f16-f32-f16",
        "conv-1x18x18x32-3x3x32-s1p0-nhwc-f16-f32",
        "attention-b2-h1x1-s128x128-d64x64-f16",
        SMALL,
    ]
    assert [example_problem(op).op for op in built_in_ops()] == [*built_in_ops()]
    ops = sort_ops(["softmax", "absent", "attention", "conv", "scaled_gemm", "gemm", "conv"])
    headings = ["GEMM", "Scaled GEMM", "Convolution", "Attention", "absent", "softmax"]
    assert [op_words(op).heading for op in ops] == headings
    assert op_words("attention").values == {"causal": ("no mask", "a causal mask")}
