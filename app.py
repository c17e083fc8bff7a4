"""The dashboard's first page: is the data fresh, and did anything get slower?

`kernwatch dashboard` serves it, and so does `streamlit run app.py`. Streamlit imports this file
once for the server, `app`, and then runs it as `__main__` each time that it draws the page.
"""

import streamlit as st
from starlette.middleware import Middleware

from kernwatch.web import api, overview, workloads
from kernwatch.web.access import HostCheck, stay_inside
from kernwatch.web.shell import run_page
from kernwatch.web.view import View


def page(view: View) -> None:
    runs = overview.history(view)
    alerts = overview.open_alerts(view, runs)
    overview.summary(view, runs, alerts)
    overview.inbox(view, alerts)
    workloads.overview(view, runs)
    overview.freshness(view, runs, alerts)
    overview.charts(view, runs)


if __name__ == "__main__":
    run_page("", page, ["commit", "last"])
else:
    stay_inside()
    app = st.App(__file__, routes=api.routes(), middleware=[Middleware(HostCheck)])
