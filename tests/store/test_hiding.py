import pytest

from kernwatch import paths
from kernwatch.alerts.listing import get_alert
from kernwatch.errors import InputError
from kernwatch.settings import load_settings
from kernwatch.store.database import Store
from kernwatch.store.ingest import ingest
from kernwatch.store.queries import read_problems
from kernwatch.workflows.maintain import hide_run
from made_up import gemm, result, run, sha
from nights import alerts, kernels, night


def test_a_bad_night_leaves_every_answer_and_comes_back_with_its_alert(history, cli):
    few = [kernel for kernel in kernels() if kernel.size % 256 == 0]
    bad = night(15, lambda kernel: 3 if kernel.dtype == "bf16" else 1.3**kernel.large, of=few)
    bad.measurements.append(result(gemm(7)))
    ingest(history, [bad])
    before = {alert.id for alert in alerts(history)}
    (own,) = (alert.id for alert in alerts(history) if alert.run == "run-c15-15")

    cli("hide", "latest", "--reason", "the fan had stopped")
    assert {alert.id for alert in alerts(history, include_closed=True)} == before - {own}
    assert "hidden" in get_alert(history, own, settings=load_settings()).evidence[0]
    assert {row["commit"] for row in cli("results", "--format", "json").json()} == {sha("c14")}
    with history.read() as connection:
        assert gemm(7) not in set(read_problems(connection)["problem"])
        assert not connection.execute("FROM measurements WHERE run = 'run-c15-15'").fetchall()
    ingest(history, [bad])
    hidden = cli("runs", "--hidden", "--format", "json").json()
    assert [row["hidden_reason"] for row in hidden] == ["a hot card", "the fan had stopped"]

    cli("unhide", sha("c15")[:8])
    assert {alert.id for alert in alerts(history)} == before


def test_a_lasting_slowdown_keeps_its_id_and_note_without_its_first_night(history):
    (alert,) = alerts(history)
    hide_run(history, alert.run)
    (moved,) = alerts(history)
    assert (moved.id, moved.state, moved.commit) == (alert.id, "acknowledged", sha("c10"))


def test_alerts_that_a_hidden_run_had_joined_get_their_own_ids_back(cli, db):
    def titles():
        return {alert.id: alert.title for alert in alerts(Store(db))}

    cli("import", *(paths.ROOT / "data/sample").glob("h100-sxm-iree-*"))
    before = titles()
    middle = cli("runs", "--format", "json").json()[3]["run"]
    cli("hide", middle)
    assert titles() != before
    cli("unhide", middle)
    assert titles() == before


def test_a_name_must_fit_one_run(history):
    ingest(history, [run("c1", [], id="again")])
    for name, message in (("run-c1", "fits 5 runs"), (sha("c1"), "fits 2 runs"), ("", "Unknown")):
        with pytest.raises(InputError, match=message):
            hide_run(history, name)


def test_an_import_neither_revives_a_hidden_run_nor_vanishes_into_it(cli, tmp_path):
    def load(size):
        (tmp_path / "a.csv").write_text(f"problem,time_us\n{gemm(size)},900\n")
        cli("import", tmp_path / "a.csv", "--commit", "abcd123", "--device", "D", "--backend", "b")

    load(8)
    cli("hide", "abcd123")
    load(8)
    load(16)
    assert [row["problem"] for row in cli("results", "--format", "json").json()] == [gemm(16)]
