"""What an MLIR file shows without a compiler: its function's signature, and any control flow."""

import math
import re
from collections.abc import Iterator

from kernwatch.model.dtypes import ELEMENTS
from kernwatch.model.problem import TensorSpec
from kernwatch.ops.files import FileFault, Signature

_STRING_OR_COMMENT = re.compile(r'"(?:\\.|[^"\\\n])*"|//[^\n]*')
_FUNCTION = re.compile(r"\b(?:func|util)\.func\s+(?:(public|private|nested)\s+)?@([\w$.-]+)\s*\(")
_BRANCH = re.compile(
    r"\b(?:s?cf\.\w|affine\.(?:for|if)|call\b|\w+\.(?:while|cond_if|[lL]oop|If|if)\b)"
)
_ALIAS = re.compile(r"^\s*(![\w$]+)\s*=\s*(.+?)\s*$", re.MULTILINE)
_BUILT_IN = re.compile(r"tensor<((?:[\d?*]+x)*)(\w+)(?:,.*)?>")
_TORCH = re.compile(r"!torch\.vtensor<(?:\[([\d?,]*)\]|(\*)),(\w+)>")


def control_flow(text: str) -> str | None:
    """The whole program without comments and spacing, if the host may loop or branch in it."""
    code = _STRING_OR_COMMENT.sub(lambda found: found[0] * found[0].startswith('"'), text)
    return "".join(code.split()) if _BRANCH.search(code) else None


def read_signature(text: str, name: str) -> Signature:
    """`name` is the file's, for the `FileFault`."""
    code = _STRING_OR_COMMENT.sub(lambda found: " " * len(found[0]), text)
    found = _public_function(code, name)
    line = code.count("\n", 0, found.start()) + 1
    try:
        arguments, end = _listed(code, found.end())
        results = _results(code, end)
        aliases = dict(_ALIAS.findall(code))
        inputs = tuple(_tensor(text.partition(":")[2], aliases) for text in arguments)
        outputs = tuple(_tensor(text, aliases) for text in results)
        if not outputs:
            raise ValueError("it returns nothing. Return its results as tensors")
    except ValueError as error:
        raise FileFault(f"{name}:{line}: @{found[2]}: {error}.") from None
    return Signature(found[2], line, inputs, outputs)


def tensor_bytes(tensors: tuple[TensorSpec, ...]) -> int:
    return sum(math.prod(shape) * ELEMENTS[dtype].bytes for shape, dtype in tensors)


def _public_function(code: str, name: str) -> re.Match[str]:
    """Functions inside an executable lie deeper, and are no entry points."""
    functions, depth, start = [], 0, 0
    for found in _FUNCTION.finditer(code):
        depth += code.count("{", start, found.start()) - code.count("}", start, found.start())
        functions.append((depth, found))
        start = found.start()
    top = min((depth for depth, _ in functions), default=0)
    public = [found for depth, found in functions if depth == top and found[1] in (None, "public")]
    main = [found for found in public if found[2] == "main"]
    if len(main or public) == 1:
        return (main or public)[0]
    if not public:
        raise FileFault(f"{name}: it has no public function. Add one, as `func.func @main(…)`.")
    names = ", ".join(f"@{found[2]}" for found in public[:5])
    line = code.count("\n", 0, public[1].start()) + 1
    raise FileFault(
        f"{name}:{line}: it has several public functions ({names}). Make all but one private, or "
        "name one @main."
    )


def _top_level(code: str, start: int) -> Iterator[tuple[int, str]]:
    """The characters outside any bracket that opens after `start`, with their places."""
    depth = 0
    for place in range(start, len(code)):
        character = code[place]
        if not depth:
            yield place, character
        depth += character in "([{<"
        depth -= character in ")]}>" and code[place - 1 : place + 1] != "->"


def _listed(code: str, start: int) -> tuple[list[str], int]:
    """The items up to the closing parenthesis, and the place after it."""
    items = []
    for place, character in _top_level(code, start):
        if character in ",)":
            items.append(code[start:place].strip())
            start = place + 1
        if character == ")":
            return list(filter(None, items)), start
    raise ValueError("a bracket in its signature is not closed")


def _results(code: str, start: int) -> list[str]:
    if not (arrow := re.compile(r"\s*->\s*(\(?)").match(code, start)):
        return []
    if arrow[1]:
        return _listed(code, arrow.end())[0]
    return [code[arrow.end() :]]


def _tensor(text: str, aliases: dict[str, str]) -> TensorSpec:
    """From a type, which attributes or anything else may follow."""
    text = text.strip()
    end = next((at for at, char in _top_level(text, 0) if char in "{ \t\r\n"), len(text))
    spelt = text[:end]
    for _ in range(4):  # An alias may be made of others.
        spelt = re.sub(r"![\w$]+(?![\w$.<])", lambda name: aliases.get(name[0], name[0]), spelt)
    spelt = "".join(spelt.split())
    if built_in := _BUILT_IN.fullmatch(spelt):
        sizes, element = built_in[1].split("x"), built_in[2]
    elif of_torch := _TORCH.fullmatch(spelt):
        sizes, element = (of_torch[1] or of_torch[2] or "").split(","), of_torch[3]
    else:
        raise ValueError(f"{spelt[:80]} is no tensor. Pass a scalar as one, such as tensor<f32>")
    if not all(size.isdigit() for size in filter(None, sizes)):
        raise ValueError(f"{spelt[:80]} has a dynamic shape. Give every size as a number")
    if (element := re.sub(r"^si", "i", element)) not in ELEMENTS:
        raise ValueError(f"{spelt[:80]} has a type that is not among {', '.join(ELEMENTS)}")
    return TensorSpec(tuple(map(int, filter(None, sizes))), element)
