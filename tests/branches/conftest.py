"""A real git repository, and made-up nights of its commits."""

import os
import subprocess
from dataclasses import replace

import pytest

from kernwatch import git
from kernwatch.store.database import Store
from kernwatch.store.ingest import ingest
from nights import night


class Repo:
    """Each commit is a day after the last, and goes by its message."""

    def __init__(self, path, store):
        self.path, self.store, self.sha, self.day = path, store, {}, {}
        self.runs = 0
        path.mkdir()
        self.git("init", "-q")

    def git(self, *arguments, given=None):
        identity = "-c", "user.name=A", "-c", "user.email=a@example.com"
        done = subprocess.run(
            ["git", "-C", self.path, *identity, *arguments],
            input=given,
            env=os.environ | {"GIT_CONFIG_GLOBAL": os.devnull},
            capture_output=True,
            text=True,
            check=True,
        )
        return done.stdout.strip()

    def commit(self, branch, *names, after=None):
        """`after` is where the branch starts, or is forced to."""
        stream, parent = "", after and self.sha[after]
        parent = parent or self.git(
            "for-each-ref", "--format=%(objectname)", f"refs/heads/{branch}"
        )
        for name in names:
            self.day[name] = len(self.day) + 1
            stream += (
                f"commit refs/heads/{branch}\n"
                f"committer A <a@example.com> {1735689600 + 86400 * self.day[name]} +0000\n"
                f"data {len(name)}\n{name}\n" + (f"from {parent}\n" if parent else "")
            )
            parent = None
        self.git("fast-import", "--force", "--quiet", given=stream)
        made = self.git("rev-list", "--reverse", f"-{len(names)}", f"refs/heads/{branch}")
        self.sha |= dict(zip(names, made.split(), strict=True))
        return names

    def measure(self, branch, names, factor=None, fields=None, *, checkout=True, **header):
        """Without a `checkout`, the runs know no ancestors and no tags."""
        runs, line = [], git.first_parents(self.path, self.sha[names[-1]])
        tags = git.tags_on(self.path, line) if checkout else {}
        for name in names:
            self.runs += 1
            options = {"id": f"{branch.replace('/', '-')}-{name}", "seed": self.runs} | header
            data = night(self.day[name], factor, fields, branch=branch, **options)
            own = line[line.index(self.sha[name]) :]
            revision = replace(
                data.run.revision,
                commit=own[0],
                ancestors=own[1:] * checkout,
                git_tags={tag: commit for tag, commit in tags.items() if commit in own},
            )
            data.run = replace(data.run, revision=revision)
            runs.append(data)
        ingest(self.store, runs)

    def grow(self, branch, names, *planted, after=None, **header):
        self.measure(branch, self.commit(branch, *names, after=after), *planted, **header)

    def name(self, commit):
        return next(name for name, own in self.sha.items() if own == commit)


@pytest.fixture
def repo(tmp_path, db, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return Repo(tmp_path / "repo", Store(db))


@pytest.fixture
def configure(tmp_path, monkeypatch):
    def write(text):
        (tmp_path / "settings.toml").write_text(text)
        monkeypatch.setenv("KERNWATCH_CONFIG", str(tmp_path / "settings.toml"))

    return write
