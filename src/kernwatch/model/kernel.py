"""Kernels: a problem on one backend and variant, and what identifies their code."""

import hashlib
import json
import re
import shlex
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from kernwatch.errors import InputError

if TYPE_CHECKING:
    from kernwatch.ops import Problem

DEFAULT_VARIANT = "default"


class KernelKey(NamedTuple):
    """What identifies a kernel, also where its op's code is not installed."""

    problem: str
    backend: str
    variant: str

    def __str__(self) -> str:
        variant = "" if self.variant == DEFAULT_VARIANT else f" {self.variant}"
        return f"{self.problem} on {self.backend}{variant}"


@dataclass(frozen=True)
class TuningSpec:
    """Its kernels are the variant `spec=NAME`, so an edit is a change within one series."""

    name: str
    path: Path
    content: bytes = field(repr=False)

    @property
    def file_name(self) -> str:
        """Of a build's copy."""
        return f"tuning-spec{'.mlirbc' if self.path.suffix == '.mlirbc' else '.mlir'}"


def not_applied(spec: str) -> str:
    """The reason of a kernel that a spec leaves as it is."""
    return f"the tuning spec {spec} does not apply to it"


@dataclass(frozen=True)
class Kernel:
    """A problem on one backend and variant."""

    problem: "Problem"
    backend: str
    variant: str = DEFAULT_VARIANT
    tags: tuple[str, ...] = field(default=(), compare=False)
    # The one that its variant names, where it is to be built.
    spec: TuningSpec | None = field(default=None, compare=False)

    @property
    def params(self) -> dict[str, str]:
        """The variant's settings, such as `{"tile": "128x128x32", "stages": "3"}`."""
        return parse_variant(self.variant)

    @property
    def flags(self) -> list[str]:
        """The extra compiler flags that are part of the variant."""
        return flags_of(self.variant)

    @property
    def key(self) -> KernelKey:
        return KernelKey(self.problem.id, self.backend, self.variant)

    def __str__(self) -> str:
        return str(self.key)


def parse_variant(name: str) -> dict[str, str]:
    """A variant's name spells its settings: `key=value` joined by `+`, with `flags` last."""
    if name == DEFAULT_VARIANT:
        return {}
    settings, has_flags, flags = f"+{name}".partition("+flags=")
    params = {}
    for setting in settings.split("+")[1:]:
        match = re.fullmatch(r"([a-z_]+)=([\w.]+)", setting, re.ASCII)
        if match is None or match[1] in params:
            raise InputError(
                f"{name!r} is not a variant. Write `default`, or settings like "
                "form=named or stages=3+tile=128x128x32."
            )
        params[match[1]] = match[2]
    if has_flags:
        params["flags"] = shlex.join(split_flags(flags))
    return params


def split_flags(text: str) -> list[str]:
    try:
        return shlex.split(text)
    except ValueError as error:
        raise InputError(f"Cannot split the compiler flags {text!r}: {error}.") from error


def flags_of(variant: str) -> list[str]:
    """A Python file's variant is a plain name."""
    return shlex.split(parse_variant(variant).get("flags", "")) if "=" in variant else []


def mlir_file_of(flag: str) -> Path | None:
    """The file that a compiler flag names, if that is MLIR, as a tuning spec is."""
    path = Path(flag.partition("=")[2])
    return path if path.suffix in (".mlir", ".mlirbc") else None


def naming_file(flag: str, path: Path) -> str:
    return f"{flag.partition('=')[0]}={path}"


def without_flags(variant: str) -> str:
    return f"+{variant}".partition("+flags=")[0][1:] or DEFAULT_VARIANT


def variant_name(params: Mapping[str, object]) -> str:
    """The one name of a set of settings, whatever their order."""
    keys = sorted(params, key=lambda key: (key == "flags", key))
    return "+".join(f"{key}={params[key]}" for key in keys) or DEFAULT_VARIANT


def usual_name(variant: str) -> str:
    """Settings in their usual order. An imported variant may have any other name."""
    return variant_name(parse_variant(variant)) if "=" in variant else variant


def digest(*parts: object) -> str:
    """The one hash of cache keys, fingerprints and code: 32 hex digits, from JSON-like values."""
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:32]


_COMPILER = "iree-compiler"
_DRIVER = "driver"
LOCAL_BUILD = "iree-compiler-files"
"""The version of a compiler that may not be what its others say: a hash of its files' times."""


def runtime_of(versions: Mapping[str, str]) -> dict[str, str]:
    """The versions that can move a time while its binary stays the same.

    That is all but the machine's driver and IREE's compiler: Triton also launches kernels.
    """
    return {
        name: version
        for name, version in versions.items()
        if name != _DRIVER and not name.startswith(_COMPILER)
    }
