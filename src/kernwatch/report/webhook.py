"""Posting to a webhook. Its address is a secret, so no error holds any part of it."""

import logging
import re
import time
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime
from email.utils import parsedate_to_datetime
from typing import Any, NamedTuple
from urllib.parse import urlsplit

import httpx

from kernwatch import secrecy
from kernwatch.errors import InputError, JobError
from kernwatch.model.hashing import digest

TIMEOUT_SECONDS = 15.0
LONGEST_WAIT_SECONDS = 60.0
# Before the second and the third try. Slack takes one message a second.
_PAUSES = (1.0, 3.0)
_SLACK_HOSTS = ("hooks.slack.com", "hooks.slack-gov.com")
_SLACK_PATH = re.compile(r"/services/T\w+/B\w+/")
_WORKFLOW_PATH = re.compile(r"/(triggers|workflows)/[TE][A-Z0-9]+/")

logging.getLogger("httpx").setLevel(logging.WARNING)  # It logs each request's address.


class _Failure(NamedTuple):
    reason: str
    # The least wait before another try; None if one would not help, or might post twice.
    wait: float | None = None


@dataclass(frozen=True)
class Webhook:
    url: str = field(repr=False)

    def __post_init__(self) -> None:
        secrecy.hide(self.url)
        with suppress(ValueError, httpx.InvalidURL):
            parts = urlsplit(self.url)
            secrecy.hide(parts.path)
            secrecy.hide(parts.query)
            host = httpx.URL(self.url).raw_host.decode().encode("idna")
            if parts.scheme in ("http", "https") and host and parts.port != 0:
                return
        raise InputError("The webhook is not an http or https address. Copy it again, whole.")

    @property
    def channel(self) -> str:
        return digest("webhook", self.url)

    @property
    def is_slack(self) -> bool:
        """An incoming webhook, or a relay to one."""
        parts = urlsplit(self.url)
        own = parts.hostname in _SLACK_HOSTS and parts.path.startswith("/services/")
        return own or bool(_SLACK_PATH.search(parts.path))

    @property
    def is_slack_workflow(self) -> bool:
        """The trigger of a workflow from Slack's Workflow Builder, or a relay to one."""
        return bool(_WORKFLOW_PATH.search(urlsplit(self.url).path))

    def post(self, message: dict[str, Any]) -> None:
        pauses = iter(_PAUSES)
        while failure := self._try(message):
            pause = next(pauses, None)
            if pause is None or failure.wait is None:
                raise JobError(secrecy.redact(failure.reason))
            time.sleep(max(pause, failure.wait))

    def _try(self, message: dict[str, Any]) -> _Failure | None:
        try:
            with httpx.stream("POST", self.url, json=message, timeout=TIMEOUT_SECONDS) as response:
                return None if response.is_success else _refusal(response)
        except (httpx.ConnectError, httpx.ConnectTimeout, httpx.ProxyError) as error:
            return _Failure(f"Cannot reach the webhook: {error}. Check its address.", wait=0)
        except httpx.TimeoutException:
            return _Failure(f"The webhook did not answer within {TIMEOUT_SECONDS:g} s.")
        except httpx.HTTPError as error:  # Its text may quote what was sent.
            return _Failure(f"The webhook gave no proper answer ({type(error).__name__}).")


def _refusal(response: httpx.Response) -> _Failure:
    status = response.status_code
    answered = f"The webhook answered {status}{_error_code(response)}"
    if 300 <= status < 400:
        return _Failure(f"{answered}, a redirect, which is not followed. Give the final address.")
    if status < 500 and status not in (408, 429):
        return _Failure(f"{answered}. Check that it still exists, and that --style fits it.")
    wait = _retry_after(response.headers.get("retry-after", ""))
    if wait > LONGEST_WAIT_SECONDS:
        return _Failure(f"{answered}, and asks for a pause of {wait:,.0f} s.")
    return _Failure(f"{answered}.", wait)


def _error_code(response: httpx.Response) -> str:
    """Slack answers with a word such as `no_service`. Other servers' pages may quote the path."""
    with suppress(httpx.HTTPError):
        start = next(response.iter_raw(), b"").strip()
        if re.fullmatch(rb"[a-z_]{1,60}", start) and start.decode() not in str(response.url):
            return f" ({start.decode()})"
    return ""


def _retry_after(header: str) -> float:
    """It holds seconds or a date."""
    if re.fullmatch(r"\d{1,9}(\.\d+)?", header):
        return float(header)
    try:
        return (parsedate_to_datetime(header) - datetime.now(UTC)).total_seconds()
    except (ValueError, TypeError):
        return 0
