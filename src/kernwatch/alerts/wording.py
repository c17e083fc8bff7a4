"""Titles and evidence. Alerts are cached with their sentences, so these are below `report`.

Nothing may read them back: tests/alerts/test_facts.py rewords them all.
"""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pandas as pd

from kernwatch.analysis.cause import ChangeGroup, MetricMove, is_excused
from kernwatch.analysis.differences import Difference, Stats, number
from kernwatch.analysis.machine import MachineEvidence
from kernwatch.analysis.traits import Condition, Subject
from kernwatch.history.code import CodeChange
from kernwatch.model.kernel import DEFAULT_VARIANT
from kernwatch.model.metric import (
    COMPILE_TIME,
    IDLE_TIME,
    NO_REFERENCE,
    count_of,
    format_bytes,
    format_change,
    format_move,
    format_noise,
    format_ratio,
    format_time,
    format_value,
    three_digits,
)
from kernwatch.model.occupancy import comparable
from kernwatch.ops import op_words

UNCONFIRMED = "Unconfirmed: waiting for more runs."
_MAX_DIFFERENCES = 6
_FAR_BEYOND = np.log(2)
_BACKENDS = {
    "iree": "IREE",
    "triton": "Triton",
    "wave": "Wave",
    "rocblas": "rocBLAS",
    "hipblaslt": "hipBLASLt",
    "cublas": "cuBLAS",
    "cublaslt": "cuBLASLt",
}
_UNVERSIONED = {
    "source": "the kernel's source",
    "spec": "the tuning spec or the source",
    "flags": "the compiler flags",
    "card": "the card",
}
_FAILURES = {
    "build_failed": "failed to build",
    "run_failed": "failed to run",
    "timeout": "timed out",
    "wrong": "gave wrong answers",
    "unsupported": "became unsupported",
    "not_run": "went missing",
    "suspect": "gave only suspect times",
    "invalid": "gave only invalid times",
}
_FAULTS = {
    "matrix_instructions": "lost matrix instructions",
    "spills": "gained spills",
    "occupancy": "lost occupancy",
}
_RELATIONS = {"equal": "=", "at_least": "≥", "at_most": "≤", "not_multiple": "not a multiple of"}
_OUTCOMES = {
    "code": "the code is the cause",
    "machine": "the code is not the cause; the machine is",
    "noise": "the code is not the cause, and the move has passed",
    "unknown": "not settled",
}


@dataclass(frozen=True, kw_only=True)
class DescribedGroup(ChangeGroup):
    title: str
    # Sentences: what was seen, and what points to the cause.
    evidence: list[str]
    # Its `differences`, such as "triton 3.5 → 3.6".
    changed: list[str]
    # What changed in the code, where that is the cause and its statistics show it.
    explanation: str | None


def describe(group: ChangeGroup) -> DescribedGroup:
    explanation = explain_group(group.code_stats)
    changed = [_difference(part) for part in group.differences[:_MAX_DIFFERENCES]]
    evidence = list(_observations(group))
    if explanation:
        evidence.insert(1 if group.ratio or group.metric else 0, f"In the code: {explanation}.")
    if changed:
        evidence.append(f"What changed between the two sides: {'; '.join(changed)}.")
    if not group.new_commit:
        evidence.append("Both sides are runs of one commit, so no commit is to blame.")
    elif group.suspects and not is_excused(group.cause):
        evidence.append("So the commits may not be to blame.")
    title = _title(group)
    if group.suspects and group.cause != "noise":
        title += f", after {event(group.suspects[0])}"
    if count := group.no_reference_count:
        title += f" ({f'{count:,} with ' * (count < group.kernel_count)}{NO_REFERENCE})"
    return DescribedGroup(
        **vars(group), title=title, evidence=evidence, changed=changed, explanation=explanation
    )


def title_with_cause(title: str, cause: str) -> str:
    """Not stored, since timing the binaries again may change the cause."""
    return f"Machine: {title}" if cause == "machine" else title


def event(difference: Difference) -> str:
    """Such as "triton 3.5 → 3.6" or "a change of the card"."""
    if difference.kind == "card" and difference.new:
        return f"another card ({difference.new})"
    return "a change of " * (difference.kind in _UNVERSIONED) + _difference(difference)


