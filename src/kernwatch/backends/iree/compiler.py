"""Running `iree-compile` and reading its IR dumps, which differ from release to release."""

import importlib
import os
import re
import subprocess
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from importlib import metadata
from math import prod
from pathlib import Path

from kernwatch.backends import BuildError, Code, assembly
from kernwatch.backends.assembly import Stats
from kernwatch.backends.base import cpu_seconds
from kernwatch.backends.content import content_hash, is_from_a_tree
from kernwatch.backends.iree import local
from kernwatch.errors import JobError
from kernwatch.model.device import vendor_of
from kernwatch.model.kernel import LOCAL_BUILD, mlir_file_of, naming_file

_COMMAND = r"hal\.(?:command_buffer|device\.queue)\.(dispatch|fill|copy)(.*)"
_SUMS = re.compile(r'"reduction"|linalg\.(?:conv|\w*mat(?:mul|vec)|vecmat)|_ext\.\w*attention')
_PIPELINE = re.compile(r"translation_info<(?:pipeline = )?(?:#\w+\.\w*pipeline<)?(?:LLVMGPU)?(\w+)")


def launches(hal: str) -> list[list[str]]:
    """The grid of each dispatch and the extent of each fill and copy, free of syntax."""
    found = []
    for kind, rest in re.findall(_COMMAND, hal):
        groups = r"(?:workgroups|constants)\(\[(.*?)\]" if kind == "dispatch" else r"\[(.*?)\]"
        found.append([kind, *re.findall(r"%c(-?\d+)", " ".join(re.findall(groups, rest)))])
    return found


def launch_stats(hal: str) -> Stats:
    """One function may be launched twice, so the assembly alone cannot count dispatches."""
    dispatches = [rest for kind, rest in re.findall(_COMMAND, hal) if kind == "dispatch"]
    if not dispatches:
        return {}
    fixed = r"workgroups\(\[%c(\d+)\w*, %c(\d+)\w*, %c(\d+)\w*\]"
    grids = [prod(map(int, grid)) for rest in dispatches for grid in re.findall(fixed, rest)]
    workgroups = sum(grids) if len(grids) == len(dispatches) else None
    return {"dispatches": len(dispatches), "workgroups": workgroups}


def dynamic_lds(targets: str) -> dict[str, int]:
    """The LDS that each function is given at its launch, and that its assembly does not show.

    That is all of it for NVIDIA, and for AMD up to release 3.5.
    """
    sizes = {}
    for export in targets.split("hal.executable.export")[1:]:
        head = export.partition("builtin.module")[0]
        name = re.search(r'@"?([\w$]+)', head)
        if name and (size := re.search(r"workgroup_local_memory = (\d+)", head)):
            sizes[name[1]] = int(size[1])
    return sizes


def choices(configurations: str) -> Stats:
    """The pipeline and tile sizes of the dispatch that does the sums, not of a pad or a mask."""
    functions = _without_aliases(configurations).split("func.func ")[1:]
    sums = [text for text in functions if _SUMS.search(text)] or functions[:1]
    # Routing sums integers before the GEMMs, and backward attention takes a dot product of rows.
    main = max(sums, key=lambda text: ("mma_" in text, "arith.mulf" in text), default="")
    pipeline = _PIPELINE.search(main)
    # Attention also configures its two inner matmuls, which have no `workgroup`.
    configs = re.findall(r"lowering_config<\{(.*?)\}>", main)
    tiled = [config for config in configs if re.search(r"\bworkgroup = ", config)]
    config = next((text for text in tiled if "mma_kind" in text), "".join(tiled[:1]))
    tile = _sizes(r"\bworkgroup = \[(.*?)\]", config)
    reduction = _sizes(r"\b(?:partial_)?reduction = \[(.*?)\]", config)
    return {
        "pipeline": pipeline[1] if pipeline and pipeline[1] != "None" else None,
        # The older pipelines list the workgroup's level first.
        "tile": tile if config else _sizes(r"tile_sizes = \[\[(.*?)\]", main),
        "reduction_tile": reduction,
    }


def _without_aliases(text: str) -> str:
    aliases = dict(re.findall(r"^(#(?:config|translation)\d*) = (.*)", text, re.MULTILINE))
    return re.sub(r"#\w+\b(?![.<])", lambda name: aliases.get(name[0], name[0]), text)


