"""Problems: an op with its sizes, layouts and types. Every tensor is row-major."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass, fields
from typing import Any, ClassVar, NamedTuple

from kernwatch.model.dtypes import DTYPES

Param = int | float | str


@dataclass(frozen=True, kw_only=True)
class ProblemRecord:
    """A problem as run files and the store hold it, so that a reader needs no op's code."""

    id: str
    op: str
    family: str
    params: dict[str, Param]
    dtype: str | None = None
    flops: int | None = None
    bytes: int | None = None

    def columns(self) -> dict[str, Any]:
        """The id, op, sizes and types, as in JSON output."""
        return {"problem": self.id, "op": self.op, **self.params}


class TensorSpec(NamedTuple):
    shape: tuple[int, ...]
    dtype: str

    @property
    def bytes(self) -> int:
        return math.prod(self.shape) * DTYPES[self.dtype].size


class Problem(ABC):
    """What `Gemm`, `Conv` and `Attention` share. An instance is always valid."""

    op: ClassVar[str]
    dtype: str

    @property
    @abstractmethod
    def id(self) -> str:
        """A readable name from which `parse_problem` gives this problem back."""

    @property
    @abstractmethod
    def inputs(self) -> tuple[TensorSpec, ...]: ...

    @property
    @abstractmethod
    def output(self) -> TensorSpec: ...

    @property
    @abstractmethod
    def flops(self) -> int: ...

    @property
    def bytes(self) -> int:
        """Every input read once and the output written once."""
        return sum(tensor.bytes for tensor in (*self.inputs, self.output))

    @property
    def params(self) -> dict[str, Param]:
        return {item.name: getattr(self, item.name) for item in fields(self)}  # type: ignore[arg-type]

    def record(self) -> ProblemRecord:
        return ProblemRecord(
            id=self.id,
            op=self.op,
            family=self.op,
            params=self.params,
            dtype=self.dtype,
            flops=self.flops,
            bytes=self.bytes,
        )

    def columns(self) -> dict[str, Any]:
        return self.record().columns()
