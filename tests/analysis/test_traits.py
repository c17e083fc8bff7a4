"""The rule that sets the kernels which moved apart from the others."""

import numpy as np
import pandas as pd
import pytest

from kernwatch.analysis.traits import Condition, Traits
from kernwatch.model.problem import ProblemRecord
from kernwatch.ops import parse_problem

DEPTHS = np.arange(1, 13) * 192
GEMMS = [parse_problem(f"gemm-512x512x{k}-nt-f16-f32-f16").record() for k in DEPTHS]
SORT = ProblemRecord(id="sort-top", op="sort", family="other", params={"k": "top"})


@pytest.mark.parametrize("others", [[], [SORT]], ids=["alone", "beside a text of that name"])
@pytest.mark.parametrize(
    ("moved", "condition"),
    [
        (DEPTHS >= 1536, Condition("k", "at_least", 1536)),
        (DEPTHS % 128 > 0, Condition("k", "not_multiple", 128)),
    ],
)
def test_a_size_gives_a_rule_whatever_other_ops_are_stored(others, moved, condition):
    kernels = pd.DataFrame(
        {"problem": own.id, "op": own.op, "dtype": own.dtype, "record": own, "tags": []}
        for own in (*GEMMS, *others)
    ).assign(backend="iree", variant="default")
    moved = np.pad(moved, (0, len(others)))
    assert Traits(kernels).subject(moved, np.ones(len(moved), bool)).conditions == [condition]
