"""From a commit that slows a family to its owner, a release and the week's report."""

import json

from kernwatch.store.database import Store
from kernwatch.store.ingest import ingest
from notify.conftest import hook  # noqa: F401
from team_project import TeamRepository, configure
from teams.week import ATTENTION, TODAY, night_of

OWNERS = """
[[owners]]
name = "gemm-team"
kernels = ["gemm-*"]
webhook_env = "GEMM_HOOK"

[[owners]]
name = "attention-team"
kernels = ["attention-*"]
webhook_env = "ATTENTION_HOOK"
"""
RELEASE = "release/1.1"


def test_a_slowdown_from_its_commit_to_the_release(cli, db, hook, tmp_path, monkeypatch):  # noqa: F811
    configure(monkeypatch, tmp_path, OWNERS)
    monkeypatch.delenv("KERNWATCH_WEBHOOK")
    for name in ("GEMM", "ATTENTION"):
        monkeypatch.setenv(f"{name}_HOOK", f"{hook.origin}/{name.lower()}")
    (folder := tmp_path / "project").mkdir()
    repository = TeamRepository(folder)

    def night(day, ratio, **header):
        return night_of(repository, day, lambda one: ratio if one in ATTENTION else 1, **header)

    def nights(days, ratio):
        for day in days:
            repository.land(f"Tidy up for day {day}")
            yield night(day, ratio)

    def release_night(ratio):
        repository.git("commit", "--allow-empty", "-m", f"Backport at {ratio}")
        repository.line.append(repository.git("rev-parse", "HEAD").strip())
        ingest(Store(db), [night(TODAY, ratio, branch=RELEASE, id=f"release-{ratio}")])

    def gate(status):
        flags = "--fail-on-regression", "--format", "json"
        return cli("compare", "v1.0.0", RELEASE, *flags, status=status).json()

    runs = list(nights(range(8, 17), 1))
    repository.git("tag", "v1.0.0", repository.line[-1])
    (culprit,) = repository.land(("Accumulate attention in f32 (#41)", "Bo Chen"))
    ingest(Store(db), [*runs, *nights(range(17, TODAY + 1), 1.3)])

    (alert,) = cli("alerts", "--format", "json").json()
    assert (alert["owner"], len(alert["kernels"])) == ("attention-team", len(ATTENTION))
    assert (culprit, "Bo Chen") in [(one["commit"], one["author"]) for one in alert["suspects"]]
    cli("notify")
    assert hook.paths == ["/attention"] and "Bo Chen" in json.dumps(hook.messages)

    repository.git("checkout", "-b", RELEASE, repository.line[-1])
    release_night(1.3)
    assert [(one["standing"], one["alert"]) for one in gate(1)["standings"]] == [
        ("known", alert["id"])
    ]
    cli("triage", alert["id"], "accepted", "--by", "Cy", "--note", "f16 overflowed")
    (listed,) = gate(0)["standings"]
    assert [listed[key] for key in ("alert", "decision", "by", "note")] == [
        *(alert["id"], "accepted", "Cy", "f16 overflowed")
    ]
    page = cli("compare", "v1.0.0", RELEASE, "--format", "html").out
    assert f"{RELEASE} (" in page and "against v1.0.0 (" in page

    release_night(1.5)
    failed = gate(1)
    assert sum(row["gate"] == "regression" for row in failed["rows"]) == len(ATTENTION)
    assert "accepted" not in {row["decision"] for row in failed["rows"]}

    week = cli("report", "--since", "7d").out
    assert week.startswith("1 alert opened, 1 accepted\n")
    for words in (alert["id"], "attention-team", "Bo Chen", "accepted by Cy", "f16 overflowed"):
        assert words in week
    assert "Passes with 6 accepted regressions" in week
    of_release = cli("report", "--since", "7d", "--branch", RELEASE).out
    assert of_release.startswith("2 alerts opened, 1 accepted; 1 still open\n")
    assert "Backport at 1.5" in of_release and "Regression: 6 kernels slower" in of_release
