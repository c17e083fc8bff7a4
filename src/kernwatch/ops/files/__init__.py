"""A user's kernel file as an op: its stem names the op, and its content is the implementation.

Only workers run such a file. Everything here is plain data, which the main process may hold.
"""

import ast
import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path, PurePath

from kernwatch.model.kernel import DEFAULT_VARIANT, digest
from kernwatch.model.problem import MODEL, Param, ProblemRecord, TensorSpec
from kernwatch.ops.base import Problem
from kernwatch.ops.registry import built_in_ops

# In a build's folder: the copies of the user's files, and the problem that they were built for.
COPIES = "kernel-files"
_PROBLEM_FILE = "kernel-file.json"


class FileFault(Exception):
    """What is wrong with a kernel file, starting with its name and perhaps a line."""


@dataclass(frozen=True)
class KernelFile:
    # As the user would type it.
    path: str
    # It and what it uses from its folder, by their paths from there.
    files: Mapping[str, bytes]
    # The top-level modules that those import from elsewhere.
    imports: tuple[str, ...] = ()

    @property
    def name(self) -> str:
        return PurePath(self.path).name

    @property
    def op(self) -> str:
        return op_of(PurePath(self.path))

    @property
    def is_mlir(self) -> bool:
        return self.name.endswith(".mlir")

    @property
    def script(self) -> str | None:
        """The Python file itself, or the one that goes with an MLIR file."""
        name = f"{PurePath(self.name).stem}.py"
        return name if name in self.files else None

    @property
    def backend(self) -> str:
        return "iree" if self.is_mlir else "triton" if "triton" in self.imports else "torch"

    @property
    def text(self) -> str:
        return self.files[self.name].decode(errors="replace")

    @cached_property
    def hash(self) -> str:
        return digest({name: content.hex() for name, content in self.files.items()})

    @property
    def isolation(self) -> str:
        """Files that differ in this never share a worker, since Python can change its process."""
        return self.hash if self.script else ""

    def copy_to(self, folder: Path) -> Path:
        """Gives the folder that then holds the files."""
        for name, content in self.files.items():
            (path := folder / COPIES / name).parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(content)
        return folder / COPIES


@dataclass(frozen=True)
class Signature:
    """An MLIR file's function. Its tensors' types are keys of `ELEMENTS`."""

    function: str
    line: int
    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]


@dataclass(frozen=True)
class FileProblem(Problem):
    """One shape of a kernel file. A Python file's tensors are known only once it runs."""

    facts: ProblemRecord = field(hash=False, compare=False)
    file: KernelFile = field(hash=False, compare=False)
    signature: Signature | None = field(default=None, hash=False, compare=False)
    # Why the file cannot be used. Its kernels then fail without being built.
    fault: str | None = field(default=None, hash=False, compare=False)
    key: str = field(init=False)

    def __post_init__(self) -> None:
        values = {"key": self.facts.id, "op": self.facts.op, "dtype": self.facts.dtype or ""}
        for name, value in values.items():
            object.__setattr__(self, name, value)

    @cached_property
    def id(self) -> str:
        return self.facts.id

    @property
    def params(self) -> dict[str, Param]:
        return self.facts.params

    @property
    def named_params(self) -> dict[str, Param]:
        return {}

    @property
    def inputs(self) -> tuple[TensorSpec, ...]:
        return self.signature.inputs if self.signature else ()

    @property
    def outputs(self) -> tuple[TensorSpec, ...]:
        return self.signature.outputs if self.signature else ()

    @property
    def flops(self) -> int | None:
        return self.facts.flops

    @property
    def bytes(self) -> int:
        return self.facts.bytes or 0

    def record(self) -> ProblemRecord:
        return self.facts

    def save(self, folder: Path) -> Path:
        """Into a build's folder, so that the build can run after the user's files have changed."""
        file, signature = self.file, self.signature
        described = {
            "facts": vars(self.facts),
            "name": file.name,
            "files": list(file.files),
            "imports": file.imports,
            "signature": signature and vars(signature),
        }
        (folder / _PROBLEM_FILE).write_text(json.dumps(described))
        return file.copy_to(folder)


def saved_problem(folder: Path | None) -> FileProblem | None:
    """That of a build's folder; None unless it is a kernel file's. This runs nothing."""
    if folder is None or not (folder / _PROBLEM_FILE).is_file():
        return None
    saved = json.loads((folder / _PROBLEM_FILE).read_text())
    files = {name: (folder / COPIES / name).read_bytes() for name in saved["files"]}
    if signature := saved["signature"]:
        inputs, outputs = (
            tuple(TensorSpec(tuple(shape), dtype) for shape, dtype in signature[side])
            for side in ("inputs", "outputs")
        )
        signature = Signature(signature["function"], signature["line"], inputs, outputs)
    file = KernelFile(saved["name"], files, tuple(saved["imports"]))
    return FileProblem(ProblemRecord(**saved["facts"]), file, signature)


def op_of(path: PurePath) -> str:
    """The stem, with nothing that an id or a selection would take apart."""
    return re.sub(r"[^\w.-]+", "_", path.stem.lower())


def problem_id(op: str, params: Mapping[str, Param]) -> str:
    """The order of a shape's keys does not count."""
    if not params and _is_taken(op):
        return f"{op}-shape=none"
    return op + "".join(f"-{name}={params[name]}" for name in sorted(params))


def _is_taken(name: str) -> bool:
    """A file may be named after a built-in problem or a named time, whose id it must not take."""
    op = built_in_ops().get(name.partition("-")[0])
    return name.startswith(f"{MODEL}-") or bool(op and op.parse_stem(name))


def is_of_file(problem: str, op: str) -> bool:
    """Whether a file of this op may have the id. A built-in op's ids and named times' never fit."""
    rest = problem.removeprefix(op) if problem.startswith(op) else "?"
    return bool(re.match(r"-\w+=", rest)) if rest else problem_id(op, {}) == problem


def with_place(reason: str, log: str) -> str:
    """Starts with the user's line at which a worker crashed or hung, if its log has that."""
    place = re.search(rf'File ".*/{COPIES}/(.+)", line (\d+) in ', log)
    return f"{place[1]}:{place[2]}: {reason}" if place else reason


def function_of(variant: str) -> str:
    return "run" if variant == DEFAULT_VARIANT else f"run_{variant}"


def is_main_block(node: ast.stmt) -> bool:
    """It runs only when the file is a program, and so is no part of a kernel."""
    return isinstance(node, ast.If) and ast.unparse(node.test) == "__name__ == '__main__'"
