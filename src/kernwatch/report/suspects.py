"""The words and the JSON of an alert's suspects and people, for pages, terminals and messages."""

from typing import Any

from kernwatch.model.alert import Alert
from kernwatch.model.commit import Commit
from kernwatch.model.metric import count_of
from kernwatch.report.links import pull_request_url, source_url


def suspect_records(alert: Alert) -> list[dict[str, Any]]:
    project, repository = alert.project, alert.repository
    return [
        {
            "commit": one.commit,
            "subject": one.subject or None,
            "author": one.author or None,
            "url": source_url(project, one.commit, repository=repository),
            "pull_request": one.pull_request,
            "pull_request_url": pull_request_url(project, one.pull_request, repository),
        }
        for one in alert.suspects
    ]


def heading(alert: Alert) -> str:
    count = alert.suspect_count
    if alert.bisected and count:
        return f"Bisected to {'one of ' * (count > 1)}{count_of(count, 'commit')}"
    noun = "commit" if alert.kind == "improvement" else "suspect"
    return count_of(count, noun) if count else f"At least {count_of(len(alert.suspects), noun)}"


def left_out(alert: Alert, shown: int) -> str:
    """For a list of the first `shown` suspects. Empty if that is the whole range."""
    shown = min(shown, len(alert.suspects))
    if alert.suspect_count is not None:
        rest = alert.suspect_count - shown
        return f"{count_of(rest, 'older commit')} left out." if rest > 0 else ""
    rest = len(alert.suspects) - shown
    some = f"At least {count_of(rest, 'older commit')} left out" if rest else "There may be more"
    return f"{some}: the checkout's history did not reach {ends(alert)[0][:8]}."


def ends(alert: Alert) -> tuple[str, str]:
    """The last commit before the suspects, and the newest of them."""
    base, head = alert.bisected or (alert.base_commit, alert.commit)
    return base, head


def range_url(alert: Alert) -> str | None:
    base, head = ends(alert)
    return source_url(alert.project, head, base, alert.repository)


def bare_subject(commit: Commit) -> str:
    """For where the pull request is shown beside it."""
    return commit.subject.removesuffix(f"(#{commit.pull_request})").strip()


def authors(alert: Alert, most: int = 3) -> str:
    """Such as "3 suspects, by Ann and Bo". It names all or none."""
    if not alert.suspects:
        return ""
    names = list(dict.fromkeys(one.author for one in alert.suspects))
    is_all = alert.suspect_count == len(alert.suspects) and all(names) and len(names) <= most
    listed = " and ".join(filter(None, [", ".join(names[:-1]), names[-1]]))
    return heading(alert) + f", by {listed}" * is_all


def people(alert: Alert) -> list[str]:
    owners = [f"owner{'s' * (len(alert.owners) > 1)}: {', '.join(alert.owners)}"]
    return owners * bool(alert.owners) + [f"assigned to {alert.assignee}"] * bool(alert.assignee)
