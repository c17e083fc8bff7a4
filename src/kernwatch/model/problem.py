"""Problems as plain data. Their code is in `kernwatch.ops`."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

from kernwatch.model.dtypes import DTYPES

Param = int | float | str
# The op of every time that has a name and no shape. It has no code.
MODEL = "model"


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
    # The path of the user's kernel file that it is from, as that was last given.
    file: str | None = None

    def columns(self) -> dict[str, Any]:
        """The id, op, sizes and types, as in JSON output."""
        return {"problem": self.id, "op": self.op, **self.params}


class TensorSpec(NamedTuple):
    shape: tuple[int, ...]
    dtype: str

    @property
    def bytes(self) -> int:
        return (math.prod(self.shape) * DTYPES[self.dtype].bits + 7) // 8
