"""Where `collect`, `build` and `backfill` put a run, and when they ask."""

import json
from importlib.util import find_spec
from pathlib import Path

import pytest

from fake_github import Repository, pull_request_variables
from kernwatch.errors import InputError
from kernwatch.history.projects import load_placer
from kernwatch.runner.revision import RevisionFlags, of_wheel, resolve_revision
from kernwatch.settings import Settings
from kernwatch.store.database import Store
from kernwatch.store.ingest import ingest
from made_up import gemm, result, run, sha

BUILD = ("build", "--target", "cpu", "--backend", "iree", "--problem", gemm(64, "f32"))


def wheel(commit="ab" * 20, **more):
    return {"iree-compiler": "3.5.0rc20250609", "iree-compiler-commit": commit} | more


@pytest.fixture
def resolve(db):
    def resolve(versions=None, backends=("iree",), settings=None, **flags):
        placer = load_placer(Store(db), Settings(**settings or {}))
        flags = RevisionFlags(**flags)
        return resolve_revision(flags, placer, lambda _: versions or wheel(), backends)[0]

    return resolve


@pytest.fixture
def release(repo):
    """Detaches at the tag of a commit that only `release/1.1` has."""
    repo.git("switch", "--quiet", "--create", "release/1.1", repo.nights[4])
    commit = repo.commit()
    repo.git("tag", "v1.1.0")
    repo.git("switch", "--quiet", "--detach", "v1.1.0")
    return commit


def test_a_detached_release_tag_joins_its_branch_or_asks(cli, nights, repo, release, runs):
    before = cli("alerts", "--format", "json").json()
    cli(*BUILD, "--repo", repo.folder)
    assert [row["commit"] for row in runs("--branch", "release/1.1")] == [release]
    repo.git("tag", "v1.1.1", repo.commit())
    for command in (BUILD, ("collect", "--device", "cpu", *BUILD[3:])):
        assert "--branch NAME" in cli(*command, "--repo", repo.folder, status=2).err
    assert len(runs()) == 11
    assert [a["id"] for a in cli("alerts", "--format", "json").json()] == [a["id"] for a in before]


def test_the_main_branch_wins_but_only_by_first_parents(resolve, repo, release):
    def branch(commit):
        return resolve(repo=repo.folder, commit=commit).branch

    repo.git("switch", "--quiet", "master")
    repo.git("merge", "--quiet", "--no-ff", "--message", "merge", "release/1.1")
    assert (branch(repo.nights[4]), branch(release)) == ("master", "release/1.1")
    repo.git("branch", "topic", release)
    with pytest.raises(InputError, match=r"It is on release/1\.1, topic\. Give --branch"):
        branch(release)
    repo.git("branch", "--delete", "topic", "release/1.1")
    with pytest.raises(InputError, match="--branch NAME"):
        branch(release)
    assert resolve(repo=repo.folder, commit=release, branch="old").branch == "old"


def test_a_remotes_branches_count_and_a_strangers_master_is_not_ours(resolve, repo, release):
    repo.git("update-ref", "refs/remotes/origin/release/1.1", release)
    repo.git("branch", "--delete", "--force", "release/1.1")
    assert resolve(repo=repo.folder).branch == "release/1.1"
    repo.git("update-ref", "refs/remotes/visitor/master", repo.commit())
    assert resolve(repo=repo.folder).branch == "visitor:master"


@pytest.mark.parametrize(
    ("usual", "on_master"), [("master", "master"), ("main", "master"), ("nightly", "nightly")]
)
def test_the_settings_branch_yields_to_git(resolve, nights, repo, release, usual, on_master):
    def branch(**flags):
        return resolve(repo=repo.folder, settings={"branch": usual}, **flags).branch

    assert (branch(), branch(commit="master")) == ("release/1.1", on_master)
    repo.commit()
    with pytest.raises(InputError, match="--branch NAME"):
        branch()
    assert resolve(settings={"branch": usual}).branch == on_master


