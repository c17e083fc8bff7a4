"""For each op and backend in a run: the count of each status, and the reasons for all but `ok`.

    kernwatch collect --suite training,serving,moe,scaled --backend iree,torch,triton \\
        --db scratch.duckdb --output RUN_FILE
    python benchmarks/op_coverage.py RUN_FILE

For a run of `kernwatch build`, it also counts the kernels that use matrix instructions. Problems of
an fp8 type that the target lacks are left out, since each has a twin of the target's type.
"""

import argparse
import re
from collections import Counter, defaultdict
from pathlib import Path

from kernwatch.formats.runfile import read_run_file
from kernwatch.model.device import missing_type
from kernwatch.ops import kernel_of, sort_ops


def cell(results: list) -> str:
    counts = Counter(result.status for result in results)
    matrix = sum(bool((result.codegen or {}).get("matrix_instructions")) for result in results)
    text = ", ".join(f"{count} {status}" for status, count in counts.most_common())
    return f"{text}; {matrix} with matrix instructions" if "built" in counts else text


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run_file", type=Path)
    data = read_run_file(parser.parse_args().run_file)[-1]
    table, reasons = defaultdict(list), Counter()
    for result in data.measurements:
        problem, backend = kernel_of(result).problem, result.backend
        lacks_op = result.reason == f"{backend} has no {problem.op}"
        if not lacks_op and not missing_type(problem.dtype, data.run.target):
            table[problem.op, backend].append(result)
            table["all", backend].append(result)
            if result.reason:
                # A wrong result's reason has its values, which differ for each kernel.
                reason = "" if result.status == "wrong" else re.sub(r"\d{3,}", "N", result.reason)
                reasons[f"{problem.op} on {backend}, {result.status}: {reason[:100]}"] += 1
    backends = sorted({backend for _, backend in table})
    print(f"| {data.run.device} | {' | '.join(backends)} |\n|{' --- |' * (1 + len(backends))}")
    for op in [*sort_ops(op for op, _ in table if op != "all"), "all"]:
        print(f"| `{op}` | {' | '.join(cell(table[op, own]) or '–' for own in backends)} |")
    print("", *(f"{count} {text}" for text, count in sorted(reasons.items())), sep="\n")


if __name__ == "__main__":
    main()
