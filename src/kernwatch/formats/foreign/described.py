"""What the text around a person's table says of its problems, where no column does."""

import re
from collections.abc import Callable
from functools import cached_property
from typing import TypeVar

from kernwatch.errors import InputError
from kernwatch.formats.foreign.devices import devices_in
from kernwatch.formats.foreign.headings import usual_columns
from kernwatch.formats.foreign.sheet import MissingFlagError, Sheet
from kernwatch.formats.foreign.titles import Title, masks_in, spaced, types_in
from kernwatch.formats.problem_lists.shapes import shape_columns
from kernwatch.formats.table import Columns

T = TypeVar("T")
# Words that make another problem, by the columns that would state it.
_TELLING = {
    ("op",): r"backward|bwd|[dw]grad|grouped(?! query)",
    ("scaling",): r"(?:block|row|tensor|channel) ?(?:scale[ds]?|scaling|wise)|scaled(?! dot)",
    ("bias",): "bias",
    ("activation",): "relu|gelu|silu|swiglu",
    ("window",): "sliding window|swa",
    ("trans_a", "trans_b"): "transposed|nt|tn|tt",
    ("variant",): "sparse|alibi|dropout|varlen|paged|softcap",
}
SIZE = re.compile(r"\b([A-Za-z]\w{0,30}) ?= ?(\d++(?:,\d{3}\b)*+[^\s,;)]*+)")
_NEGATED = re.compile(r" (?:no|non|not|without) \w+| \w+ (?:false|none|off)(?= )")


class Described:
    """One table's. A title's word is read, or named in a refusal."""

    def __init__(self, sheet: Sheet, title: Title) -> None:
        self.sheet, self.title = sheet, title

    def require_stated(self, columns: Columns) -> None:
        if "problem" in columns:
            return
        for text in (*self.title.texts, self.sheet.file_name):
            words = _NEGATED.sub("", spaced(text))
            for names, pattern in _TELLING.items():
                if {*names}.isdisjoint(columns) and (found := re.search(f" ({pattern}) ", words)):
                    raise InputError(
                        f"{text[:120]!r} says {found[1]}, and no column does. Add the column "
                        f"{' or '.join(names)}, or take that word out if it is not of these rows."
                    )

    @cached_property
    def sizes(self) -> dict[str, str]:
        """Such as `N=512, K=4096`, or `batch = 4`."""
        pairs = (pair for text in self.title.texts[::-1] for pair in SIZE.findall(text))
        named = {usual_columns((name.lower(),))[0]: size for name, size in pairs}
        return {name: named[name] for name in named.keys() & shape_columns() - {"causal"}}

    @cached_property
    def device(self) -> str | None:
        named = next(filter(None, map(devices_in, self.title.texts)), [])
        return named[0] if len(named) == 1 else None

    @cached_property
    def dtype(self) -> str:
        named, text = self._nearest(types_in)
        if len(named) == 1:
            self.sheet.assume(f"The type is {min(named)}, by the title {text[:80]!r}.")
            return min(named)
        if named and not self.sheet.hints.dtype:
            raise MissingFlagError(
                f"{text[:120]!r} names the types {' and '.join(sorted(named)[:5])}. Add a column "
                "dtype, and out_dtype for the result's; or give --dtype."
            )
        return self.sheet.dtype_name("f16")

    @cached_property
    def is_causal(self) -> bool:
        named, text = self._nearest(masks_in)
        if len(named) == 1:
            mask = "causal" if True in named else "not causal"
            self.sheet.assume(f"The attention is {mask}, by the title {text[:80]!r}.")
            return True in named
        return self.sheet.is_causal()

    def _nearest(self, find: Callable[[str], set[T]]) -> tuple[set[T], str]:
        return next(((own, text) for text in self.title.texts if (own := find(text))), (set(), ""))
