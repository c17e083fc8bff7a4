"""`kernwatch notify`"""

from typing import TYPE_CHECKING

from kernwatch.cli.options import make_context
from kernwatch.settings import load_settings

if TYPE_CHECKING:
    from kernwatch.history.runs import Scope
    from kernwatch.store.database import Store


def require_webhook() -> None:
    from kernwatch.workflows import notify

    notify.require_webhook(load_settings())


def send_digest(store: "Store", scope: "Scope") -> None:
    from kernwatch.workflows import notify

    notify.send_digest(store, scope, make_context())


def send_failure(message: str) -> None:
    from kernwatch.workflows import notify

    notify.send_failure(message, make_context())
