"""Links to the dashboard and to commits, and commands that run a kernel again."""

import os
import re
import shlex
from collections.abc import Iterable, Mapping
from urllib.parse import parse_qs, quote, urlencode, urlsplit

import pandas as pd

from kernwatch.history.as_of import AS_OF, AsOf
from kernwatch.model.alert import Alert
from kernwatch.model.kernel import DEFAULT_VARIANT, KernelKey
from kernwatch.model.metric import TIME
from kernwatch.model.problem import MODEL
from kernwatch.settings import Settings

_NO_DASHBOARD = "none"
Parameters = Mapping[str, str | Iterable[str] | None]


def page_path(page: str, parameters: Parameters) -> str:
    """Such as `compare?base=…&head=…`. Empty parameters are left out; lists are repeated."""
    query = urlencode({key: value for key, value in parameters.items() if value}, doseq=True)
    return f"{page}?{query}" if query else page


def page_url(page: str, parameters: Parameters, *, settings: Settings) -> str:
    """Empty where the settings say that there is no dashboard."""
    base = settings.base_url
    return "" if base == _NO_DASHBOARD else f"{base}/{page_path(page, parameters)}"


def alert_url(alert: Alert, as_of: AsOf | None = None, *, settings: Settings) -> str:
    """With no `as_of`, it shows the alert as it is when it is opened."""
    return page_url("alerts", {"id": alert.id, **pinned(as_of)}, settings=settings)


def pinned(as_of: AsOf | None) -> dict[str, str]:
    """As a link's parameters."""
    return {AS_OF: str(as_of)} if as_of else {}


def narrowed(url: str, parameters: Parameters) -> str:
    """A page's link with these parameters in place of its own of the same names."""
    page, _, query = url.partition("?")
    return page_path(page, {**parse_qs(query), **parameters})


def reproduce_command(
    problem: str, backend: str, variant: str, *, on_cpu: bool = False, file: str | None = None
) -> str:
    """It stores into a scratch file, so that trying a kernel adds nothing to the history.

    `file` is the kernel file that the problem is from.
    """
    kernel = KernelKey(problem, backend, variant)
    return _command("collect", kernel, file, "--device", "cpu" if on_cpu else "gpu")


def collect_workload(name: str) -> str:
    return shlex.join(["kernwatch", "collect", "--workload", name])


def reproduce_alert(kernels: pd.DataFrame) -> str | None:
    """The command that runs the worst of an alert's kernels again."""
    if kernels.empty:
        return None
    row = kernels.iloc[0]
    if row.op == MODEL and not row.record.file:  # An imported named time has no code.
        return None
    kernel, file = KernelKey(row.problem, row.backend, row.variant), row.record.file
    # A run that only builds has its target as its device.
    if pd.isna(row.clock) and re.fullmatch(r"cpu|gfx\w+|sm_\d+", row.device):
        return _command("build", kernel, file, "--target", row.device)
    return reproduce_command(*kernel, on_cpu=row.on_cpu, file=file)


def follow_ups(alert: Alert, kernels: pd.DataFrame, runs: pd.DataFrame) -> dict[str, str]:
    """The commands that take an alert further, each under its purpose. `runs` include its own."""
    if alert.kind == "stale" or (runs.loc[runs["run"] == alert.run, "kind"] == "imported").any():
        return {}
    commands, of_time = {}, alert.metric == TIME.name and not alert.found_in
    if alert.metric != TIME.name:
        words = ["kernwatch", "compare", alert.base_run, alert.run, "--metric", alert.metric]
        commands["To see every kernel"] = shlex.join(words)
    if alert.found_in:
        words = ["kernwatch", "compare", alert.base_run, alert.run, "--workload", alert.found_in]
        commands["To see every kernel"] = shlex.join([*words, "--all"])
    if alert.ratio and of_time:
        commands["To prove it on the card"] = f"kernwatch confirm {alert.id}"
    if alert.blames_commits and of_time and not (alert.bisected and alert.suspect_count == 1):
        worse = kernels["worse_code"].dropna()
        statistic = f" --codegen {worse.iloc[0]}" if len(worse) else ""
        commands["To find its commit"] = f"kernwatch bisect --alert {alert.id}{statistic}"
    if alert.cause == "code":
        commands["To report it"] = f"kernwatch diff {alert.id} --bundle {alert.id}.zip"
    return commands


def _command(name: str, kernel: KernelKey, file: str | None, *where: str) -> str:
    words = ["kernwatch", name, *(["--kernels", file] if file else [])]
    words += ["--problem", kernel.problem, "--backend", kernel.backend]
    if kernel.variant != DEFAULT_VARIANT or file:  # A file's other variants would run too.
        words += ["--variant", kernel.variant]
    return shlex.join([*words, *where, "--db", "scratch.duckdb"])


# A project may go by its repository's name, with or without the owner.
_KNOWN = {
    name: f"https://github.com/{repository}"
    for repository in ("iree-org/iree", "triton-lang/triton", "iree-org/wave")
    for name in (repository, repository.partition("/")[2])
}


def repository_url(project: str, repository: str = "") -> str:
    """`repository` is the one that runs have stored. Empty if none is known."""
    home = os.environ.get("KERNWATCH_SOURCE_URL") or repository or _KNOWN.get(project.lower(), "")
    is_web = home.startswith(("https://", "http://"))
    return re.sub(r"(?<=://)[^/]*@", "", home).rstrip("/") if is_web else ""


def is_gitlab(home: str) -> bool:
    return "gitlab" in urlsplit(home).netloc


def pull_request_url(project: str, number: int | None, repository: str = "") -> str | None:
    """On GitHub and Gitea, the issue with a pull request's number leads to it."""
    if not (number and (home := repository_url(project, repository))):
        return None
    path = "pull" if "github" in urlsplit(home).netloc else "issues"
    return f"{home}/{'-/merge_requests' if is_gitlab(home) else path}/{number}"


def source_url(
    project: str, commit: str, base: str | None = None, repository: str = ""
) -> str | None:
    """Of a commit, or of the range from `base`. GitHub, GitLab and Gitea take the same paths."""
    if not (home := repository_url(project, repository)):
        return None
    commit, base = quote(commit, safe=""), base and quote(base, safe="")
    path = f"compare/{base}...{commit}" if base and base != commit else f"commit/{commit}"
    return f"{home}/{path}"
