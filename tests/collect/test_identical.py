"""What proves that a kernel is unchanged, with real backends."""

import pytest

from kernwatch.backends import Backend
from kernwatch.backends.registry import BUILT_IN, get_backend
from kernwatch.backends.torch import TorchBackend
from kernwatch.history.code import to_measurements
from kernwatch.history.results import problem_results
from kernwatch.history.runs import Scope, list_runs
from kernwatch.model.run import Measurement
from kernwatch.ops import kernel_of
from kernwatch.runner.build.pool import Build
from kernwatch.runner.measure.bench import Bench
from kernwatch.runner.measure.host import cpu_card
from kernwatch.store.database import Store
from kernwatch.store.ingest import ingest
from kernwatch.workflows.unchanged import identical_entries
from made_up import result, run

SMALL = "gemm-8x8x8-nn-f32-f32-f32"


class Plugin(TorchBackend):
    pass


class Library(TorchBackend):
    is_library = True


def test_only_the_backends_without_binaries_are_libraries():
    for backend in map(get_backend, BUILT_IN):
        assert backend.is_library == (type(backend).source is Backend.source)


@pytest.mark.parametrize("backend", [Plugin, Library])
def test_only_a_declared_library_gets_a_stand_in_hash(backend):
    bench = Bench(f"{__name__}:{backend.__name__}", cpu_card(), None)
    timed = bench.time(bench.check(Measurement(problem=SMALL, backend="own", status="built"), None))
    assert timed.status == "ok" and bool(timed.code_hash) == (backend is Library)


@pytest.mark.parametrize("backend", ["faulty", "torch"])
def test_a_stored_stand_in_counts_only_for_a_library(faulty, db, tmp_path, backend):
    stored = result(SMALL, backend=backend, code_hash="stand-in", toolchain={"torch": "2"})
    build = Build(target="cpu", root=tmp_path, entries=[Measurement.of(kernel_of(stored), "built")])
    skipped = identical_entries(build, [stored], "abcd", lambda _: {"torch": "2"})
    ingest(store := Store(db), [run("c1", [stored])])
    (read,) = to_measurements(problem_results(store, list_runs(store, Scope()), SMALL))
    assert bool(skipped) == bool(read.code_hash) == (backend == "torch")
    assert not identical_entries(build, [stored], "abcd", lambda _: {"torch": "3"})


def test_changed_since_times_the_same_binary_on_a_new_runtime(cli, db):
    collect = ["collect", "--device", "cpu", "--backend", "iree", "--problem", SMALL]
    collect += ["--confirm-seconds", 0, "--commit"]
    cli(*collect, "aaaa111")
    assert "Skipped 1 kernel" in cli(*collect, "bbbb222", "--changed-since", "aaaa111").err
    cli("compare", "aaaa111", "bbbb222", "--fail-on-regression")
    with Store(db).write() as connection:
        connection.execute(
            """UPDATE results SET toolchain = json_merge_patch(
                   toolchain, '{"iree-runtime-commit": "older"}') WHERE status = 'ok'"""
        )
    cli("compare", "aaaa111", "bbbb222", "--fail-on-regression", status=3)
    assert "1 left to time" in cli(*collect, "cccc333", "--changed-since", "aaaa111").err
