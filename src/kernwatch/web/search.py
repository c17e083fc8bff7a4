"""Finding a problem on the Kernel page."""

from kernwatch.history.results import search_problems, stored_problems
from kernwatch.model.metric import (
    count_of,
    three_digits,
)
from kernwatch.web import controls
from kernwatch.web.headline import headline
from kernwatch.web.markup import (
    link,
)
from kernwatch.web.tables import (
    OP,
    Column,
    Row,
    number,
    table,
    text,
)
from kernwatch.web.view import View


def search_box(view: View) -> None:
    clears = ["problem", "variant", "commit", *(["backend"] if view.get("problem") else [])]
    controls.search_box(view, "Find a problem", "q", "4096 f16 gemm", clears)


def search(view: View) -> None:
    def problem(row: Row) -> object:
        return link(row["problem"], view.to("kernel", problem=row["problem"]))

    every = view.query(stored_problems)
    found = search_problems(every, view.get("q") or "", view.selection)
    verdict = count_of(len(found), "problem") if len(found) else "No problem has all these words"
    narrowed = len(found) < len(every) and f"of {len(every):,} stored"
    headline(view, verdict, narrowed, "Search by size, type, op, tag or backend, in any order")
    with controls.bar():
        search_box(view)
        controls.choose_filters(view)
    columns = [
        Column("Problem", problem, ("problem",), "kw-id"),
        OP,
        text("Type", "dtype"),
        number("GFLOP", "gflop", three_digits),
        text("Backends", "backends"),
        text("Tags", "tags", prose=True),
    ]
    spelled = {name: found[name].map(", ".join) for name in ("backends", "tags")}
    table(view, "problems", found.assign(gflop=found["flops"] / 1e9, **spelled), columns, first=20)
