"""Which project, branch and runs a name stands for."""

import json

import pytest

import kernwatch
from kernwatch.errors import InputError
from kernwatch.settings import load_settings
from kernwatch.web.api import _ask
from kernwatch.workflows.context import Context
from nights import large_by


def api(repo, route, **parameters):
    given = {name: [value] for name, value in parameters.items()}
    return json.loads(_ask(route, given, Context(load_settings(), repo.store.path)).body)


def sides(repo, comparison):
    return repo.name(comparison["base"]), repo.name(comparison["head"])


def compare(cli, *arguments):
    return cli("compare", *arguments, "--format", "json").json()


@pytest.fixture
def imported(repo, cli, tmp_path):
    def store(name, time_us, *flags):
        file = tmp_path / f"{len(list(tmp_path.glob('*.csv')))}.csv"
        rows = (f"gemm,{size},{size},{size},f16,{time_us * size / 512}" for size in (512, 1024))
        file.write_text("\n".join(["op,m,n,k,dtype,time_us", *rows]))
        labels = "--commit", repo.sha[name], "--date", f"2025-01-{repo.day[name]:02}"
        cli("import", file, *labels, "--device", "D", "--backend", "iree", *flags)

    return store


def test_triton_nights_beside_irees_never_take_over_the_gate(repo, cli, imported, configure):
    repo.commit("main", "i1", "i2")
    repo.commit("triton", "t1", "t2")
    for name, time_us, project in [
        ("i1", 100, "iree"), ("i2", 150, "iree"), ("t1", 100, "triton"), ("t2", 100, "triton")
    ]:  # fmt: skip
        imported(name, time_us, "--project", project, "--branch", "main")
    gate = "compare", "latest~1", "latest", "--fail-on-regression"
    commands = [gate, ["results"], ["diff", "latest~1", "latest"], ["results", "--commit", "main"]]
    commands += [["roofline", "--plot", "a.svg"], ["export", "--commit", "latest"]]
    for command in commands:
        assert "iree or triton? Give --project" in cli(*command, status=2).err
    assert "Give the run's id" in cli("hide", "latest", status=2).err
    for ask in (
        lambda: kernwatch.compare("latest~1"),
        lambda: kernwatch.open_store().results(),
        lambda: api(repo, "results"),
        lambda: api(repo, "compare"),
    ):
        with pytest.raises(InputError, match="Which project"):
            ask()
    assert len(cli("runs", "--format", "json").json()) == 4
    cli("alerts")
    cli(*gate, "--project", "triton")
    assert sides(repo, compare(cli, repo.sha["i1"], "latest")) == ("i1", "i2")
    assert sides(repo, compare(cli, "latest~1", repo.sha["t2"])) == ("t1", "t2")
    assert "Unknown commit" in cli("compare", "abcdef0", "latest", status=2).err
    configure('project = "iree"')
    cli(*gate, status=1)
    cli("hide", "latest")
    assert {repo.name(row["commit"]) for row in api(repo, "results")} == {"i1"}


def test_with_no_main_branch_latest_is_asked_for(repo, cli, configure):
    repo.grow("develop", ["a", "b"])
    assert sides(repo, compare(cli, "latest~1", "latest")) == ("a", "b")
    repo.grow("topic", ["t"], after="a")
    assert "develop or topic?" in cli("compare", "latest~1", "latest", status=2).err
    configure('branch = "develop"')
    assert sides(repo, compare(cli, "latest~1", "latest")) == ("a", "b")


def test_commits_on_two_branches_are_compared_within_one(repo, cli, imported):
    repo.commit("main", "a", "b")
    for branch, times in {"main": (100, 110), "release": (200, 300)}.items():
        for name, time_us in zip("ab", times, strict=True):
            imported(name, time_us, "--branch", branch)

    def times(*arguments):
        found = compare(cli, *arguments)
        row = next(row for row in found["rows"] if row["m"] == 512)
        return row["base_us"], row["head_us"], "also ran on release" in str(found["notes"])

    a, b = repo.sha.values()
    assert times(a, b, "--branch", "release") == times(a, "release") == (200, 300, False)
    assert times(a, b) == (100, 110, True)
    assert times(a, b, "--branch", "main") == (100, 110, False)
    assert times("main", "release") == (110, 300, False)
    assert "Both sides" in cli("compare", "release", "release", status=2).err


