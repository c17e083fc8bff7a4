"""Typed text as words, each with the problems that it finds."""

import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterator
from itertools import chain
from typing import NamedTuple

from kernwatch.history.search.index import Scores, SearchIndex, Sizes, input_types, other_shapes
from kernwatch.history.search.names import FILLER, MODELS, OPS, PARAMETERS, spaced, types_named
from kernwatch.model.problem import ProblemRecord

_LONGEST_NAME = 5
_THOUSANDS = r"\d{1,3}(?:[,._']\d{3}){1,4}(?!\d)"
_NUMBER = rf"(?:{_THOUSANDS}|\d{{1,18}}k?)"
_SIZES = re.compile(rf"{_NUMBER}(?:x{_NUMBER})*")
_WORD = re.compile(rf"(?:(?<![\d.]){_THOUSANDS}|[^\s,;()\[\]{{}}\"'`“”])+")
_SPELLINGS: dict[str, str | Callable[[re.Match[str]], str]] = {
    **MODELS,
    r"(?<=\d) (?=0\d\d(?!\d))": "",
    r"(\dk?) ?(?:[x×✕*]|by) ?(?=\d)": r"\1x",
    r"[\"']? ?[=:] ?[\"']?(?=\w)": "=",
    r"\b(b?fp?|b?float|int) (4|8|16|32|64)\b(?!x)": r"\1\2",
    # As in M4096_N4096_K4096.
    r"\b(?:[bmnk]\d+[_x]?){2,}\b": lambda found: " ".join(re.findall(r"[bmnk]\d+", found[0])),
}


class Word(NamedTuple):
    # Several typed words, if they make one name: "llama 3 70b".
    text: str
    scores: Scores


def read_words(index: SearchIndex, query: str) -> list[Word]:
    text = " ".join(unicodedata.normalize("NFKC", query).lower().split())
    for pattern, spelling in _SPELLINGS.items():
        text = re.sub(pattern, spelling, text)
    return list(_words(index, _WORD.findall(text), Counter()))


def in_order(index: SearchIndex, words: list[Word]) -> Scores:
    """Sizes that are typed apart may come in any order, but theirs is the best."""
    sizes = [_readings(word.text)[0] for word in words if _SIZES.fullmatch(word.text)]
    return _by_sizes(index, tuple(chain(*sizes))) if len(sizes) > 1 else {}


def _words(index: SearchIndex, typed: list[str], seen: Counter[str]) -> Iterator[Word]:
    typed = [own.strip("-_.:=!?/") for own in typed if re.search(r"[^\W_]", own)]
    while typed:
        if phrase := _phrase(index, typed):
            yield phrase
            typed = typed[len(phrase.text.split()) :]
            continue
        text, *typed = typed
        seen[text] += 1
        if FILLER.fullmatch(text) and spaced(text) not in index.names:
            continue
        scores = _find(index, text, seen[text])
        # A model hub's name starts with its publisher's.
        parts = re.split(r"[-_/]", re.sub(r"^[a-z][\w.-]*/(?=[a-z])", "", text))
        if scores or parts == [text] or "=" in text or types_named(text):
            yield Word(text, scores)
        else:
            yield from _words(index, parts, seen)


def _phrase(index: SearchIndex, typed: list[str]) -> Word | None:
    """The first words, if they are one name, or a parameter and its value."""
    first, *rest = typed[:_LONGEST_NAME]
    for count in range(len(rest), 0, -1):
        text = " ".join([first, *rest[:count]])
        if not types_named(rest[count - 1]) and (scores := _by_name(index, text)):
            return Word(text, scores)
    if rest and _is_parameter(index, first) and re.fullmatch(_NUMBER, rest[0]):
        scores = _by_parameter(index, first, rest[0])
        # In "causal 1024", the number is a size.
        if scores or first not in index.names:
            return Word(f"{first} {rest[0]}", scores)
    return None


def _find(index: SearchIndex, text: str, times: int = 1) -> Scores:
    if _SIZES.fullmatch(text):
        return _best(*(_by_sizes(index, sizes, times) for sizes in _readings(text)))
    if types := types_named(text):
        return {name: 1 for name, own in index.records.items() if types & input_types(own)}
    key, _, value = text.partition("=")
    if value and key in ("op", "type", "dtype", "tag", "backend", "model", "workload"):
        return _find(index, value)
    if value and _is_parameter(index, key):
        return _by_parameter(index, key, value)
    short = re.fullmatch(rf"([a-z_]+)({_NUMBER})", text)
    return (
        _best(_by_name(index, text), _by_id(index, text) if re.search(r"[\d-]", text) else {})
        | (_by_parameter(index, short[1], short[2]) if short else {})
    ) or (_by_name(index, text[:-1]) if text.endswith("s") else {})


