"""The commits in an alert's range: what git says of them, where they show, and that they last."""

import csv
import io
import re
import shutil
from dataclasses import replace
from urllib.parse import parse_qs, quote, urlsplit

import pytest
from markdown_it import MarkdownIt

from kernwatch import git
from kernwatch.alerts.listing import anchor_now
from kernwatch.alerts.suspects import MAX_SUSPECTS
from kernwatch.formats.runfile import read_run_file, write_packed
from kernwatch.model.alert import Bisected
from kernwatch.model.commit import REPEATED, web_address
from kernwatch.report.webhook import slack_digest
from kernwatch.runner.checkout import Checkout
from kernwatch.settings import Settings
from kernwatch.store.database import Store
from kernwatch.store.events import add_fact
from kernwatch.store.ingest import ingest
from nights import alerts, large_by, night
from team_project import HOME, HOSTILE, TeamRepository

SLOW = large_by(1.4)
LANDED = (("Retile large GEMMs (#101)", "Bo Chen"), (HOSTILE, "=cmd|@all"), "Fix a typo")


@pytest.fixture
def repo(tmp_path):
    return TeamRepository(tmp_path / "repo")


@pytest.fixture(scope="module")
def slowed(tmp_path_factory):
    """The checkout is gone, and its remote had a login."""
    folder = tmp_path_factory.mktemp("suspects")
    repo = TeamRepository(folder / "repo", "https://bot:hunter2hunter2@github.com/acme/kernels.git")
    (folder / "store").mkdir()
    repo.store_nights(store := Store(folder / "store/store.duckdb"), range(1, 7))
    landed = repo.land(*LANDED)
    repo.store_nights(store, range(7, 10), SLOW)
    shutil.rmtree(repo.folder)
    return store.path.parent, [repo.line[-3], *landed[::-1]]


@pytest.fixture
def between(slowed, db):
    """The commits of the alert, the newest first."""
    shutil.copytree(slowed[0], db.parent, dirs_exist_ok=True)
    return slowed[1]


def regression(cli, *more):
    listed = cli("alerts", "--format", "json", *more).json()
    (found,) = (alert for alert in listed if alert["kind"] == "regression")
    return found


def test_commits_that_were_never_measured_are_listed_with_no_clone(cli, db, between):
    alert = regression(cli)
    assert [one["commit"] for one in alert["suspects"]] == between
    assert (alert["suspect_count"], alert["bisected"]) == (4, False)
    assert alert["suspects"][-1] == {
        "commit": between[-1],
        "subject": "Retile large GEMMs (#101)",
        "author": "Bo Chen",
        "url": f"{HOME}/commit/{between[-1]}",
        "pull_request": 101,
        "pull_request_url": f"{HOME}/pull/101",
    }
    text = cli("alerts", alert["id"]).out
    assert "4 suspects" in text and "left out" not in text
    assert re.search(rf"{between[-1][:8]} +Bo Chen +Retile large GEMMs .* {HOME}/pull/101", text)
    assert b"hunter2" not in db.read_bytes()


def test_subjects_and_authors_stay_text_everywhere(cli, db, between):
    (alert,) = alerts(Store(db))
    assert "\x1b" not in (text := cli("alerts", alert.id).out) and "<!channel>" in text
    (row,) = csv.DictReader(io.StringIO(cli("alerts", alert.id, "--format", "csv").out))
    assert "@octocat" in row["suspects"] and "\x1b" not in row["suspects"]
    issue = parse_qs(urlsplit(cli("alerts", alert.id, "--issue").out).query)["body"][0]
    for markdown in (cli("alerts", alert.id, "--format", "markdown").out, issue):
        page = MarkdownIt("commonmark").enable("table").render(markdown)
        assert "&lt;img src=x" in page and "Bo Chen" in page
        assert not re.search(r'<img|<em|href="http://a.test|@\w|#\d', page)
        assert f"{HOME}/pull" not in page and "redirect.github.com/acme/kernels/pull/101" in page
    slack = slack_digest([alert], "", Settings())["blocks"][1]["text"]["text"]
    assert "4 suspects" in slack and f"Retile large GEMMs · Bo Chen · <{HOME}/pull/101|" in slack
    words = re.sub(r"<http://localhost[^>]*>|<https://github.com/[^>]*>", "", slack)
    assert "octocat" in words and not re.search(r"[<>\x1b]|@\w", words)


