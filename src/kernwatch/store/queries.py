"""Reading the store into frames. Each function takes a connection from `Store.read`."""

from collections.abc import Iterable

import pandas as pd

from kernwatch.model.device import Peak
from kernwatch.store.database import Connection


def runs_in(run_keys: Iterable[int]) -> str:
    """An SQL condition. Written out, so that DuckDB can skip the other runs' row groups."""
    keys = sorted({int(key) for key in run_keys}) or [0]
    return f"run_key BETWEEN {keys[0]} AND {keys[-1]} AND run_key IN ({', '.join(map(str, keys))})"


def read_runs(connection: Connection) -> pd.DataFrame:
    """In the order of history: by commit, and then by time. Hidden runs are left out."""
    return connection.execute("FROM run_summary ORDER BY project, position, date, run_key").df()


def read_results(
    connection: Connection, run_keys: Iterable[int], *, detail: bool = False
) -> pd.DataFrame:
    """Rows as in the `measurements` view. `detail` adds the bulky columns."""
    columns = "*" if detail else "* EXCLUDE (samples_us, log, device_kernels)"
    return connection.execute(
        f"""SELECT {columns}, len(samples_us) AS samples FROM all_measurements
            WHERE {runs_in(run_keys)} ORDER BY date, run_key, op, problem, backend, variant"""
    ).df()


def read_names(connection: Connection, column: str) -> list[str]:
    """Every `backend` or `variant` that the store has."""
    query = f"SELECT DISTINCT {column} FROM kernels ORDER BY 1"
    return [row[0] for row in connection.execute(query).fetchall()]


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
