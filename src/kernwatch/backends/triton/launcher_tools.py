"""What Triton needs to launch even a built kernel: it compiles a C stub for each signature."""

import os
import shutil
import sys
import sysconfig
from pathlib import Path


def missing_tools() -> str | None:
    """What this Python lacks, with the fix. Call it in the toolchain that runs Triton."""
    missing = {}
    chosen = os.environ.get("CC")
    if not any(map(shutil.which, [chosen] if chosen else ["gcc", "clang"])):
        missing[f"the C compiler CC={chosen}" if chosen else "a C compiler"] = "gcc"
    if not Path(sysconfig.get_path("include"), "Python.h").exists():
        missing["Python.h"] = "python{}.{}-dev".format(*sys.version_info)
    if not missing:
        return None
    return (
        f"Triton needs {' and '.join(missing)} to launch kernels. On Debian or Ubuntu, run "
        f"`apt-get install {' '.join(missing.values())}`."
    )
