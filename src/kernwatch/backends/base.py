"""What a backend is. The harness owns inputs, checking, the clock and the cache."""

import importlib
import math
import pkgutil
import resource
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Real
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

from kernwatch.model.device import VENDORS, Card
from kernwatch.model.kernel import Kernel
from kernwatch.model.metric import Metric
from kernwatch.ops import Launch, Problem, Unsupported

if TYPE_CHECKING:
    from torch import Tensor


class BuildError(Exception):
    """The compiler refused a kernel. The same source would fail again, so this is cached."""

    def __init__(self, reason: str, log: str = "") -> None:
        super().__init__(reason)
        self.log = log


@dataclass(frozen=True)
class Source:
    """Everything that decides a build, apart from the target and the compiler's versions."""

    text: str
    flags: Sequence[str] = ()
    # The content of other files, by their names.
    files: Mapping[str, bytes] = field(default_factory=dict)
    # Of packages that only this source uses.
    versions: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Code:
    """What a build made: a hash of the device code and its launch, and statistics if any."""

    hash: str | None
    stats: dict[str, Any] | None = None
    # Values for the backend's `metrics`. They are cached with the build.
    metrics: Mapping[str, float] = field(default_factory=dict)
    # The size of what is shipped to run the kernel.
    binary_bytes: int | None = None
    # The compiler's share of the CPU time, where `compile` also does other work.
    compile_s: float | None = None
    # Why it has no hash.
    remark: str | None = None


def cpu_seconds() -> float:
    """Of this process and of its children that have ended."""
    used = map(resource.getrusage, (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
    return sum(usage.ru_utime + usage.ru_stime for usage in used)


def declared_in(package: str, name: str) -> list[Any]:
    """The items of each module's tuple `name`, so that a new op edits no list of ops."""
    found = pkgutil.iter_modules(importlib.import_module(package).__path__, f"{package}.")
    return [own for one in found for own in getattr(importlib.import_module(one.name), name, ())]


class BadMetric(Exception):
    """A backend gave a value that cannot be stored."""


class Backend(ABC):
    """A way to build and run kernels, such as a compiler or a library.

    The main process reads the class attributes and calls `environment` and `export`. So a backend's
    module imports torch or a compiler only inside the methods that build and run, in a worker.
    """

    # This default never grows: a backend gets only the ops that it was written for.
    ops: ClassVar[Sequence[str]] = ("gemm", "conv", "attention")
    # For each op, the parameters that it handles among those that an id spells as `name=value`.
    op_params: ClassVar[Mapping[str, Sequence[str]]] = {}
    # The numbers besides the time that its `Code` and `Launch` may give.
    metrics: ClassVar[Sequence[Metric]] = ()
    vendors: ClassVar[Sequence[str]] = VENDORS
    # The keys that a variant may set; `flags` admits extra compiler flags.
    variant_keys: ClassVar[Sequence[str]] = ()
    # A module to look for, and the pip requirements of a toolchain to make where it is missing.
    module: ClassVar[str] = "torch"
    requirements: ClassVar[Sequence[str]] = ()
    # Modules that `load` may import, for a worker to import while it waits for its turn on a GPU.
    # Importing them must not open a card.
    slow_imports: ClassVar[Sequence[str]] = ()
    # False if torch's events cannot bracket the backend's work.
    on_torch_stream: ClassVar[bool] = True
    # For code that NVIDIA's driver compiles when it is loaded: a class, as `module:Class`, that
    # takes a card and has `load(folder)`. It is run in parallel before any timing.
    preloader: ClassVar[str | None] = None
    # True if `runtime_versions` changes whenever its kernels can, and so proves equal code.
    is_library: ClassVar[bool] = False

    def __init_subclass__(cls, **options: Any) -> None:
        """A subclass has code of its own, which its parent's versions do not cover."""
        super().__init_subclass__(**options)
        cls.is_library = vars(cls).get("is_library", False)

    def has_op(self, op: str) -> bool:
        return op in self.ops

    def unhandled_params(self, problem: Problem) -> list[str]:
        """Those that the problem sets and this backend would ignore."""
        handled = self.op_params.get(problem.op, ())
        return [name for name in problem.named_params if name not in handled]

    def versions_prove_code(self, problem: Problem) -> bool:
        """Whether equal `runtime_versions` mean equal code for this problem."""
        return self.is_library

    def environment(self, target: str) -> dict[str, str]:
        """Variables that must be set before the worker starts."""
        return {}

    def compiler_versions(self) -> dict[str, str]:
        """What builds depend on. A backend with nothing to build ahead of time has none."""
        return {}

    def runtime_versions(self) -> dict[str, str]:
        """What times depend on, beside the built code and the driver."""
        return {}

    def source(self, kernel: Kernel, target: str) -> Source | None:
        """What to compile, or None if there is nothing to build. Must be quick."""
        return None

    def compile(self, kernel: Kernel, source: Source, target: str, folder: Path) -> Code:
        """Build into `folder`, without a GPU. The folder may be moved to another machine."""
        raise Unsupported("this backend has a source but no compile method")

    def export(self, folder: Path) -> None:  # noqa: B027
        """Make a built folder's copy of a build fit for the backend's own tools."""

    def release(self, card: Card) -> None:  # noqa: B027
        """Free device memory that is kept outside torch. Called after each kernel."""

    @abstractmethod
    def load(
        self, kernel: Kernel, inputs: Sequence["Tensor"], card: Card, folder: Path | None
    ) -> Launch:
        """Bind a kernel to inputs shaped as `kernel.problem.inputs`. `folder` holds its build."""


def checked_metrics(backend: Backend, values: Mapping[str, Any]) -> dict[str, float]:
    declared = {metric.name for metric in backend.metrics}
    for name, value in values.items():
        if name not in declared:
            raise BadMetric(f"the metric {name!r} is not declared; add it to the backend's metrics")
        if not isinstance(value, Real) or not math.isfinite(value):
            raise BadMetric(f"the metric {name} is {value!r:.40}; give a finite number, or none")
    return {name: float(value) for name, value in values.items()}
