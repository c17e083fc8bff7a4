"""A real git repository with made-up people, and made-up nights that were run on its commits."""

from dataclasses import replace
from datetime import UTC, datetime

from fake_github import Repository
from kernwatch import git
from kernwatch.history.projects import load_placer
from kernwatch.runner.checkout import Checkout
from kernwatch.settings import Settings
from kernwatch.store.ingest import ingest
from nights import night

HOME = "https://github.com/acme/kernels"
HOSTILE = "<!channel> @octocat #12 <img src=x onerror=alert(1)> [a](http://a.test) *b* \x1b[2J"
OWNERS = """
[[owners]]
name = "gemm-team"
kernels = ["gemm-*"]
webhook_env = "GEMM_HOOK"

[[owners]]
name = "bf16-team"
kernels = ["iree:*-bf16-*"]
webhook_env = "BF16_HOOK"

[[owners]]
name = "none"
kernels = ["gemm-64x*", "gemm-128x*", "gemm-192x*"]
"""
_START = int(datetime(2024, 12, 1, tzinfo=UTC).timestamp())


class TeamRepository(Repository):
    def __init__(self, folder, remote=f"{HOME}.git"):
        super().__init__(folder)
        self.line = []
        if remote:
            self.git("remote", "add", "origin", remote)

    def land(self, *commits):
        """Each is a message, or a message and its author. Returns their SHAs."""
        script = []
        for number, one in enumerate(commits, len(self.line)):
            message, author = (one, "Ann Lee") if isinstance(one, str) else one
            when = f"<a@example.com> {_START + 60 * number} +0000"
            script += [f"commit refs/heads/main\nauthor {author} {when}\ncommitter bot {when}"]
            script += [f"data {len(message.encode())}\n{message}"]
            script += [f"from {self.line[-1]}"] if self.line and len(script) == 2 else []
        git.run_git(self.folder, "fast-import", "--quiet", given="\n".join([*script, ""]))
        self.line = self.git("rev-list", "--first-parent", "--reverse", "main").split()
        return self.line[-len(commits) :]

    def night(self, day, factor=None, fields=None, *, described=(), **header):
        """A run of the newest commit, as `--repo` would label it."""
        data = night(day, factor, fields, project="acme", **header)
        revision = replace(data.run.revision, commit=self.line[-1])
        revision = Checkout(self.folder).with_history(revision, described)
        return replace(data, run=replace(data.run, revision=revision))

    def store_nights(self, store, days, factor=None, fields=None):
        """Each is of a new commit."""
        runs, described = [], load_placer(store, Settings()).described
        for day in days:
            self.land(f"Tidy up for day {day}")
            runs.append(self.night(day, factor, fields, described=described))
            described.update(one.commit for one in runs[-1].run.revision.log)
        ingest(store, runs)


def configure(monkeypatch, folder, text=OWNERS):
    (path := folder / "kernwatch.toml").write_text(text)
    monkeypatch.setenv("KERNWATCH_CONFIG", str(path))
    return path
