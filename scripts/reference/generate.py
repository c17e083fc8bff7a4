"""Writes docs/reference/ from the code, through the Jinja templates in pages/.

A template takes its names and numbers from the code, and holds only their descriptions. Rendering
fails if the code has a name that is not described, or a description has no name in the code.
"""

import ast
import dataclasses
import importlib
import inspect
import json
import math
import re
import runpy
import tempfile
from collections.abc import Callable, Iterable, Iterator
from functools import cache
from pathlib import Path
from typing import Any
from unittest import mock

import duckdb
import jinja2
import typer
from typer.testing import CliRunner

import kernwatch
import kernwatch.backends
import kernwatch.ops
from kernwatch.cli.app import app
from kernwatch.ops import Problem, built_in_ops
from kernwatch.ops.base import param_rules

CHECKOUT = Path(__file__).resolve().parents[2]
PACKAGE = CHECKOUT / "src/kernwatch"
TEMPLATES = Path(__file__).resolve().parent / "pages"
REFERENCE = CHECKOUT / "docs/reference"


class OutOfStep(Exception):
    """A template and the code disagree."""


@cache
def sources() -> dict[str, str]:
    """The text of each module of the package, by its dotted name."""
    texts = {}
    for file in sorted(PACKAGE.rglob("*.py")):
        module = ".".join(file.relative_to(PACKAGE.parent).with_suffix("").parts)
        texts[module.removesuffix(".__init__")] = file.read_text(encoding="utf-8")
    return texts


def sources_under(place: str) -> dict[str, str]:
    return {module: text for module, text in sources().items() if place in module}


def only(found: list[Any], what: str) -> Any:
    if len(found) != 1:
        raise OutOfStep(f"Expected one {what} in the code, and found {len(found)}: {found}")
    return found[0]


@cache
def code(name: str) -> Any:
    """What the package defines as `NAME`, in whichever module, so that code can move freely.

    `PLACE:NAME` looks only in the modules whose dotted name contains PLACE.
    """
    place, _, name = name.rpartition(":")
    definition = re.compile(rf"^(?:(?:def|class) {name}\b|(?:\w+, )*{name}\b[^=\n]* = )", re.M)
    modules = [
        module
        for module, text in sources_under(place).items()
        if name in text and definition.search(text)
    ]
    return getattr(importlib.import_module(only(modules, f"definition of {name}")), name)


def fields(name: str) -> list[str]:
    return [field.name for field in dataclasses.fields(code(name))]


def class_with(field: str) -> list[str]:
    """The fields of the one class that has this field."""
    classes = [
        names
        for node in nodes("", field, ast.ClassDef)
        if field in (names := [ast.unparse(n.target) for n in node.body if hasattr(n, "target")])
    ]
    return only(classes, f"class with the field {field}")


def literal_keys(place: str, key: str) -> list[str]:
    """The keys of the one record that is written out with `key`, for output that is slow to get."""
    records = {
        names
        for node in nodes(place, key, ast.Dict)
        if key in (names := tuple(k.value for k in node.keys if isinstance(k, ast.Constant)))
        # A table's headings have the same keys, with functions as their values.
        and not any(isinstance(value, ast.Lambda) for value in node.values)
    }
    return list(only(list(records), f"record with the key {key}"))


def nodes(place: str, word: str, kind: type) -> Iterator[Any]:
    for text in sources_under(place).values():
        if word in text:
            yield from (node for node in ast.walk(ast.parse(text)) if isinstance(node, kind))


def variables() -> set[str]:
    texts = [*sources().values(), (CHECKOUT / "scripts/install.py").read_text(encoding="utf-8")]
    return set(re.findall(r'"((?:KERNWATCH|GITHUB|GH|SLACK|XDG)_[A-Z_]+)"', "".join(texts)))


def stored_statistics() -> list[str]:
    return re.findall(r'stats\["(\w+)"\]', "".join(sources_under("backends").values()))


