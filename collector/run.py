"""The cron entry: the same as `kernwatch collect`, with the same arguments."""

import os
import sys
from pathlib import Path

CHECKOUT = Path(__file__).resolve().parents[1]
ENVIRONMENT = CHECKOUT / ".venv"


def main() -> None:
    python = ENVIRONMENT / "bin/python"
    try:
        # cron's bare `python` is not the one that `make install` set up. An environment that the
        # user chose is left alone.
        if sys.prefix == sys.base_prefix and python.exists():
            os.execv(python, [str(python), __file__, *sys.argv[1:]])
        sys.path.insert(0, str(CHECKOUT / "src"))
        from kernwatch.cli.main import main as kernwatch
    except Exception as error:
        try:
            print(f"Error: {error}. Run `make install` in {CHECKOUT}.", file=sys.stderr, flush=True)
        finally:
            os._exit(3)  # Also where stderr cannot be written.
    kernwatch(command=["collect"])


if __name__ == "__main__":
    main()
