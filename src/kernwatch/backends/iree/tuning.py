"""GEMM variants: `tile=MxNxK`, `stages=N`, `split_k=N` and `dynamic=m`.

Only the tile sizes are ours. The matrix instruction, the limits and the syntax come from what the
installed compiler picks for a large GEMM of the same types.
"""

import re
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

from kernwatch.backends import BuildError, Code, Source, Unsupported
from kernwatch.backends.iree import compiler
from kernwatch.backends.iree.lowerings import gemm
from kernwatch.model.dtypes import DTYPES
from kernwatch.model.kernel import Kernel, variant_name
from kernwatch.ops import Gemm

KEYS = ("tile", "stages", "split_k", "dynamic")

_STAGES_FLAG = "--iree-llvmgpu-prefetch-num-stages"
_PREFETCH_FLAG = "--iree-llvmgpu-enable-prefetch"
_MAX_THREADS = 1024
# The longest side of one subgroup's share of a tile.
_SUBGROUP_SIDE = 64
# Without matrix instructions, a square of threads with this side shares a tile.
_THREADS_SIDE = 16


@dataclass(frozen=True)
class _Choices:
    """What the compiler does by itself for one target and pair of types."""

    pipeline: str
    subgroup_size: int
    shared_bytes: int
    stages: int
    # Such as MFMA_F32_16x16x16_F16; None where it uses no matrix instruction.
    instruction: str | None
    converts_accumulator: bool


def is_tuned(kernel: Kernel) -> bool:
    return any(key in kernel.params for key in KEYS)


def sizes(kernel: Kernel, key: str, form: str) -> list[int]:
    """The numbers of a setting that is written like `form`: N, or MxNxK."""
    text = kernel.params[key]
    if not re.fullmatch("x".join([r"[1-9]\d{0,8}"] * len(form.split("x"))), text):
        raise Unsupported(f"{key}={text} is not of the form {key}={form}, with numbers from 1")
    return [int(part) for part in text.split("x")]


def source(kernel: Kernel, target: str) -> Source:
    problem, params = kernel.problem, kernel.params
    if not isinstance(problem, Gemm):
        raise Unsupported(f"IREE's tuning variants are for GEMM, not {problem.op}")
    if "form" in params:
        raise Unsupported(f"form cannot join {', '.join(KEYS)}, which tune the default form")
    if target == "cpu" and ("tile" in params or "stages" in params):
        raise Unsupported("tile and stages set up GPU workgroups, which the CPU does not have")
    slices = _slices(kernel, problem)
    stages = sizes(kernel, "stages", "N")[0] if "stages" in params else None
    flags, attributes = compiler.target_flags(target), ""
    if "dynamic" in params:
        _check_dynamic(params)
    if "tile" in params:
        tile = sizes(kernel, "tile", "MxNxK")
        attributes = _compilation_info(problem, tile, slices, stages, target)
    elif stages:
        flags.append(_stages_flag(stages))
    if slices > 1:
        text = gemm.split_k(problem, slices, attributes=attributes)
    else:
        text = gemm.generic(problem, dynamic_m="dynamic" in params, attributes=attributes)
    # Two variants can spell one program, and only one of them is refused, so they must not share
    # a cached build.
    settings = variant_name({key: params[key] for key in KEYS if key in params})
    return Source(f"// {settings}\n{text}", [*flags, *kernel.flags])


def compile_checked(kernel: Kernel, tuned: Source, target: str, folder: Path) -> Code:
    """Build a variant, and refuse it if a setting left no trace: IREE ignores some silently."""
    try:
        code = compiler.compile_mlir(tuned.text, tuned.flags, target, folder)
    except BuildError as error:
        if "tile" in kernel.params and "shared memory" in str(error):
            raise Unsupported(f"the tile needs too much shared memory: {error}") from error
        raise
    for key, other in _without_each_hint(kernel):
        if _code_hash(other, target, folder) == code.hash:
            raise Unsupported(
                f"{key}={kernel.params[key]} gives the same code as `{other.variant}` on {target}: "
                "this IREE release ignores the setting, or picks it anyway"
            )
    return code


