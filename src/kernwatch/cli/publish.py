"""`kernwatch publish`"""

from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from kernwatch.cli.options import Names, Reading, make_context

if TYPE_CHECKING:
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
    from kernwatch.workflows.publish import Publish, publish

    context = make_context(reading.db)
    ids = [name.strip() for text in run or () for name in text.split(",")]
    publish(Publish(url, reading.scope(context.settings), commit, ids), context)


def require_publishable(url: str) -> None:
    from kernwatch.workflows import publish

    publish.require_publishable(url)


def note_unsent(store: "Store", url: str, run: str) -> None:
    from kernwatch.workflows import publish

    publish.note_unsent(store, url, run)


def publish_runs(store: "Store", url: str, run_ids: list[str]) -> None:
    from kernwatch.workflows import publish

    publish.publish_runs(store, url, run_ids, make_context())
