"""The table of `--timings`."""

from collections.abc import Iterable, Mapping

from kernwatch.model.metric import count_of
from kernwatch.report.run_summary import RunSummary
from kernwatch.runner.timings import Part


def timings_text(seconds: Mapping[Part, float], runs: Iterable[RunSummary]) -> str:
    kernels = sum(run.counts.get("ok", 0) for run in runs)
    total = sum(seconds.values())
    rows = [(str(part), seconds[part]) for part in Part if seconds.get(part, 0) >= 0.005]
    width = max(map(len, Part))
    lines = [f"{'':{width}}  Seconds  Share  ms a kernel"]
    for name, spent in [*rows, (f"All, for {count_of(kernels, 'timed kernel')}", total)]:
        each = f"{1000 * spent / kernels:,.1f}" if kernels else "–"
        lines.append(f"{name:{width}}  {spent:7,.2f}  {spent / total:5.0%}  {each:>11}")
    return "\n".join(lines)
