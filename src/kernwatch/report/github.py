"""The one comment that kernwatch keeps on a pull request."""

import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from time import sleep, time
from typing import Any, Literal, NamedTuple, cast

import httpx
import tenacity

from kernwatch.errors import JobError

_TIMEOUT_SECONDS = 30.0
_TRIES = 5
# A job should not hold a GPU runner for the hour that a primary rate limit can last.
_LONGEST_WAIT_SECONDS = 600.0
_MAX_PAGES = 100


class ReadOnlyToken(JobError):
    """As a workflow has for a pull request from a fork."""


class _RetryLater(JobError):
    """`seconds` is the wait that GitHub asked for; else `backoff` doubles with each try."""

    def __init__(self, reason: str, seconds: float | None = None, backoff: float = 1) -> None:
        super().__init__(reason)
        self.seconds, self.backoff = seconds, backoff

    def pause(self, tries: int) -> float:
        return self.backoff * 2.0 ** (tries - 1) if self.seconds is None else self.seconds


def _raised(state: tenacity.RetryCallState) -> _RetryLater:
    return cast(_RetryLater, state.outcome and state.outcome.exception())


class Head(NamedTuple):
    """The commit that a report is about."""

    commit: str
    # Its date in ISO 8601 and UTC, which sorts as text.
    date: str


class CommentOutcome(NamedTuple):
    action: Literal["posted", "updated", "outdated"]
    # The comment's address, or the commit that has outdated the report.
    detail: str


@dataclass(frozen=True)
class PullRequestComment:
    api: str
    repository: str
    number: int
    key: str
    token: str = field(repr=False)
    say: Callable[[str], None]
    # Whether the first commit is known to descend from the second.
    descends: Callable[[str, str], bool]

    def put(self, head: Head, text: str) -> CommentOutcome:
        """Each try starts afresh: in the wait a post may have arrived, or the head moved on."""
        retrying = tenacity.Retrying(
            retry=tenacity.retry_if_exception_type(_RetryLater),
            stop=tenacity.stop_after_attempt(_TRIES)
            | tenacity.stop_before_delay(_LONGEST_WAIT_SECONDS),
            wait=lambda state: _raised(state).pause(state.attempt_number),
            before_sleep=lambda state: self.say(
                f"{_raised(state)} Trying again in {state.upcoming_sleep:.0f} s."
            ),
            sleep=sleep,
            reraise=True,
        )
        try:
            with self._client() as client:
                return retrying(self._put, client, head, text)
        except _RetryLater as error:
            raise JobError(f"{error} Run `kernwatch comment` again later.") from None

    def _client(self) -> httpx.Client:
        headers = {"Authorization": f"Bearer {self.token}", "Accept": "application/vnd.github+json"}
        return httpx.Client(
            base_url=self.api, headers=headers, timeout=_TIMEOUT_SECONDS, follow_redirects=True
        )

    def _put(self, client: httpx.Client, head: Head, text: str) -> CommentOutcome:
        ours, theirs = next(self._own_comments(client), (None, None))
        if newer := self._newer_head(client, head, theirs):
            return CommentOutcome("outdated", newer)
        # GitHub does not show the first line, by which the comment is found again.
        body = {"body": f"<!-- kernwatch:{self.key} {head.commit} {head.date} -->\n{text}"}
        issues = f"/repos/{self.repository}/issues"
        if ours is None:
            response = _send(client, "POST", f"{issues}/{self.number}/comments", json=body)
        else:
            response = _send(client, "PATCH", f"{issues}/comments/{int(ours['id'])}", json=body)
            if response.status_code == 404:
                raise _RetryLater("The comment was deleted meanwhile.")
        if response.status_code in (403, 404):
            raise ReadOnlyToken(f"The token may not write comments ({_message(response)}).")
        answer = self._json(response, dict)
        return CommentOutcome("updated" if ours else "posted", str(answer.get("html_url", "")))

    def _newer_head(self, client: httpx.Client, head: Head, theirs: Head | None) -> str | None:
        """From GitHub; or, if the token may not read pull requests, from the earlier comment."""
        response = _send(client, "GET", f"/repos/{self.repository}/pulls/{self.number}")
        with suppress(ValueError, KeyError, TypeError):
            present = str(response.json()["head"]["sha"])
            return None if present.startswith(head.commit) else present
        if not theirs or self.descends(head.commit, theirs.commit):
            return None
        later = self.descends(theirs.commit, head.commit) or theirs.date > head.date
        return theirs.commit if later else None

    def _own_comments(self, client: httpx.Client) -> Iterator[tuple[dict[str, Any], Head]]:
        marker = re.compile(rf"<!-- kernwatch:{re.escape(self.key)} ([0-9a-f]+) (\S+) -->")
        url = httpx.URL(f"/repos/{self.repository}/issues/{self.number}/comments?per_page=100")
        for _ in range(_MAX_PAGES):
            response = _send(client, "GET", url)
            for comment in self._json(response, list):
                found = marker.match(comment.get("body") or "")
                if found and _is_by_us(client, comment.get("user") or {}):
                    yield comment, Head(found[1], found[2])
            if "next" not in response.links:
                return
            url = response.url.join(response.links["next"]["url"])
            if (url.scheme, url.netloc) != (client.base_url.scheme, client.base_url.netloc):
                raise JobError(
                    f"The next page of comments is on another host, {url.host}, which is not "
                    "given the token. Set GITHUB_API_URL to the server's own address."
                )

    def _json(self, response: httpx.Response, kind: type) -> Any:
        with suppress(ValueError):
            if response.is_success and isinstance(answer := response.json(), kind):
                return answer
        fix = {
            401: "Give GITHUB_TOKEN a token that is still valid.",
            403: "Give the token the permission `pull-requests: write`.",
            404: "Check that this pull request exists, and that the token may see it.",
        }.get(response.status_code, "Check GITHUB_API_URL.")
        raise JobError(
            f"GitHub answered {response.status_code} for {self.repository}#{self.number} "
            f"({_message(response)}). {fix}"
        )


def _is_by_us(client: httpx.Client, author: dict[str, Any]) -> bool:
    """A person may have pasted the report. A workflow's token writes as a bot, and has no user."""
    if author.get("type") != "User":
        return True
    response = _send(client, "GET", "/user")
    with suppress(ValueError, KeyError, TypeError):
        return bool(response.json()["login"] == author.get("login"))
    return response.status_code != 403


def _send(client: httpx.Client, method: str, url: str | httpx.URL, **body: Any) -> httpx.Response:
    try:
        response = client.request(method, url, **body)
    except httpx.HTTPError as error:
        raise _RetryLater(f"Cannot reach GitHub at {client.base_url.host}: {error}.") from None
    status, headers = response.status_code, response.headers
    if status >= 500:
        raise _RetryLater(f"GitHub answered {status}.")
    if status in (403, 429):
        limited, reset = "GitHub's rate limit is reached.", headers.get("x-ratelimit-reset", "")
        if headers.get("retry-after", "").isdecimal():
            raise _RetryLater(limited, int(headers["retry-after"]))
        if headers.get("x-ratelimit-remaining") == "0" and reset.isdecimal():
            raise _RetryLater(limited, max(int(reset) - time(), 0) + 1)
        if status == 429 or "rate limit" in _message(response).lower():
            raise _RetryLater(limited, backoff=60)
    return response


def _message(response: httpx.Response) -> str:
    with suppress(ValueError, KeyError, TypeError):
        return str(response.json()["message"])[:200]
    return "not GitHub's JSON"
