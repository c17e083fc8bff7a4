"""A branch's name means its latest run, so a verdict says when git has newer commits on it."""

from contextlib import suppress
from dataclasses import replace
from datetime import datetime
from pathlib import Path

from kernwatch import git
from kernwatch.errors import KernwatchError
from kernwatch.history.baselines import Matched
from kernwatch.history.references import BRANCH, References
from kernwatch.model.metric import count_of
from kernwatch.report.comparison import ComparisonReport
from kernwatch.settings import Settings

_PREFIXES = ("refs/remotes/upstream/", "refs/remotes/origin/", BRANCH)


def with_newer_commits(
    report: ComparisonReport, matched: Matched, references: References, settings: Settings
) -> ComparisonReport:
    """The gate stays that of the latest run."""
    branch, project = matched.sides.scope.branch, report.project
    if not branch or report.given_names[1].removeprefix(BRANCH) != branch:
        return report
    named = settings.project.lower()
    is_its_own = project.lower() == named if named else len(references.history.projects) == 1
    date = None
    if settings.checkout and is_its_own:
        date = matched.matches[0].head["commit_date"].iloc[-1].to_pydatetime()
    tips = []
    with suppress(KernwatchError, OSError):  # There may be no checkout here.
        repo = settings.checkout or Path.cwd()
        found = (git.find_commit(repo, prefix + branch) for prefix in _PREFIXES)
        tips = [_ahead(repo, tip, report.head, date) for tip in dict.fromkeys(found) if tip]
    if not (ahead := max(filter(None, tips), default=None)):
        return report
    count, tip = ahead
    newer = count_of(count, "newer commit") if count else "newer commits"
    lead = f"The tip of {branch} is not checked: {newer} since its latest run. At that run: "
    note = (
        f"The tip of {branch} is {tip[:12]}, and this compares {report.head[:12]}. Measure the "
        "tip. To gate on it and on no earlier run, give its SHA as the head."
    )
    return replace(
        report,
        verdict=lead + report.verdict[0].lower() + report.verdict[1:],
        headline=lead + report.headline[0].lower() + report.headline[1:],
        caveats=[note, *report.caveats],
        notes=[note, *report.notes],
        is_behind_tip=True,
    )


def _ahead(repo: Path, tip: str, head: str, date: datetime | None) -> tuple[int, str] | None:
    """By how many commits, and the tip. None if it is no newer than the head.

    A shallow clone or a force-push leaves no path between them. Then the count is 0, and the head's
    `date` decides, which is given only if the checkout is known to be of its project.
    """
    fork = git.merge_base(repo, head, tip)
    if fork == tip:
        return None
    if fork.startswith(head):
        count = git.run_git(repo, "rev-list", "--first-parent", "--count", f"{fork}..{tip}", "--")
        return int(count), tip
    committed = datetime.fromisoformat(git.commit_date(repo, tip)).replace(tzinfo=None)
    return (0, tip) if date and committed > date else None
