"""What a backend is. The harness owns inputs, checking, the clock and the cache."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

from kernwatch.model.device import VENDORS, Card
from kernwatch.model.kernel import Kernel
from kernwatch.ops import OPS

if TYPE_CHECKING:
    from torch import Tensor


class Unsupported(Exception):
    """The backend cannot express this kernel here. The message becomes the stored reason."""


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


@dataclass(frozen=True)
class Code:
    """What a build made: a hash of the device code and its launch, and statistics if any."""

    hash: str
    stats: dict[str, Any] | None = None


@dataclass(frozen=True)
class Launch:
    """A kernel that is ready to run on its inputs."""

    # Runs the kernel once. Work that is not on torch's stream must be done when it returns.
    call: Callable[[], Any]
    # Turns what `call` returned into the output tensor. Never timed.
    output: Callable[[Any], "Tensor"] = lambda result: result
    note: str | None = None


class Backend(ABC):
    """One implementer of kernels.

    The class attributes and `environment` are read in the main process, so a backend's module
    imports torch or a compiler only inside the other methods, which run in a worker.
    """

    ops: ClassVar[Sequence[str]] = OPS
    vendors: ClassVar[Sequence[str]] = VENDORS
    # The keys that a variant may set; `flags` admits extra compiler flags.
    variant_keys: ClassVar[Sequence[str]] = ()
    # A module to look for, and the pip requirements of a toolchain to make where it is missing.
    module: ClassVar[str] = "torch"
    requirements: ClassVar[Sequence[str]] = ()
    # False if torch's events cannot bracket the backend's work.
    on_torch_stream: ClassVar[bool] = True
    # True if `runtime_versions` changes whenever its kernels can, and so proves equal code.
    is_library: ClassVar[bool] = False

    def __init_subclass__(cls, **options: Any) -> None:
        """A subclass has code of its own, which its parent's versions do not cover."""
        super().__init_subclass__(**options)
        cls.is_library = vars(cls).get("is_library", False)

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

    def release(self, card: Card) -> None:  # noqa: B027
        """Give back device memory that is kept outside torch. Called after each kernel."""

    @abstractmethod
    def load(
        self, kernel: Kernel, inputs: Sequence["Tensor"], card: Card, folder: Path | None
    ) -> Launch:
        """Bind a kernel to inputs shaped as `kernel.problem.inputs`. `folder` holds its build."""