def test_a_branchs_page_compares_with_its_previous_run(repo, imported):
    repo.commit("main", "m1")
    repo.commit("release/1.1", "r1", after="m1")
    repo.commit("main", "m2")
    repo.commit("release/1.1", "r2")
    for name in ("m1", "m2"):
        imported(name, 100, "--branch", "main")
    imported("r1", 100, "--branch", "release/1.1")
    with pytest.raises(InputError, match="no baseline"):
        api(repo, "compare", branch="release/1.1")
    imported("r2", 100, "--branch", "release/1.1")
    assert sides(repo, api(repo, "compare", branch="release/1.1")) == ("r1", "r2")
    assert sides(repo, api(repo, "compare", head=repo.sha["r2"])) == ("r1", "r2")
    assert sides(repo, api(repo, "compare")) == ("m1", "m2")


@pytest.fixture
def tagged(repo):
    repo.commit("main", "m1", "m2", "m3", "m4")
    repo.git("tag", "-am", "One", "v1.0.0", repo.sha["m1"])
    repo.git("tag", "unmeasured", repo.sha["m2"])
    repo.measure("main", ["m1", "m3", "m4"])
    repo.grow("release/1.1", ["r1", "r2"], large_by(1.5), after="m3")
    return repo


def test_tags_and_branches_are_sides_with_no_checkout(tagged, cli):
    found = compare(cli, "v1.0.0", "release/1.1")
    assert sides(tagged, found) == ("m1", "r2") and found["regression"]
    assert f"base={tagged.sha['m1']}&head={tagged.sha['r2']}" in found["url"]
    assert sides(tagged, api(tagged, "compare", base="v1.0.0", head="main")) == ("m1", "m4")
    assert sides(tagged, kernwatch.compare("main", "release/1.1").attrs) == ("m4", "r2")
    assert sides(tagged, compare(cli, "unmeasured", "main")) == ("m1", "m4")
    assert "which has no run" in cli("compare", "v1.0.0", "unmeasured", status=2).err
    assert "no known tag or branch" in cli("compare", "v1.0.0", "release/9", status=2).err
    for name, commit in {"v1.0.0": "m1", "release/1.1": "r2"}.items():
        for rows in (
            cli("results", "--commit", name, "--format", "json").json(),
            api(tagged, "results", commit=name),
            kernwatch.open_store().results(name).to_dict("records"),
        ):
            assert {row["commit"] for row in rows} == {tagged.sha[commit]}
    cli("rebuild")
    assert api(tagged, "results", commit="v1.0.0")[0]["commit"] == tagged.sha["m1"]


def test_the_settings_checkout_knows_later_and_moved_tags(tagged, cli, configure):
    tagged.git("tag", "v1.1.0", tagged.sha["r1"])
    tagged.git("tag", "-f", "v1.0.0", tagged.sha["m3"])
    cli("compare", "v1.0.0", "v1.1.0", status=2)
    configure(f'repo = "{tagged.path}"')
    assert sides(tagged, compare(cli, "v1.0.0", "v1.1.0")) == ("m3", "r1")
    configure('repo = "/on/another/host"')
    assert sides(tagged, compare(cli, "v1.0.0", "main")) == ("m1", "m4")


def test_a_name_with_two_meanings_is_refused(tagged, cli, configure, tmp_path):
    configure(f'repo = "{tagged.path}"')
    tagged.git("tag", "release/1.1", tagged.sha["r1"])
    said = cli("compare", "v1.0.0", "release/1.1", status=2).err
    assert "refs/tags/release/1.1" in said and "refs/heads/release/1.1" in said
    assert sides(tagged, compare(cli, "refs/tags/release/1.1", "refs/heads/release/1.1")) == (
        "r1",
        "r2",
    )
    tagged.git("tag", tagged.sha["m3"][:7], tagged.sha["m1"])
    assert "ambiguous" in cli("results", "--commit", tagged.sha["m3"][:7], status=2).err
    for name in ("v1.0.0", "main"):
        (tmp_path / name).write_text("op,m,n,k,dtype,backend,time_us\ngemm,64,64,64,f16,iree,9\n")
    assert "both a path and a name" in cli("compare", "v1.0.0", "main", status=2).err
    assert compare(cli, "./v1.0.0", "./main")["base"].endswith("v1.0.0")
    assert sides(tagged, compare(cli, "refs/tags/v1.0.0", "refs/heads/main")) == ("m1", "m4")
