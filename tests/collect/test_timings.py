"""`--timings`: every moment is in one part, and in the right one."""

import itertools
import re
import time

import pytest

import kernwatch
from kernwatch.runner import timings
from kernwatch.runner.timings import Part, timed


@pytest.fixture
def ticking(monkeypatch):
    """Each look at the clock takes a second."""
    monkeypatch.setattr(timings.time, "perf_counter", itertools.count().__next__)
    timings.switch_to(Part.OTHER)
    timings.take()
    yield
    monkeypatch.undo()
    timings.take()


def test_a_moment_belongs_to_the_innermost_part(ticking):
    with timed(Part.REFERENCE), timed(Part.FIRST_CALLS):
        pass
    assert timings.take() == {Part.OTHER: 2, Part.REFERENCE: 2, Part.FIRST_CALLS: 1}


def test_a_whole_part_keeps_what_is_inside_it(ticking):
    with timed(Part.CANARIES, whole=True), timed(Part.CALLS):
        pass
    assert timings.take() == {Part.OTHER: 2, Part.CANARIES: 3}


def test_the_parts_of_lanes_come_out_of_the_wait_for_them(ticking):
    for _ in range(2):
        timings.add({Part.CALLS: 0.5, Part.OTHER: 0.25}, share=1 / 2)
    assert timings.take() == {Part.OTHER: 0.5, Part.CALLS: 0.5}


def parts_in(text):
    return {name: float(s) for name, s in re.findall(r"^(\S.*?) +([\d.]+) +\d+%", text, re.M)}


@pytest.mark.usefixtures("usual_workers")
def test_the_parts_add_up_to_the_command_and_a_slow_build_and_a_hang_show(cli, faulty):
    kernels = "--backend", "faulty", "--problem", "gemm-8x8x8-nn-f32-f32-f32", "--device", "cpu"
    variants = "--variant", "default,fault=build_hang,fault=hang"
    collect = "collect", *kernels, "--commit", "abcdef1", *variants
    started = time.monotonic()
    parts = parts_in(cli(*collect, "--timeout", 2, "--timings").err)
    elapsed = time.monotonic() - started
    whole = parts.pop("All, for 1 timed kernel")
    assert whole == pytest.approx(sum(parts.values()), abs=0.15)
    assert 0.9 * elapsed < whole <= elapsed + 0.01
    assert parts[Part.BUILD] >= 2 and parts[Part.LOST] >= 2
    # These come from the worker's process, by way of its lane's thread.
    assert parts[Part.CANARIES] > 0 and parts[Part.FLUSH] > 0


def test_from_python_the_table_is_logged_and_leaves_out_what_came_before(db, faulty, caplog):
    timings.add({Part.LOCK: 1000})
    problem = "gemm-8x8x8-nn-f32-f32-f32"
    flags = {"backend": "faulty", "problem": problem, "device": "cpu", "commit": "abcdef1"}
    kernwatch.collect(timings=True, **flags)
    parts = parts_in(caplog.text)
    assert Part.CANARIES in parts and Part.LOCK not in parts
