"""Each owner's webhook gets their alerts, from when they open until they recover."""

import pytest

from kernwatch.store.database import Store
from kernwatch.store.ingest import ingest
from nights import alerts, night
from team_project import OWNERS, configure


@pytest.fixture
def team(cli, db, hook, monkeypatch, tmp_path):
    """Stores some nights, notifies, and returns the messages by the webhook that got them."""
    configure(monkeypatch, tmp_path, f"[alerts]\noverdue_hours = 1e9\n{OWNERS}")
    for name in ("GEMM_HOOK", "BF16_HOOK", "KERNWATCH_WEBHOOK"):
        monkeypatch.setenv(name, f"{hook.origin}/{name}/{hook.secret}")
    days = iter(range(1, 99))

    def go_on(nights=0, *flags, status=0, **slower):
        def factor(kernel):
            return slower.get(kernel.dtype if kernel.size >= 1024 else f"n{kernel.size}", 1)

        ingest(Store(db), [night(next(days), factor) for _ in range(nights)])
        del hook.messages[:], hook.paths[:]
        go_on.said = cli("notify", *flags, status=status).err
        assert hook.secret not in go_on.said and len(set(hook.paths)) == len(hook.paths)
        return {
            path.split("/")[1]: one for path, one in zip(hook.paths, hook.messages, strict=True)
        }

    assert go_on(6) == {}
    return go_on


def test_only_the_owner_is_sent_a_slowdown_a_further_one_and_the_recovery(team, db, hook):
    ((name, opened),) = team(4, f16=1.3).items()
    (alert,) = opened["alerts"]
    assert (name, alert["owner"], opened["grown"]) == ("GEMM_HOOK", "gemm-team", [])
    assert "for gemm-team" in team.said and team(1, f16=1.3) == {}

    (worse,) = team(4, f16=2).values()
    assert worse["event"] == "alerts" and hook.paths == [f"/GEMM_HOOK/{hook.secret}"]

    ((name, ended),) = team(5).items()
    assert (name, ended["event"]) == ("GEMM_HOOK", "recovered")
    assert alert["id"] in [one["id"] for one in ended["alerts"]] and "Back at" in ended["text"]
    assert team(1) == {} and hook.secret.encode() not in db.read_bytes()


def test_an_alert_that_gains_kernels_is_sent_as_grown(team, cli, db, monkeypatch, tmp_path):
    settings = tmp_path / "kernwatch.toml"
    whole = settings.read_text()
    settings.write_text(whole.replace("[alerts]", '[alerts]\nmute = ["gemm-1[45]*"]'))
    (first,) = team(4, f16=1.3)["GEMM_HOOK"]["alerts"]
    settings.write_text(whole)
    grown = team()["GEMM_HOOK"]
    assert grown["grown"] == [first["id"]] and "1 regression grew" in grown["text"]
    assert f"It has grown from: {first['title']}" in grown["text"]


def test_the_general_webhook_gets_what_is_unowned_and_no_recoveries(team):
    assert team(4, n64=1.4, n128=1.4, n192=1.4).keys() == {"KERNWATCH_WEBHOOK"}
    assert team(5) == {}
    both = team(4, n64=1.4, n128=1.4, n192=1.4, n256=1.4, n320=1.4)
    assert both.keys() == {"KERNWATCH_WEBHOOK", "GEMM_HOOK", "BF16_HOOK"}


def test_a_failed_post_loses_and_repeats_nobodys_message(team, hook):
    for slower, event in (({"f16": 1.4, "bf16": 1.4}, "alerts"), ({}, "recovered")):
        hook.answers.append((404, {}, "no_service"))
        assert team(5, status=3, **slower).keys() == {"GEMM_HOOK", "BF16_HOOK"}
        assert "alert for gemm-team. The webhook answered 404" in team.said
        assert {name: one["event"] for name, one in team().items()} == {"GEMM_HOOK": event}
        assert team() == {}


@pytest.mark.parametrize("value", ["", "sEcReT0123456789"])
def test_an_owner_with_no_usable_webhook_is_named_and_the_general_one_stands_in(
    team, monkeypatch, value
):
    monkeypatch.setenv("GEMM_HOOK", value)
    assert team(4, f16=1.4).keys() == {"KERNWATCH_WEBHOOK"}
    assert "gemm-team has no webhook" in team.said


def test_owners_need_no_general_webhook_and_may_share_one(team, hook, monkeypatch):
    monkeypatch.delenv("KERNWATCH_WEBHOOK")
    monkeypatch.setenv("BF16_HOOK", f"{hook.origin}/GEMM_HOOK/{hook.secret}")
    assert team(4, "--dry-run", f16=1.4, bf16=1.4, n64=1.4) == {}
    assert "would be sent for gemm-team and bf16-team" in team.said
    assert team().keys() == {"GEMM_HOOK"} and "No webhook gets some or all" in team.said
    for name in ("GEMM_HOOK", "BF16_HOOK"):
        monkeypatch.delenv(name)
    assert team(status=2) == {} and "KERNWATCH_WEBHOOK or GEMM_HOOK" in team.said


