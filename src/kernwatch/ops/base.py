"""What an op is: a frozen dataclass whose fields are its parameters. Every tensor is row-major.

An op's module is read in the main process, so it imports torch only inside its methods.
"""

from __future__ import annotations

import math
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import MISSING, dataclass, field, fields, replace
from functools import cache, cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

from kernwatch.errors import InputError, unknown
from kernwatch.model.dtypes import COMPUTE_TYPES, DTYPES, FP4, is_integer
from kernwatch.model.problem import Param, ProblemRecord, TensorSpec
from kernwatch.ops import checking
from kernwatch.ops.checking import Block, Check

if TYPE_CHECKING:
    from torch import Tensor

    from kernwatch.model.device import Card

FAMILIES = ("gemm", "conv", "attention", "grouped_gemm", "other")
MAX_SIZE = 2**31 - 1
MAX_BYTES = 2**50
_PLACEHOLDER = r"[<[](\w+)[]>]"
# Annotations are strings in a module that postpones them.
_KINDS = {key: kind for kind in (int, float, str) for key in (kind, kind.__name__)}


class Unsupported(Exception):
    """The backend cannot express this kernel here. The message becomes the stored reason."""


@dataclass(frozen=True)
class Launch:
    """A kernel that is ready to run on its inputs."""

    # Runs the kernel once. Work that is not on torch's stream must be done when it returns.
    call: Callable[[], Any]
    # Turns what `call` returned into the output tensor, or a tuple of several. Never timed.
    output: Callable[[Any], Any] = lambda result: result
    note: str | None = None
    # Gives values for the backend's `metrics`. Called once the kernel has been timed.
    metrics: Callable[[], Mapping[str, float]] = dict


@dataclass(frozen=True)
class ParamRule:
    """One field of an op, with what `param` says of it."""

    default: Any = MISSING
    minimum: int | None = None
    choices: Collection[str] = ()
    words: Sequence[str] = ()
    tiled: bool = False
    name: str = ""
    kind: type | None = None

    @property
    def required(self) -> bool:
        return self.default is MISSING

    @property
    def is_dtype(self) -> bool:
        return bool(self.choices) and set(self.choices) <= set(COMPUTE_TYPES)

    def default_in(self, problem: Problem) -> Any:
        return self.default(problem) if callable(self.default) else self.default

    def validated(self, value: Any) -> Any:
        if self.kind is int:
            low, high = self.minimum, len(self.words) - 1 if self.words else MAX_SIZE
            if low is None:
                low = 0 if self.words else min(1, self.default if type(self.default) is int else 1)
            if type(value) is not int or not low <= value <= high:
                raise self._refusal(f"a whole number from {low} to {high}", value)
        elif self.kind is float:
            if type(value) not in (int, float) or not math.isfinite(value):
                raise self._refusal("a finite number", value)
            if self.minimum is not None and value < self.minimum:
                raise self._refusal(f"at least {self.minimum}", value)
            return value + 0.0  # 1 and 1.0 are one problem, and so are 0.0 and -0.0.
        elif value == FP4 and self.is_dtype and FP4 not in self.choices:
            raise InputError(f"Only the inputs of scaled_gemm, with scaling mx, can be {FP4}.")
        elif self.is_dtype and value in DTYPES and self.choices and value not in self.choices:
            raise self._refusal(f"one of {', '.join(self.choices)} for this op", value)
        elif self.choices and value not in self.choices:
            raise unknown("type" if self.is_dtype else self.name, str(value), self.choices)
        elif type(value) is not str or not re.fullmatch(r"[\w.]+", value, re.ASCII):
            raise self._refusal("a word of letters, digits, _ and .", value)
        return value

    def _refusal(self, wanted: str, value: Any) -> InputError:
        return InputError(f"{self.name} must be {wanted}, not {value!r}.")


def param(
    default: Param | Callable[[Any], Param] | None = None,
    *,
    minimum: int | None = None,
    choices: Collection[str] = (),
    words: Sequence[str] = (),
    tiled: bool = False,
) -> Any:
    """A field of an op that needs more than a type and a plain default.

    `default` may be a function of the problem, which reads the fields above this one. An int starts
    at 1, or at its default if that is lower, unless `minimum` is given. `words` name the values 0,
    1… of a switch in an alert's title. `tiled` lets a title say that a size is no multiple of 64.
    """
    spec = ParamRule(MISSING if default is None else default, minimum, choices, words, tiled)
    return field(default=None if callable(default) else spec.default, metadata={"spec": spec})


