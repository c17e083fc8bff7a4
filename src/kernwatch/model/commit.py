"""What git says of a commit, and the web address of its repository."""

import re
from dataclasses import dataclass

# A run describes this many of its nearest commits even if the store has them, since it may be
# imported into one that does not.
REPEATED = 100
MAX_TEXT = 200

_REMOTE = re.compile(
    r"""(?: (?P<scheme>https?|ssh|git|git\+ssh):// (?:[^/]*@)? (?P<host>[\w.-]+) (?P<port>:\d+)? /
          | (?:[^/:]*@)? (?P<scp_host>[\w.-]+) :/? )
        (?P<path>[\w.~-]+(?:/[\w.~-]+)+) /? (?:[?\#].*)?""",
    re.VERBOSE | re.ASCII,
)
# With their other names for ssh, such as the alias `github.com-work`.
_PUBLIC_HOST = re.compile(r"(?:www\.|ssh\.|altssh\.)?((?:github|gitlab)\.com)(?:[-_][\w-]+)?")
# Their pages have other paths than those of GitHub, GitLab and Gitea.
_OTHER_HOST = re.compile(r"bitbucket|azure\.com$|visualstudio\.com$|googlesource\.com$")


@dataclass(frozen=True)
class Commit:
    commit: str
    subject: str = ""
    author: str = ""
    pull_request: int | None = None
    # How many commits its line of first parents has. A shallow clone cannot say.
    depth: int | None = None

    def __post_init__(self) -> None:
        """It may come from any run file."""
        if not re.fullmatch("[0-9a-f]{4,64}", self.commit):
            raise ValueError(f"{self.commit[:80]!r} is not a commit SHA")
        if not all(0 <= (number or 0) < 2**31 for number in (self.pull_request, self.depth)):
            raise ValueError("a commit's pull_request or depth is out of range")


def web_address(remote: str) -> str | None:
    """Of a git remote, without any login. None for a folder, or a host with no known pages."""
    if not (found := _REMOTE.fullmatch(remote.strip())) or len(remote) > 1_000:
        return None
    host, is_web = (found["host"] or found["scp_host"]).lower(), "http" in (found["scheme"] or "")
    path = found["path"].removesuffix(".git")
    if public := _PUBLIC_HOST.fullmatch(host):
        return f"https://{public[1]}/{path}"
    if _OTHER_HOST.search(host) or not (is_web or "." in host):
        return None
    start = f"{found['scheme']}://{host}{found['port'] or ''}" if is_web else f"https://{host}"
    return f"{start}/{path}"
