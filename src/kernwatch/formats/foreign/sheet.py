"""Every reader's input and output, the cells that tools write alike, and checks of a row's time."""

import contextlib
import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime, tzinfo
from functools import lru_cache
from typing import NamedTuple

import dateutil.parser

from kernwatch.errors import InputError, unknown
from kernwatch.formats.store_data import StoreData
from kernwatch.formats.table import Cells, Columns, Table, read_number
from kernwatch.model.alert import Triage
from kernwatch.model.device import listed_devices, listed_peaks
from kernwatch.model.dtypes import parse_dtype
from kernwatch.model.kernel import DEFAULT_VARIANT
from kernwatch.model.problem import MODEL, ProblemRecord
from kernwatch.model.run import (
    NOW,
    RunData,
    is_now,
    iso,
    parse_date,
    parse_new_commit,
    parse_new_date,
)
from kernwatch.ops import Problem, make_problem, op_names, parse_problem

MICROSECONDS = {"ns": 1e-3, "us": 1.0, "ms": 1e3, "s": 1e6}
# The first that fits wins: `iree_gemm_tk` is Wave, which was called TK.
_BACKENDS = {
    "wave": "wave|wavegqa|tk|tkw",
    "hipblaslt": "hipblaslt",
    "rocblas": "rocblas",
    "cublaslt": "cublaslt",
    "cublas": "cublas",
    "triton": "triton",
    "torch": "torch|pytorch",
    "iree": "iree|sharkfa|amdsharkfa",
}
_MAKERS = re.compile(r"\b(amd|instinct|radeon instinct|nvidia|tesla|oam|vf)\b|\((tm|r)\)", re.I)
# Cards whose reported name is not their listed one.
_MODELS = {
    r"h100.*pcie.*": "H100-PCIe",
    r"h100(.*sxm.*|80gbhbm3)": "H100-SXM",
    r"a100.*40gb.*": "A100-40GB",
    r"a100.*80gb.*": "A100-80GB",
    r"mi250x/?mi250": "MI250X",
    r"mi350x?(oam)?": "MI350X",
    r"mi355x?(oam)?": "MI355X",
}


def words_in(name: str) -> set[str]:
    return set(re.findall(r"[a-z]+", name.lower()))


def backend_in(name: str) -> str | None:
    words = words_in(name)
    fits = (name for name, spellings in _BACKENDS.items() if words & set(spellings.split("|")))
    return next(fits, None)


def is_model(problem: str) -> bool:
    return problem.startswith(f"{MODEL}-")


def problem_in(name: str) -> Problem | None:
    """From a file that is named after a problem's id."""
    for found in re.findall(rf"(?=((?:{'|'.join(map(re.escape, op_names()))})-[\w=-]+))", name):
        with contextlib.suppress(InputError):
            return parse_problem(found)
    return None


@lru_cache(maxsize=256)
def usual_device(name: str) -> str:
    """`AMD Instinct MI300X` is MI300X. A device that is not listed keeps its name."""
    model = _squeezed(_MAKERS.sub("", name[:200]))
    listed = {_squeezed(device): device for device in listed_devices()}
    renamed = (device for pattern, device in _MODELS.items() if re.fullmatch(pattern, model))
    return listed.get(model) or next(renamed, name.strip())


def _squeezed(name: str) -> str:
    return re.sub(r"[\s_-]", "", name.lower())


_TRUTHS = {
    **dict.fromkeys(("true", "1", "1.0", "yes", "y", "t", "wahr", "vrai", "verdadero"), True),
    **dict.fromkeys(("false", "0", "0.0", "no", "n", "f", "falsch", "faux", "falso"), False),
}
_NO_VALUE = ("", "-", "--", "n/a", "na", "#n/a", "none", "null")


def read_truth(text: str, name: str) -> bool:
    truth = _TRUTHS.get(text.strip().lower())
    if truth is None:
        raise InputError(f"{name} must be True or False, not {text.strip()[:40]!r}.")
    return truth


def read_date(text: str) -> str:
    """ISO 8601, or a date in UTC that has only one reading, as `03/04/2025` does not."""
    try:
        return parse_date(text)
    except InputError:
        with contextlib.suppress(ValueError, ArithmeticError):
            (moment,) = _date_readings(text.strip())
            if f"{moment.year:04}" in text:
                return iso(moment)
        raise


def _date_readings(text: str) -> set[datetime]:
    """Two defaults expose a missing part.

    `2025/03/04` is in March, and `03.04.2025` in April; any other order is open.
    """
    orders = [False] if text[:4].isdecimal() else [True] if text.count(".") == 2 else [False, True]
    return {
        dateutil.parser.parse(text, default=default, dayfirst=day_first, tzinfos=_only_utc)
        for default in (datetime(2000, 1, 1), datetime(2004, 3, 20))
        for day_first in orders
    }


