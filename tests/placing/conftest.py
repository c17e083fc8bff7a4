"""A real repository whose main branch is `master`, and a store that follows it."""

from dataclasses import replace

import pytest

from fake_github import Repository
from kernwatch.store.database import Store
from kernwatch.store.ingest import ingest
from made_up import gemm
from nights import kernels, night


@pytest.fixture
def repo(tmp_path):
    """`repo.nights` are ten commits on `master`, the oldest first."""
    repo = Repository(tmp_path / "repo")
    repo.git("switch", "--quiet", "--create", "master")
    (repo.folder / "source").write_text("clean")
    repo.nights = [repo.commit() for _ in range(10)]
    return repo


@pytest.fixture
def nights(db, repo):
    """Stores a night for each of those commits. The last four are 1.5 times as slow."""
    runs = []
    for index, commit in enumerate(repo.nights):
        data = night(index + 1, lambda _, slow=index > 5: 1.5 if slow else 1, of=kernels(3))
        revision = replace(
            data.run.revision,
            branch="master",
            commit=commit,
            commit_date=f"2025-03-01T00:{index + 1:02}:00Z",
            order_source="git",
            ancestors=repo.nights[:index][::-1],
        )
        runs.append(replace(data, run=replace(data.run, revision=revision)))
    ingest(Store(db), runs)
    return runs


@pytest.fixture
def configure(tmp_path, monkeypatch):
    def write(**settings):
        lines = (f'{name} = "{value}"\n' for name, value in settings.items())
        (tmp_path / "settings.toml").write_text("".join(lines))
        monkeypatch.setenv("KERNWATCH_CONFIG", str(tmp_path / "settings.toml"))

    return write


@pytest.fixture
def table(tmp_path):
    """Writes a CSV of one time, with these columns too."""

    def write(name="times.csv", time_us=100, **columns):
        cells = {"problem": gemm(64), "backend": "iree", "device": "Card", "time_us": time_us}
        cells |= columns
        (path := tmp_path / "in" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"{','.join(cells)}\n{','.join(map(str, cells.values()))}\n")
        return path

    return write


@pytest.fixture
def runs(cli):
    return lambda *flags: cli("runs", *flags, "--format", "json").json()
