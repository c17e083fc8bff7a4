import pytest

from kernwatch.store.ingest import ingest
from made_up import sha
from nights import KERNELS, LARGE, alerts, compare, hashes, large_by, night, with_verdict

GATE = ("compare", "--pr", 7, "--fail-on-regression")


def test_the_base_is_the_merge_bases_nearest_measured_ancestor(cli, push):
    head = push("harmless")
    for sides in (
        ["--pr", 7],
        [sha("c13"), head],
        ["latest", head],
        ["main", head],
        ["f" * 40, head],
    ):
        found = cli("compare", *sides, "--fail-on-regression", "--format", "json").json()
        assert (found["base"], found["head"], found["compared"]) == (sha("c10"), head, len(LARGE))
        assert "1 commit back" in " ".join(found["notes"])
    assert not any("too little history" in note for note in found["notes"])
    assert found["left_out"] == {"skipped as identical": 48 - len(LARGE)}
    assert cli("compare", "run-c13-13", head, "--fail-on-regression", status=1)


def test_a_pull_request_never_enters_mains_history(cli, store, push):
    before = alerts(store, every_branch=True)
    for day in range(20, 25):
        push(f"slow{day}", 3, day=day, branch="main")
    assert alerts(store, every_branch=True) == before
    assert {row["commit"] for row in cli("results", "--format", "json").json()} == {sha("c13")}
    assert cli("compare", "latest~1", "latest", "--format", "json").json()["base"] == sha("c12")
    assert "Regression: 9 kernels slower" in cli(*GATE, status=1).out


@pytest.mark.parametrize(
    ("head", "status", "words"),
    [
        ({"ratio": 1.12}, 1, "(cause: code)"),
        ({"values": {"status": "wrong"}}, 1, "9 kernels broken"),
        ({"ratio": 1.015}, 0, "No regression"),
        ({"ratio": 1.2, "machine": 1.2}, 0, "9 slower by the machine"),
        ({"ratio": 2, "machine": 1.2}, 1, "does not account for it"),
        ({"changed": lambda kernel: False}, 0, "No regression; 48 skipped as identical."),
    ],
)
def test_the_gate(cli, push, head, status, words):
    push("head", **head)
    assert words in cli(*GATE, "--fail-on-no-baseline", status=status).out


def test_no_baseline_fails_unless_it_is_allowed(cli, store):
    ingest(store, [night(20, device="Another", ancestors=["c13"])])
    gate = ("compare", sha("c13"), sha("c20"), "--fail-on-regression")
    assert "--allow-no-baseline" in cli(*gate, status=3).err
    assert cli(*gate, "--allow-no-baseline").out.startswith("No baseline")
    cli(*gate[:-1])
    cli(*gate[:-1], "--fail-on-no-baseline", status=3)
    assert "no run of pull request #8" in cli("compare", "--pr", 8, status=2).err
    assert "Give BASE and HEAD" in cli("compare", status=2).err


def test_a_base_that_skipped_a_kernel_lends_the_last_time_of_that_code(store):
    same = hashes(lambda kernel: kernel.large, status="built", clock=None)
    ingest(store, [night(14, None, same), night(15, large_by(1), hashes())])
    assert with_verdict(compare(store, "c14", "c15"), "slower") == LARGE
    assert compare(store, "c10", "c14").unchecked == {"never timed": len(LARGE)}


def test_a_base_that_was_cut_short_does_not_turn_the_gate_off(cli, store, push):
    ancestors = [f"c{day}" for day in range(10, 0, -1)]
    ingest(store, [night(11, None, hashes(), of=KERNELS[:3], ancestors=ancestors, complete=False)])
    push("slow", 1.3)
    found = cli(*GATE, "--format", "json", status=1).json()
    assert found["base"] == sha("c11")
    assert {row["problem"] for row in found["rows"] if row["verdict"] == "slower"} == LARGE
    assert any(f"no result for {len(KERNELS) - 3} kernels" in note for note in found["notes"])
    assert with_verdict(compare(store, "c11", "c12"), "faster") == LARGE
