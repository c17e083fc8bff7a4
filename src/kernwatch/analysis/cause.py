"""Why kernels moved, and the words for a group of them. Comparisons and alerts both ask here."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pandas as pd

from kernwatch.analysis.arrays import Array
from kernwatch.analysis.codegen import FAULTS, explain, explain_group
from kernwatch.analysis.grid import STATES
from kernwatch.analysis.machine import MachineMove
from kernwatch.analysis.pairs import FLAGS, Pairs
from kernwatch.analysis.traits import overhead_title, size_of
from kernwatch.model.alert import VERDICTS
from kernwatch.model.metric import count_of, format_ratio, format_time

CARDS_DIFFER = float(np.log(1.25))
"""How far one kernel's time may differ between two cards of a model, beyond the common move."""
EXCUSES = ("machine", "noise")
MACHINE_TITLE = "Machine: "
NO_HASH = "There is no code hash on both sides, so the cause is unknown."
UNCONFIRMED = "Unconfirmed: further runs will tell."
# What changed in a kernel's code, how it got worse, and then the statistics that it had before.
CODE_COLUMNS = ("explanation", "worse_code", "base_codegen")
_NOT_TIMED = "Nothing was timed: this is read from the compiled code."
_FAILING = {
    "build_failed": "failed to build",
    "run_failed": "failed to run",
    "timeout": "timed out",
    "wrong": "gave wrong answers",
    "unsupported": "became unsupported",
}


@dataclass(frozen=True)
class ChangeGroup:
    """Kernels that moved the same way, or broke the same way, for one cause."""

    title: str
    verdict: str
    cause: str
    evidence: list[str]
    # The parts of the fingerprint that differ, and whether the commits are still the suspects.
    changed: list[str]
    blames_commits: bool
    ratio: float | None
    time_lost_us: float
    kernel_count: int
    explanation: str | None
    device: str = ""

    @property
    def rank(self) -> tuple[int, bool, float]:
        return VERDICTS.index(self.verdict), is_excused(self.cause), -abs(self.time_lost_us)


def is_excused(cause: str) -> bool:
    return cause in EXCUSES


def causes_of(
    pairs: Pairs, moved: Array, lasting: Array, threshold: Array, machine: MachineMove
) -> Array:
    """A cause for each series. `lasting` marks the moves that more than one run has shown."""
    grid, expected = pairs.grid, machine.expected
    beyond = np.abs(pairs.move) - np.abs(expected)
    explained = (pairs.move * expected > 0) & (
        beyond <= np.maximum(np.abs(expected) / 2, threshold)
    )
    new_card = pairs.differs(grid.card)
    explained |= new_card & ~pairs.new_code & (beyond <= CARDS_DIFFER)
    family = grid.families * 2 + (pairs.move > 0)
    company = np.bincount(family, moved & pairs.same_code, minlength=1)[family]
    outside = lasting | (~grid.jittery & ((company >= 3) | new_card | pairs.differs(grid.setup)))
    return np.select(
        [~moved, explained, pairs.new_code, ~pairs.same_code, outside],
        ["noise", "machine", "code", "unknown", "machine"],
        "noise",
    )


def failure_causes(pairs: Pairs) -> Array:
    """A kernel that did not build has no hash, so its toolchain, source and flags speak for it."""
    grid = pairs.grid
    edited = pairs.differs(grid.source) | pairs.differs(grid.flags)
    statuses = pairs.base(grid.status), pairs.head(grid.status)
    unbuilt = np.any([status == STATES.index("build_failed") for status in statuses], axis=0)
    code = pairs.new_code | (~pairs.same_code & (edited | (unbuilt & pairs.differs(grid.setup))))
    return np.where(code, "code", "unknown")


