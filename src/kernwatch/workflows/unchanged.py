"""`--changed-since`: a kernel is not timed if the base timed the same code on the same runtime."""

import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from kernwatch import git
from kernwatch.backends.registry import get_backend
from kernwatch.errors import InputError
from kernwatch.github import current_event
from kernwatch.history.code import nearest_baseline, stored_commit
from kernwatch.model.kernel import runtime_of
from kernwatch.model.metric import count_of
from kernwatch.model.run import Measurement, Revision
from kernwatch.ops import kernel_of
from kernwatch.runner.build.pool import Build
from kernwatch.runner.job import Job
from kernwatch.runner.revision import checkout_with
from kernwatch.runner.site import Machine
from kernwatch.store.database import Store
from kernwatch.workflows.context import Context

# For a backend's name, those of the machine that would time it; None if they are not known.
RuntimeVersions = Callable[[str], dict[str, str] | None]


def skip_unchanged(
    job: Job, machine: Machine, base: str, repo: Path | None, store: Store, context: Context
) -> Job:
    """The job, set to skip such kernels in what it has built and in what it builds later."""
    line = _base_line(store, job.revision, base, repo or context.settings.checkout)
    versions_of = partial(
        machine.site.runtime, target=machine.target, toolchains=machine.toolchains
    )

    def find_unchanged(build: Build) -> list[Measurement]:
        baseline = nearest_baseline(store, job.new_run(machine), line)
        if baseline is None:
            context.say(
                f"No baseline: neither {line[0][:12]} nor a known ancestor was measured on "
                f"{machine.device}, so every kernel is timed."
            )
            return []
        # In a branch's history, a failure that is skipped would read as fixed.
        results = [
            result
            for result in baseline.results
            if job.revision.pull_request or result.status in ("ok", "built")
        ]
        same = identical_entries(build, results, baseline.commit, versions_of)
        changed = sum(entry.status == "built" for entry in build.entries) - len(same)
        back = f" ({count_of(baseline.back, 'commit')} before {line[0][:12]})"
        context.say(
            f"Skipped {count_of(len(same), 'kernel')} as identical to {baseline.commit[:12]}"
            f"{back if baseline.back else ''}; {changed:,} left to time."
        )
        return same

    return replace(job, skipped=find_unchanged(job.build), find_skipped=find_unchanged)


def _base_line(store: Store, revision: Revision, base: str, repo: Path | None) -> list[str]:
    """The commit to compare the code with, and what git knows of its ancestors."""
    commit = revision.base_line[0] if revision.is_dirty else revision.commit
    if repo := checkout_with(commit, repo, current_event()):
        # A workflow's checkout has the base branch only under its remote's name.
        for name in (f"origin/{base}", base):
            if line := git.fork_line(repo, name, commit):
                return line
    try:
        return [stored_commit(store, revision.project, base)]
    except InputError as error:
        if re.fullmatch("[0-9a-f]{40,64}", base) and base.strip("0"):
            return revision.base_line or [base]
        fix = "A branch's name needs --repo DIR."
        if repo:
            fix = f"Nor has {repo} a history that joins it to {base}; fetch all of both."
        raise InputError(f"--changed-since: {error} {fix}") from error


def identical_entries(
    build: Build, base: Sequence[Measurement], commit: str, versions_of: RuntimeVersions
) -> list[Measurement]:
    """As results, which keep the status `built`. Of a kernel's `base` results the last counts."""
    before = {result.key: result for result in base}
    pairs = [
        (entry, old)
        for entry in build.entries
        if entry.status == "built" and (old := before.get(entry.key)) and _may_match(entry, old)
    ]
    backends = {entry.backend for entry, _ in pairs}
    runtimes = {name: versions_of(name) for name in backends}
    reason = f"not timed: its code and runtime are identical to those of {commit[:12]}"
    return [
        replace(
            entry,
            reason=reason,
            code_hash=old.code_hash,
            code_hash_kind=old.code_hash_kind,
            toolchain=versions | entry.toolchain,
        )
        for entry, old in pairs
        if (versions := runtimes[entry.backend]) is not None
        and runtime_of(versions | entry.toolchain) == runtime_of(old.toolchain)
    ]


def _may_match(entry: Measurement, old: Measurement) -> bool:
    """A library's code cannot be hashed, so its versions stand for it, if it has any."""
    if entry.code_hash:
        return entry.code_hash == old.code_hash
    if entry.artifact:  # A user's Python, whose code is known only once it runs.
        return False
    backend, problem = get_backend(entry.backend), kernel_of(entry).problem
    return bool(old.code_hash and old.toolchain) and backend.versions_prove_code(problem)
