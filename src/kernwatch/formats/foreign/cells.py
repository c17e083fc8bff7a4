"""The cells and names that many tools write alike."""

import contextlib
import re
from datetime import UTC, datetime, tzinfo

import dateutil.parser

from kernwatch.errors import InputError
from kernwatch.formats.table import Cells, read_number
from kernwatch.model.problem import MODEL
from kernwatch.model.run import iso, parse_date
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
_TRUTHS = {
    **dict.fromkeys(("true", "1", "1.0", "yes", "y", "t", "wahr", "vrai", "verdadero"), True),
    **dict.fromkeys(("false", "0", "0.0", "no", "n", "f", "falsch", "faux", "falso"), False),
}
_NO_VALUE = ("", "-", "--", "n/a", "na", "#n/a", "none", "null")


def words_in(name: str) -> set[str]:
    return set(re.findall(r"[a-z]+", name.lower()))


def backend_in(name: str) -> str | None:
    words = words_in(name)
    fits = (name for name, spellings in _BACKENDS.items() if words & set(spellings.split("|")))
    return next(fits, None)


def backend_named(label: str) -> str | None:
    """Only if that is all that the label says."""
    others = ("aiter", "ck", "cutlass", "cudnn", "miopen")
    return label if label in others else backend_in(label) if label.isalpha() else None


def is_model(problem: str) -> bool:
    return problem.startswith(f"{MODEL}-")


def problem_in(name: str) -> Problem | None:
    """From a file that is named after a problem's id."""
    for found in re.findall(rf"(?=((?:{'|'.join(map(re.escape, op_names()))})-[\w=-]+))", name):
        with contextlib.suppress(InputError):
            return parse_problem(found)
    return None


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