def machine_moved(why: MachineEvidence) -> str:
    if why.kind == "launch_overhead":
        return (
            f"Small kernels all take about {format_time(abs(why.overhead_us))} "
            f"{'more' if why.overhead_us > 0 else 'less'}, whatever their size: launch overhead."
        )
    if why.kind == "unchanged_kernels":
        who = f"{count_of(why.kernel_count, 'kernel')} whose code did not change are"
    elif why.kind == "canaries":
        who = "The canaries, fixed kernels timed in every run, are" + " at least" * why.at_least
    else:
        who = f"Unrelated backends moved together: {_backends(why.backends)} are"
    return f"{who} {format_ratio(why.ratio)}."


def outcome(cause: str) -> str:
    """What timing an alert's binaries again showed."""
    return _OUTCOMES[cause]


def _difference(part: Difference) -> str:
    return _UNVERSIONED.get(part.kind) or f"{part.name} {part.old} → {part.new}"


def _title(group: ChangeGroup) -> str:
    """Such as "Triton attention with seq_kv ≥ 8192: 31 of 34 kernels, 12.0% slower"."""
    if added := group.overhead_us:
        # No shape sets these kernels apart, and no one ratio describes them.
        return (
            f"{_backends(group.subject.backends)} launch overhead: "
            f"{count_of(group.kernel_count, 'small kernel')}, each about "
            f"{format_time(abs(added))} {'slower' if added > 0 else 'faster'}"
        )
    subject = _subject(group.subject, group.kernel_count)
    if move := group.metric:
        return f"{subject}, {_metric_move(move)}"
    if group.ratio is None:
        failure = _FAILURES[group.status] if group.verdict == "broken" else "fixed"
        return f"{subject} {_FAULTS.get(group.fault, failure)}"
    title = f"{subject}, {format_ratio(group.ratio)}"
    if abs(np.log(group.furthest_ratio)) - abs(np.log(group.ratio)) >= _FAR_BEYOND:
        title += f" (up to {three_digits(max(group.furthest_ratio, 1 / group.furthest_ratio))}×)"
    return title


def _subject(subject: Subject, count: int) -> str:
    backends = _backends(subject.backends)
    if subject.kernel:
        problem, variant = subject.kernel
        return f"{backends} {problem}{f' ({variant})' * (variant != DEFAULT_VARIANT)}: 1 kernel"
    what = "kernels"
    if len(subject.backends) == 1 or len(subject.ops) == 1:
        what = _listing(op_words(op).name for op in subject.ops)
    if subject.conditions:
        what += f" with {' and '.join(_condition(own, subject.ops) for own in subject.conditions)}"
    others = f" and {count - subject.hits:,} more" * (count > subject.hits)
    return f"{backends} {what}: {subject.hits:,} of {subject.total:,} kernels{others}"


def _condition(condition: Condition, ops: list[str]) -> str:
    name, relation, value = condition
    if relation == "tagged":
        return f"the tag {value}"
    if isinstance(value, str):
        return f"{value} inputs" if name == "dtype" else f"{name} {value}"
    for op in ops:
        if relation == "equal" and value in range(len(words := op_words(op).values.get(name, ()))):
            return words[int(value)]
    return f"{name} {_RELATIONS[relation]} {value:.15g}"


def _backends(names: Iterable[str]) -> str:
    """As their makers spell them."""
    return _listing(_BACKENDS.get(name, name) for name in names)


def _listing(words: Iterable[str]) -> str:
    *first, last = words
    return f"{', '.join(first)} and {last}" if first else last


def _observations(group: ChangeGroup) -> Iterator[str]:
    if group.metric:
        yield from _metric_observations(group, group.metric)
    elif group.ratio:
        yield _size(group, group.ratio)
        yield from _cause(group)
    elif group.fault:
        yield "Nothing was timed: this is read from the compiled code."
    elif group.status == "not_run":
        yield "The run is complete, and earlier runs of the same selection had results for these."
    for reason, count in group.reasons.most_common(3):
        yield f"{count_of(count, 'kernel')}: {reason.rstrip('.')}."
    if group.verdict == "broken" and group.same_code_count == group.kernel_count:
        yield "The compiled code is the same as when it last worked."


