"""Wave's kernels: built for real in their toolchain, and run by an interpreter of their MLIR.

No AMD GPU is at hand, so the interpreter stands in for IREE's runtime. It runs a workgroup's
threads in lockstep, so it checks indices, masks and layouts, but not barriers.
"""

import itertools
import json
import math
import os
import re
import shutil
import subprocess
import tomllib

import numpy as np
import pytest
import torch

from kernwatch import paths
from kernwatch.backends import Card, Kernel, Launch, Unsupported
from kernwatch.backends.iree import runtime
from kernwatch.backends.iree.compiler import SOURCE_FILE
from kernwatch.backends.wave import WaveBackend
from kernwatch.model.dtypes import DTYPES
from kernwatch.model.kernel import parse_variant, variant_name
from kernwatch.ops import parse_problem
from kernwatch.ops.checking import torch_dtype
from kernwatch.runner.measure.check import Checker
from kernwatch.runner.toolchains import Toolchains

WAVE = WaveBackend()
ELEMENTWISE = {
    **dict.fromkeys(["addf", "addi"], np.add),
    **dict.fromkeys(["subf", "subi"], np.subtract),
    **dict.fromkeys(["mulf", "muli"], np.multiply),
    **dict.fromkeys(["minimumf", "minsi"], np.minimum),
    **dict.fromkeys(["maximumf", "maxsi"], np.maximum),
    **dict.fromkeys(["index_cast", "extf"], lambda value: value),
    "divf": np.divide,
    "exp2": np.exp2,
    "andi": np.logical_and,
    "select": np.where,
}


def rounded(values, dtype):
    return torch.tensor(values).float().to(torch_dtype(dtype)).double().numpy()


def numbers(pattern, text):
    return [int(number) for number in re.findall(r"\d+", re.search(pattern, text)[1])]


