"""Bisecting builds each commit in a clone of its own, whatever kind of clone the checkout is."""

import subprocess

import pytest

from fake_github import Repository
from kernwatch.errors import InputError, JobError, KernwatchError
from kernwatch.runner.placing import Placer
from kernwatch.runner.revision import RevisionFlags, resolve_revision
from kernwatch.workflows.bisect.revisions import GitLine

BUILD = 'cp compiler/version "$KERNWATCH_TOOLCHAIN"'
PACKAGES = '"$(echo "$KERNWATCH_TOOLCHAIN"/lib/*/site-packages)"'


def git(folder, *arguments):
    return subprocess.check_output(["git", "-C", folder, *arguments], text=True).strip()


@pytest.fixture
def upstream(tmp_path, monkeypatch):
    """Six commits, of which the file compiler/version holds the place."""
    monkeypatch.delenv("GIT_NO_LAZY_FETCH", raising=False)
    repo = Repository(tmp_path / "up stream")
    repo.git("config", "uploadpack.allowFilter", "true")
    (repo.folder / "compiler").mkdir()
    repo.commits = []
    for place in range(6):
        (repo.folder / "compiler/version").write_text(str(place))
        repo.commits.append(repo.commit())
    repo.git("tag", "v2", repo.commits[2])
    return repo


@pytest.fixture
def clone(upstream, tmp_path):
    def make(*options):
        git(tmp_path, "clone", "--quiet", *options, upstream.folder.as_uri(), "checkout")
        return tmp_path / "checkout"

    return make


@pytest.fixture
def built(tmp_path):
    def build(line, name):
        toolchain = line.toolchain(name, tmp_path / "bisection")
        return (toolchain.python.parents[1] / "version").read_text().strip()

    return build


def files(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    "options",
    [
        "",
        "--filter=blob:none",
        "--filter=tree:0",
        "--filter=blob:none --origin=upstream --sparse",
        "--filter=blob:none --bare",
        "--depth=4",
        "--depth=4 --filter=tree:0",
    ],
)
def test_each_commit_is_built_from_its_own_files(upstream, clone, built, options):
    checkout = clone(*options.split())
    before = files(checkout)
    line = GitLine(checkout, "v2", "HEAD", BUILD, 60)
    assert line.names == upstream.commits[2:]
    assert [built(line, line.names[place]) for place in (0, 3, 1)] == ["2", "5", "3"]
    assert line.label(line.names[1]) == f"{line.names[1][:12]} (4)"
    assert files(checkout) == before


def test_commits_that_only_a_shallow_clones_remote_branch_has(upstream, clone, built, tmp_path):
    checkout = clone("--depth=2")
    for place in (6, 7):
        (upstream.folder / "compiler/version").write_text(str(place))
        upstream.commit()
    git(checkout, "fetch", "--quiet")
    git(checkout, "worktree", "add", "--quiet", "--detach", tmp_path / "worktree")
    line = GitLine(tmp_path / "worktree/compiler", "main", "origin/main", BUILD, 60)
    assert [built(line, name) for name in line.names] == ["5", "6", "7"]


def test_the_command_sees_the_tags_and_the_remote_that_submodules_go_by(upstream, clone, built):
    command = 'echo $(git describe --tags; git remote get-url origin) > "$VIRTUAL_ENV/version"'
    line = GitLine(clone("--filter=tree:0"), "v2", "main", command, 60)
    assert built(line, line.names[0]) == f"v2 {upstream.folder.as_uri()}"


def test_the_checkouts_way_to_its_remote_is_used_and_not_saved(upstream, clone, built, tmp_path):
    checkout = clone("--filter=blob:none")
    moved = upstream.folder.rename(tmp_path / "made-up-token")
    git(checkout, "config", f"url.{moved.as_uri()}.insteadOf", upstream.folder.as_uri())
    line = GitLine(checkout, "v2", "main", BUILD, 60)
    assert built(line, line.names[0]) == "2"
    assert "made-up-token" not in (tmp_path / "bisection/source/.git/config").read_text()


@pytest.mark.parametrize("kind", ["blob:none", "tree:0"])
def test_a_remote_out_of_reach_stops_it_and_skips_no_commit(upstream, clone, built, kind, tmp_path):
    checkout = clone(f"--filter={kind}")
    away = upstream.folder.rename(tmp_path / "away")
    revision, _ = resolve_revision(RevisionFlags(repo=checkout, commit="v2"), Placer(), dict, [])
    assert revision.commit_date == "2025-03-01T00:03:00Z"
    line = GitLine(checkout, "v2", "main", BUILD, 60)
    assert line.label(line.names[0]).endswith("(3)")
    with pytest.raises(KernwatchError, match="does not appear to be a git repository") as raised:
        built(line, line.names[0])
    assert raised.value.exit_status == 3 and not isinstance(raised.value, JobError)
    away.rename(upstream.folder)
    assert built(line, line.names[0]) == "2"


def test_a_shallow_clone_that_lacks_commits_between_the_ends_is_refused(upstream, clone):
    checkout = clone("--depth=2")
    git(checkout, "fetch", "--quiet", "--depth=1", "origin", "tag", "v2")
    with pytest.raises(InputError, match="git fetch --unshallow"):
        GitLine(checkout, "v2", "main", BUILD, 60)


def test_so_is_one_that_reaches_the_older_end_only_through_a_merge(upstream, clone):
    upstream.git("switch", "--quiet", "--detach", "v2")
    side = upstream.commit()
    upstream.git("switch", "--quiet", "main")
    upstream.git("merge", "--quiet", "--message", "merge", side)
    with pytest.raises(InputError, match="git fetch --unshallow"):
        GitLine(clone("--depth=3"), upstream.commits[2], "main", BUILD, 60)


def test_a_hooks_variables_do_not_turn_git_on_the_checkout(clone, built, monkeypatch):
    checkout = clone()
    before = files(checkout)
    monkeypatch.setenv("GIT_DIR", str(checkout / ".git"))
    monkeypatch.setenv("GIT_WORK_TREE", str(checkout))
    line = GitLine(checkout, "v2", "main", f"git reset --quiet --hard HEAD~ && {BUILD}", 60)
    assert built(line, line.names[0]) == "1"
    assert files(checkout) == before


@pytest.mark.parametrize(
    "command",
    [
        f'echo "$PWD/compiler" > {PACKAGES}/compiler.pth',
        'ln -s "$PWD/compiler/version" "$KERNWATCH_TOOLCHAIN/bin/iree-compile"',
        f"cd {PACKAGES} && mkdir compiler-1.dist-info && "
        """echo '{"url": "file://'"$OLDPWD"'", "dir_info": {"editable": true}}' """
        "> compiler-1.dist-info/direct_url.json",
    ],
)
def test_a_toolchain_that_follows_the_clone_is_refused(clone, built, command):
    line = GitLine(clone(), "v2", "main", command, 60)
    with pytest.raises(JobError, match="editable install"):
        built(line, line.names[0])


def test_a_failed_builds_log_shows_no_variables_value(clone, built, monkeypatch):
    monkeypatch.setenv("MIRROR", "made-up-login")
    line = GitLine(clone(), "v2", "main", "echo cannot use $MIRROR; false", 60)
    with pytest.raises(JobError, match=r"cannot use \*\*\*$"):
        built(line, line.names[0])