def _readings(text: str) -> list[Sizes]:
    """128,256 is one size or two, and 4k is 4,096 or 4,000."""
    plain = re.sub(r"[^\dxk]", "", text).split("x")
    readings = [
        tuple(int(own.rstrip("k")) * (kilo if "k" in own else 1) for own in plain)
        for kilo in (1024, 1000)
    ]
    if re.fullmatch(r"[1-9]\d*([,_][1-9]\d*)+", text):
        readings.append(tuple(map(int, re.split("[,_]", text))))
    return list(dict.fromkeys(readings))


def _by_sizes(index: SearchIndex, wanted: Sizes, times: int = 1) -> Scores:
    """Side by side and in this order. The more of a problem they are, the better."""
    scores, length = {}, len(wanted)
    for name, runs in index.sizes.items():
        places = [
            (at, run)
            for run in runs
            if wanted[0] in run
            for at in range(len(run))
            if run[at : at + length] == wanted
        ]
        if len(places) >= times:
            share = min(1, length * len(places) / sum(map(len, runs)))
            scores[name] = 1 + share + 0.1 * any(at == 0 for at, _ in places)
        elif length == 4 and wanted in other_shapes(index.records[name]):
            scores[name] = 1
    return scores


def _is_parameter(index: SearchIndex, key: str) -> bool:
    return key in index.parameters or key in PARAMETERS or key in ("m", "n")


def _by_parameter(index: SearchIndex, key: str, text: str) -> Scores:
    values: set[object] = {text, *(name.lower() for name in types_named(text))}
    if re.fullmatch(_NUMBER, text):
        values |= {sizes[0] for sizes in _readings(text) if len(sizes) == 1}
    values |= {int(text == "true")} if text in ("true", "false") else set()
    wanted = set(map(str, values))

    def score(problem: ProblemRecord) -> float:
        own = {name.lower(): str(value).lower() for name, value in problem.params.items()}
        if key in own:
            # A layout's first part is that of the image.
            return 2 * (own[key] in wanted or own[key].partition("_")[0] in wanted)
        # Only a conv's n is its batch.
        others = set(PARAMETERS.get(key, ())) - ({"n"} if problem.family != "conv" else set())
        return any(own.get(name) in wanted for name in others)

    return {name: own for name, problem in index.records.items() if (own := score(problem))}


def _by_name(index: SearchIndex, text: str) -> Scores:
    """A whole name is best, then a whole word of one, then a part. Numbers are always whole."""
    atoms = spaced(text).split()
    if not atoms or all(atom[0].isdigit() for atom in atoms):
        return {}
    body = " ?".join(
        rf"(?<![\d.]){re.escape(atom)}(?![\d.])" if atom[0].isdigit() else " ?".join(atom)
        for atom in atoms
    )
    if " " in text and text[-1].isdigit():
        # In "llama 8" and "conv 3", the number is a size and not the start of 8B or 3D.
        body += r"(?! b| d$| x \d)"
    last = text.split()[-1]
    patterns: dict[str, float] = {rf"^{body}$": 3, rf"\b{body}\b": 2}
    # A tag may run its words together, as llama70bskinny does. But Gemma is no GEMM.
    if (len(last) > 2 or last[0].isdigit()) and text not in OPS:
        patterns[rf"\b{body}"] = 1
        patterns |= {text: 0.5} if len(text) > 3 and text.isalpha() else {}
    found = [
        (worth, scores)
        for pattern, worth in patterns.items()
        for name, scores in index.names.items()
        if re.search(pattern, name)
    ]
    return _best(*({name: worth * own for name, own in scores.items()} for worth, scores in found))


def _by_id(index: SearchIndex, text: str) -> Scores:
    """A piece of an id, such as h32x8 or 4096-nt-f16."""
    piece = re.compile(rf"(?<![^-x=]){re.escape(text)}" + r"(?!\d)" * text[-1].isdigit(), re.I)
    return {name: 2 for name in index.records if piece.search(name)}


def _best(*several: Scores) -> Scores:
    best: Scores = {}
    for scores in several:
        best |= {name: own for name, own in scores.items() if own > best.get(name, 0)}
    return best
