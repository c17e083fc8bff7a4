"""Stored runs as their run files had them."""

from contextlib import suppress

from kernwatch.errors import InputError
from kernwatch.formats.packed_runs import packed_name
from kernwatch.formats.published import Progress, progress_of
from kernwatch.formats.runfile import read_run_file
from kernwatch.model.run import RunData
from kernwatch.store.database import Store
from kernwatch.store.salvage import other_parts


def stored_parts(store: Store) -> dict[str, dict[str, Progress]]:
    """Each run's parts."""
    query = "SELECT run, part, complete, results, checkpoints FROM parts JOIN runs USING (run_key)"
    runs: dict[str, dict[str, Progress]] = {}
    with store.read() as connection:
        for run, part, *progress in connection.execute(query).fetchall():
            runs.setdefault(run, {})[part] = Progress(*progress)
    return runs


def run_names(store: Store) -> dict[str, str]:
    """The run that each id means: its own, or that of one of its parts."""
    return {name: run for run, parts in stored_parts(store).items() for name in (*parts, run)}


def whole_run(store: Store, name: str) -> list[RunData]:
    """Its parts, the first stored first. The tables stand in for journals that are not here."""
    query = """SELECT part, complete, results, checkpoints FROM parts JOIN runs USING (run_key)
               WHERE run = $1 ORDER BY part <> $1, parts.rowid"""
    with store.read() as connection:
        rows = connection.execute(query, [name]).fetchall()
    parts = {part: Progress(*progress) for part, *progress in rows}
    whole = [data for part in parts if (data := _from_journal(store, part, parts[part]))]
    if len(whole) < len(parts):
        with store.read() as connection:
            whole += list(other_parts(connection, name, whole))
    return sorted(whole, key=lambda data: list(parts).index(data.run.id))


def _from_journal(store: Store, name: str, stored: Progress) -> RunData | None:
    for file in (packed_name(name).removesuffix(".gz"), packed_name(name)):
        with suppress(InputError):
            for data in read_run_file(store.journal_folder / file):
                if progress_of([data]) == {name: stored}:
                    return data
    return None