def _sizes(pattern: str, text: str) -> str | None:
    """Such as 64x128. A zero marks a dimension that this level does not tile."""
    found = re.search(pattern, text)
    return "x".join(re.findall(r"\b[1-9]\d*", found[1] if found else "")) or None


# Running `iree-compile`, whose flags differ from release to release.


SOURCE_FILE = "source.mlir"
MODULE_FILE = "module.vmfb"
# How the build cache keeps it.
PACKED_MODULE_FILE = f"{MODULE_FILE}.gz"
# IREE describes no NVIDIA GPU between these. The driver compiles their PTX for any later one.
_CUDA_TARGETS = (60, 70, 75, 80, 86, 87, 89)
_NOT_PARSED = re.compile(r"error: (custom op|Dialect .* not found)")
# For each vendor: the switch that builds its target into IREE, and the flag that it then has.
_TARGET_SWITCHES = {
    "amd": ("IREE_TARGET_BACKEND_ROCM", "--iree-rocm-target", "--iree-hip-target"),
    "nvidia": ("IREE_TARGET_BACKEND_CUDA", "--iree-cuda-target"),
    "cpu": ("IREE_TARGET_BACKEND_LLVM_CPU", "--iree-llvmcpu-target-cpu"),
}


def package_versions(package: str, label: str) -> dict[str, str]:
    """The version and commit that an IREE wheel carries. A build from source may have neither."""
    try:
        version = importlib.import_module(f"{package}.version")
    except ImportError:
        importlib.import_module(package)
        return {label: "unversioned"}
    commit = version.REVISIONS.get("IREE")
    return {label: version.VERSION} | ({f"{label}-commit": commit} if commit else {})


def compiler_versions() -> dict[str, str]:
    if os.environ.get(local.COMPILER_VARIABLE) or os.environ.get("IREE_TOOL_PATH"):
        versions = local.stated_versions(local.ask_version(Path(_tool())).stdout)
    else:
        versions = package_versions("iree.compiler", "iree-compiler")
        # A release carries the version of its last nightly, so only its package distinguishes them.
        wheel = next(iter(metadata.distributions(name="iree-base-compiler")), None)
        if wheel and re.search(r"rc\d{8}", wheel.version):
            versions["iree-compiler-channel"] = "nightly"
        if "iree-compiler-commit" in versions and not (wheel and is_from_a_tree(wheel)):
            return versions
    # Without this, a rebuilt compiler would be served its predecessor's builds.
    return versions | {LOCAL_BUILD: local.compiler_hash(Path(_tool()))}


def runtime_versions() -> dict[str, str]:
    versions = package_versions("iree._runtime_libs", "iree-runtime")
    wheel = next(iter(metadata.distributions(name="iree-base-runtime")), None)
    if "iree-runtime-commit" not in versions or not wheel or is_from_a_tree(wheel):
        # Without this, a rebuilt runtime would pass for its predecessor.
        folders = importlib.import_module("iree._runtime_libs").__path__
        files = (file for folder in folders for file in Path(folder).glob("_runtime*"))
        versions["iree-runtime-files"] = content_hash(files)
    return versions


@cache
def _tool() -> str:
    if chosen := os.environ.get(local.COMPILER_VARIABLE):
        return chosen
    from iree.compiler.tools.binaries import find_tool

    return str(Path(find_tool("iree-compile")).absolute())


@cache
def _known_flags() -> frozenset[str]:
    usage = subprocess.run([_tool(), "--help-hidden"], capture_output=True, text=True, check=True)
    return frozenset(re.findall(r"^\s*(--[\w-]+)", usage.stdout, re.MULTILINE))


def accepted_flag(*spellings: str) -> str | None:
    """The first of a flag's spellings that this compiler knows."""
    return next((flag for flag in spellings if flag in _known_flags()), None)


@cache
def parses(mlir: str) -> bool:
    """False only for an op or a syntax that it lacks. Any other fault is the build's to report."""
    command = [_tool(), "-", "--compile-to=input"]
    done = subprocess.run(command, input=mlir, capture_output=True, text=True, errors="replace")
    return not _NOT_PARSED.search(done.stderr)


