"""`--help`, and what the commands import before they run."""

import subprocess
import sys

from kernwatch.cli.app import COMMANDS

HEAVY = {"duckdb", "httpx", "matplotlib", "numpy", "pandas", "pyarrow", "streamlit", "torch"}


def imported_by(code):
    program = f"import atexit, sys; atexit.register(lambda: print(*sys.modules)); {code}"
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, check=True)
    return set(done.stdout.decode().splitlines()[-1].split())


def test_help_lists_each_command_under_its_group(cli):
    sections = cli("--help").out.split("\n\n")[-len(COMMANDS) :]
    listed = [[line.split()[0] for line in section.splitlines()] for section in sections]
    assert listed == [[f"{group}:", *names] for group, names in COMMANDS.items()]
    assert "Did you mean 'publish'?" in cli("publsh", status=2).err


def test_help_imports_no_command_and_nothing_heavy():
    modules = imported_by("from kernwatch.cli.main import main; main(['--help'])")
    assert "kernwatch.cli.app" in modules
    assert not modules & {*HEAVY, "rich", "kernwatch.cli.options", "kernwatch.ops"}


def test_every_command_loads_and_imports_nothing_heavy_until_it_runs():
    root = "import typer; from kernwatch.cli.app import app; root = typer.main.get_command(app)"
    modules = imported_by(f"{root}; assert all(one.help for one in root.commands.values())")
    assert "kernwatch.cli.options" in modules
    assert not modules & HEAVY
