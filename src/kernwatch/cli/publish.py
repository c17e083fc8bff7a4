"""`kernwatch publish`"""

from typing import TYPE_CHECKING

from kernwatch.cli.options import make_context

if TYPE_CHECKING:
    from kernwatch.store.database import Store


def require_publishable(url: str) -> None:
    from kernwatch.workflows import publish

    publish.require_publishable(url)


def note_unsent(store: "Store", url: str, run: str) -> None:
    from kernwatch.workflows import publish

    publish.note_unsent(store, url, run)


def publish_runs(store: "Store", url: str, run_ids: list[str]) -> None:
    from kernwatch.workflows import publish

    publish.publish_runs(store, url, run_ids, make_context())
