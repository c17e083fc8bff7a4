"""What the build cache still has of a stored result, and how to build it again."""

import gzip
import json
import shlex
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

from kernwatch.backends.assembly import ASSEMBLY_FILE
from kernwatch.backends.iree.compiler import MODULE_FILE, SOURCE_FILE
from kernwatch.backends.iree.lowerings import lower
from kernwatch.errors import InputError
from kernwatch.model.device import vendor_of
from kernwatch.model.kernel import (
    DEFAULT_VARIANT,
    TuningSpec,
    flags_of,
    mlir_file_of,
    naming_file,
    parse_variant,
    variant_name,
)
from kernwatch.model.run import Measurement
from kernwatch.ops import kernel_of
from kernwatch.ops.files import COPIES, FileProblem, saved_problem
from kernwatch.runner.build import cache
from kernwatch.runner.releases import (
    NIGHTLY_LINKS,
    PACKAGES,
    TORCH,
    Release,
    read_release,
    release_of,
)
from kernwatch.runner.revision import IREE, TRITON
from kernwatch.runner.toolchains import runtime_requirement
from kernwatch.runner.torch_builds import INDEX

_DRIVERS = {"cpu": "local-task", "nvidia": "cuda", "amd": "hip"}


@dataclass(frozen=True)
class Artifacts:
    # A kernwatch command that builds the kernel into this machine's cache. Unless the build is
    # gone, it expects `named_files` in its working folder.
    rebuild: str
    # The rest is None where the build was evicted, or made on another machine.
    folder: Path | None = None
    # None also for a build that failed.
    assembly: str | None = None
    # MLIR for IREE and Wave; for other backends, the text that they give as their source.
    source: str | None = None
    # For MLIR: the compiler's own command, which expects the source in source.mlir.
    compile_command: str | None = None
    # The other files that it expects beside that: a tuning spec, a user's files.
    named_files: dict[str, bytes] = field(default_factory=dict)
    # A user's kernel file and tuning spec, as they were built.
    problem: FileProblem | None = None
    spec: TuningSpec | None = None


def find_artifacts(
    result: Measurement, target: str, root: Path | None = None, file: str | None = None
) -> Artifacts:
    """`target` is the run's. `root` is a built folder's `kernels`, in place of the cache.

    `file` is the path of a user's kernel file, for a build that is gone. Nothing is run.
    """
    name = result.artifact or cache.entry_name(result, target)
    folder = (root or cache.cache_root()) / name
    # An imported run file may name anything.
    recipe = _unpack(folder / cache.RECIPE_FILE) if name.isalnum() else None
    problem = saved_problem(folder) if recipe else None
    if recipe is None or (problem and problem.id != result.problem) or (file and not problem):
        return Artifacts(rebuild_command(result, target, file))
    given, command, spec = json.loads(recipe), None, None
    source, flags, files, renamed = given["source"], given["flags"], {}, {}
    for place, flag in enumerate(flags):
        if (named := mlir_file_of(flag)) and (
            copy := folder / cache.copy_name(place, named)
        ).exists():
            label, content = copy.name, copy.read_bytes()
            # A variant's spec is the last flag.
            if (own := spec_name(result.variant)) and place == len(flags) - 1:
                spec = TuningSpec(own, copy, content)
                label = spec.file_name
            files[label] = content
            flags[place] = renamed[flag] = naming_file(flag, Path(label))
    if problem:
        files |= {f"{COPIES}/{path}": content for path, content in problem.file.files.items()}
    if (has_mlir := (folder / SOURCE_FILE).exists()) or result.backend == IREE:
        source = (folder / SOURCE_FILE).read_text(encoding="utf-8") if has_mlir else source
        dump = "--iree-hal-dump-executable-files-to=dump"
        command = shlex.join(["iree-compile", SOURCE_FILE, *flags, dump, "-o", MODULE_FILE])
    here = replace(result, variant=_with_flags(result.variant, renamed))
    own_file = f"{COPIES}/{problem.file.name}" if problem else None
    rebuild = rebuild_command(here, target, own_file, spec)
    assembly = _unpack(folder / ASSEMBLY_FILE)
    return Artifacts(rebuild, folder, assembly, source, command, files, problem, spec)


def spec_name(variant: str) -> str | None:
    """A Python file's variant is a plain name, and an imported one may be anything."""
    with suppress(InputError):
        return parse_variant(variant).get("spec")
    return None


