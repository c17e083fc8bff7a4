"""What a visitor asked for. The URL is the only state, so every view can be linked to."""

from collections.abc import Callable, Collection, Hashable, Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TypeVar, TypeVarTuple
from urllib.parse import quote, urlencode

import pandas as pd

from kernwatch.errors import InputError, unknown
from kernwatch.history.as_of import AS_OF, AsOf, load_as_of, open_as_of
from kernwatch.history.branches import History, load_history
from kernwatch.history.references import References, load_references
from kernwatch.history.results import load_results, require_known_names
from kernwatch.history.runs import LATEST, Scope, find_runs, is_latest, on_main, tracked_if_any
from kernwatch.history.workloads import resolved
from kernwatch.model.kernel import DEFAULT_VARIANT, KernelKey
from kernwatch.model.selection import SELECTION_KEYS, Selection
from kernwatch.report.links import page_path
from kernwatch.settings import Settings
from kernwatch.store.database import Store
from kernwatch.store.git_log import read_repositories
from kernwatch.web.cache import AnswerCache
from kernwatch.workflows.context import Context

Answer = TypeVar("Answer")
Arguments = TypeVarTuple("Arguments")


_CACHE = AnswerCache(128)
SCOPE_KEYS = ("project", "branch", "device")
Value = str | Iterable[str] | None


