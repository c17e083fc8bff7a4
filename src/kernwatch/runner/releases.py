"""IREE's releases and nightlies, each in a toolchain of its own."""

import re
import sys
import tempfile
import zipfile
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from importlib import metadata
from pathlib import Path
from typing import NamedTuple

from kernwatch.errors import InputError, JobError
from kernwatch.model.run import Measurement, Revision, parse_date
from kernwatch.runner import toolchains
from kernwatch.runner.placing import Placer
from kernwatch.runner.revision import RevisionFlags, of_wheel
from kernwatch.runner.toolchains import OWN, Toolchain
from kernwatch.secrecy import redact

BACKEND, NIGHTLY_TOOLCHAIN = "iree", "iree-nightly"
PACKAGES = _COMPILER, _RUNTIME = "iree-base-compiler", "iree-base-runtime"
NIGHTLY_LINKS = "https://iree.dev/pip-release-links.html"
# Wheels that are built to be reproducible carry a made-up day before this year.
_FIRST_YEAR = 2022


class Release(NamedTuple):
    """Sorts in the order of history: a release comes after the nightlies that led to it."""

    major: int
    minor: int
    patch: int
    final: bool
    day: str

    def __str__(self) -> str:
        return f"{self.major}.{self.minor}.{self.patch}" + ("" if self.final else f"rc{self.day}")

    @property
    def toolchain_name(self) -> str:
        return f"iree-{self}"


def read_release(text: str) -> Release | None:
    """`3.9`, `v3.9.0` and `iree-3.9.0` are all 3.9.0."""
    form = r"(?:iree-|v)?(\d{1,4})\.(\d{1,4})(?:\.(\d{1,4}))?(?:rc(\d{8}))?"
    if not (parts := re.fullmatch(form, text.strip(), re.ASCII)):
        return None
    return Release(int(parts[1]), int(parts[2]), int(parts[3] or 0), not parts[4], parts[4] or "")


def release_of(versions: Mapping[str, str]) -> Release | None:
    """The release or nightly that built a result, from its `toolchain`."""
    release = read_release(versions.get("iree-compiler", ""))
    if release and versions.get("iree-compiler-channel") != "nightly":
        return release._replace(final=True, day="")
    return release


def possible_releases(result: Measurement) -> tuple[Release, Release] | None:
    """A nightly and its release, since a release's compiler has the version of its last nightly."""
    nightly = read_release(result.toolchain.get("iree-compiler", ""))
    if nightly is None or result.backend != BACKEND:
        return None
    return nightly, nightly._replace(final=True, day="")


def installed_toolchain(releases: Sequence[Release]) -> Toolchain | None:
    """That of the first of them that has one."""
    names = (release.toolchain_name for release in releases)
    return next((toolchains.resolve(name) for name in names if toolchains.find(name)), None)


def parse_release(text: str) -> Release:
    if release := read_release(text):
        return release
    raise InputError(
        f"{text!r} is not an IREE release. Write it like 3.9.0, or 3.10.0rc20251201 for a nightly."
    )


@dataclass(frozen=True)
class Releases:
    """The releases that pip can find: on its index, and at `find_links`."""

    find_links: Sequence[str]
    say: Callable[[str], None]

    def toolchain(self, release: Release) -> Toolchain:
        """Installed on first use."""
        if _has_release(sys.path, release):
            return OWN
        name = release.toolchain_name
        found = toolchains.find(name)
        # Only its own packages count: what it shares with kernwatch may be upgraded.
        if not (found and _has_release([toolchains.packages_of(found.python.parents[1])], release)):
            self.say(f"Installing IREE {release} into the toolchain {name}, once.")
            # A patch release of the compiler may come without a runtime of its number.
            runtime = f"{_RUNTIME}=={release.major}.{release.minor}.*,<={release}"
            toolchains.create(name, [f"{_COMPILER}=={release}", runtime], self.find_links)
        return toolchains.resolve(name)

    def install_nightly(self) -> Release:
        """The newest, into `NIGHTLY_TOOLCHAIN`."""
        toolchains.create(NIGHTLY_TOOLCHAIN, PACKAGES, self.find_links)
        return self.newest_linked()

    def listed(self, *, nightlies: bool) -> list[Release]:
        self.require_links()
        return _in_order(toolchains.index_versions(_COMPILER, self.find_links, pre=nightlies))

    def require_links(self) -> None:
        if self.find_links:
            self.newest_linked()

    def newest_linked(self) -> Release:
        if linked := _in_order(toolchains.linked_versions(_COMPILER, self.find_links)):
            return linked[-1]
        links = redact(", ".join(self.find_links))
        raise JobError(f"pip finds no {_COMPILER} at {links}. Check --find-links.")

    def between(self, first: Release, last: Release) -> list[Release]:
        """Both ends and what lies between them, with any nightlies at `find_links`."""
        if not self.find_links and (nightlies := [end for end in (first, last) if not end.final]):
            raise InputError(
                f"IREE {nightlies[0]} is a nightly, and the nightlies beside it are suspects too. "
                f"Give --find-links {NIGHTLY_LINKS}."
            )
        known = self.listed(nightlies=bool(self.find_links))
        for end in (first, last):
            if end not in known and not (
                _has_release(sys.path, end) or toolchains.find(end.toolchain_name)
            ):
                finals = ", ".join(str(release) for release in known if release.final)
                raise InputError(f"pip finds no IREE {end}. It lists: {finals}.")
        return sorted({first, last, *(release for release in known if first < release < last)})

    def revision(
        self, release: Release, versions: dict[str, str], flags: RevisionFlags, placer: Placer
    ) -> tuple[Revision, str]:
        """The commit that the compiler was built from, and its place in history."""
        if not (flags.commit or "iree-compiler-commit" in versions):
            raise JobError(f"IREE {release} names no commit. Give it alone, with --commit SHA.")
        revision, _ = of_wheel(flags, placer, versions)
        if revision.order_source == "measured" and not flags.date:
            revision = replace(revision, commit_date=self._packed_on(release), order_source="wheel")
        return revision, "from --commit" if flags.commit else f"from the IREE compiler {release}"

    def _packed_on(self, release: Release) -> str:
        """For a release with no date in its version: the day on which its wheel was made."""
        with tempfile.TemporaryDirectory() as folder:
            arguments = "download", "--no-deps", f"--dest={folder}", f"{_COMPILER}=={release}"
            done = toolchains.run_pip(*arguments, links=self.find_links)
            toolchains.pip_output(done, f"pip could not download IREE {release}")
            with zipfile.ZipFile(next(Path(folder).glob("*.whl"))) as wheel:
                year, month, day = max(entry.date_time[:3] for entry in wheel.infolist())
        if year < _FIRST_YEAR:
            raise JobError(
                f"IREE {release} names no date. Give --repo DIR, or --date with it alone."
            )
        return parse_date(f"{year}-{month:02}-{day:02}")


def _in_order(versions: list[str]) -> list[Release]:
    return sorted(release for text in versions if (release := read_release(text)))


def _has_release(path: list[str], release: Release) -> bool:
    """Whether these folders have the release's compiler, and a runtime that goes with it."""
    compiler, runtime = _installed(_COMPILER, path), _installed(_RUNTIME, path)
    return compiler == release and runtime is not None and runtime[:2] == release[:2]


def _installed(name: str, path: list[str]) -> Release | None:
    found = next(iter(metadata.distributions(name=name, path=path)), None)
    return read_release(found.version) if found else None
