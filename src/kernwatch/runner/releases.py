"""The releases of IREE, Triton and torch, each in a toolchain of its own."""

import re
import sys
import tempfile
import zipfile
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from typing import NamedTuple

from kernwatch.backends.content import is_from_a_tree
from kernwatch.backends.registry import backend_classes, get_backend
from kernwatch.backends.torch import ThroughTorch
from kernwatch.backends.triton.compiler import OLDEST_RELEASE
from kernwatch.errors import InputError, JobError, unknown
from kernwatch.model.run import Measurement, parse_date
from kernwatch.runner import toolchains, torch_builds
from kernwatch.runner.revision import IREE, TRITON
from kernwatch.runner.toolchains import OWN, Toolchain, without_tool_path
from kernwatch.secrecy import redact

TORCH = "torch"
NIGHTLY_TOOLCHAIN = "iree-nightly"
PACKAGES = _COMPILER, _RUNTIME = "iree-base-compiler", "iree-base-runtime"
NIGHTLY_LINKS = "https://iree.dev/pip-release-links.html"
# Wheels that are built to be reproducible carry a made-up day before this year.
_FIRST_YEAR = 2022


class Tool(NamedTuple):
    title: str
    package: str
    # The key of its version in a result's `toolchain`.
    key: str
    example: str
    # kernwatch's workers do not run on an older release.
    oldest: str = "0.0"


# By the name of their backend, which is also that of their project.
TOOLS = {
    IREE: Tool("IREE", _COMPILER, "iree-compiler", "3.9.0, or 3.10.0rc20251201 for a nightly"),
    TRITON: Tool("Triton", "triton", "triton", "3.5.1", OLDEST_RELEASE),
    TORCH: Tool("torch", "torch", "torch", "2.10.0", "2.9"),
}


class Release(NamedTuple):
    """Sorts in the order of history: a release comes after the nightlies that led to it."""

    major: int
    minor: int
    patch: int
    final: bool
    day: str
    tool: str

    def __str__(self) -> str:
        return f"{self.major}.{self.minor}.{self.patch}" + ("" if self.final else f"rc{self.day}")

    @property
    def title(self) -> str:
        return f"{TOOLS[self.tool].title} {self}"

    @property
    def toolchain_name(self) -> str:
        return f"{self.tool}-{self}"


def tool_of(backend: str) -> str | None:
    """Whose releases decide a backend's kernels. The BLAS libraries come with torch."""
    if backend in TOOLS:
        return backend
    is_known = backend in backend_classes()  # An imported result may name any.
    return TORCH if is_known and isinstance(get_backend(backend), ThroughTorch) else None


def named_tool(text: str) -> str | None:
    """As in `triton=3.4.0` and `triton-3.4.0`."""
    return next((tool for tool in TOOLS if re.match(rf"{tool}(-|==?)", text.strip())), None)


def read_release(text: str, tool: str = IREE) -> Release | None:
    """`3.9`, `v3.9.0`, `iree-3.9.0` and `iree=3.9` are all 3.9.0. Only IREE has nightlies."""
    form = rf"(?:{tool}(?:-|==?))?v?(\d{{1,4}})\.(\d{{1,4}})(?:\.(\d{{1,4}}))?(?:rc(\d{{8}}))?"
    parts = re.fullmatch(form, text.strip(), re.ASCII)
    if not parts or (parts[4] and tool != IREE):
        return None
    major, minor, patch = (int(part or 0) for part in parts.groups()[:3])
    return Release(major, minor, patch, not parts[4], parts[4] or "", tool)


def parse_release(text: str, tool: str = IREE) -> Release:
    if release := read_release(text, tool):
        return release
    about = TOOLS[tool]
    article = "an" if tool == IREE else "a"
    raise InputError(
        f"{text!r} is not {article} {about.title} release. Write it like {about.example}."
    )


def parse_releases(texts: Sequence[str], backends: Sequence[str]) -> list[Release]:
    """Of the tool that they name, else of the selected backends' one tool, else IREE's."""
    tools = set(filter(None, map(named_tool, texts)))
    if len(tools) > 1:
        raise InputError(f"These are releases of {' and '.join(sorted(tools))}. Give one tool's.")
    tools = tools or set(filter(None, map(tool_of, backends))) or {IREE}
    if len(tools) > 1 and IREE not in tools:
        raise InputError(
            f"Whose release is {texts[0]}? Write triton={texts[0]} or torch={texts[0]}."
        )
    return [parse_release(text, IREE if IREE in tools else min(tools)) for text in texts]


