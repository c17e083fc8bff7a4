"""A pull request does not set its own gate."""

import shutil
import subprocess
from dataclasses import replace

import pytest

from fake_github import Repository, pull_request_variables
from kernwatch.settings import load_settings
from kernwatch.store.database import Store
from kernwatch.store.ingest import ingest
from nights import hashes, large_by, night

MUTE = '[alerts]\nmute = ["*"]\n'


@pytest.fixture
def checkout(tmp_path, monkeypatch, db):
    """Makes and enters the checkout of a slower pull request, from each side's settings."""
    monkeypatch.delenv("KERNWATCH_CONFIG")
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "config"))

    def make(before, after, pull_request=7):
        repo, commits = Repository(tmp_path / "project"), []
        for text in (before, after):
            (repo.folder / "kernwatch.toml").unlink(missing_ok=True)
            if text:
                (repo.folder / "kernwatch.toml").write_text(text)
            commits.append(repo.commit())
            repo.git("switch", "--quiet", "--force-create", "topic")
        repo.base, repo.head = commits
        ingest(Store(db), runs(*commits, 2, pull_request))
        monkeypatch.chdir(repo.folder)
        return repo

    return make


@pytest.fixture(params=["sides", "--pr", "workflow"])
def sides(request, tmp_path, monkeypatch):
    def name(repo):
        if request.param == "workflow":
            for variable in pull_request_variables(tmp_path, repo.head, repo.base).items():
                monkeypatch.setenv(*variable)
        return {"sides": [repo.base, repo.head], "--pr": ["--pr", 7]}.get(request.param, [])

    return name


def runs(base, head, ratio, pull_request=7):
    old, new = night(1, None, hashes()), night(2, large_by(ratio), hashes(lambda k: k.large))
    old.run = replace(old.run, revision=replace(old.run.revision, commit=base))
    own = {"commit": head, "branch": "topic", "pull_request": pull_request, "base_line": [base]}
    new.run = replace(new.run, revision=replace(new.run.revision, **own))
    return old, new


@pytest.mark.parametrize(
    ("before", "after"),
    [("", MUTE), ("[alerts]\nmin_change = 0.02", 'project = "other"\n[[')],
)
def test_the_heads_file_does_not_count(cli, checkout, sides, before, after):
    named = sides(checkout(before, after))
    assert "at the merge base" in cli("compare", *named, "--fail-on-regression", status=1).out
    assert cli("comment", *named, "--dry-run").out.startswith("### Regression")


@pytest.mark.parametrize(
    ("after", "sides"), [(MUTE, "--pr"), ("", "sides"), ("", "workflow")], indirect=["sides"]
)
def test_the_merge_bases_file_counts(cli, checkout, sides, after):
    done = cli("compare", *sides(checkout(MUTE, after)), "--fail-on-regression")
    assert done.out.startswith("9 muted regressions")


def test_a_hooks_repository_does_not_replace_the_checkout(cli, checkout, tmp_path, monkeypatch):
    repo, other = checkout(MUTE, ""), Repository(tmp_path / "other")
    monkeypatch.setenv("GIT_DIR", str(other.folder / ".git"))
    assert cli("compare", repo.base, repo.head, "--fail-on-regression").out.startswith("9 muted")


def test_the_head_cannot_name_another_store(cli, checkout, sides, db, monkeypatch):
    repo = checkout(f'db = "{db}"', 'db = "forged.duckdb"')
    ingest(Store(repo.folder / "forged.duckdb"), runs(repo.base, repo.head, 1))
    monkeypatch.delenv("KERNWATCH_DB")
    cli("compare", *sides(repo), "--fail-on-regression", status=1)


@pytest.mark.parametrize(
    ("how", "sides"),
    [
        ("shallow", "sides"),
        ("shallow", "workflow"),
        ("no repository", "--pr"),
        ("no git", "workflow"),
        ("untracked", "sides"),
        ("named", "workflow"),
    ],
    indirect=["sides"],
)
def test_a_file_that_may_be_the_heads_does_not_count(cli, checkout, sides, how, monkeypatch):
    repo = checkout("", "" if how == "untracked" else MUTE)
    if how == "shallow":
        subprocess.run(
            ["git", "clone", "-q", "--depth=1", repo.folder.as_uri(), "../a"], check=True
        )
        monkeypatch.chdir("../a")
    elif how == "no repository":
        shutil.rmtree(repo.folder / ".git")
    elif how == "no git":
        monkeypatch.setenv("PATH", "")
    elif how == "untracked":
        (repo.folder / "kernwatch.toml").write_text(MUTE)
    else:
        monkeypatch.setenv("KERNWATCH_CONFIG", "kernwatch.toml")
    assert "merge base" in cli("compare", *sides(repo), "--fail-on-regression", status=1).out


def test_a_workflow_collects_by_the_runners_settings_and_not_the_heads(
    checkout, tmp_path, monkeypatch
):
    repo = checkout("", 'clock = "host"\npass_env = ["*"]\n[toolchains]\niree = "old"')
    (tmp_path / "config/kernwatch").mkdir(parents=True)
    (tmp_path / "config/kernwatch/kernwatch.toml").write_text('clock = "events"')
    assert load_settings().toolchains == {"iree": "old"}
    for variable in pull_request_variables(tmp_path, repo.head, repo.base).items():
        monkeypatch.setenv(*variable)
    settings = load_settings()
    assert (settings.clock, settings.pass_env, settings.toolchains) == ("events", [], {})


def test_a_folders_own_file_counts_along_main(cli, db, tmp_path, monkeypatch):
    ingest(Store(db), [night(1), night(2, large_by(2))])
    (tmp_path / "kernwatch.toml").write_text(MUTE)
    monkeypatch.delenv("KERNWATCH_CONFIG")
    monkeypatch.chdir(tmp_path)
    assert "9 muted" in cli("compare", "latest~1", "latest", "--fail-on-regression").out


@pytest.mark.parametrize(("is_committed", "status"), [(True, 1), (False, 0)])
def test_a_release_is_judged_by_a_file_that_it_did_not_commit(cli, checkout, is_committed, status):
    repo = checkout("", MUTE * is_committed, pull_request=None)
    (repo.folder / "kernwatch.toml").write_text(MUTE)
    cli("compare", repo.base, repo.head, "--fail-on-regression", status=status)
