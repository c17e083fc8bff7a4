"""`collect --changed-since`"""

import re
from pathlib import Path
from typing import TYPE_CHECKING

from kernwatch import git
from kernwatch.cli.output import say
from kernwatch.errors import InputError
from kernwatch.github import current_event
from kernwatch.model.metric import count_of
from kernwatch.model.run import Measurement, Revision, Run
from kernwatch.runner.build.pool import Build
from kernwatch.runner.revision import checkout_with
from kernwatch.runner.site import RuntimeVersions, identical_entries

if TYPE_CHECKING:
    from kernwatch.store.database import Store


def base_line(store: "Store", revision: Revision, base: str, repo: Path | None) -> list[str]:
    """The commit to hold the code against, and what git knows of its ancestors."""
    from kernwatch.history.code import stored_commit

    if repo := checkout_with(revision.commit, repo, current_event()):
        # A workflow's checkout has the base branch only under its remote's name.
        for name in (f"origin/{base}", base):
            if line := git.fork_line(repo, name, revision.commit):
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


def unchanged(
    store: "Store", run: Run, build: Build, line: list[str], versions_of: RuntimeVersions
) -> list[Measurement]:
    from kernwatch.history.code import nearest_baseline

    baseline = nearest_baseline(store, run, line)
    if baseline is None:
        say(
            f"No baseline: neither {line[0][:12]} nor a known ancestor was measured on "
            f"{run.device}, so every kernel is timed."
        )
        return []
    # In a branch's history, a failure that is skipped would read as mended.
    results = [
        result
        for result in baseline.results
        if run.revision.pull_request or result.status in ("ok", "built")
    ]
    same = identical_entries(build, results, baseline.commit, versions_of)
    changed = sum(entry.status == "built" for entry in build.entries) - len(same)
    back = f" ({count_of(baseline.back, 'commit')} before {line[0][:12]})" * bool(baseline.back)
    say(
        f"Skipped {count_of(len(same), 'kernel')} as identical to {baseline.commit[:12]}{back}; "
        f"{changed:,} left to time."
    )
    return same
