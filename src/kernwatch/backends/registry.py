"""Finding backends: the built-in ones and those of the `kernwatch.backends` entry point."""

import pkgutil
import re
from collections.abc import Iterable
from functools import cache
from importlib.metadata import entry_points

from kernwatch.backends import Backend
from kernwatch.errors import JobError, unknown
from kernwatch.model.metric import BUILT_IN_METRICS, Metric
from kernwatch.ops.registry import NAME_PATTERN

_BUILT_IN = {
    "iree": "kernwatch.backends.iree:IreeBackend",
    "torch": "kernwatch.backends.torch:TorchBackend",
    "triton": "kernwatch.backends.triton:TritonBackend",
    "wave": "kernwatch.backends.wave:WaveBackend",
    "rocblas": "kernwatch.backends.torch:RocBlas",
    "hipblaslt": "kernwatch.backends.torch:HipBlasLt",
    "cublas": "kernwatch.backends.torch:CuBlas",
    "cublaslt": "kernwatch.backends.torch:CuBlasLt",
}
BUILT_IN = tuple(_BUILT_IN)


@cache
def backend_classes() -> dict[str, str]:
    """Each backend's name and its class, as `module:Class`."""
    plugins = {point.name: point.value for point in entry_points(group="kernwatch.backends")}
    return _BUILT_IN | {name: spec for name, spec in plugins.items() if name not in _BUILT_IN}


def get_backend(name: str) -> Backend:
    if name not in backend_classes():
        raise unknown("backend", name, backend_classes())
    return instantiate(backend_classes()[name])


@cache
def instantiate(spec: str) -> Backend:
    try:
        backend: Backend = pkgutil.resolve_name(spec)()
        _require_valid_metrics(backend)
    except Exception as error:
        raise JobError(f"Cannot load the backend {spec}: {error}. Repair its package.") from error
    return backend


def _require_valid_metrics(backend: Backend) -> None:
    taken = {"time", "time_us", *(metric.name for metric in BUILT_IN_METRICS)}
    for metric in backend.metrics:
        if not isinstance(metric, Metric) or not re.fullmatch(NAME_PATTERN, metric.name):
            raise ValueError(f"{metric!r} is no Metric named with lower-case letters, digits and _")
        if metric.name in taken:
            raise ValueError(f"the metric name {metric.name} is taken")
        taken.add(metric.name)


def declared_metrics(backends: Iterable[str]) -> list[Metric]:
    """What the results of these backends may carry. One name has one meaning."""
    found: dict[str, tuple[Metric, str]] = {}
    for name in sorted(set(backends)):
        for metric in get_backend(name).metrics:
            first, other = found.setdefault(metric.name, (metric, name))
            if first != metric:
                raise JobError(
                    f"The backends {other} and {name} declare the metric {metric.name} "
                    "differently. Rename one, or choose one of them with --backend."
                )
    return [*BUILT_IN_METRICS, *(metric for metric, _ in found.values())]
