"""A kernel's compiled code: its statistics, and what changed in it."""

import pandas as pd
import streamlit as st

from kernwatch.history import results as details
from kernwatch.history.code import CodeChange, last_change, stored_result
from kernwatch.model.kernel import KernelKey
from kernwatch.model.metric import (
    count_of,
)
from kernwatch.web.kernel import KernelPage
from kernwatch.web.markup import (
    commands,
    muted,
    notice,
    section,
    show,
    tag,
)
from kernwatch.web.tables import (
    Column,
    commit_link,
    number,
    table,
    text,
)
from kernwatch.web.view import View
from kernwatch.workflows.diff import Builds, build_files, has_code

_SHOWN_LINES = 300


_STATISTICS = {
    "vgprs": "VGPRs",
    "sgprs": "SGPRs",
    "spills": "Spills",
    "lds_bytes": "LDS bytes",
    "instructions": "Instructions",
    "matrix_instructions": "Matrix instructions",
    "occupancy": "Waves per SIMD",
}


def code(view: View, shown: KernelPage) -> None:
    kernel = shown.problem, shown.result["backend"], shown.result["variant"]
    if (builds := view.query(details.code_history, *kernel)).empty:
        return
    section("Code", "Each commit at which this kernel's code changed, on any device.")
    columns = [
        Column(
            "From",
            lambda row: commit_link(view, row["project"], row["commit"]),
            ("commit_date", "commit"),
        ),
        Column("Date", lambda row: f"{row['commit_date']:%Y-%m-%d}"),
        text("Device", "device"),
        Column("Code hash", lambda row: tag("code", row["code_hash"][:10]), ("code_hash",)),
        *(number(label, key, _statistic) for key, label in _STATISTICS.items() if key in builds),
    ]
    table(view, "code", builds, columns, first=6)
    _offer_assembly(shown)


def _statistic(value: object) -> str:
    return f"{value:,.10g}" if isinstance(value, int | float) else str(value)


def _offer_assembly(shown: KernelPage) -> None:
    """If this machine's build cache has it, or the sample."""
    result = shown.result
    target = shown.runs.loc[shown.runs["run_key"] == result["run_key"], "target"].iloc[0]
    side = stored_result(pd.Series({**result, "target": target}))
    if side.result.artifact and (assembly := build_files(side).assembly):
        name = f"{shown.problem}-{side.commit[:8]}.s"
        st.download_button("Download the assembly", lambda: assembly, name, on_click="ignore")


def last_code_change(view: View, shown: KernelPage) -> None:
    result, runs = shown.result, view.line_of(shown.runs)
    kernel = KernelKey(shown.problem, result["backend"], result["variant"])
    if found := view.query(last_change, runs, kernel):
        code_change("Last code change up to this commit", found)


def code_change(title: str, found: CodeChange) -> None:
    """Shows nothing where kernwatch compiled nothing."""
    if not has_code(found):
        return
    section(title)
    builds = Builds.find(found)
    show(tag("p", builds.summary))
    if builds.gone:
        sentence, rebuild = builds.how_to_restore()
        notice("There is no diff and no bundle. ", sentence, commands(rebuild))
        return
    base, head = found.base, found.head
    name = f"{head.result.problem}-{base.commit[:8]}-{head.commit[:8]}"
    if diff := builds.diff():
        _preview(diff.splitlines())
    with st.container(horizontal=True):
        if diff:
            st.download_button("Download the diff", lambda: diff, f"{name}.diff", on_click="ignore")
        st.download_button(
            "Download a bundle for a compiler bug",
            builds.bundle,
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
            tag("summary", f"Assembly diff, {count_of(len(lines), 'line')}"),
            tag("pre", *shown),
            muted(f"The download has the other {rest:,}.") if rest > 0 else None,
            open="",
        )
    )