def test_in_a_full_digest_suspects_give_way_to_alerts_and_authors_are_still_named(db, between):
    (alert,) = alerts(Store(db))
    _, *sections = slack_digest([alert] * 15, "", Settings())["blocks"]
    assert len(sections) == 15
    assert all("Bo Chen" in one["text"]["text"] for one in sections)
    assert not any("Retile" in one["text"]["text"] for one in sections)


def test_an_issue_is_filled_in_and_has_no_link_to_the_dashboard(cli, between, monkeypatch):
    alert = regression(cli)
    assert alert["issue_url"].startswith(f"{HOME}/issues/new?")
    (title,), (body,) = parse_qs(urlsplit(alert["issue_url"]).query).values()
    assert title == alert["title"] and alert["reproduce"] in body and "localhost" not in body
    assert alert["kernels"][0]["problem"] in body and "Retile large GEMMs" in body
    assert re.search(r"µs \| [\d.]+ µs \| 1\.\d\d× slower", body)
    monkeypatch.setenv("KERNWATCH_SOURCE_URL", "https://me:pw@gitlab.example.com/a/b/")
    alert = regression(cli)
    assert alert["issue_url"].startswith(
        "https://gitlab.example.com/a/b/-/issues/new?issue%5Btitle"
    )
    assert alert["suspects"][-1]["pull_request_url"].endswith("/a/b/-/merge_requests/101")


def test_a_bisection_of_releases_takes_its_commits_from_the_store(cli, db, between):
    (alert,) = alerts(store := Store(db))
    anchor = anchor_now(store, alert, settings=Settings())
    add_fact(store, Bisected(alert.id, anchor.time, between[3], between[1], [], 0), anchor)
    assert [one["commit"] for one in regression(cli)["suspects"]] == between[1:3]
    assert "Bisected to one of 2 commits" in cli("alerts", alert.id).out


def test_without_a_repository_nothing_is_added(cli, db):
    ingest(Store(db), [night(day, SLOW if day > 6 else None, project="x") for day in range(1, 10)])
    alert = regression(cli)
    assert (alert["suspects"], alert["suspect_count"], alert["issue_url"]) == ([], None, None)
    shown = cli("alerts", alert["id"]).out + cli("alerts").out
    shown += cli("alerts", alert["id"], "--format", "markdown").out
    assert not re.search("suspect|owner|assign|issue", shown, re.I)
    assert "--repo DIR" in cli("alerts", alert["id"], "--issue", status=2).err
    assert "for one alert" in cli("alerts", "--format", "markdown", status=2).err


@pytest.mark.parametrize(("project", "has_form"), [("iree", False), ("iree-org/iree", True)])
def test_the_default_project_s_name_gives_no_issue_form(cli, db, project, has_form):
    nights = [night(day, SLOW if day > 6 else None, project=project) for day in range(1, 10)]
    ingest(Store(db), nights)
    assert bool(regression(cli)["issue_url"]) == has_form


def test_a_change_of_machine_has_no_suspects_and_is_no_bug(cli, db, repo):
    repo.store_nights(Store(db), range(1, 7), None, lambda _: {"driver": "1", "code_hash": "a"})
    newer = {"driver": "2", "code_hash": "a"}
    repo.store_nights(Store(db), range(7, 11), lambda _: 1.3, lambda _: newer)
    (alert,) = alerts(Store(db))
    assert (alert.kind, alert.suspects) == ("machine", [])
    assert "no bug" in cli("alerts", alert.id, "--issue", status=2).err


