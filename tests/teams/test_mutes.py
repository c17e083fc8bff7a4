"""Mutes that end, and `min_change` by pattern."""

from datetime import UTC, date, datetime, timedelta

import pytest

from kernwatch.alerts.listing import list_alerts
from kernwatch.errors import InputError
from kernwatch.history.runs import Scope
from kernwatch.model.alert_settings import Mute
from kernwatch.settings import load_settings
from kernwatch.store.database import Store
from kernwatch.store.ingest import ingest
from made_up import sha
from nights import alerts, compare, kernels, night, with_verdict

SOME = kernels(10)
TODAY = datetime.now(UTC).date()


@pytest.fixture
def configure(tmp_path, monkeypatch):
    monkeypatch.setenv("KERNWATCH_CONFIG", str(path := tmp_path / "kernwatch.toml"))
    return lambda text: path.write_text(f"[alerts]\n{text}")


def history(db, factor, days=16):
    runs = [
        night(day, lambda k, day=day: factor(k, day), of=SOME, noise=0.001)
        for day in range(1, days)
    ]
    ingest(store := Store(db), runs)
    return store


@pytest.fixture
def store(db):
    return history(db, lambda kernel, day: 1.3 if day > 8 and kernel.dtype == "f16" else 1)


@pytest.mark.parametrize(("days", "status"), [(0, 0), (-1, 1)])
def test_a_mute_holds_through_its_last_day_and_says_why(store, configure, cli, days, status):
    until = TODAY + timedelta(days)
    configure(f'mute = [{{ kernels = ["*-f16"], reason = "new driver", until = {until} }}]')
    done = cli("compare", sha("c8"), sha("c15"), "--fail-on-regression", status=status)
    assert len(alerts(store)) == status
    words = (f"Muted until {until}, *-f16", f"The mute of *-f16 ended on {until}")[status]
    assert f"{words}: new driver" in done.out


def test_a_mute_ends_for_a_process_that_has_cached_its_alerts(store, configure, monkeypatch):
    class Tomorrow(datetime):
        @classmethod
        def now(cls, zone=None):
            return datetime.now(zone) + timedelta(1)

    configure(f'[[alerts.mute]]\nkernels = ["*-f16"]\nuntil = {TODAY}')
    settings = load_settings()

    def kinds():
        return {alert.kind for alert in list_alerts(store, Scope(), settings=settings)}

    assert "regression" not in kinds()
    monkeypatch.setattr("kernwatch.model.alert_settings.datetime", Tomorrow)
    assert "regression" in kinds()


def test_a_pattern_that_matches_no_kernel_is_warned_of(db, configure, cli):
    ingest(Store(db), [night(1, of=SOME)])
    configure(
        'mute = ["gemm-64x*", "gem-*"]\nmin_change = { "iree:*" = 0.1, "ire:*" = 0.1 }\n'
        '[[owners]]\nname = "a"\nkernels = ["gemm-*", "gemm"]'
    )
    found = cli("check", "--format", "json", status=None).json()
    found = [own for own in found if own["severity"] == "warning"]
    assert [(own["subject"], own["problem"].split("'")[1]) for own in found] == [
        ("owner a", "gemm"),
        ("mute", "gem-*"),
        ("min_change", "ire:*"),
    ]
    assert "'gemm' matches no stored kernel" in cli("alerts", "--owner", "a").err
    assert "Warning" not in cli("alerts").err


def test_patterns_and_tables_may_be_mixed(configure):
    configure('mute = ["a", { kernels = ["b"], until = "2030-01-31" }]')
    assert load_settings().alerts.mute == (Mute(("a",)), Mute(("b",), "", date(2030, 1, 31)))


@pytest.mark.parametrize(
    ("text", "seen"),
    [
        ("0.1", set()),
        ('{ "*-bf16" = 0.1 }', {"f16"}),
        ('{ "iree:*-bf16" = 0.01, "*" = 0.1 }', {"bf16"}),
        ('{ "gemm-*" = 0.01, "*-f16" = 0.1 }', {"bf16"}),
    ],
)
def test_each_kernel_has_the_min_change_of_its_last_pattern(db, configure, text, seen):
    store = history(db, lambda kernel, day: 1.06 if day > 8 and kernel.size > 400 else 1)
    configure(f"min_change = {text}")
    wanted = {kernel.problem for kernel in SOME if kernel.size > 400 and kernel.dtype in seen}
    assert with_verdict(compare(store, "c8", "c15"), "slower") == wanted
    assert sum(alert.kernel_count for alert in alerts(store)) == len(wanted)


def test_steps_under_a_pattern_s_min_change_still_add_up(db, configure):
    store = history(db, lambda kernel, day: 1.03 ** (day // 8 * (kernel == SOME[5])), days=32)
    configure(f'min_change = {{ "{SOME[5].problem}" = 0.05 }}')
    (alert,) = alerts(store)
    assert alert.ratio == pytest.approx(1.03**3, rel=0.01)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ('mute = [{ reason = "x" }]', "entry 1: kernels is missing"),
        ('mute = ["a", { kernels = ["b"], until = "soon" }]', "until = 2030-01-31"),
        ('mute = [{ kernels = ["b"], untill = 2030-01-31 }]', "Choose from: until."),
        ('min_change = { "conv-*" = 5 }', "for 'conv-*': min_change is not valid"),
        ("min_changes = []", "Choose from: min_change."),
    ],
)
def test_a_bad_entry_names_its_place_and_the_fix(configure, text, words):
    configure(text)
    with pytest.raises(InputError) as raised:
        load_settings()
    assert words in str(raised.value)
