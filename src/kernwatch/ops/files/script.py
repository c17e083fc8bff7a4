"""Running a user's Python file, and saying where it failed. Imported in workers only."""

import ast
import importlib.util
import inspect
import math
import random
import re
import sys
import traceback
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from numbers import Integral, Real
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_leaves

from kernwatch.model.dtypes import ELEMENTS
from kernwatch.model.kernel import DEFAULT_VARIANT, digest
from kernwatch.model.problem import Param
from kernwatch.ops.files import (
    COPIES,
    FileFault,
    KernelFile,
    function_of,
    is_main_block,
    problem_id,
)

MAX_SHAPES = 10_000
_PACKAGE = "kernel_files"
_TYPE_NAMES = {f"torch.{element.torch_name}": name for name, element in ELEMENTS.items()}
# What a kernel does without. A change to one of these is no change to its code.
_BESIDE_THE_KERNEL = re.compile(r"SHAPES|TOLERANCE|reference|flops|run|run_\w+")
_COMPILING = re.compile(r"(?<!\bre)(?<!\btriton)\.compile\b|from torch import .*\bcompile\b")
# A shape's keys stand beside these in JSON and CSV.
_RESULT_KEYS = frozenset(
    """
    problem op run date project branch commit device clock toolchain backend variant tags status
    reason time_us tflops suspect code_hash codegen note noise settled card family params flops
    bytes metrics checked cached ratio verdict cause threshold gate muted
    """.split()  # noqa: SIM905
)


