import time

import pytest
from markdown_it import MarkdownIt

from fake_github import TOKEN, GitHub, pull_request_variables, serving
from made_up import sha


@pytest.fixture
def github(monkeypatch):
    with serving(GitHub()) as server:
        monkeypatch.setenv("GITHUB_API_URL", server.url)
        monkeypatch.setenv("GITHUB_TOKEN", TOKEN)
        yield server


@pytest.fixture
def comment(cli, github, monkeypatch, tmp_path):
    def run(head, *arguments, status=0):
        for name, value in pull_request_variables(tmp_path, head, sha("c13")).items():
            monkeypatch.setenv(name, value)
        done = cli("comment", *arguments, status=status)
        assert TOKEN not in done.out + done.err
        return done

    return run


@pytest.fixture
def waits(monkeypatch):
    asked = []
    monkeypatch.setattr("kernwatch.report.github.sleep", asked.append)
    return asked


def test_one_comment_is_found_on_a_later_page_and_updated_in_place(comment, github, push):
    first = push("first", 2)
    printed = comment(first, "--dry-run").out
    assert not github.requests
    for number in range(230):
        github.add(f"Remark {number}", {"login": "reader", "type": "User"})
    assert "posted" in comment(first).err
    marker, _, report = (body := github.comments[-1]["body"]).partition("\n")
    assert report == printed and report.startswith("### Regression: 9 kernels slower")
    shown, _, folded = report.partition("<details>")
    assert "(cause: code)" in shown and "op=gemm&verdict=slower" in shown
    assert "gemm-1536x" in folded and "gemm-1536x" not in shown
    assert MarkdownIt().render(marker).strip() == marker

    github.comments[0]["body"] = body
    assert "updated" in comment(push("second", day=21, after=["first"])).err
    assert len(github.comments) == 231 and github.comments[0]["body"] == body
    assert "### No regression" in github.comments[-1]["body"]
    comment(first, "--key", "other")
    assert len(github.comments) == 232


@pytest.mark.parametrize("github_tells", [True, False])
def test_an_older_head_never_overwrites_a_newer_one(comment, github, push, github_tells):
    newer, older = push("newer", day=21, after=["older"]), push("older", 2, day=22)
    github.head = newer if github_tells else None
    comment(newer)
    assert "Not posted" in comment(older).err
    assert ["### No regression" in one["body"] for one in github.comments] == [True]
    github.head = older  # A force-push back to it.
    comment(older)
    assert ["### Regression" in one["body"] for one in github.comments] == [True]


def test_rate_limits_are_obeyed_and_a_lost_answer_posts_nothing_twice(comment, github, push, waits):
    head, reset = push("head"), str(int(time.time()) + 30)
    github.troubles = [
        (403, {}, False),
        (429, {"retry-after": "7"}, False),
        (403, {"x-ratelimit-remaining": "0", "x-ratelimit-reset": reset}, False),
        (502, {}, True),
    ]
    comment(head)
    assert len(github.comments) == 1 and waits[:2] == [60, 7] and 0 < waits[2] <= 31
    github.troubles = [(429, {"retry-after": "3600"}, False)]
    assert "again later" in comment(head, status=3).err and len(waits) == 4
    github.troubles = [(502, {}, False)] * 5
    assert "again later" in comment(head, status=3).err and waits[4:] == [1, 2, 4, 8]


def test_a_forks_report_goes_to_the_step_summary(comment, github, push, tmp_path):
    github.read_only = True
    assert "step summary instead" in comment(push("head", 2)).err
    assert "### Regression" in (tmp_path / "summary.md").read_text() and not github.comments


def test_the_token_stays_secret_and_with_its_host(comment, github, push, monkeypatch):
    head = push("head")
    for _ in range(101):
        github.add("Remark")
    with serving(GitHub()) as other:
        github.next_pages = other.url
        assert "another host" in comment(head, status=3).err and not other.requests
    monkeypatch.setenv("GITHUB_TOKEN", f"{TOKEN}-expired")
    assert "Bad credentials: Bearer ***" in comment(head, status=3).err


def test_a_head_with_no_run_does_not_leave_the_last_verdict_standing(comment, github, push):
    github.head = push("good")
    comment(github.head)
    github.head = sha("never measured")
    comment(github.head, status=2)
    (only,) = github.comments
    assert "Not measured" in only["body"] and "No regression" not in only["body"]
