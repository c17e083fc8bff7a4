"""The files to copy are sound. tests/web/test_story.py runs the workflows' commands."""

import os
import re
import shlex
import shutil
import subprocess

import pytest
from typer.main import get_command

from kernwatch import paths
from kernwatch.cli.main import app

EXAMPLES = paths.ROOT / "examples"


def test_actionlint_accepts_the_workflows():
    tools = f"{os.environ['PATH']}:{paths.ROOT / '.test_cache/tools/bin'}"
    if not (actionlint := shutil.which("actionlint", path=tools)):
        pytest.skip("actionlint is not installed; `make test` says how to get it")
    workflows = sorted(EXAMPLES.glob("github/*.yml"))
    command = [actionlint, "-config-file", EXAMPLES / "github/actionlint.yaml", *workflows]
    done = subprocess.run(command, capture_output=True, text=True, env={"PATH": tools})
    assert (len(workflows), done.returncode) == (3, 0), done.stdout + done.stderr


@pytest.mark.parametrize(
    "file", ["crontab", "systemd/kernwatch-night.service", "systemd/kernwatch-dashboard.service"]
)
def test_the_commands_of_cron_and_systemd_parse(file):
    text = (EXAMPLES / file).read_text().replace("collector/run.py", "bin/kernwatch collect")
    lines = re.findall(r"bin/kernwatch ([^>\n]*)", text)
    assert lines
    for name, *arguments in map(shlex.split, lines):
        get_command(app).commands[name].make_context(name, arguments)
