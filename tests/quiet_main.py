"""Twelve quiet nights of 165 kernels on main, and pull requests to hold against them."""

from dataclasses import replace

from kernwatch.model.run import Checkpoint
from made_up import sha
from nights import kernels, night

KERNELS = [*kernels(55), *kernels(20, ["torch"]), *kernels(8, ["plugin"])[:15]]
IREE, PLUGIN = KERNELS[:110], KERNELS[150:]
TWENTY = IREE[-20:]
MAIN = [f"c{day}" for day in range(1, 13)]
TOOLCHAINS = {
    "iree": {"iree-compiler": "1", "iree-runtime": "1"},
    "torch": {"torch": "2"},
    "plugin": {"torch": "2"},
}
NEW_CODE = {"code_hash": "new"}
NEW_COMPILER = {"toolchain": {"iree-compiler": "2", "iree-runtime": "1"}}
NEW_RUNTIME = {"toolchain": {"iree-compiler": "2", "iree-runtime": "2"}}
SKIPPED = {"status": "built", "clock": None}


def made(day, slower=None, changes=None, *, canaries=1, **options):
    """`slower` and `changes` give some kernels a factor and other values; None leaves one out."""

    def fields(kernel):
        usual = {"code_hash": str(kernel), "toolchain": TOOLCHAINS[kernel.backend]}
        change = (changes or {}).get(kernel, {})
        return None if change is None else usual | {"tags": [kernel.dtype]} | change

    options = {"of": KERNELS, "ancestors": MAIN[: day - 1][::-1]} | options
    data = night(day, lambda kernel: (slower or {}).get(kernel, 1), fields, **options)
    if canaries:
        times = {"compute": 30.0 * canaries, "memory": 50.0 * canaries, "launch": 2.0}
        data.checkpoints.append(
            Checkpoint(card="0", phase="start", time=data.run.date, canaries_us=times)
        )
    return data


def pull_request(*arguments, base=(), **options):
    """A head of #7. It forks at main's last night, or at the commits `base`, which follow that."""
    line = [*base, *MAIN[::-1]]
    data = made(20, *arguments, **{"commit": "head", "ancestors": line} | options)
    revision = replace(
        data.run.revision, branch="topic", pull_request=7, base_line=[sha(name) for name in line]
    )
    data.run = replace(data.run, revision=revision)
    return data


def shard(number, name="head"):
    """The options of one shard of four."""
    of = KERNELS[number - 1 :: 4]
    return {"of": of, "id": f"{name}-{number}", "group": name, "shard": number, "shards": 4}


def each(of, value):
    return dict.fromkeys(of, value)
