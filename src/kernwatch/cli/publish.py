"""`kernwatch publish`"""

from contextlib import suppress
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from kernwatch.cli.options import Names, Reading
from kernwatch.cli.output import say
from kernwatch.errors import InputError, JobError, unknown
from kernwatch.model.metric import count_of, format_bytes

if TYPE_CHECKING:
    import pandas as pd

    from kernwatch.formats.published import Destination
    from kernwatch.store.database import Store


def publish(
    url: Annotated[
        str, Argument(metavar="URL", help="A folder, s3://BUCKET/PATH or gs://BUCKET/PATH.")
    ],
    reading: Reading,
    commit: Annotated[
        str | None, Option(metavar="SHA", help="Every run of this commit, or of latest~N.")
    ] = None,
    run: Annotated[
        Names, Option(metavar="ID", help="These runs. [default: the one that ended last]")
    ] = None,
) -> None:
    """Upload a run with its CSVs, rooflines and HTML report. `kernwatch import URL` fetches it.

    The files go into DATE.sha_SHA.timestamp_EPOCH/. Runs whose upload to this URL failed earlier
    are sent too.
    """
    from kernwatch.formats.published import Destination
    from kernwatch.history.runs import list_runs

    Destination(url)
    if commit is not None and run:
        raise InputError("Give --commit or --run, not both.")
    store, scope = reading.open()
    publish_runs(store, url, _chosen(list_runs(store, scope), commit, run or []))


def require_publishable(url: str) -> None:
    """Asked before a long job. It needs no network."""
    from kernwatch.formats.published import Destination

    Destination(url).require_writable()


def note_unsent(store: "Store", url: str, run: str) -> None:
    from kernwatch.formats.published import Destination
    from kernwatch.workflows.publish import Unsent

    Unsent(store, Destination(url).key).add([run])


def publish_runs(store: "Store", url: str, run_ids: list[str]) -> None:
    """These runs, and then those that did not reach this URL before. A shard's id names its run."""
    from kernwatch.formats.published import Destination
    from kernwatch.history.export import run_names
    from kernwatch.history.runs import Scope, list_runs
    from kernwatch.workflows.publish import Unsent

    destination = Destination(url)
    unsent = Unsent(store, destination.key)
    # Noted first, so that they are sent later even if the store is busy or this process is killed.
    try:
        unsent.add(run_ids)
        next_time = "the next publish to this URL sends what is left"
    except OSError:
        next_time = "publish again"
    names = run_names(store)
    if missing := [name for name in run_ids if name not in names]:
        raise unknown("run", missing[0], names)
    waiting = dict.fromkeys(names[name] for name in run_ids)
    noted = unsent.among(names)
    if earlier := {names[name] for name in noted}.difference(waiting):
        shown = [run for run in list_runs(store, Scope())["run"] if run in earlier]
        waiting |= dict.fromkeys(shown)
        if shown:
            say(f"Also sending {count_of(len(shown), 'run')} that did not arrive earlier.")
    for done, run in enumerate(waiting):
        try:
            _publish_run(store, destination, run)
        except JobError as error:
            raise JobError(
                f"{error}\n{count_of(len(waiting) - done, 'run')} not published. Nothing is lost "
                f"from the store; {next_time}."
            ) from None
        with suppress(OSError):
            unsent.remove(name for name in noted if names[name] == run)


def _chosen(runs: "pd.DataFrame", commit: str | None, ids: list[str]) -> list[str]:
    from kernwatch.history.runs import find_runs

    if runs.empty:
        raise InputError("There is no run to publish. `kernwatch collect` or `import` adds some.")
    if commit is not None:
        return list(find_runs(runs, commit)["run"])
    if named := [name.strip() for text in ids for name in text.split(",")]:
        known = set(runs["run"])
        if missing := [name for name in named if name not in known]:
            raise unknown("run", missing[0], known)
        return named
    ended = runs.assign(ended=runs["finished"].fillna(runs["started"]))
    last = ended.sort_values(["ended", "run_key"]).iloc[-1]
    if others := int((runs["commit"] == last["commit"]).sum()) - 1:
        say(
            f"The latest run's commit has {count_of(others, 'other run')}; "
            f"--commit {last['commit'][:12]} publishes all."
        )
    return [last["run"]]


def _publish_run(store: "Store", destination: "Destination", run: str) -> None:
    from kernwatch.formats.published import Place
    from kernwatch.history.export import whole_run
    from kernwatch.workflows.publish import run_files

    parts = whole_run(store, run)
    place = Place.of(run, parts)
    folder = f"{destination.shown}/{place.folder}"
    if destination.has(place):
        say(f"Run {run} is already in {folder}/.")
        return
    files = run_files(store, run, parts)
    destination.send(place, files)
    size = format_bytes(sum(map(len, files.values())))
    say(f"Published run {run} ({size}). Its report: {folder}/{place.name('report.html')}")
