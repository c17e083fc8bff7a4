import pytest

from kernwatch.formats.suites import MODEL_SUITES, suite_names, suite_problems
from kernwatch.model.selection import Selection
from kernwatch.ops import built_in_ops
from kernwatch.runner.plan import make_plan
from kernwatch.runner.toolchains import Toolchains


def plan(target="gfx942", sweep=False, flags=(), shard=(1, 1), **selection):
    chosen = Selection.parse(**{key: [value] for key, value in selection.items()})
    return make_plan(
        chosen, target, Toolchains({}, print), sweep=sweep, compiler_flags=flags, shard=shard
    )


@pytest.mark.parametrize(
    ("suite", "counts"),
    [
        ("iree-kernel-benchmark", (582, 608, 256)),
        ("iree-kernel-benchmark-tk", (15, 0, 0)),
        ("iree-kernel-benchmark-2025", (299, 921, 265)),
        ("rocm-gemm-benchmark", (558, 0, 96)),
        ("triton-flash-attention", (0, 0, 33)),
        ("wave-perf", (5, 20, 2)),
        ("dispatch-profiler", (13, 0, 0)),
    ],
)
def test_a_suite_has_its_sources_problems(suite, counts):
    ops = [problem.op for problem in suite_problems([suite])]
    assert tuple(map(ops.count, ("gemm", "conv", "attention"))) == counts


def test_nightly_is_the_union_with_what_the_sources_lack():
    nightly = set(suite_problems(["nightly"]))
    whole = set(suite_problems(set(suite_names()) - {"quick", "nightly", *MODEL_SUITES}))
    assert whole < nightly < whole | set(suite_problems(MODEL_SUITES))
    attention = [problem for problem in nightly if problem.op == "attention"]
    assert any(p.causal for p in attention)
    assert any(p.seq_q == 1 for p in attention)
    fnuz = {problem.id for problem in nightly if problem.dtype == "f8E4M3FNUZ"}
    assert any(name.startswith("gemm") for name in fnuz)
    assert {name.replace("FNUZ", "FN") for name in fnuz} <= {problem.id for problem in nightly}


def test_the_models_add_under_a_third_to_a_night_in_kernels_and_in_work():
    earlier = suite_problems(set(suite_names()) - {"quick", "nightly", *MODEL_SUITES})
    before, added = [], []
    for kernel in plan(backend="iree").kernels:
        is_new = kernel.problem not in earlier or "form" in kernel.params
        (added if is_new else before).append(kernel.problem)
    for size in (lambda _: 1, lambda problem: problem.flops, lambda problem: problem.bytes):
        assert 0 < 3 * sum(map(size, added)) < sum(map(size, before))


@pytest.mark.parametrize("suite", MODEL_SUITES)
def test_a_models_suite_is_tagged_and_partly_nightly(suite):
    problems = suite_problems([suite])
    assert all(problems.values())
    assert 0 < len(problems.keys() & suite_problems(["nightly"])) < len(problems)


def test_the_default_follows_the_device():
    on_cpu, on_gpu = plan("cpu"), plan("gfx942")
    assert (on_cpu.default_suite, on_gpu.default_suite) == ("quick", "nightly")
    assert {kernel.backend for kernel in on_cpu.kernels} == {"iree", "torch"}
    for planned in (on_cpu, on_gpu):
        assert {kernel.problem.op for kernel in planned.kernels} == {*built_in_ops()}
    backends = {kernel.backend for kernel in on_gpu.kernels}
    assert backends >= {"iree", "torch", "rocblas", "hipblaslt"}
    assert "cublas" not in backends


def test_a_cpu_leaves_the_quick_suite_only_for_a_tag_that_it_lacks():
    small = plan("cpu", tag="square")
    assert small.kernels == plan("cpu", suite="quick", tag="square").kernels
    assert plan("cpu", tag="unet").default_suite == "nightly"


def test_shards_cover_the_plan_once():
    whole = plan(suite="wave-perf")
    shards = [plan(suite="wave-perf", shard=(index, 3)) for index in (1, 2, 3)]
    assert sorted(str(k) for shard in shards for k in shard.kernels) == sorted(
        map(str, whole.kernels)
    )
    assert all(shard.kernels and shard.hash == whole.hash for shard in shards)


def test_variants_come_from_sweeps_and_from_flags():
    def variants(**options):
        return {kernel.variant for kernel in plan(backend="iree,torch", **options).kernels}

    assert variants(tag="matmul_splitk") == {"default"}
    assert variants(tag="matmul_splitk", sweep=True) > {"default", "split_k=4", "tile=64x64x32"}
    assert variants(tag="llama8b_prefill") == {"default", "dynamic=m"}
    flags = ["--iree-opt-level=O3"]
    assert variants(tag="matmul_splitk", flags=flags) == {"flags=--iree-opt-level=O3"}
    assert "form=named+flags=--iree-opt-level=O3" in variants(tag="matmul", flags=flags)


@pytest.mark.parametrize(
    "variants",
    [
        ("default", "flags=--a"),
        ("flags=--a=x,y --b=p=1,q=2", "default", "stages=3"),
        ("flags=--a", "stages=3+flags=--b=default,x", "flags=--c"),
    ],
)
def test_a_list_of_variants_may_hold_flags_that_hold_commas(variants):
    assert Selection.parse(variant=[",".join(variants)]).variant == variants


def test_a_plan_names_its_options_and_the_suite_that_stood_in_but_not_its_shard():
    options = {"suite": ["quick"], "backend": ["iree"], "sweep": True, "compiler_flag": ["--x"]}
    assert plan("cpu", True, ["--x"], (2, 3), backend="iree").selection == options
