"""The example workflows, with their `${{ }}` worked out for an event."""

import json
import re
from functools import reduce
from pathlib import Path

import yaml

from fake_github import REPOSITORY
from kernwatch import paths

FOLDER = paths.ROOT / "examples/github"
_OPERATORS = {"&&": "and", "||": "or"}


def load(name, edit=str):
    """The workflow and its one job."""
    workflow = yaml.safe_load(edit((FOLDER / name).read_text()))
    (job,) = workflow["jobs"].values()
    return workflow, job


def evaluate(expression, variables):
    """`variables` are a runner's. As on GitHub, what the event lacks is null."""
    event = json.loads(Path(variables["GITHUB_EVENT_PATH"]).read_text())
    github = {"event": event, "event_name": variables["GITHUB_EVENT_NAME"]}
    github["repository"] = REPOSITORY

    def as_python(token):
        if token[0] in _OPERATORS:
            return _OPERATORS[token[0]]
        keys = token[0].split(".")
        return repr(reduce(lambda at, key: (at or {}).get(key), keys, {"github": github}))

    inner = expression.removeprefix("${{").removesuffix("}}")
    return eval(re.sub(r"&&|\|\||github\.[\w.]+", as_python, inner), {"fromJSON": json.loads})


def merge_group_variables(folder, head, base, number=7):
    branch = f"gh-readonly-queue/main/pr-{number}-{base}"
    group = {"head_sha": head, "head_ref": f"refs/heads/{branch}", "base_sha": base}
    event = folder / "event.json"
    event.write_text(json.dumps({"merge_group": group | {"base_ref": "refs/heads/main"}}))
    return {
        "GITHUB_ACTIONS": "true",
        "GITHUB_EVENT_NAME": "merge_group",
        "GITHUB_EVENT_PATH": str(event),
        "GITHUB_REPOSITORY": REPOSITORY,
        "GITHUB_SHA": head,
        "GITHUB_REF_NAME": branch,
        "GITHUB_BASE_REF": "",
        "GITHUB_STEP_SUMMARY": str(folder / "summary.md"),
    }
