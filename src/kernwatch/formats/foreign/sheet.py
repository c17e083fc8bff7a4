"""Every reader's input and output, and how a format is declared."""

import re
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

from kernwatch.errors import InputError, unknown
from kernwatch.formats.foreign.cells import MICROSECONDS, backend_in, is_model
from kernwatch.formats.foreign.devices import has_fnuz, usual_device
from kernwatch.formats.foreign.titles import Title, masks_in, says_backward, types_in
from kernwatch.formats.problem_lists.calls import UnknownWord
from kernwatch.formats.problem_lists.listed import Listed, Unstated
from kernwatch.formats.store_data import StoreData
from kernwatch.formats.table import Cells, Columns, Table
from kernwatch.formats.workloads import other_fp8
from kernwatch.model.alert import Triage
from kernwatch.model.device import listed_target
from kernwatch.model.dtypes import FP8, parse_dtype
from kernwatch.model.kernel import DEFAULT_VARIANT
from kernwatch.model.problem import ProblemRecord
from kernwatch.model.run import NOW, RunData, is_now, parse_new_commit, parse_new_date
from kernwatch.ops import Problem, parse_problem

UNITS = ("tflops", *MICROSECONDS)
# These name no family, so the device decides between each one's OCP type and its FNUZ twin.
_ANY_FP8 = {
    **dict.fromkeys(("fp8", "f8", "float8", "e4m3", "fp8e4m3", "fp8_e4m3"), "f8E4M3FN"),
    **dict.fromkeys(("bf8", "bfp8", "e5m2", "fp8e5m2", "fp8_e5m2"), "f8E5M2"),
}
_FNUZ = {"f8E4M3FN": "f8E4M3FNUZ", "f8E5M2": "f8E5M2FNUZ"}
# Columns that people add to any table, and that say nothing of the problem.
REMARKS = frozenset(
    ("", "index", "id", "no", "unnamed_0", "note", "notes", "comment", "comments", "remark")
) | {"remarks", "description"}


def is_any_fp8(text: str) -> bool:
    return text.strip().lower() in _ANY_FP8


@dataclass(frozen=True)
class Hints:
    """What the user says of the files. Each field is named as its flag."""

    project: str | None = None
    commit: str | None = None
    branch: str | None = None
    date: str | None = None
    device: str | None = None
    backend: str | None = None
    problem: str | None = None
    dtype: str | None = None
    head_dim: int | None = None
    causal: bool = False
    equal_seqlens: bool = False
    unit: str | None = None
    # For files that are compared or drawn, not stored: missing labels get defaults.
    lenient: bool = False
    # The backend of a file that would otherwise be guessed.
    likely_backend: str | None = None

    def parsed(self) -> "Hints":
        """Checked, and with the commit, the date and the type in their usual spelling."""
        for name, value in vars(self).items():
            if isinstance(value, str) and not value.strip():
                raise InputError(f"--{name} is empty. Give it a value, or leave it out.")
        if self.problem and not is_model(self.problem):
            parse_problem(self.problem)
        if self.unit not in (None, *UNITS):
            raise unknown("unit", str(self.unit), UNITS)
        return replace(
            self,
            commit=self.commit and parse_new_commit(self.commit),
            date=NOW if is_now(self.date) else self.date and parse_new_date(self.date),
            dtype=self.dtype
            and (self.dtype if is_any_fp8(self.dtype) else parse_dtype(self.dtype)),
        )


class Stated(NamedTuple):
    """What a file, or one row of it, says of its own run."""

    # Each tool times in its own way, so each has a clock of its own.
    clock: str = ""
    project: str | None = None
    commit: str | None = None
    branch: str | None = None
    date: str | None = None
    device: str | None = None


