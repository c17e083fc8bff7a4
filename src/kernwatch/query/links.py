"""Links into the dashboard, and commands that run a kernel again."""

import shlex
from collections.abc import Iterable, Mapping
from urllib.parse import parse_qs, urlencode

from kernwatch.model.kernel import DEFAULT_VARIANT
from kernwatch.settings import load_settings

_NO_DASHBOARD = "none"
Parameters = Mapping[str, str | Iterable[str] | None]


def page_path(page: str, parameters: Parameters) -> str:
    """Such as `compare?base=…&head=…`. Empty parameters are left out; lists are repeated."""
    query = urlencode({key: value for key, value in parameters.items() if value}, doseq=True)
    return f"{page}?{query}" if query else page


def page_url(page: str, parameters: Parameters) -> str:
    """Empty where the settings say that there is no dashboard."""
    base = load_settings().base_url
    return "" if base == _NO_DASHBOARD else f"{base}/{page_path(page, parameters)}"


def narrowed(url: str, parameters: Parameters) -> str:
    """A page's link with these parameters in place of its own of the same names."""
    page, _, query = url.partition("?")
    return page_path(page, {**parse_qs(query), **parameters})


def reproduce_command(problem: str, backend: str, variant: str, *, on_cpu: bool = False) -> str:
    """It stores into a scratch file, so that trying a kernel adds nothing to the history."""
    return _command("collect", problem, backend, variant, "--device", "cpu" if on_cpu else "gpu")


def build_command(problem: str, backend: str, variant: str, target: str) -> str:
    return _command("build", problem, backend, variant, "--target", target)


def _command(name: str, problem: str, backend: str, variant: str, *where: str) -> str:
    words = ["kernwatch", name, "--problem", problem, "--backend", backend]
    if variant != DEFAULT_VARIANT:
        words += ["--variant", variant]
    return shlex.join([*words, *where, "--db", "scratch.duckdb"])
