"""What the build cache still has of a stored result, and how to build it again."""

import gzip
import json
import shlex
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

from kernwatch.backends.assembly import ASSEMBLY_FILE
from kernwatch.backends.iree.compiler import MODULE_FILE, SOURCE_FILE
from kernwatch.backends.iree.mlir import signature
from kernwatch.model.device import vendor_of
from kernwatch.model.kernel import DEFAULT_VARIANT, mlir_file_of, naming_file
from kernwatch.model.run import Measurement
from kernwatch.ops import parse_problem
from kernwatch.runner.build import cache
from kernwatch.runner.releases import (
    NIGHTLY_LINKS,
    PACKAGES,
    TORCH,
    Release,
    read_release,
    release_of,
)
from kernwatch.runner.revision import IREE

_DRIVERS = {"cpu": "local-task", "nvidia": "cuda", "amd": "hip"}


@dataclass(frozen=True)
class Artifacts:
    # A kernwatch command that builds the kernel into this machine's cache.
    rebuild: str
    # The rest is None where the build was evicted, or made on another machine.
    folder: Path | None = None
    # None also for a build that failed.
    assembly: str | None = None
    # MLIR for IREE and Wave; for other backends, the text that they give as their source.
    source: str | None = None
    # For MLIR: the compiler's own command, which expects the source in source.mlir.
    compile_command: str | None = None
    # The other files that it expects beside that, such as a tuning spec.
    named_files: dict[str, bytes] = field(default_factory=dict)


def find_artifacts(result: Measurement, target: str, root: Path | None = None) -> Artifacts:
    """`target` is the run's. `root` is a built folder's `kernels`, in place of the cache."""
    rebuild = rebuild_command(result, target)
    name = result.artifact or cache.entry_name(result, target)
    folder = (root or cache.cache_root()) / name
    # An imported run file may name anything.
    recipe = _unpack(folder / cache.RECIPE_FILE) if name.isalnum() else None
    if recipe is None:
        return Artifacts(rebuild)
    given, command = json.loads(recipe), None
    source, flags, files = given["source"], given["flags"], {}
    for place, file in enumerate(map(mlir_file_of, flags)):
        if file and (copy := folder / cache.copy_name(place, file)).exists():
            files[copy.name] = copy.read_bytes()
            flags[place] = naming_file(flags[place], Path(copy.name))
    if (folder / SOURCE_FILE).exists():
        source = (folder / SOURCE_FILE).read_text(encoding="utf-8")
        dump = "--iree-hal-dump-executable-files-to=dump"
        command = shlex.join(["iree-compile", SOURCE_FILE, *flags, dump, "-o", MODULE_FILE])
    return Artifacts(rebuild, folder, _unpack(folder / ASSEMBLY_FILE), source, command, files)


def rebuild_command(result: Measurement, target: str) -> str:
    """With the result's own release, where it names one. It stores into a scratch file."""
    if release := _release(result):
        words = ["backfill", str(release), "--again"]
        words += ["--find-links", NIGHTLY_LINKS] * (not release.final)
    else:
        words = ["build"]
    words += ["--target", target, "--problem", result.problem, "--backend", result.backend]
    if result.variant != DEFAULT_VARIANT:
        words += ["--variant", result.variant]
    return shlex.join(["kernwatch", *words, "--db", "scratch.duckdb"])


def install_command(result: Measurement) -> str | None:
    """A release's compiler has the version of its last nightly, which pip's index lacks."""
    if result.backend != IREE or (release := _release(result)) is None:
        return None
    links = ["--find-links", NIGHTLY_LINKS] * (not release.final)
    runtime = result.toolchain.get("iree-runtime", "")
    if runtime == result.toolchain["iree-compiler"] or not (other := read_release(runtime)):
        other = release
    elif release.final:
        other = other._replace(final=True, day="")
    wheels = (f"{name}=={own}" for name, own in zip(PACKAGES, (release, other), strict=True))
    return shlex.join(["pip", "install", *wheels, *links])


def benchmark_command(result: Measurement, target: str) -> str | None:
    """IREE's own tool, on the module that `compile_command` makes."""
    if result.backend != IREE or result.status == "build_failed":
        return None
    words = benchmark_arguments(result, target, Path(MODULE_FILE))
    return shlex.join(["iree-benchmark-module", *words, "--benchmark_repetitions=5"])


def benchmark_arguments(result: Measurement, target: str, module: Path) -> list[str]:
    problem = parse_problem(result.problem)
    inputs = signature(problem)[: len(problem.inputs)]
    words = [f"--device={_DRIVERS[vendor_of(target)]}", "--device_allocator=caching"]
    words += [f"--module={module}", "--function=main"]
    return words + [f"--input={'x'.join(map(str, shape))}x{dtype}" for shape, dtype in inputs]


def rebuild_caveats(results: Iterable[Measurement]) -> list[str]:
    """What would surprise someone who runs the `rebuild_command` of these."""
    caveats = []
    for result in results:
        if not _release(result):
            versions = ", ".join(f"{name} {version}" for name, version in result.toolchain.items())
            caveats.append(f"It takes the same compiler ({versions}); --toolchain chooses one.")
        if result.status == "build_failed":
            caveats.append("The build that failed will fail again, and its source is then kept.")
    return list(dict.fromkeys(caveats))


def _release(result: Measurement) -> Release | None:
    """Of the compiler, which torch is not."""
    release = release_of(result.toolchain, result.backend)
    return release if release and release.tool != TORCH else None


def _unpack(path: Path) -> str | None:
    try:
        return gzip.decompress(path.read_bytes()).decode()
    except (OSError, EOFError):
        return None