def _of_version(version: str, tool: str) -> Release | None:
    """torch's label, as in 2.10.0+cpu, names a kind of build. Any other names a commit."""
    is_kind = tool == TORCH and re.search(r"\+(cpu|cu\d+|rocm[\d.]+|xpu)$", version)
    return read_release(version.partition("+")[0] if is_kind else version, tool)


def release_of(versions: Mapping[str, str], backend: str = IREE) -> Release | None:
    """The release or nightly behind a result. A local build is none, whatever version it states."""
    if (tool := tool_of(backend)) is None or f"{TOOLS[tool].key}-files" in versions:
        return None
    release = _of_version(versions.get(TOOLS[tool].key, ""), tool)
    if release and versions.get("iree-compiler-channel") != "nightly":
        return release._replace(final=True, day="")
    return release


def possible_releases(result: Measurement) -> tuple[Release, Release] | None:
    """A nightly and its release, since IREE's releases have the version of their last nightly.

    For another tool, both are the release.
    """
    tool = tool_of(result.backend)
    stated = tool and _of_version(result.toolchain.get(TOOLS[tool].key, ""), tool)
    return (stated, stated._replace(final=True, day="")) if stated else None


def installed_toolchain(releases: Sequence[Release]) -> Toolchain | None:
    """That of the first of them that has one."""
    return next(filter(None, map(_existing_toolchain, releases)), None)


def tool_toolchain(
    tool: str, text: str, find_links: Sequence[str], say: Callable[[str], None]
) -> Toolchain:
    """`text` is a release, which is installed on first use, or a path, as `resolve` takes it."""
    if tool not in TOOLS:
        raise unknown("tool", tool, TOOLS)
    if toolchains.is_path(text):
        toolchain = toolchains.resolve(text, tool, say, find_links)
        return toolchain if toolchain.variables else without_tool_path(toolchain)
    if not (release := read_release(text, tool)):
        raise InputError(
            f"{tool}={text} names no release and no path. Write a release like "
            f"{TOOLS[tool].example}; write a path with a slash, like ./{text or 'build'}."
        )
    releases = Releases(find_links, say)
    try:
        return releases.toolchain(release)
    except JobError:
        releases.require_listed([release])
        raise