def _metric_move(move: MetricMove) -> str:
    values = move.base, move.head, move.metric.unit
    has_ratio = move.metric != IDLE_TIME and min(move.base, move.head) > 0
    return format_move(move.metric.name, *values) + f" ({format_change(*values)})" * has_ratio


def _metric_observations(group: ChangeGroup, move: MetricMove) -> Iterator[str]:
    count, same = group.kernel_count, group.same_code_count
    whose = "Its" if count == 1 else "The median kernel's"
    threshold = format_value(move.threshold, move.metric.unit)
    yield f"{whose} threshold is a move of {threshold}."
    if move.metric == IDLE_TIME and move.time_us:
        yield (
            f"{whose} call takes {format_time(move.time_us + move.head)}, of which the device is "
            f"busy for {format_time(move.time_us)}. The rest is gaps between its launches."
        )
    if move.on_other_host:
        yield "The host changed, and no kernel with the same code and tools shows how fast it is."
    elif group.cause == "machine":
        yield "Kernels whose code and tools did not change moved alike."
    elif same == count and move.metric == IDLE_TIME:
        yield "The compiled code is the same, so look at the host code and the runtime."
    elif group.cause == "code" and move.metric != COMPILE_TIME:
        yield "The compiled code changed."


def _size(group: ChangeGroup, ratio: float) -> str:
    noise = format_noise(group.noise, group.short_history)
    size, lost = f"{format_ratio(ratio)}, usual noise {noise}", group.time_lost_us
    if group.kernel_count == 1:
        return f"{format_time(group.base_us)} → {format_time(group.base_us + lost)}: {size}."
    return (
        f"The median kernel is {size}; the furthest is {format_ratio(group.furthest_ratio)}. One "
        f"call of each takes {format_time(abs(lost))} {'more' if lost > 0 else 'less'} in all."
    )


def _cause(group: ChangeGroup) -> Iterator[str]:
    count, same = group.kernel_count, group.same_code_count
    these = "this kernel" if count == 1 else f"all {count:,} kernels"
    moved = list(dict.fromkeys(map(machine_moved, group.machine_moved)))
    if group.cause == "machine":
        yield from moved
        if same:
            which = these if same == count else f"{same:,} of the {count:,} kernels"
            yield f"The compiled code of {which} is the same."
        return
    if group.cause == "noise":
        yield f"The compiled code of {these} is the same, and only one run shows the move."
        return
    if group.cause == "code":
        yield f"The compiled code of {these} changed."
    elif same == count:
        has_tool = any(part.kind == "tool" for part in group.differences)
        other = "the runtime" if has_tool or not group.differences else "the host's code"
        yield f"The compiled code of {these} is the same, but {other} is not."
    else:
        yield "There is no code hash on both sides, so these runs do not show the cause."
    if moved:
        yield f"The machine moved too, but that does not account for it. {moved[0]}"
    elif (held := group.machine_held) and held.kind == "canaries":
        yield "The canaries held still."
    elif held:
        yield f"{count_of(held.kernel_count, 'kernel')} whose code did not change held still."


# What changed in a kernel's code, from its statistics.


MAX_PHRASES = 4
_NO_STATISTICS = "the code changed"
_SAME_STATISTICS = "other instructions, with much the same statistics"
# In the order in which they are listed.
_FORMS = {
    "matrix_instructions": "{} uses matrix instructions",
    "spills": "spills {}",
    "occupancy": "occupancy {}",
    "dispatches": "dispatches {}",
    "pipeline": "pipeline {}",
    "tile": "tile {}",
    "matrix_kind": "matrix instruction {}",
    "vgprs": "registers {}",
    "lds_bytes": "LDS {}",
    "threads": "threads {}",
    "workgroups": "workgroups {}",
    "instructions": "instructions {}",
}
_NAMED = ("pipeline", "tile", "matrix_kind")
# These move a little with any change, so they are listed from the ratio `_NOTABLE` on.
_VOLATILE = ("vgprs", "lds_bytes", "instructions")
_NOTABLE = 1.1
_LIMITS = {"registers": ", limited by registers", "lds": ", limited by LDS"}


