"""Finding and reading users' kernel files and tuning specs. Nothing is run."""

import ast
import os
import re
import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from kernwatch.errors import InputError
from kernwatch.formats.table import decode
from kernwatch.model.kernel import TuningSpec
from kernwatch.ops.files import FileFault, KernelFile, is_main_block, op_of

MAX_BYTES = 16 << 20
_SUFFIXES = (".py", ".mlir")
# A file of such a name beside a kernel does not hide the real one.
_NEVER_BESIDE = {*sys.stdlib_module_names, "torch", "triton", "numpy"}
_FOLDER = re.compile(r"\w[\w-]*(/\w[\w-]*)*/?")
_FILE = re.compile(r"(\w[\w-]*/)*\w[\w.,=-]*\.\w+")
_IMPORTING = re.compile(r"\b(import_module|__import__)$")
_LEVELS_UP, _LONGEST_NAME = 3, 200
_KERNEL_NAMES = re.compile(rb"^(?:SHAPES\b|def (?:inputs|run)\()", re.MULTILINE)


@dataclass(frozen=True)
class ReadFile:
    file: KernelFile
    # Why it cannot be used, if that shows without running it.
    fault: str | None = None


def find_kernel_files(paths: Iterable[Path]) -> list[Path]:
    """Each once. An MLIR file stands for the Python file of its stem too."""
    found: dict[str, Path] = {}
    for path in (file for given in paths for file in _files_of(given.expanduser())):
        if (mlir := path.with_suffix(".mlir")).is_file():
            path = mlir
        if not (first := found.setdefault(op_of(path), path)).samefile(path):
            raise InputError(f"{first} and {path} are both the op {op_of(path)}. Rename one.")
    return list(found.values())


def file_ops(paths: Iterable[Path]) -> set[str]:
    """For reading their history, which a file that is gone still has."""
    given = [path.expanduser() for path in paths]
    gone = [path for path in given if path.suffix in _SUFFIXES and not path.exists()]
    found = (file for path in given if path not in gone for file in _files_of(path))
    return set(map(op_of, [*gone, *found]))


def _files_of(path: Path) -> list[Path]:
    if not path.exists():
        raise InputError(f"There is no kernel file or folder {path}.")
    if not path.is_dir():
        if path.suffix not in _SUFFIXES:
            raise InputError(f"{path} is no kernel file. Give a .py or .mlir file, or a folder.")
        return [path]
    files = [file for file in sorted(path.iterdir()) if _is_kernel_file(file)]
    if not files:
        raise InputError(
            f"{path} holds no kernel file: a .py file with SHAPES, `inputs` and `run`, or an .mlir "
            "file with a function. Folders in it are not searched."
        )
    return files


def _is_kernel_file(path: Path) -> bool:
    """A folder may also hold modules that its kernels import, and tuning specs."""
    if path.suffix not in _SUFFIXES or path.name.startswith(("_", ".")) or not path.is_file():
        return False
    try:
        content = _content(path)
    except FileFault:
        return True
    if path.suffix == ".py":
        return bool(_KERNEL_NAMES.search(decode(content).encode()))
    return b"transform.named_sequence" not in content or b".func " in content


def read_kernel_file(path: Path) -> ReadFile:
    files: dict[str, bytes] = {}
    imports: set[str] = set()
    fault = None
    try:
        if path.suffix == ".mlir":
            files[path.name] = _mlir(path)
        if (script := path.with_suffix(".py")).is_file():
            _add(script, path.parent, files, imports)
    except FileFault as error:
        fault = str(error)
        if re.search(rb"^(import|from) triton\b", files.get(path.name, b""), re.MULTILINE):
            imports.add("triton")
    files = {path.name: b""} | dict(sorted(files.items()))
    return ReadFile(KernelFile(_as_typed(path), files, tuple(sorted(imports))), fault)


def _as_typed(path: Path) -> str:
    whole, here = Path(os.path.abspath(path)), Path.cwd()  # noqa: PTH100
    return str(whole.relative_to(here) if whole.is_relative_to(here) else whole)


