"""Comparing two result files, with no store."""

from dataclasses import replace

from kernwatch.analysis.compare import judge_sides
from kernwatch.errors import InputError
from kernwatch.model.selection import Selection
from kernwatch.query.baselines import devices_lacking
from kernwatch.query.compare import Comparison, Sides, coverage_of, summarise
from kernwatch.query.files import open_files
from kernwatch.query.lines import load_sides
from kernwatch.settings import load_settings, unused_settings

_ALIKE = ["device", "kind", "method"]


def compare_files(base: str, head: str, selection: Selection, device: str | None) -> Comparison:
    """Each side is whatever `kernwatch import` reads. Its `base` and `head` are these names."""
    # A file's name may not tell its backend, or tell two different ones.
    backend = selection.backend[0] if len(selection.backend) == 1 else None
    with open_files([base, head], device=device, backend=backend) as files:
        old, new = files.runs
        for name, runs in ((base, old), (head, new)):
            if (count := runs["commit"].nunique()) > 1:
                raise InputError(
                    f"{name} holds {count} commits. Store it with `kernwatch import`, and then "
                    "compare two of them."
                )
        if old["run"].isin(new["run"]).any():
            raise InputError(f"{base} and {head} hold the same run. Give two different ones.")
        parts, pairs, notes = [], [], [*files.notes, *unused_settings()]
        for key, own in new.groupby(_ALIKE):
            alike = old[(old[_ALIKE] == list(key)).all(axis=1)]
            if alike.empty:
                notes.append(f"{base} has no {key[1]} run on {key[0]} by this method.")
            pairs.append((alike, own))
            grid = load_sides(files.store, alike, own)
            parts.append((key[0], judge_sides(grid, None, load_settings().alerts)))
        coverage = replace(coverage_of(files.store, pairs), only_base=devices_lacking(old, new))
        if files.refused[1] and any(judged.rows["gate"].isna().any() for _, judged in parts):
            lost = f"{head} lacks kernels of {base}, and rows of it were refused. Mend those."
            coverage = replace(coverage, unfinished=[*coverage.unfinished, lost])
        sides = Sides("files", base, head, (base, head), None)
        return summarise(files.store, sides, selection, parts, notes, coverage)