def _with_flags(variant: str, renamed: dict[str, str]) -> str:
    if renamed.keys().isdisjoint(flags := flags_of(variant)):
        return variant
    flags = [renamed.get(flag, flag) for flag in flags]
    return variant_name(parse_variant(variant) | {"flags": shlex.join(flags)})


def rebuild_command(
    result: Measurement, target: str, file: str | None = None, spec: TuningSpec | None = None
) -> str:
    """With the result's own release, where it names one. It stores into a scratch file."""
    if release := _release(result):
        words = ["backfill", str(release), "--again"]
        words += ["--find-links", NIGHTLY_LINKS] * (not release.final)
        words += ["--target", target]
    elif result.backend == TORCH:  # Its build is a copy of the file, which only timing needs.
        words = ["collect", "--device", "cpu" if target == "cpu" else "gpu"]
    else:
        words = ["build", "--target", target]
    words += ["--problem", result.problem, "--backend", result.backend]
    if file:
        words += ["--kernels", file]
    if spec:
        words += ["--spec", f"{spec.name}={spec.file_name}"]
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
    wheels = [f"{name}=={own}" for name, own in zip(PACKAGES, (release, other), strict=True)]
    if release.patch and not runtime:
        wheels[1] = runtime_requirement(str(release))
    return shlex.join(["pip", "install", *wheels, *links])


def python_install_commands(result: Measurement) -> list[str]:
    """For a Python file's torch and Triton. Empty unless each is a release."""
    versions = result.toolchain
    tools = [tool for tool in (TORCH, TRITON) if tool in versions]
    if TORCH not in tools or not all(release_of(versions, tool) for tool in tools):
        return []
    label = versions[TORCH].partition("+")[2]
    index = ["--extra-index-url", f"{INDEX}/{label}"] * bool(label)
    commands = [["pip", "install", f"torch=={versions[TORCH]}", "numpy", *index]]
    if TRITON in tools:  # Apart, since torch may ask for another.
        commands.append(["pip", "install", f"triton=={versions[TRITON]}"])
    return list(map(shlex.join, commands))


def benchmark_command(
    result: Measurement, target: str, own: FileProblem | None = None
) -> str | None:
    """IREE's own tool, on the module that `compile_command` makes."""
    if result.backend != IREE or result.status == "build_failed":
        return None
    words = benchmark_arguments(result, target, Path(MODULE_FILE), own)
    return shlex.join(["iree-benchmark-module", *words, "--benchmark_repetitions=5"])


def benchmark_arguments(
    result: Measurement, target: str, module: Path, own: FileProblem | None = None
) -> list[str]:
    """`own` is the problem of a user's MLIR file."""
    if own and own.signature:
        function, inputs = own.signature.function, own.inputs
    else:
        kernel = kernel_of(result)
        function, inputs = "main", lower(kernel).signature[: len(kernel.problem.inputs)]
    words = [f"--device={_DRIVERS[vendor_of(target)]}", "--device_allocator=caching"]
    words += [f"--module={module}", f"--function={function}"]
    # Without a value, the tool does not take a scalar's type for a tensor's.
    spelt = ("x".join([*map(str, shape), dtype]) + "=0" * (not shape) for shape, dtype in inputs)
    return words + [f"--input={text}" for text in spelt]


def rebuild_caveats(results: Iterable[Measurement], file: str | None = None) -> list[str]:
    """What would surprise someone who runs the `rebuild_command` of these."""
    caveats = []
    for result in results:
        caveats += own_file_caveats(result, file)
        if not _release(result) and result.backend != TORCH:
            versions = versions_text(result)
            caveats.append(f"It takes the same compiler ({versions}); --toolchain chooses one.")
        if result.status == "build_failed":
            caveats.append("The build that failed will fail again, and its source is then kept.")
    return list(dict.fromkeys(caveats))


def own_file_caveats(result: Measurement, file: str | None) -> list[str]:
    caveats = [f"It takes {file} as that was at the build's commit."] * bool(file)
    if spec := spec_name(result.variant):
        caveats.append(f"It takes that commit's tuning spec, which --spec {spec}=FILE names.")
    return caveats


def versions_text(result: Measurement) -> str:
    return ", ".join(f"{name} {version}" for name, version in result.toolchain.items())


def _release(result: Measurement) -> Release | None:
    """Of the compiler, which torch is not."""
    release = release_of(result.toolchain, result.backend)
    return release if release and release.tool != TORCH else None


def _unpack(path: Path) -> str | None:
    try:
        return gzip.decompress(path.read_bytes()).decode()
    except (OSError, EOFError):
        return None