def groups_of(pairs: Pairs, rows: Array, verdicts: Array, causes: Array) -> Iterator[Array]:
    """One group for each verdict and cause. Only the machine and noise span backends."""
    status = pairs.head(pairs.grid.status)
    groups: dict[tuple[object, ...], list[int]] = {}
    for row in rows.tolist():
        backend = None if is_excused(causes[row]) else pairs.grid.backends[row]
        failure = status[row] if verdicts[row] == "broken" else pairs.faults[row]
        groups.setdefault((verdicts[row], causes[row], backend, failure), []).append(row)
    return (np.array(group) for group in groups.values())


def describe(
    pairs: Pairs, rows: Array, verdict: str, cause: str, machine: MachineMove, among: Array
) -> ChangeGroup:
    """`among` marks the kernels that could have done the same."""
    grid, moved = pairs.grid, np.zeros(len(among), bool)
    moved[rows] = True
    changed = pairs.changed_parts(rows)
    foreign = [part for part in changed if not part.lower().startswith(grid.project.lower())]
    commits = grid.points["commit"].to_numpy()
    new_commit = bool(np.mean(commits[pairs.base_at[rows]] != commits[pairs.head_at[rows]]) > 0.5)
    suspects = _suspects(foreign, changed, cause)
    blames = new_commit and not is_excused(cause) and (not suspects or foreign != changed)
    ratio, lost = None, 0.0
    if verdict in ("slower", "faster"):
        ratio = float(np.exp(np.median(pairs.move[rows])))
        lost = float((pairs.head_us - pairs.base_us)[rows].sum())
        outcome = f", {size_of(pairs.move[rows])}"
        evidence = [_size(pairs, rows, ratio, lost), *_why(pairs, rows, cause, machine)]
    elif verdict == "worse":
        outcome, evidence = f" {FAULTS[pairs.faults[rows[0]]]}", [_NOT_TIMED]
    else:
        outcome, evidence = _failure(pairs, rows, verdict)
    sides = pairs.code_stats(rows[pairs.new_code[rows]]) if cause == "code" else []
    if explanation := explain_group(sides):
        evidence.insert(0 if ratio is None else 1, f"In the code: {explanation}.")
    if changed:
        evidence.append(f"What changed between the two sides: {'; '.join(changed)}.")
    if not new_commit:
        evidence.append("Both sides are runs of one commit, so no commit is to blame.")
    elif suspects and not is_excused(cause):
        evidence.append("So the commits may not be to blame.")
    title = grid.traits.subject(moved, among) + outcome
    if cause == "machine":
        backends = np.unique(grid.backends[rows]).tolist()
        added = np.array([machine.overheads.get(backend, 0) for backend in backends])
        if ratio and (added * np.log(ratio) > 0).all():
            title = overhead_title(backends, len(rows), float(np.median(added)))
        title = MACHINE_TITLE + title
    if suspects and cause != "noise":
        title += f", after {_after(suspects[0])}"
    return ChangeGroup(
        title, verdict, cause, evidence, changed, blames, ratio, lost, len(rows), explanation
    )


def row_table(
    pairs: Pairs, rows: Array, verdicts: Array | str, causes: Array | str, threshold: Array
) -> pd.DataFrame:
    """The columns that comparisons and alerts share, indexed by series."""
    grid, timed = pairs.grid, pairs.timed[rows]
    base, head = pairs.base(grid.reason)[rows], pairs.head(grid.reason)[rows]
    reasons = np.where(timed, 0, np.where(head > 0, head, base))
    kernels = grid.kernels.iloc[rows]
    columns = {
        "clock": _texts([clock or None for clock in kernels["clock"].tolist()], rows),
        "base_us": pairs.base_us[rows],
        "head_us": pairs.head_us[rows],
        "ratio": pairs.head_us[rows] / pairs.base_us[rows],
        "verdict": verdicts,
        "cause": causes,
        "noise": np.where(timed, pairs.noise[rows] / np.sqrt(2), np.nan),
        "threshold": np.where(timed, np.expm1(np.minimum(threshold[rows], 10)), np.nan),
        "reason": _texts([grid.names.get(code) for code in reasons.tolist()], rows),
        **_code_columns(pairs, rows),
    }
    kept = {name: kernels[name] for name in kernels.columns}
    return pd.DataFrame(kept | columns, index=kernels.index)


