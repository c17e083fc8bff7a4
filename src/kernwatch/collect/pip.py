"""Asking pip what it can find, and installing with it beside the user's torch."""

import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from importlib import metadata
from pathlib import Path
from urllib.parse import unquote

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name
from packaging.version import Version

from kernwatch.errors import JobError
from kernwatch.measure.environment import redact_output
from kernwatch.secrecy import redact

# The names under which torch's builds depend on Triton.
_TRITON = re.compile(r"(pytorch-)?triton(-rocm|-xpu)?")
_UNREAD_PAGE = re.compile(r"(?:Could not fetch URL|Skipping page) (.*?)(?: - skipping)?$", re.M)
# How an index says that it has no such package. torch's answers 403.
_NOT_ON_INDEX = re.compile(r": 40[34] Client Error")


def run(
    *arguments: str,
    links: Sequence[str],
    python: str = sys.executable,
    variables: Mapping[str, str] | None = None,
) -> subprocess.CompletedProcess[str]:
    command = [python, "-m", "pip", *arguments, "--no-input"]
    command += [f"--find-links={link}" for link in links]
    environment = {**os.environ, **(variables or {})}
    return subprocess.run(
        command, capture_output=True, text=True, errors="replace", env=environment
    )


def output_of(done: subprocess.CompletedProcess[str], failure: str) -> str:
    if done.returncode:
        lines = redact_output(done.stderr).splitlines()
        errors = [line for line in lines if not line.startswith("WARNING")]
        raise JobError("\n".join([f"{redact(failure)}:", *errors[-8:]]))
    return done.stdout


def versions(package: str, links: Sequence[str], *, pre: bool) -> list[str]:
    """On pip's indexes and at `links`. pip itself passes over a page that it cannot read."""
    done = run("index", "versions", "-vv", package, *["--pre"] * pre, links=links)
    for page in _UNREAD_PAGE.findall(done.stdout + done.stderr):
        if not _NOT_ON_INDEX.search(page):
            raise JobError(
                f"pip cannot read {redact(page).rstrip('.')}. Check the network and pip's "
                "settings. With PIP_NO_INDEX=1 it looks only at --find-links."
            )
    return _listed(output_of(done, f"pip lists no {package}"))


def linked_versions(package: str, links: Sequence[str], python: str = sys.executable) -> list[str]:
    """At `links` alone, each of which must answer."""
    for link in links:
        local = unquote(link.removeprefix("file://")) if link.startswith("file://") else link
        if "://" not in local and not Path(local).expanduser().exists():
            raise JobError(f"There is no file or folder {link}. Check --find-links.")
    arguments = "index", "versions", "-vv", "--pre", "--no-index", package
    # The variable overrules the links in pip's settings.
    done = run(*arguments, links=links, python=python, variables={"PIP_FIND_LINKS": os.devnull})
    if page := _UNREAD_PAGE.search(done.stdout + done.stderr):
        why = redact(page[1]).rstrip(".")
        raise JobError(f"pip cannot read {why}. Check --find-links and the network.")
    return _listed(done.stdout)


def _listed(output: str) -> list[str]:
    names = output.partition("Available versions:")[2].partition("\n")[0]
    return names.replace(",", " ").split()


def package_of(requirement: str) -> str:
    """Empty for a folder or a repository, whose name only a build tells."""
    if requirement.endswith(".whl") and "@" not in requirement:
        return canonicalize_name(requirement.rpartition("/")[2].partition("-")[0])
    with suppress(InvalidRequirement):
        return canonicalize_name(Requirement(requirement).name)
    return ""


def install(python: str, requirements: Sequence[str], links: Sequence[str], failure: str) -> None:
    """Into an environment that also sees kernwatch's packages."""

    def add(*arguments: str, variables: Mapping[str, str] | None = None) -> None:
        flags = "--upgrade", "--no-compile", "--quiet", *["--pre"] * bool(links)
        done = run("install", *flags, *arguments, links=links, python=python, variables=variables)
        output_of(done, failure)

    if links:  # pip would pass over a dead one, and take what its index has.
        linked_versions("pip", links, python)
    tritons = [text for text in requirements if _TRITON.fullmatch(package_of(text))]
    others = [text for text in requirements if text not in tritons]
    if "torch" in map(package_of, others):
        add(*others)
    elif others:
        with _own_torch() as (pin, folder):
            path = os.pathsep.join(filter(None, [folder, os.environ.get("PYTHONPATH")]))
            add(*others, pin, variables={"PYTHONPATH": path})
    # pip keeps what is there if the version is the same, although a wheel's content may differ,
    # and a Triton that is kernwatch's own changes with its torch.
    if forced := tritons + [text for text in others if text.endswith(".whl")]:
        add("--no-deps", "--force-reinstall", *forced)


@contextmanager
def _own_torch() -> Iterator[tuple[str, str]]:
    """A pin that keeps a build for another GPU out, and a folder for the front of pip's path.

    The folder describes the installed torch with all its requirements but Triton, which torch needs
    only for `torch.compile`.
    """
    torch = metadata.distribution("torch")
    version = Version(torch.version)
    needs = [text for text in torch.requires or () if not _TRITON.fullmatch(package_of(text))]
    lines = ["Metadata-Version: 2.1", "Name: torch", f"Version: {version}"]
    with tempfile.TemporaryDirectory(prefix="kernwatch-") as folder:
        (info := Path(folder, f"torch-{version}.dist-info")).mkdir()
        (info / "METADATA").write_text("\n".join(lines + [f"Requires-Dist: {n}" for n in needs]))
        # `==` would also take this version with another GPU's suffix.
        yield f"torch==={version}", folder
