"""`kernwatch notify`: what is told, and that it is told once."""

import json
import re
import resource
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from kernwatch.alerts.listing import set_triage
from kernwatch.alerts.pending import unsent_alerts
from kernwatch.cli.options import make_context
from kernwatch.errors import InputError
from kernwatch.history.runs import Scope
from kernwatch.settings import Settings
from kernwatch.store.database import Store
from kernwatch.store.ingest import ingest
from kernwatch.workflows.notify import require_webhook, send_digest, send_failure
from made_up import sha
from nights import KERNELS, LARGE, alerts, hashes, large_by, mark_sent, night


def test_each_alert_is_sent_once_to_each_channel(cli, store, hook):
    assert "Sent 2 new alerts to Slack" in cli("notify").err
    assert "No new alerts" in cli("notify").err
    (message,) = hook.messages
    assert message["text"].startswith("kernwatch: 1 regression and 1 overdue run")
    _, stale, regression = (block["text"]["text"] for block in message["blocks"])
    assert "No results from Made-up device" in stale
    listed = cli("alerts", "--format", "json").json()[0]
    assert listed["title"] in regression
    assert f"|{sha('c8')[:8]}..{sha('c9')[:8]}> · cause: code" in regression
    assert f"<http://localhost:8501/alerts?id={listed['id']}&amp;as_of=" in regression

    cli("notify", "--webhook", f"{hook.origin}/other")
    del listed["kernels"], listed["issue_url"]
    assert hook.messages[1]["alerts"][1] == listed
    assert listed["url"] in hook.messages[1]["text"]
    assert hook.secret.encode() not in store.path.read_bytes()


def test_a_dry_run_prints_the_message_and_a_failure_leaves_it_to_be_sent(cli, store, hook):
    planned = cli("notify", "--dry-run").json()
    assert not hook.messages
    hook.answers.append((404, {}, "no_service"))
    assert "answered 404 (no_service)" in cli("notify", status=3).err
    cli("notify")
    # The link of an overdue run ends in the time.
    texts = {re.sub(r"-[0-9a-f]{8}\|", "|", str(sent)) for sent in (*hook.messages, planned)}
    assert (len(hook.messages), len(texts)) == (2, 1)


def test_an_unconfirmed_alert_waits_until_it_is_confirmed(cli, db, hook):
    slower = {"factor": large_by(1.4), "fields": hashes(lambda kernel: kernel.large)}
    ingest(Store(db), [*(night(day, fields=hashes()) for day in (1, 2, 3)), night(4, **slower)])
    assert "Holding back 1 unconfirmed alert" in cli("notify").err
    assert not hook.messages
    early = cli("notify", "--unconfirmed", "--dry-run").json()
    assert "· unconfirmed ·" in early["blocks"][1]["text"]["text"]
    ingest(Store(db), [night(day, **slower) for day in (5, 6)])
    cli("notify", "--style", "json")
    assert [alert["kind"] for alert in hook.messages[0]["alerts"]] == ["stale", "regression"]


def test_an_alert_that_was_triaged_or_only_regrouped_is_no_news(db):
    """More runs of one commit date a kernel's step a night later, and so part it from the rest."""
    late, seen, new = sorted(LARGE)[0], KERNELS[5].problem, KERNELS[30].problem
    since = dict.fromkeys(LARGE, 9) | {seen: 14, new: 19}

    def made(day, spared=None, **header):
        slow = {problem for problem, first in since.items() if day >= first} - {spared}
        return night(day, lambda kernel: 1.4 if kernel.problem in slow else 1, **header)

    ingest(store := Store(db), [made(day) for day in range(1, 13)])
    (told,) = alerts(store)
    mark_sent(store, "channel", told)
    ingest(store, [made(9, late, id=f"again-{seed}", seed=seed) for seed in (1, 2, 3)])
    ingest(store, [made(day) for day in range(13, 23)])
    found = {alert.commit: alert.id for alert in alerts(store)}
    assert found.keys() == {sha(f"c{day}") for day in (9, 10, 14, 19)}
    set_triage(store, found[sha("c14")], "acknowledged", settings=Settings())
    stale, *others = unsent_alerts(store, Scope(), "channel", settings=Settings())
    assert (stale.kind, [alert.id for alert in others]) == ("stale", [found[sha("c19")]])


