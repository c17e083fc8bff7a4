"""A user's kernel file and tuning spec, as each commit of a checkout has them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from kernwatch.errors import InputError, JobError
from kernwatch.formats.kernel_files import read_kernel_file, read_spec
from kernwatch.git import run_git
from kernwatch.model.kernel import Kernel, TuningSpec, digest, flags_of, mlir_file_of
from kernwatch.ops.files import FileProblem
from kernwatch.runner.build.cache import cache_root
from kernwatch.runner.kernel_files import list_files
from kernwatch.runner.toolchains import Toolchains


def content_of(kernel: Kernel) -> str:
    """A hash of what decides a kernel's builds, and is not part of its name."""
    problem, named = kernel.problem, filter(None, map(mlir_file_of, flags_of(kernel.variant)))
    return digest(
        problem.file.hash if isinstance(problem, FileProblem) else None,
        kernel.spec and kernel.spec.content.hex(),
        [file.read_bytes().hex() for file in named if file.is_file()],
    )


@dataclass(frozen=True)
class OwnFiles:
    kernel: Kernel
    # From the top of the checkout. None for what is the same at every commit.
    file: Path | None
    spec: Path | None

    @classmethod
    def find(cls, kernel: Kernel, repo: Path, ends: Sequence[str]) -> "OwnFiles | None":
        top = (repo / run_git(repo, "rev-parse", "--show-cdup")).resolve()
        typed = kernel.problem.facts.file if isinstance(kernel.problem, FileProblem) else None
        file = _committed(Path(typed), top, ends) if typed else None
        spec = _committed(_spec_path(kernel.spec, top, ends), top, ends) if kernel.spec else None
        return cls(kernel, file, spec) if file or spec else None

    @property
    def paths(self) -> list[Path]:
        return [path for path in (self.file, self.spec) if path]

    def kernel_in(self, top: Path, target: str, toolchains: Toolchains, timeout: float) -> Kernel:
        """Raises `JobError` if the commit that is checked out there does not have it."""
        kernel = self.kernel
        if self.spec and kernel.spec:
            try:
                kernel = replace(kernel, spec=read_spec(str(top / self.spec), kernel.spec.name))
            except InputError as error:
                raise JobError(f"it has no readable {self.spec}") from error
        if not self.file:
            return kernel
        read = read_kernel_file(top / self.file)
        if not read.fault and read.file.backend != kernel.backend:
            raise JobError(f"its {self.file} is on the backend {read.file.backend}")
        (listing,) = list_files([read], target, toolchains, timeout)
        if listing.fault:
            return replace(
                kernel, problem=replace(listing.problems[0], facts=kernel.problem.record())
            )
        problem = next((own for own in listing.problems if own.id == kernel.problem.id), None)
        if problem is None or not (read.file.is_mlir or kernel.variant in listing.variants):
            raise JobError(f"its {self.file} does not have {kernel}")
        # The build is shared with later runs, to which the clone's path would mean nothing.
        facts = replace(problem.facts, file=kernel.problem.record().file)
        return replace(kernel, problem=replace(problem, facts=facts))


def _spec_path(spec: TuningSpec, top: Path, ends: Sequence[str]) -> Path:
    """A stored build has only a copy. That stands for the one file that got its content here."""
    if not spec.path.is_relative_to(cache_root()):
        return spec.path
    blob = run_git(top, "hash-object", "--no-filters", "--", str(spec.path))
    log = "log", "--first-parent", "-m", "--no-renames", "--format=", "--name-only", "-z"
    listing = run_git(top, *log, f"--find-object={blob}", "..".join(ends), "--")
    names = set(listing.split("\0")) - {""}
    return top / names.pop() if len(names) == 1 else spec.path


def _committed(path: Path, top: Path, ends: Sequence[str]) -> Path | None:
    """A stored build has the path as it was typed, perhaps at the top of the checkout."""
    for whole in (path.resolve(), (top / path).resolve()):
        if whole.is_relative_to(top):
            inside = whole.relative_to(top)
            listing = "--literal-pathspecs", "ls-tree", "--name-only"
            if all(run_git(top, *listing, end, "--", str(inside)) for end in ends):
                return inside
    return None
