"""What is around every page: navigation, the headline, errors, and following a changed store."""

from collections.abc import Callable, Iterable
from pathlib import Path
from urllib.parse import parse_qs

import streamlit as st
from streamlit.runtime.scriptrunner import get_script_run_ctx

from kernwatch.errors import KernwatchError
from kernwatch.model.selection import SELECTION_KEYS
from kernwatch.settings import load_settings
from kernwatch.store.database import Store
from kernwatch.web import errors
from kernwatch.web.as_of import follow_link
from kernwatch.web.markup import commands, link, muted, notice, show, tag
from kernwatch.web.picker import one_picker_each
from kernwatch.web.view import SCOPE_KEYS, View

PAGES = {
    "": "Overview",
    "workloads": "Workloads",
    "alerts": "Alerts",
    "compare": "Compare",
    "report": "Report",
    "kernel": "Kernel",
    "roofline": "Roofline",
    "backends": "Backends",
    "runs": "Runs",
}
_POLL_SECONDS = 5
_STYLE, _SCRIPT = (
    "".join(file.read_text(encoding="utf-8") for file in sorted(Path(__file__).parent.glob(files)))
    for files in ("*.css", "*.js")
)
_FILLING = (
    "kernwatch collect              # build, check and time kernels here",
    "kernwatch import results/      # or load the results that you already have",
    "kernwatch dashboard --sample   # or look at real sample runs first",
)


def run_page(
    page: str,
    draw: Callable[[View], None],
    parameters: Iterable[str] = (),
    filters: Iterable[str] = SELECTION_KEYS,
) -> None:
    """Every page starts here, since a link opened cold does not pass through `app.py`."""
    st.set_page_config(f"{PAGES[page]} · kernwatch", layout="wide")
    given = _address()
    known = {*parameters, *filters, *SCOPE_KEYS, "sort", "more", "as_of"}
    hidden = st.container(key="kw-hidden")
    hidden.html(f"<style>{_STYLE}</style><script>{_SCRIPT}</script>", unsafe_allow_javascript=True)
    try:
        settings = load_settings()
        store = Store(settings.store_path())
    except KernwatchError as error:
        show(tag("h1", "The store cannot be read"), tag("p", str(error)))
        return
    view = View(page, store, {key: given[key] for key in given if key in known}, settings)
    with hidden:
        _watch(store, store.revision)
    _navigation(view)
    if ignored := sorted(given.keys() - known):
        notice(f"This page has no {', '.join(ignored)} filter, so that part of the link is unused.")
    with one_picker_each():
        try:
            store.require_history()
            follow_link(view)
            if view.all_runs.empty:
                _welcome(view)
            else:
                view.resolve_commit()
                draw(view)
        except KernwatchError as error:
            errors.explain(view, error, PAGES[page])
            errors.choices(view, known)
        except Exception:
            errors.choices(view, known)
            raise


def _address() -> dict[str, list[str]]:
    """The parameters of this run. A refresh that a pick has just stopped may still overwrite
    `st.query_params`, which all runs of a visitor share."""
    run = get_script_run_ctx()
    return parse_qs(run.query_string if run else "")


@st.fragment(run_every=_POLL_SECONDS)
def _watch(store: Store, shown: tuple[int, ...]) -> None:
    if store.revision != shown:
        st.rerun()


def _navigation(view: View) -> None:
    scope = {} if errors.has_runs(view) else dict.fromkeys(SCOPE_KEYS)
    links = (
        link(
            title,
            view.to(page, as_of=None, **scope),
            aria_current="page" if page == view.page else None,
        )
        for page, title in PAGES.items()
    )
    show(tag("nav", tag("b", "kernwatch"), *links, css="kw-nav"))


def _welcome(view: View) -> None:
    show(
        tag("h1", "No runs yet"),
        tag("p", muted(f"This page fills by itself as soon as {view.store.path} has one.")),
        commands(_FILLING),
    )
