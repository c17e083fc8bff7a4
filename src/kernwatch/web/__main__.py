"""The `streamlit` command with kernwatch's exit statuses: 0 when it is told to stop, else 3."""

import signal
import sys
import traceback

from kernwatch.errors import JobError

# The server shuts down on a signal and then raises it again, which would end with "Aborted!" and 1.
for number in (signal.SIGINT, signal.SIGTERM):
    signal.signal(number, lambda *_: sys.exit(0))
status = JobError.exit_status
try:
    from streamlit.web.cli import main

    main(prog_name="streamlit")
except SystemExit as stopped:
    status = status if stopped.code else 0
except Exception:
    traceback.print_exc()
finally:
    sys.exit(status)
