"""Problems: an op with its sizes, layouts and types. Every tensor is row-major."""

import math
import re
from abc import abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, fields
from functools import cached_property, lru_cache
from typing import Any, ClassVar

from kernwatch.errors import InputError, unknown
from kernwatch.model.dtypes import DTYPES, accumulator_of, is_integer, result_of
from kernwatch.model.kernel import Kernel
from kernwatch.model.problem import Problem, TensorSpec
from kernwatch.model.run import Measurement

MAX_SIZE = 2**31 - 1
MAX_BYTES = 2**50
LAYOUTS = ("nhwc_hwcf", "nchw_fchw")
_SWITCHES = ("trans_a", "trans_b", "causal")


class _Checked(Problem):
    def __post_init__(self) -> None:
        for name in OP_COLUMNS[self.op]:
            _check_column(name, getattr(self, name))
        if self.dtype == "i32":
            raise InputError("i32 is a result type; inputs are floats or i8.")
        self._check()
        if self.bytes > MAX_BYTES:
            raise InputError(f"{self.id} has over 1 PiB of tensors; check its sizes.")

    @abstractmethod
    def _check(self) -> None:
        """Refuse columns that do not fit together."""


@dataclass(frozen=True, kw_only=True)
class Gemm(_Checked):
    """`batch` products of an m × k A and a k × n B. A transposed operand is stored so."""

    op: ClassVar[str] = "gemm"
    batch: int = 1
    m: int
    n: int
    k: int
    trans_a: int = 0
    trans_b: int = 0
    dtype: str
    acc_dtype: str
    out_dtype: str

    @cached_property
    def id(self) -> str:
        batch = f"b{self.batch}-" if self.batch > 1 else ""
        layout = "nt"[self.trans_a] + "nt"[self.trans_b]
        types = f"{self.dtype}-{self.acc_dtype}-{self.out_dtype}"
        return f"gemm-{batch}{self.m}x{self.n}x{self.k}-{layout}-{types}"

    @property
    def inputs(self) -> tuple[TensorSpec, ...]:
        a = (self.k, self.m) if self.trans_a else (self.m, self.k)
        b = (self.n, self.k) if self.trans_b else (self.k, self.n)
        return TensorSpec((self.batch, *a), self.dtype), TensorSpec((self.batch, *b), self.dtype)

    @property
    def output(self) -> TensorSpec:
        return TensorSpec((self.batch, self.m, self.n), self.out_dtype)

    @property
    def flops(self) -> int:
        return 2 * self.batch * self.m * self.n * self.k

    def _check(self) -> None:
        allowed = {accumulator_of(self.dtype), *(["f16"] if self.dtype == "f16" else [])}
        if self.acc_dtype not in allowed:
            choices = " or ".join(sorted(allowed))
            raise InputError(f"acc_dtype must be {choices} for {self.dtype}, not {self.acc_dtype}.")
        _check_same_kind(self.dtype, self.out_dtype)


