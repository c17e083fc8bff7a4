"""Nothing that a program may rely on goes away, and nothing becomes a promise by accident.

The JSON of the commands that measure is pinned in their own tests.
"""

import dataclasses
import inspect
import json
import re
import runpy
import typing
import zipfile

import pytest
import typer.main

import kernwatch
import kernwatch.backends
from kernwatch import paths
from kernwatch.cli.app import app
from kernwatch.model import alert, run
from kernwatch.model.selection import SELECTION_KEYS
from kernwatch.notebook import Notebook
from kernwatch.settings import Settings
from kernwatch.store.database import Store
from kernwatch.web import shell
from kernwatch.web.answers import QUESTIONS
from kernwatch.web.view import SCOPE_KEYS, View
from made_up import sha
from public_surface import FILE, pinned, require_pinned, require_pinned_json


def commands(group, prefix=""):
    for name, command in group.commands.items():
        if hasattr(command, "commands"):
            yield from commands(command, f"{name} ")
        else:
            yield prefix + name, command


def usage(command):
    """A `!` marks what must be given, and a number an argument's place."""
    for place, argument in enumerate(p for p in command.params if p.param_type_name == "argument"):
        yield f"{place + 1}{'!' * argument.required}"
    for option in (p for p in command.params if p.param_type_name == "option"):
        for flag in option.opts:
            yield flag + "!" * option.required
            choices = typing.get_args(option.type_descriptor.annotation)
            yield from (f"{flag}={choice}" for choice in choices if isinstance(choice, str))


def parameters(function):
    for place, parameter in enumerate(inspect.signature(function).parameters.values()):
        named = parameter.kind in (parameter.KEYWORD_ONLY, parameter.VAR_KEYWORD)
        needed = parameter.default is parameter.empty and parameter.kind != parameter.VAR_KEYWORD
        yield f"{'' if named else f'{place}:'}{parameter.name}{'!' * needed}"


@pytest.fixture
def history(db):
    with zipfile.ZipFile(FILE.with_name("format1") / "store.zip") as archive:
        archive.extractall(db.parent)
    return Store(db)


def test_commands_and_flags():
    found = dict(commands(typer.main.get_command(app)))
    require_pinned("commands", (name.replace(" ", ".") for name in found))
    for name, command in found.items():
        require_pinned(f"command {name}", usage(command))


def test_json_keys(cli, history, db, tmp_path):
    def check(subject, *arguments, status=0):
        require_pinned_json(subject, cli(*arguments, "--format", "json", status=status).json())

    (regression,) = (a for a in cli("alerts", "--format", "json").json() if a["ratio"])
    times = tmp_path / "times.csv"
    rows = (f"a,{night},{100 + 50 * (night > 20) + night % 3}\n" for night in range(40))
    times.write_text("series,position,value\n" + "".join(rows))
    check("problems", "problems", "--suite", "quick")
    check("runs", "runs")
    check("runs --hidden", "runs", "--hidden")
    check("results", "results")
    check("export", "export")
    check("compare", "compare", sha("c7"), sha("c8"))
    check("alerts", "alerts")
    check("triage", "triage", regression["id"])
    check("detect", "detect", times)
    check("import", "import", FILE.with_name("format1") / "runs.jsonl.gz")
    digest = cli("notify", "--dry-run", "--style", "json").out
    require_pinned_json("notify", json.loads(digest))
    next(history.journal_folder.glob("*.gz")).unlink()
    check("check", "check", status=3)


def test_routes_and_pages(history, monkeypatch):
    require_pinned("routes", QUESTIONS)
    for name, question in QUESTIONS.items():
        require_pinned(f"route {name}", question.parameters)
    require_pinned_json("/api/health", QUESTIONS["health"].answer(View("health", history, {})))

    def pin_page(page, _draw, own=(), filters=SELECTION_KEYS):
        require_pinned(f"page /{page}", [*own, *filters, *SCOPE_KEYS])
        drawn.append(f"/{page}")

    drawn = []
    monkeypatch.setattr(shell, "run_page", pin_page)
    for file in (paths.ROOT / "app.py", *(paths.ROOT / "pages").glob("*.py")):
        runpy.run_path(str(file), run_name="__main__")
    require_pinned("pages", drawn)


def test_python_names():
    def check(name, thing):
        if inspect.isfunction(thing) or dataclasses.is_dataclass(thing):
            require_pinned(f"python {name}()", parameters(thing))
        if inspect.isclass(thing) and not issubclass(thing, Exception):
            members = [member for member in dir(thing) if not member.startswith("_")]
            require_pinned(f"python {name}", members)
            for member in members:
                check(f"{name}.{member}", getattr(thing, member))

    for module in (kernwatch, kernwatch.backends):
        require_pinned(f"python {module.__name__}", module.__all__)
        for name in module.__all__:
            check(name, getattr(module, name))
    check("store", Notebook)


def test_settings_and_the_words_in_json():
    for kind in (Settings, alert.AlertSettings):
        require_pinned(kind.__name__.lower(), (item.name for item in dataclasses.fields(kind)))
    source = "".join(file.read_text() for file in paths.PACKAGE.rglob("*.py"))
    require_pinned("variables", re.findall(r"KERNWATCH_[A-Z_]+", source))
    require_pinned("statuses", run.STATUSES)
    for name in ("KINDS", "STATES", "VERDICTS"):
        require_pinned(name.lower(), getattr(alert, name))


def test_a_lost_name_and_a_new_one_both_fail(monkeypatch):
    monkeypatch.delenv("PIN_NEW_NAMES", raising=False)
    routes = pinned()["routes"]
    with pytest.raises(AssertionError, match="has lost"):
        require_pinned("routes", routes[1:])
    with pytest.raises(AssertionError, match="gains"):
        require_pinned("routes", [*routes, "another"])