def test_a_shallow_clone_proves_nothing_against_the_settings(resolve, repo, tmp_path):
    clone = tmp_path / "clone"
    repo.git("tag", "night", repo.nights[5])
    repo.git("clone", "--quiet", "--depth=1", "--branch=night", repo.folder.as_uri(), clone)
    assert resolve(repo=clone, settings={"branch": "master"}).branch == "master"
    with pytest.raises(InputError, match="--branch NAME"):
        resolve(repo=clone)


def test_a_pushed_tag_is_no_branch(resolve, repo, release, monkeypatch, tmp_path):
    push = {"EVENT_NAME": "push", "SHA": release, "REF": "refs/tags/v1.1.0", "REF_NAME": "v1.1.0"}
    for name, value in push.items():
        monkeypatch.setenv(f"GITHUB_{name}", value)
    with pytest.raises(InputError, match=r"only its tag, v1\.1\.0"):
        resolve(settings={"branch": "main"})
    assert resolve(repo=repo.folder).branch == "release/1.1"
    (tmp_path / "event.json").write_text(json.dumps({"base_ref": "refs/heads/stable"}))
    monkeypatch.setenv("GITHUB_EVENT_PATH", str(tmp_path / "event.json"))
    assert resolve().branch == "stable"


def test_the_project_of_a_job(resolve, db, repo):
    ingest(Store(db), [run("t", [result(gemm(64))], project="triton", branch="trunk")])
    revision = resolve(commit=sha("next"))
    assert (revision.project, revision.branch) == ("triton", "trunk")
    with pytest.raises(InputError, match="Which commit of triton"):
        resolve()
    ingest(Store(db), [run("i", [result(gemm(64))], project="IREE")])
    assert (resolve().project, resolve(commit=sha("t")).project) == ("IREE", "triton")
    for flags in ({"commit": sha("next")}, {"repo": repo.folder}, {"backends": ["triton"]}):
        with pytest.raises(InputError, match="--project NAME"):
            resolve(**flags)
    settings = {"project": "triton", "branch": "trunk"}
    revision = resolve(project="iree", usual_repo=repo.folder, settings=settings)
    assert (revision.commit, revision.branch) == ("ab" * 20, "main")
    placer = load_placer(Store(db), Settings(**settings))
    revision, _ = of_wheel(RevisionFlags(usual_repo=repo.folder), placer, wheel())
    assert (revision.project, revision.branch) == ("IREE", "main")


def test_a_dirty_checkout_is_compared_with_its_commit_and_never_joins_it(cli, repo, runs):
    clean = repo.nights[-1]
    (repo.folder / "source").write_text("patched")
    said = cli(*BUILD, "--repo", repo.folder).err
    (patched,) = runs()
    assert f"kernwatch compare {clean[:12]} {patched['commit'][:12]}" in said
    assert (patched["branch"], patched["merge_base"]) == ("master+dirty", clean)
    repo.git("checkout", "source")
    (repo.folder / "build-output").touch()
    cli(*BUILD, "--repo", repo.folder)
    for flags in ((), ("--commit", clean)):
        (row,) = cli("results", *flags, "--format", "json").json()
        assert (row["commit"], row["branch"]) == (clean, "master")
    compared = cli("compare", clean, patched["commit"], "--format", "json").json()
    assert (compared["base"], compared["head"]) == (clean, patched["commit"])


def test_each_patch_is_a_commit_of_its_own_whatever_the_flags_say(resolve, repo):
    commits = {repo.nights[-1]}
    for text, flags in (("a", {}), ("b", {"commit": repo.nights[-1], "branch": "master"})):
        (repo.folder / "source").write_text(text)
        revision = resolve(repo=repo.folder, **flags)
        assert revision.is_dirty
        commits.add(revision.commit)
    repo.git("add", "source")
    assert len(commits) == 3 and resolve(repo=repo.folder).commit in commits - {repo.nights[-1]}
    assert not resolve(repo=repo.folder, commit=repo.nights[3]).is_dirty


