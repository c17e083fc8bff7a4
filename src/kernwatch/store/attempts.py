"""When each kernel was last attempted on a line: a project's branch or pull request, on a device.

A kernel that outlasts a whole time budget leaves no result. Such attempts are not history, and are
kept in a file beside the store, whose loss costs at most a night for each.
"""

import json
from collections.abc import Collection
from contextlib import suppress
from datetime import datetime
from pathlib import Path

from kernwatch.model.kernel import Kernel
from kernwatch.model.run import Revision, now
from kernwatch.store.database import Store

# A problem's id, a backend and a variant.
KernelName = tuple[str, str, str]

# Only two integer columns of `results` are read, however long the history is.
_LAST_RESULTS = """
WITH line AS (
    SELECT run_key, epoch(coalesce(finished, started)) AS time FROM run_summary
    WHERE kind = 'measured' AND project = ? AND branch = ? AND device = ?
        AND pull_request IS NOT DISTINCT FROM ?
)
SELECT problem, backend, variant, time
FROM (SELECT kernel_key, max(time) AS time FROM results JOIN line USING (run_key) GROUP BY ALL)
JOIN kernels USING (kernel_key)
"""


def name_of(kernel: Kernel) -> KernelName:
    return kernel.problem.id, kernel.backend, kernel.variant


def read_attempts(store: Store, revision: Revision, device: str) -> dict[KernelName, float]:
    """In seconds since 1970. A failure counts, and a hidden run does not."""
    line = _line(revision, device)
    with store.read() as connection:
        rows = connection.execute(_LAST_RESULTS, line).fetchall()
    times = {(problem, backend, variant): time for problem, backend, variant, time in rows}
    for text in _file(store).read_bytes().splitlines() if _file(store).exists() else ():
        with suppress(ValueError):  # A full disk may have cut it short.
            noted_line, (problem, backend, variant), time = json.loads(text)
            if noted_line == line:
                name = problem, backend, variant
                times[name] = max(times.get(name, 0), datetime.fromisoformat(time).timestamp())
    return times


def add_attempts(
    store: Store, revision: Revision, device: str, kernels: Collection[Kernel]
) -> None:
    line, time = _line(revision, device), now()
    if kernels:
        with _file(store).open("a") as file:
            file.writelines(f"{json.dumps([line, name_of(k), time])}\n" for k in kernels)


def _line(revision: Revision, device: str) -> list[object]:
    return [revision.project, revision.branch, device, revision.pull_request]


def _file(store: Store) -> Path:
    return Path(f"{store.path}.attempts")
