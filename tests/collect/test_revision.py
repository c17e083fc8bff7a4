import pytest

from fake_github import Repository, pull_request_variables
from kernwatch.errors import InputError
from kernwatch.runner.placing import Placer
from kernwatch.runner.revision import RevisionFlags, resolve_revision

WHEEL = {"iree-compiler": "3.5.0rc20250609", "iree-compiler-commit": "ab" * 20}


def resolved(**flags):
    return resolve_revision(RevisionFlags(**flags), Placer(), lambda _: WHEEL, ["iree"])


def resolve(**flags):
    return resolved(**flags)[0]


def source(**flags):
    return resolved(**flags)[1]


@pytest.fixture
def workflow(monkeypatch):
    def enter(variables):
        for name, value in variables.items():
            monkeypatch.setenv(name, str(value))

    return enter


def test_the_wheel_names_the_commit_and_its_date():
    revision = resolve()
    assert (revision.commit, revision.order_source) == ("ab" * 20, "wheel")
    assert revision.commit_date == "2025-06-09T00:00:00Z"
    assert resolve(date="2025-01-02T03:00+01:00").commit_date == "2025-01-02T02:00:00Z"


def test_another_project_does_not_borrow_irees_commit():
    with pytest.raises(InputError, match="Which commit of triton"):
        resolve(project="triton")


def test_a_checkout_gives_commit_branch_and_ancestry(tmp_path):
    repo = Repository(tmp_path)
    repo.git("switch", "--quiet", "--create", "trunk")
    head, *ancestors = reversed([repo.commit() for _ in range(3)])
    revision = resolve(repo=tmp_path)
    assert (revision.commit, revision.ancestors, revision.branch) == (head, ancestors, "trunk")
    assert (revision.order_source, revision.commit_date) == ("git", "2025-03-01T00:03:00Z")
    assert resolve(repo=tmp_path, commit=ancestors[0][:8]).commit == ancestors[0]
    with pytest.raises(InputError, match="no one commit"):
        resolve(repo=tmp_path, commit="--all")


def test_a_pull_request_is_its_head_and_knows_its_merge_base(tmp_path, workflow):
    repo = Repository(tmp_path / "repo")
    root, fork, tip = (repo.commit() for _ in range(3))
    repo.git("switch", "--quiet", "--detach", fork)
    inner, head = repo.commit(), repo.commit()
    repo.git("switch", "--quiet", "--detach", tip)
    repo.git("merge", "--quiet", "--no-ff", "--message", "merge", head)
    merge = repo.git("rev-parse", "HEAD")
    workflow(pull_request_variables(tmp_path, head, tip))
    assert (resolve().commit, resolve().base_line) == (head, [tip])
    assert "fetch-depth: 0" in source()

    workflow({"GITHUB_WORKSPACE": repo.folder, "GITHUB_SHA": merge})
    for flags in ({}, {"repo": repo.folder}, {"commit": merge}, {"branch": "main"}):
        revision = resolve(**flags)
        assert (revision.commit, revision.branch, revision.pull_request) == (head, "topic", 7)
        assert revision.base_line == [fork, root]
    assert "merge commit" in source()
    assert resolve(commit=inner).pull_request == 7
    assert (resolve(commit=fork).pull_request, resolve(commit=fork).branch) == (None, "main")


def test_a_forks_main_is_not_ours(tmp_path, workflow):
    workflow(pull_request_variables(tmp_path, "a" * 40, "b" * 40, 3, "main", "visitor/compiler"))
    assert (resolve().branch, resolve().pull_request) == ("visitor:main", 3)
    (tmp_path / "event.json").write_text("{}")
    with pytest.raises(InputError, match="GITHUB_EVENT_PATH"):
        resolve()


def test_a_push_names_its_commit_and_a_schedule_leaves_that_to_the_wheel(workflow):
    workflow({"GITHUB_EVENT_NAME": "push", "GITHUB_SHA": "c" * 40, "GITHUB_REF_NAME": "release"})
    assert (resolve().commit, resolve().branch) == ("c" * 40, "release")
    workflow({"GITHUB_EVENT_NAME": "schedule"})
    assert (resolve().commit, resolve().branch) == ("ab" * 20, "main")
    assert resolve(project="triton").commit == "c" * 40
    workflow({"GITHUB_EVENT_NAME": "push", "GITHUB_SHA": "0" * 40})
    with pytest.raises(InputError, match="all-zero"):
        resolve()


def test_a_checkout_that_git_refuses_is_not_taken_for_a_shallow_one(tmp_path, workflow):
    repo = Repository(tmp_path / "repo")
    base, head = repo.commit(), repo.commit()
    # The first is git's own way to test another user's checkout.
    workflow({"GIT_TEST_ASSUME_DIFFERENT_OWNER": 1, "GIT_CONFIG_NOSYSTEM": 1})
    workflow({"GIT_CONFIG_GLOBAL": tmp_path / "gitconfig"})
    advice = f"(?s)dubious ownership.*--add safe.directory {repo.folder}"
    with pytest.raises(InputError, match=advice):
        resolve(repo=repo.folder)
    push = {"GITHUB_EVENT_NAME": "push", "GITHUB_SHA": head, "GITHUB_REF_NAME": "main"}
    for variables in (push, pull_request_variables(tmp_path, head, base)):
        workflow(variables | {"GITHUB_WORKSPACE": repo.folder})
        with pytest.raises(InputError, match=advice):
            resolve()
    (tmp_path / "gitconfig").write_text(f"[safe]\ndirectory = {repo.folder}")
    assert (resolve().order_source, resolve().base_line) == ("git", [base])


def test_a_workspace_with_no_checkout_will_do_but_such_a_repo_will_not(tmp_path, workflow):
    workflow(pull_request_variables(tmp_path, "a" * 40, "b" * 40) | {"GITHUB_WORKSPACE": tmp_path})
    assert resolve().commit == "a" * 40
    with pytest.raises(InputError, match="not a git repository"):
        resolve(repo=tmp_path)


def test_a_damaged_history_is_not_taken_for_none(tmp_path):
    repo = Repository(tmp_path)
    lost, _, _ = (repo.commit() for _ in range(3))
    (tmp_path / ".git/objects" / lost[:2] / lost[2:]).unlink()
    with pytest.raises(InputError, match=lost):
        resolve(repo=tmp_path)
