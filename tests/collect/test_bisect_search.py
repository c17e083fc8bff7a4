"""The search itself, and the verdict on rounds of times."""

import math
import subprocess
import sys
from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from kernwatch.model.kernel import Kernel
from kernwatch.model.run import Measurement
from kernwatch.ops import parse_problem
from kernwatch.runner.measure.host import cpu_card
from kernwatch.runner.measure.interleave import Binary, Interleaver, Timed, ratio_of
from kernwatch.runner.releases import Releases, parse_release
from kernwatch.workflows.bisect.revisions import ReleaseLine
from kernwatch.workflows.bisect.search import TimeBisection, code_changes, narrow
from kernwatch.workflows.bisect.state import Bisection, bisect_record
from made_up import gemm

PLACES = st.integers(1, 62)


@given(st.integers(1, 63), st.sets(PLACES))
def test_the_range_holds_the_culprit_and_otherwise_only_skipped_places(culprit, broken):
    asked = []

    def side(place):
        asked.append(place)
        return None if place in broken else "new" if place >= culprit else "old"

    low, high = narrow(range(64), side)
    assert low < culprit <= high
    assert set(range(low + 1, high)) <= broken
    assert len(asked) == len(set(asked))


def test_with_nothing_skipped_each_question_halves_the_range():
    def questions(culprit):
        asked = []
        narrow(range(64), lambda place: asked.append(place) or ("old", "new")[place >= culprit])
        return len(asked)

    assert max(map(questions, range(1, 64))) == math.log2(64)


def test_a_long_broken_stretch_elsewhere_is_not_walked_through():
    asked = []

    def side(place):
        asked.append(place)
        return None if 400 < place < 600 else "new" if place >= 77 else "old"

    assert narrow(range(1000), side) == (76, 77)
    assert len(asked) < 15


@given(st.sets(st.integers(1, 63), max_size=9), st.sets(PLACES, max_size=9))
def test_every_change_of_code_is_found(changes, broken):
    def code(place):
        return None if place in broken else str(sum(change <= place for change in changes))

    built = [place for place in range(64) if place not in broken]
    expected = [(a, b) for a, b in pairwise(built) if code(a) != code(b)]
    assert code_changes(0, 63, code) == expected


def timed(times, clock="profiler"):
    result = Measurement(problem="p", backend="iree", status="ok", clock=clock)
    return Timed(result, dict(enumerate(times)))


@pytest.mark.parametrize(
    ("head", "verdict"),
    [
        ([1.1, 2.2, 4.4, 1.1, 3.3, 1.1], "slower"),
        ([0.9, 1.8, 3.6, 0.9, 2.7, 0.9], "faster"),
        ([1.001, 2, 3.99, 1, 3, 1], "same"),
        ([1.3, 1.9, 5, 1.2, 3.5, 1.1], "unclear"),
    ],
)
def test_what_the_machine_does_to_both_cancels(head, verdict):
    assert ratio_of(timed(head), timed([1, 2, 4, 1, 3, 1])).verdict(0.015) == verdict


def test_no_ratio_across_clocks_or_from_few_rounds():
    assert ratio_of(timed([2] * 6), timed([1] * 6, "host")) is None
    assert ratio_of(timed([2] * 5), timed([1] * 6)) is None


def bisect_planted(tmp_path, rounds):
    """`rounds` holds each revision's times. Every revision has a binary of its own."""

    def binary(place):
        entry = Measurement(problem="p", backend="iree", status="built", code_hash=str(place))
        return Binary(entry, tmp_path)

    class Planted(Interleaver):
        def time(self, binaries, enough=None):
            return [timed(rounds[int(one.entry.code_hash)]) for one in binaries]

    names = [f"3.{place}.0" for place in range(len(rounds))]
    line = ReleaseLine(Releases((), print), [parse_release(name) for name in names])
    kernel = Kernel(parse_problem(gemm(64)), "iree")
    with Bisection(line, kernel, "cpu", None, 60, print) as session:
        session.binary = binary
        result = TimeBisection(session, Planted(cpu_card(), 60), min_change=0.1).run()
        session.finish()
    return bisect_record(result)


@pytest.mark.parametrize(
    ("rounds", "words"),
    [
        (
            [[100] * 6, [100] * 6, [90, 100, 120, 130, 140, 150]],
            "3.0.0 and 3.2.0 do not differ beyond the noise (their ratio lies between 0.900",
        ),
        ([[100] * 6, [106] * 6, [113] * 6, [120] * 6], "but no single release shows the change"),
    ],
    ids=["noisy ends", "small steps"],
)
def test_an_unclear_bisection_blames_nothing(tmp_path, rounds, words):
    found = bisect_planted(tmp_path, rounds)
    assert found["summary"].startswith("Unclear: ") and words in found["summary"]
    assert (found["outcome"], found["commit"], found["suspects"]) == ("unclear", None, [])


def test_a_planted_step_is_found(tmp_path):
    found = bisect_planted(tmp_path, [[100] * 6, [100] * 6, [150] * 6, [150] * 6])
    assert (found["outcome"], found["suspects"], found["ratio"]) == (
        "found",
        ["3.2.0"],
        pytest.approx(1.5),
    )


def test_interleaving_needs_no_compiler_and_no_store():
    program = "import sys, kernwatch.runner.job, kernwatch.runner.measure.interleave as turns"
    command = [sys.executable, "-c", f"{program}; print(*sys.modules)"]
    loaded = subprocess.check_output(command, text=True).split()
    assert "kernwatch.runner.measure.interleave" in loaded
    assert not {"duckdb", "pandas", "iree.compiler", "streamlit"} & set(loaded)
