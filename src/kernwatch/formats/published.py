"""The folders that `publish` writes: their names, and the manifest that says an upload is whole.

Runs of one commit may share a folder, and so may other tools' files. So every file's name carries
a mark of its run and of how far that run had got. Two machines never write to one name unless they
hold the same results, and a listing alone tells an import what is new, or half uploaded.
"""

import hashlib
import json
import re
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, field
from datetime import datetime

from kernwatch.errors import InputError, KernwatchError
from kernwatch.formats.records import from_record
from kernwatch.formats.sources import DAMAGED, MAX_FILE_BYTES, File
from kernwatch.model.hashing import digest
from kernwatch.model.run import RunData

FORMAT = 1
MANIFEST, RUN_FILE = "manifest.json", "run.jsonl.gz"
_MARKED = re.compile(
    r"(?P<what>.*?)\.(?P<mark>[\w-]*\.kw-[0-9a-f]{6}-(?P<state>[0-9a-f]{12}))\.(?P<end>.*)"
)


class NotWholeError(KernwatchError):
    """The upload is still going on, or was cut."""


@dataclass(frozen=True, order=True)
class Progress:
    """How far a part of a run has got. A part only ever grows."""

    complete: bool
    results: int
    checkpoints: int


Parts = Mapping[str, Progress]


@dataclass(frozen=True)
class Content:
    size: int
    sha256: str

    @classmethod
    def of(cls, data: bytes) -> "Content":
        return cls(len(data), hashlib.sha256(data).hexdigest())


@dataclass(frozen=True)
class Manifest:
    format: int
    parts: dict[str, Progress]
    files: dict[str, Content]


def state_of(parts: Parts) -> str:
    return digest({name: vars(progress) for name, progress in parts.items()})[:12]


def covers(held: Parts, parts: Parts) -> bool:
    return all(name in held and held[name] >= progress for name, progress in parts.items())


def progress_of(parts: Iterable[RunData]) -> dict[str, Progress]:
    return {
        part.run.id: Progress(part.complete, len(part.measurements), len(part.checkpoints))
        for part in parts
    }


@dataclass(frozen=True)
class Place:
    """Where a run's files go."""

    folder: str
    mark: str
    parts: dict[str, Progress]

    @classmethod
    def of(cls, run: str, parts: list[RunData]) -> "Place":
        first, progress = parts[0].run, progress_of(parts)
        date, number = datetime.fromisoformat(first.date), first.revision.pull_request
        folder = f"{date:%Y-%m-%d}.sha_{first.revision.commit}.timestamp_{int(date.timestamp())}"
        label = re.sub(r"[^A-Za-z0-9]+", "-", first.device)[:40].strip("-")
        if number is not None:  # Scripts take each folder at the top for a night of main's.
            folder, label = f"pull-requests/{number}/{folder}", f"pr-{number}-{label}"
        return cls(folder, f"{label}.kw-{digest(run)[:6]}-{state_of(progress)}", progress)

    def name(self, plain: str) -> str:
        return plain.replace(".", f".{self.mark}.", 1)

    def with_manifest(self, files: Mapping[str, bytes]) -> dict[str, bytes]:
        """Under their marked names, in the order to send them."""
        named = {self.name(plain): data for plain, data in files.items()}
        manifest = Manifest(FORMAT, self.parts, {name: Content.of(named[name]) for name in named})
        return named | {self.name(MANIFEST): json.dumps(asdict(manifest), indent=1).encode()}

    def is_of_same_run(self, upload: "Upload") -> bool:
        return upload.mark.rpartition("-")[0] == self.mark.rpartition("-")[0]


@dataclass
class Upload:
    """The files in one folder that have one mark, by their plain names."""

    folder: str
    mark: str
    state: str
    files: dict[str, File] = field(default_factory=dict)

    def manifest(self) -> Manifest:
        try:
            record = json.loads(self._read(MANIFEST))
            if isinstance(record, dict) and record.get("format", FORMAT) != FORMAT:
                raise InputError("A newer kernwatch published it. Upgrade this one.")
            return from_record(Manifest, record)
        except (ValueError, RecursionError):
            raise NotWholeError("its manifest is cut short or damaged") from None

    def run_file(self, manifest: Manifest) -> bytes:
        """Only if the upload is whole. The other files are not fetched: their sizes must do."""
        sizes = {_base_name(file): file.size for file in self.files.values()}
        lacking = [name for name, own in manifest.files.items() if sizes.get(name) != own.size]
        if lacking:
            raise NotWholeError(f"{lacking[0]} is missing or cut short")
        data = self._read(RUN_FILE)
        if Content.of(data) != manifest.files.get(_base_name(self.files[RUN_FILE])):
            raise NotWholeError("its run file is not the one in its manifest")
        return data

    def _read(self, plain: str) -> bytes:
        try:
            with self.files[plain].open() as stream:
                return stream.read(MAX_FILE_BYTES + 1)
        except (KeyError, FileNotFoundError, InputError):
            raise NotWholeError(f"it has no {plain.partition('.')[0]} file") from None
        except (OSError, *DAMAGED) as error:
            raise InputError(f"Cannot read it: {error}.") from None


def split_uploads(files: Iterable[File]) -> tuple[list[Upload], list[File]]:
    """What `publish` wrote, and the other files. One that the user named counts as another."""
    uploads: dict[tuple[str, str], Upload] = {}
    others = []
    for file in files:
        folder, _, name = file.name.rpartition("/")
        if not file.named and (match := _MARKED.fullmatch(name)):
            key = folder, match["mark"]
            upload = uploads.setdefault(key, Upload(folder or ".", match["mark"], match["state"]))
            upload.files[f"{match['what']}.{match['end']}"] = file
        else:
            others.append(file)
    return list(uploads.values()), others


def _base_name(file: File) -> str:
    return file.name.rpartition("/")[2]
