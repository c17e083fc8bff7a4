"""The same inputs give the recorded facts. Wording may change, and keys may be added."""

from copy import deepcopy

import pytest

from promises.recording import BUILDS, HISTORY, SUBJECTS, differences, recorded


def changed_facts(old, new):
    return [line for kind, line in differences(old, new) if kind == "facts"]


def require_same_facts(old, new):
    if lines := changed_facts(old, new):
        advice = "If each is meant, record again with tests/promises/recording.py."
        pytest.fail("\n".join([f"{len(lines)} facts differ. {advice}", *lines[:40]]), pytrace=False)


@pytest.fixture(autouse=True)
def as_when_recorded(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("KERNWATCH_CONFIG", str(HISTORY / "settings.toml"))


@pytest.mark.parametrize("subject", [subject for subject in SUBJECTS if subject not in BUILDS])
def test_answers(subject, cli, sample):
    require_same_facts(recorded(subject), SUBJECTS[subject](cli, sample))


def test_the_samples_worst_regression_is_confirmed_and_has_not_recovered(cli, sample):
    found = cli("alerts", "--db", sample, "--format", "json").json()
    (alert,) = (a for a in found if a["kind"] == "regression" and a["commit"].startswith("89ece8"))
    kernels = {row["problem"]: row for row in alert["kernels"]}
    assert alert["confirmed"] and max(row["ratio"] for row in kernels.values()) > 13
    assert kernels["gemm-128x128x128-nt-i8-i32-i8"]["recovered"] is False


@pytest.mark.slow
@pytest.mark.parametrize("subject", BUILDS)
def test_cache_keys_and_hashes(subject, cli):
    """A changed key empties every user's cache, and a changed hash is blamed on their commit."""
    old, new = recorded(subject), SUBJECTS[subject](cli, None)
    was, installed = (side["builds"][0]["toolchain"] for side in (old, new))
    if all(installed.get(tool, version) == version for tool, version in was.items()):
        require_same_facts(old, new)
        return
    # Only an untuned kernel's source is the same for every compiler.
    for row in old["builds"]:
        kept = {"problem", "backend", "variant", "device"}
        kept |= {"source_hash"} if row["variant"] == "default" else set()
        for key in row.keys() - kept:
            del row[key]
    require_same_facts(old, new)
    pytest.skip(f"only the sources were checked: the rest was recorded with {was}, not {installed}")


@pytest.mark.parametrize(
    ("change", "count"),
    [
        (lambda found: found.update(verdict="Reworded.", added_key=1), 0),
        (lambda found: found["findings"][0].update(title="Reworded", evidence=["So."]), 0),
        (lambda found: found["rows"].reverse(), 0),
        (lambda found: found.update(exit_status=0), 1),
        (lambda found: found.update(geomean_ratio=found["geomean_ratio"] * 1.0001), 1),
        (lambda found: found.pop("url"), 1),
        (lambda found: found["findings"][0].update(evidence=[]), 1),
        (lambda found: found["rows"][0].update(verdict="same", cause=None), 2),
        (lambda found: found["rows"].pop(), 1),
        (lambda found: found["rows"].append(found["rows"][0]), 1),
        (lambda found: found["left_out"].update(more=1), 1),
    ],
)
def test_a_changed_fact_counts_and_other_wording_does_not(change, count):
    old = recorded("history")["one kernel"]
    change(new := deepcopy(old))
    assert len(changed_facts(old, new)) == count
