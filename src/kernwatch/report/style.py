"""Colours, markers and names that charts and messages share. The palette is Okabe and Ito's."""

import html
import zlib
from typing import NamedTuple

from kernwatch.model.alert import SHOWN_KINDS, Alert, shown_kind
from kernwatch.model.kernel import DEFAULT_VARIANT
from kernwatch.model.metric import count_of
from kernwatch.ops import op_words

SLOWER, FASTER, NEUTRAL = "#D55E00", "#0072B2", "#8A8F98"
_GREEN, _PINK, _ORANGE, _SKY, _OLIVE = "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#999933"


class Marker(NamedTuple):
    colour: str
    # The same shape, as Plotly and as matplotlib call it.
    symbol: str
    marker: str


class KindWords(NamedTuple):
    sign: str
    name: str
    # In a count.
    noun: str


KIND_WORDS = {
    "failure": KindWords("✕", "Failure", "new failure"),
    "broken_build": KindWords("✕", "Broken build", "broken build"),
    "regression": KindWords("▲", "Regression", "regression"),
    "codegen": KindWords("◆", "Worse code", "code warning"),
    "machine": KindWords("■", "Machine", "machine change"),
    "stale": KindWords("●", "Overdue", "overdue run"),
    "improvement": KindWords("▼", "Improvement", "improvement"),
}
_BACKENDS = {
    "iree": Marker(_GREEN, "circle", "o"),
    "torch": Marker(_ORANGE, "square", "s"),
    "triton": Marker(_PINK, "diamond", "D"),
    "wave": Marker(_SKY, "cross", "P"),
    "rocblas": Marker(_OLIVE, "x", "X"),
    "cublas": Marker(_OLIVE, "x", "X"),
    "hipblaslt": Marker("#8E7CC3", "star", "*"),
    "cublaslt": Marker("#8E7CC3", "star", "*"),
}
_OTHER_BACKENDS = (
    Marker(NEUTRAL, "pentagon", "p"),
    Marker("#A6761D", "hexagon", "h"),
    Marker("#44AA99", "triangle-left", "<"),
    Marker("#AA4499", "triangle-right", ">"),
)
_TYPES = {"f16": _SKY, "bf16": FASTER, "f32": _ORANGE, "i8": _GREEN}
STATUS_NAMES = {
    "ok": "Timed",
    "built": "Built, not run",
    "unsupported": "Unsupported",
    "build_failed": "Did not build",
    "run_failed": "Failed to run",
    "timeout": "Timed out",
    "wrong": "Wrong answer",
    "invalid": "Invalid time",
    "suspect": "Suspect time",
}


def op_name(op: str) -> str:
    return op_words(op).heading


def kind_words(alert: Alert) -> KindWords:
    return KIND_WORDS[shown_kind(alert)]


def counted(alerts: list[Alert]) -> str:
    """Such as "1 new failure and 2 regressions"."""
    kinds = [shown_kind(alert) for alert in alerts]
    *others, last = (
        count_of(kinds.count(k), KIND_WORDS[k].noun) for k in SHOWN_KINDS if k in kinds
    )
    return f"{', '.join(others)} and {last}" if others else last


def backend_mark(backend: str) -> Marker:
    other = _OTHER_BACKENDS[zlib.crc32(backend.encode()) % len(_OTHER_BACKENDS)]
    return _BACKENDS.get(backend, other)


def nth_mark(index: int) -> Marker:
    marks = [*dict.fromkeys(_BACKENDS.values()), *_OTHER_BACKENDS]
    return marks[index % len(marks)]


def type_colour(dtype: str) -> str:
    return _TYPES.get(dtype, _PINK if "E4M3" in dtype else _OLIVE)


def implementation(backend: str, variant: str) -> str:
    return backend if variant == DEFAULT_VARIANT else f"{backend} {variant}"


def plain(text: object) -> str:
    """Plotly reads tags and entities in every label; this keeps users' text as it was typed."""
    return html.escape(str(text), quote=False)