@dataclass(frozen=True)
class Releases:
    """The releases that pip can find: on its index, and at `find_links`."""

    find_links: Sequence[str]
    say: Callable[[str], None]

    def toolchain(self, release: Release) -> Toolchain:
        """Installed on first use."""
        require_supported(release)
        if _has_release(sys.path, release):
            return without_tool_path(OWN)
        if found := _existing_toolchain(release):
            return found
        name, requirements = release.toolchain_name, self._requirements(release)
        self.say(f"Installing {release.title} into the toolchain {name}, once.")
        made = toolchains.create(name, requirements, self.find_links)
        if release.tool == TORCH and not _existing_toolchain(release):
            kind = torch_builds.kind_in([toolchains.packages_of(made.python.parents[1])])
            toolchains.remove(name)
            raise torch_builds.no_build(str(release), f"pip installed a {kind} build")
        return without_tool_path(made)

    def _requirements(self, release: Release) -> list[str]:
        if release.tool == IREE:
            return [f"{_COMPILER}=={release}", toolchains.runtime_requirement(str(release))]
        # `==` would also take the version with any label, such as another GPU's or a commit's.
        if release.tool == TRITON:
            return [f"triton==={release}"]
        listed = toolchains.index_versions(TORCH, self.find_links, pre=False)
        if release not in (known := _in_order(listed, TORCH)):
            raise _not_listed(release, known)
        return [f"torch==={torch_builds.choose_build(str(release), listed)}"]

    def install_nightly(self) -> Release:
        """The newest, into `NIGHTLY_TOOLCHAIN`."""
        toolchains.create(NIGHTLY_TOOLCHAIN, PACKAGES, self.find_links)
        return self.newest_linked()

    def listed(self, tool: str = IREE, *, nightlies: bool) -> list[Release]:
        self.require_links(tool)
        package = TOOLS[tool].package
        return _in_order(toolchains.index_versions(package, self.find_links, pre=nightlies), tool)

    def require_links(self, tool: str = IREE) -> None:
        if self.find_links:
            self.newest_linked(tool)

    def newest_linked(self, tool: str = IREE) -> Release:
        package = TOOLS[tool].package
        if linked := _in_order(toolchains.linked_versions(package, self.find_links), tool):
            return linked[-1]
        links = redact(", ".join(self.find_links))
        raise JobError(f"pip finds no {package} at {links}. Check --find-links.")

    def require_listed(self, wanted: Sequence[Release]) -> list[Release]:
        """Returns all that pip lists of their tool. One that is installed need not be there."""
        known = self.listed(wanted[0].tool, nightlies=bool(self.find_links))
        for release in wanted:
            if release not in known and not (
                _has_release(sys.path, release) or _existing_toolchain(release)
            ):
                raise _not_listed(release, known)
        return known

    def between(self, first: Release, last: Release) -> list[Release]:
        """Both ends and what lies between them, with any nightlies at `find_links`."""
        if not self.find_links and (nightlies := [end for end in (first, last) if not end.final]):
            raise InputError(
                f"IREE {nightlies[0]} is a nightly, and the nightlies beside it are suspects too. "
                f"Give --find-links {NIGHTLY_LINKS}."
            )
        known = self.require_listed([first, last])
        return sorted({first, last, *(release for release in known if first < release < last)})

    def packed_on(self, release: Release) -> str | None:
        """The day on which its wheel was made, if the wheel says so."""
        with tempfile.TemporaryDirectory() as folder:
            arguments = "download", "--no-deps", f"--dest={folder}", self._requirements(release)[0]
            done = toolchains.run_pip(*arguments, links=self.find_links)
            toolchains.pip_output(done, f"pip could not download {release.title}")
            with zipfile.ZipFile(next(Path(folder).glob("*.whl"))) as wheel:
                year, month, day = max(entry.date_time[:3] for entry in wheel.infolist())
        return parse_date(f"{year}-{month:02}-{day:02}") if year >= _FIRST_YEAR else None


def require_supported(release: Release) -> None:
    tool = TOOLS[release.tool]
    if release < parse_release(tool.oldest, release.tool):
        raise InputError(f"kernwatch cannot use {release.title}. Give {tool.oldest} or later.")


def _not_listed(release: Release, known: Sequence[Release]) -> InputError:
    finals = ", ".join(str(one) for one in known if one.final)
    links = "" if release.final else f" For a nightly, give --find-links {NIGHTLY_LINKS}."
    return InputError(f"pip finds no {release.title}. It lists: {finals}.{links}")


def _in_order(versions: list[str], tool: str) -> list[Release]:
    return sorted({release for text in versions if (release := _of_version(text, tool))})


def _existing_toolchain(release: Release) -> Toolchain | None:
    """Its own, or the one that its backend got on first use."""
    usual = toolchains.find(release.tool)
    is_plain = usual and usual.requirements == tuple(get_backend(release.tool).requirements)
    for found in (toolchains.find(release.toolchain_name), usual if is_plain else None):
        # Only its own packages count: what it shares with kernwatch may be upgraded.
        if found and _has_release([toolchains.packages_of(found.python.parents[1])], release):
            return without_tool_path(toolchains.resolve(found.name))
    return None


def _has_release(path: list[str], release: Release) -> bool:
    """For IREE with a runtime that goes with it, and for torch as the installed kind of build."""
    if _installed(TOOLS[release.tool].package, release.tool, path) != release:
        return False
    if release.tool == IREE:
        runtime = _installed(_RUNTIME, IREE, path)
        return runtime is not None and runtime[:2] == release[:2]
    return release.tool != TORCH or torch_builds.kind_in(path) == torch_builds.kind_in(sys.path)


def _installed(package: str, tool: str, path: list[str]) -> Release | None:
    found = next(iter(metadata.distributions(name=package, path=path)), None)
    if not found or is_from_a_tree(found):
        return None
    # A build's bindings on PYTHONPATH have no metadata, and are what would be imported.
    module = package.replace("-base-", "/")
    first = next((Path(top, module) for top in path if Path(top, module).is_dir()), None)
    return _of_version(found.version, tool) if first == found.locate_file(module) else None
