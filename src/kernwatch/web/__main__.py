"""The `streamlit` command, made to end with status 0 when it is told to stop."""

import signal
import sys

from streamlit.web.cli import main

# The server shuts down on a signal and then raises it again, which would end with "Aborted!" and 1.
for number in (signal.SIGINT, signal.SIGTERM):
    signal.signal(number, lambda *_: sys.exit(0))
main(prog_name="streamlit")
