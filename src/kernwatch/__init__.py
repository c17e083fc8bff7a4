"""Track GEMM, convolution and attention kernel performance by commit.

The names here and in `kernwatch.backends` are the public interface; see docs/reference/python.md.
Every other module is private and may change.
"""

import os
from typing import TYPE_CHECKING

from kernwatch.errors import InputError, JobError, KernwatchError

if TYPE_CHECKING:
    from kernwatch.workflows.notebook import Notebook

__all__ = ["InputError", "JobError", "KernwatchError", "open_store"]


def open_store(path: str | os.PathLike[str] | None = None) -> "Notebook":
    """A store to ask for DataFrames; by default, the one that the commands use."""
    # Workers import this package too, where pandas and DuckDB may be missing.
    from kernwatch.workflows.notebook import Notebook

    return Notebook(path)
