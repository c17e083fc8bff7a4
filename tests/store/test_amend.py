"""`amend`, and what `check` says of wrong labels."""

import re
import shlex
import subprocess
from dataclasses import replace

import duckdb
import pytest

import kernwatch
from kernwatch.formats.runfile import write_packed
from kernwatch.model.run import now
from kernwatch.store import logbook
from kernwatch.store.commits import read_parents
from kernwatch.store.database import Store
from kernwatch.store.ingest import ingest
from made_up import gemm, result, run, sha

pytestmark = pytest.mark.usefixtures("lazy_alerts")

ROWS = [result(gemm(8))]


@pytest.fixture
def store(db):
    return Store(db)


@pytest.fixture
def repo(tmp_path):
    """Three commits, on the first three days of March. Returns its folder and their SHAs."""

    def git(*words, day=1):
        who = "-c", "user.name=A", "-c", "user.email=a@example.com"
        env = {"GIT_COMMITTER_DATE": f"2025-03-0{day}T00:00:00Z", "HOME": str(tmp_path)}
        command = ["git", "-C", folder, *who, *words]
        return subprocess.check_output(command, env=env, text=True).strip()

    (folder := tmp_path / "repo").mkdir()
    git("init", "-q", "-b", "main")
    for day in (1, 2, 3):
        git("commit", "-q", "--allow-empty", "-m", str(day), day=day)
    return folder, git("rev-list", "--reverse", "HEAD").split()


def listed(cli, *keys):
    return [tuple(map(row.get, keys)) for row in cli("runs", "--format", "json").json()]


def parents(store):
    with store.read() as connection:
        return read_parents(connection, "iree")


def relabelled(data, **labels):
    return replace(data, run=replace(data.run, revision=replace(data.run.revision, **labels)))


def test_a_run_keeps_its_id_shows_what_it_was_and_can_be_taken_back(cli, store):
    ingest(store, [run("a", ROWS, 9, id="odd", order_source="wheel"), run("b", ROWS, 2)])
    before = cli("runs", "--format", "json").json()
    done = cli("amend", "odd", "--date", "2025-01-01", "--branch", "release")
    assert re.search(r"date +2025-01-09T02:00:00Z +2025-01-01T00:00:00Z", done.out)
    was = {"branch": "main", "date": "2025-01-09T02:00:00Z"}
    assert listed(cli, "run", "branch", "amended_from") == [
        ("odd", "release", was),
        ("run-b-2", "main", None),
    ]
    assert "branch main, date 2025-01-09" in cli("runs").out
    assert "already has" in cli("amend", "odd", "--branch", "release").err
    cli("amend", sha("a")[:8], "--date", was["date"], "--branch", "main")
    assert cli("runs", "--format", "json").json() == before


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ((), "Say what to correct"),
        (("--commit", "12345"), "at least 7 digits"),
        (("--commit", "abcdef1"), "fits several commits"),
        (("--date", "2062-01-01"), "over a day ahead"),
        (("--branch", " "), "--branch is empty"),
        (("--device", "NVIDIA H200"), "gfx942, and H200 is sm_90"),
    ],
)
def test_what_a_new_run_would_be_refused_for_is_refused(cli, store, flags, message):
    similar = [relabelled(run(name, ROWS), commit=f"abcdef1{name * 33}") for name in "bc"]
    ingest(store, [run("a", ROWS, id="odd", device="MI300X", target="gfx942"), *similar])
    assert message in cli("amend", "odd", *flags, status=2).err
    assert listed(cli, "amended_from") == [(None,)] * 3


