"""`import --replace`"""

from dataclasses import replace

import pytest

from kernwatch.formats.runfile import write_packed
from made_up import gemm, result, run, sha

pytestmark = pytest.mark.usefixtures("lazy_alerts")


@pytest.fixture
def times(write):
    def made(name, backend="iree", **sizes):
        rows = (f"{gemm(int(size[1:]))},{backend},{time}\n" for size, time in sizes.items())
        return write(name, "problem,backend,time_us\n" + "".join(rows))

    return made


@pytest.fixture
def night(cli):
    def load(file, commit, day, *flags, status=0):
        date = ("--date", f"2025-01-{day:02}") if day else ()
        where = "--commit", sha(commit), "--device", "MI300X", *date
        return cli("import", file, *where, *flags, "--format", "json", status=status)

    return load


@pytest.fixture
def rows(stored):
    """Each visible result's commit, day, backend and time."""
    names = {sha(name): name for name in "abcd"}
    return lambda: sorted(
        (names[row["commit"]], int(row["date"][8:10]), row["backend"], row["time_us"])
        for row in stored()
        if not row.get("hidden")
    )


def test_a_night_in_2062_goes_back_to_its_place_and_the_gate_is_right(
    cli, times, night, monkeypatch
):
    base, head = times("base.csv", n1024=100, n2048=700), times("head.csv", n1024=150, n2048=1050)
    with monkeypatch.context() as release:
        release.setattr("kernwatch.model.run.is_future", lambda _: False)
        cli("import", base, "--commit", sha("a"), "--device", "MI300X", "--date", "2062-01-01")
    night(head, "b", 2)
    gate = "compare", "latest~1", "latest", "--fail-on-regression", "--format", "json"
    assert cli(*gate).json()["geomean_ratio"] == pytest.approx(1 / 1.5)
    (report,) = night(base, "a", 1, "--replace").json()
    assert report["replaced"][0].startswith("2062") and report["stored"] == 2
    for _ in range(2):
        assert {row["verdict"] for row in cli(*gate, status=1).json()["rows"]} == {"slower"}
        cli("rebuild")


def test_only_what_the_file_gave_is_replaced(cli, times, night, rows):
    night(times("iree.csv", n8=1, n16=2), "a", 1)
    night(times("iree.csv", n8=3, n16=4), "b", 2)
    night(torch := times("torch.csv", "torch", n8=5), "b", 2)
    corrected = times("iree.csv", n8=6)
    night(corrected, "b", 2, "--replace", "--dry-run")
    assert len(rows()) == 5
    night(corrected, "b", None, "--replace")
    right = [("a", 1, "iree", 1), ("a", 1, "iree", 2), ("b", 2, "iree", 6), ("b", 2, "torch", 5)]
    assert rows() == right
    runs = cli("runs", "--format", "json").json()
    assert [(one["kernels"], one["state"]) for one in runs] == [(2, "complete")] * 2

    for flags in (("--replace",), ()):
        for file in (corrected, torch):
            (report,) = night(file, "b", 2, *flags).json()
            assert (report["stored"], report["known"], report["replaced"]) == (0, 1, [])
    night(times("iree.csv", n8=3, n16=4), "b", 2)
    cli("rebuild")
    assert cli("runs", "--format", "json").json() == runs
    assert cli("check", "--format", "json").json() == []


def test_a_file_is_known_under_another_commit_or_backend_but_not_by_its_name(
    write, times, night, rows
):
    night(file := times("night.csv", n8=1, n16=2), "a", 2)
    night(file.rename(file.with_name("renamed.csv")), "b", 2, "--replace")
    assert {row[:2] for row in rows()} == {("b", 2)}
    assert "replaces nothing" in night(times("renamed.csv", n8=3, n16=2), "c", 3, "--replace").err
    night(times("renamed.csv", "torch", n8=3, n16=2), "c", 3, "--replace")
    assert [(row[0], row[2]) for row in rows()] == [("b", "iree")] * 2 + [("c", "torch")] * 2


def test_it_asks_where_several_runs_may_be_the_files(times, night, rows):
    file = times("night.csv", n8=1)
    night(file, "a", 1)
    night(file, "b", 2)
    assert "any of 2 runs" in night(file, "c", 3, "--replace", status=2).err
    night(file, "c", 2, "--replace")
    assert [row[:2] for row in rows()] == [("a", 1), ("c", 2)]


def test_an_amended_or_hidden_file_comes_back_only_with_replace(cli, times, night, rows):
    (report,) = night(file := times("night.csv", n8=1), "a", 1).json()
    cli("amend", *report["runs"], "--commit", sha("b"), "--date", "2025-01-05")
    for labels in (("a", 1), ("b", 5)):
        assert night(file, *labels).json()[0]["known"] == 1
    night(times("true.csv", "torch", n8=2), "a", 1)
    assert rows() == [("a", 1, "torch", 2), ("b", 5, "iree", 1)]
    cli("hide", *report["runs"])
    night(file, "a", 1)
    assert len(rows()) == 1
    night(file, "b", 5, "--replace")
    assert rows() == [("a", 1, "torch", 2), ("b", 5, "iree", 1)]


def test_a_run_file_replaces_its_own_shard(cli, tmp_path, rows):
    shards = [
        run("a", [result(gemm(8 * n), n)], id=f"s{n}", group="g", shard=n, shards=2) for n in (1, 2)
    ]
    for data in shards:
        write_packed(tmp_path / "in" / f"{data.run.id}.jsonl.gz", data)
    cli("import", tmp_path / "in")
    cli("import", tmp_path / "in", "--commit", sha("b"), "--replace")
    assert rows() == [("b", 1, "iree", 1), ("b", 1, "iree", 2)]
    cli("import", *(tmp_path / "in").iterdir(), "--replace")
    write_packed(
        file := tmp_path / "again.jsonl.gz", replace(shards[1], measurements=[result(gemm(16), 7)])
    )
    for _ in range(2):
        cli("import", file, "--replace")
        assert rows() == [("a", 1, "iree", 1), ("a", 1, "iree", 7)]
        assert [one["state"] for one in cli("runs", "--format", "json").json()] == ["complete"]


def test_other_projects_devices_and_nights_are_not_replaced(cli, times, night, stored):
    file = times("one.csv", n1024=100)
    for flags in ("--project", "p"), ("--project", "q"), ("--project", "p", "--device", "H100"):
        night(file, "a", 1, *flags)
    (report,) = night(file, "a", 1, "--project", "p", "--branch", "b", "--replace").json()
    assert len(report["replaced"]) == 1
    (report,) = night(times("two.csv", n1024=100), "b", 5, "--project", "q", "--replace").json()
    assert (report["replaced"], len(stored())) == ([], 4)


def test_a_commit_whose_rows_were_deleted_is_named(cli, write):
    def load(names, *flags):
        rows = (f"{gemm(64)},iree,9,{sha(n)},2025-01-0{'abc'.index(n) + 1}\n" for n in names)
        file = write("all.csv", "problem,backend,time_us,commit,date\n" + "".join(rows))
        return cli("import", file, "--device", "MI300X", *flags).err

    load("abc")
    assert "also gave" not in load("abc", "--replace")
    assert "also gave 1 run of other commits, such as 20250102" in load("ac", "--replace")
