"""No verdict depends on a sentence, or on how a project's name is spelt."""

import ast
import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import kernwatch
from kernwatch.alerts.pending import record_confirmation
from kernwatch.settings import load_settings
from kernwatch.store.events import set_hidden
from kernwatch.store.ingest import ingest
from kernwatch.workflows.compare import Compare, compare
from kernwatch.workflows.context import Context
from made_up import sha
from nights import KERNELS, alerts, hashes, large_by, night
from promises.recording import differences

STEP = 6
# Each gives the toolchain of a night.
TOOLCHAINS = {
    "revision": lambda day: {"cc": str(day), "cc-commit": sha(f"c{day}")},
    "revision in the version": lambda day: {"cc": f"3.6+git{sha(f'c{day}')[:8]}"},
    "rebuilt each night": lambda day: {"cc": "dev", "cc-files": str(day)},
    "rebuilt once": lambda day: {"cc": "dev", "cc-files": str(day >= STEP)},
    "upgraded once": lambda day: {"cc": str(day >= STEP)},
    "nightly of another project": lambda day: {"cc": str(day), "cc-commit": sha(f"other{day}")},
}
OWN = ("revision", "revision in the version", "rebuilt each night")


def stepping(toolchain, new_code=True, **header):
    """The large kernels slow down on the night STEP."""

    def one(day):
        changed = day >= STEP and new_code
        fields = hashes(lambda kernel: changed and kernel.large, toolchain=toolchain(day))
        return night(day, large_by(1.4 if day >= STEP else 1), fields, **header)

    return [one(day) for day in range(1, STEP + 2)]


def the_step():
    request = Compare(sha(f"c{STEP - 1}"), sha(f"c{STEP}"))
    (finding,) = compare(request, Context(load_settings())).findings
    return finding


@pytest.mark.parametrize(
    ("evidence", "project"),
    [*((name, "cc") for name in TOOLCHAINS), ("revision", "org/cc"), ("upgraded once", "org/cc")],
)
def test_the_runs_show_whose_tool_it_is_under_any_project_name(store, evidence, project):
    ingest(store, stepping(TOOLCHAINS[evidence], project=project))
    (alert,), is_own = alerts(store), evidence in OWN
    assert (alert.blames_commits, the_step().blames_commits) == (is_own, is_own)
    assert ("after cc" in alert.title) != is_own


def test_the_settings_may_name_the_projects_own_tools(store, configure):
    ingest(store, stepping(TOOLCHAINS["upgraded once"]))
    assert not alerts(store)[0].blames_commits
    configure('[alerts]\nown_tools = ["c*"]')
    assert alerts(store)[0].blames_commits and the_step().blames_commits


@pytest.mark.parametrize("evidence", ["revision", "upgraded once"])
def test_code_that_confirm_found_blames_the_commits_unless_another_tool_changed(store, evidence):
    ingest(store, stepping(TOOLCHAINS[evidence], new_code=False))
    (alert,) = alerts(store)
    assert alert.title.startswith("Machine: ") and not alert.blames_commits
    record_confirmation(store, alert, "code", [], settings=load_settings())
    (alert,) = alerts(store)
    assert (alert.kind, alert.blames_commits) == ("regression", evidence in OWN)
    assert not alert.title.startswith("Machine: ")


_QUESTIONS = """
import json, sys
from pathlib import Path
from kernwatch.alerts.listing import list_alerts
from kernwatch.history.runs import Scope
from kernwatch.report.alert_records import alert_records
from kernwatch.report.records import comparison_record
from kernwatch.settings import Settings
from kernwatch.store.database import Store
from kernwatch.workflows.compare import Compare, compare
from kernwatch.workflows.context import Context

def answers(path):
    store = Store(path)
    every = list_alerts(store, Scope(), settings=Settings(), include_closed=True)
    found = [alert for alert in every if alert.kind != "stale"]
    records = alert_records(store, found, settings=Settings())
    return {"alerts": [r | {"blames": a.blames_commits} for a, r in zip(found, records)]}

def gate(path, base, head):
    report = compare(Compare(base, head), Context(Settings(), path))
    return comparison_record(report) | {"blames": [f.blames_commits for f in report.findings]}

paths = [Path(name) for name in sys.argv[1:]]
found = {"stored": answers(paths[0]), "fresh": answers(paths[1])}
found |= {base: gate(paths[0], base, "latest") for base in ("latest~1", "latest~5")}
print(json.dumps(found))
"""


def reword(package):
    """Each text with a space and a word becomes unlike what it was, and unlike all others."""
    folders = ("analysis", "history", "alerts", "report")
    files = (file for name in folders for file in (package / name).rglob("*.py"))
    for number, file in enumerate(files):
        tree = ast.parse(file.read_text())
        for node in ast.walk(tree):
            text = node.value if isinstance(node, ast.Constant) else None
            if isinstance(text, str) and " " in text and re.search("[a-z]{2}", text):
                mark = f"<{number}.{node.lineno}>"
                node.value = mark + text.replace(" ", "_") + mark
        file.write_text(ast.unparse(tree))


def test_rewording_every_sentence_moves_no_verdict(store, tmp_path):
    def last(kernel):
        return {KERNELS[0]: {"clock": "events"}, KERNELS[1]: {"status": "wrong"}}.get(kernel, {})

    def fields(day):
        toolchain = TOOLCHAINS["revision"](day) | {"other": str(day >= 14)}
        usual = hashes(lambda k: k.large and day >= 8, toolchain=toolchain, driver=str(day >= 11))
        return lambda kernel: usual(kernel) | (last(kernel) if day == 14 else {})

    def factor(day):
        machine = 1.2 if day >= 11 else 1
        return lambda k: machine * large_by(1.4 if day >= 8 else 1)(k) * (1 + (day == 4))

    nights = [night(day, factor(day), fields(day)) for day in range(1, 15)]
    nights[-1].complete = False
    ingest(store, nights[:4])
    assert alerts(store)
    set_hidden(store, nights[3].run.id, hidden=True)
    ingest(store, nights[4:])
    shutil.copy(store.path, fresh := tmp_path / "fresh.duckdb")
    shutil.copy(store.path, also_fresh := tmp_path / "also-fresh.duckdb")
    machine = next(alert for alert in alerts(store) if alert.kind == "machine")
    record_confirmation(store, machine, "code", [], settings=load_settings())

    def ask(source, *stores):
        command = [sys.executable, "-c", _QUESTIONS, *stores]
        environment = os.environ | {"PYTHONPATH": str(source)}
        return json.loads(subprocess.check_output(command, env=environment))

    package = Path(kernwatch.__file__).parent
    copy = shutil.copytree(package, tmp_path / "reworded/kernwatch")
    reword(copy)
    before, after = ask(package.parent, store.path, fresh), ask(copy.parent, store.path, also_fresh)
    found = list(differences(before, after))
    assert [line for kind, line in found if kind == "facts"] == []
    assert {line.split("/")[1] for _, line in found} == before.keys()
    assert {alert["kind"] for alert in before["fresh"]["alerts"]} >= {
        "regression",
        "machine",
        "failure",
    }
    assert before["latest~1"]["unchecked"] and before["latest~1"]["unfinished"]