def page_parameters() -> dict[str, list[str]]:
    """Runs each page's file with a stand-in for `run_page`, which is given its parameters."""
    with mock.patch(f"{code('web:run_page').__module__}.run_page") as run_page:
        for file in (CHECKOUT / "app.py", *sorted(CHECKOUT.glob("pages/*.py"))):
            runpy.run_path(str(file), run_name="__main__")
    return {call.args[0]: call.args[2] for call in run_page.call_args_list}


class Sample:
    """A store of two of the sample's runs, on which the commands show their real output."""

    def __init__(self, folder: Path) -> None:
        self.store = folder / "store.duckdb"
        runs = [CHECKOUT / f"data/sample/h100-sxm-iree-{r}.jsonl.gz" for r in ("3.11.0", "3.13.0")]
        history = folder / "history.csv"
        rows = (f"a,{position},{10 if position < 10 else 20}\n" for position in range(20))
        history.write_text("series,position,value\n" + "".join(rows))
        settings = folder / "kernwatch.toml"
        settings.touch()
        self.environment = {"KERNWATCH_DB": str(self.store), "KERNWATCH_CONFIG": str(settings)}
        self.outputs: dict[str, Any] = {}
        self.run("import", *runs)
        for command in ("problems", "runs", "results", "export", "alerts"):
            self.run(command)
        self.run("compare", "latest~1", "latest")
        self.run("report", "--since", "2000-01-01")
        self.run("triage", self.outputs["alerts"][0]["id"], "acknowledged")
        self.run("detect", history)
        CliRunner().invoke(app, ["workload", "add", "resnet50-train"], env=self.environment)
        self.run("workload list")

    def run(self, command: str, *arguments: object) -> None:
        words = [*command.split(), *map(str, arguments), "--format", "json"]
        done = CliRunner().invoke(app, words, env=self.environment, catch_exceptions=False)
        self.outputs[command] = json.loads(done.stdout)

    def keys(self, command: str, inside: str | None = None) -> list[str]:
        """Those of the command's objects, or of the ones under `inside`, less the ops' columns."""
        output = self.outputs[command]
        records = output if isinstance(output, list) else [output]
        if inside:
            records = [inner for record in records for inner in record[inside]]
        shapes = {name for op in built_in_ops().values() for name in param_rules(op)}
        return sorted({key for record in records for key in record} - shapes)

    def catalog(self, kind: str) -> dict[str, list[str]]:
        """The columns of each of the store's `tables` or `views`."""
        name = f"{kind.removesuffix('s')}_name"
        query = f"""SELECT table_name, list(column_name ORDER BY column_index)
                    FROM duckdb_columns()
                    WHERE table_name IN (SELECT {name} FROM duckdb_{kind}() WHERE NOT internal)
                    GROUP BY table_name"""
        with duckdb.connect(self.store, read_only=True) as connection:
            return dict(connection.execute(query).fetchall())


def same(described: Iterable[str], in_code: Iterable[str]) -> str:
    described, in_code = set(described), set(in_code)
    if described != in_code:
        raise OutOfStep(
            f"Not described: {sorted(in_code - described)}. "
            f"Not in the code: {sorted(described - in_code)}."
        )
    return ""


def has(owner: type, names: Iterable[str]) -> str:
    return same(names, (name for name in names if hasattr(owner, name)))


def describes(rows: str, in_code: Iterable[str]) -> str:
    """The rows of a table, whose first column must name exactly what the code has."""
    first_cells = "".join(row.split("|")[1] for row in rows.splitlines())
    same(re.findall("`(.+?)`", first_cells), in_code)
    return rows


def op_entry(op: type[Problem]) -> str:
    """Its docstring, which must name each parameter, and then what the fields say of them."""
    text, rules = inspect.getdoc(op) or "", param_rules(op)
    shared = re.search(r"parameters of\s+`(\w+)`", text)
    told = text + (inspect.getdoc(built_in_ops()[shared[1]]) or "" if shared else "")
    same(set(re.findall(r"`(\w+)`", told)) & set(rules), rules)
    required = (f"`{name}`" for name, rule in rules.items() if rule.required)
    defaults = (
        f"`{name}` {rule.default}"
        for name, rule in rules.items()
        if not rule.required and not callable(rule.default)
    )
    return f"{text}\n\nRequired: {', '.join(required)}. Defaults: {', '.join(defaults)}."