class Script:
    """A fresh import of the file's copy in `root`, so that no shape inherits another's state."""

    def __init__(self, file: KernelFile, root: Path) -> None:
        assert file.script
        self.file, self.name = file, file.script
        if dynamo := sys.modules.get("torch._dynamo"):
            dynamo.reset()  # Or `torch.compile` would make one kernel for all shapes.
        sys.dont_write_bytecode = True
        if len(file.files) > 1 + file.is_mlir and str(root) not in sys.path:
            sys.path.insert(0, str(root))
        # As a package's module, it may import its neighbours by relative names too.
        sys.modules.setdefault(_PACKAGE, ModuleType(_PACKAGE)).__path__ = [str(root)]
        name = f"{_PACKAGE}.{re.sub(r'[.-]', '_', file.op)}"
        spec = importlib.util.spec_from_file_location(name, root / self.name)
        assert spec is not None and spec.loader is not None
        self._module = sys.modules[name] = importlib.util.module_from_spec(spec)
        seed()
        with blaming(file):
            spec.loader.exec_module(self._module)

    def get(self, name: str) -> Any:
        return getattr(self._module, name, None)

    def fault(self, name: str, message: str) -> FileFault:
        return FileFault(f"{self.place_of(name)}: {message}")

    def place_of(self, name: str) -> str:
        """The file, with the line that defines `name` if there is one."""
        lines = [node.lineno for node in self._tree(self.name).body if _defines(node) == name]
        return f"{self.name}:{lines[-1]}" if lines else self.name

    def function(self, name: str) -> Callable[..., Any] | None:
        if (found := self.get(name)) is not None and not callable(found):
            raise self.fault(name, f"{name} must be a function.")
        return found  # type: ignore[no-any-return]

    @property
    def in_place(self) -> bool:
        return bool(self.get("IN_PLACE"))

    @property
    def tolerance(self) -> float | None:
        value = self.get("TOLERANCE")
        if value is not None and not (isinstance(value, Real) and 0 < float(value) <= 0.25):
            raise self.fault("TOLERANCE", "TOLERANCE must be a share from 0 to 0.25, such as 0.01.")
        return None if value is None else float(value)

    def variants(self) -> list[str]:
        names = [name for name, value in vars(self._module).items() if callable(value)]
        found = [name[4:] for name in names if re.fullmatch(r"run_\w+", name)]
        if DEFAULT_VARIANT in found:
            raise self.fault("run_default", "the variant `default` is `run`. Rename this one.")
        return [DEFAULT_VARIANT] * bool(self.function("run")) + found

    def shapes(self) -> dict[str, Mapping[str, Any]]:
        """Each by its problem's id."""
        listed = self.get("SHAPES")
        like = 'Write it like SHAPES = [{"rows": 4096, "cols": 1024}].'
        if not (isinstance(listed, list | tuple) and listed):
            what = "it has no SHAPES" if listed is None else "SHAPES must list at least one shape"
            raise self.fault("SHAPES", f"{what}. {like}")
        if len(listed) > MAX_SHAPES:
            raise self.fault("SHAPES", f"SHAPES is over the limit of {MAX_SHAPES:,}. Split it.")
        shapes: dict[str, Mapping[str, Any]] = {}
        for shape in listed:
            if not isinstance(shape, dict):
                raise self.fault("SHAPES", f"{shape!r:.60} is not a dict. {like}")
            name = problem_id(self.file.op, self.params_of(shape))
            if shapes.setdefault(name, shape) != shape:
                raise self.fault("SHAPES", f"two shapes have the id {name}. Change one.")
        return shapes

    def params_of(self, shape: Mapping[Any, Any]) -> dict[str, Param]:
        for key in shape:
            if not (isinstance(key, str) and key.isidentifier()) or key in _RESULT_KEYS:
                raise self.fault("SHAPES", f"the key {key!r} needs another name.")
        try:
            return {key: _param(value) for key, value in shape.items()}
        except ValueError as error:
            raise self.fault("SHAPES", str(error)) from None

    def require(self, name: str, shape: Mapping[str, Any]) -> Callable[..., Any]:
        """`inputs` or `flops`, which take a shape's keys as their arguments."""
        if (function := self.function(name)) is None:
            raise FileFault(f"{self.name}: it has no function `{name}({', '.join(shape)})`.")
        try:
            inspect.signature(function).bind(**shape)
        except TypeError as error:
            raise self.fault(name, f"`{name}` must take each key of a shape: {error}.") from None
        return function

    def inputs(self, shape: Mapping[str, Any], device: str) -> list[Any]:
        seed()
        with torch.device(device), blaming(self.file):
            made = self.require("inputs", shape)(**shape)
        if not isinstance(made, list | tuple | torch.Tensor):
            raise self.fault("inputs", "`inputs` must return a list of the kernel's arguments.")
        return [made] if isinstance(made, torch.Tensor) else list(made)

    def flops(self, shape: Mapping[str, Any]) -> int | None:
        with blaming(self.file):
            count = self.require("flops", shape)(**shape) if self.function("flops") else None
        if count is not None and not (isinstance(count, Real) and 0 <= float(count) < 1e30):
            raise self.fault("flops", f"`flops` must return a number, not {count!r:.40}.")
        return round(float(count or 0)) or None

    def code_of(self, variant: str) -> str:
        """A hash of the Python that a variant may run, whatever its comments and layout."""
        return self._hash_from(
            lambda node: (
                _defines(node) == function_of(variant)
                or not _BESIDE_THE_KERNEL.fullmatch(_defines(node))
            )
        )

    def code_of_inputs(self) -> str:
        """Other values can take another time with the same device code."""
        return self._hash_from(lambda node: _defines(node) in ("inputs", ""))

    def _hash_from(self, wanted: Callable[[ast.stmt], bool]) -> str:
        """Of the wanted statements, of those whose names they use, and of the other files."""
        body, others = self._tree(self.name).body, dict(self.file.files)
        del others[self.name]
        kept = [
            node
            for node in body
            if wanted(node) and not (_is_docstring(node) or is_main_block(node))
        ]
        while used := [
            node for node in body if node not in kept and _defines(node) in _names_in(kept)
        ]:
            kept += used
        neighbours = {
            name: ast.dump(self._tree(name)) if name.endswith(".py") else content.hex()
            for name, content in others.items()
        }
        return digest([ast.dump(node) for node in body if node in kept], neighbours)

    def compiles_with_torch(self) -> bool:
        trees = (self._tree(name) for name in self.file.files if name.endswith(".py"))
        return any(_COMPILING.search(ast.unparse(tree)) for tree in trees)

    def _tree(self, name: str) -> ast.Module:
        return _parsed(self.file.files[name])


