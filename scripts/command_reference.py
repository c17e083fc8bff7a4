"""Write docs/commands.md from the commands' own `--help`."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import typer

from kernwatch.cli.app import app

PAGE = Path(__file__).resolve().parents[1] / "docs/commands.md"
INTRODUCTION = """# Commands

Made from `--help` by `scripts/command_reference.py`. Data goes to stdout, and progress and warnings
to stderr. In JSON, times are microseconds, dates are ISO 8601 in UTC, a missing number is `null`,
and a ratio is head time over base time, so above 1 is slower.

| Exit status | Meaning |
| --- | --- |
| 0 | Done |
| 1 | A regression, with `--fail-on-regression`, and nothing else |
| 2 | Bad input or usage, also where only some rows were refused |
| 3 | The job, or a part of it, could not be done: a signal, a full disk, or any other error |

Output is UTF-8 in any locale. A reader that stops early, such as `head`, changes no status: the
command runs to its end.
"""


def sections(command: Any, name: str) -> Iterator[str]:
    for child_name, child in getattr(command, "commands", {}).items():
        full_name = f"{name} {child_name}"
        if hasattr(child, "commands"):
            yield from sections(child, full_name)
        else:
            context = child.context_class(child, info_name=full_name, terminal_width=100)
            yield f"## {full_name}\n\n```text\n{child.get_help(context)}\n```\n"


def render() -> str:
    return "\n".join([INTRODUCTION, *sections(typer.main.get_command(app), "kernwatch")])


if __name__ == "__main__":
    PAGE.write_text(render(), encoding="utf-8")
