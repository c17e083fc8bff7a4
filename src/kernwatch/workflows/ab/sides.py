"""What `--base` and `--head` say of a side, and the toolchains that follow from it."""

import re
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from kernwatch.backends.registry import backend_classes, get_backend
from kernwatch.errors import InputError, unknown
from kernwatch.formats.kernel_files import find_kernel_files, read_spec
from kernwatch.model.kernel import TuningSpec, split_flags, usual_name
from kernwatch.runner.measure.host import MASKS
from kernwatch.runner.releases import TOOLS, TORCH, tool_of, tool_toolchain
from kernwatch.runner.revision import IREE, TRITON
from kernwatch.runner.toolchains import Toolchain, Toolchains, resolve
from kernwatch.secrecy import HIDDEN, is_secret, redact
from kernwatch.settings import Settings

KEYS = (*TOOLS, "toolchain", "backend", "variant", "flags", "spec", "kernels", "env")
_REPEATABLE = ("flags", "kernels", "env")


@dataclass(frozen=True)
class Setup:
    """With no setting, it is what is installed."""

    # "base" or "head".
    name: str
    label: str
    # A release or a path, by the keys of `TOOLS`.
    tools: dict[str, str] = field(default_factory=dict)
    toolchain: str | None = None
    backend: str | None = None
    variant: str | None = None
    flags: tuple[str, ...] = ()
    spec: TuningSpec | None = None
    kernels: tuple[Path, ...] = ()
    env: dict[str, str] = field(default_factory=dict)

    @property
    def backends(self) -> set[str] | None:
        """Those whose built-in kernels its settings can change; None is all."""
        if self.toolchain or self.env or self.variant or self.backend or self.kernels:
            return None
        keys = {"flags"} if self.flags else set()
        keys |= {"spec"} if self.spec else set()
        return {
            name
            for name in backend_classes()
            if tool_of(name) in self.tools or keys.intersection(get_backend(name).variant_keys)
        }


def parse_side(name: str, texts: Sequence[str], settings: Settings) -> Setup:
    """Refuses what it can before anything is installed or built."""
    given: dict[str, list[str]] = {}
    for text in texts:
        key, has_value, value = text.partition("=")
        if not has_value:
            raise InputError(
                f"--{name} {text!r} is not KEY=VALUE, such as iree=3.11.0 or kernels=new/. The "
                f"keys are {', '.join(KEYS)}."
            )
        if key not in KEYS:
            raise unknown(f"key of --{name}", key, KEYS)
        if not value.strip():
            raise InputError(f"--{name} {key}= is empty. Give it a value, or leave it out.")
        if key in given and key not in _REPEATABLE:
            raise InputError(f"--{name} has {key}= twice. A side has one; keep one.")
        given.setdefault(key, []).append(value)
    one = {key: values[0].strip() for key, values in given.items()}
    if "toolchain" in one and (tools := one.keys() & TOOLS.keys()):
        raise InputError(f"--{name} has both toolchain= and {min(tools)}=. Keep one.")
    if "backend" in one:
        get_backend(one["backend"])
    find_kernel_files(kernels := tuple(map(Path, given.get("kernels", ()))))
    env = dict(_variable(name, text) for text in given.get("env", ()))
    shown = [text for text in texts if not text.startswith("env=")]
    shown += [f"env={variable}={shown_value(variable, env)}" for variable in env]
    return Setup(
        name,
        redact(" ".join(shown)) or "installed",
        {tool: one[tool] for tool in TOOLS if tool in one},
        one.get("toolchain"),
        one.get("backend"),
        usual_name(one["variant"]) if "variant" in one else None,
        tuple(flag for text in given.get("flags", ()) for flag in split_flags(text)),
        _spec(one["spec"], settings) if "spec" in one else None,
        kernels,
        env,
    )


def shown_value(variable: str, env: Mapping[str, str]) -> str:
    """What may be printed and stored of it."""
    if variable not in env:
        return "as inherited"
    return HIDDEN if is_secret(variable) else redact(env[variable])


def _variable(side: str, text: str) -> tuple[str, str]:
    if not (parts := re.fullmatch(r"([A-Za-z_]\w*)=(.*)", text, re.ASCII | re.DOTALL)):
        raise InputError(f"--{side} env= takes NAME=VALUE, as in env=OMP_NUM_THREADS=1.")
    if parts[1] in MASKS:
        raise InputError(f"Both sides run on one card, so leave {parts[1]} out; --gpus chooses it.")
    return parts[1], parts[2]


def _spec(text: str, settings: Settings) -> TuningSpec:
    """A file, or the name of one of the settings'."""
    return read_spec(settings.specs[text], text) if text in settings.specs else read_spec(text)


class SetupToolchains(Toolchains):
    """Its `env` is set for every worker of the side."""

    def __init__(
        self,
        side: Setup,
        shared: Mapping[str, str],
        find_links: Sequence[str],
        say: Callable[[str], None],
        pass_env: Collection[str],
    ) -> None:
        """`shared` has the toolchains that the settings and --toolchain give both sides."""
        tools = {
            tool: tool_toolchain(tool, own, find_links, say) for tool, own in side.tools.items()
        }
        own = {name: tools[tool] for name in backend_classes() if (tool := tool_of(name)) in tools}
        # A Triton kernel is launched through torch, and `torch.compile` writes Triton.
        for tool, other in ((TRITON, TORCH), (TORCH, TRITON)):
            if tool in tools and other not in shared:
                own.setdefault(other, tools[tool])
        if side.toolchain:
            named = resolve(side.toolchain, IREE, say, find_links)
            own = dict.fromkeys([IREE] if named.variables else backend_classes(), named)
        super().__init__({**shared, **own}, say, pass_env)
        self._env = side.env

    def installed(self, backend: str) -> Toolchain | None:
        return (found := super().installed(backend)) and self._with_env(found)

    def ensure(self, backend: str) -> Toolchain:
        return self._with_env(super().ensure(backend))

    def _with_env(self, toolchain: Toolchain) -> Toolchain:
        variables = dict(toolchain.variables) | self._env
        return replace(toolchain, variables=tuple(variables.items()))