def test_submodules(cli, resolve, repo, tmp_path):
    outer = Repository(tmp_path / "outer")
    outer.git("-c", "protocol.file.allow=always", "submodule", "add", "--quiet", repo.folder, "in")
    (outer.folder / "docs").mkdir()
    (outer.folder / "docs/page").touch()
    head, inner = outer.commit(), outer.folder / "in"
    (inner / "build-output").touch()
    assert resolve(repo=outer.folder).commit == resolve(repo=outer.folder / "docs").commit == head
    assert resolve(repo=inner).commit == repo.nights[-1]
    outer.git("-C", "in", "switch", "--quiet", "--detach", "HEAD~")
    assert resolve(repo=outer.folder).is_dirty
    outer.git("submodule", "--quiet", "deinit", "--force", "in")
    assert resolve(repo=outer.folder).commit == head
    (outer.folder / "unpacked").mkdir()
    for command in (BUILD, ("import", tmp_path)):
        assert "uninitialised submodule" in cli(*command, "--repo", inner, status=2).err
        assert "not tracked" in cli(*command, "--repo", outer.folder / "unpacked", status=2).err


def test_a_compiler_of_another_commit(resolve, repo):
    old, head = repo.nights[3], repo.nights[-1]
    assert resolve(wheel(head), repo=repo.folder).commit == head
    assert resolve(wheel(), repo=repo.folder).commit == head
    for versions in (wheel(old), {"triton": f"3.6.0+git{old[:8]}"}):
        with pytest.raises(InputError, match=f"Give --commit {old[:12]}"):
            resolve(versions, repo=repo.folder)
        assert resolve(versions, repo=repo.folder, commit=old).commit == old
    assert resolve(wheel(old, **{"iree-compiler-files": "1"}), repo=repo.folder).is_dirty


def test_a_local_compiler_states_its_own_version_and_joins_no_history_unasked(
    cli, tmp_path, monkeypatch
):
    real = Path(find_spec("iree.compiler").origin).parent / "_mlir_libs/iree-compile"
    tool, own = tmp_path / "iree-compile", "cd" * 20
    monkeypatch.setenv("IREE_TOOL_PATH", str(tmp_path))

    def build(version, *flags, status=0):
        says = f'[ "$1" = --version ] && echo "IREE compiler version {version}" && exit'
        tool.write_text(f'#!/bin/sh\n{says}\nexec {real} "$@"\n')
        tool.chmod(0o755)
        return cli(*BUILD, *flags, status=status)

    assert "names no commit" in build("(unknown)", status=2).err
    assert "a local build of the compiler" in build(f"9.9.0 @ {own}").err
    build(f"9.9.0 @ {own}", "--branch", "main")
    found = {one["branch"]: one["commit"] for one in cli("runs", "--format", "json").json()}
    assert found.keys() == {"main", "main+dirty"} and found["main"] == own != found["main+dirty"]
    (row,) = cli("results", "--format", "json").json()
    assert row["toolchain"]["iree-compiler"] == "9.9.0"


def test_a_nights_wheel_is_not_filed_under_the_head_of_the_settings_repo(resolve, repo):
    (repo.folder / "source").write_text("patched")
    revision = resolve(wheel(repo.nights[3]), usual_repo=repo.folder)
    assert (revision.commit, revision.branch) == (repo.nights[3], "master")
    assert revision.ancestors == repo.nights[2::-1]
    nightly = wheel(**{"iree-compiler-channel": "nightly"})
    revision = resolve(nightly, usual_repo=repo.folder, settings={"project": "iree"})
    assert (revision.commit, revision.order_source) == ("ab" * 20, "wheel")


def test_a_pull_request_is_not_judged_with_another_commits_compiler(
    resolve, repo, release, tmp_path, monkeypatch
):
    for name, value in pull_request_variables(tmp_path, release, repo.nights[-1]).items():
        monkeypatch.setenv(name, str(value))
    assert resolve(wheel(release), repo=repo.folder).pull_request == 7
    with pytest.raises(InputError, match="was built from"):
        resolve(wheel(repo.nights[0]), repo=repo.folder)


@pytest.mark.parametrize("command", [BUILD, ("collect",), ("backfill", "3.9.0")])
def test_bad_labels_are_refused_before_any_work(cli, db, command):
    assert "at least 7 digits" in cli(*command, "--commit", "1234", status=2).err
    assert "over a day ahead" in cli(*command, "--date", "2136-01-01", status=2).err
    assert not db.exists()


def test_now_is_a_date(resolve):
    assert resolve(commit=sha("a"), date="now").commit_date > "2026"
