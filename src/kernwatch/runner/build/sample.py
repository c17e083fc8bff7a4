"""The builds that ship with the sample. They have no binary, so they stay out of the cache."""

import json
import zipfile
from typing import NamedTuple

from kernwatch import paths
from kernwatch.model.kernel import digest
from kernwatch.model.run import Measurement

# A member for each problem, named by its id: a JSON object of its builds, by `build_key`.
ARCHIVE = paths.DATA / "sample" / "builds.zip"


class SampleBuild(NamedTuple):
    source: str
    compile_command: str
    # None for a build that failed.
    assembly: str | None
    # The grids, which the code hash covers beside the assembly.
    launches: list[list[str]] | None


def build_key(result: Measurement, target: str) -> str:
    """Equal only where the same compiler made the same code of the same source."""
    compiler = result.toolchain.get("iree-compiler-commit")
    return digest(target, compiler, result.source_hash, result.flags_hash, result.code_hash)


def sample_build(result: Measurement, target: str) -> SampleBuild | None:
    try:
        with zipfile.ZipFile(ARCHIVE) as archive:
            builds = json.loads(archive.read(result.problem))
        return SampleBuild(**builds[build_key(result, target)])
    except (KeyError, FileNotFoundError):
        return None
