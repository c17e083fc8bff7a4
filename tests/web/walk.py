"""Where a drawn page leads: its links, its charts' points, and every value of its pickers."""

import html
import json
import re
from urllib.parse import parse_qs, unquote

from kernwatch.report.links import page_path

ERROR = "without filters.</a>"


def split(address):
    page, _, query = address.removeprefix("./").partition("?")
    return page, parse_qs(query)


def joined(page, parameters):
    return page_path(page, dict(sorted(parameters.items())))


def links(visit):
    found = re.findall(r'(?:href|data-link)="(\./[^"]*)"', visit.html)
    points = re.findall(r'"(\./[^"]*)"', json.dumps(visit.traces))
    return [joined(*split(own)) for own in (*map(html.unescape, found), *points)]


def menus(visit):
    """By their parameters."""
    found = re.findall(r'data-parameter="(\w+)"[^>]* data-menu="([^"]*)"', visit.html)
    return {name: json.loads(unquote(menu)) for name, menu in found}


def picks(address, visit):
    """The address after each pick, by its parameter and value, as picker.js makes it."""
    (page, given), found = split(address), {}
    for name, menu in menus(visit).items():
        for value, _, sets in menu["options"]:
            if menu.get("many"):
                changed = {**given, name: sorted({*menu["chosen"]} ^ {value})}
            elif value in menu["chosen"]:
                continue
            else:
                cleared = dict.fromkeys(menu["clears"], "")
                changed = {**menu["keeps"], **given, **cleared, **sets, name: value}
            found[name, value] = joined(page, changed)
    return found
