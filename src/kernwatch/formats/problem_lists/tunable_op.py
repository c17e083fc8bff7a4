"""The rows of PyTorch's TunableOp files, tuned or untuned."""

import re

from kernwatch.errors import InputError
from kernwatch.formats.problem_lists.calls import column_major_problem, known_dtype
from kernwatch.formats.problem_lists.listed import CallTally, Listed, Unstated

# Its first two fields, which a spreadsheet may have quoted or parted otherwise.
ROW = re.compile(r'[\s\d",;]*((\w+?)TunableOp_([\w:<>]+)_[NTC]{2})(?=[\s",;|]|$)[\s",;|]*(\w*)')
_SIZES = re.compile(
    r"([ntc])([ntc])_(\d{1,12})_(\d{1,12})_(\d{1,12})(?:_B_(\d{1,12}))?(?:_ld(?:_\d+){3})?"
    r"(?:_rw_([01]))?(?:_bias_(\w+))?",
    re.I,
)
_KINDS = ("Gemm", "GemmAndBias", "GemmStridedBatched", "ScaledGemm")


def tunable_call(row: str, tally: CallTally) -> Listed:
    """`row` is the operator and the sizes, with a comma between them."""
    operator, _, text = row.partition(",")
    kind, _, types = operator[:-3].partition("TunableOp_")
    if kind not in _KINDS:
        raise Unstated(f"{kind:.40}TunableOp is not known")
    sizes = _SIZES.fullmatch(text)
    if not sizes or (kind == "GemmStridedBatched" and not sizes[6]):
        raise InputError(
            f"The second field must be sizes such as tn_64_8_32_ld_32_32_64, not {text!r:.60}."
        )
    if types == "tf32":
        tally.assume("Calls in tf32 are listed as f32.")
    # Only the names of fp8 and fp4 hold an underscore, and a small letter follows it.
    dtypes = [
        known_dtype(name) for name in re.split(r"_(?=[A-Z]|float)", types.replace("tf32", "f32"))
    ]
    scaling = None
    if kind == "ScaledGemm":
        scaling = "row" if sizes[7] == "1" else "tensor"
        if not sizes[7]:
            tally.assume("A scaled row without _rw_ is taken as scaled by tensor.")
    problem = column_major_problem(
        **{"trans_a": int(sizes[1] not in "nN"), "trans_b": int(sizes[2] not in "nN")},
        **{"m": int(sizes[3]), "n": int(sizes[4]), "k": int(sizes[5]), "batch": int(sizes[6] or 1)},
        **{"dtype": dtypes[0], "dtype_b": dtypes[len(dtypes) > 1], "out_dtype": dtypes[-1]},
        **{"scaling": scaling, "scaling_b": scaling},
        bias=int(kind == "GemmAndBias" or sizes[8] not in (None, "None")),
    )
    return Listed(problem)
