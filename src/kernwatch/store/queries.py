"""Reading the store into frames. Most functions take a connection from `Store.read`."""

import json
from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING

import pandas as pd

from kernwatch.formats import format1
from kernwatch.formats.records import from_json
from kernwatch.model.device import Peak
from kernwatch.model.kernel import Kernel, KernelKey
from kernwatch.model.metric import BUILT_IN_METRICS, Metric
from kernwatch.model.problem import ProblemRecord
from kernwatch.model.run import FAILURES, Revision, now
from kernwatch.store.connecting import Connection

if TYPE_CHECKING:  # Opening a store may upgrade it, which queries it.
    from kernwatch.store.database import Store

# A run's group that starts with this names the run that its parts join, however many they become.
INTO = "run:"
# SQL for a result whose time counts.
USABLE = "status = 'ok' AND suspect IS NULL AND time_us > 0 AND isfinite(time_us)"
# SQL for a result's `code_hash`, or NULL where that proves nothing of its code.
PROVEN_HASH = "CASE WHEN code_hash_kind IS NOT NULL THEN code_hash END"
_DETAIL = (
    *("samples_us", "log", "device_kernels", "metrics"),
    *(name for name in format1.COLUMNS if name != "dtype"),
)


def runs_in(run_keys: Iterable[int]) -> str:
    """An SQL condition. Written out, so that DuckDB can skip the other runs' row groups."""
    keys = sorted({int(key) for key in run_keys}) or [0]
    return f"run_key BETWEEN {keys[0]} AND {keys[-1]} AND run_key IN ({', '.join(map(str, keys))})"


def read_problem_records(
    connection: Connection, ids: Iterable[str] | None = None
) -> dict[str, ProblemRecord]:
    """Those of `ids` that the store has; by default all."""
    wanted = None if ids is None else set(ids)
    rows = connection.execute("FROM problems").fetchall()
    return {
        name: ProblemRecord(
            id=name,
            op=op,
            family=family,
            params=from_json(dict, params),
            dtype=dtype,
            flops=None if flops is None else int(flops),
            bytes=size,
            file=file,
        )
        for name, op, family, params, dtype, flops, size, file in rows
        if wanted is None or name in wanted
    }


def read_file_kernels(
    connection: Connection, op: str, revision: Revision, device: str
) -> list[KernelKey]:
    """A kernel file's, at the last commit at which it loaded. The revision's branch comes first."""
    rows = connection.execute(
        """WITH own AS (
               SELECT problem, backend, variant, commit,
                   (branch = $branch, pull_request IS NULL, position) AS place
               FROM results JOIN kernels USING (kernel_key) JOIN problems USING (problem)
               JOIN run_summary USING (run_key)
               WHERE op = $op AND file IS NOT NULL AND project = $project AND device = $device
                   AND (pull_request IS NULL OR pull_request = $pull_request)
                   AND (source_hash IS NOT NULL OR status IN ('ok', 'built'))
           )
           SELECT DISTINCT problem, backend, variant FROM own
           WHERE commit = (SELECT arg_max(commit, place) FROM own) ORDER BY ALL""",
        {"op": op, "device": device}
        | {name: getattr(revision, name) for name in ("project", "branch", "pull_request")},
    ).fetchall()
    return [KernelKey(*row) for row in rows]


def read_metrics(connection: Connection) -> dict[str, Metric]:
    """Every metric's definition, by its name."""
    return {row[0]: Metric(*row) for row in connection.execute("FROM metrics").fetchall()}


def known_metrics(connection: Connection) -> dict[str, Metric]:
    """The built-in ones first: a result's span gives its idle time, which no run then defined."""
    built_in = {metric.name: metric for metric in BUILT_IN_METRICS}
    return built_in | dict(sorted(read_metrics(connection).items())) | built_in


