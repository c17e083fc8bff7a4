"""Element types, spelled as in MLIR."""

from dataclasses import dataclass

from kernwatch.errors import unknown


@dataclass(frozen=True)
class DType:
    bits: int
    torch_name: str
    # The largest relative error of rounding to this type; 0 for integers.
    roundoff: float


DTYPES = {
    "f32": DType(32, "float32", 2**-24),
    "f16": DType(16, "float16", 2**-11),
    "bf16": DType(16, "bfloat16", 2**-8),
    "f8E4M3FNUZ": DType(8, "float8_e4m3fnuz", 2**-4),
    "f8E4M3FN": DType(8, "float8_e4m3fn", 2**-4),
    "f8E5M2FNUZ": DType(8, "float8_e5m2fnuz", 2**-3),
    "f8E5M2": DType(8, "float8_e5m2", 2**-3),
    "i8": DType(8, "int8", 0),
    "i32": DType(32, "int32", 0),
    "i64": DType(64, "int64", 0),
}
FP8 = tuple(name for name in DTYPES if name.startswith("f8"))
WIDE_FLOATS = ("f32", "f16", "bf16")
# No tensor has this type: its values come two to a byte, low half first, as i8.
FP4 = "f4E2M1FN"
# Those that a problem can compute in.
COMPUTE_TYPES = (*DTYPES, FP4)


@dataclass(frozen=True)
class Element:
    bytes: int
    torch_name: str
    # Its name in IREE's runtime.
    iree_name: str


# The types that a user's MLIR function may take, which are more than an op may compute in.
ELEMENTS = {
    "f64": Element(8, "float64", "FLOAT_64"),
    "f32": Element(4, "float32", "FLOAT_32"),
    "f16": Element(2, "float16", "FLOAT_16"),
    "bf16": Element(2, "bfloat16", "BFLOAT_16"),
    **{
        name: Element(1, DTYPES[name].torch_name, f"FLOAT_8_{name[2:6]}_{name[6:]}".rstrip("_"))
        for name in FP8
    },
    "i1": Element(1, "bool", "BOOL_8"),
    "ui8": Element(1, "uint8", "UINT_8"),
    **{f"i{bits}": Element(bits // 8, f"int{bits}", f"INT_{bits}") for bits in (8, 16, 32, 64)},
}

_SPELLINGS = {
    **{name.lower(): name for name in COMPUTE_TYPES},
    **dict.fromkeys(("fp4", "f4", "mxfp4", "float4_e2m1fn_x2"), FP4),
    **{dtype.torch_name: name for name, dtype in DTYPES.items()},
    "fp32": "f32",
    "float": "f32",
    "fp16": "f16",
    "half": "f16",
    # The MI300's type, which is what the existing benchmark lists mean by it.
    "fp8": "f8E4M3FNUZ",
    "f8": "f8E4M3FNUZ",
}


def parse_dtype(text: str) -> str:
    """The MLIR name of a type in any common spelling."""
    name = _SPELLINGS.get(text.strip().lower().removeprefix("torch."))
    if name is None:
        raise unknown("type", text, COMPUTE_TYPES)
    return name


def is_integer(dtype: str) -> bool:
    return dtype != FP4 and DTYPES[dtype].roundoff == 0


def accumulator_of(dtype: str) -> str:
    return "i32" if is_integer(dtype) else "f32"


def result_of(dtype: str) -> str:
    """The usual result type: 8-bit inputs give a wider result, others their own type."""
    if dtype in FP8:
        return "f16"
    return "i32" if is_integer(dtype) else dtype