def backends_of(op: str) -> list[str]:
    return [name for name in code("BUILT_IN") if code("get_backend")(name).has_op(op)]


def first_id(op: str) -> str:
    return next(str(own.id) for own in code("suite_problems")(["nightly"]) if own.op == op)


def help_texts(command: Any, name: str) -> Iterator[str]:
    if hasattr(command, "commands"):
        for child_name, child in command.commands.items():
            yield from help_texts(child, f"{name} {child_name}")
    else:
        yield command.get_help(command.context_class(command, info_name=name, terminal_width=100))


def methods(cls: type) -> dict[str, Callable[..., Any]]:
    members = vars(cls).items()
    return {name: item for name, item in members if inspect.isfunction(item) and name[0] != "_"}


def shown_default(parameter: inspect.Parameter) -> Any:
    """A function or a factory has no spelling."""
    is_opaque = parameter.default is not parameter.empty and repr(parameter.default)[0] == "<"
    return Ellipsis if is_opaque else parameter.default


def api(item: Any, name: str) -> str:
    """A heading with the parameters, and the docstring."""
    if isinstance(item, property) or (inspect.isclass(item) and "__init__" not in vars(item)):
        return f"### `{name}`\n\n{inspect.getdoc(item)}"
    parameters = [
        parameter.replace(annotation=parameter.empty, default=shown_default(parameter))
        for parameter in inspect.signature(item).parameters.values()
        if parameter.name != "self"
    ]
    heading = f"### `{name}{inspect.Signature(parameters)}`".replace("Ellipsis", "...")
    text = inspect.getdoc(item) or ""
    # A dataclass with no docstring is given its signature as one.
    return heading if text.startswith(f"{item.__name__}(") else f"{heading}\n\n{text}"


def number(value: float) -> str:
    return f"{value:,.12g}"


def in_largest_unit(value: float, units: dict[str, float]) -> str:
    """In the largest unit of which it is a whole number, or else in the first."""
    whole = [unit for unit, size in units.items() if (value / size).is_integer()]
    unit = whole[-1] if whole else next(iter(units))
    return f"{number(value / units[unit])} {unit}"


FILTERS: dict[str, Callable[..., Any]] = {
    "describes": describes,
    "words": str.split,
    "names": lambda names: ", ".join(f"`{name}`" for name in names),
    "number": number,
    "percent": lambda share: f"{100 * share:.3g}%",
    "log_factor": lambda logarithm: f"{math.exp(logarithm):.3g}×",
    "size": lambda size: in_largest_unit(size, {"MiB": 2**20, "GiB": 2**30, "PiB": 2**50}),
    "duration": lambda seconds: in_largest_unit(seconds, {"s": 1, "min": 60, "h": 3600}),
}


def jinja() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(TEMPLATES),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters |= FILTERS
    functions = (
        *(api, class_with, code, fields, help_texts, literal_keys, methods, page_parameters),
        *(backends_of, first_id, op_entry),
        *(has, same, stored_statistics, variables),
    )
    environment.globals |= {function.__name__: function for function in functions}
    environment.globals |= {
        "package": kernwatch,
        "backends": kernwatch.backends,
        "ops": kernwatch.ops,
        "commands": typer.main.get_command(app).commands,
        "docstring": inspect.getdoc,
    }
    return environment


def render() -> dict[str, str]:
    """The text of each page, by its file's name."""
    environment = jinja()
    with tempfile.TemporaryDirectory() as folder:
        sample = Sample(Path(folder))
        return {
            name: f"<!-- Generated from the code. Edit scripts/reference/pages/{name}. -->\n\n"
            + environment.get_template(name).render(keys=sample.keys, catalog=sample.catalog)
            for name in environment.list_templates()
        }


if __name__ == "__main__":
    for name, text in render().items():
        (REFERENCE / name).write_text(text, encoding="utf-8")
