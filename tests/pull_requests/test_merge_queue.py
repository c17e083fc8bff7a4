"""A merge queue's runs are gated against their base, and stay out of every history."""

import json
from dataclasses import replace

import pytest

from fake_github import TOKEN, GitHub, Repository, serving
from kernwatch.errors import InputError
from kernwatch.runner.placing import Placer
from kernwatch.runner.revision import RevisionFlags, resolve_revision
from kernwatch.store.ingest import ingest
from made_up import sha
from nights import alerts, hashes, large_by, night
from workflows import merge_group_variables

GATE = ("compare", "--fail-on-regression", "--fail-on-no-baseline", "--format", "json")


def resolve(**flags):
    return resolve_revision(RevisionFlags(**flags), Placer(), dict, [])[0]


@pytest.fixture
def enter(tmp_path, monkeypatch):
    def set_variables(head, base, number=7, **more):
        for name, value in (merge_group_variables(tmp_path, head, base, number) | more).items():
            monkeypatch.setenv(name, str(value))

    return set_variables


@pytest.fixture
def queue(store, enter):
    """Stores an entry's run. At 0.5, its large GEMMs are as fast as at main's tip."""

    def add(name, base, ratio, number=7, day=20):
        enter(sha(name), sha(base), number)
        data = night(day, large_by(ratio), lambda kernel: {"code_hash": f"{kernel}{ratio}"})
        data.run = replace(data.run, revision=resolve(branch="main"))
        ingest(store, [data])

    return add


def test_an_entry_is_a_pull_requests_run_and_so_is_its_base(tmp_path, enter):
    repo = Repository(tmp_path / "repo")
    tip, ahead, head = (repo.commit() for _ in range(3))
    enter(head, ahead, 12, GITHUB_WORKSPACE=repo.folder)
    revision = resolve(branch="main")
    assert (revision.commit, revision.pull_request) == (head, 12)
    assert revision.base_line == [ahead, tip]
    base = resolve(commit=ahead, branch="main")
    assert (base.commit, base.pull_request, base.branch) == (ahead, 12, revision.branch)


def test_a_push_to_the_queues_branch_is_an_entry_too(enter):
    enter("a" * 40, "b" * 40, GITHUB_EVENT_NAME="push")
    assert (resolve().commit, resolve().pull_request) == ("a" * 40, 7)


def test_an_entry_needs_its_commits_but_no_number(tmp_path, enter):
    enter("a" * 40, "b" * 40, GITHUB_REF_NAME="queue")
    group = {"head_sha": "a" * 40, "base_sha": "b" * 40}
    (tmp_path / "event.json").write_text(json.dumps({"merge_group": group}))
    assert (resolve().pull_request, resolve().base_line) == (0, ["b" * 40])
    (tmp_path / "event.json").write_text("{}")
    with pytest.raises(InputError, match="GITHUB_EVENT_PATH"):
        resolve()


def test_each_entry_is_gated_against_its_own_base(cli, queue):
    queue("first", "c13", 0.25)
    assert cli(*GATE).json()["base"] == sha("c13")
    queue("second", "first", 0.5, number=8, day=21)
    assert cli(*GATE, status=1).json()["base"] == sha("first")
    queue("third", "first", 0.25, number=9, day=22)
    assert cli(*GATE).json()["base"] == sha("first")


def test_an_entry_enters_no_history_even_once_it_is_merged(cli, store, queue):
    before = alerts(store, every_branch=True)
    queue("merged", "c13", 3)
    assert {row["commit"] for row in cli("results", "--format", "json").json()} == {sha("c13")}
    same = hashes(lambda kernel: kernel.large)
    ingest(store, [night(21, large_by(0.5), same, commit="merged", ancestors=["c13"])])
    assert [a.id for a in alerts(store, every_branch=True)] == [a.id for a in before]
    assert cli(*GATE, "latest~1", "latest").json()["head"] == sha("merged")


def test_the_report_goes_to_the_step_summary(cli, queue, tmp_path, monkeypatch):
    queue("slow", "c13", 1)
    with serving(GitHub()) as github:
        monkeypatch.setenv("GITHUB_API_URL", github.url)
        monkeypatch.setenv("GITHUB_TOKEN", TOKEN)
        assert "step summary" in cli("comment").err
        assert "### Regression: 9 kernels slower" in (tmp_path / "summary.md").read_text()
        monkeypatch.delenv("GITHUB_STEP_SUMMARY")
        assert cli("comment").out.startswith("### Regression")
    assert not github.requests
