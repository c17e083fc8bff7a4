from dataclasses import fields

import pytest

from kernwatch import secrecy
from kernwatch.errors import InputError
from kernwatch.github import Proposal
from kernwatch.model.alert_settings import AlertSettings, Mute
from kernwatch.model.owners import Owner
from kernwatch.settings import ALERT_KEYS, KEYS, Settings, load_settings


@pytest.fixture
def load(tmp_path, monkeypatch):
    monkeypatch.setenv("KERNWATCH_CONFIG", str(path := tmp_path / "kernwatch.toml"))

    def run(text):
        path.write_text(text)
        return load_settings()

    return run


def test_every_example_is_valid_and_changes_its_setting(load):
    assert [*ALERT_KEYS, "min_changes"] == [item.name for item in fields(AlertSettings)]
    for prefix, keys in (("", KEYS), ("alerts.", ALERT_KEYS)):
        for key, about in keys.items():
            assert load(f"{prefix}{key} = {about['example']}") != Settings()


def test_any_finite_number_of_hours_is_accepted(load):
    assert load("alerts.overdue_hours = 1e12").alerts.overdue_hours == 1e12


def test_paths_start_at_the_file_and_lists_of_alerts_can_be_hashed(load, tmp_path):
    settings = load(
        '\ufeffdb = "a.duckdb"\ntoolchains = { iree = "./env", wave = "w" }\nalerts.mute = ["a"]'
    )
    assert settings.db == str(tmp_path / "a.duckdb")
    assert settings.toolchains == {"iree": str(tmp_path / "env"), "wave": "w"}
    assert {settings.alerts} == {AlertSettings(mute=(Mute(("a",)),))}


def test_owners_keep_their_order_and_their_webhooks_are_secret(load, monkeypatch):
    monkeypatch.setenv("B_HOOK", "https://example.com/of-team-b")
    settings = load(
        "[[owners]]\nname = 'a'\nkernels = ['*']\n"
        "[[owners]]\nname = 'b'\nkernels = ['conv-*']\nwebhook_env = 'B_HOOK'"
    )
    assert settings.owners == [Owner("a", ("*",)), Owner("b", ("conv-*",), "B_HOOK")]
    assert secrecy.redact("to https://example.com/of-team-b") == "to ***"


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("[owners]\nname = 'a'", 'owners = [{ name = "attention-team"'),
        ("owners = ['a']", "entry 1: name is missing"),
        ("[[owners]]\nname = 'a'", "kernels is missing"),
        ("owners = [{ name = ' ', kernels = ['*'] }]", 'name = "attention-team"'),
        ("owners = [{ name = 'a', kernels = [] }]", 'kernels = ["attention-*"]'),
        ("owners = [{ name = 'a', kernel = ['*'] }]", "Choose from: kernels."),
        ("[[owners]]\nwebhook_env = 'https://example.com/made-up-secret'", "not its address"),
        ("wehbook = 'x'", "'wehbook'. Choose from: webhook."),
        ("loaded = true", "Unknown setting 'loaded'"),
        ("alerts.minchange = 0.1", "Choose from: min_change."),
        ("alerts = 3", "alerts = { min_change = 0.02 }"),
        ("alerts.min_change = 1", "min_change = 0.02"),
        ("alerts.min_change = true", "min_change = 0.02"),
        ("alerts.overdue_hours = nan", "overdue_hours = 36"),
        ("alerts.overdue_hours = inf", "overdue_hours = 36"),
        ("alerts.mute = 'a'", 'mute = ["torch:conv-*"]'),
        ("pass_env = ['A', 1]", 'pass_env = ["MY_TOOL_*"]'),
        ("clock = 'wall'", "profiler, events, host"),
        ("webhook = ['https://example.com/made-up-secret']", "webhook is not valid"),
        ("webhook = https://example.com/made-up-secret", "line 1"),
    ],
)
def test_a_bad_setting_names_the_file_the_key_and_the_fix(load, tmp_path, text, words):
    with pytest.raises(InputError) as raised:
        load(text)
    message = str(raised.value)
    assert words in message and str(tmp_path) in message and "made-up-secret" not in message


def test_only_loaded_settings_are_read_again_for_a_review(load):
    loaded, by_hand = load("project = 'old'"), Settings(project="mine")
    load("project = 'new'")
    assert [one.reviewing(Proposal("", "")).project for one in (loaded, by_hand)] == ["new", "mine"]
