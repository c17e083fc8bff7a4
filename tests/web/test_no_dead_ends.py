"""No link and no picker leads to an error page, and an error page has pickers that lead on."""

import functools
from collections import deque

import pytest

from kernwatch.alerts.listing import list_alerts
from kernwatch.errors import NotFoundError
from kernwatch.history.results import load_results, require_stored_names
from kernwatch.history.runs import Scope, find_runs
from kernwatch.model.selection import SELECTION_KEYS, Selection
from kernwatch.settings import Settings
from kernwatch.store.database import Store
from kernwatch.store.ingest import ingest
from kernwatch.web.shell import PAGES
from kernwatch.web.view import SCOPE_KEYS, View, timed_runs
from kernwatch.workflows.importing import sample_store
from made_up import gemm, result, run, sha
from web.test_pages import Visit
from web.walk import ERROR, links, menus, picks, split

# The parameters that name something stored. `Stored.has` looks each value up.
NAMES = {"commit", "base", "head", "id", "run", "as_of", *SCOPE_KEYS, *SELECTION_KEYS}
FILTERS = set(SELECTION_KEYS) - {"problem"}


class Stored:
    """Whether what an address names is stored together, without drawing its page."""

    def __init__(self, store):
        self.store, self.settings = store, Settings()
        every = list_alerts(store, Scope(), settings=self.settings, include_closed=True)
        self.alerts = {alert.id for alert in every}
        self.all_runs = View("", store, {}, self.settings).all_runs
        rows = load_results(store, self.all_runs, Selection())
        self.problem_runs = rows.groupby("problem")["run"].agg(set).to_dict()
        self.runs, self.selection = functools.cache(self._runs), functools.cache(self._selection)

    def _runs(self, scope, reference, timed=False):
        runs = View("", self.store, {k: [v] for k, v in scope if v}, self.settings).runs
        runs = timed_runs(runs) if timed else runs
        try:
            return set((find_runs(runs, reference) if reference else runs)["run"])
        except NotFoundError:
            return set()

    def _selection(self, name, values):
        selection = View("", self.store, {name: list(values)}, self.settings).selection
        with self.store.read() as connection:
            require_stored_names(connection, selection)

    def has(self, address):
        page, given = split(address)
        for name in given.keys() & FILTERS:
            self.selection(name, tuple(given[name]))
        one = {name: values[-1] for name, values in given.items()}
        scope = tuple((key, one.get(key)) for key in SCOPE_KEYS)
        base, head = one.get("base"), one.get("head") or one.get("commit")
        runs = self.runs(scope, head, bool(head) and page in ("roofline", "backends"))
        if "problem" in one:
            having = self.problem_runs[one["problem"]]
            # If the scope lacks the problem, the page moves to a device that has it.
            runs = having & runs if having & self.runs(scope, None) else having
        # Compare takes the base's nearest ancestor on the device.
        bases = self.runs(scope, base, True) if page == "roofline" else self.runs((), base)
        return (
            runs
            and (not base or (bases and (base != head or page == "roofline")))
            and self.runs((), one.get("run"))
            and self.alerts.issuperset(given.get("id", ()))
        )


def traits(address):
    """Its page on its device; each parameter's name; and each value that is a word, not a name."""
    page, given = split(address)
    found = {(page, "device", *given.get("device", ()))}
    for name in given.keys() - {"device", "sort", "more"}:
        is_word = name not in NAMES and not (name in ("since", "until") and "until" in given)
        found.add((page, "a filter" if name in FILTERS else name, is_word and given[name][-1]))
    return found


@pytest.mark.slow
def test_every_link_and_picker_value_on_the_sample(monkeypatch):
    """Follows every link, chart point and picker value of each page that it draws. It draws an
    address that has a trait which none before had, and looks any other up in the store."""
    store = sample_store()
    monkeypatch.setenv("KERNWATCH_DB", str(store.path))
    # The smallest device comes first, since its pages are the quickest to draw.
    waiting = deque(f"{page}?device=H200" for page in PAGES)
    stored, came_from, drawn = Stored(store), dict.fromkeys(waiting), set()
    while waiting:
        address = waiting.popleft()
        way = f"{came_from[address]} leads to {address}"
        if traits(address) <= drawn:
            assert stored.has(address), way
            continue
        drawn |= traits(address)
        visit = Visit(address)
        assert ERROR not in visit.html and "link is unused" not in visit.text, (way, visit.text)
        for target in (*picks(address, visit).values(), *links(visit)):
            if target not in came_from:
                came_from[target] = address
                waiting.append(target)
    assert len(came_from) > 3000
    assert {"id", "run", "problem", "name", "base_device"} <= {own[1] for own in drawn}


