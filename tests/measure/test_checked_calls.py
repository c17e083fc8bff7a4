"""Every call of a kernel is checked, the timed ones too. On a machine with a GPU, these use it."""

import functools
import re
from dataclasses import replace

import pytest

from kernwatch.model.run import Measurement
from kernwatch.runner.measure import bench, gpus, host, sampling
from kernwatch.runner.measure.lane import check_and_time
from plugins import miscomputing_backend as plugin

PROBLEMS = [
    "gemm-b48-127x96x80-nn-f32-f32-f32",
    "conv-24x14x14x16-3x3x48-s1p1-nhwc-f32-f32",
    "attention-b24-h2x2-s127x96-d64x64-f32",
]


@pytest.fixture(scope="module")
def worker():
    card = next(iter(gpus.list_gpus()), replace(host.cpu_card(), llc_bytes=1 << 20))
    return bench.Bench("plugins.miscomputing_backend:Miscomputing", card, None)


@pytest.fixture(autouse=True)
def fewest_calls(monkeypatch):
    """As for a very slow kernel: these verdicts must not depend on many calls."""
    monkeypatch.setattr(sampling, "SAMPLING_SECONDS", 0)
    monkeypatch.setattr(sampling, "WARM_UP_SECONDS", 0)


def planned(problem, fault):
    return Measurement(problem=problem, backend="plugin", variant=f"fault={fault}", status="built")


def check(worker, problem, fault):
    return worker.check(planned(problem, fault), None)


def as_ab_does(worker, problem, fault):
    checked = check(worker, problem, fault)
    return worker.time(checked) if checked.status == "ok" else checked


def as_collect_does(worker, problem, fault):
    def call(method, *arguments):
        return getattr(worker, method)(*arguments)

    return check_and_time(call, planned(problem, fault), None, None)


@pytest.fixture(params=[as_ab_does, as_collect_does])
def measure(request):
    return request.param


@pytest.mark.parametrize("problem", PROBLEMS)
@pytest.mark.parametrize("fault", plugin.WRONG)
def test_a_kernel_that_is_ever_wrong_gets_no_time(worker, measure, problem, fault):
    result = measure(worker, problem, fault)
    assert (result.status, result.time_us, result.samples_us) == ("wrong", None, [])


@pytest.mark.parametrize("problem", PROBLEMS)
@pytest.mark.parametrize("fault", plugin.HARMLESS)
def test_a_right_kernel_is_timed(worker, measure, problem, fault):
    result = measure(worker, problem, fault)
    assert (result.status, result.reason, result.suspect) == ("ok", None, None)
    assert result.time_us > 0
    assert ("copies an input" in (result.note or "")) == (fault in ("repacks", "owns_its_buffers"))


@pytest.mark.parametrize("types", ["f16-f32-f16", "bf16-f32-bf16", "i8-i32-i32", "i8-i32-i8"])
def test_other_types_both_ways(worker, measure, types):
    problem = f"gemm-96x96x512-nt-{types}"
    statuses = [measure(worker, problem, f).status for f in ("uses_atomics", "remembers")]
    assert statuses == ["ok", "wrong"]


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        ("accumulates", "each call must overwrite all of it"),
        ("skips_a_tile", r"in some of (the next|its) \d+( calls)?: 1,024 of 585,216 values"),
        ("remembers", "not in its second: .* Its input A changes sign between calls"),
        ("clears_an_input", "it writes to its input B"),
    ],
)
def test_the_reason_says_what_went_wrong(worker, measure, fault, words):
    assert re.search(words, measure(worker, PROBLEMS[0], fault).reason)


def test_a_kernel_that_goes_wrong_in_a_later_round_loses_its_earlier_time(worker, monkeypatch):
    def tires(bind, inputs, problem):
        right = bind(inputs)
        return lambda: right() * (not tired)

    tired = False
    monkeypatch.setitem(plugin.WRONG, "tires", tires)
    first = worker.time(check(worker, PROBLEMS[0], "tires"))
    tired = True
    second = worker.time(first)
    assert (first.status, second.status, second.time_us) == ("ok", "wrong", None)


def test_a_time_that_cannot_be_checked_is_suspect(worker, measure, monkeypatch):
    opaque = functools.partial(plugin.owns_its_buffers, calls=2, handle=id)
    monkeypatch.setitem(plugin.WRONG, "opaque", opaque)
    assert "copies both an input and its output" in measure(worker, PROBLEMS[0], "opaque").suspect
    assert measure(worker, PROBLEMS[0], "none").suspect is None


def test_an_output_that_changes_its_size_is_wrong(worker, measure, monkeypatch):
    def shrinks(bind, inputs, problem):
        right = bind(inputs)
        return plugin.counted(lambda number: right()[number == 4 :])

    monkeypatch.setitem(plugin.WRONG, "shrinks", shrinks)
    assert "[47, 127, 96], not f32" in measure(worker, PROBLEMS[0], "shrinks").reason
