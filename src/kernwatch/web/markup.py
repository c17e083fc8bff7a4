"""Pieces of HTML. A plain `str` is always escaped, so text from files shows as it was typed.

Users' text never goes through Streamlit's own text elements, which read it as Markdown.
"""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

import streamlit as st
from markupsafe import Markup, escape


def tag(name: str, *children: object, css: str | None = None, **attributes: str | None) -> Markup:
    given = {"class": css} | {key.replace("_", "-"): value for key, value in attributes.items()}
    spelled = Markup().join(
        Markup(' {}="{}"').format(key, value) for key, value in given.items() if value is not None
    )
    inside = Markup().join(escape(child) for child in children if child is not None)
    return Markup("<{0}{1}>{2}</{0}>").format(name, spelled, inside)


def joined(parts: Iterable[object], separator: str = " · ") -> Markup:
    return Markup(separator).join(escape(part) for part in parts if part)


def link(text: object, href: str, **attributes: str | None) -> Markup:
    """To a view of this dashboard."""
    return tag("a", text, css="kw-link", href=href, **attributes)


def outside_link(text: object, href: str) -> Markup:
    return tag("a", text, href=href, target="_blank", rel="noreferrer")


def muted(*children: object) -> Markup:
    return tag("span", *children, css="kw-muted")


def block(*children: object) -> Markup:
    return tag("div", *children, css="kw")


def show(*children: object) -> None:
    st.html(str(block(*children)))


def section(title: object, about: object = None) -> None:
    show(tag("h2", title), tag("p", muted(about)) if about else None)


def jump_to(title: str) -> None:
    """A button that scrolls down to the section with this title."""
    st.html(str(block(tag("button", f"{title} ↓", data_section=title))), width="content")


def notice(*children: object) -> None:
    show(tag("div", *children, css="kw-notice", role="status"))


class Tile(NamedTuple):
    label: object
    value: object
    remark: object = None


def cards(items: Iterable[Tile]) -> None:
    drawn = (
        tag("div", tag("small", label), tag("strong", value), tag("small", remark))
        for label, value, remark in items
    )
    show(tag("div", *drawn, css="kw-cards"))


def facts(values: Mapping[str, object]) -> None:
    """Labelled lines. Empty ones are left out."""
    lines = (tag("dt", label) + tag("dd", value) for label, value in values.items() if value)
    show(tag("dl", *lines, css="kw-facts"))


def tabs(items: Iterable[tuple[object, str, bool]]) -> None:
    """Links to the views of one thing: each one's text, address, and whether it is shown."""
    drawn = (link(text, href, aria_current="true" if on else None) for text, href, on in items)
    show(tag("div", *drawn, css="kw-tabs"))


def commands(lines: Iterable[str]) -> Markup:
    """Each word is an element, or a line could break between a flag's dashes and its name."""
    words = ([word and tag("span", word) for word in line.split(" ")] for line in lines)
    drawn = (tag("span", Markup(" ").join(own)) for own in words)
    return tag("pre", *drawn, css="kw-commands")
