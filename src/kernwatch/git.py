"""Asking git about a checkout."""

import getpass
import os
import re
import subprocess
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from kernwatch.errors import InputError, JobError, KernwatchError
from kernwatch.model.commit import MAX_TEXT, Commit, web_address
from kernwatch.model.run import COMMIT_DIGITS, parse_commit, parse_date, parse_new_commit
from kernwatch.secrecy import redact

_MAX_ANCESTORS = 2000
# A hook is given these, and they would overrule the folder that git is run in.
_OF_ONE_REPOSITORY = (
    *("GIT_DIR", "GIT_COMMON_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE", "GIT_OBJECT_DIRECTORY"),
    *("GIT_SHALLOW_FILE", "GIT_PREFIX"),
)
# A partial clone would ask its remote for every object that it lacks.
OFFLINE = {"GIT_ALLOW_PROTOCOL": "none"}
# How GitHub, bors, Gitea and GitLab word the commit of a pull request, merged or squashed.
_PULL_REQUESTS = [
    re.compile(pattern, re.ASCII | re.MULTILINE)
    for pattern in (
        r"\A(?:Merge pull request|Auto merge of) #(?P<number>\d{1,9}) .*\n+(?P<title>.*)",
        r"\AMerge pull request '(?P<title>.*)' \(#(?P<number>\d{1,9})\)",
        r"\AMerge branch .*\n+(?P<title>.*)\n(?s:.*)^See merge request \S*!(?P<number>\d{1,9})$",
        r"\A(?P<title>.*\([#!](?P<number>\d{1,9})\))$",
    )
]


def environment() -> dict[str, str]:
    """For whatever runs git in a folder of our choice."""
    return {name: value for name, value in os.environ.items() if name not in _OF_ONE_REPOSITORY}


def run_git(
    repo: Path,
    *arguments: str,
    may_lack: bool = False,
    given: str = "",
    variables: Mapping[str, str] | None = None,
    strip: bool = True,
) -> str:
    """`may_lack` is for a look-up that finds nothing with status 1, and makes that empty."""
    try:
        done = subprocess.run(
            ["git", "-C", repo, *arguments],
            input=os.fsencode(given),
            capture_output=True,
            env={**environment(), **(variables or {})},
        )
    except FileNotFoundError:
        raise JobError("--repo needs git, which is not on PATH. Install it.") from None
    if done.returncode and not (may_lack and done.returncode == 1):
        why = redact(done.stderr.decode(errors="replace").strip()) or f"status {done.returncode}"
        raise InputError(f"`git {arguments[0]}` failed in {repo}: {why}")
    return os.fsdecode(done.stdout.strip() if strip else done.stdout)


def find_commit(repo: Path, name: str) -> str:
    """The full SHA of a commit, branch or tag; empty if the checkout has none."""
    flags = "--verify", "--quiet", "--end-of-options"
    return run_git(repo, "rev-parse", *flags, f"{name}^{{commit}}", may_lack=True)


def checkout_commit(repo: Path, name: str) -> str:
    if re.fullmatch("0{40,}", name):
        parse_commit(name)
    require_checkout(repo)
    if not (commit := find_commit(repo, name)):
        raise InputError(f"{repo} has no one commit {name!r}. Fetch it, or give more of its SHA.")
    return commit


def new_commit(repo: Path, name: str) -> str:
    """As `checkout_commit`, for a commit that is about to be stored."""
    is_short = re.fullmatch(f"[0-9a-fA-F]{{1,{COMMIT_DIGITS - 1}}}", name)
    if is_short and not run_git(repo, "show-ref", "--", name, may_lack=True):
        parse_new_commit(name)
    return checkout_commit(repo, name)


def require_checkout(repo: Path) -> None:
    """In a folder that is no checkout, git answers for whichever one is around it."""
    try:
        inside = run_git(repo, "rev-parse", "--show-prefix").rstrip("/")
    except InputError as error:
        raise InputError(
            f"{error}\n{repo} is not a git checkout that git will read. Fix that, or give the "
            "checkout of the project under test in --repo."
        ) from error
    if not inside:
        return
    kind = run_git(repo, "ls-tree", "--full-tree", "HEAD", "--", inside).split()[1:2]
    if kind != ["tree"]:
        outer = run_git(repo, "rev-parse", "--show-toplevel")
        what = "an uninitialised submodule of" if kind else "not tracked by the checkout"
        fix = f"Run `git submodule update --init` in {outer}, or give" if kind else "Give"
        raise InputError(
            f"{repo} is {what} {outer}, and has no commit of its own. {fix} the checkout of the "
            "project under test in --repo."
        )


def commit_date(repo: Path, commit: str) -> str:
    return parse_date(_describe(repo, commit, "%cI"))


def commit_subject(repo: Path, commit: str) -> str:
    return as_text(_describe(repo, commit, "%s"))


def current_branch(repo: Path) -> str:
    """Empty if the checkout is detached."""
    return as_text(run_git(repo, "branch", "--show-current"))


def as_text(output: str) -> str:
    """`git` decodes as file names are, which may leave what cannot be stored or printed."""
    return os.fsencode(output).decode(errors="replace")


