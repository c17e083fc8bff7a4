"""Every call of an outside op is checked too, and a backend's metrics are read and checked."""

import functools
import math
from dataclasses import replace

import pytest
import torch

from kernwatch.backends import Code, Kernel, Launch, Metric
from kernwatch.backends.iree import compiler
from kernwatch.backends.iree.runtime import load_module
from kernwatch.backends.registry import declared_metrics, get_backend, instantiate
from kernwatch.errors import JobError
from kernwatch.model.metric import BUILT_IN_METRICS
from kernwatch.model.run import Measurement
from kernwatch.ops import parse_problem
from kernwatch.runner.build.cache import Builder
from kernwatch.runner.measure import bench, host, sampling
from kernwatch.runner.measure.check import Checker

SOFTMAX, LOOKUP = "softmax-rows=8-cols=64", "lookup-entries=50-width=2000-picks=20"
CPU = replace(host.cpu_card(), llc_bytes=1 << 20)


@pytest.fixture
def measure(monkeypatch):
    """Call it with a problem, and a function from the right call to a call or a `Launch`."""
    monkeypatch.setattr(sampling, "SAMPLING_SECONDS", 0)
    monkeypatch.setattr(sampling, "WARM_UP_SECONDS", 0)
    spec = "kernwatch.backends.torch:TorchBackend"

    def load(change, kernel, inputs, card, folder):
        made = change(kernel.problem.torch_call(inputs, card).call)
        return made if isinstance(made, Launch) else Launch(made)

    def run(problem, change=lambda right: right):
        monkeypatch.setattr(
            type(instantiate(spec)), "load", staticmethod(functools.partial(load, change))
        )
        worker = bench.Bench(spec, CPU, None)
        result = worker.check(Measurement(problem=problem, backend="torch", status="built"), None)
        return worker.time(result) if result.status == "ok" else result

    return run


def remembers(right):
    once = functools.cache(right)
    return lambda: torch.utils._pytree.tree_map(torch.clone, once())


def spoiled(spoil, from_call=1):
    def change(right):
        calls = []
        return lambda: calls.append(0) or (spoil(right()) if len(calls) >= from_call else right())

    return change


@pytest.mark.parametrize("dtype", ["", "-dtype=bf16", "-dtype=f32"])
def test_a_wide_softmax_passes_when_right_and_never_as_zeros(example, measure, dtype):
    problem = f"softmax-rows=2-cols=131072{dtype}"
    assert measure(problem).status == "ok"
    assert measure(problem, spoiled(torch.zeros_like)).status == "wrong"
    assert measure(problem, spoiled(lambda y: y * 1.1)).status == "wrong"


@pytest.mark.parametrize(
    ("problem", "change", "words"),
    [
        (SOFTMAX, remembers, "Its input 1 changes sign"),
        (SOFTMAX, functools.cache, "must overwrite all of it"),
        (SOFTMAX, spoiled(lambda y: y.flip(0), from_call=4), "not in some of the next"),
        (LOOKUP, remembers, "Its input table changes sign"),
        (LOOKUP, spoiled(lambda y: (y[0].flip(0), y[1])), "of output 1 where"),
        (LOOKUP, spoiled(lambda y: (y[0], y[1] + 1), from_call=4), "of output 2 where"),
        (LOOKUP, spoiled(lambda y: (y[0], y[1].int())), "output 2 is torch.int32"),
        (LOOKUP, spoiled(lambda y: y[0]), "number of outputs is 1, not 2"),
    ],
)
def test_a_wrong_kernel_gets_no_time(example, measure, problem, change, words):
    result = measure(problem, change)
    assert (result.status, result.time_us) == ("wrong", None)
    assert words in result.reason


def test_indices_keep_their_sign(example, measure):
    problem = parse_problem(LOOKUP)
    checker = Checker(problem, "cpu", seed=1)
    indices, table = (tensor.clone() for tensor in checker.inputs)
    checker.record(problem.reference(*checker.inputs))
    assert torch.equal(checker.inputs[0], indices)
    assert torch.equal(checker.inputs[1], -table)
    result = measure(LOOKUP)
    assert (result.status, result.suspect, problem.dtype) == ("ok", None, "f32")


POSITIVE = [
    ("(x * self.scale)", "x.log()"),
    (
        "    def reference",
        "    def make_inputs(self, *given):\n"
        "        return [x.abs() + 1 for x in super().make_inputs(*given)]\n\n    def reference",
    ),
]