def _without_each_hint(kernel: Kernel) -> Iterator[tuple[str, Kernel]]:
    """For each setting that is only a hint, the variants it would equal if it were ignored."""
    params = kernel.params
    for key in ("stages", "tile"):
        if key in params:
            rest = {name: value for name, value in params.items() if name != key}
            # The compiler caps the depth, so a deeper pipeline must differ from a shallower one.
            if key == "stages" and (stages := int(params[key])) > 2:
                yield key, replace(kernel, variant=variant_name(rest | {key: stages - 1}))
            yield key, replace(kernel, variant=variant_name(rest))


def _code_hash(kernel: Kernel, target: str, folder: Path) -> str | None:
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        try:
            other = source(kernel, target)
            return compiler.compile_mlir(other.text, other.flags, target, Path(scratch)).hash
        except (BuildError, Unsupported):
            return None


def _slices(kernel: Kernel, problem: Gemm) -> int:
    if "split_k" not in kernel.params:
        return 1
    (slices,) = sizes(kernel, "split_k", "N")
    if slices == 1:
        raise Unsupported("split_k=1 splits nothing; give 2 or more slices")
    if problem.k % slices:
        raise Unsupported(f"{slices} slices do not divide K = {problem.k}")
    return slices


def _check_dynamic(params: dict[str, str]) -> None:
    if params["dynamic"] != "m":
        raise Unsupported(
            f"only M can be dynamic: write dynamic=m, not dynamic={params['dynamic']}"
        )
    if "tile" in params or "split_k" in params:
        raise Unsupported("tile and split_k need a static shape, so they cannot join dynamic=m")


def _counts_stages(stages: int) -> bool:
    """True if the compiler takes a number of stages. Older ones have a switch for two."""
    if compiler.accepted_flag(_STAGES_FLAG):
        return True
    if stages > 2 or not compiler.accepted_flag(_PREFETCH_FLAG):
        raise Unsupported(f"this IREE release has no setting for {stages} stages")
    return False


def _stages_flag(stages: int) -> str:
    if _counts_stages(stages):
        return f"{_STAGES_FLAG}={stages}"
    return f"{_PREFETCH_FLAG}={str(stages > 1).lower()}"


def _stages_option(stages: int) -> str:
    if _counts_stages(stages):
        return f"prefetch_num_stages = {stages}"
    return f"prefetch_shared_memory = {str(stages > 1).lower()}"


@cache
def _choices(target: str, dtype: str, acc: str) -> _Choices:
    large = Gemm(m=2048, n=2048, k=2048, trans_b=1, dtype=dtype, acc_dtype=acc, out_dtype=acc)
    try:
        chosen = compiler.configure(gemm.generic(large), compiler.target_flags(target)).stdout
    except BuildError as error:
        raise Unsupported(f"IREE configures no {dtype} GEMM for {target}: {error}") from error

    def find(pattern: str) -> str | None:
        return match[1] if (match := re.search(pattern, chosen)) else None

    subgroup_size = find(r"subgroup_size = (\d+)")
    shared_bytes = find(r"max_workgroup_memory_bytes = (\d+)")
    if not subgroup_size or not shared_bytes:
        raise Unsupported("this IREE release describes its tiling in a form that is not known")
    new_spelling = "#iree_gpu.pipeline<" in chosen
    prefetches = "prefetch_shared_memory = true" in chosen
    return _Choices(
        pipeline="#iree_gpu.pipeline<TileAndFuse>" if new_spelling else "LLVMGPUTileAndFuse",
        subgroup_size=int(subgroup_size),
        shared_bytes=int(shared_bytes),
        stages=int(find(r"prefetch_num_stages = (\d+)") or 1 + prefetches),
        instruction=find(r"mma_kind = #iree_gpu\.mma_layout<(\w+)>"),
        converts_accumulator="convert_acc_gemm" in chosen,
    )


