"""Pickers and the search box, as HTML. `picker.js` writes what is chosen into the address.

The server only reads the address. A Streamlit widget would have the server write it, and a refresh
that left the browser before that answer came would bring the old address back.
"""

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NamedTuple
from urllib.parse import quote

import streamlit as st

from kernwatch.web.markup import tag

_DRAWN: ContextVar[set[str]] = ContextVar("drawn")


class Option(NamedTuple):
    label: str
    # The other parameters that choosing it sets; "" clears one.
    sets: Mapping[str, str] = {}


@contextmanager
def one_picker_each() -> Iterator[None]:
    """Within it, a second picker of the same parameter is left out."""
    token = _DRAWN.set(set())
    try:
        yield
    finally:
        _DRAWN.reset(token)


def choose(
    label: str,
    name: str,
    options: Mapping[str, str | Option],
    value: str | None,
    *,
    clears: Iterable[str] = (),
    keeps: Mapping[str, str] | None = None,
    typed: str = "",
) -> None:
    """`options` maps what is in the URL to what is shown; "" leaves the parameter out.

    `keeps` are set where the URL lacks them. With `typed`, a hint, any text may be entered too.
    """
    value = value or ""
    listed = {key: Option(own) if isinstance(own, str) else own for key, own in options.items()}
    listed.setdefault(value, Option(value))
    if len(listed) > 1:
        rules = {"clears": [*clears], "keeps": keeps or {}, "typed": typed}
        _menu(label, name, listed[value].label, listed, chosen=[value], **rules)


def choose_many(
    label: str, name: str, options: Iterable[str], chosen: Sequence[str], given: Sequence[str]
) -> None:
    """`given` is how the URL spells `chosen`."""
    listed = {own: Option(own) for own in options}
    _menu(label, name, ", ".join(chosen) or "All", listed, chosen=chosen, given=given, many=True)


def _menu(label: str, name: str, shown: str, listed: Mapping[str, Option], **rules: object) -> None:
    options = [(value, own.label, own.sets) for value, own in listed.items()]
    # Quoted, since Streamlit's sanitiser drops an attribute that looks like markup.
    menu = quote(json.dumps({"options": options, **rules}, separators=(",", ":")), safe=",:[]{} ")
    roles = {"role": "combobox", "aria_haspopup": "listbox", "aria_expanded": "false"}
    _field(label, name, "button", shown, data_menu=menu, **roles)


def text_box(label: str, name: str, value: str, example: str, clears: Iterable[str]) -> None:
    attributes = {"type": "search", "value": value, "placeholder": example}
    _field(label, name, "input", None, data_clears=" ".join(clears), **attributes)


def _field(label: str, name: str, element: str, text: str | None, **attributes: str) -> None:
    if name not in (drawn := _DRAWN.get(set())):
        drawn.add(name)
        field = tag(element, text, css=None, data_parameter=name, aria_label=label, **attributes)
        st.html(str(tag("div", tag("span", label), field, css="kw-field")), width="content")
