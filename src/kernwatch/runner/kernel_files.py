"""The problems and variants of users' kernel files. A worker runs each file to list them."""

import importlib
import json
import math
import re
import tempfile
import threading
from collections.abc import Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from kernwatch import files, paths
from kernwatch.backends.registry import get_backend
from kernwatch.errors import InputError, KernwatchError
from kernwatch.formats.kernel_files import ReadFile
from kernwatch.model.dtypes import DTYPES, is_integer, parse_dtype
from kernwatch.model.kernel import DEFAULT_VARIANT, digest
from kernwatch.model.problem import ProblemRecord
from kernwatch.ops import op_names, parse_problem
from kernwatch.ops.files import (
    FileFault,
    FileProblem,
    KernelFile,
    function_of,
    problem_id,
    with_place,
)
from kernwatch.ops.files.signature import read_signature, tensor_bytes
from kernwatch.runner.measure.host import affordable_jobs
from kernwatch.runner.toolchains import Toolchains
from kernwatch.runner.worker import Worker, WorkerError, run_parallel, shorten_reason

if TYPE_CHECKING:
    from kernwatch.ops.files.script import Script

# Raise this when a listing changes.
_LAYOUT = 1
# With only these, a file lists the same shapes every time, so its listing is cached.
_PURE = frozenset(
    "__future__ collections dataclasses functools itertools math numpy torch triton typing".split()  # noqa: SIM905
)
_ASKS_THE_MACHINE = re.compile(rb"\.cuda\.|\bopen\(|\b(np|numpy|torch)\.(load|fromfile|genfrom)")
# A signature with more tensors than this goes by its hash.
_SPELT_INPUTS = 6


@dataclass(frozen=True)
class Listing:
    """A file that cannot be used has one problem, which is named after it and has its `fault`."""

    file: KernelFile
    problems: list[FileProblem]
    variants: Sequence[str] = (DEFAULT_VARIANT,)

    @property
    def fault(self) -> str | None:
        return self.problems[0].fault


def list_files(
    read: Sequence[ReadFile], target: str, toolchains: Toolchains, timeout: float
) -> list[Listing]:
    """Whatever a file does costs only itself."""
    done: dict[int, Listing] = {}
    for one in read:
        if not one.fault:
            toolchains.ensure(one.file.backend)  # Any installing is done once.

    def work(places: range) -> None:
        for place in places:
            done[place] = _listing(read[place], target, toolchains, timeout, stop)

    jobs, stop = min(len(read), affordable_jobs()), threading.Event()
    run_parallel([partial(work, range(first, len(read), jobs)) for first in range(jobs)], stop)
    return [done[place] for place in range(len(read))]


def _listing(
    read: ReadFile, target: str, toolchains: Toolchains, timeout: float, stop: threading.Event
) -> Listing:
    file = read.file
    try:
        if read.fault:
            raise FileFault(read.fault)
        signature = read_signature(file.text, file.name) if file.is_mlir else None
        found = _ask_script(file, target, toolchains, timeout, stop) if file.script else {}
        _require_own_ids(file, [shape["params"] for shape in found.get("shapes", ())])
    except FileFault as fault:
        facts = _facts(file, {})
        return Listing(file, [FileProblem(facts, file, fault=shorten_reason(str(fault)))])
    if signature is None:
        problems = [FileProblem(_facts(file, **shape), file) for shape in found["shapes"]]
        return Listing(file, problems, found["variants"])
    spelt = ["x".join([*map(str, shape), dtype]) for shape, dtype in signature.inputs]
    if len(spelt) > _SPELT_INPUTS:
        spelt[1:] = [f"and_{len(spelt) - 1}_more", digest(spelt)[:8]]
    types = [dtype for _, dtype in (*signature.inputs, *signature.outputs) if dtype in DTYPES]
    facts = _facts(
        file,
        {"inputs": "_".join(spelt) or "none"},
        dtype=min(types, key=is_integer, default=None),
        flops=found.get("flops"),
        bytes=tensor_bytes((*signature.inputs, *signature.outputs)),
    )
    return Listing(file, [FileProblem(facts, file, signature)])


def _require_own_ids(file: KernelFile, shapes: list[dict[str, Any]]) -> None:
    """A plug-in's op spells its ids as a file does."""
    for name in (problem_id(file.op, params) for params in shapes if file.op in op_names()):
        with suppress(KernwatchError):
            parse_problem(name)
            raise FileFault(f"{file.name}: the installed op {file.op} has {name} too. Rename it.")