def test_an_op_may_keep_every_sign(install_op, measure):
    install_op(*POSITIVE, ("    rows: int", "    negated_input = None\n    rows: int"))
    assert (measure(SOFTMAX).status, measure(SOFTMAX).suspect) == ("ok", None)
    assert measure(SOFTMAX, functools.cache).status == "wrong"
    copies = measure(SOFTMAX, lambda right: Launch(lambda: [right()], lambda y: y[0].clone()))
    assert "no input that changes sign" in copies.suspect


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        (POSITIVE, "another `negated_input`"),
        ([("softmax(-1)", "softmax(-1).T")], r"has the shapes \[\[64, 8\]\]"),
        ([POSITIVE[1], ("x.abs() + 1", "x.float()")], "`make_inputs` of softmax gives"),
    ],
)
def test_a_fault_of_the_op_is_not_blamed_on_the_kernel(install_op, measure, changes, words):
    install_op(*changes)
    with pytest.raises(JobError, match=words):
        measure(SOFTMAX)


def test_a_worker_that_lacks_the_op_says_so(measure):
    result = measure(SOFTMAX)
    assert result.status == "run_failed"
    assert "toolchain" in result.reason and "plug-in must be installed" in result.reason


def test_torchs_version_stands_only_for_a_built_in_ops_code(example, measure):
    outside, built_in = measure(SOFTMAX), measure("gemm-8x8x8-nn-f32-f32-f32")
    assert (outside.code_hash, outside.code_hash_kind) == (None, None)
    assert (len(built_in.code_hash), built_in.code_hash_kind) == (32, "library")


def test_iree_gives_several_outputs(install_op, tmp_path):
    install_op(
        (
            "def output(self):\n        return self.inputs[0]",
            "def outputs(self):\n        return self.inputs * 2",
        ),
        ("(x * self.scale).softmax(-1)", "x.abs(), -x"),
    )
    text = """!x = tensor<8x64xf16>
        func.func @main(%x: !x) -> (!x, !x) {
          %size = math.absf %x : !x
          %negative = arith.negf %x : !x
          return %size, %negative : !x, !x
        }"""
    compiler.compile_mlir(text, compiler.target_flags("cpu"), "cpu", tmp_path)
    problem = parse_problem(SOFTMAX)
    checker = Checker(problem, "cpu", seed=1)
    signature = (*problem.inputs, *problem.outputs)
    launch = load_module(tmp_path, "main", checker.inputs, signature, host.cpu_card())
    for _ in range(2):
        checker.record(launch.output(launch.call()))
        assert checker.verdict().reason is None


BAD_VALUES = [
    ({"other": 1}, "'other' is not declared"),
    ({"size": math.nan}, "size is nan"),
    ({"size": "7"}, "size is '7'"),
]


@pytest.mark.parametrize(("values", "words"), BAD_VALUES)
def test_a_bad_metric_of_a_launch_is_refused(measure, monkeypatch, values, words):
    monkeypatch.setattr(type(get_backend("torch")), "metrics", [Metric("size", "B")])
    result = measure("gemm-8x8x8-nn-f32-f32-f32", lambda call: Launch(call, metrics=lambda: values))
    assert (result.status, result.time_us, result.metrics) == ("run_failed", None, {})
    assert words in result.reason


@pytest.fixture
def build(example, monkeypatch, tmp_path):
    def run(values, declared=("size",)):
        backend = type(get_backend("stepwise"))
        monkeypatch.setattr(backend, "metrics", [Metric(name, "B") for name in declared])
        monkeypatch.setattr(backend, "compile", lambda *_: Code("0", metrics=values))
        builder = Builder("example_backend:Stepwise", "cpu")
        return builder.build(Kernel(parse_problem(SOFTMAX), "stepwise"), str(tmp_path))

    return run


@pytest.mark.parametrize(("values", "words"), BAD_VALUES)
def test_a_bad_metric_of_a_build_is_refused_and_not_cached(build, values, words):
    result, _ = build(values)
    assert result.status == "build_failed"
    assert words in result.reason
    assert build({"size": 1})[0].status == "built"


def test_a_builds_metrics_are_cached_until_the_backend_declares_others(build):
    assert build({}, declared=())[0].metrics == {}
    assert build({"size": 1})[0].metrics == {"size": 1}
    result, cached = build({"size": 2})
    assert (result.metrics, result.code_hash_kind, cached) == ({"size": 1}, "binary", True)


@pytest.mark.parametrize("names", [["time_us"], ["size", "size"], ["Size in B"]])
def test_a_badly_named_metric_is_refused(example, monkeypatch, names):
    metrics = [Metric(name, "B") for name in names]
    monkeypatch.setattr(type(get_backend("stepwise")), "metrics", metrics)
    with pytest.raises(JobError, match=names[0]):
        instantiate.__wrapped__("example_backend:Stepwise")


def test_a_metric_has_one_meaning_in_a_run(example, monkeypatch):
    ours, other = get_backend("stepwise").metrics, type(get_backend("torch"))
    monkeypatch.setattr(other, "metrics", ours[:1])
    assert declared_metrics(["torch", "stepwise"]) == [*BUILT_IN_METRICS, *ours]
    monkeypatch.setattr(other, "metrics", [replace(ours[0], unit="KiB")])
    with pytest.raises(JobError, match="stepwise and torch declare the metric source_bytes"):
        declared_metrics(["torch", "stepwise"])