def read_runs(connection: Connection) -> pd.DataFrame:
    """In the order of history: by commit, and then by time. Hidden runs are left out."""
    return connection.execute(
        "SELECT * EXCLUDE (attributes) FROM run_summary ORDER BY project, position, date, run_key"
    ).df()


def read_git_tag(connection: Connection, name: str) -> dict[str, str]:
    """By project, the tag's commit, as the last run that recorded it saw it."""
    rows = connection.execute(
        """SELECT project, arg_max(attributes, (started, run_key)) FROM run_summary
           WHERE contains(attributes, ?) GROUP BY project""",
        [f"{json.dumps(name)}: "],
    ).fetchall()
    tags = {project: json.loads(text).get("git_tags", {}) for project, text in rows}
    return {project: own[name] for project, own in tags.items() if name in own}


def read_results(
    connection: Connection, run_keys: Iterable[int], *, detail: bool = False
) -> pd.DataFrame:
    """Rows as in the `measurements` view. `detail` adds the bulky columns, and the sizes."""
    left_out = "params" if detail else ", ".join(("params", *_DETAIL))
    return connection.execute(
        f"""SELECT * EXCLUDE ({left_out}), len(samples_us) AS samples FROM all_measurements
            WHERE {runs_in(run_keys)} ORDER BY date, run_key, op, problem, backend, variant"""
    ).df()


def read_checkpoints(connection: Connection, run_keys: Iterable[int]) -> pd.DataFrame:
    return connection.execute(f"FROM checkpoints WHERE {runs_in(run_keys)} ORDER BY time").df()


def read_measured_peaks(connection: Connection, device: str, last_run_key: int) -> list[Peak]:
    """The best seen on the device up to a run, so that later runs do not move its roofline."""
    rows = connection.execute(
        """SELECT dtype, max(tflops), max(max(bandwidth_gbs)) OVER ()
           FROM peaks JOIN run_summary USING (run_key) WHERE device = ? AND run_key <= ?
           GROUP BY dtype ORDER BY dtype""",
        [device, int(last_run_key)],
    ).fetchall()
    return [Peak(dtype, tflops, bandwidth, "measured") for dtype, tflops, bandwidth in rows]


def read_partial_parts(connection: Connection, commit: str) -> list[str]:
    """The ids of a commit's unfinished run files, the newest first."""
    rows = connection.execute(
        """SELECT part FROM parts JOIN runs USING (run_key)
           WHERE starts_with(commit, ?) AND NOT complete
               AND run NOT IN (SELECT run FROM hidden_runs)
           ORDER BY started DESC""",
        [commit],
    ).fetchall()
    return [row[0] for row in rows]


def read_problems(connection: Connection) -> pd.DataFrame:
    """Every problem, with its tags and the backends that take it as each device last had them."""
    latest = connection.execute(
        "SELECT arg_max(run_key, (position, run_key)) FROM run_summary GROUP BY project, device"
    ).fetchall()
    return connection.execute(
        f"""WITH tagged AS (
                SELECT problem, list_sort(list_distinct(flatten(list(tags)))) AS tags
                FROM results JOIN kernels USING (kernel_key)
                WHERE {runs_in(row[0] for row in latest)} GROUP BY problem
            ), refused AS (
                SELECT kernel_key FROM results WHERE {runs_in(row[0] for row in latest)}
                GROUP BY kernel_key HAVING bool_and(status = 'unsupported')
            )
            SELECT problem, op, family, dtype, flops, coalesce(tags, []) AS tags,
                coalesce(backends, []) AS backends, variants
            FROM problems LEFT JOIN tagged USING (problem) JOIN (
                SELECT problem, list(DISTINCT variant) AS variants, list_sort(
                    list(DISTINCT backend) FILTER (kernel_key NOT IN (FROM refused))
                ) AS backends
                FROM kernels WHERE {_shown(connection)} GROUP BY problem
            ) USING (problem)
            ORDER BY flops DESC, problem"""
    ).df()


