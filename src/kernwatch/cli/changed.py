"""`collect --changed-since`"""

import re
from pathlib import Path
from typing import TYPE_CHECKING

from kernwatch.cli.output import say
from kernwatch.collect import checkout
from kernwatch.collect.build import Build
from kernwatch.collect.identical import RuntimeVersions, identical_entries
from kernwatch.collect.revision import checkout_with
from kernwatch.errors import InputError
from kernwatch.formats.github_event import current_event
from kernwatch.model.run import Measurement, Revision, Run
from kernwatch.model.units import count_of

if TYPE_CHECKING:
    from kernwatch.store.database import Store


def base_line(store: "Store", revision: Revision, base: str, repo: Path | None) -> list[str]:
    """The commit to hold the code against, and what git knows of its ancestors."""
    from kernwatch.query.pull_requests import stored_commit

    if repo := checkout_with(revision.commit, repo, current_event()):
        # A workflow's checkout has the base branch only under its remote's name.
        for name in (f"origin/{base}", base):
            if line := checkout.fork_line(repo, name, revision.commit):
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
    from kernwatch.query.pull_requests import nearest_baseline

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
