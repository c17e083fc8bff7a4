"""`collect` as a notebook calls it: from any thread, silently, and with a result to read."""

import math
import os
import signal
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import psutil
import pytest

from kernwatch.errors import InputError
from kernwatch.formats.runfile import read_run_file
from kernwatch.history.runs import Scope, list_runs
from kernwatch.model.metric import BUILT_IN_METRICS, Metric
from kernwatch.model.selection import Selection
from kernwatch.runner.progress import Budget, OutOfTime, Progress
from kernwatch.settings import Settings
from kernwatch.workflows.build import BuildRequest, build
from kernwatch.workflows.collect import Collect, collect
from kernwatch.workflows.context import Context
from kernwatch.workflows.measure import MeasureRequest, measure
from kernwatch.workflows.options import (
    BuildOptions,
    ClusterOptions,
    MeasureOptions,
    NightOptions,
    WorkerOptions,
)

SMALL = "gemm-8x8x8-nn-f32-f32-f32"
METRIC = Metric("launches", "count")


def faults(*names):
    variants = tuple(f"fault={name}" for name in names)
    selection = Selection(problem=(SMALL,), backend=("faulty",), variant=variants)
    return Collect(selection=selection, device="cpu", commit="abcd1234")


def in_thread(function, *arguments):
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(function, *arguments).result()


def test_a_selection_is_enough_in_any_thread_and_nothing_is_printed(db, capfd):
    """Outside the main thread, setting a signal's handler would raise."""
    context = Context(Settings(), db)
    request = Collect(selection=Selection(problem=(SMALL,), backend=("iree",)))
    collected = in_thread(collect, request, context)
    (run,) = collected.runs
    assert (run.counts, run.complete, collected.failures) == ({"ok": 1}, True, [])
    assert (collected.store, collected.error) == (db, None)
    assert list(list_runs(context.open_store(), Scope())["run"]) == [run.id]
    assert capfd.readouterr() == ("", "")


def test_failed_steps_are_in_the_result_and_stop_no_other(faulty, db, tmp_path, monkeypatch):
    monkeypatch.setattr("kernwatch.workflows.collect.new_suspects", lambda *_, **__: 1 / 0)
    request = replace(faults("build_error"), output=tmp_path / "results.csv")
    collected = collect(request, Context(Settings(), db))
    assert [run.counts for run in collected.runs] == [{"build_failed": 1}]
    assert [failure.step for failure in collected.failures] == ["measure", "confirm"]
    assert "No kernel is ok" in collected.error and "Confirming stopped" in collected.error
    assert "no such instruction" in request.output.read_text()


def test_only_the_main_thread_may_have_a_time_budget(db):
    request = Collect(night=NightOptions(time_budget="1h"))
    with pytest.raises(InputError, match="Collect from the main thread"):
        in_thread(collect, request, Context(Settings(), db))
    assert not db.exists()


def test_a_limit_on_confirming_needs_no_signal_in_another_thread():
    def enter(budget):
        with budget.enforced():
            return True

    assert in_thread(enter, Budget(600))
    with pytest.raises(OutOfTime):
        in_thread(enter, Budget(0))


def test_an_interrupt_ends_the_workers_and_keeps_the_run_to_resume(faulty, db, monkeypatch):
    (gate := db.parent / "gate").touch()
    monkeypatch.setenv("FAULTY_GATE", str(gate))
    workers, others = set(), set(psutil.Process().children())

    class Interrupting(Progress):
        def advance(self, result):
            if result.status == "ok":
                workers.update(set(psutil.Process().children()) - others)
                os.kill(os.getpid(), signal.SIGINT)

    request = faults("none", "stall")
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            collect(request, Context(Settings(), db, Interrupting()))
    finally:
        signal.signal(signal.SIGINT, before)
    assert workers and not any(worker.is_running() for worker in workers)
    (journal,) = db.with_suffix(".runs").glob("*.jsonl")
    (data,) = read_run_file(journal)
    assert ([result.status for result in data.measurements], data.complete) == (["ok"], False)

    gate.unlink()
    monkeypatch.setattr("faulty_backend.Faulty.metrics", [METRIC])
    request = replace(request, measuring=MeasureOptions(resume=True))
    (run,) = collect(request, Context(Settings(), db)).runs
    assert (run.id, run.counts, run.complete) == (data.run.id, {"ok": 2}, True)
    assert read_run_file(journal)[0].run.metrics == [*BUILT_IN_METRICS, METRIC]


def test_a_run_records_its_selection_and_metrics_through_a_built_folder(
    faulty, db, tmp_path, monkeypatch
):
    monkeypatch.setattr("faulty_backend.Faulty.metrics", [METRIC])
    context, selection = Context(Settings(), db), faults("none", "build_none").selection
    folder, output = tmp_path / "built", tmp_path / "run.jsonl"
    request = BuildRequest(selection=selection, target="cpu", commit="abcd1234", out=folder)
    assert build(request, context).counts == {"built": 1}
    (summary,) = measure(MeasureRequest(folder=folder, output=output), context)
    assert summary.counts == {"ok": 2}
    for path in (output, *db.with_suffix(".runs").glob("*.jsonl")):
        (data,) = read_run_file(path)
        assert data.run.metrics == [*BUILT_IN_METRICS, METRIC]
        assert data.run.selection == {key: list(v) for key, v in selection.parameters().items()}


@pytest.mark.parametrize(
    ("options", "name", "value", "wanted"),
    [
        (WorkerOptions, "timeout", 0.0, "at least 0.001"),
        (WorkerOptions, "timeout", math.nan, "at least 0.001"),
        (BuildOptions, "jobs", 0, "at least 1"),
        (MeasureOptions, "repeat", 1001, "from 1 to 1000"),
        (ClusterOptions, "wait", math.inf, "from 1 to 2592000"),
        (Collect, "confirm_seconds", math.nan, "at least 0"),
    ],
)
def test_a_number_out_of_range_is_refused_for_any_caller(cli, db, options, name, value, wanted):
    flag = f"--{name.replace('_', '-')}"
    message = f"{flag} must be {wanted}, not {value}."
    with pytest.raises(InputError, match=message):
        options(**{name: value})
    assert message in cli("collect", flag, value, status=2).err and not db.exists()
