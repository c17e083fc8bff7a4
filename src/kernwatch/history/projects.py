"""What a store has of each project, as the rules that place a new run need it."""

from kernwatch.history.runs import tracked
from kernwatch.runner.placing import KnownProject, Placer
from kernwatch.settings import Settings
from kernwatch.store.commits import read_parents
from kernwatch.store.database import Store
from kernwatch.store.git_log import read_described
from kernwatch.store.queries import read_runs


def load_placer(store: Store, settings: Settings) -> Placer:
    with store.read() as connection:
        runs = read_runs(connection)
        parents = {name: read_parents(connection, name) for name in runs["project"].unique()}
        described = read_described(connection)
    branches = tracked(runs)["branch"].to_dict()
    projects = {name: KnownProject(from_git={*own, *own.values()}) for name, own in parents.items()}
    for index, project, commit, source in runs[["project", "commit", "order_source"]].itertuples():
        projects[project].add(commit, branches.get(index))
        if source == "git":
            projects[project].from_git.add(commit)
    return Placer(projects, settings.project, settings.branch, described)