def _code_columns(pairs: Pairs, rows: Array) -> dict[str, pd.Series]:
    changed, worse = rows[pairs.new_code[rows]], rows[pairs.faults[rows] != ""].tolist()
    sentences = (explain(*sides) for sides in pairs.code_stats(changed))
    before = pairs.base(pairs.grid.stats)
    columns = (
        dict(zip(changed.tolist(), sentences, strict=True)),
        {row: pairs.faults[row] for row in worse},
        {row: pairs.grid.stats_text(before[row]) for row in worse},
    )
    return {
        name: _texts([texts.get(row) for row in rows.tolist()], rows)
        for name, texts in zip(CODE_COLUMNS, columns, strict=True)
    }


def _texts(values: list[str | None], rows: Array) -> pd.Series:
    """With None where there is none, which pandas would otherwise turn into NaN."""
    return pd.Series(values, rows, object)


def _suspects(foreign: list[str], changed: list[str], cause: str) -> list[str]:
    """A driver or a card cannot change the code, and a new IREE may spell its flags anew."""
    outside = ("driver ", "the card")
    if any(part.startswith("iree-compiler ") for part in changed):
        foreign = [part for part in foreign if part != FLAGS]
    return [part for part in foreign if cause != "code" or not part.startswith(outside)]


def _after(part: str) -> str:
    return f"a change of {part}" if part.startswith("the ") else part


def _size(pairs: Pairs, rows: Array, ratio: float, lost: float) -> str:
    noise = f"usual noise ±{np.median(pairs.noise[rows]) / np.sqrt(2):.1%}"
    if len(rows) == 1:
        base, head = (format_time(side[rows[0]]) for side in (pairs.base_us, pairs.head_us))
        return f"{base} → {head}: {format_ratio(ratio)}, {noise}."
    most = np.exp(pairs.move[rows][np.abs(pairs.move[rows]).argmax()])
    return (
        f"The median kernel is {format_ratio(ratio)}, {noise}; the furthest is "
        f"{format_ratio(most)}. One call of each takes {format_time(abs(lost))} "
        f"{'more' if lost > 0 else 'less'} in all."
    )


def _why(pairs: Pairs, rows: Array, cause: str, machine: MachineMove) -> list[str]:
    count = len(rows)
    these = "this kernel" if count == 1 else f"all {count:,} kernels"
    backends = np.unique(pairs.grid.backends[rows]).tolist()
    moved = list(dict.fromkeys(machine.evidence[b] for b in backends if b in machine.evidence))
    if cause == "machine":
        same = int(pairs.same_code[rows].sum())
        which = these if same == count else f"{same:,} of the {count:,} kernels"
        return [*moved, *([f"The compiled code of {which} is the same."] if same else [])]
    if cause == "noise":
        return [f"The compiled code of {these} is the same, and only one run shows the move."]
    first = f"The compiled code of {these} changed." if cause == "code" else NO_HASH
    if cause != "code" and pairs.same_code[rows].all():
        first = f"The compiled code of {these} is the same, but the runtime is not."
    if moved:
        return [first, f"The machine moved too, but that does not account for it. {moved[0]}"]
    return [first, *([machine.held] if machine.held else [])]


def _failure(pairs: Pairs, rows: Array, verdict: str) -> tuple[str, list[str]]:
    grid = pairs.grid
    side = pairs.head if verdict == "broken" else pairs.base
    status = next(int(code) for code in side(grid.status)[rows] if STATES[code] in _FAILING)
    reasons = Counter(grid.names.get(code) for code in side(grid.reason)[rows].tolist() if code)
    evidence = [
        f"{count_of(n, 'kernel')}: {str(reason).rstrip('.')}."
        for reason, n in reasons.most_common(3)
    ]
    if verdict == "broken" and pairs.same_code[rows].all():
        evidence.append("The compiled code is the same as when it last worked.")
    return f" {_FAILING[STATES[status]]}" if verdict == "broken" else " fixed", evidence