def test_years_of_alerts_make_one_message_recent_first(cli, db, hook, monkeypatch):
    since = {kernel: 8 + 3 * n for n, kernel in enumerate(KERNELS[3:24])} | {KERNELS[24]: 86}
    nights = [night(day, lambda k, day=day: 1 + (day >= since.get(k, 99))) for day in range(1, 91)]
    ingest(Store(db), nights)
    worst, *_, recent = alerts(Store(db))
    assert recent.commit == sha("c86")
    cli("notify")
    (message,) = hook.messages
    texts = [block["text"]["text"] for block in message["blocks"]]
    assert f"id={recent.id}" in texts[2] and f"id={worst.id}" in texts[3]
    assert texts[-1].startswith("And 3 more alerts")

    monkeypatch.setattr("kernwatch.workflows.notify.JSON_BATCH", 20)
    hook.answers += [(200, {}, ""), (400, {}, "")]
    cli("notify", "--webhook", f"{hook.origin}/other", status=3)
    cli("notify", "--webhook", f"{hook.origin}/other")
    assert [len(message["alerts"]) for message in hook.messages[1:]] == [20, 3, 3]


def test_two_at_once_send_one_message(store, hook):
    both_sending = threading.Barrier(2)

    def held():
        with pytest.raises(threading.BrokenBarrierError):
            both_sending.wait(0.7)
        return 200, {}, "ok"

    hook.answers += [held, held]
    with ThreadPoolExecutor() as pool:
        list(pool.map(send_digest, [store, store], [Scope()] * 2, [make_context()] * 2))
    assert len(hook.messages) == 1


def full_disk():
    resource.setrlimit(resource.RLIMIT_FSIZE, (0, 0))


def test_on_a_full_disk_an_alert_is_sent_once_and_none_is_lost(cli, cli_process, store, hook):
    hook.answers.append((404, {}, "no_service"))
    assert "answered 404" in cli_process("notify", status=3, preexec_fn=full_disk).err
    assert "Sent 2 new alerts" in cli_process("notify", status=3, preexec_fn=full_disk).err
    assert "No new alerts" in cli_process("notify", status=3, preexec_fn=full_disk).err
    assert "No new alerts" in cli("notify").err
    refused, sent = hook.messages
    assert sent["text"] == refused["text"]
    shutil.rmtree(store.journal_folder)
    assert "No new alerts" in cli("notify").err


def test_a_message_that_cannot_be_recorded_waits(cli, store, hook):
    store.journal_folder.mkdir()
    (blocked := store.journal_folder / ".receipts").touch()
    assert "was not sent" in cli("notify", status=3).err
    assert not hook.messages
    blocked.unlink()
    assert "Sent 2 new alerts" in cli("notify").err


def test_without_a_webhook_there_is_only_a_dry_run(cli, hook, monkeypatch):
    monkeypatch.delenv("KERNWATCH_WEBHOOK")
    assert "KERNWATCH_WEBHOOK" in cli("notify", status=2).err
    assert "No new alerts" in cli("notify", "--dry-run").err
    with pytest.raises(InputError, match="no webhook"):
        require_webhook(Settings())


def test_without_a_store_nothing_is_sent_or_made(cli, db, hook):
    assert "no store" in cli("notify").err
    assert not hook.messages and not list(db.parent.iterdir())


def test_a_failed_night_is_told_without_its_secrets(hook, monkeypatch, capsys):
    monkeypatch.delenv("KERNWATCH_WEBHOOK")
    monkeypatch.setenv("SLACK_WEBHOOK_URL", f"{hook.origin}/relay")
    monkeypatch.setenv("GITHUB_TOKEN", "ghp_0123456789")
    hook.answers.append((410, {}, "channel_is_archived"))
    send_failure("No GPU answered to ghp_0123456789", make_context())
    (message,) = hook.messages
    assert "failed. No GPU answered" in message["blocks"][0]["text"]["text"]
    assert "ghp_" not in json.dumps(message)
    assert "Could not send the failure" in capsys.readouterr().err


@pytest.mark.parametrize("variable", ["KERNWATCH_WEBHOOK", "SLACK_WEBHOOK_URL"])
@pytest.mark.parametrize(
    "path", ["triggers/T01/23/abc", "triggers/E01/23/abc", "workflows/T01/A2/3/a"]
)
def test_a_slack_workflow_gets_only_strings(cli, store, hook, monkeypatch, variable, path):
    monkeypatch.delenv("KERNWATCH_WEBHOOK")
    monkeypatch.setenv(variable, f"{hook.origin}/{path}")
    assert "Sent 2 new alerts to Slack" in cli("notify").err
    send_failure("No GPU answered", make_context())
    digest, failure = hook.messages
    assert "1 regression" in digest["text"] and "No GPU answered" in failure["text"]
    assert {type(value) for value in (*digest.values(), *failure.values())} == {str}