def test_a_new_commit_has_its_own_date_and_ancestry_and_never_the_old_ones(cli, store, repo):
    folder, (first, second, third) = repo
    ingest(store, [run("wrong", ROWS, 80, ancestors=["older"], id="odd")])
    cli("amend", "odd", "--commit", "main~1", "--repo", folder)
    place = "commit", "commit_date", "order_source"
    assert listed(cli, *place) == [(second, "2025-03-02T00:00:00Z", "git")]
    assert parents(store) == {second: first}
    assert "from git" in cli("amend", "odd", "--date", "2025-04-01").err

    cli("amend", "odd", "--commit", third)
    assert listed(cli, *place) == [(third, "2025-04-01T00:00:00Z", "measured")]
    assert parents(store) == {}
    cli("amend", "odd", "--commit", sha("wrong"))
    assert parents(store) == {sha("wrong"): sha("older")}


def test_an_import_that_took_its_commits_date_takes_the_new_ones(
    cli, store, repo, tmp_path, monkeypatch
):
    folder, (first, *_) = repo
    ingest(store, [run("wrong", ROWS, 80, ancestors=["older"], id="odd", kind="imported")])
    assert "--date" in cli("amend", "odd", "--commit", first[:9], status=2).err
    (settings := tmp_path / "kernwatch.toml").write_text(f'repo = "{folder}"')
    monkeypatch.setenv("KERNWATCH_CONFIG", str(settings))
    cli("amend", "odd", "--commit", first[:9])
    assert listed(cli, "commit", "date") == [(first, "2025-03-01T00:00:00Z")]


def test_commits_that_a_short_sha_merged_come_apart(cli, store):
    short, other = (
        relabelled(run(n, ROWS, int(n)), commit=c) for n, c in (("1", "1234"), ("5", "1234bbbb"))
    )
    ingest(store, [short, other])
    assert listed(cli, "commit") == [("1234bbbb",)] * 2
    cli("amend", "run-1-1", "--commit", "1234aaaa")
    assert listed(cli, "commit", "commit_date") == [
        ("1234aaaa", "2025-01-01T02:00:00Z"),
        ("1234bbbb", "2025-01-05T02:00:00Z"),
    ]


def test_later_parts_join_an_amended_run_and_events_may_come_first(cli, store, tmp_path):
    def shard(index, **values):
        rows = [result(gemm(8 * index)), result(gemm(64 * index))][: values.pop("rows", 2)]
        return run("a", rows, id=f"s{index}", group="g", shard=index, shards=2, **values)

    ingest(store, [shard(1, rows=1, complete=False)])
    cli("amend", "s1", "--commit", sha("b"))
    ingest(store, [shard(1), shard(2)])
    assert listed(cli, "commit", "state", "kernels") == [(sha("b"), "complete", 4)]

    other = Store(tmp_path / "other.duckdb")
    with other.write() as connection:
        logbook.add_events(connection, logbook.read_events(store.logbook_folder).rows)
    ingest(other, [shard(2), shard(1)])
    (row,) = cli("runs", "--db", other.path, "--format", "json").json()
    assert (row["run"], row["commit"]) == ("s2", sha("b"))


def test_a_shard_that_starts_after_a_run_was_hidden_is_of_another_run(cli, store):
    def arrive(name, index):
        data = run("a", [result(gemm(8 * index))], id=name, group="g", shard=index, shards=2)
        data = replace(data, run=replace(data.run, started=now()))
        write_packed(store.journal_folder / f"{name}.jsonl.gz", data)
        ingest(store, [data])

    arrive("bad", 1)
    cli("hide", "bad")
    arrive("second", 2)
    arrive("first", 1)
    assert listed(cli, "run", "state") == [("second", "complete")]
    cli("rebuild")
    assert listed(cli, "run", "state") == [("second", "complete")]


def test_an_imported_time_is_judged_by_the_peak_of_its_new_device(cli, tmp_path, db):
    (file := tmp_path / "times.csv").write_text(f"problem,backend,time_us\n{gemm(4096)},iree,200\n")
    cli("import", file, "--commit", sha("a"), "--device", "MI210")
    client = kernwatch.open_store(db)
    (name,), (why,) = client.runs()["run"], client.results()["suspect"]
    assert "above MI210's peak" in why
    changes = client.amend(name, device="AMD Instinct MI300X").set_index("label")
    assert changes.loc["device", ["before", "after"]].tolist() == ["MI210", "MI300X"]
    assert client.results()["suspect"].isna().all()
    client.amend(name, device="MI210")
    assert client.results()["suspect"].tolist() == [why]
    assert client.hide(name, "a test") == name and client.runs().empty
    assert client.unhide(name) == name and len(client.runs()) == 1