def _describe(repo: Path, commit: str, form: str) -> str:
    """Not with `git show`, which would fetch the trees that a partial clone lacks."""
    return run_git(repo, "log", "-1", "--no-show-signature", f"--format={form}", commit, "--")


def describe_commits(repo: Path, commits: Sequence[str]) -> list[Commit]:
    """A pull request's merge commit has its title, and the author of its last commit."""
    rows = _log(repo, commits, "%H", "%P", "%aN", "%s", "%b")
    merged = {name: parents.split()[-1] for name, parents, *_ in rows if " " in parents}
    authors = {row[0]: row[1] for row in _log(repo, [*merged.values()], "%H", "%aN")}
    described = []
    for name, _, author, subject, body in rows:
        number = None
        matches = (form.search(f"{subject}\n{body}") for form in _PULL_REQUESTS)
        if pull := next(filter(None, matches), None):
            number, subject = int(pull["number"]), pull["title"].strip() or subject
        author = authors.get(merged.get(name, ""), author)
        described.append(Commit(name, subject[:MAX_TEXT], author[:MAX_TEXT], number))
    return described


def _log(repo: Path, commits: Sequence[str], *fields: str) -> list[tuple[str, ...]]:
    if not commits:
        return []
    flags = "--no-walk=unsorted", "--stdin", "--ignore-missing", "--no-show-signature", "-z"
    form = "--encoding=UTF-8", f"--format={'%x00'.join(fields)}"
    given = "".join(f"{commit}\n" for commit in commits)
    # A bare clone would read the mailmap from a commit, and a partial one may lack that.
    command = "-c", "mailmap.blob=", "log", *flags, *form
    listed = run_git(repo, *command, given=given, variables=OFFLINE, strip=False)
    return list(zip(*[iter(as_text(listed).split("\0"))] * len(fields), strict=False))


def count_first_parents(repo: Path, commit: str) -> int:
    return int(run_git(repo, "rev-list", "--first-parent", "--count", commit, "--"))


def repository_address(repo: Path) -> str | None:
    """A fork's `upstream` is the project itself. `insteadOf` may give a mirror, or a short name."""
    remotes = run_git(repo, "remote").split()
    for name in [own for own in ("upstream", "origin") if own in remotes] or remotes[:1]:
        written = run_git(repo, "config", "--get", f"remote.{name}.url", may_lack=True)
        used = run_git(repo, "ls-remote", "--get-url", "--", name)
        if address := web_address(written) or web_address(used):
            return address
    return None


def user_name() -> str:
    """Whoever started the workflow, or else git's user, or else the system's."""
    name = os.environ.get("GITHUB_ACTOR", "")
    with suppress(KernwatchError):
        name = name or run_git(Path(), "config", "--get", "user.name", may_lack=True)
    with suppress(OSError, KeyError):  # A container's user may have no name.
        name = name or getpass.getuser()
    return "".join(filter(str.isprintable, as_text(name)))[:MAX_TEXT]


def is_shallow(repo: Path) -> bool:
    return run_git(repo, "rev-parse", "--is-shallow-repository") == "true"


def merge_base(repo: Path, one: str, other: str) -> str:
    """Empty if the checkout lacks either, or a history that joins them."""
    commits = [find_commit(repo, name) for name in (one, other)]
    return run_git(repo, "merge-base", *commits, may_lack=True) if all(commits) else ""


def first_parents(repo: Path, commit: str) -> list[str]:
    """The commit and its first-parent ancestors, the nearest first."""
    limit = f"--max-count={_MAX_ANCESTORS + 1}"
    return run_git(repo, "rev-list", "--first-parent", limit, commit, "--").split()


def tags_on(repo: Path, line: Collection[str]) -> dict[str, str]:
    """The tags of these commits, each with its SHA."""
    listed = as_text(run_git(repo, "show-ref", "--tags", "--dereference", may_lack=True))
    # An annotated tag is listed twice, the second time with its commit.
    pairs = (row.removesuffix("^{}").split(" refs/tags/", 1) for row in listed.split("\n") if row)
    commits, tags = set(line), {name: commit for commit, name in pairs}
    return {name: commit for name, commit in tags.items() if commit in commits}


def fork_line(repo: Path, base: str, head: str) -> list[str]:
    """The merge base and its ancestors; empty if the checkout is too shallow."""
    fork = merge_base(repo, base, head)
    return first_parents(repo, fork) if fork else []


def is_tracked(file: Path) -> bool:
    return bool(run_git(file.parent, "ls-files", "--", file.name))


def changed_since(file: Path, commit: str) -> bool:
    """Whether the file differs between that commit and HEAD."""
    arguments = "diff-tree", "--name-only", "-r", commit, "HEAD", "--", file.name
    return bool(run_git(file.parent, *arguments))


def file_at(file: Path, commit: str) -> bytes | None:
    """None if the commit has no such file."""
    batch, name = ("cat-file", "--batch", "--follow-symlinks"), f"{commit}:./{file.name}\n"
    header, _, content = run_git(file.parent, *batch, given=name, strip=False).partition("\n")
    return os.fsencode(content)[:-1] if header.split()[1:2] == ["blob"] else None
