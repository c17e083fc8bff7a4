"""Which of a result's versions can move its time while its binary stays the same."""

from collections.abc import Mapping

_COMPILER = "iree-compiler"
_DRIVER = "driver"


def runtime_of(versions: Mapping[str, str]) -> dict[str, str]:
    """All but the machine's driver and IREE's compiler. Triton, for one, also launches kernels."""
    return {
        name: version
        for name, version in versions.items()
        if name != _DRIVER and not name.startswith(_COMPILER)
    }
