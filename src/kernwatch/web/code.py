"""A change in a kernel's code: its assembly's diff, and the bundle for a compiler bug."""

import streamlit as st

from kernwatch.alerts.wording import explain_change
from kernwatch.history.code import CodeChange
from kernwatch.model.metric import count_of
from kernwatch.web.markup import commands, muted, notice, section, show, tag
from kernwatch.web.tables import sha
from kernwatch.workflows.diff import Builds, why_no_code

_SHOWN_LINES = 300


def code_change(title: str, change: CodeChange) -> None:
    """Shows nothing where kernwatch compiled nothing."""
    base, head = change.base, change.head
    if why_no_code(base, head):
        return
    section(title)
    what = explain_change(change) or head.result.reason or "the code is the same"
    show(tag("p", f"{head.result.key}, ", sha(base.commit), " → ", sha(head.commit), f": {what}."))
    builds = Builds.find(base, head)
    if builds.gone:
        sentence, rebuild = builds.how_to_restore()
        notice("There is no diff and no bundle. ", sentence, commands(rebuild))
        return
    name = f"{head.result.problem}-{base.commit[:8]}-{head.commit[:8]}"
    if diff := builds.diff():
        _preview(diff.splitlines())
    with st.container(horizontal=True):
        if diff:
            st.download_button("Download the diff", lambda: diff, f"{name}.diff", on_click="ignore")
        st.download_button(
            "Download a bundle for a compiler bug",
            lambda: builds.bundle(explain_change(change)),
            f"{name}.zip",
            "application/zip",
            on_click="ignore",
        )


def _preview(lines: list[str]) -> None:
    tones = {"+": "kw-faster", "-": "kw-slower", "@": "kw-muted"}
    shown = (tag("span", f"{line}\n", css=tones.get(line[:1])) for line in lines[:_SHOWN_LINES])
    rest = len(lines) - _SHOWN_LINES
    show(
        tag(
            "details",
            tag("summary", f"The assembly's diff, {count_of(len(lines), 'line')}"),
            tag("pre", *shown),
            muted(f"The download has the other {rest:,}.") if rest > 0 else None,
        )
    )