@pytest.mark.parametrize("way", ["export", "publish", "rebuild"])
def test_they_last_through_every_copy(cli, db, between, tmp_path, way):
    before, copy = regression(cli), tmp_path / "copy.duckdb"
    if way == "export":
        cli("export", "--output", source := tmp_path / "all.csv")
        cli("import", source, "--db", copy)
    elif way == "publish":
        runs = ",".join(run["run"] for run in cli("runs", "--format", "json").json()[5:7])
        cli("publish", source := tmp_path / "bucket", "--run", runs)
        cli("import", source, "--db", copy)
    else:
        cli("rebuild")  # It writes the run files, which made-up nights lack.
        cli("backup", copy)
        copy.unlink()
        cli("rebuild", "--db", copy)
    assert regression(cli, "--db", copy)["suspects"] == before["suspects"]
    cli("check", "--db", copy)


@pytest.mark.parametrize("way", ["import", "amend"])
def test_a_checkout_describes_runs_that_had_none(cli, repo, tmp_path, way):
    commits = repo.land(*(f"Change {number}" for number in range(12)))
    for day in range(1, 7):
        data = night(day, SLOW if day > 4 else None)
        revision = replace(data.run.revision, commit=commits[2 * day - 1])
        data.run = replace(data.run, revision=revision)
        write_packed(tmp_path / f"runs/{day}.jsonl.gz", data)
    cli("import", tmp_path / "runs", *["--repo", repo.folder] * (way == "import"))
    if way == "amend":
        assert regression(cli)["suspects"] == []
        cli("amend", data.run.id, "--repo", repo.folder)
    suspects = regression(cli)["suspects"]
    assert [one["subject"] for one in suspects] == ["Change 9", "Change 8"]
    assert suspects[0]["url"] == f"{HOME}/commit/{commits[9]}"


def test_a_built_folder_and_its_run_file_carry_the_log(cli, repo, tmp_path):
    repo.land("First", ("Second (#2)", "Bo Chen"))
    kernel = "--problem", "gemm-64x64x64-nt-f32-f32-f32", "--backend", "iree"
    cli("build", *kernel, "--target", "cpu", "--repo", repo.folder, "--out", tmp_path / "built")
    cli("measure", tmp_path / "built", "--output", tmp_path / "run.jsonl")
    revision = read_run_file(tmp_path / "run.jsonl")[0].run.revision
    assert [(one.author, one.pull_request, one.depth) for one in revision.log] == [
        ("Bo Chen", 2, 2),
        ("Ann Lee", None, 1),
    ]
    assert revision.repository == HOME


def test_a_long_range_says_how_many_it_left_out_and_later_runs_stay_small(cli, db, repo):
    repo.store_nights(store := Store(db), range(1, 7))
    repo.land(*[("日本語の件名 " * 40, "é" * 150)] * 4_999)
    repo.store_nights(store, range(7, 10), SLOW)
    alert = regression(cli)
    assert (len(alert["suspects"]), alert["suspect_count"]) == (MAX_SUSPECTS, 5_000)
    assert alert["suspects"][0]["commit"] == alert["commit"]
    assert "4,980 older commits left out" in cli("alerts", alert["id"]).out
    assert len(quote(alert["issue_url"], safe="")) < 8_191
    body = parse_qs(urlsplit(alert["issue_url"]).query)["body"][0]
    assert "5,000 suspects" in body and "left out" in body and alert["reproduce"] in body
    (section,) = slack_digest(alerts(store), "", Settings())["blocks"][1:]
    assert "left out" in section["text"]["text"] and len(section["text"]["text"]) < 3_000
    assert len(repo.night(10, described=set(repo.line)).run.revision.log) == REPEATED


def test_a_shallow_clone_says_that_there_may_be_more_until_a_whole_one_fills_in(cli, db, repo):
    repo.store_nights(store := Store(db), range(1, 7))
    repo.land(*"abcde")
    whole, shallow = repo.folder, repo.folder.with_name("shallow")
    repo.git("clone", "--quiet", "--depth=2", whole.as_uri(), shallow)
    repo.folder = shallow
    ingest(store, [repo.night(day, SLOW) for day in (7, 8)])
    alert = regression(cli)
    assert [one["subject"] for one in alert["suspects"]] == ["e", "d"]
    assert alert["suspect_count"] is None
    text = cli("alerts", alert["id"]).out
    assert "At least 2 suspects" in text and "There may be more" in text
    repo.folder = whole
    repo.store_nights(store, [9], SLOW)
    assert regression(cli)["suspect_count"] == 5


