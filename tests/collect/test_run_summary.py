"""What a run came to, as facts and as sentences."""

from dataclasses import replace

import pytest

from kernwatch.model.run import Measurement, RunData
from kernwatch.report.run_summary import failure_text, summarise, summary_text
from made_up import gemm, run


def summary_of(*results, **header):
    measurements = [
        Measurement(problem=gemm(64), backend="iree", **{"status": "ok"} | result)
        for result in results
    ]
    header = {"kind": "measured", "target": "gfx942"} | header
    return summarise(RunData(replace(run("c1", []).run, **header), measurements, complete=True))


def test_suspect_times_are_counted_with_their_commonest_reason():
    reasons = ["the card was throttled", "events were lost", "events were lost", None]
    summary = summary_of(*({"suspect": reason} for reason in reasons))
    assert (summary.suspect, summary.suspect_reason) == (3, "events were lost")
    assert "Suspect: 3 kernels. Most often: events were lost." in summary_text(summary).splitlines()


def test_a_clean_run_is_one_line():
    summary = summary_of({"clock": "profiler", "settled": True})
    assert summary_text(summary) == f"Run {summary.id} on {summary.device}: 1 ok."


def test_a_fallback_clock_is_explained_unless_it_was_chosen():
    summary = summary_of({"clock": "events"})
    assert "iree was timed with the events clock, since the profiler" in summary_text(summary)
    assert summary_text(summary, "events").endswith("iree was timed with the events clock.")
    assert not summary_of({"clock": "host"}, target="cpu").other_clocks


@pytest.mark.parametrize(
    ("statuses", "header", "words"),
    [
        ("wrong ok", {}, None),
        ("built", {"kind": "built"}, None),
        ("unsupported", {"shards": 2}, None),
        ("", {"shards": 2}, None),
        ("", {}, "No kernel is ok. Change the selection."),
        ("unsupported", {}, "reason: it is unsupported. Change the selection."),
        ("unsupported unsupported wrong", {"shards": 2}, "and `kernwatch doctor` checks"),
        ("unsupported build_failed", {"kind": "built"}, "it is build_failed. The compiler's logs"),
    ],
)
def test_a_run_fails_if_nothing_worked(statuses, header, words):
    results = ({"status": status, "reason": f"it is {status}"} for status in statuses.split())
    summary = summary_of(*results, **header)
    assert summary.failed == bool(words)
    assert not words or words in failure_text(summary)