def _only_utc(name: str | None, offset: int | None) -> tzinfo:
    """dateutil would drop a zone that it does not know, and reads UTC+2 as two hours behind."""
    if offset or name not in (None, "UTC", "GMT"):
        raise ValueError(name)
    return UTC


def is_absent(text: str) -> bool:
    return text.strip().lower() in _NO_VALUE


def optional_number(cells: Cells, name: str) -> float | None:
    return None if is_absent(cells.get(name, "")) else cells.number(name)


def microseconds(real_time: str, unit: str) -> float:
    if unit not in MICROSECONDS:
        raise InputError(f"The time's unit must be ns, us, ms or s, not {unit[:20]!r}.")
    return read_number(real_time, "real_time") * MICROSECONDS[unit]


def is_transposed(text: str, name: str) -> int:
    """BLAS's letters. C, the conjugate, is T for real numbers."""
    if text.upper() not in ("N", "T", "C"):
        raise InputError(f"{name} must be N or T, not {text[:40]!r}.")
    return int(text.upper() != "N")


def column_major_gemm(cells: Cells, flags: tuple[str, str], **others: object) -> Problem:
    """A column-major C = A·B is the row-major Cᵀ = Bᵀ·Aᵀ, on the same memory."""
    trans_b, trans_a = (is_transposed(cells[name], name) for name in flags)
    sizes = {"m": cells.whole("n"), "n": cells.whole("m"), "k": cells.whole("k")}
    return make_problem("gemm", {**sizes, "trans_a": trans_a, "trans_b": trans_b, **others})


def rounding_of(text: str) -> float:
    """How far a printed number may lie from the true one."""
    digits = text.strip().replace(",", ".").partition(".")[2]
    return 0.5 * 10.0 ** -len(digits) if digits.isdecimal() else 0.0


UNITS = ("tflops", "ms")


@dataclass(frozen=True)
class Hints:
    """What the user says of the files. Each field is named as its flag."""

    project: str | None = None
    commit: str | None = None
    branch: str | None = None
    date: str | None = None
    device: str | None = None
    backend: str | None = None
    problem: str | None = None
    dtype: str | None = None
    head_dim: int | None = None
    causal: bool = False
    equal_seqlens: bool = False
    unit: str | None = None
    # For files that are compared or drawn, not stored: missing labels get defaults.
    lenient: bool = False
    # The backend of a file that would otherwise be guessed.
    likely_backend: str | None = None

    def parsed(self) -> "Hints":
        """Checked, and with the commit, the date and the type in their usual spelling."""
        for name, value in vars(self).items():
            if isinstance(value, str) and not value.strip():
                raise InputError(f"--{name} is empty. Give it a value, or leave it out.")
        if self.problem and not is_model(self.problem):
            parse_problem(self.problem)
        if self.unit not in (None, *UNITS):
            raise unknown("unit", str(self.unit), UNITS)
        return replace(
            self,
            commit=self.commit and parse_new_commit(self.commit),
            date=NOW if is_now(self.date) else self.date and parse_new_date(self.date),
            dtype=self.dtype and parse_dtype(self.dtype),
        )


class Stated(NamedTuple):
    """What a file, or one row of it, says of its own run."""

    # Each tool times in its own way, so each has a clock of its own.
    clock: str = ""
    project: str | None = None
    commit: str | None = None
    branch: str | None = None
    date: str | None = None
    device: str | None = None


class Row(NamedTuple):
    """One timing as a file states it, before it is checked."""

    line: int
    problem: Problem | ProblemRecord
    backend: str
    time_us: float | None
    tflops: float | None = None
    variant: str = DEFAULT_VARIANT
    tags: tuple[str, ...] = ()
    code_hash: str | None = None
    status: str = "ok"
    reason: str | None = None
    # Half a unit of the last digit of `tflops`, for a tool that rounds it.
    rounding: float = 0.0
    suspect: str | None = None
    stated: Stated | None = None

    @property
    def key(self) -> tuple[str, str, str]:
        return self.problem.id, self.backend, self.variant


class UnknownFormatError(InputError):
    """In a folder, such a file is skipped."""


class MissingFlagError(InputError):
    """No row of the file can be read until the user says more."""


