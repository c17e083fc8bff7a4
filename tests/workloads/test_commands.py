"""Adding, measuring, carrying and removing workloads."""

import json

import pytest

from kernwatch import paths
from kernwatch.formats.problem_lists.built_in import built_in_names
from kernwatch.formats.workloads import as_attributes
from kernwatch.history.workloads import built_in_workload
from kernwatch.model.selection import Selection
from kernwatch.runner.plan import Additions, make_plan
from kernwatch.runner.toolchains import Toolchains
from kernwatch.settings import load_settings
from kernwatch.store.database import Store
from kernwatch.store.ingest import ingest
from kernwatch.store.workloads import load_workloads
from kernwatch.workflows.context import Context
from kernwatch.workflows.workloads import start_with_built_ins
from made_up import gemm, result, run

CONFIG = paths.KERNELS / "workloads" / "llama3-70b.json"
SMALL, LARGE = gemm(16, "f32"), gemm(48, "f32")
FP8_LOG = (
    "hipblaslt-bench -m 64 -n 32 -k 16 --transA T --a_type f8_r --b_type f8_r --d_type f16_r\n"
)


@pytest.fixture
def counted(tmp_path):
    (path := tmp_path / "calls.csv").write_text(f"problem,calls\n{SMALL},6\n{LARGE},1\n{SMALL},2\n")
    return path


def listed(cli, *flags):
    return cli("workload", "list", *flags, "--format", "json").json()


def planned(target, standing=(), **selection):
    chosen = Selection(backend=("torch",), **selection)
    plan = make_plan(chosen, target, Toolchains({}, print), additions=Additions(workloads=standing))
    return {kernel.problem.id for kernel in plan.kernels}, plan


def test_a_config_becomes_a_workload(cli, db):
    step = "--phase", "decode", "--tp", 8
    said = cli("workload", "add", "llama 70b", CONFIG, *step, "--per", "token").err
    assert "Assumed --batch 1 --seq 2048" in said and "641 calls a token" in said
    (own,) = listed(cli)
    assert (own["name"], own["per"], own["calls"]) == ("llama 70b", "token", 641)
    assert own["version"] == built_in_workload("llama3-70b-decode").version
    stored, read = (
        cli("problems", *flags, "--format", "json").json()
        for flags in (("--workload", "llama 70b"), ("--problems", CONFIG, *step))
    )
    calls = [
        [(row["problem"], row["family"], row["calls"]) for row in rows] for rows in (stored, read)
    ]
    assert calls[0] == calls[1] and ("gemm-1x1024x8192-nt-bf16-f32-bf16", "gemm", 80) in calls[0]


def test_versions_stay_and_come_back(cli, db, counted):
    ingest(Store(db), [run("a", [result(SMALL, 10), result(LARGE, 100)])])

    def cost(name):
        return cli("workload", "cost", name, "--format", "json").json()[0]["time_us"]

    for steps in (1, 1, 2):
        cli("workload", "add", "w", counted, "--steps", steps)
    first, second = (f"w@{own['version']}" for own in listed(cli, "--all"))
    assert (cost(first), cost(second), cost("w")) == (180, 90, 90)
    assert second in cli("workload", "remove", "w").err and listed(cli) == []
    assert "Unknown workload 'w'" in cli("workload", "cost", "w", status=2).err
    cli("workload", "add", first)
    assert cost("w") == 180


def test_a_prefill_is_never_a_token(cli, db):
    cli("workload", "add", "w", CONFIG, "--phase", "prefill", "--per", "token")
    assert listed(cli)[0]["per"] == "prompt"


def test_a_source_without_counts_gets_no_unit(cli, db, tmp_path):
    (path := tmp_path / "shapes").write_text("GemmTunableOp_Half_TN,tn_64_8_32_ld_32_32_64\n")
    assert "no cost per token" in cli("workload", "add", "w", path, "--per", "token").err
    assert listed(cli)[0]["per"] is None


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["workload", "add", "a,b", CONFIG], "no comma"),
        (["workload", "add", "w", CONFIG, "--per", " "], "--per must be"),
        (["workload", "add", "w", CONFIG, "--tp", 3], "does not divide"),
        (["workload", "add", "w", CONFIG, "--steps", 0], "at least 1"),
        (["workload", "add", "w", "nowhere.json"], "Cannot read nowhere.json"),
        (["workload", "add", "w"], "give a trace, log or config.json"),
        (["workload", "add", "mixtral-decode", "--tp", 2], "Give FILE"),
        (["workload", "remove", "w"], "Unknown workload"),
        (["problems", "--workload", "lama"], "llama3-8b-decode"),
        (["problems", "--tp", 2], "go with --problems"),
    ],
)
def test_bad_input_stores_nothing(cli, db, arguments, message):
    assert message in cli(*arguments, status=2).err
    assert not db.exists()