def seed() -> None:
    random.seed(0)
    np.random.seed(0)
    torch.manual_seed(0)


@contextmanager
def without_data() -> Iterator[None]:
    """Tensors have shapes but no memory, on any device, also one that this machine lacks."""
    from torch._subclasses.fake_tensor import FakeTensorMode

    with FakeTensorMode(allow_non_fake_inputs=True), warnings.catch_warnings(action="ignore"):
        yield


def tensors_in(value: Any) -> list[torch.Tensor]:
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, torch.Tensor)]


def type_name(dtype: object) -> str:
    """As in MLIR, where it has the type."""
    return _TYPE_NAMES.get(str(dtype), str(dtype).removeprefix("torch."))


@contextmanager
def blaming(file: KernelFile) -> Iterator[None]:
    """Turns what the user's code raises into a `FileFault` that names its file and line."""
    try:
        yield
    except FileFault:
        raise
    except (Exception, SystemExit) as error:
        raise FileFault(described(error, file)) from error


def described(error: BaseException, file: KernelFile) -> str:
    frames = traceback.extract_tb(error.__traceback__)
    copies = [(frame.filename.rpartition(f"/{COPIES}/")[2], frame.lineno) for frame in frames]
    places = [f"{name}:{line}" for name, line in copies if name in file.files]
    message, cause = str(error), error
    while cause:  # Triton wraps an error once for each function on the way to it.
        if place := _place_in_triton(cause, file):
            places.append(place)
            message = str(getattr(cause, "error_message", None) or cause.__cause__)
        cause = cause.__cause__  # type: ignore[assignment]
    first_line = message.strip().partition("\n")[0]
    what = f"{type(error).__name__}: {first_line}".removesuffix(": ")
    if isinstance(error, ModuleNotFoundError):
        what += ". Install it, or put its folder on PYTHONPATH"
    elif isinstance(error, FileNotFoundError) and f"/{COPIES}/" in message:
        name = Path(str(error.filename)).name
        what = f"its copy lacks {name}. Put that in its folder, and name it in a string"
    return f"{places[-1] if places else file.script or file.name}: {what}"


def _place_in_triton(error: BaseException, file: KernelFile) -> str | None:
    """Its compiler counts lines from the function's `def`."""
    source, line = getattr(error, "src", None), getattr(getattr(error, "node", None), "lineno", 0)
    function = isinstance(source, str) and line and re.match(r"def (\w+)", source)
    for name in (name for name in file.files if function and name.endswith(".py")):
        for node in ast.walk(_parsed(file.files[name])):
            if function and isinstance(node, ast.FunctionDef) and node.name == function[1]:
                return f"{name}:{node.lineno + line - 1}"
    return None


def _param(value: Any) -> Param:
    if isinstance(value, Integral):
        return int(value)
    if isinstance(value, Real) and math.isfinite(value):
        return float(value)
    if isinstance(value, list | tuple):
        return "x".join(str(_param(item)) for item in value) or "none"
    if value is None or isinstance(value, torch.dtype):
        return type_name(value).replace("None", "none")
    if isinstance(value, str) and value.strip():
        return re.sub(r"[^\w.]+", "_", value)
    raise ValueError(
        f"{value!r:.60} cannot be part of an id. Use numbers, words, torch's types, or tuples."
    )


@cache
def _parsed(content: bytes) -> ast.Module:
    return ast.parse(content)


def _defines(node: ast.AST) -> str:
    if isinstance(node, ast.FunctionDef):
        return node.name
    if isinstance(node, ast.Assign | ast.AnnAssign):
        return str(getattr(getattr(node, "target", None) or node.targets[0], "id", ""))  # type: ignore[union-attr]
    return ""


def _is_docstring(node: ast.stmt) -> bool:
    return isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)


def _names_in(nodes: list[ast.stmt]) -> set[str]:
    return {inner.id for node in nodes for inner in ast.walk(node) if isinstance(inner, ast.Name)}
