"""The model's dataclasses as JSON objects, checked against their annotations on the way in."""

from dataclasses import asdict
from typing import Any, TypeVar

import msgspec

T = TypeVar("T")


def to_record(value: Any) -> dict[str, Any]:
    """Empty values are left out: they are the defaults."""
    return {key: item for key, item in asdict(value).items() if item not in (None, [], {})}


def from_record(cls: type[T], record: Any) -> T:
    """Unknown keys are passed over, since a later release may add some. Raises ValueError."""
    # Python reads more than JSON can hold. This way NaN is null, and broken text is refused.
    return from_json(cls, to_json(record))


def from_json(cls: type[T], text: bytes | str) -> T:
    try:
        return msgspec.json.decode(text, type=cls)
    except msgspec.DecodeError as error:
        raise ValueError(str(error).replace("`$.", "`").replace(" - at ", " at ")) from None


def to_json(value: Any) -> bytes:
    """Without spaces. numpy's numbers are written as floats."""
    return msgspec.json.encode(value, enc_hook=float)