class Row(NamedTuple):
    """One timing as a file states it, before it is checked."""

    line: int
    problem: Problem | ProblemRecord
    backend: str
    time_us: float | None
    tflops: float | None = None
    variant: str = DEFAULT_VARIANT
    tags: tuple[str, ...] = ()
    code_hash: str | None = None
    status: str = "ok"
    reason: str | None = None
    # Half a unit of the last digit of `tflops`, for a tool that rounds it.
    rounding: float = 0.0
    suspect: str | None = None
    stated: Stated | None = None
    # The file's own number, where `time_us` was computed from a rate or a guessed unit.
    printed: float | None = None

    @property
    def key(self) -> tuple[str, str, str]:
        return self.problem.id, self.backend, self.variant

    def as_wrong(self, reason: str) -> "Row":
        return self._replace(status="wrong", reason=reason, time_us=None, printed=self.time_us)


class UnknownFormatError(InputError):
    """In a folder, such a file is skipped."""


class MissingFlagError(InputError):
    """No row of the file can be read until the user says more."""


class OmittedError(InputError):
    """A sound row that is not to be stored, as one of another device. The message is a clause."""


@dataclass
class Sheet:
    """One file. Another tool's gives `rows`; kernwatch's own give whole `runs`."""

    name: str
    hints: Hints
    # The device that the name of the file or of its folder gives.
    named_device: str | None = None
    # The clocks of other tools' times.
    tool_clocks: Collection[str] = ()
    # Such as gfx950, where the file says that it ran on one.
    stated_target: str | None = None
    format: str = ""
    is_run_file: bool = False
    is_export: bool = False
    stated: Stated = field(default_factory=Stated)
    # What the numbers of rows count: lines, or a JSON file's entries.
    counting: str = "line"
    rows: list[Row] = field(default_factory=list)
    runs: list[RunData] = field(default_factory=list)
    # Of a whole store's export: the same runs as their run files have them, and all else.
    whole: StoreData | None = None
    notes: list[Triage] = field(default_factory=list)
    read: int = 0
    # Rows that only sum up other rows.
    summaries: int = 0
    omitted: list[tuple[int, str]] = field(default_factory=list)
    refused: list[tuple[int, str]] = field(default_factory=list)
    assumptions: dict[str, None] = field(default_factory=dict)
    # The hints that the reader used.
    used: set[str] = field(default_factory=set)
    # Gives what a person wrote around the results, by line.
    prose: Callable[[], Iterable[tuple[int, str]]] = tuple
    # Of the tables that a person wrote, by the line of each header or subheading.
    titles: dict[int, Title] = field(default_factory=dict)

    @property
    def file_name(self) -> str:
        return self.name.rpartition("/")[2].lower()

    @property
    def device(self) -> str:
        """Empty if nothing names it."""
        flag, own = self.hints.device, self.stated.device
        name = (own or flag) if self.hints.lenient else (flag or own)
        return usual_device(name) if name else self.named_device or ""

    @property
    def target(self) -> str | None:
        return self.stated_target or listed_target(self.device)

    def ran_on(self, target: str) -> None:
        """The file names its target, such as `gfx942:sramecc+:xnack-`."""
        target = target.partition(":")[0].strip().lower()
        if self.stated_target not in (None, target):
            raise InputError(f"It has results of {self.stated_target} and {target}; split it.")
        if (listed := listed_target(self.device)) and listed != re.sub(
            "gfx94[01]", "gfx942", target
        ):
            raise MissingFlagError(
                f"It ran on {target[:40]}, but {self.device} is {listed}. Give the --device that "
                "ran it."
            )
        self.stated_target = target

    def ran_on_device(self, name: str) -> None:
        if (before := self.stated.device) and usual_device(before) != usual_device(name):
            raise InputError(f"It has results of {before} and {name}; split it.")
        self.stated = self.stated._replace(device=name)

    def written_by(self, tool: str) -> None:
        self.format, self.stated = tool, self.stated._replace(clock=tool)

    def assume(self, sentence: str) -> None:
        self.assumptions[sentence] = None

    def refuse(self, line: int, reason: object) -> None:
        self.refused.append((line, str(reason)))

    def backend(self, default: str | None = None, *, likely: str = "iree") -> str:
        """The flag, else the file's name, else the only backend that the tool runs."""
        self.used.add("backend")
        named = backend_in(self.file_name)
        if flag := self.hints.backend:
            if named and named != flag:
                self.assume(f"The backend is {flag}, by --backend; the file's name says {named}.")
            return flag
        if named:
            self.assume(f"The backend is {named}, by the file's name.")
            return named
        if default is None and not self.hints.lenient:
            raise MissingFlagError(
                "Neither the file nor its name says which backend ran. Give --backend NAME, such "
                f"as --backend {likely}."
            )
        backend = default or self.hints.likely_backend or likely
        self.assume(f"The backend is {backend}; --backend names another.")
        return backend

    def tools_backend(self, library: str) -> str:
        """For a tool that runs only its library, whatever the file's name says."""
        self.used.add("backend")
        return self.hints.backend or library

    def dtype(self, default: str) -> str:
        """For a file that names no type."""
        return self.parse_dtype(self.dtype_name(default))

    def dtype_name(self, default: str) -> str:
        """The flag, else the file's name, else the default if nothing in the file gainsays it."""
        self.used.add("dtype")
        if self.hints.dtype:
            return self.hints.dtype
        named, elsewhere = self._types_named
        if len(named) == 1:
            self.assume(f"The type is {min(named)}, by the file's name; --dtype names another.")
            return min(named)
        places = dict.fromkeys(sorted(named), "The file's name") | elsewhere
        if other := next((name for name in places if name != default), None):
            raise MissingFlagError(
                f"{places[other]} mentions {other}, and not all rows give their type. Give --dtype "
                "if they have one type, or else split the file."
            )
        self.assume(f"The type is {default}, {self._default}; --dtype names another.")
        return default

    @cached_property
    def _types_named(self) -> tuple[set[str], dict[str, str]]:
        found = {name: f"Line {at}" for at, text in self.prose() for name in sorted(types_in(text))}
        return types_in(self.file_name), found

    def is_causal(self) -> bool:
        """As `dtype_name`, for attention whose mask is not stated."""
        self.used.add("causal")
        if self.hints.causal:
            return True
        named, line = self._masks_named
        if len(named) == 1:
            self.assume(f"The attention is {'not ' * (False in named)}causal, by the file's name.")
            return True in named
        if named or line:
            place = "The file's name" if named else f"Line {line}"
            raise MissingFlagError(
                f"{place} mentions a causal mask, and not all rows say whether they have one. Give "
                "--causal if all do, take that word out if none does, or add a column causal."
            )
        self.assume(f"The attention is not causal, {self._default}; --causal says that it is.")
        return False

    @cached_property
    def _masks_named(self) -> tuple[set[bool], int]:
        line = next((at for at, text in self.prose() if True in masks_in(text)), 0)
        return masks_in(self.file_name), line

    def require_forward(self, fix: str) -> None:
        """For attention whose pass is not stated."""
        if place := self._backward_named:
            raise MissingFlagError(
                f"{place} mentions the backward pass, and not all rows say which they are of. "
                f"{fix}, or take that word out."
            )

    @cached_property
    def _backward_named(self) -> str:
        lines = (f"Line {at}" for at, text in self.prose() if says_backward(text))
        return "The file's name" if says_backward(self.file_name) else next(lines, "")

    @property
    def _default(self) -> str:
        return "the tool's default" if self.stated.clock else "since nothing says otherwise"

    def parse_dtype(self, text: str, device: str | None = None) -> str:
        """A plain `fp8` or `bf8` is in the device's family. `device` is a row's own."""
        if not (ocp := _ANY_FP8.get(text.strip().lower())):
            return parse_dtype(text)
        return _FNUZ[ocp] if self._has_fnuz(device) else ocp

    def on_device(self, listed: Listed) -> Problem:
        """The problem of a call that a reader of problem lists has parsed."""
        problem = listed.problem
        if listed.any_fp8:
            is_fnuz = any(str(value).endswith("FNUZ") for value in problem.params.values())
            if is_fnuz != self._has_fnuz():
                return other_fp8(problem) or problem
        return problem

    def _has_fnuz(self, device: str | None = None) -> bool:
        name = usual_device(device) if device and not self.hints.device else self.device
        is_fnuz, source = has_fnuz(self.stated_target or name), self.stated_target or name
        if is_fnuz is None and self.hints.dtype in FP8:
            self.used.add("dtype")
            is_fnuz, source = self.hints.dtype.endswith("FNUZ"), "--dtype"
        if is_fnuz is None and not self.hints.lenient:
            fix = "--dtype f8E4M3FNUZ for gfx942's, or --dtype f8E4M3FN for any other card's"
            raise MissingFlagError(
                "It does not say which family its fp8 is of. Give "
                f"{fix if name else '--device NAME, such as --device MI300X'}."
            )
        if is_fnuz is None:
            is_fnuz, source = True, "the MI300X"
        self.assume(f"fp8 is of the {'FNUZ' if is_fnuz else 'OCP'} family, as for {source}.")
        return is_fnuz

    def require_known(self, table: Table, known: Collection[str]) -> None:
        """A column that is not understood may make another problem of a row, so none is ignored."""
        filled = (
            table.heading(at)
            for at, name in enumerate(table.columns)
            if name not in known and name not in REMARKS
            if any("".join(cells[at : at + 1]).strip() for _, cells in table.rows)
        )
        refuse_columns(filled)

    def read_rows(self, table: Table, read_row: Callable[[int, Cells], Sequence[Row]]) -> None:
        self.each_row(table, lambda line, row: self.rows.extend(read_row(line, table.named(row))))

    def each_row(self, table: Table, take: Callable[[int, list[str]], None]) -> None:
        """A row that cannot be read is refused, and the others go on."""
        self.read += len(table.rows)
        for line, cells in table.rows:
            try:
                table.require_width(cells)
                take(line, cells)
            except InputError as error:
                self._leave_out(line, error)

    @contextmanager
    def reading(self, line: int) -> Iterator[None]:
        """As `each_row`, for one entry of a log or of JSON."""
        self.read += 1
        try:
            yield
        except InputError as error:
            self._leave_out(line, error)

    def _leave_out(self, line: int, error: InputError) -> None:
        if isinstance(error, MissingFlagError):
            raise error
        if isinstance(error, UnknownWord):
            self.refuse(line, f"It cannot be stored: {str(error).rstrip('.')}.")
        elif isinstance(error, OmittedError | Unstated):
            self.omitted.append((line, str(error).rstrip(".")))
        else:
            self.refuse(line, error)