def _content(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            content = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise FileFault(f"{path.name}: cannot read it: {error.strerror}.") from error
    if len(content) > MAX_BYTES:
        raise FileFault(f"{path.name}: it is over the limit of 16 MiB. Pass large data as inputs.")
    return content


def _add(path: Path, root: Path, files: dict[str, bytes], imports: set[str]) -> None:
    """A file, the modules under `root` that it imports, and the files there that it names."""
    if (name := str(path.relative_to(root))) in files:
        return
    files[name] = _content(path)
    if sum(map(len, files.values())) > MAX_BYTES:
        raise FileFault(f"{name}: with it, a kernel's files are over the limit of 16 MiB.")
    if path.suffix != ".py":
        return
    nodes, knows_its_place = list(_nodes(_parsed(files[name], name))), b"__file__" in files[name]
    extends_path = knows_its_place and b"sys.path" in files[name]
    for node in nodes:
        for module, folder in _imported(node, root, path.parent):
            tops = [folder, *_import_folders(root, nodes) * (extends_path and folder == root)]
            top = next((top for top in tops if _module_files(top, module)), folder)
            beside = _module_files(top, module) if module not in _NEVER_BESIDE else []
            # A file that is named after the package which it times imports that package.
            if folder == root and beside in ([], [path]):
                imports.add(module)
            for file in beside:
                _add(file, root if top == folder else top, files, imports)
        for file in _named_files(node, path.parent, knows_its_place):
            _add(file, root, files, imports)


def _import_folders(root: Path, nodes: list[ast.AST]) -> list[Path]:
    """Where a file may point `sys.path`. Its copy cannot, so what is there is copied beside it."""
    texts = (node.value for node in nodes if isinstance(node, ast.Constant))
    names = ["", *(text for text in texts if isinstance(text, str) and _FOLDER.fullmatch(text))]
    tops = [root, *root.resolve().parents[:_LEVELS_UP]]
    return [top / name for top in tops for name in names if os.path.isdir(top / name)]  # noqa: PTH112


def _named_files(node: ast.AST, folder: Path, knows_its_place: bool) -> list[Path]:
    """With `__file__`, also a folder that it names, and each file that a computed name may be."""
    if not (text := _spelling(node)):
        return []
    if _FILE.fullmatch(text):
        found = [folder / text]
    elif not knows_its_place:
        return []
    elif _FOLDER.fullmatch(text):
        found = sorted((folder / text).rglob("[!.]*"))
    else:
        pattern = re.sub(r"(\{[^{}]*\}|%[-\d.]*[a-z]|\*)+", "*", text)
        is_name = _FILE.fullmatch(pattern.replace("*", "x")) and "*" not in Path(pattern).suffix
        found = sorted(folder.glob(pattern)) if is_name else []
    shown = (file for file in found if not file.name.startswith(".") and file.suffix != ".pyc")
    return list(filter(os.path.isfile, shown))


def _spelling(node: ast.AST) -> str:
    """A string's text, with `*` for each part that is computed."""
    if isinstance(node, ast.JoinedStr):
        return "".join(_spelling(part) or "*" for part in node.values)
    if isinstance(node, ast.BinOp) and isinstance(node.op, ast.Add):
        parts = _spelling(node.left), _spelling(node.right)
        return "".join(part or "*" for part in parts) * any(parts)
    text = node.value if isinstance(node, ast.Constant) else None
    return text if isinstance(text, str) and len(text) <= _LONGEST_NAME else ""


def _parsed(content: bytes, name: str) -> ast.Module:
    try:
        return ast.parse(content, name)
    except SyntaxError as error:
        place = f"{name}:{error.lineno}" if error.lineno else name
        advice = " Save it as UTF-8." * (b"\0" in content)
        raise FileFault(f"{place}: {type(error).__name__}: {error.msg}.{advice}") from None
    except (ValueError, RecursionError, MemoryError) as error:
        raise FileFault(f"{name}: it is not Python in UTF-8: {error}.") from None


def _nodes(tree: ast.Module) -> Iterator[ast.AST]:
    for node in tree.body:
        if not is_main_block(node):
            yield from ast.walk(node)


def _imported(node: ast.AST, root: Path, own_folder: Path) -> list[tuple[str, Path]]:
    """Top-level names, each with the folder in which it may be."""
    if isinstance(node, ast.Import):
        return [(alias.name.partition(".")[0], root) for alias in node.names]
    if isinstance(node, ast.Call) and node.args and _IMPORTING.search(ast.unparse(node.func)):
        name = _spelling(node.args[0]).partition(".")[0]
        return [(name, root)] * name.isidentifier()
    if not isinstance(node, ast.ImportFrom) or node.level > 1:
        return []
    names = [node.module] if node.module else [alias.name for alias in node.names]
    return [(name.partition(".")[0], own_folder if node.level else root) for name in names]


def _module_files(folder: Path, module: str) -> list[Path]:
    """A package counts whole, since it may import its parts in any way."""
    if (package := folder / module).is_dir() and (found := sorted(package.rglob("*.py"))):
        return found
    return [file for file in [folder / f"{module}.py"] if file.is_file()]


def read_spec(text: str, name: str = "") -> TuningSpec:
    """From `FILE` or `NAME=FILE`. Without a name, it goes by the file's stem."""
    named = None if name else re.fullmatch(r"([\w.-]+)=(.+)", text)
    path = Path(named[2] if named else text).expanduser()
    if not path.is_file():
        raise InputError(f"There is no tuning spec {path}. Give the path of an .mlir file.")
    try:
        content = _content(path) if path.suffix == ".mlirbc" else _mlir(path)
    except FileFault as fault:
        raise InputError(f"Cannot use the tuning spec {fault}") from fault
    name = name or (named[1] if named else path.stem)
    return TuningSpec(spec_name_of(name), path, content)


def spec_name_of(text: str) -> str:
    """With only what a variant's name may hold."""
    return re.sub(r"[^\w.]+", "_", text, flags=re.ASCII)


def _mlir(path: Path) -> bytes:
    return re.sub(r"\r\n?", "\n", decode(_content(path))).encode()
