"""Tokens, passwords and webhook addresses, which must reach no log, error, run file or page."""

import json
import os
import re
from collections.abc import Mapping

HIDDEN = "***"
# Shorter values, such as the "1" of a switch, would be masked in ordinary text.
_SHORTEST = 8
_SECRET_NAME = re.compile(
    r"(TOKEN|SECRET|PASSWORD|PASSWD|PASSPHRASE|WEBHOOK|(ACCESS|API|PRIVATE|ACCOUNT)_?KEY)(_|$)"
    r"|_(KEY|PAT|PASS|PWD|CREDENTIALS?|CONNECTION_STRING)$",
    re.IGNORECASE,
)
_IN_ADDRESS = re.compile(
    r"""(?<=://)[^/\s]+(?=@)
      | (?<=hooks\.slack\.com/)[\w/-]+
      | (?P<key>[?&][\w-]{0,40}(token|secret|password|key|sig|signature|credential)=)[^&\s'"]+""",
    re.IGNORECASE | re.VERBOSE,
)
_named: set[str] = set()
_variables: dict[str, str] = {}


def is_secret(name: str) -> bool:
    """Whether a variable's name marks it as one. A secret may have any other name too."""
    return bool(_SECRET_NAME.search(name))


def hide(secret: str) -> None:
    """For a secret that came from a flag or a file."""
    _named.add(secret)


def hide_variables(variables: Mapping[str, str]) -> None:
    _variables.update(variables)


def redact(text: str, variables: Mapping[str, str] | None = None) -> str:
    """`variables` are hidden too, whatever their names: those of the process that wrote `text`."""
    by_name = {name: value for name, value in os.environ.items() if is_secret(name)}
    variables = {**_variables, **(variables or {})}
    secrets = {
        form
        for value in (*_named, *by_name.values(), *variables.values())
        for form in _forms(value)
    }
    for secret in sorted(secrets, key=len, reverse=True):
        if len(secret) >= _SHORTEST:
            text = text.replace(secret, HIDDEN)
    for name, value in variables.items():
        if 0 < len(value) < _SHORTEST and name in text:
            # A short value is known by its place, as `env` or Python prints it.
            place = rf"""(?<!\w)({re.escape(name)}['"]?[=:,]? ?b?['"]?){re.escape(value)}"""
            text = re.sub(place, rf"\1{HIDDEN}", text)
    return _IN_ADDRESS.sub(lambda match: (match["key"] or "") + HIDDEN, text)


def _forms(value: str) -> set[str]:
    """As it is, line by line, and as Python and JSON quote it."""
    value = value.strip()
    return {value, *value.splitlines(), repr(value)[1:-1], json.dumps(value)[1:-1]}
