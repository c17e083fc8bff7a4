"""Tokens, passwords and webhook addresses, which must reach no log, error, run file or page."""

import os
import re

HIDDEN = "***"
# Shorter values, such as the "1" of a switch, would be struck out of ordinary text.
_SHORTEST = 8
_SECRET_NAME = re.compile(
    r"(^|_)(TOKEN|SECRET|PASSWORD|PASSWD|WEBHOOK|(ACCESS|API|PRIVATE|ACCOUNT)_?KEY)(_|$)",
    re.IGNORECASE,
)
_IN_ADDRESS = re.compile(
    r"""(?<=://)[^/\s]+(?=@)
      | (?<=hooks\.slack\.com/)[\w/-]+
      | (?P<key>[?&][\w-]{0,40}(token|secret|password|key|sig|signature|credential)=)[^&\s'"]+""",
    re.IGNORECASE | re.VERBOSE,
)
_named: set[str] = set()


def hide(secret: str) -> None:
    """For a secret that came from a flag or a file. Those in the environment are known by name."""
    _named.add(secret)


def redact(text: str) -> str:
    given = (value for name, value in os.environ.items() if _SECRET_NAME.search(name))
    for secret in sorted({value.strip() for value in (*_named, *given)}, key=len, reverse=True):
        if len(secret) >= _SHORTEST:
            text = text.replace(secret, HIDDEN)
    return _IN_ADDRESS.sub(lambda match: (match["key"] or "") + HIDDEN, text)


def public_environment() -> dict[str, str]:
    """For workers, whose output is stored: a compiler that crashes may print its environment."""
    return {name: value for name, value in os.environ.items() if not _SECRET_NAME.search(name)}
