"""`kernwatch dashboard`"""

import os
import socket
import sys
from typing import Annotated

from typer import Option

from kernwatch import paths
from kernwatch.cli.options import Db, open_store
from kernwatch.cli.output import say
from kernwatch.errors import InputError, JobError


def dashboard(
    host: Annotated[str, Option(metavar="ADDRESS", help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, Option(metavar="N", min=1, max=65535, help="The port.")] = 8501,
    sample: Annotated[bool, Option("--sample", help="Show the shipped sample runs.")] = False,
    db: Db = None,
) -> None:
    """Serve the pages, and their JSON under /api/."""
    from kernwatch.workflows.importing import sample_store

    if sample and db:
        raise InputError("--sample has a store of its own; leave out --db.")
    store = sample_store() if sample else open_store(db)
    with store.read():
        pass  # Refuses a file that is not a store now, and not on the first page.
    try:
        socket.create_server((host, port), family=socket.getaddrinfo(host, port)[0][0]).close()
    except OSError as error:
        raise JobError(
            f"Cannot listen on {host}:{port}: {error.strerror}. Choose another --port or --host."
        ) from error
    address = f"[{host}]" if ":" in host else host
    say(f"Serving {store.path} at http://{address}:{port} (Ctrl-C stops it).")
    # The other options stand in .streamlit/config.toml, which `streamlit run app.py` reads too.
    options = {"server.address": host, "server.port": port, "logger.hideWelcomeMessage": "true"}
    flags = [f"--{name}={value}" for name, value in options.items()]
    command = [sys.executable, "-m", "kernwatch.web", "run", str(paths.ROOT / "app.py"), *flags]
    os.execve(sys.executable, command, os.environ | {"KERNWATCH_DB": str(store.path)})