def _compilation_info(
    problem: Gemm, tile: list[int], slices: int, stages: int | None, target: str
) -> str:
    shape = (problem.m, problem.n, problem.k // slices)
    _require_multiple(shape, tile, f"the tile {_by(tile)} does not divide {_by(shape)}")
    choices = _choices(target, problem.dtype, problem.acc_dtype)
    m, n, k = tile
    if (needed := (m + n) * k * DTYPES[problem.dtype].bits // 8) > choices.shared_bytes:
        raise Unsupported(
            f"the tile needs {needed:,} bytes of shared memory, and IREE allows "
            f"{choices.shared_bytes:,} on {target}"
        )
    # A workgroup takes one batch entry and one slice.
    outer = [1] * ((problem.batch > 1) + (slices > 1))
    untiled = [0] * len(outer)
    if choices.instruction:
        config, threads = _matrix_tiling(problem, tile, untiled, choices)
    else:
        config, threads = _thread_tiling(tile, outer)
    return (
        "compilation_info = #iree_codegen.compilation_info<"
        f"lowering_config = #iree_gpu.lowering_config<{{{config}, promote_operands = [0, 1], "
        f"workgroup = {[*outer, m, n, 0]}}}>, "
        f"translation_info = #iree_codegen.translation_info<pipeline = {choices.pipeline} "
        f"workgroup_size = [{threads}, 1, 1] subgroup_size = {choices.subgroup_size}, "
        "{gpu_pipeline_options = "
        f"#iree_gpu.pipeline_options<{_stages_option(stages or choices.stages)}>}}>>"
    )


def _matrix_tiling(
    problem: Gemm, tile: list[int], untiled: list[int], choices: _Choices
) -> tuple[str, int]:
    """The sizes of subgroups and of the K step count instructions, not elements."""
    name = choices.instruction
    parts = re.search(r"_([FI]\d+)_(\d+)x(\d+)x(\d+)_", name or "")
    if parts is None or parts[1].lower() != problem.acc_dtype:
        raise Unsupported(f"the matrix instruction {name} does not sum in {problem.acc_dtype}")
    unit = [int(size) for size in parts.groups()[1:]]
    _require_multiple(tile, unit, f"the tile {_by(tile)} is not a multiple of {name}")
    m, n, k = (size // step for size, step in zip(tile, unit, strict=True))
    rows, columns = _subgroups(m, unit[0]), _subgroups(n, unit[1])
    if (threads := rows * columns * choices.subgroup_size) > _MAX_THREADS:
        raise Unsupported(f"the tile needs {threads:,} threads; the limit is {_MAX_THREADS:,}")
    config = (
        f"{'convert_acc_gemm, ' * choices.converts_accumulator}"
        f"mma_kind = #iree_gpu.mma_layout<{name}>, reduction = {[*untiled, 0, 0, k]}, "
        f"subgroup = {[*untiled, m // rows, n // columns, 0]}"
    )
    return config, threads


def _subgroups(instructions: int, side: int) -> int:
    """How many subgroups share one side of a tile: two, or as few more as will do."""
    fewest = max(2, -(-instructions * side // _SUBGROUP_SIDE))
    return next((n for n in range(fewest, instructions + 1) if instructions % n == 0), 1)


def _thread_tiling(tile: list[int], outer: list[int]) -> tuple[str, int]:
    m, n, k = tile
    side = _THREADS_SIDE
    _require_multiple((m, n), (side, side), f"the tile's M and N must be multiples of {side}")
    if m * n > side**4:
        raise Unsupported(f"the tile {_by(tile)} has more results than its threads have registers")
    reduction = [0] * len(outer) + [0, 0, k]
    return f"reduction = {reduction}, thread = {[*outer, m // side, n // side, 0]}", side**2


def _require_multiple(whole: Sequence[int], part: Sequence[int], reason: str) -> None:
    if any(size % step for size, step in zip(whole, part, strict=True)):
        raise Unsupported(reason)


def _by(shape: Sequence[int]) -> str:
    return "x".join(map(str, shape))
