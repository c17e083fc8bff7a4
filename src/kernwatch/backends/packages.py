"""The versions of the packages that a user's kernel file imports. None of them is imported."""

import importlib.util
import sys
from functools import cache
from importlib import metadata
from pathlib import Path

from kernwatch.backends.content import content_hash
from kernwatch.ops.files import KernelFile


def imported_versions(file: KernelFile) -> dict[str, str]:
    """But for torch and Triton, which their backends describe."""
    names = set(file.imports) - {*sys.stdlib_module_names, "torch", "triton"}
    return {name: version for name in sorted(names) if (version := package_version(name))}


@cache
def package_version(name: str) -> str | None:
    """One that is not from an index, such as a checkout, goes by its content."""
    if (spec := importlib.util.find_spec(name)) is None:
        return None
    places = [Path(place) for place in spec.submodule_search_locations or [str(spec.origin)]]
    if all(place.parent.name.endswith("-packages") for place in places):
        found = [*metadata.distributions(name=name)]
        found = found or [*map(metadata.distribution, _distributions().get(name, ()))]
        if found and not any(own.read_text("direct_url.json") for own in found):
            return found[0].version
    files = (
        file
        for place in places
        for file in [place, *place.rglob("*")]
        if file.is_file() and file.suffix != ".pyc" and ".git" not in file.parts
    )
    return f"files-{content_hash(files)[:12]}"


_distributions = cache(metadata.packages_distributions)