def _facts(file: KernelFile, params: dict[str, Any], **more: Any) -> ProblemRecord:
    name = problem_id(file.op, params)
    facts = ProblemRecord(id=name, op=file.op, family="other", params=params, **more)
    with suppress(InputError):
        facts = replace(facts, dtype=parse_dtype(str(params.get("dtype"))))
    return replace(facts, file=file.path)


def _ask_script(
    file: KernelFile, target: str, toolchains: Toolchains, timeout: float, stop: threading.Event
) -> dict[str, Any]:
    toolchain = toolchains.ensure(file.backend)
    key = digest(_LAYOUT, file.name, file.hash, target, str(toolchain.python), toolchain.variables)
    kept = paths.cache_folder() / "kernel-files" / f"{key}.json"
    asks_the_machine = any(map(_ASKS_THE_MACHINE.search, file.files.values()))
    if is_pure := _PURE.issuperset(file.imports) and not asks_the_machine:
        with suppress(OSError, ValueError):
            return dict(json.loads(kept.read_text()))
    environment = get_backend(file.backend).environment(target) | dict(toolchain.variables)
    try:
        with (
            tempfile.TemporaryDirectory(prefix="kernwatch-") as folder,
            Worker(
                f"{__name__}:ScriptReader",
                python=toolchain.python,
                environment=environment,
                pass_env=toolchains.pass_env,
                stop=stop,
            ) as worker,
        ):
            root = file.copy_to(Path(folder))
            found: dict[str, Any] = worker.call("read", file, root, target, timeout=timeout)
    except WorkerError as error:
        reason = f"while it was imported, {error}."
        placed = with_place(reason, error.log)
        raise FileFault(f"{file.script}: {reason}" if placed == reason else placed) from error
    if "fault" in found:
        raise FileFault(found["fault"])
    if is_pure:
        files.write_whole(kept, json.dumps(found).encode())
    return found


class ScriptReader:
    """The worker. It needs no GPU."""

    def __init__(self) -> None:
        importlib.import_module("torch")  # Not within the file's --timeout.

    def read(self, file: KernelFile, root: Path, target: str) -> dict[str, Any]:
        from kernwatch.ops.files.script import Script

        if file.backend == "triton":
            from kernwatch.backends.triton.tracing import use_absent_gpu

            use_absent_gpu(target)
        try:
            script = Script(file, root)
            return self._of_mlir(script) if file.is_mlir else self._of_python(script, target)
        except FileFault as fault:
            return {"fault": str(fault)}

    def _of_mlir(self, script: "Script") -> dict[str, Any]:
        if variants := script.variants():
            raise script.fault(
                function_of(variants[0]),
                f"it goes with {script.file.name}, and so gives only `reference`, `inputs` and "
                "`flops`. To time it too, give it another name.",
            )
        return {"flops": script.flops({})}

    def _of_python(self, script: "Script", target: str) -> dict[str, Any]:
        shapes = list(script.shapes().values())
        if not (variants := script.variants()):
            raise FileFault(f"{script.name}: it has no function `run`, nor any `run_NAME`.")
        listed = []
        for shape in shapes:
            script.require("inputs", shape)
            flops = script.flops(shape)
            # Only a kernel with FLOPs is on the roofline, which also needs these.
            traffic = _traffic(script, shape, variants[0], target) if flops else {}
            listed.append({"params": script.params_of(shape), "flops": flops, **traffic})
        return {"shapes": listed, "variants": variants}


def _traffic(script: "Script", shape: Any, variant: str, target: str) -> dict[str, Any]:
    """The type and the bytes of a call's tensors; neither, if a call needs real data."""
    import torch

    from kernwatch.ops.files.script import tensors_in, type_name, without_data

    no_launches: Any = nullcontext
    if script.file.backend == "triton":
        from kernwatch.backends.triton.tracing import launching_nothing as no_launches
    try:
        with without_data(), no_launches(), torch.compiler.set_stance("force_eager"):
            arguments = script.inputs(shape, "cpu" if target == "cpu" else "cuda")
            outputs = tensors_in(script.get(function_of(variant))(*arguments))
    except Exception:
        return {}
    tensors = [*tensors_in(arguments), *outputs]
    types = [name for tensor in tensors if (name := type_name(tensor.dtype)) in DTYPES]
    size = sum(math.prod(tensor.shape) * tensor.element_size() for tensor in tensors)
    return {"dtype": min(types, key=is_integer, default=None), "bytes": size if outputs else None}