def _shown(connection: Connection) -> str:
    """A condition that leaves out the kernels which only hidden runs have."""
    query = "SELECT run_key FROM runs JOIN hidden_runs USING (run)"
    if not (hidden := [key for (key,) in connection.execute(query).fetchall()]):
        return "true"
    return f"kernel_key IN (SELECT kernel_key FROM results WHERE NOT ({runs_in(hidden)}))"


def read_parts(connection: Connection, run_key: int) -> pd.DataFrame:
    return connection.execute("FROM parts WHERE run_key = ? ORDER BY shard", [int(run_key)]).df()


def read_toolchains(connection: Connection, run_key: int) -> pd.DataFrame:
    return connection.execute(
        """SELECT DISTINCT backend, toolchain, driver, clock FROM all_measurements
           WHERE run_key = ? ORDER BY ALL""",
        [int(run_key)],
    ).df()


def read_troubles(connection: Connection, run_keys: Iterable[int]) -> pd.DataFrame:
    """The results that failed, were unsupported or invalid, or have a suspect time."""
    return connection.execute(
        f"""SELECT problem, op, backend, variant, device, log,
                CASE WHEN status = 'ok' THEN 'suspect' ELSE status END AS status,
                coalesce(reason, suspect, '') AS reason, list_contains(?, status) AS failed
            FROM all_measurements
            WHERE {runs_in(run_keys)} AND (status NOT IN ('ok', 'built') OR suspect IS NOT NULL)
            ORDER BY problem, backend, variant""",
        [list(FAILURES)],
    ).df()


def read_problem_runs(connection: Connection, problem: str) -> pd.DataFrame:
    return connection.execute(
        """SELECT run_key, backend, variant FROM results JOIN kernels USING (kernel_key)
           WHERE problem = ?""",
        [problem],
    ).df()


def read_problem_results(
    connection: Connection, run_keys: Iterable[int], problem: str
) -> pd.DataFrame:
    return connection.execute(
        f"""FROM all_measurements WHERE {runs_in(run_keys)} AND problem = ?
            ORDER BY time_us NULLS LAST, backend, variant, date""",
        [problem],
    ).df()


def read_builds(connection: Connection, problem: str, backend: str, variant: str) -> pd.DataFrame:
    """A kernel's code hash and statistics in each run, in the order of history."""
    return connection.execute(
        """SELECT project, branch, device, commit, date, commit_date, code_hash, codegen, artifact
           FROM results JOIN kernels USING (kernel_key) JOIN run_summary USING (run_key)
           WHERE problem = ? AND backend = ? AND variant = ?
               AND code_hash_kind IS NOT NULL
           ORDER BY position, date, run_key""",
        [problem, backend, variant],
    ).df()


def read_built_hashes(connection: Connection, kernel: KernelKey) -> dict[int, str]:
    """Its code hash in each run that names its build."""
    rows = connection.execute(
        """SELECT run_key, code_hash FROM results JOIN kernels USING (kernel_key)
           WHERE problem = ? AND backend = ? AND variant = ?
               AND artifact IS NOT NULL AND code_hash IS NOT NULL""",
        list(kernel),
    ).fetchall()
    return dict(rows)


def read_variants(connection: Connection, run_keys: Iterable[int]) -> list[str]:
    rows = connection.execute(
        f"""SELECT variant FROM results JOIN kernels USING (kernel_key) WHERE {runs_in(run_keys)}
            GROUP BY variant ORDER BY count(*) DESC, variant"""
    ).fetchall()
    return [row[0] for row in rows]


def read_variant_runs(connection: Connection, variant: str) -> list[int]:
    rows = connection.execute(
        "SELECT DISTINCT run_key FROM results JOIN kernels USING (kernel_key) WHERE variant = ?",
        [variant],
    ).fetchall()
    return [row[0] for row in rows]