@dataclass
class View:
    page: str
    store: Store
    parameters: dict[str, list[str]]
    settings: Settings
    # What the defaults stood for, such as the latest commit. A copied link spells them out.
    pins: dict[str, str] = field(default_factory=dict)
    has_headline: bool = False
    # A program is asked which project or branch it means. A page takes one, and says so.
    asks: bool = False
    # For `project` and `branch`: the one that was taken, and then the others.
    defaults: dict[str, list[str]] = field(default_factory=dict)

    def get(self, name: str) -> str | None:
        return next(reversed(self.parameters.get(name, [])), None)

    def remember(self, name: Hashable, compute: Callable[[], Answer]) -> Answer:
        """Visitors share the answer until the store or the settings change, so do not alter it."""
        rules = repr(self.settings), *self.settings.alerts.muted_patterns
        key = name, self.store.mark, self.store.clock
        return _CACHE.get((self.store.path, self.store.revision, rules), key, compute)

    def go_back(self) -> None:
        """To the runs of the URL's `as_of`, if it has one. Call it before anything is read."""
        if given := self.get(AS_OF):
            self.store = open_as_of(self.store, AsOf.parse(given))

    @cached_property
    def as_of(self) -> AsOf:
        """What pins a link to the runs that this view has."""
        return self.remember(AS_OF, lambda: load_as_of(self.store, self.settings))

    @property
    def context(self) -> Context:
        pinned = self.store if self.get(AS_OF) else None
        return Context(self.settings, self.store.path, pinned=pinned)

    def query(self, ask: Callable[[Store, *Arguments], Answer], *arguments: *Arguments) -> Answer:
        """`ask(store, *arguments)`, remembered. A frame among the arguments must be one of runs."""
        keys = (
            tuple(a["run_key"].tolist()) if isinstance(a, pd.DataFrame) else a for a in arguments
        )
        return self.remember((ask, *keys), lambda: ask(self.store, *arguments))

    @cached_property
    def scope(self) -> Scope:
        return Scope(*map(self.get, SCOPE_KEYS)).with_default_project(self.settings.project)

    @cached_property
    def selection(self) -> Selection:
        chosen = Selection.parse(
            None, None, None, **{key: self.parameters.get(key) for key in SELECTION_KEYS}
        )
        if chosen.workload:
            chosen = self.query(resolved, chosen)
        if chosen.parameters():
            self.query(_require_known, chosen)
        return chosen

    @cached_property
    def history(self) -> History:
        return self.query(load_history)

    @cached_property
    def references(self) -> References:
        return load_references(self.store, self.settings, self.history)

    @property
    def all_runs(self) -> pd.DataFrame:
        return self.history.runs

    def _in_scope(self, scope: Scope) -> pd.DataFrame:
        return self.remember(("runs", scope), lambda: self.history.in_scope(scope))

    @cached_property
    def runs(self) -> pd.DataFrame:
        """Those of the project, branch and device in the URL, with what the branch inherits."""
        runs = self._in_scope(self.scope)
        if runs.empty:
            named = (f"{key} {value}" for key, value in vars(self.scope).items() if value)
            raise InputError(f"No run has {' and '.join(named)}.")
        return runs

    def repository_of(self, project: str, commit: str) -> str:
        """As stored with its branch's runs, or else with the main branch's. Empty if unknown."""
        if not (known := self.query(_repositories)) or project not in self.history.projects:
            return ""
        own = self.history.projects[project]
        branches = [*own.runs.loc[own.runs["commit"] == commit, "branch"]]
        branches += own.trunk["branch"].tail(1).tolist()
        return next((known[project, name] for name in branches if (project, name) in known), "")

    def narrow(self, **parameters: str | None) -> None:
        """As if the URL had these too."""
        self.parameters |= {name: [value] for name, value in parameters.items() if value}
        for derived in ("scope", "runs"):
            vars(self).pop(derived, None)

    def resolve_commit(self) -> None:
        """A tag or a branch in `commit` becomes what it stands for."""
        if (commit := self.get("commit")) and not is_latest(commit):
            side = self.references.side(self.scope_of(commit), commit)
            if side.branch or side.tag:
                last = self.references.runs_of(side).iloc[-1]
                project = last["project"] if len(self.history.projects) > 1 else None
                self.narrow(commit=last["commit"], branch=side.branch, project=project)

    def scope_of(self, head: str | None, base: str | None = None) -> Scope:
        """The URL's, with the project and branch that a page takes where these leave a choice."""
        if self.asks:
            return self.scope
        runs = self.runs[
            self.runs["project"].isin(self.references.projects(self.scope, head, base))
        ]
        if is_latest(head or LATEST) or is_latest(base or ""):
            self.main_line(runs)
        else:
            self._one("project", runs)
        return replace(self.scope, **{key: names[0] for key, names in self.defaults.items()})

    def main_line(self, runs: pd.DataFrame) -> pd.DataFrame:
        """Those of one project, on its main branch if it has one."""
        runs = self._one("project", tracked_if_any(runs))
        return self._one("branch", on_main(runs, self.settings.branch))

    def _one(self, key: str, runs: pd.DataFrame) -> pd.DataFrame:
        """Of several, the one with the most runs."""
        if len(names := runs[key].value_counts().index.tolist()) < 2:
            return runs
        self.defaults[key] = names
        return runs[runs[key] == names[0]]

    def find(self, among: pd.DataFrame, reference: str | None) -> pd.DataFrame:
        """The runs of a commit, by default the latest, on one project and branch."""
        if is_latest(reference := reference or LATEST):
            among = self.history.reachable(self.main_line(among))
        return self.main_line(find_runs(among, reference))

    def commit_runs(self, among: pd.DataFrame) -> pd.DataFrame:
        """The runs of the URL's `commit`, or of the latest, on one device. Both are pinned."""
        runs = self.one_device(self.find(among, self.get("commit")))
        newest = runs.iloc[-1]
        self.pins["device"] = newest["device"]
        self.pin("commit", self.get("commit"), newest["commit"])
        return runs

    def pin(self, name: str, given: str | None, commit: str) -> None:
        """A run's id stays as it was given. Anything else becomes the commit that it stood for."""
        self.pins[name] = given if given and (self.all_runs["run"] == given).any() else commit

    def timed_commit(self) -> pd.DataFrame:
        """`commit_runs` among the runs that have times; empty if the commit has none."""
        commit, timed = self.get("commit") or LATEST, timed_runs(self.runs)
        if not is_latest(commit):
            timed = timed_runs(find_runs(self.runs, commit))
        return self.commit_runs(timed) if len(timed) else timed

    def one_device(self, runs: pd.DataFrame) -> pd.DataFrame:
        """Of several devices, the one with the most times in the store."""
        times = self.all_runs.groupby("device")["ok"].sum()
        return runs[runs["device"] == times[runs["device"].unique()].idxmax()]

    def one_of(self, name: str, allowed: Collection[str], default: str) -> str:
        value = self.get(name) or default
        if value not in allowed:
            raise unknown(name, value, allowed)
        return value

    def line_of(self, runs: pd.DataFrame) -> pd.DataFrame:
        """The history that leads to `runs`: the same project, branch and device, up to them."""
        last = runs.iloc[-1]
        line = self.history.reachable(self._in_scope(Scope(*last[list(SCOPE_KEYS)])))
        return line[line["position"] <= last["position"]]

    def to(self, page: str, **parameters: Value) -> str:
        """A link to another view, in the same project, branch and device, and of the same runs."""
        kept = {key: self.get(key) for key in (*SCOPE_KEYS, AS_OF)}
        return f"./{page_path(page, kept | parameters)}"

    def filtered(self, page: str, **parameters: Value) -> str:
        """The same, and with the filters kept."""
        return self.to(page, **{**self.selection.parameters(), **parameters})

    def here(self, **changes: Value) -> str:
        return f"./{page_path(self.page, {**self.parameters, **changes})}"

    @property
    def address(self) -> str:
        """Without a table's order and length, which change no answer."""
        return self.here(sort=None, more=None)

    @property
    def place(self) -> dict[str, str]:
        """The pinned device and commit, for links that stay there."""
        return {key: self.pins[key] for key in ("device", "commit") if key in self.pins}

    def with_checked(self, rows: pd.DataFrame, runs: pd.DataFrame) -> pd.DataFrame:
        """Adds `checked`, which is False for a kernel that had no reference in one of `runs`."""
        unchecked = self.query(_without_reference, runs)
        kernels = zip(*(rows[name].tolist() for name in KernelKey._fields), strict=True)
        marks = [False if kernel in unchecked else None for kernel in kernels]
        return rows.assign(checked=pd.Series(marks, rows.index, object))

    def with_kernel_links(self, rows: pd.DataFrame, **parameters: Value) -> pd.DataFrame:
        """Adds `href`. Each row's own `device` is used, unless one is given."""
        own = ["backend", "variant", *(["device"] if "device" not in parameters else [])]
        keys = list(zip(*(rows[name].tolist() for name in own), strict=True))
        start = self.to("kernel", **{"device": None, **parameters})
        start += "&" if "?" in start else "?"
        ends = {
            key: urlencode([p for p in zip(own, key, strict=True) if p[1] != DEFAULT_VARIANT])
            for key in set(keys)
        }
        pairs = zip(rows["problem"].tolist(), keys, strict=True)
        return rows.assign(href=[f"{start}problem={quote(own)}&{ends[key]}" for own, key in pairs])


def _require_known(store: Store, selection: Selection) -> None:
    with store.read() as connection:
        require_known_names(connection, selection)


def _repositories(store: Store) -> dict[tuple[str, str], str]:
    with store.read() as connection:
        return read_repositories(connection)


def _without_reference(store: Store, runs: pd.DataFrame) -> set[tuple[str, ...]]:
    results = load_results(store, runs, Selection())
    unchecked = results.loc[results["checked"].isin([False]), list(KernelKey._fields)]
    return set(unchecked.itertuples(index=False, name=None))


def timed_runs(runs: pd.DataFrame) -> pd.DataFrame:
    return runs[runs["ok"] > 0]