class _Phrase(NamedTuple):
    # Its place in a sentence, and its direction. Kernels that share both changed alike.
    aspect: tuple[int, bool]
    words: str
    size: float


def explain(base: Stats, head: Stats) -> str:
    """For code whose hash changed: "spills 0 → 48; occupancy 4 → 2 waves"."""
    if not (base and head):
        return _NO_STATISTICS
    phrases = [phrase.words for phrase in _phrases(base, head)]
    return "; ".join(phrases[:MAX_PHRASES]) or _SAME_STATISTICS


def explain_change(change: CodeChange) -> str | None:
    """None unless the code is known to differ."""
    base, head = change.base.result, change.head.result
    differs = base.code_hash and head.code_hash and base.code_hash != head.code_hash
    return explain(base.codegen or {}, head.codegen or {}) if differs else None


def with_explanations(rows: pd.DataFrame) -> pd.DataFrame:
    """Rows of `cause.row_table`, with `explanation` in place of `code_stats`."""
    words = pd.Series([own and explain(*own) for own in rows["code_stats"]], rows.index, object)
    return rows.drop(columns="code_stats").assign(explanation=words)


def explain_group(sides: Sequence[tuple[Stats, Stats]]) -> str | None:
    """What a third or more of the kernels share, in the figures of the median one."""
    known = [(base, head) for base, head in sides if base and head]
    alike: dict[tuple[int, bool], list[_Phrase]] = {}
    for base, head in known:
        for phrase in _phrases(base, head):
            alike.setdefault(phrase.aspect, []).append(phrase)
    if not alike:
        return _SAME_STATISTICS if known else None
    least = min(len(sides) / 3, max(map(len, alike.values())))
    shared = [group for _, group in sorted(alike.items()) if len(group) >= least]
    return "; ".join(_typical(group, len(sides)) for group in shared[:MAX_PHRASES])


def _typical(group: list[_Phrase], total: int) -> str:
    words, count = Counter(phrase.words for phrase in group).most_common(1)[0]
    remarks = ["typical"] * (count < len(group))
    if 2 * count <= len(group):
        key = list(_FORMS)[group[0].aspect[0]]
        if key in _NAMED:
            words, remarks = f"another {_FORMS[key].format('').strip()}", []
        else:
            words = sorted(group, key=lambda phrase: phrase.size)[len(group) // 2].words
    remarks += [f"{len(group):,} of {total:,}"] * (len(group) < total)
    return f"{words} ({', '.join(remarks)})" if remarks else words


def _phrases(base: Stats, head: Stats) -> Iterator[_Phrase]:
    """The most important first."""
    base, head = comparable(base, head)
    for place, (key, form) in enumerate(_FORMS.items()):
        if key in _NAMED:
            old, new = base.get(key), head.get(key)
            if old and new and old != new:
                yield _Phrase((place, True), form.format(f"{old} → {new}"), 0)
            continue
        old, new = number(base, key), number(head, key)
        if old is not None and new is not None and (words := _words(key, old, new, head)):
            yield _Phrase((place, new > old), form.format(words), abs(new - old))


def _words(key: str, old: float, new: float, head: Stats) -> str | None:
    if key == "matrix_instructions":
        # They are counted as written, so only having any or none means something.
        return None if bool(old) == bool(new) else "now" if new else "no longer"
    if old == new or (key in _VOLATILE and max(old, new) < _NOTABLE * min(old, new)):
        return None
    if key == "lds_bytes":
        sizes = (format_bytes(size) if size >= 1024 else f"{size:.0f} B" for size in (old, new))
        return " → ".join(sizes) if abs(new - old) >= 1024 else None
    if key == "occupancy":
        limit = _LIMITS.get(str(head.get("occupancy_limit")), "") if new < old else ""
        return f"{old:g} → {new:g} wave{'s' * (new != 1)}{limit}"
    return f"{old:,.0f} → {new:,.0f}"
