"""Choosing the cards of a run, and locking them.

A GPU that cannot be used is an error, never a quiet CPU run. A card times for one process on the
whole machine, and one job never runs twice on a store.
"""

import errno
import os
import re
import stat
import tempfile
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

from kernwatch import files
from kernwatch.errors import InputError, JobError
from kernwatch.model.device import Card, Peak, listed_peaks
from kernwatch.model.kernel import digest
from kernwatch.model.run import now
from kernwatch.runner.measure import host
from kernwatch.runner.timings import Part, timed
from kernwatch.runner.worker import Worker, WorkerError

_VENDOR_NAMES = {"amd": "AMD", "nvidia": "NVIDIA"}
_USUAL_TARGETS = {"amd": "gfx942", "nvidia": "sm_90"}
_MAX_GPUS = 1024
_LOCK_VARIABLE = "KERNWATCH_LOCK_DIR"
_SHARED_MEMORY, _RUN_LOCK = Path("/dev/shm"), Path("/run/lock")
_HOLDER_BYTES = 200


def parse_gpus(text: str) -> list[int]:
    """`3-7` or `0,2,4-5`."""
    indices: list[int] = []
    for part in text.split(","):
        match = re.fullmatch(r"\s*(\d{1,9})(?:-(\d{1,9}))?\s*", part)
        first, last = (int(match[1]), int(match[2] or match[1])) if match else (1, 0)
        if not first <= last < _MAX_GPUS:
            raise InputError(f"--gpus {text!r} is not a list of GPUs. Write it like 0, 3-7 or 0,2.")
        indices += range(first, last + 1)
    return list(dict.fromkeys(indices))


def choose_cards(
    device: str | None,
    gpus: str | None,
    pass_env: Collection[str] = (),
    survey: Worker | None = None,
) -> list[Card]:
    """`device` is `cpu`, `gpu`, or None for the GPU if the machine has one.

    `survey` is an idle one that was started ahead.
    """
    if device == "cpu" and gpus:
        raise InputError("--gpus does not go with --device cpu; leave one of them out.")
    wanted = parse_gpus(gpus or "0")
    if device == "cpu" or not (device or gpus or host.gpu_evidence()):
        return [host.cpu_card()]
    return pick_gpus(visible_gpus(pass_env, survey=survey), wanted)


def likely_gpus(gpus: str | None) -> list[Card]:
    """A guess that needs no torch, and is good only for starting spare workers."""
    targets = [_USUAL_TARGETS[vendor] for vendor in host.gpu_evidence()][:1]
    wanted = parse_gpus(gpus or "0")
    return [Card("", target, index) for target in targets for index in wanted]


def cards_for_target(
    target: str, gpus: str | None, pass_env: Collection[str] = (), survey: Worker | None = None
) -> list[Card]:
    """For kernels that are already built, whose target decides between the CPU and a GPU."""
    if target == "cpu":
        if gpus:
            raise InputError("These kernels were built for the CPU, so leave --gpus out.")
        return [host.cpu_card()]
    wanted = parse_gpus(gpus or "0")
    instead = f"These kernels were built for {target}; measure them on a machine that has one."
    return pick_gpus(visible_gpus(pass_env, instead, survey), wanted)


@timed(Part.CARDS)
def visible_gpus(
    pass_env: Collection[str] = (),
    instead: str = "To measure the CPU instead, give --device cpu.",
    survey: Worker | None = None,
) -> list[Card]:
    """At least one, or an error that says why not, and what to do `instead`."""
    if cards := list(_survey(survey or pass_env, "gpus")):
        return cards
    evidence = host.gpu_evidence()
    if not evidence:
        raise JobError(f"This machine shows no AMD or NVIDIA GPU. {instead}")
    vendor, sign = next(iter(evidence.items()))
    raise JobError(
        f"This machine has an {_VENDOR_NAMES[vendor]} GPU ({sign}) that cannot be used: "
        f"{_survey(pass_env, 'why_unusable', vendor)} {instead}"
    )


def pick_gpus(visible: Sequence[Card], wanted: Sequence[int]) -> list[Card]:
    if missing := [index for index in wanted if index >= len(visible)]:
        raise InputError(
            f"There is no GPU {missing[0]}: {len(visible)} are visible, numbered from 0 after any "
            "*_VISIBLE_DEVICES mask. Correct --gpus."
        )
    cards = [visible[index] for index in wanted]
    if len({card.device for card in cards}) > 1:
        listing = ", ".join(f"GPU {card.index} is {card.device}" for card in cards)
        raise InputError(
            f"One run takes one kind of device, but {listing}. Collect each separately."
        )
    return cards


def measured_peaks(card: Card, dtypes: Iterable[str], pass_env: Collection[str] = ()) -> list[Peak]:
    """For the roofline of a device that data/devices.csv does not list."""
    if listed_peaks(card.device):
        return []
    return _peaks(card, tuple(sorted(set(dtypes))), tuple(pass_env))


def _peaks(card: Card, dtypes: Sequence[str], pass_env: Collection[str]) -> list[Peak]:
    with timed(Part.CANARIES, whole=True):
        return list(_survey(pass_env, "peaks", card, list(dtypes)))


def idle_survey(pass_env: Collection[str]) -> Worker:
    return Worker("kernwatch.runner.measure.gpus:MachineSurvey", pass_env=pass_env, idle=True)


