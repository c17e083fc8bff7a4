"""Each basis of `confirm`'s verdict, from planted times."""

from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest

from kernwatch.model.alert_settings import AlertSettings
from kernwatch.model.device import Card
from kernwatch.model.run import Measurement
from kernwatch.runner.measure.interleave import MAX_ROUNDS, MIN_ROUNDS, Binary, Timed
from kernwatch.workflows.confirm.judge import Basis, Judge, Suspect, verdict_record

CARD = Card(device="MI300X", target="gfx942", uuid="here")
VERSIONS = {"library": "1"}


def result(**values):
    known = {"status": "ok", "clock": "profiler", "card": "here", "toolchain": VERSIONS}
    return Measurement(**{"problem": "p", "backend": "b"} | known | values)


def settle(
    now_us, *, code=("old", "new"), stored_us=200, library=False, stored=None, python=None, **now
):
    """The kernel was stored at 100 µs and then at `stored_us`. `now_us` is each side's rounds.

    `python` has the hashes that the two sides of a Python file get now.
    """

    def time(binaries, enough):
        sides = now_us[-len(binaries) :]
        timed = [Timed(result(time_us=side[0], **now), runtime=VERSIONS) for side in sides]
        for one, code_hash in zip(timed, python or (), strict=False):
            one.result = replace(one.result, code_hash=code_hash)
        for number in range(MAX_ROUNDS):
            if number >= MIN_ROUNDS and enough(timed):
                break
            for one, side in zip(timed, sides, strict=True):
                one.times_us[number] = side[number % len(side)]
        return timed

    entries = (
        result(code_hash=c, **{"artifact": None if library else c} | (stored or {})) for c in code
    )
    suspect = Suspect(*(Binary(entry, Path()) for entry in entries), 100, stored_us, bool(python))
    settings = AlertSettings(min_changes=(("coarse", 0.2), ("fine", 0.001)))
    return Judge(SimpleNamespace(card=CARD, time=time), settings).settle(suspect)


FAST, SLOW, SAME = [100], [200], {"code": ("one", "one")}


@pytest.mark.parametrize(
    ("now_us", "case", "basis", "cause"),
    [
        ([FAST, SLOW], {}, Basis.BINARIES_DIFFER, "code"),
        ([FAST, [50]], {"stored_us": 50}, Basis.BINARIES_DIFFER, "code"),
        ([SLOW, SLOW], {}, Basis.PERSISTS, "machine"),
        ([[400], SLOW], {}, Basis.PERSISTS, "machine"),
        ([SLOW], SAME, Basis.PERSISTS, "machine"),
        ([FAST, FAST], {}, Basis.GONE, "noise"),
        ([FAST, FAST], {"stored": {"card": "other"}}, Basis.GONE_ON_OTHER_CARD, "machine"),
        ([FAST], SAME | {"stored_us": 101}, Basis.NO_STORED_CHANGE, "noise"),
        ([FAST, [60, 200]], {}, Basis.WIDE_INTERVAL, "unknown"),
        ([FAST, FAST], {"clock": "events"}, Basis.OTHER_CLOCK, "unknown"),
        ([FAST], {"library": True}, Basis.GONE, "noise"),
        ([SLOW], {"library": True}, Basis.NO_OLD_LIBRARY, "unknown"),
        ([SLOW], SAME | {"library": True}, Basis.PERSISTS, "machine"),
        ([FAST], {"library": True, "stored": {"toolchain": {}}}, Basis.OTHER_VERSION, "unknown"),
        ([FAST, FAST], {"python": ("old", "new")}, Basis.GONE, "noise"),
        ([FAST, FAST], {"python": ("other", "new")}, Basis.OTHER_OLD_CODE, "unknown"),
        ([SLOW, SLOW], {"python": ("old", "other")}, Basis.OTHER_NEW_CODE, "unknown"),
        ([FAST, SLOW], {"python": ("other", "another")}, Basis.BINARIES_DIFFER, "code"),
        # One file, and so one build, whose code changed with a Triton that is not here.
        (
            [SLOW, SLOW],
            {"python": ("new", "new"), "stored": {"artifact": "one"}},
            Basis.OTHER_OLD_CODE,
            "unknown",
        ),
        ([FAST, SLOW], {"status": "wrong"}, Basis.DOES_NOT_RUN, "unknown"),
        ([FAST, SLOW], {"suspect": "lost events"}, Basis.LOST_EVENTS, "unknown"),
    ],
)
def test_each_basis_gives_its_cause(now_us, case, basis, cause):
    verdict = settle(now_us, **case)
    assert (verdict.basis, verdict_record(verdict)["cause"]) == (basis, cause)


@pytest.mark.parametrize(
    ("problem", "stored_us", "cause"),
    [
        ("p", 110, "machine"),
        ("coarse", 110, "noise"),
        ("p", 101, "noise"),
        ("fine", 101, "machine"),
    ],
)
def test_each_kernel_is_judged_by_its_own_min_change(problem, stored_us, cause):
    verdict = settle([[stored_us]], stored_us=stored_us, stored={"problem": problem}, **SAME)
    assert verdict.cause == cause