def mfma(side, a, b, c):
    """Lane l of 64 holds row or column l % side, and the (l // side)th run of K."""
    groups = 64 // side
    a, b = (x.reshape(-1, groups, side, x.shape[1]) for x in (a, b))
    product = np.einsum("wgik,wgjk->wij", a, b)
    lane, item = np.arange(64)[:, None], np.arange(c.shape[1])
    rows = item % 4 + 4 * (lane // side) + 4 * groups * (item // 4)
    return c + product[:, rows, lane % side].reshape(c.shape)


class Workgroup:
    """Every value is an array of threads × vector elements."""

    def __init__(self, text, block, buffers):
        sizes = numbers(r"workgroup_size = \[(.*?)\]", text)
        self.threads = math.prod(sizes)
        self.ids = {"block_id": block, "thread_id": np.indices(sizes[::-1]).reshape(3, -1)[::-1]}
        self.values = {f"%arg{i}": buffer for i, buffer in enumerate(buffers)}
        self.maps = {}
        for name, symbols, body in re.findall(r"(#\w+) = affine_map<\(\)\[(.*)\] -> (.*)>", text):
            body = body.replace("floordiv", "//").replace("mod", "%")
            body = re.sub(r"ceildiv (\d+)", r"* -1 // \1 * -1", body)
            self.maps[name] = eval(f"lambda {symbols}: {body}")

    def spread(self, value, width=1):
        return np.broadcast_to(value, (self.threads, width))

    def run(self, lines):
        lines = iter(lines)
        for line in lines:
            names, op, rest = re.match(r"\s*(?:(%[^=]*) = )?([\w.]+)(.*)", line).groups()
            used = re.findall(r"%[\w#-]+", rest)
            if op == "scf.for":
                end = re.match(" *", line)[0] + "}"
                body = list(itertools.takewhile(end.__ne__, lines))
                for i, result in enumerate(self.loop(used, body)):
                    self.values[f"{names.split(':')[0]}#{i}"] = self.values[names] = result
            elif op in ("scf.yield", "return"):
                return [self.values[name] for name in used]
            elif not op.endswith("barrier"):
                result = self.apply(op.split(".")[-1], rest, [self.values[name] for name in used])
                self.values[(names or "").split(",")[0]] = result
        return []

    def loop(self, used, body):
        carried = [self.values[name] for name in used[5::2]]
        for step in range(*(self.values[name][0, 0] for name in used[1:4])):
            self.values |= {
                used[0]: self.spread(step),
                **dict(zip(used[4::2], carried, strict=True)),
            }
            carried = self.run(body)
        return carried

    def apply(self, op, rest, args):
        width = int(["1", *re.findall(r"vector<(\d+)x", rest)][-1])
        match op:
            case "constant":
                literal = re.match(r" (?:dense<)?([^>:]*)", rest)[1]
                return self.spread(json.loads(literal), width)
            case "block_id" | "thread_id":
                return self.spread(np.reshape(self.ids[op]["xyz".index(rest.split()[0])], (-1, 1)))
            case "apply":
                return self.maps[re.search(r"#\w+", rest)[0]](*args)
            case "cmpi":
                return {"slt": np.less, "sge": np.greater_equal}[rest.split(",")[0].strip()](*args)
            case "truncf":
                return rounded(args[0], re.search(r"(b?f\d\w*)>?$", rest)[1])
            case "broadcast":
                return self.spread(args[0], width)
            case "from_elements":
                return np.hstack(args)
            case "extract" | "extract_strided_slice":
                (start,) = numbers(r"\[(\d+)\]", rest)
                return args[0][:, start : start + (1 if op == "extract" else width)]
            case "insert_strided_slice":
                (start,), (part, whole) = numbers(r"\[(\d+)\]", rest), args
                return np.hstack([whole[:, :start], part, whole[:, start + part.shape[1] :]])
            case "shuffle":
                assert rest.split()[0] == "xor"
                return args[0][np.arange(self.threads) ^ args[1][0, 0]]
            case "mfma":
                return mfma(numbers(r"(\d+)x", rest)[0], *args)
        return ELEMENTWISE[op](*args) if op in ELEMENTWISE else self.memory(op, rest, args, width)

    def memory(self, op, rest, args, width):
        """A memref is a flat array and strides. Shared memory has a cell for each byte."""
        match op:
            case "subspan":
                return args[0]
            case "reinterpret_cast":
                assert "offset: [0]" in rest
                return args[0], numbers(r"strides: \[(.*?)\]", rest)
            case "alloc":
                return np.full(numbers(r"<(\d+)xi8", rest), np.nan)
            case "view":
                shape, dtype = re.search(r"to memref<([\dx]+)x(\w+)", rest).groups()
                sizes = [int(size) for size in shape.split("x")]
                strides = [math.prod(sizes[i + 1 :]) for i in range(len(sizes))]
                return args[0][args[1][0, 0] :: DTYPES[dtype].bits // 8], strides
        if op == "store":
            args = [*args[1:], args[0]]
        (cells, strides), *others = args
        at = sum(map(np.multiply, others, strides)) + np.arange(width)
        mask = others[-2] if op.startswith("masked") else self.spread(True, width)
        assert (at[mask] >= 0).all()
        if op in ("store", "maskedstore"):
            cells[at[mask]] = others[-1][mask]
            return None
        assert op in ("load", "maskedload")
        loaded = np.array(others[-1], float) if op == "maskedload" else np.empty(at.shape)
        loaded[mask] = cells[at[mask]]
        return loaded


def dispatch(text, tensors):
    kernel = re.search(r"func\.func @\w+\(%arg0: !stream.*?\n(.*?\n *return)\n", text, re.DOTALL)
    buffers = [tensor.flatten() for tensor in tensors]
    for block in np.ndindex(
        *numbers(r"stream\.return (.*) :", re.sub(r"(%c\d+)_\d+", r"\1", text))
    ):
        Workgroup(text, block, buffers).run(kernel[1].splitlines())
    return buffers[-1].reshape(tensors[-1].shape)


def interpret_module(folder, function, arguments, signature, card):
    """In place of `runtime.load_module`. Like IREE, it refuses a signature that does not match."""
    text = (folder / SOURCE_FILE).read_text()
    head, *body = text[text.index(f"func.func @{function}(") :].splitlines()
    types = [f"{'x'.join(map(str, shape))}x{dtype}" for shape, dtype in signature]
    assert re.findall(r"tensor<(\w+)>", head) == types
    assert [t.dtype for t in arguments] == [torch_dtype(dtype) for _, dtype in signature[:-1]]
    inputs = [
        t.double().numpy().reshape(s.shape) for t, s in zip(arguments, signature, strict=False)
    ]
    values = dict(zip(re.findall(r"%\w+", head), inputs, strict=True))
    for line in body:
        name, *used = re.findall(r"%\w+", line)
        *shape, dtype = re.findall(r"tensor<(\w+)>", line)[-1].split("x")
        if "return" in line:
            return Launch(torch.tensor(values[name]).float().to(torch_dtype(dtype)).contiguous)
        if "tensor.empty" in line:
            values[name] = np.full([int(size) for size in shape], np.nan)
        elif "func.call" in line:
            values[name] = dispatch(text, [values[operand] for operand in used])
        elif "linalg.transpose" in line:
            values[name] = values[used[0]].transpose(numbers(r"permutation = (.*)", line))
        else:
            assert "arith.truncf" in line
            values[name] = rounded(values[used[0]], dtype)
    raise AssertionError("the entry point does not return")


BUILD = """
import json, sys
from pathlib import Path
from kernwatch.backends import Kernel
from kernwatch.backends.wave import WaveBackend
from kernwatch.ops import parse_problem

wave, hashes = WaveBackend(), []
for i, (problem, variant, target) in enumerate(json.loads(sys.argv[1])):
    kernel, folder = Kernel(parse_problem(problem), "wave", variant), Path(str(i))
    folder.mkdir()
    code = wave.compile(kernel, wave.source(kernel, target), target, folder)
    assert code.stats["matrix_instructions"]
    hashes.append(code.hash)
print(json.dumps([hashes, wave.compiler_versions()]))
"""
GEMM = "gemm-128x64x192-nt-f16-f32-f32"
CASES = [
    (GEMM, "default", "gfx942"),
    (GEMM, "schedule=prefetch", "gfx942"),
    (GEMM, "mfma=32x32x8", "gfx942"),
    (GEMM, "tile=32x32x32", "gfx942"),
    ("gemm-100x70x90-tn-bf16-f32-bf16", "default", "gfx90a"),
    ("gemm-b2-64x128x96-nt-f8E4M3FNUZ-f32-f16", "default", "gfx942"),
    ("conv-2x9x9x16-3x3x32-s2p0-nhwc-f16-f32", "tile=32x32x16", "gfx942"),
    ("attention-b2-h4x2-s37x50-d32x16-f16", "tile=64x16x32", "gfx90a"),
    ("attention-b1-h4x2-s128x128-d32x32-causal-bf16", "tile=64x32x32", "gfx942"),
    ("attention-b1-h2x2-s64x128-d32x32-f8E4M3FNUZ", "tile=64x32x32", "gfx942"),
]


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    """One process builds every case, since Wave takes seconds to import."""
    folder = tmp_path_factory.mktemp("wave")
    python = Toolchains({}, print).ensure("wave").python
    done = subprocess.run(
        [python, "-c", BUILD, json.dumps(CASES)],
        cwd=folder,
        env=os.environ | {"HOME": str(folder)},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    return folder, *json.loads(done.stdout)


def run(problem_id, variant, folder):
    problem = parse_problem(problem_id)
    checker = Checker(problem, "cpu", seed=1)
    inputs = checker.inputs
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(runtime, "load_module", interpret_module)
        launch = WAVE.load(
            Kernel(problem, "wave", variant), inputs, Card("mi300x", "gfx942"), folder
        )
    checker.record(launch.output(launch.call()))
    return checker.verdict().reason, launch.note


@pytest.mark.parametrize(("problem", "variant", "target"), CASES)
def test_a_kernel_computes_its_problem(built, problem, variant, target):
    folder = built[0] / str(CASES.index((problem, variant, target)))
    reason, note = run(problem, variant, folder)
    assert reason is None
    converts = re.search(r"transpose ins|truncf %raw", (folder / SOURCE_FILE).read_text())
    assert bool(note) == bool(converts)


def test_the_interpreter_shows_a_dropped_block_of_k(built, tmp_path):
    text = (built[0] / "0" / SOURCE_FILE).read_text()
    (tmp_path / SOURCE_FILE).write_text(text.replace("= %c0 to %c6", "= %c1 to %c6"))
    assert "values are off" in run(GEMM, "default", tmp_path)[0]


def test_each_setting_changes_the_code(built):
    assert len(set(built[1])) == len(CASES)


def test_versions_name_wave_and_its_iree(built):
    assert built[2]["wave-lang"] == "3.9.1"
    assert built[2]["iree-compiler"].startswith("3.9.0")


def test_a_switch_that_changes_the_code_is_among_the_versions(monkeypatch):
    monkeypatch.setattr("kernwatch.backends.wave.metadata.version", lambda name: "3.9.1")
    monkeypatch.setenv("WAVE_DUMP_MLIR", "1")
    assert "wave-environment" not in WAVE.compiler_versions()
    monkeypatch.setenv("WAVE_USE_AFFINE_EXPR", "0")
    assert WAVE.compiler_versions()["wave-environment"] == "WAVE_USE_AFFINE_EXPR=0"


def test_wave_keeps_nothing_in_the_home_folder(built):
    assert not (built[0] / ".wave").exists()


def test_the_source_follows_the_kernel_description(tmp_path, monkeypatch):
    kernel = Kernel(parse_problem(GEMM), "wave")
    before = WAVE.source(kernel, "gfx942")
    shutil.copytree(paths.KERNELS / "wave", tmp_path / "wave")
    monkeypatch.setattr(paths, "KERNELS", tmp_path)
    assert WAVE.source(kernel, "gfx942") == before
    program = tmp_path / "wave" / "gemm.py"
    program.write_text(program.read_text().replace("False", "True"))
    assert WAVE.source(kernel, "gfx942") != before


@pytest.mark.parametrize(
    ("problem", "variant", "reason"),
    [
        ("gemm-64x64x64-nn-f16-f32-f32", "default", "nt and tn only"),
        ("gemm-b2-64x64x64-tn-f16-f32-f32", "default", "nt only"),
        ("gemm-64x64x64-nt-f16-f16-f16", "default", "sums in f32"),
        ("gemm-64x64x64-nt-i8-i32-i32", "default", "not i8"),
        (GEMM, "mfma=16x16x32", "16x16x16 or 32x32x8"),
        (GEMM, "mfma=32x32x8+tile=32x32x32", "multiple of 64x64x8"),
        (GEMM, "schedule=fastest", "only none, prefetch"),
        ("conv-1x9x9x8-3x3x16-s1p1-nhwc-f16-f32", "default", "no padding"),
        ("conv-1x9x12x8-3x3x16-s1p0-nhwc-f16-f32", "default", "square"),
        ("conv-1x9x9x8-3x3x16-s1p0-nhwc-f16-f32", "mfma=32x32x8", "no choice"),
        ("attention-b1-h1x1-s64x128-d64x64-causal-f16", "default", "top left"),
        ("attention-b1-h1x1-s77x77-d64x64-causal-f16", "default", "partial block"),
        ("attention-b1-h1x1-s64x64-d40x40-f16", "default", "multiple of 16"),
    ],
)
def test_what_a_template_cannot_express_is_refused(problem, variant, reason):
    with pytest.raises(Unsupported, match=reason):
        WAVE.source(Kernel(parse_problem(problem), "wave", variant), "gfx942")


def test_every_swept_variant_is_accepted():
    problems = {
        "gemm": "gemm-256x256x256-nt-{}-f32-f32",
        "conv": "conv-1x9x9x8-3x3x16-s1p0-nhwc-{}-f32",
        "attention": "attention-b1-h1x1-s256x256-d64x64-{}",
    }
    for sweep in tomllib.loads((paths.KERNELS / "variants" / "wave.toml").read_text())["sweep"]:
        problem = parse_problem(problems[sweep["op"]].format(sweep["dtypes"][0]))
        names = sweep["variants"]
        assert [variant_name(parse_variant(name)) for name in names] == names
        sources = {
            WAVE.source(Kernel(problem, "wave", v), "gfx942").text for v in ["default", *names]
        }
        assert len(sources) == len(names) + 1
