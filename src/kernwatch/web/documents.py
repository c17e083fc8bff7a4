"""Drawing a document's sections, and saving one as an HTML file."""

from collections.abc import Callable, Iterable

import streamlit as st

from kernwatch.history.as_of import AS_OF
from kernwatch.report.document import Section, Words
from kernwatch.report.links import narrowed
from kernwatch.web.markup import joined, link, muted, outside_link, show, tag

_COLUMN_CSS = {">": "kw-number", "<": "kw-prose"}


def show_sections(sections: Iterable[Section]) -> None:
    for section in sections:
        show(
            tag("h2", section.heading) if section.heading else None,
            *(tag("p", joined(map(_drawn, line), " ")) for line in section.lines),
            _table(section) if section.rows else None,
            tag("p", muted(section.closing)) if section.closing else None,
        )


def _table(section: Section) -> object:
    columns = [(name, name.lstrip("<>"), _COLUMN_CSS.get(name[0])) for name in section.columns]
    head = tag("tr", *(tag("th", label, css=css) for _, label, css in columns))
    body = (
        tag("tr", *(tag("td", _drawn(row[n]), css=css, data_label=at) for n, at, css in columns))
        for row in section.rows
    )
    return tag("div", tag("table", tag("thead", head), tag("tbody", *body)), css="kw-table")


def _drawn(words: Words) -> object:
    text: object = words.text
    if not text:
        return None
    if words.style == "code":
        text = tag("code", text)
    elif words.style:
        text = tag("span", text, css=f"kw-{words.style}")
    if words.url.startswith(("http://", "https://")):
        return outside_link(text, words.url)
    if not words.page:
        return text
    return link(text, f"./{narrowed(words.page, {AS_OF: st.query_params.get(AS_OF)})}")


def save_html(name: str, make: Callable[[], str]) -> None:
    """The file is made when it is asked for."""
    st.download_button(
        "Save as HTML",
        make,
        f"kernwatch-{name}.html",
        "text/html",
        key="save-html",
        help="One file that works offline, with no link to this dashboard.",
        on_click="ignore",
    )
