"""Made-up runs for tests of everything downstream of measuring."""

from dataclasses import replace

from kernwatch.formats.format1 import code_hash_kind
from kernwatch.model.kernel import digest
from kernwatch.model.run import Measurement, Revision, Run, RunData

DEVICE = "Made-up device"


def sha(name):
    return (digest(name) * 2)[:40]


def gemm(size, dtype="f16"):
    return f"gemm-{size}x{size}x{size}-nt-{dtype}-f32-{dtype}"


def result(problem, time_us=100.0, **values):
    values = {"backend": "iree", "status": "ok", "clock": "profiler", "noise": 0.002} | values
    made = Measurement(
        problem=problem, time_us=time_us if values["status"] == "ok" else None, **values
    )
    if "code_hash_kind" in values or not made.code_hash:
        return made
    return replace(made, code_hash_kind=code_hash_kind(made))


def run(commit, results, day=1, branch="main", ancestors=(), complete=True, **values):
    """`commit` is any name; `sha` gives its SHA."""
    date = f"2025-{1 + (day - 1) // 28:02}-{1 + (day - 1) % 28:02}T02:00:00Z"
    revision = Revision(
        project=values.pop("project", "iree"),
        branch=branch,
        commit=sha(commit),
        commit_date=date,
        order_source=values.pop("order_source", "git" if ancestors else "date"),
        ancestors=[sha(name) for name in ancestors],
    )
    defaults = {
        "id": f"run-{commit}-{day}",
        "kind": "measured",
        "device": DEVICE,
        "date": date,
        "started": date,
        "planned": len(results),
    }
    header = Run(revision=revision, **defaults | values)
    return RunData(header, list(results), finished=date, complete=complete)
