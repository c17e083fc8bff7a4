"""Finding a problem on the Kernel page."""

import re
import shlex
from urllib.parse import parse_qs

from kernwatch.alerts.listing import get_alert
from kernwatch.errors import InputError
from kernwatch.history.search import Matches, load_index, search_problems
from kernwatch.model.metric import count_of, three_digits
from kernwatch.report.links import page_path
from kernwatch.web import controls
from kernwatch.web.headline import headline
from kernwatch.web.markup import commands, joined, link, notice, section, tag
from kernwatch.web.shell import PAGES
from kernwatch.web.tables import OP, Column, Row, number, table, text
from kernwatch.web.view import View

_HELP = "Search by size, type, op, model or backend, or paste a command, an id or a link"
_LINK = re.compile(r"<?https?://[^\s?#|>]*?(?:/(\w*)/?)?(?:\?([^\s#|>]*))?(?:[#|>].*)?")


def search_box(view: View) -> None:
    clears = ["problem", "variant", "commit", "sort", "more"]
    clears += ["backend"] * bool(view.get("problem"))
    controls.search_box(view, "Find a problem", "q", "4096 f16 gemm", clears)


def search(view: View) -> None:
    index, query = view.query(load_index), (view.get("q") or "").strip()
    found = search_problems(index, query, view.selection)
    elsewhere = None if len(found.rows) or found.missing else _other_view(view, query)
    narrowed = 0 < len(found.rows) < len(index.problems) and not found.are_similar
    verdict = "This names a view, and no problem" if elsewhere else _verdict(found)
    headline(view, verdict, narrowed and f"of {len(index.problems):,} stored", _HELP)
    with controls.bar():
        search_box(view)
        controls.choose_filters(view)
    if advice := [elsewhere] if elsewhere else _advice(view, found):
        notice(*advice)
    if found.are_similar and len(found.rows):
        section("Stored with the same sizes")
    _problems(view, found)


def _verdict(found: Matches) -> str:
    if len(found.rows) and not found.are_similar:
        return count_of(len(found.rows), "problem")
    if found.filtered:
        return "The filters hide every match"
    if found.missing:
        return f"No run has {'this problem' if len(found.missing) == 1 else 'these problems'}"
    if found.notes:
        return "This command names no problem"
    if found.unknown:
        return f"No problem has {' or '.join(f'“{word:.40}”' for word in found.unknown[:3])}"
    return "No problem has all these words"


def _advice(view: View, found: Matches) -> list[object]:
    lines: list[object] = [tag("p", note) for note in found.notes]
    if found.missing:
        ids = joined((tag("code", name) for name in found.missing), ", ")
        words = [word for name in found.missing for word in ("--problem", name)]
        measure = commands([shlex.join(["kernwatch", "collect", *words])])
        lines += [tag("p", "Not measured yet: ", ids, ". To measure:"), measure]
    if found.filtered and view.get("q") and (found.rows.empty or found.notes):
        unfiltered = view.to("kernel", q=view.get("q"))
        count = count_of(found.filtered, "problem")
        lines.append(tag("p", link(f"Show {count} without the filters", unfiltered), "."))
    if found.retries:
        retries = (
            link(own.query, view.here(q=own.query)) + f" ({count_of(own.problems, 'problem')})"
            for own in found.retries
        )
        lines.append(tag("p", "Try ", joined(retries, " or "), "."))
    return lines


def _other_view(view: View, query: str) -> object:
    """For an alert's id, or a link to a page. It leads to this dashboard, whatever host it had."""
    if (address := _LINK.fullmatch(query)) and (page := address[1] or "") in PAGES:
        return link(f"Open it in {PAGES[page]}", f"./{page_path(page, parse_qs(address[2]))}")
    if not re.fullmatch(r"[0-9a-f]{10}", query):
        return None
    try:
        alert = get_alert(view.store, query, settings=view.settings)
    except InputError:
        return None
    return link(f"Open the alert {alert.id}", f"./{page_path('alerts', {'id': alert.id})}")


def _problems(view: View, found: Matches) -> None:
    def problem(row: Row) -> object:
        return link(row["problem"], view.to("kernel", problem=row["problem"]))

    columns = [
        Column("Problem", problem, ("problem",), "kw-id"),
        OP,
        text("Type", "dtype"),
        number("GFLOP", "gflop", three_digits),
        text("Backends", "backends"),
        text("Tags", "tags", prose=True),
    ]
    rows = found.rows
    spelled = {name: rows[name].map(", ".join) for name in ("backends", "tags")}
    table(view, "problems", rows.assign(gflop=rows["flops"] / 1e9, **spelled), columns, first=20)