def refuse_columns(headings: Iterable[str]) -> None:
    if names := [repr(heading[:60]) for heading in dict.fromkeys(headings)]:
        raise InputError(
            f"kernwatch does not know the column{'s' * (len(names) > 1)} {', '.join(names[:20])}, "
            "which may change what was measured. Give it a name that `kernwatch results` uses, "
            "such as trans_a or a backend's; or delete it if it changes nothing."
        )


class TableReader(NamedTuple):
    is_header: Callable[[Columns], bool]
    read: Callable[[Sheet, list[Table]], None]
    # Where another format has the same columns: whether the title or the name makes it this one.
    claims: Callable[[Sheet, Table], bool] = lambda _sheet, _table: True
    # The columns that each layout needs, that of the time first, to name one that a file has lost.
    headers: Sequence[Columns] = ()

    @classmethod
    def of(
        cls, headers: Sequence[Columns], read: Callable[[Sheet, list[Table]], None]
    ) -> "TableReader":
        """For tables that have all the columns of one of the headers."""
        return cls(lambda own: any(map(set(own).issuperset, headers)), read, headers=headers)


class LogReader(NamedTuple):
    """For text with no header. `fits` sees every file, in lower case, so it must be quick."""

    fits: Callable[[str], bool]
    read: Callable[[Sheet, str], None]


class JsonReader(NamedTuple):
    fits: Callable[[Sheet, Any], bool]
    read: Callable[[Sheet, Any], None]


class Format(NamedTuple):
    """A tool's files. Its module lists it in `FORMATS`."""

    # In an import's report, and as the clock of its times.
    name: str
    # Its row of the reference, in Markdown.
    about: str
    table: TableReader | None = None
    log: LogReader | None = None
    json: JsonReader | None = None
    # False for tables that people write, whose cells may quote any tool's output.
    is_tool: bool = True
