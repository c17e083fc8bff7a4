"""Track GPU kernel performance by commit.

The names here and in `kernwatch.backends` and `kernwatch.ops` are the public interface; see
docs/reference/python.md. Every other module is private and may change.
"""

import importlib
from typing import TYPE_CHECKING

from kernwatch.errors import InputError, JobError, KernwatchError

if TYPE_CHECKING:
    from kernwatch.library import ab, collect, compare, import_files, open_store

__all__ = [
    "InputError",
    "JobError",
    "KernwatchError",
    "ab",
    "collect",
    "compare",
    "import_files",
    "open_store",
]


def __getattr__(name: str) -> object:
    """Workers import this package too, where pandas and DuckDB may be missing."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module("kernwatch.library"), name)


def __dir__() -> list[str]:
    return __all__