def unknown_op(reason: str) -> str | None:
    """The op that a build's error says the compiler lacks."""
    found = re.search(r"custom op '(.+?)' is unknown|not found for custom op '(.+?)'", reason)
    return found and (found[1] or found[2])


def target_flags(target: str) -> list[str]:
    vendor = vendor_of(target)
    switch, *spellings = _TARGET_SWITCHES[vendor]
    if not (arch := accepted_flag(*spellings)):
        raise JobError(
            f"This IREE compiler was built without the target for {target}. Build it again with "
            f"{switch}=ON. Delete its CMakeCache.txt first, which keeps the old setting; pip's is "
            "in compiler/build/b."
        )
    if vendor == "amd":
        return ["--iree-hal-target-device=hip", f"{arch}={target}"]
    if vendor == "nvidia":
        known = int(target[3:]) if int(target[3:]) in _CUDA_TARGETS else 80
        return ["--iree-hal-target-device=cuda", f"{arch}=sm_{known}"]
    backends = accepted_flag("--iree-hal-local-target-device-backends")
    device = ["--iree-hal-target-device=local", f"{backends}=llvm-cpu"]
    return [
        *(device if backends else ["--iree-hal-target-backends=llvm-cpu"]),
        f"{arch}=host",
        "--iree-llvmcpu-debug-symbols=false",
    ]


def compile_mlir(mlir: str, flags: Sequence[str], target: str, folder: Path) -> Code:
    """Leave the source, the module and its assembly in `folder`."""
    (folder / SOURCE_FILE).write_text(mlir, encoding="utf-8")
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        dumped = Path(scratch).absolute()
        command = [
            _tool(),
            SOURCE_FILE,
            # The compiler runs in `folder`, where a relative path would lead nowhere.
            *(naming_file(f, file.absolute()) if (file := mlir_file_of(f)) else f for f in flags),
            f"--iree-hal-dump-executable-intermediates-to={dumped}",
            f"--iree-hal-dump-executable-binaries-to={dumped}",
            f"--dump-compilation-phases-to={dumped}",
            # Builds already run in parallel, one for each core.
            "--mlir-disable-threading",
            f"-o={dumped / MODULE_FILE}",
        ]
        started = cpu_seconds()
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True, errors="replace")
        seconds = cpu_seconds() - started
        if done.returncode:
            raise _failure(done.returncode, done.stderr)
        code = _describe(dumped, target, folder)
        module = (dumped / MODULE_FILE).read_bytes()
        assembly.write_compressed(folder / PACKED_MODULE_FILE, module)
    return replace(code, binary_bytes=len(module), compile_s=seconds)


def _describe(dumped: Path, target: str, folder: Path) -> Code:
    listing = _read(dumped, "*.rocmasm", "*.ptx", "*.s")
    if not listing:
        raise BuildError("iree-compile wrote no device code; check the extra compiler flags")
    hal = _read(dumped, "*.hal.mlir")
    lds = dynamic_lds(_read(dumped, "*.executable-targets.mlir"))
    code = assembly.save(listing, launches(hal), target, folder, lds)
    chosen = choices(_read(dumped, "*.executable-configurations.mlir"))
    return assembly.with_stats(code, launch_stats(hal) | chosen)


def configure(mlir: str, flags: Sequence[str]) -> subprocess.CompletedProcess[str]:
    """Its output is the program once the compiler has picked tiles and pipelines for it."""
    stop = ["--compile-to=executable-configurations", "--mlir-print-local-scope"]
    done = subprocess.run([_tool(), "-", *flags, *stop], input=mlir, capture_output=True, text=True)
    if done.returncode:
        raise _failure(done.returncode, done.stderr)
    return done


def _read(folder: Path, *patterns: str) -> str:
    files = sorted(file for pattern in patterns for file in folder.glob(pattern))
    return "\n".join(file.read_text(errors="replace") for file in files)


def _failure(status: int, log: str) -> Exception:
    if status == -9:
        return MemoryError("iree-compile was killed, most likely for lack of memory")
    named = re.search(r"(?:error|LLVM ERROR): (.*)|(Assertion .*)|(Unknown command line .*)", log)
    if named:
        return BuildError(named[named.lastindex or 0].strip(), log)
    if status < 0:
        return BuildError(f"iree-compile crashed with signal {-status}", log)
    return BuildError(log.strip().partition("\n")[0] or f"iree-compile exited with {status}", log)
