"""The events of a Chrome trace, decoded a chunk at a time."""

import re
from collections.abc import Iterable, Iterator

import msgspec

from kernwatch.errors import InputError

_START = re.compile(rb'"traceEvents"\s*:\s*\[|\A\s*\[(?=\s*\{)')
_BETWEEN = re.compile(rb'\}\s*,\s*(?=\{\s*")')
_NOT_FINITE = re.compile(rb"(?<=:)\s*-?(?:inf(?:inity)?|nan)(?=\s*[,}])", re.I)
_LONGEST_EVENT = 32 << 20
_ABSENT = msgspec.Raw()


class EventArgs(msgspec.Struct, frozen=True, gc=False):
    operator: int | None = msgspec.field(default=0, name="External id")
    correlation: int | None = 0
    # Left as text, since few events need them.
    dims: msgspec.Raw = msgspec.field(default=_ABSENT, name="Input Dims")
    types: msgspec.Raw = msgspec.field(default=_ABSENT, name="Input type")
    strides: msgspec.Raw = msgspec.field(default=_ABSENT, name="Input Strides")
    values: msgspec.Raw = msgspec.field(default=_ABSENT, name="Concrete Inputs")


class TraceEvent(msgspec.Struct, gc=False):
    cat: str | None = None
    name: str = ""
    pid: int | str | None = None
    tid: int | str | None = None
    ts: float = 0.0
    dur: float = 0.0
    args: EventArgs = EventArgs()


_decode = msgspec.json.Decoder(list[TraceEvent], strict=False).decode


def is_trace(start: str) -> bool:
    return bool(re.match(r'\s*(\{\s*".*?(?<=")traceEvents"\s*:|\[\s*\{.{0,999}"ph")', start, re.S))


def read_events(chunks: Iterable[bytes]) -> Iterator[list[TraceEvent]]:
    """`chunks` are UTF-8. A cut within an event leaves no valid JSON, and so shows."""
    pending, is_inside = b"", False
    for chunk in chunks:
        pending += chunk
        if not is_inside and (start := _START.search(pending)):
            pending, is_inside = pending[start.end() :], True
        for cut in _last_cuts(pending) if is_inside else ():
            events, is_last = _events(b"[%b]" % pending[: cut.start() + 1])
            if events is not None:
                yield events
                if is_last:
                    return
                pending = pending[cut.end() :]
                break
        if len(pending) > _LONGEST_EVENT:
            raise InputError("It has an event of over 32 MiB. Export the trace again.")
    events, _ = _events(b"[" + pending)
    if events is None or not is_inside:
        raise InputError(
            "The trace is cut short, so its calls cannot be counted. Copy or export it again."
        )
    yield events


def _last_cuts(data: bytes) -> Iterator[re.Match[bytes]]:
    """A few places that seem to lie between events, from the end backwards."""
    at, tries = len(data), 8
    while tries and (at := data.rfind(b"}", 0, at)) >= 0:
        if cut := _BETWEEN.match(data, at):
            tries -= 1
            yield cut


def _events(data: bytes, *, repaired: bool = False) -> tuple[list[TraceEvent] | None, bool]:
    """The list that `data` starts with, or None if it is open; and whether more follows."""
    try:
        return _decode(data), False
    except msgspec.ValidationError as error:
        raise InputError(f"An event is not as torch.profiler writes it: {error}.") from error
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        found = re.search(r"\(byte (\d+)\)", str(error))
        at = int(found[1]) if found else 0
        if "trailing characters" in str(error):
            return _decode(data[: data.rindex(b"]", 0, at) + 1]), True
        if "truncated" in str(error) or at >= len(data) - 1:
            return None, False
        if not repaired:
            # The profiler writes a rate over no time as inf, and kernels' names in any encoding.
            text = _NOT_FINITE.sub(b"null", data).decode(errors="replace")
            return _events(text.encode(), repaired=True)
        near = data[max(0, at - 40) : at + 20].decode(errors="replace")
        raise InputError(f"It is not valid JSON near {near!r}. Export it again.") from error