def test_a_night_takes_the_workloads_and_a_narrower_job_does_not():
    own = built_in_workload("llama3-70b-decode")
    usual, before = planned("cpu")
    every, plan = planned("cpu", [own])
    assert every == usual | own.ids and plan.workloads == [own]
    # Or removing it would leave kernels missing from the same selection.
    assert plan.selection != before.selection
    assert planned("cpu", [own], op=("conv",))[0].isdisjoint(own.ids)
    assert planned("cpu", [own], suite=("quick",))[0] == usual
    assert planned("cpu", workload=(own.name,), workloads=(own,))[0] == own.ids


@pytest.mark.parametrize(("target", "dtype"), [("gfx942", "f8E4M3FNUZ"), ("sm_90", "f8E4M3FN")])
def test_the_device_decides_the_fp8_family(cli, db, tmp_path, target, dtype):
    (path := tmp_path / "log").write_text(FP8_LOG)
    cli("workload", "add", "w", path)
    workloads = tuple(load_workloads(Store(db)))
    for selection in ({"problems": path}, {"workload": ("w",), "workloads": workloads}):
        assert planned(target, **selection)[0] == {f"gemm-32x64x16-nt-{dtype}-f32-f16"}


def test_only_a_gpus_first_whole_night_adds_the_built_in_ones(cli, db):
    def night(target, **selection):
        start_with_built_ins(Store(db), Selection(**selection), target, Context(load_settings()))
        return [own.name for own in load_workloads(Store(db))]

    assert night("cpu") == night("gfx942", op=("conv",)) == night("gfx942", suite=("moe",)) == []
    assert sorted(night("gfx942")) == sorted(built_in_names())
    cli("workload", "remove", "mixtral-decode")
    assert "mixtral-decode" not in night("gfx942")


def test_a_run_brings_its_workloads_but_undoes_no_removal(cli, db):
    carried = as_attributes([built_in_workload("mixtral-decode")])
    ingest(Store(db), [run("a", [result(SMALL)], attributes=carried)])
    cli("workload", "remove", "mixtral-decode")
    ingest(Store(db), [run("b", [result(SMALL)], 2, attributes=carried)])
    assert listed(cli) == []


@pytest.mark.slow
@pytest.mark.usefixtures("brief_processes")
def test_from_a_file_to_a_cost_on_another_machine(cli, cli_process, db, counted, tmp_path):
    cli("workload", "add", "w", counted, "--per", "token")
    cli_process("build", "--workload", "w", "--target", "cpu", "--out", tmp_path / "built")
    cli_process("measure", tmp_path / "built", "--output", file := tmp_path / "run.jsonl")
    other = "--db", tmp_path / "other.duckdb"
    cli("import", file, *other)
    costs = cli("workload", "cost", "w", *other, "--format", "json").json()
    rows = cli("results", *other, "--format", "json").json()
    assert [own["backend"] for own in costs] == ["iree", "torch"]
    for cost in costs:
        times = {r["problem"]: r["time_us"] for r in rows if r["backend"] == cost["backend"]}
        assert cost["time_us"] == pytest.approx(8 * times[SMALL] + times[LARGE])

    said = cli_process(
        "collect", "--device", "cpu", "--op", "gemm", "--dtype", "f32", "--backend", "torch"
    ).err
    assert "w on torch: " in said and " a token." in said
    sides = "--base", "backend=torch", "--head", "backend=iree", "--device", "cpu"
    (change,) = json.loads(cli_process("ab", "--workload", "w", *sides, "--format", "json").out)[
        "workloads"
    ]
    assert (
        change["calls_measured"] == 9 and change["ratio"] == change["head_us"] / change["base_us"]
    )

    cli("check")
    db.unlink()
    cli("rebuild")
    assert [own["name"] for own in listed(cli)] == ["w"]