@dataclass(frozen=True, kw_only=True)
class Conv(_Checked):
    """`n` images of h_in × w_in × c under `f` filters of kh × kw."""

    op: ClassVar[str] = "conv"
    n: int = 1
    h_in: int
    w_in: int
    c: int
    kh: int
    kw: int
    f: int
    stride: int = 1
    pad: int = 0
    layout: str = "nhwc_hwcf"
    dtype: str
    out_dtype: str

    @cached_property
    def id(self) -> str:
        return (
            f"conv-{self.n}x{self.h_in}x{self.w_in}x{self.c}-{self.kh}x{self.kw}x{self.f}"
            f"-s{self.stride}p{self.pad}-{self.layout[:4]}-{self.dtype}-{self.out_dtype}"
        )

    @property
    def acc_dtype(self) -> str:
        return accumulator_of(self.dtype)

    @property
    def channels_last(self) -> bool:
        return self.layout == "nhwc_hwcf"

    @property
    def h_out(self) -> int:
        return (self.h_in + 2 * self.pad - self.kh) // self.stride + 1

    @property
    def w_out(self) -> int:
        return (self.w_in + 2 * self.pad - self.kw) // self.stride + 1

    def image_shape(self, height: int, width: int, channels: int) -> tuple[int, ...]:
        if self.channels_last:
            return self.n, height, width, channels
        return self.n, channels, height, width

    @property
    def inputs(self) -> tuple[TensorSpec, ...]:
        window = (self.kh, self.kw)
        filters = (*window, self.c, self.f) if self.channels_last else (self.f, self.c, *window)
        image = self.image_shape(self.h_in, self.w_in, self.c)
        return TensorSpec(image, self.dtype), TensorSpec(filters, self.dtype)

    @property
    def output(self) -> TensorSpec:
        return TensorSpec(self.image_shape(self.h_out, self.w_out, self.f), self.out_dtype)

    @property
    def flops(self) -> int:
        return 2 * self.n * self.h_out * self.w_out * self.c * self.kh * self.kw * self.f

    def _check(self) -> None:
        if self.h_out < 1 or self.w_out < 1:
            raise InputError(
                f"A {self.kh}x{self.kw} filter does not fit a {self.h_in}x{self.w_in} image with "
                f"pad {self.pad}; enlarge the image or the padding."
            )
        _check_same_kind(self.dtype, self.out_dtype)


@dataclass(frozen=True, kw_only=True)
class Attention(_Checked):
    """softmax(Q Kᵀ / √head_dim_qk) V, forward. A causal mask is aligned at the bottom right."""

    op: ClassVar[str] = "attention"
    batch: int = 1
    heads_q: int = 1
    heads_kv: int = 1
    seq_q: int
    seq_kv: int
    head_dim_qk: int
    head_dim_v: int
    causal: int = 0
    dtype: str

    @cached_property
    def id(self) -> str:
        return (
            f"attention-b{self.batch}-h{self.heads_q}x{self.heads_kv}-s{self.seq_q}x{self.seq_kv}"
            f"-d{self.head_dim_qk}x{self.head_dim_v}{'-causal' * self.causal}-{self.dtype}"
        )

    @property
    def out_dtype(self) -> str:
        return result_of(self.dtype)

    @property
    def scale(self) -> float:
        return 1 / math.sqrt(self.head_dim_qk)

    @property
    def inputs(self) -> tuple[TensorSpec, ...]:
        return (
            TensorSpec((self.batch, self.heads_q, self.seq_q, self.head_dim_qk), self.dtype),
            TensorSpec((self.batch, self.heads_kv, self.seq_kv, self.head_dim_qk), self.dtype),
            TensorSpec((self.batch, self.heads_kv, self.seq_kv, self.head_dim_v), self.dtype),
        )

    @property
    def output(self) -> TensorSpec:
        return TensorSpec((self.batch, self.heads_q, self.seq_q, self.head_dim_v), self.out_dtype)

    @property
    def flops(self) -> int:
        pairs = self.seq_q * self.seq_kv
        if self.causal:
            rows = min(self.seq_q, self.seq_kv)
            pairs = rows * self.seq_kv - rows * (rows - 1) // 2
        return 2 * self.batch * self.heads_q * pairs * (self.head_dim_qk + self.head_dim_v)

    def _check(self) -> None:
        if self.heads_q % self.heads_kv:
            raise InputError(
                f"heads_q ({self.heads_q}) must be a multiple of heads_kv ({self.heads_kv})."
            )


_CLASSES: dict[str, Any] = {cls.op: cls for cls in (Gemm, Conv, Attention)}
OPS = tuple(_CLASSES)
OP_COLUMNS = {op: tuple(item.name for item in fields(cls)) for op, cls in _CLASSES.items()}
TEXT_COLUMNS = ("layout", "dtype", "acc_dtype", "out_dtype")


