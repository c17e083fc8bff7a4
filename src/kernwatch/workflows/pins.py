"""Pinning a sweep's winners, so that later jobs run them beside the default."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal

import pandas as pd

from kernwatch.analysis.compare import judge_variants
from kernwatch.errors import InputError, NotFoundError
from kernwatch.formats.foreign.cells import is_model
from kernwatch.history.references import load_references
from kernwatch.history.results import (
    best_variants,
    file_kernels,
    load_results,
    load_sides,
    require_known_names,
    select_rows,
    stored_problems,
)
from kernwatch.history.runs import ALIKE, LATEST, Scope, one_project
from kernwatch.model.alert_settings import AlertSettings
from kernwatch.model.device import listed_target
from kernwatch.model.kernel import DEFAULT_VARIANT, KernelKey, parse_variant
from kernwatch.model.run import now
from kernwatch.model.selection import Selection
from kernwatch.runner.plan import Additions
from kernwatch.store.database import Store
from kernwatch.store.logbook import Pin
from kernwatch.store.pins import add_pins, read_pins
from kernwatch.store.workloads import load_workloads
from kernwatch.workflows.context import Context

WhyNot = Literal["default", "noise", "no_default", "always_run", "cannot_run"]


@dataclass(frozen=True)
class Pinned:
    commit: str
    # The pin of each winner, and how many of those are new.
    pins: list[Pin]
    new: int
    # Why each other sweep gave no pin.
    left_out: Counter[WhyNot]


def load_pins(store: Store, project: str, device: str) -> list[KernelKey]:
    """For a job that only builds, `device` is a target, which has the pins of all its devices."""
    pins = (p for p in read_pins(store) if p.project == project and device in (p.device, p.target))
    return sorted({KernelKey(pin.problem, pin.backend, pin.variant) for pin in pins})


def with_stored(store: Store, device: str, additions: Additions) -> Additions:
    """For `plan_job`: the pins, the workloads, and the kernels that each file had."""
    revision = additions.revision
    assert revision is not None
    pinned = load_pins(store, revision.project, device)
    earlier = partial(file_kernels, store, revision, device)
    return replace(additions, pinned=pinned, earlier=earlier, workloads=load_workloads(store))


def pin_winners(scope: Scope, selection: Selection, commit: str | None, context: Context) -> Pinned:
    store, reference = context.open_store(for_reading=True), commit or LATEST
    references = load_references(store, context.settings)
    runs = references.find(references.narrowed(scope, reference), reference)
    if selection.variant:
        selection = replace(selection, variant=(*selection.variant, DEFAULT_VARIANT))
    best = best_variants(load_results(store, runs, selection, detail=True))
    # Of a sweep that was timed on two clocks, the later counts.
    best = best.sort_values("date").drop_duplicates(["device", "problem", "backend"], keep="last")
    faster = set(_beyond_noise(store, runs, best, context.settings.alerts))
    targets = runs.dropna(subset="target").set_index("device")["target"].to_dict()
    pins, left_out, time = [], Counter[WhyNot](), now()
    for row in best.sort_values(["device", "problem", "backend"]).itertuples():
        if why := _why_not(row, faster):
            left_out[why] += 1
            continue
        names = ("project", "device", "problem", "backend", "variant", "commit")
        target = targets.get(row.device) or listed_target(row.device)
        ratio = row.time_us / row.default_us
        pins.append(
            Pin(**{n: getattr(row, n) for n in names}, target=target, ratio=ratio, time=time)
        )
    before = read_pins(store)
    pins = add_pins(store, pins) if pins else []
    return Pinned(runs["commit"].iloc[0], pins, len(set(pins).difference(before)), left_out)


def _beyond_noise(
    store: Store, runs: pd.DataFrame, best: pd.DataFrame, settings: AlertSettings
) -> Iterator[tuple[str, ...]]:
    """The series that a comparison of two variants calls faster, unless their code is the same."""
    for (device, *_), alike in runs[runs["device"].isin(best["device"])].groupby(ALIKE):
        with store.read() as connection:
            grid = load_sides(connection, alike)
        winners = set(best.loc[best["device"] == device, "variant"]) - {DEFAULT_VARIANT}
        for variant in winners.intersection(grid.kernels["variant"]):
            rows = judge_variants(grid, DEFAULT_VARIANT, variant, settings).rows
            for row in rows[(rows["verdict"] == "faster") & (rows["cause"] == "code")].itertuples():
                yield device, row.problem, row.backend, variant, row.clock


def _why_not(row: Any, faster: set[tuple[str, ...]]) -> WhyNot | None:
    if row.variant == DEFAULT_VARIANT:
        return "default"
    if pd.isna(row.default_us):
        return "no_default"
    if (row.device, row.problem, row.backend, row.variant, row.clock) not in faster:
        return "noise"
    is_file = row.record.file is not None
    if is_file and "=" not in row.variant:
        return "always_run"
    try:
        parse_variant(row.variant)  # An imported variant may have any name.
    except InputError:
        return "cannot_run"
    return "cannot_run" if is_model(row.problem) and not is_file else None


def list_pins(store: Store, scope: Scope, selection: Selection) -> list[Pin]:
    if scope.branch:
        raise InputError("A pin holds for every branch. Leave --branch out.")
    with store.read() as connection:
        require_known_names(connection, selection)
    pins = read_pins(store)
    for name in ("project", "device"):
        if wanted := getattr(scope, name):
            pins = [pin for pin in pins if getattr(pin, name).lower() == wanted.lower()]
    if not pins:
        return []
    rows = pd.DataFrame(map(vars, pins)).merge(stored_problems(store), "left", "problem")
    rows["tags"] = rows["tags"].fillna("")
    return [pins[index] for index in select_rows(rows, selection).index]


def remove_pins(store: Store, scope: Scope, selection: Selection) -> list[Pin]:
    """Returns those that it ended."""
    if selection == Selection() and not scope.device:
        raise InputError("Say which pins to end, such as with --problem ID, --op gemm or --device.")
    if not (pins := list_pins(store, scope, selection)):
        raise NotFoundError("No pin fits the selection; `kernwatch pin --list` shows them all.")
    one_project({pin.project for pin in pins})
    add_pins(store, [replace(pin, variant=DEFAULT_VARIANT, ratio=1.0, time=now()) for pin in pins])
    return pins