@pytest.mark.parametrize(("state", "is_sent"), [("fixed", True), ("false_alarm", False)])
def test_a_fix_is_announced_when_the_results_show_it(team, cli, db, state, is_sent):
    team(4, f16=1.4)
    cli("triage", alerts(Store(db))[0].id, state)
    assert team() == {}
    events = [message["event"] for message in team(5).values()]
    assert events == ["recovered"] * is_sent


def test_an_alert_that_closes_says_why_and_is_sent_again_if_it_is_back(team, cli, db):
    team(1, "--unconfirmed", f16=1.4)
    (alert,) = alerts(Store(db))
    cli("hide", alert.run)
    closed = team(0, "--style", "slack")["GEMM_HOOK"]
    assert closed["text"].startswith("kernwatch: 1 alert closed with no recovery seen (run hidden)")
    for text in (closed["text"], closed["blocks"][1]["text"]["text"]):
        assert "one of its runs is hidden" in text and "✓" not in text
    cli("unhide", alert.run)
    again = team(0, "--unconfirmed")["GEMM_HOOK"]
    assert (again["event"], again["grown"]) == ("alerts", [])
    assert team(0, "--unconfirmed") == {}


MUTE = 'mute = [{{ kernels = ["{}"], reason = "new driver", until = 2999-01-31 }}]'


def set_alerts(folder, line):
    path = folder / "kernwatch.toml"
    path.write_text(path.read_text().replace("[alerts]", f"[alerts]\n{line}"))


def counts(cli, *flags):
    return cli("report", "--since", "2025-01-09", "--format", "json", *flags).json()["counts"]


@pytest.mark.parametrize(
    ("line", "reason", "words"),
    [
        (MUTE.format("*-f16"), "muted", "Muted until 2999-01-31, `*-f16:` new driver"),
        ("min_change = 0.5", "min_change", "That is now 0.5."),
    ],
)
def test_a_setting_that_closes_an_alert_is_no_recovery(team, tmp_path, line, reason, words):
    (alert,) = team(4, f16=1.3)["GEMM_HOOK"]["alerts"]
    set_alerts(tmp_path, line)
    closed = team()["GEMM_HOOK"]
    assert (closed["event"], closed["reasons"]) == ("closed", {alert["id"]: reason})
    assert words in closed["text"] and "recovered" not in closed["text"] + team.said
    assert team() == {}


def test_an_alert_has_not_recovered_if_some_of_its_kernels_were_only_muted(team, cli, tmp_path):
    team(4, f16=1.3)
    set_alerts(tmp_path, MUTE.format("gemm-1[45]*"))
    assert team() == {}
    closed = team(5)["GEMM_HOOK"]
    assert closed["event"] == "closed" and "3 of its 9 kernels are muted" in closed["text"]
    assert (counts(cli)["fixed"], counts(cli)["closed"]) == (0, 1)


def test_an_owner_of_a_shared_alert_is_told_when_their_own_kernels_recover(team, cli):
    opened = team(4, f16=1.4, bf16=1.4)
    assert len({one["id"] for message in opened.values() for one in message["alerts"]}) == 1
    ((name, ended),) = team(5, bf16=1.4).items()
    assert (name, ended["event"]) == ("GEMM_HOOK", "recovered")
    assert "your kernels recovered" in ended["text"] and "goes on for bf16-team" in ended["text"]
    assert team() == {}
    for owner, is_back in (("gemm-team", 1), ("bf16-team", 0)):
        own = counts(cli, "--owner", owner)
        assert (own["fixed"], own["ageing"], own["open"]) == (is_back, 1 - is_back, 1 - is_back)
    assert "No open alerts for this filter" in cli("alerts", "--owner", "gemm-team").err
    assert {name: one["event"] for name, one in team(5).items()} == {"BF16_HOOK": "recovered"}


def test_an_owner_is_sent_an_alert_that_somebody_acknowledged_first(team, cli, db):
    slower = {"f16": 1.4, "n64": 1.4, "n128": 1.4, "n192": 1.4}
    team(4, "--dry-run", **slower)
    for alert in alerts(Store(db)):
        cli("triage", alert.id, "acknowledged", "--assign", "Bo")
    ((name, opened),) = team().items()
    assert name == "GEMM_HOOK" and {one["state"] for one in opened["alerts"]} == {"acknowledged"}
    assert "acknowledged" in opened["text"] and "assigned to Bo" in opened["text"]
    assert team() == {}
    assert {name: one["event"] for name, one in team(5).items()} == {"GEMM_HOOK": "recovered"}


def test_an_alert_that_was_closed_first_is_not_sent(team, cli, db):
    team(4, "--dry-run", f16=1.4)
    cli("triage", alerts(Store(db))[0].id, "accepted")
    assert team() == {}