@pytest.mark.parametrize(
    ("message", "subject", "number"),
    [
        ("Merge pull request #12 from bo/tiles\n\nRetile\n\nMore.", "Retile", 12),
        ("Merge pull request #12 from bo/tiles", "Merge pull request #12 from bo/tiles", 12),
        ("Merge pull request 'Retile' (#12) from tiles into main", "Retile", 12),
        ("Merge branch 'a' into 'main'\n\nRetile\n\nSee merge request acme/k!12", "Retile", 12),
        ('Revert "Retile (#7)" (#12)', 'Revert "Retile (#7)" (#12)', 12),
        ('Revert "Retile (#7)"', 'Revert "Retile (#7)"', None),
        ("Fix #7\n\nAs in (#8)", "Fix #7", None),
    ],
)
def test_a_merge_has_its_pull_requests_number_title_and_author(repo, message, subject, number):
    repo.land("First")
    repo.git("switch", "--quiet", "--create", "tiles")
    repo.git("commit", "--quiet", "--allow-empty", "-m", "Work", "--author", "Bo Chen <b@b.test>")
    repo.git("switch", "--quiet", "main")
    repo.git("merge", "--quiet", "--no-ff", "-m", message, "tiles")
    (found,) = git.describe_commits(repo.folder, [repo.git("rev-parse", "HEAD")])
    assert (found.subject, found.author, found.pull_request) == (subject, "Bo Chen", number)


@pytest.mark.parametrize(
    ("remote", "address"),
    [
        ("git@github.com:acme/kernels.git", HOME),
        ("git@github.com-work:acme/kernels", HOME),
        ("ssh://git@ssh.github.com:443/acme/kernels.git/", HOME),
        ("https://x-access-token:p@ss@github.com/acme/kernels?token=x", HOME),
        ("ssh://git@git.example.com:2222/a/b/c.git", "https://git.example.com/a/b/c"),
        ("http://me@forge:3000/a/b.js.git", "http://forge:3000/a/b.js"),
        ("https://me:123/pass@git.example.com/a/b", None),
        ("https://bitbucket.org/a/b", None),
        *((local, None) for local in ("/srv/a/b", "../a/b", "file:///srv/a/b", "box:a/b")),
        ("javascript:alert/1", None),
    ],
)
def test_a_remote_becomes_a_web_address_without_its_login(remote, address):
    assert web_address(remote) == address


def test_a_forks_upstream_is_the_repository_and_a_mirror_is_not(repo):
    repo.git("remote", "add", "upstream", "gh:real/kernels")
    repo.git("config", "url.https://github.com/.insteadOf", "gh:")
    assert Checkout(repo.folder).repository == "https://github.com/real/kernels"
    repo.git("remote", "remove", "upstream")
    repo.git("config", "url.https://mirror.example.com/.insteadOf", "https://github.com/")
    assert Checkout(repo.folder).repository == HOME


@pytest.mark.parametrize(("flags", "author"), [((), "Ann Right"), (("--bare",), "Ann Lee")])
def test_a_partial_clone_needs_no_remote_and_uses_the_mailmap_that_it_has(repo, flags, author):
    (repo.folder / ".mailmap").write_text("Ann Right <a@example.com>\n")
    repo.line.append(repo.commit())
    repo.land("Retile")
    repo.git("config", "uploadpack.allowFilter", "true")
    clone = repo.folder.with_name("partial")
    repo.git("clone", "--quiet", "--filter=blob:none", *flags, repo.folder.as_uri(), clone)
    shutil.rmtree(repo.folder)
    assert Checkout(clone).log(repo.line[::-1])[0].author == author