@dataclass
class Sheet:
    """One file. Another tool's gives `rows`; kernwatch's own give whole `runs`."""

    name: str
    hints: Hints
    format: str = ""
    is_run_file: bool = False
    is_export: bool = False
    stated: Stated = field(default_factory=Stated)
    # What the numbers of rows count: lines, or a JSON file's entries.
    counting: str = "line"
    rows: list[Row] = field(default_factory=list)
    runs: list[RunData] = field(default_factory=list)
    # Of a whole store's export: the same runs as their run files have them, and all else.
    whole: StoreData | None = None
    notes: list[Triage] = field(default_factory=list)
    read: int = 0
    # Rows that only sum up other rows.
    summaries: int = 0
    refused: list[tuple[int, str]] = field(default_factory=list)
    assumptions: dict[str, None] = field(default_factory=dict)
    # The hints that the reader used.
    used: set[str] = field(default_factory=set)

    @property
    def file_name(self) -> str:
        return self.name.rpartition("/")[2].lower()

    def written_by(self, tool: str) -> None:
        self.format, self.stated = tool, self.stated._replace(clock=tool)

    def assume(self, sentence: str) -> None:
        self.assumptions[sentence] = None

    def refuse(self, line: int, reason: object) -> None:
        self.refused.append((line, str(reason)))

    def backend(self, default: str | None = None, *, likely: str = "iree") -> str:
        """The flag, else the file's name, else the only backend that the tool runs."""
        self.used.add("backend")
        named = backend_in(self.file_name)
        if flag := self.hints.backend:
            if named and named != flag:
                self.assume(f"The backend is {flag}, by --backend; the file's name says {named}.")
            return flag
        if named:
            self.assume(f"The backend is {named}, by the file's name.")
            return named
        if default is None and not self.hints.lenient:
            raise MissingFlagError(
                "Neither the file nor its name says which backend ran. Give --backend NAME, such "
                f"as --backend {likely}."
            )
        backend = default or self.hints.likely_backend or likely
        self.assume(f"The backend is {backend}; --backend names another.")
        return backend

    def dtype(self, default: str) -> str:
        """For a file that names no type."""
        self.used.add("dtype")
        if not self.hints.dtype:
            self.assume(f"The type is {default}, the tool's default; --dtype names another.")
        return self.hints.dtype or default

    def read_rows(self, table: Table, read_row: Callable[[int, Cells], Sequence[Row]]) -> None:
        self.each_row(table, lambda line, row: self.rows.extend(read_row(line, table.named(row))))

    def each_row(self, table: Table, take: Callable[[int, list[str]], None]) -> None:
        """A row that cannot be read is refused, and the others go on."""
        self.read += len(table.rows)
        for line, cells in table.rows:
            try:
                table.require_width(cells)
                take(line, cells)
            except MissingFlagError:
                raise
            except InputError as error:
                self.refuse(line, error)


class ToolFormat(NamedTuple):
    """A tool's table, which is recognised by its columns."""

    name: str
    # The columns that each of its layouts needs, that of the time first.
    headers: Sequence[Columns]
    read: Callable[[Sheet, list[Table]], None]

    def fits(self, columns: Columns) -> bool:
        return any(map(set(columns).issuperset, self.headers))


# Checking the time that a row states.

# Times are often printed with three digits, which alone can be 0.5% off.
TOLERANCE = 0.01
SHORTEST_US, LONGEST_US = 1e-6, 1e15


@lru_cache(maxsize=64)
def ceilings(device: str) -> dict[str, float]:
    """The most TFLOP/s that the device can do in each type. f32 may have been run as tf32."""
    peaks = {peak.dtype: peak.tflops for peak in listed_peaks(device)}
    if "tf32" in peaks:
        peaks["f32"] = peaks["tf32"]
    for dtype in [dtype for dtype in peaks if dtype.startswith("f8")]:
        peaks["f8"] = peaks[dtype]
    return peaks


def why_suspect(
    problem: Problem, time_us: float, stated: float | None, device: str, rounding: float = 0.0
) -> str | None:
    """Why a time should not be trusted, if there is a reason."""
    if (flops := problem.flops) is None:
        return None
    tflops, why = flops / 1e6 / time_us, None
    if stated is not None and not abs(stated - tflops) <= TOLERANCE * tflops + rounding:
        why = f"the file says {stated:.4g} TFLOP/s, but its shape and time give {tflops:.4g}"
    above = above_peak(tflops, problem.dtype, device)
    return f"{why}; {above}" if why and above else why or above


def above_peak(tflops: float, dtype: str, device: str) -> str | None:
    peaks = ceilings(device)
    if tflops > (peak := peaks.get(dtype) or peaks.get(dtype[:2], math.inf)):
        return f"{tflops:.5g} TFLOP/s is above {device}'s peak of {peak:.5g} for {dtype}"
    return None


def why_no_time(time_us: float | None) -> str | None:
    if time_us is None:
        return "the row has no time"
    return None if SHORTEST_US < time_us < LONGEST_US else f"{time_us:g} µs cannot be a time"


def checked(row: Row, device: str) -> Row:
    if row.status != "ok":
        return row
    if (why := why_no_time(row.time_us)) or row.time_us is None:
        return row._replace(status="invalid", reason=why, time_us=None)
    if isinstance(row.problem, ProblemRecord):
        return row
    why = why_suspect(row.problem, row.time_us, row.tflops, device, row.rounding)
    return row._replace(suspect=why) if why and not row.suspect else row
