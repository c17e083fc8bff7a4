"""Each line's alerts in the logbook, as LINE.NUMBER.HASH.parquet.

An alert's id depends on how its nights arrived. Working the alerts out afresh would give some of
them other ids, and so part them from their notes and links.
"""

from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from kernwatch.files import write_whole
from kernwatch.formats import format1
from kernwatch.model.kernel import DEFAULT_VARIANT
from kernwatch.store.connecting import Connection

# What `format1.true_variant` applies to.
NVIDIA_RUNS = "FROM runs WHERE kind = 'measured' AND starts_with(target, 'sm_')"
TORCH_DEFAULT = f"backend = 'torch' AND variant = '{DEFAULT_VARIANT}'"

_HASHES = """
    SELECT line, md5(concat(rules, runs::TEXT, own))[:12] FROM alert_cover LEFT JOIN (
        SELECT line, string_agg(concat(id, state, run, merged_into), '' ORDER BY id) AS own
        FROM alerts GROUP BY line
    ) USING (line)"""
_ROWS = f"""
    SELECT rowid AS place, alert_cover AS cover, {format1.NAMING} AS {format1.NAMING_KEY}
        FROM alert_cover WHERE line = $1
    UNION ALL BY NAME SELECT rowid AS place, alerts AS found FROM alerts WHERE line = $1
    UNION ALL BY NAME SELECT rowid AS place, alert_kernels AS kernel FROM alert_kernels
        WHERE alert IN (SELECT id FROM alerts WHERE line = $1)"""


def changed(connection: Connection, folder: Path) -> Iterator[tuple[Path, bytes, list[Path]]]:
    """The files to write, each with those that it supersedes."""
    files = _by_line(folder)
    for line, mark in connection.execute(_HASHES).fetchall():
        own = files[line]
        if own and own[-1].name.split(".")[2] == mark:
            continue
        rows = _rows(connection, line)
        number = int(own[-1].name.split(".")[1]) + 1 if own else 1
        # A store drops no alert. So a file with other ids is from a store that was lost, and stays.
        ids = _ids(rows)
        older = [path for path in own if _ids(_read(path, ["found"])) <= ids]
        yield folder / f"{line}.{number:08}.{mark}.parquet", _packed(rows), older


def _rows(connection: Connection, line: str) -> pa.Table:
    return connection.sql(_ROWS, params=[line]).to_arrow_table()


def _packed(rows: pa.Table) -> bytes:
    content = pa.BufferOutputStream()
    pq.write_table(rows, content, compression="zstd", write_page_checksum=True)
    return bytes(content.getvalue().to_pybytes())


def _lines(connection: Connection) -> list[str]:
    query = "SELECT line FROM alert_cover UNION SELECT line FROM alerts ORDER BY line"
    return [line for (line,) in connection.execute(query).fetchall()]


def contents(connection: Connection) -> dict[str, bytes]:
    """Each line's file."""
    return {line: _packed(_rows(connection, line)) for line in _lines(connection)}


def add_new_lines(connection: Connection, files: dict[str, bytes]) -> None:
    for line in sorted(files.keys() - _lines(connection)):
        _add(connection, [_unpacked(files[line])])


def save(connection: Connection, folder: Path) -> None:
    for path, content, older in changed(connection, folder):
        write_whole(path, content)
        for superseded in older:
            superseded.unlink()


def damaged(folder: Path) -> list[Path]:
    return [path for own in _by_line(folder).values() for path in own if _read(path) is None]


def restore(connection: Connection, folder: Path) -> None:
    """The alerts of several stores are left without a cover, so that the next update joins them."""
    for paths in _by_line(folder).values():
        _add(connection, [*map(_read, paths)])


def _add(connection: Connection, found: list[pa.Table | None]) -> None:
    tables = [table for table in found if table is not None]
    for table in tables:
        connection.register("kept", table)
        connection.execute(
            """INSERT INTO alert_kernels BY NAME SELECT kernel.* FROM kept
               WHERE kernel.alert IS NOT NULL AND kernel.alert NOT IN (SELECT id FROM alerts)
               ORDER BY place;
               INSERT INTO alerts BY NAME SELECT found.* FROM kept
               WHERE found.id IS NOT NULL AND found.id NOT IN (SELECT id FROM alerts)
               ORDER BY place"""
        )
        if format1.NAMING_KEY not in table.column_names:
            rename_pinned(connection, "SELECT found.id FROM kept")
    if len(tables) == 1:
        connection.execute(
            "INSERT INTO alert_cover BY NAME SELECT cover.* FROM kept WHERE cover IS NOT NULL"
        )


def rename_pinned(connection: Connection, ids: str) -> None:
    """`ids` is a query for the alerts that the first release worked out."""
    old = f"""{TORCH_DEFAULT} AND alert IN ({ids})
              AND alert IN (SELECT id FROM alerts WHERE run IN (SELECT run {NVIDIA_RUNS}))"""
    rows = connection.execute(f"SELECT DISTINCT problem FROM alert_kernels WHERE {old}").fetchall()
    problems = [problem for (problem,) in rows]
    connection.execute(
        f"""UPDATE alert_kernels SET variant = name
            FROM (SELECT unnest(?::TEXT[]) AS pinned, unnest(?::TEXT[]) AS name)
            WHERE problem = pinned AND {old}""",
        [problems, [*map(format1.true_variant, problems)]],
    )


def _by_line(folder: Path) -> dict[str, list[Path]]:
    """The oldest first."""
    files = defaultdict(list)
    for path in sorted(folder.glob(f"*.{'[0-9]' * 8}.*.parquet")):
        files[path.name.split(".")[0]].append(path)
    return files


def _read(path: Path, columns: list[str] | None = None) -> pa.Table | None:
    return _unpacked(path.read_bytes(), columns)


def _unpacked(content: bytes, columns: list[str] | None = None) -> pa.Table | None:
    try:
        file = pq.ParquetFile(pa.BufferReader(content), page_checksum_verification=True)
        return file.read(columns, use_threads=False)
    except (pa.ArrowException, OSError, UnicodeError):
        return None


def _ids(rows: pa.Table | None) -> set[str]:
    return set() if rows is None else set(rows.select(["found"]).flatten()["found.id"].to_pylist())
