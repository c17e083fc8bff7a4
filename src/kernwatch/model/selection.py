"""Selections: which problems and kernels a command or a page is about."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

from kernwatch.errors import InputError
from kernwatch.model.dtypes import FP8, parse_dtype
from kernwatch.model.problem import ProblemRecord
from kernwatch.model.workload import Step, Workload

_ENDS_FLAGS = re.compile(r"\s*(default\s*$|([a-z_]+=[\w.]+\+)*flags=)")


@dataclass(frozen=True)
class Selection:
    """Each field is named as its flag. An empty field admits everything."""

    suite: tuple[str, ...] = ()
    op: tuple[str, ...] = ()
    dtype: tuple[str, ...] = ()
    tag: tuple[str, ...] = ()
    backend: tuple[str, ...] = ()
    variant: tuple[str, ...] = ()
    problem: tuple[str, ...] = ()
    workload: tuple[str, ...] = ()
    problems: Path | None = None
    kernels: tuple[Path, ...] = ()
    step: Step = field(default_factory=Step)
    # What the names in `workload` stand for: see `history.workloads.resolved`.
    workloads: tuple[Workload, ...] = field(default=(), repr=False)

    @classmethod
    def parse(
        cls,
        problems: Path | None = None,
        kernels: Iterable[Path] | None = None,
        step: Step | None = None,
        **given: Iterable[str] | None,
    ) -> "Selection":
        """From flags or URL parameters, each repeated or comma-separated.

        Ops and ids are taken as given, since a store may hold an op that is not installed.
        """
        values = {name: _split(texts or ()) for name, texts in given.items()}
        values["op"] = tuple(op.lower() for op in values.get("op", ()))
        values["dtype"] = tuple(
            dtype
            for text in values.get("dtype", ())
            for dtype in (FP8 if text.lower() in ("fp8", "f8") else [parse_dtype(text)])
        )
        if (step := step or Step()) != Step() and not problems:
            raise InputError("--phase, --batch, --seq and --tp go with --problems config.json.")
        return cls(
            problems=problems, kernels=tuple(kernels or ()), step=step, workloads=(), **values
        )

    @property
    def names_lists(self) -> bool:
        """Whether it replaces the default suite by other built-in problems."""
        return bool(self.suite or self.problems or self.workload)

    def admits(self, problem: ProblemRecord, tags: Iterable[str]) -> bool:
        return (
            (not self.op or problem.op in self.op)
            and (not self.dtype or problem.dtype in self.dtype)
            and (not self.problem or problem.id in self.problem)
            and (not self.tag or not set(self.tag).isdisjoint(tags))
        )

    def parameters(self) -> dict[str, tuple[str, ...]]:
        """The fields in use, as URL parameters."""
        return {name: getattr(self, name) for name in SELECTION_KEYS if getattr(self, name)}


# Those that name no file.
SELECTION_KEYS = ("suite", "op", "dtype", "tag", "backend", "variant", "problem", "workload")


def _split(texts: Iterable[str]) -> tuple[str, ...]:
    parts: list[str] = []
    for text in texts:
        in_flags = False
        for part in text.split(","):
            # Compiler flags may hold commas of their own.
            if in_flags and not _ENDS_FLAGS.match(part):
                parts[-1] += f",{part}"
            else:
                parts.append(part)
                in_flags = "flags=" in part
    return tuple(dict.fromkeys(part.strip() for part in parts if part.strip()))