def make_problem(op: str, columns: Mapping[str, Any]) -> Problem:
    """A problem from its columns, with the obvious defaults for those that are left out."""
    if op not in _CLASSES:
        raise unknown("op", op, OPS)
    values = {name: columns[name] for name in OP_COLUMNS[op] if columns.get(name) is not None}
    dtype = values.setdefault("dtype", "f16")
    _check_column("dtype", dtype)
    if op == "gemm":
        values.setdefault("acc_dtype", accumulator_of(dtype))
        values.setdefault("out_dtype", result_of(dtype))
    elif op == "conv":
        values.setdefault("out_dtype", accumulator_of(dtype))
    for name, twin in _SAME_BY_DEFAULT.items():
        if name in OP_COLUMNS[op] and twin in values:
            values.setdefault(name, values[twin])
    cls = _CLASSES[op]
    if missing := [n for n in OP_COLUMNS[op] if n not in values and not hasattr(cls, n)]:
        raise InputError(f"The {op} problem needs a value for {', '.join(missing)}.")
    problem: Problem = cls(**values)
    return problem


_SAME_BY_DEFAULT = {
    "w_in": "h_in",
    "kw": "kh",
    "heads_kv": "heads_q",
    "seq_kv": "seq_q",
    "head_dim_v": "head_dim_qk",
}

# <name> stands for a size and [name] for a word.
_ID_PATTERNS = {
    op: re.compile(
        re.sub(r"\[(\w+)\]", r"(?P<\1>\\w+)", re.sub(r"<(\w+)>", r"(?P<\1>\\d{1,12})", pattern))
    )
    for op, pattern in {
        "gemm": "gemm-(?:b<batch>-)?<m>x<n>x<k>-[layout]-[dtype]-[acc_dtype]-[out_dtype]",
        "conv": "conv-<n>x<h_in>x<w_in>x<c>-<kh>x<kw>x<f>-s<stride>p<pad>-[layout]-[dtype]"
        "-[out_dtype]",
        "attention": "attention-b<batch>-h<heads_q>x<heads_kv>-s<seq_q>x<seq_kv>"
        "-d<head_dim_qk>x<head_dim_v>(?:-causal)?-[dtype]",
    }.items()
}


@lru_cache(maxsize=65536)
def parse_problem(problem_id: str) -> Problem:
    op = problem_id.partition("-")[0]
    if op in _ID_PATTERNS and (match := _ID_PATTERNS[op].fullmatch(problem_id)):
        values: dict[str, Any] = {
            name: text if name in TEXT_COLUMNS else int(text)
            for name, text in match.groupdict().items()
            if text is not None
        }
        layout = values.get("layout", "")
        values |= {
            "trans_a": int(layout.startswith("t")),
            "trans_b": int(layout.endswith("t")),
            "layout": LAYOUTS[layout == "nchw"],
            "causal": int("-causal-" in problem_id),
        }
        problem = make_problem(op, values)
        if problem.id == problem_id:
            return problem
    raise InputError(
        f"{problem_id!r} is not a problem id. Ids look like gemm-4096x4096x4096-nt-f16-f32-f16; "
        "`kernwatch problems` lists them."
    )


def _check_column(name: str, value: Any) -> None:
    if name == "layout":
        if value not in LAYOUTS:
            raise unknown("layout", str(value), LAYOUTS)
    elif name in TEXT_COLUMNS:
        if value not in DTYPES:
            raise unknown("type", str(value), DTYPES)
    else:
        low = 0 if name in (*_SWITCHES, "pad") else 1
        high = 1 if name in _SWITCHES else MAX_SIZE
        if type(value) is not int or not low <= value <= high:
            raise InputError(f"{name} must be a whole number from {low} to {high}, not {value!r}.")


def _check_same_kind(dtype: str, out_dtype: str) -> None:
    if is_integer(dtype) != is_integer(out_dtype):
        raise InputError(
            f"{dtype} inputs cannot give a {out_dtype} result; try out_dtype {result_of(dtype)}."
        )


def kernel_of(result: Measurement) -> Kernel:
    """Needs the code of the result's op, as building and measuring do."""
    return Kernel(parse_problem(result.problem), result.backend, result.variant, tuple(result.tags))