@cache
def param_rules(op: type[Problem]) -> dict[str, ParamRule]:
    specs = {}
    for item in fields(op):  # type: ignore[arg-type]
        spec = item.metadata.get("spec") or ParamRule(item.default)
        choices = spec.choices or (DTYPES if item.name == "dtype" else ())
        kind = _KINDS.get(item.type)
        specs[item.name] = replace(spec, name=item.name, kind=kind, choices=choices)
    return specs


class Problem(ABC):
    """An op with its sizes, layouts and types. An instance is always valid.

    An op needs its name, its fields, `inputs`, `output` or `outputs`, and `reference`.
    """

    op: ClassVar[str]
    family: ClassVar[str] = "other"
    # How it is written in a sentence and as a heading; by default, as `op`.
    display_name: ClassVar[str] = ""
    display_heading: ClassVar[str] = ""
    # A plug-in's problems: a CSV file, or each one's parameters and perhaps its `suite` and `tag`.
    # Those of a built-in op are in kernels/suites/, in the file of its name.
    shapes: ClassVar[Path | Sequence[Mapping[str, Param]]] = ()
    # The parameters of a tiny problem for `doctor`; by default, the first of `shapes`.
    example: ClassVar[Mapping[str, Param]] = {}
    # A row of a list that has this column, and no `op`, is of this op.
    key_param: ClassVar[str | None] = None
    # The parameters that `id_stem` spells. Adding one would change ids, and so end their series.
    stem_params: ClassVar[Sequence[str]] = ()
    # A short way to give `stem_params`, `id_stem` and `parse_stem`, as a pattern of `match_stem`.
    stem_pattern: ClassVar[str] = ""
    # For the reason of a wrong result; by default, the inputs are numbered.
    input_names: ClassVar[Sequence[str]] = ()
    # True if negating `negated_input` just negates every output, which saves a second reference.
    is_linear: ClassVar[bool] = False
    # The variant keys that `torch_call` takes as keywords.
    torch_variant_keys: ClassVar[Sequence[str]] = ()
    # Parameters that a list may set, and that have no reference and so no backend.
    listed_only: ClassVar[Sequence[str]] = ()

    # The type that it computes in. Without such a field, that of its first input of floats, if any.
    dtype: str

    def __init_subclass__(cls) -> None:
        if pattern := vars(cls).get("stem_pattern"):
            cls.stem_params = re.findall(_PLACEHOLDER, pattern)

    def __post_init__(self) -> None:
        for name, spec in param_rules(type(self)).items():
            value = getattr(self, name)
            value = spec.validated(spec.default_in(self) if value is None else value)
            object.__setattr__(self, name, value)
        if not hasattr(self, "dtype"):
            object.__setattr__(self, "dtype", self.inputs[self._first_floats or 0].dtype)
        self.validate()
        tensors = (*self.inputs, *self.outputs)
        if not all(isinstance(spec, TensorSpec) for spec in tensors):
            raise TypeError("`inputs` and `outputs` must be tuples of TensorSpec, such as `(x,)`")
        for shape, dtype in tensors:
            if dtype not in DTYPES:
                raise unknown("type", dtype, DTYPES)
            if min(shape, default=1) < 1:
                raise InputError(f"{self.id} has an empty tensor, {list(shape)}; check its sizes.")
        if sum(spec.bytes for spec in tensors) > MAX_BYTES:
            raise InputError(f"{self.id} has over 1 PiB of tensors; check its sizes.")

    def validate(self) -> None:  # noqa: B027
        """Raise `InputError` for parameters that do not fit together."""

    def why_undefined(self) -> str | None:
        """Why no backend can run this problem, although a list or an imported file may name it."""
        named = self.named_params if self.listed_only else {}
        return self._not_run(*(name for name in self.listed_only if name in named))

    def _not_run(self, *names: str) -> str | None:
        values = ", ".join(f"{name}={getattr(self, name)}" for name in names)
        return f"no backend runs {self.op} with {values}" if names else None

    @cached_property
    def id(self) -> str:
        """A readable name from which `parse_problem` gives this problem back."""
        named = (f"-{name}={value}" for name, value in self.named_params.items())
        return self.id_stem + "".join(named).replace("e+", "e")

    @property
    def id_stem(self) -> str:
        """An op may spell its `stem_params` after its name, in a short form of its own."""
        stem = re.sub(_PLACEHOLDER, lambda name: str(getattr(self, name[1])), self.stem_pattern)
        return f"{self.op}-{stem}" if stem else self.op

    @classmethod
    def parse_stem(cls, stem: str) -> dict[str, Any] | None:
        """The parameters that `id_stem` spells; None if `stem` is none."""
        return match_stem("-".join(filter(None, [cls.op, cls.stem_pattern])), stem)

    @property
    def params(self) -> dict[str, Param]:
        return {name: getattr(self, name) for name in param_rules(type(self))}

    @property
    def named_params(self) -> dict[str, Param]:
        """Those outside the stem and not at their default. So a new parameter changes no id."""
        return {
            name: getattr(self, name)
            for name, spec in param_rules(type(self)).items()
            if name not in self.stem_params and getattr(self, name) != spec.default_in(self)
        }

    @property
    @abstractmethod
    def inputs(self) -> tuple[TensorSpec, ...]: ...

    @property
    def output(self) -> TensorSpec:
        """Of an op that has just one."""
        (only,) = self.outputs
        return only

    @property
    def outputs(self) -> tuple[TensorSpec, ...]:
        return (self.output,)

    @property
    def flops(self) -> int | None:
        return None

    @property
    def bytes(self) -> int:
        """Every input read once and every output written once."""
        return sum(tensor.bytes for tensor in (*self.inputs, *self.outputs))

    def record(self) -> ProblemRecord:
        return ProblemRecord(
            id=self.id,
            op=self.op,
            family=self.family,
            params=self.params,
            dtype=self.dtype,
            flops=self.flops,
            bytes=self.bytes,
        )

    def make_inputs(self, device: str, seed: int) -> list[Tensor]:
        """Random, because zeros draw less power and run faster than real data.

        An op with an input that cannot be any value, such as indices, makes its own from `seed`.
        """
        return checking.random_inputs(self, device, seed)

    @property
    def negated_input(self) -> int | None:
        """The input that changes sign between calls, so that a stale result is wrong.

        By default the first that holds floats, and so never indices. None if no input may.
        """
        return self._first_floats

    def negate(self, tensor: Tensor) -> Tensor:
        """Change the sign of `negated_input`, in place. For values that are packed into bytes."""
        is_fp8 = tensor.is_floating_point() and tensor.element_size() == 1
        return tensor.copy_(tensor.half().neg_()) if is_fp8 else tensor.neg_()

    @property
    def _first_floats(self) -> int | None:
        return next((at for at, spec in enumerate(self.inputs) if not is_integer(spec.dtype)), None)

    def reference(self, *inputs: Tensor) -> Any:
        """The right output, or a tuple of several, in plain torch. Floats come as f64."""
        raise NotImplementedError

    @property
    def tolerance(self) -> float:
        """The error allowed beyond rounding, as a share of the reference's root mean square."""
        roundoff = max(checking.result_roundoff(self, spec) for spec in self.outputs)
        return min(max(8 * roundoff, 1e-4), 2**-4)

    def reference_blocks(
        self, inputs: Sequence[Tensor], outputs: Sequence[Tensor]
    ) -> Iterator[Block]:
        """For an op whose reference is too big to make at once, or needs a finer tolerance."""
        return checking.whole_blocks(self, inputs, outputs)

    @property
    def workspace_bytes(self) -> int:
        """What `reference_blocks` needs: by default, a few copies of each tensor in f64."""
        return 4 * 8 * sum(math.prod(shape) for shape, _ in (*self.inputs, *self.outputs))

    def check(self, inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> Check:
        """Each of `outputs` is contiguous, and stacks the results of some calls on a first axis."""
        if (error := checking.largest_error(self, self.reference_blocks(inputs, outputs))) <= 1:
            return Check(error, None)
        return checking.compare(self, self.reference_blocks(inputs, outputs), outputs)

    def torch_call(self, inputs: Sequence[Tensor], card: Card) -> Launch:
        """torch's own kernel. The backend `torch` runs every op that has this."""
        raise NotImplementedError

    @classmethod
    def defines(cls, member: str) -> bool:
        return getattr(cls, member) is not getattr(Problem, member)


def match_stem(pattern: str, text: str) -> dict[str, Any] | None:
    """In `pattern`, <name> stands for a size and [name] for a word."""
    expression = re.sub(r"<(\w+)>", r"(?P<\1>\\d{1,12})", pattern)
    match = re.fullmatch(re.sub(r"\[(\w+)\]", r"(?P<\1>\\w+)", expression), text)
    return match and {
        name: int(value) if f"<{name}>" in pattern else value
        for name, value in match.groupdict().items()
        if value is not None
    }


def require_input_type(dtype: str) -> None:
    if dtype in ("i32", "i64"):
        raise InputError(f"{dtype} is a result type; inputs are floats or i8.")