def test_importing_an_amended_or_hidden_run_again_adds_nothing(cli, store, tmp_path):
    write_packed(file := tmp_path / "night.jsonl.gz", run("a", ROWS))
    cli("import", file)
    cli("amend", "run-a-1", "--commit", sha("b"))
    cli("import", file)
    assert listed(cli, "commit", "kernels") == [(sha("b"), 1)]
    cli("hide", "run-a-1")
    cli("import", file)
    assert listed(cli, "commit") == []


def test_check_names_the_amend_that_mends_each_wrong_label_of_an_old_store(
    cli, released, repo, tmp_path, monkeypatch
):
    folder, (first, *_) = repo
    with duckdb.connect(released) as connection:
        commit_of = dict(connection.execute("SELECT run, commit FROM runs").fetchall())
        connection.execute("UPDATE runs SET branch = 'master' WHERE branch = 'main'")
        connection.execute("UPDATE runs SET branch = 'main' WHERE run = 'amd-36'")
        for table in ("commits", "runs"):
            change = f"UPDATE {table} SET {{}} = ? WHERE commit = ?"
            connection.execute(change.format("date"), ["2036-01-01", commit_of["amd-37"]])
            connection.execute(change.format("commit"), [first[:5], commit_of["amd-38"]])
        (count,) = connection.execute("SELECT count(*) FROM run_summary").fetchone()
    (settings := tmp_path / "kernwatch.toml").write_text(f'repo = "{folder}"')
    monkeypatch.setenv("KERNWATCH_CONFIG", str(settings))
    assert len(listed(cli, "run")) == count

    def findings():
        found = cli("check", "--db", released, "--format", "json", status=None).json()
        return [finding for finding in found if finding["check"] == "labels"]

    found = findings()
    assert sorted(finding["subject"] for finding in found) == ["amd-36", "amd-37", "amd-38"]
    for finding in found:
        program, *words = shlex.split(re.search("`(.*?)`", finding["fix"])[1])
        assert (program, words[0], finding["severity"]) == ("kernwatch", "amend", "warning")
        cli(*words)
    assert findings() == []
    runs = {name: own for name, *own in listed(cli, "run", "branch", "commit", "commit_date")}
    assert (runs["amd-36"][0], runs["amd-38"][1]) == ("master", first)
    assert max(date for *_, date in runs.values()) < "2036"


def test_check_finds_a_short_sha_that_only_its_run_file_still_has(cli, store):
    write_packed(
        store.journal_folder / "odd.jsonl.gz",
        relabelled(run("a", ROWS, id="odd"), commit=sha("a")[:4]),
    )
    write_packed(store.journal_folder / "run-a-2.jsonl.gz", other := run("a", ROWS, 2))
    ingest(store, [run("a", ROWS, id="odd"), other])
    assert "amend odd --commit SHA` with its full SHA" in cli("check", status=None).out
    cli("amend", "odd", "--commit", sha("a"))
    assert "too short" not in cli("check", status=None).out


def test_a_branch_that_was_renamed_to_main_is_no_stray(cli, store):
    nights = [
        run(f"c{n}", ROWS, n, "master" if n < 6 else "main", [f"c{n - 1}"]) for n in range(1, 9)
    ]
    for data in nights:
        write_packed(store.journal_folder / f"{data.run.id}.jsonl.gz", data)
    ingest(store, nights[:6])
    assert "--branch master" in cli("check").out
    ingest(store, nights[6:])
    assert cli("check").out == ""
