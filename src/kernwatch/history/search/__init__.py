"""Finding stored problems by what people type or paste."""

import difflib
from dataclasses import dataclass, field
from typing import NamedTuple

import pandas as pd

from kernwatch.history.results import select_rows
from kernwatch.history.search.index import Scores, SearchIndex, load_index, sizes_in
from kernwatch.history.search.pasted import Pasted, read_pasted
from kernwatch.history.search.words import Word, in_order, read_words
from kernwatch.model.selection import Selection

__all__ = ["Matches", "SearchIndex", "load_index", "search_problems"]

_MOST_CHARACTERS, _MOST_TYPED = 4000, 200


class Retry(NamedTuple):
    """A query near one that found nothing."""

    query: str
    problems: int


@dataclass(frozen=True)
class Matches:
    # Rows of `stored_problems`: the best first, and of equals the largest.
    rows: pd.DataFrame
    # How many more the selection leaves out.
    filtered: int = 0
    # The words that no stored problem has.
    unknown: list[str] = field(default_factory=list)
    retries: list[Retry] = field(default_factory=list)
    # The pasted problems that are not stored, and whether `rows` only have their sizes.
    missing: list[str] = field(default_factory=list)
    are_similar: bool = False
    notes: list[str] = field(default_factory=list)


def search_problems(index: SearchIndex, query: str, selection: Selection) -> Matches:
    """Those that have every word. `128` is not found in 1280, nor `f16` in bf16."""
    problems = _selected(index.problems, selection)
    if pasted := read_pasted(query[:_MOST_CHARACTERS], index.records):
        return _of_pasted(index, problems, pasted)
    words = read_words(index, query[:_MOST_TYPED])
    scores, bonus = _with_all(index, words), in_order(index, words)
    rows = _ranked(problems, {name: own + 2 * bonus.get(name, 0) for name, own in scores.items()})
    unknown = list(dict.fromkeys(word.text for word in words if not word.scores))
    retries = [] if scores else _retries(index, words, set(problems["problem"]))
    return Matches(rows, len(scores) - len(rows), unknown, retries)


def _selected(problems: pd.DataFrame, selection: Selection) -> pd.DataFrame:
    if not selection.parameters():
        return problems
    kernels = problems.assign(backend=problems["backends"], variant=problems["variants"])
    kernels = kernels.explode("backend").explode("variant").reset_index(drop=True)
    return problems[problems["problem"].isin(select_rows(kernels, selection)["problem"])]


def _with_all(index: SearchIndex, words: list[Word]) -> Scores:
    scores = dict.fromkeys(index.records, 0.0)
    for word in words:
        scores = {name: scores[name] + own for name, own in word.scores.items() if name in scores}
    return scores


def _ranked(problems: pd.DataFrame, scores: Scores) -> pd.DataFrame:
    own = problems["problem"].map(scores).dropna()
    return problems.loc[own.sort_values(ascending=False, kind="stable").index]


def _of_pasted(index: SearchIndex, problems: pd.DataFrame, pasted: Pasted) -> Matches:
    found = [name for ids in pasted.problems for name in ids if name in index.records]
    missing = [name for ids in pasted.problems if set(ids).isdisjoint(found) for name in ids]
    shapes = [_shape(name) for name in missing]
    similar = [] if found else [name for name in index.records if _shape(name) in shapes]
    rows = _ranked(problems, dict.fromkeys(found or similar, 1))
    filtered = len(set(found)) - len(rows) if found else 0
    return Matches(rows, filtered, missing=missing, are_similar=not found, notes=pasted.notes)


def _shape(problem: str) -> object:
    return problem.partition("-")[0], sizes_in(problem)


def _retries(index: SearchIndex, words: list[Word], selected: set[str]) -> list[Retry]:
    """With the unknown words respelt, or else without them, or else without any one word."""
    texts = [word.text for word in words]
    if all(word.scores for word in words):
        queries = [texts[:at] + texts[at + 1 :] for at in range(len(texts))]
    else:
        respelt = [word.text if word.scores else _respelt(index, word.text) for word in words]
        queries = [respelt, [word.text for word in words if word.scores]]
    retries = (
        Retry(query, len(selected.intersection(_with_all(index, read_words(index, query)))))
        for query in list(dict.fromkeys(" ".join(filter(None, own)) for own in queries))[:8]
        if query
    )
    return [retry for retry in retries if retry.problems]


def _respelt(index: SearchIndex, text: str) -> str:
    """Sizes apart, so that any order will do; or the nearest name."""
    if text[0].isdigit():
        return text.replace("x", " ") if "x" in text else ""
    names = {word for name in index.names for word in name.split()}
    return "".join(difflib.get_close_matches(text, sorted(names), 1, 0.75))
