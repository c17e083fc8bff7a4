"""A release's commit, and its place in history."""

import hashlib
from dataclasses import replace
from itertools import product

from kernwatch.errors import JobError, KernwatchError
from kernwatch.model.run import Revision
from kernwatch.runner.placing import Placer
from kernwatch.runner.releases import TOOLS, Release, Releases, parse_release
from kernwatch.runner.revision import IREE, RevisionFlags, of_commit, of_wheel

# How many minor and patch numbers `_earlier` counts through.
_MINORS, _PATCHES = 40, 10


def release_key(release: Release) -> str:
    """Stands for the SHA of a release whose compiler names none."""
    return hashlib.sha256(release.toolchain_name.encode()).hexdigest()[:40]


def release_revision(
    release: Release,
    versions: dict[str, str],
    flags: RevisionFlags,
    placer: Placer,
    releases: Releases,
) -> tuple[Revision, str]:
    """With where its commit came from, in words. `versions` are those of the release's compiler."""
    if release.tool == IREE:
        revision, source = _of_iree(release, versions, flags, placer, releases)
    else:
        revision, source = _of_label(release, flags, placer, releases)
    names = {str(release), f"v{release}", release.toolchain_name}
    if release.final and not release.patch:
        names.add(f"{release.major}.{release.minor}")
    tags = dict.fromkeys(sorted(names), revision.commit) | revision.git_tags
    return replace(revision, git_tags=tags), "from --commit" if flags.commit else source


def _of_iree(
    release: Release,
    versions: dict[str, str],
    flags: RevisionFlags,
    placer: Placer,
    releases: Releases,
) -> tuple[Revision, str]:
    if not (flags.commit or "iree-compiler-commit" in versions):
        raise JobError(f"IREE {release} names no commit. Give it alone, with --commit SHA.")
    revision, _ = of_wheel(flags, placer, versions)
    if revision.order_source == "measured" and not flags.date:
        if not (date := releases.packed_on(release)):
            raise JobError(
                f"IREE {release} names no date. Give --repo DIR, or --date with it alone."
            )
        revision = replace(revision, commit_date=date, order_source="wheel")
    return revision, f"from the IREE compiler {release}"


def _of_label(
    release: Release, flags: RevisionFlags, placer: Placer, releases: Releases
) -> tuple[Revision, str]:
    """The settings' project is not taken, since it may be any other."""
    project = placer.spelled_project(flags.project or release.tool)
    if flags.repo and not flags.commit:
        return of_commit(flags, placer, project, f"v{release}"), f"the tag v{release}"
    revision = of_commit(flags, placer, project, flags.commit or release_key(release))
    if not flags.commit:
        revision = replace(revision, ancestors=list(map(release_key, _earlier(release))))
    is_stored = placer.known(project).places_of(revision.commit)
    if revision.order_source == "measured" and not (flags.date or is_stored):
        try:
            if date := releases.packed_on(release):
                revision = replace(revision, commit_date=date, order_source="wheel")
        except KernwatchError:
            releases.say(f"pip cannot download {release.title} for its date, so it is dated today.")
    return revision, f"which stands for {release.title}"


def _earlier(release: Release) -> list[Release]:
    """Every number below the release's, the nearest first, whether or not it was ever released.

    As ancestors they order the releases with no need for dates. Those that pip lists would not do:
    the list changes, and the store keeps the first parent that it is given.
    """
    oldest = parse_release(TOOLS[release.tool].oldest, release.tool)
    numbers = product(range(oldest.major, release.major + 1), range(_MINORS), range(_PATCHES))
    every = (Release(*number, True, "", release.tool) for number in numbers)
    return sorted((one for one in every if oldest <= one < release), reverse=True)
