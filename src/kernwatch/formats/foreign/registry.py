"""The formats that `import` reads."""

from importlib import import_module

from kernwatch.formats.foreign.sheet import Format

# Each has a list `FORMATS`. The first format that fits a file reads it.
_MODULES = (
    "kernel_benchmark",
    "pytest_benchmark",
    "iree",
    "google_benchmark",
    "blas",
    "tunable_op",
    "aiter_tuned",
    "miopen_driver",
    "boo",
    "ck",
    "cutlass",
    "tritonbench",
    "triton",
    "named",
    "own_columns",
    "sizes",
)
RUN_FILE = "run file"

FORMATS: list[Format] = [
    *(own for name in _MODULES for own in import_module(f"{__package__}.{name}").FORMATS),
    Format(
        RUN_FILE,
        about="""[Run files](schema.md#run-files), a store's `.runs` folder, and what `publish`
        uploaded.""",
        is_tool=False,
    ),
]
TOOLS = tuple(own.name for own in FORMATS if own.is_tool)