# When each kernel was last attempted on a line: a project's branch or pull request, on a device.
# A kernel that outlasts a whole time budget leaves no result. Such attempts are not history, and
# are kept in a file beside the store, whose loss costs at most a night for each.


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


def read_attempts(store: "Store", revision: Revision, device: str) -> dict[KernelKey, float]:
    """In seconds since 1970. A failure counts, and a hidden run does not."""
    line = _line(revision, device)
    with store.read() as connection:
        rows = connection.execute(_LAST_RESULTS, line).fetchall()
    times = {KernelKey(*kernel): time for *kernel, time in rows}
    for text in _file(store).read_bytes().splitlines() if _file(store).exists() else ():
        with suppress(ValueError):  # A full disk may have cut it short.
            noted_line, (problem, backend, variant), time = json.loads(text)
            if noted_line == line:
                name = KernelKey(problem, backend, variant)
                times[name] = max(times.get(name, 0), datetime.fromisoformat(time).timestamp())
    return times


def add_attempts(
    store: "Store", revision: Revision, device: str, kernels: Collection[Kernel]
) -> None:
    line, time = _line(revision, device), now()
    if kernels:
        with _file(store).open("a") as file:
            file.writelines(f"{json.dumps([line, k.key, time])}\n" for k in kernels)


def _line(revision: Revision, device: str) -> list[object]:
    return [revision.project, revision.branch, device, revision.pull_request]


def _file(store: "Store") -> Path:
    return Path(f"{store.path}.attempts")


# What comparisons and filters read, besides the results themselves.

_NAMES = {
    "op": "op FROM problems",
    "backend": "backend FROM kernels",
    "variant": "variant FROM kernels",
    "problem": "problem FROM kernels",
    "tag": "unnest(tags) FROM results",
}


def read_stored_names(connection: Connection, kind: str) -> set[str]:
    """Every op, backend, variant, problem or tag that the store has."""
    return {name for (name,) in connection.execute(f"SELECT DISTINCT {_NAMES[kind]}").fetchall()}


def read_kernel_names(connection: Connection) -> list[tuple[str, str]]:
    """Each problem and backend."""
    return connection.execute("SELECT DISTINCT problem, backend FROM kernels").fetchall()


def read_job_parts(connection: Connection, run_keys: Iterable[int]) -> pd.DataFrame:
    """Files that were imported into one run are its shards, in their order of arrival."""
    return connection.execute(
        f"""SELECT run_key, run, coalesce(run_group, run) AS job, shards, planned, results,
                coalesce(starts_with(run_group, '{INTO}'), false) AS joined,
                complete AND (joined OR results >= planned) AS finished,
                CASE WHEN coalesce(starts_with(run_group, '{INTO}'), true)
                          AND count(*) OVER (PARTITION BY run_key) = shards
                     THEN row_number() OVER (PARTITION BY run_key ORDER BY parts.rowid)
                     ELSE shard END AS shard
            FROM parts JOIN runs USING (run_key) WHERE {runs_in(run_keys)}"""
    ).df()


def read_last_runs(
    connection: Connection, run_keys: Sequence[int], absent: Sequence[int], untimed: Sequence[int]
) -> dict[int, int]:
    """For each kernel, the last of the runs with a usable time; if `absent`, or with a failure."""
    if not (run_keys and (absent or untimed)):
        return {}
    query = f"""SELECT kernel_key, arg_max(run_key, place) FROM results
                JOIN (SELECT unnest($runs) AS run_key, generate_subscripts($runs, 1) AS place)
                    USING (run_key)
                WHERE {runs_in(run_keys)}
                    AND kernel_key IN (SELECT unnest($absent || $untimed))
                    AND ({USABLE} OR status NOT IN ('ok', 'invalid')
                                     AND kernel_key IN (SELECT unnest($absent::INTEGER[])))
                GROUP BY kernel_key"""
    values = {"runs": run_keys, "absent": absent, "untimed": untimed}
    return dict(connection.execute(query, values).fetchall())
