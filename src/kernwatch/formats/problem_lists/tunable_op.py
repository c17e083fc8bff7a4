"""The rows of PyTorch's TunableOp files, tuned or untuned."""

import re

from kernwatch.errors import InputError
from kernwatch.formats.problem_lists.calls import UnknownWord, column_major_problem, library_dtype
from kernwatch.formats.problem_lists.listed import Assuming, Listed

# Its first two fields, which a spreadsheet may have quoted or parted otherwise.
ROW = re.compile(r'[\s\d",;]*((\w+?)TunableOp_([\w:<>]+)_[NTC]{2})(?=[\s",;|]|$)[\s",;|]*(\w*)')
SIZES = re.compile(
    r"([ntc])([ntc])_(\d{1,12})_(\d{1,12})_(\d{1,12})(?:_B_(\d{1,12}))?"
    r"(?:_ld_(?P<ld>\d{1,12}_\d{1,12}_\d{1,12}))?(?:_rw_(?P<rw>[01]))?(?:_bias_(?P<bias>\w+))?",
    re.I,
)
_KINDS = ("gemm", "gemmandbias", "gemmstridedbatched", "scaledgemm")


def tunable_call(row: str, tally: Assuming, **others: str) -> Listed:
    """`row` is the operator and the sizes, with a comma between them.

    `others` are parameters of the problem that those two leave out.
    """
    operator, _, text = row.partition(",")
    kind, _, types = operator[:-3].lower().partition("tunableop_")
    if kind not in _KINDS:
        raise UnknownWord(f"{operator[: len(kind)]:.40}TunableOp is not known")
    sizes = SIZES.fullmatch(text)
    if not sizes or (kind == "gemmstridedbatched" and not sizes[6]):
        raise InputError(
            f"The second field must be sizes such as tn_64_8_32_ld_32_32_64, not {text!r:.60}."
        )
    if types == "tf32":
        tally.assume("Calls in tf32 are listed as f32.")
    # Only the names of fp8 and fp4 hold an underscore.
    dtypes = list(map(library_dtype, re.split(r"_(?!e\d|x2)", types.replace("tf32", "f32"))))
    scaling = None
    if kind == "scaledgemm":
        scaling = "row" if sizes["rw"] == "1" else "tensor"
        if not sizes["rw"]:
            tally.assume("A scaled row without _rw_ is taken as scaled by tensor.")
    problem = column_major_problem(
        **{"trans_a": int(sizes[1] not in "nN"), "trans_b": int(sizes[2] not in "nN")},
        **{"m": int(sizes[3]), "n": int(sizes[4]), "k": int(sizes[5]), "batch": int(sizes[6] or 1)},
        **{"dtype": dtypes[0], "dtype_b": dtypes[len(dtypes) > 1], "out_dtype": dtypes[-1]}
        | others,
        **{"scaling": scaling, "scaling_b": scaling},
        bias=int(kind == "gemmandbias" or (sizes["bias"] or "none").lower() != "none"),
    )
    return Listed(problem)
