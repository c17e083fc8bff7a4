"""Tuning specs: the variant `spec=NAME`, and whether a spec applies to a kernel."""

import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from kernwatch.backends import BuildError, Source, Unsupported
from kernwatch.backends.iree import compiler
from kernwatch.model.kernel import Kernel, not_applied

_FLAG = "--iree-codegen-tuning-spec-path"
_CONFIGURED = re.compile(r".*(?:lowering_config|translation_info|compilation_info) = .*")


def with_spec(source: Source, kernel: Kernel) -> Source:
    """The spec's content decides the build, and where it was kept does not."""
    if kernel.spec is None:
        return source
    if not compiler.accepted_flag(_FLAG):
        raise Unsupported("this release of IREE takes no tuning spec")
    name = kernel.spec.file_name
    files = {**source.files, name: kernel.spec.content}
    return replace(source, flags=[*source.flags, f"{_FLAG}={name}"], files=files)


def prepared(source: Source, kernel: Kernel, folder: Path) -> Source:
    """With the spec in `folder`. One that does not apply would only repeat the default."""
    if kernel.spec is None:
        return source
    (path := folder.absolute() / kernel.spec.file_name).write_bytes(kernel.spec.content)
    plain = source.flags[:-1]
    flags = [*plain, f"{_FLAG}={path}"]
    try:
        configured = _configured(source.text, flags)
    except BuildError as error:
        log = error.log.replace(str(path), kernel.spec.path.name)
        line = re.match(rf"{re.escape(kernel.spec.path.name)}:\d+", log)
        if line or "tuning spec" in log:
            place = line[0].removesuffix(":0") if line else kernel.spec.path.name
            reason = str(error).replace(str(path), kernel.spec.path.name)
            raise SpecError(f"{place}: {reason}", log) from error
        return replace(source, flags=flags)  # The build says where the kernel's fault is.
    if not configured or configured == _configured(source.text, plain):
        raise Unsupported(not_applied(kernel.spec.name))
    return replace(source, flags=flags)


class SpecError(BuildError):
    """The fault is in the spec, and not in the kernel."""


def _configured(mlir: str, flags: Sequence[str]) -> list[str]:
    """What has its tiles before the compiler picks any, so even if it would pick the same."""
    dump = "--mlir-print-ir-after=iree-codegen-materialize-user-configs", "--mlir-disable-threading"
    return _CONFIGURED.findall(compiler.configure(mlir, [*flags, *dump]).stderr)