def _survey(source: Worker | Collection[str], method: str, *arguments: Any) -> Any:
    """`source` is an idle survey, or the `pass_env` for a new one."""
    try:
        with source if isinstance(source, Worker) else idle_survey(source) as worker:
            worker.start()
            return worker.call(method, *arguments, timeout=300)
    except WorkerError as error:
        raise JobError(
            f"torch could not inspect this machine: {error}. Check torch's installation and the "
            f"driver.\n{error.log}"
        ) from error


@contextmanager
def lock_job(store: Path, job: object) -> Iterator[None]:
    def refuse(holder: str) -> None:
        raise JobError(
            f"This collection is already running{holder}, so this start does nothing. Wait for "
            "it, or end it with SIGTERM, which keeps what it has measured. --time-budget keeps "
            "a night from running into the next."
        )

    path = Path(f"{store}.job-{digest(job)[:12]}")
    path.parent.mkdir(parents=True, exist_ok=True)
    with suppress(FileExistsError):  # A store's file system may lack the links that `_open` makes.
        path.touch(exist_ok=False)
    with _locked(path, refuse):
        yield


@contextmanager
def lock_cards(cards: Sequence[Card], say: Callable[[str], None]) -> Iterator[None]:
    """Waits for the cards, after `say` has said for whom. A `say` that raises prevents the wait.

    Everyone locks in the same order, so no two wait for each other. Do not nest it. Partitions
    that share a UUID share a lock, and one run may use them all. The CPU has one lock.
    """

    def announce(card: Card, holder: str) -> None:
        say(f"Waiting for {card.label}, which another kernwatch command is using{holder}.")

    with ExitStack() as held:
        for name, card in sorted({_file_name(card): card for card in cards}.items()):
            for folder in lock_folders():
                try:
                    held.enter_context(_locked(folder / name, partial(announce, card)))
                except OSError as error:
                    raise JobError(
                        f"Cannot lock {card.label} with {folder / name}: {error.strerror}. "
                        f"Correct that, or set {_LOCK_VARIABLE} for everyone on this machine to a "
                        "folder that all may write to."
                    ) from error
        yield


def lock_folders() -> list[Path]:
    """/tmp will not do, since a systemd service may have its own.

    Everyone may write to /dev/shm, but logind may remove a user's files from it at logout. It
    leaves /run/lock alone, which some distributions keep for root.
    """
    if named := os.environ.get(_LOCK_VARIABLE):
        if not Path(named).is_absolute():
            raise JobError(f"{_LOCK_VARIABLE} is {named!r}. Give the folder's absolute path.")
        return [Path(named)]
    return [_SHARED_MEMORY, _RUN_LOCK] if os.access(_RUN_LOCK, os.W_OK) else [_SHARED_MEMORY]


def _file_name(card: Card) -> str:
    """Never from the index, which depends on the mask, or a host name, which a container changes.

    GPUs that report neither a UUID nor a PCI address share one lock.
    """
    name = "cpu" if card.vendor == "cpu" else f"gpu-{digest(card.uuid or card.pci)[:16]}"
    return f"kernwatch-{name}.lock"


@contextmanager
def _locked(path: Path, when_taken: Callable[[str], None]) -> Iterator[None]:
    """Linux frees the lock of a process that dies, and no child process inherits it."""
    while True:
        descriptor = _open(path)
        try:
            if not stat.S_ISREG(os.fstat(descriptor).st_mode):
                raise OSError(errno.EINVAL, "Not a regular file", str(path))
            if not files.lock(descriptor, path):
                holder = os.pread(descriptor, _HOLDER_BYTES, 0).decode(errors="replace").strip()
                when_taken(f" ({holder})" if holder else "")
                with timed(Part.LOCK):
                    files.lock(descriptor, path, wait=True)
            if not _is_at(descriptor, path):
                continue  # The last holder removed this file, and others will lock its successor.
            try:
                if os.fstat(descriptor).st_nlink == 1:  # A hard link may be to any file.
                    _write_holder(descriptor)
                yield
            finally:
                with suppress(OSError):  # Another user's file stays, and is used again.
                    path.unlink()
            return
        finally:
            os.close(descriptor)


def _open(path: Path) -> int:
    """Without O_CREAT, which fs.protected_regular refuses for another user's file."""
    while True:
        try:
            return files.open_to_lock(path, os.O_NOFOLLOW | os.O_NONBLOCK)
        except FileNotFoundError:
            # The file gets its name only once every user may open it, whatever our umask is.
            with tempfile.NamedTemporaryFile(dir=path.parent) as new, suppress(FileExistsError):
                os.fchmod(new.fileno(), 0o666)
                os.link(new.name, path)


def _is_at(descriptor: int, path: Path) -> bool:
    try:
        return os.path.samestat(os.fstat(descriptor), path.lstat())
    except FileNotFoundError:
        return False


def _write_holder(descriptor: int) -> None:
    holder = f"process {os.getpid()}, user id {os.getuid()}, on {os.uname().nodename}"
    text = f"{holder}, since {now()[:16]} UTC".ljust(_HOLDER_BYTES)
    with suppress(OSError):  # A file that we may only read, or a full disk.
        os.pwrite(descriptor, text.encode(), 0)
