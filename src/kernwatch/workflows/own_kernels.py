"""The backends of a selection's kernel files, which are known without running them."""

from collections.abc import Sequence
from pathlib import Path

from kernwatch.formats.kernel_files import find_kernel_files, read_kernel_file
from kernwatch.model.selection import Selection
from kernwatch.ops.files import op_of


def selected_backends(selection: Selection, usual_files: Sequence[str]) -> tuple[str, ...]:
    """Those that it names, or else its files'. One of the settings' files counts if it is named."""
    if selection.backend:
        return selection.backend
    found = find_kernel_files(selection.kernels or map(Path, usual_files))
    if selection.op or selection.problem or not selection.kernels:
        found = [path for path in found if _is_named(op_of(path), selection)]
    return tuple(dict.fromkeys(read_kernel_file(path).file.backend for path in found))


def _is_named(op: str, selection: Selection) -> bool:
    return op in selection.op or any(f"{name}-".startswith(f"{op}-") for name in selection.problem)