@pytest.fixture
def uneven(db):
    """Devices, branches and projects that differ in their commits, kernels and backends."""
    both = [result(gemm(64)), result(gemm(64), backend="torch"), result(gemm(32))]
    sweep = [result(gemm(64), variant="stages=3")]
    runs = [
        run("a", both[:1], 1, id="a-big", device="Big"),
        run("b", both + sweep, 2, id="b-big", device="Big", ancestors=["a"]),
        run("c", both, 3, id="c-big", device="Big", ancestors=["b", "a"]),
        run("b", both[:1] + sweep, 2, id="b-small", device="Small", ancestors=["a"]),
        run("d", both[:1], 4, id="d-small", device="Small", ancestors=["c", "b", "a"]),
        run("e", both, 5, id="e-side", device="Side", branch="side", ancestors=["b", "a"]),
        run("f", [result(gemm(16))], 1, id="f-other", device="Big", project="other"),
    ]
    ingest(Store(db), runs)


A, B, C, D = map(sha, "abcd")


@pytest.mark.slow
@pytest.mark.parametrize(
    "address",
    [
        f"compare?base={A}&head={C}&device=Big",
        f"compare?base_device=Big&head_device=Small&commit={B}",
        f"compare?base_variant=default&head_variant=stages%3D3&commit={B}",
        f"kernel?problem={gemm(64)}&backend=torch&device=Big&commit={C}",
        f"backends?reference=torch&device=Big&commit={C}",
        f"roofline?base={A}&commit={B}&device=Big",
    ],
)
def test_no_pick_fails_where_runs_are_uneven(uneven, address):
    found = picks(address, Visit(address))
    targets = [to for (name, _), to in found.items() if name not in SELECTION_KEYS]
    assert len(targets) > 1
    for target in targets:
        visit = Visit(target)
        assert ERROR not in visit.html and "did not run" not in visit.text, (target, visit.text)
        assert menus(visit), target


@pytest.mark.parametrize(
    "address",
    [
        "?device=Tiny",
        "?last=7",
        "alerts?id=zzz",
        "alerts?branch=side&device=Big",
        "compare?base_device=Big&head_device=Side",
        "compare?verdict=odd",
        f"kernel?problem={gemm(8)}",
        "report?since=soon",
        "roofline?dtype=f17",
        "backends?reference=x",
        "runs?run=z",
        "workloads?name=z",
    ],
)
def test_one_pick_leads_off_an_error_page(uneven, address):
    visit, given = Visit(address), split(address)[1]
    wrong = [*given][-1]
    assert ERROR in visit.html
    assert visit.html.count('data-parameter="device"') == 1
    found = picks(address, visit)
    # A filter is taken off, and any other parameter goes back to its default.
    target = found[wrong, given[wrong][0] if wrong in SELECTION_KEYS else ""]
    assert ERROR not in Visit(target).html


def test_a_device_that_lacks_the_chosen_commits_says_so(uneven):
    labels = menus(Visit(f"compare?base={A}&head={C}"))["device"]["options"]
    assert {"Big", "Small · other commits"} <= {label for _, label, _ in labels}


def test_a_problem_opens_on_the_device_that_has_it(uneven):
    text = Visit(f"kernel?problem={gemm(16)}&project=iree&device=Small").text
    assert "so this shows where it did run" in text and "on Big" in text
    text = Visit(f"kernel?problem={gemm(64)}&device=Big&commit={D}").text
    assert f"so this is its result at {C[:8]}" in text


def test_a_long_history_lists_the_newest_commits_and_those_near_the_chosen_one(db):
    ingest(Store(db), [run(f"n{day}", [result(gemm(64))], day) for day in range(1, 131)])
    menu = menus(Visit(f"roofline?commit={sha('n50')}"))["commit"]
    days = [*range(130, 100, -1), *range(80, 19, -1), 1]
    assert [value for value, _, _ in menu["options"]] == [sha(f"n{day}") for day in days]
