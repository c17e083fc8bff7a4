"""Who decided, who an alert is assigned to, and who owns it."""

import getpass
import shutil

import pytest

import kernwatch
from fake_github import Repository
from kernwatch.errors import InputError
from kernwatch.store.database import Store
from kernwatch.store.ingest import ingest
from nights import alerts, night
from team_project import configure


def slowed(day):
    """In turn: f16's large kernels, the smallest, and some large ones of both types."""

    def factor(kernel):
        first, small = kernel.large and kernel.size < 1280, kernel.size < 256
        mixed = kernel.size >= (1280 if kernel.dtype == "bf16" else 1472)
        return 1.4 if (first and day > 6) or (small and day > 12) or (mixed and day > 18) else 1

    return night(day, factor)


@pytest.fixture(scope="module")
def three_alerts(tmp_path_factory):
    store = Store(tmp_path_factory.mktemp("people") / "people.duckdb")
    ingest(store, map(slowed, range(1, 23)))
    return store


@pytest.fixture
def ids(three_alerts, db):
    """Of the alerts, the oldest first."""
    shutil.copyfile(three_alerts.path, db)
    return [alert.id for alert in sorted(alerts(Store(db)), key=lambda alert: alert.date)]


def listed(cli, *flags):
    found = cli("alerts", "--format", "json", *flags).json()
    return {alert["id"]: alert for alert in found if alert["kind"] != "stale"}


def test_the_last_pattern_wins_and_an_alert_has_each_of_its_kernels_owners(
    cli, ids, monkeypatch, tmp_path
):
    first, small, mixed = ids
    assert "Add [[owners]]" in cli("alerts", "--owner", "gemm-team", status=2).err
    assert listed(cli, "--unowned").keys() == set(ids)
    configure(monkeypatch, tmp_path)
    assert {name: (one["owner"], one["owners"]) for name, one in listed(cli).items()} == {
        first: ("gemm-team", ["gemm-team"]),
        small: (None, []),
        mixed: ("bf16-team", ["bf16-team", "gemm-team"]),
    }
    assert listed(cli, "--owner", "gemm-team").keys() == {first, mixed}
    assert listed(cli, "--owner", "BF16-team,none").keys() == {mixed, small}
    assert listed(cli, "--unowned").keys() == {small}
    assert "Choose from: bf16-team" in cli("alerts", "--owner", "gem", status=2).err
    assert "owners: bf16-team, gemm-team" in cli("alerts", mixed).out
    assert kernwatch.open_store().alerts(owner="bf16-team")["id"].tolist() == [mixed]
    assert kernwatch.open_store().alerts(unowned=True)["owner"].isna().all()


def test_a_decision_records_the_flag_or_gits_user_or_the_systems(cli, ids, monkeypatch, tmp_path):
    monkeypatch.setenv("GIT_CONFIG_GLOBAL", "/dev/null")
    monkeypatch.setenv("GIT_CONFIG_NOSYSTEM", "1")
    monkeypatch.chdir((repo := Repository(tmp_path / "repo")).folder)
    cli("triage", ids[0], "acknowledged")
    repo.git("config", "user.name", "Ann Lee")
    cli("triage", ids[0], "fixed")
    cli("triage", ids[0], "accepted", "--by", "=Bo")
    made = kernwatch.open_store().triage(ids[0], "accepted", by="Cy")
    assert made["by"].tolist() == [getpass.getuser(), "Ann Lee", "=Bo", "Cy"]
    assert "UTC, fixed by Ann Lee" in cli("alerts", ids[0]).out
    assert "'=Bo" in cli("triage", ids[0], "--format", "csv").out
    assert "not a name" in cli("triage", ids[0], "open", "--by", "a\x1b[2J", status=2).err
    assert "Give a state" in cli("triage", ids[0], "--by", "Bo", status=2).err


def test_assigning_decides_nothing_and_a_decision_keeps_the_assignee(cli, db, ids):
    assert "is open, and assigned to Lee, Ann" in cli("triage", ids[0], "--assign", "Lee, Ann").err
    assert cli("triage", ids[0], "--format", "json").json() == []
    cli("triage", ids[0], "acknowledged")
    assert listed(cli, "--assignee", "lee, ann").keys() == {ids[0]}
    assert listed(cli, "--assignee", "none").keys() == set(ids[1:])
    kernwatch.open_store().triage(ids[0], assign="Bo", note="Yours now", by="Ann")
    assert "assigned to Bo by Ann: Yours now" in cli("alerts", ids[0]).out
    ingest(Store(db), [slowed(23)])
    assert (listed(cli)[ids[0]]["state"], listed(cli)[ids[0]]["assignee"]) == ("acknowledged", "Bo")
    cli("triage", ids[0], "--assign", "none")
    assert listed(cli)[ids[0]]["assignee"] is None


def test_a_refused_decision_assigns_nobody_and_a_bad_name_decides_nothing(cli, ids):
    cli("triage", ids[0], "maybe", "--assign", "Bo", status=2)
    with pytest.raises(InputError, match="not a name"):
        kernwatch.open_store().triage(ids[0], "accepted", assign="x" * 201)
    assert (listed(cli)[ids[0]]["state"], listed(cli)[ids[0]]["assignee"]) == ("open", None)


def test_an_overdue_run_can_be_assigned(cli, ids):
    (stale,) = {alert["id"] for alert in cli("alerts", "--format", "json").json()} - set(ids)
    cli("triage", stale, "--assign", "Bo")
    assert cli("alerts", "--assignee", "Bo", "--format", "json").json()[0]["id"] == stale


def test_names_last_through_a_rebuild_an_export_and_a_table_of_notes(cli, db, ids, tmp_path):
    cli("triage", ids[0], "acknowledged", "--by", "=Ann", "--assign", "Bo")
    cli("export", "--output", tmp_path / "all.csv", "--notes", tmp_path / "notes.csv")
    cli("import", tmp_path / "all.csv", "--db", imported := tmp_path / "imported.duckdb")
    cli("import", tmp_path / "notes.csv", "--db", imported)
    cli("backup", rebuilt := tmp_path / "rebuilt.duckdb", "--db", imported)
    rebuilt.unlink()
    cli("rebuild", "--db", rebuilt)
    for copy in (imported, rebuilt):
        assert kernwatch.open_store(copy).decisions()["by"].tolist() == ["=Ann"]
        assert listed(cli, "--db", copy)[ids[0]]["assignee"] == "Bo"
