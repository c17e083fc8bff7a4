"""Kernel files for tests, and commands for fixtures that outlast a test."""

import io
import json
from contextlib import chdir, redirect_stderr, redirect_stdout
from dataclasses import dataclass
from pathlib import Path
from textwrap import dedent
from unittest.mock import patch

from kernwatch.cli.main import main
from made_up import sha

EXAMPLES = Path(__file__).resolve().parents[1] / "examples"
ON_CPU = ("--device", "cpu", "--confirm-seconds", "0")


def at(day):
    return "--commit", sha(f"c{day}"), "--date", f"2025-01-{day:02}"


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(dedent(text).lstrip("\n"), "utf-8")
    return folder


def place(path, words):
    """As a message names the line of the file that has these words."""
    (line,) = (n for n, text in enumerate(path.read_text().splitlines(), 1) if words in text)
    return f"{path.name}:{line}: "


def elementwise(operation="arith.addf", size=64):
    kind = f"tensor<{size}xf32>"
    return f"""// x and y, value by value.
func.func @main(%x: {kind}, %y: {kind}) -> {kind} {{
  %z = {operation} %x, %y : {kind}
  return %z : {kind}
}}
"""


@dataclass
class Project:
    """A working directory with a store."""

    folder: Path
    # What the last command wrote to stderr.
    said: str = ""

    @property
    def db(self):
        return self.folder / "store.duckdb"

    def run(self, *arguments, status=0, db=None):
        stores = arguments[0] not in ("problems", "measure")
        words = [*map(str, arguments), *["--db", str(db or self.db)] * stores]
        with (
            patch("signal.signal"),
            chdir(self.folder),
            redirect_stdout(io.StringIO()) as out,
            redirect_stderr(io.StringIO()) as err,
        ):
            try:
                main(words)
            except SystemExit as stopped:
                code = stopped.code
        self.said = err.getvalue()
        assert code == status and "Traceback" not in self.said, self.said
        return out.getvalue()

    def json(self, *arguments, **options):
        return json.loads(self.run(*arguments, "--format", "json", **options))

    def results(self, day, *selection, **options):
        """By op and variant."""
        rows = self.json("results", "--commit", sha(f"c{day}"), *selection, **options)
        return {(row["op"], row["variant"]): row for row in rows}
