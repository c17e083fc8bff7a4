"""What releases have promised, by subject. `PIN_NEW_NAMES=1 pytest` adds to the file."""

import os
import tomllib
from pathlib import Path

FILE = Path(__file__).with_name("fixtures") / "public_surface.toml"
# Their keys are data, such as the names of tools.
_OPEN_ENDED = {"toolchain", "left_out"}


def pinned():
    return {subject: text.split() for subject, text in tomllib.loads(FILE.read_text()).items()}


def require_pinned(subject, names):
    every, names = pinned(), sorted(set(names))
    promised = every.get(subject, [])
    gone = [name for name in promised if name not in names]
    assert not gone, f"{subject} has lost {gone}, which programs may rely on"
    if subject in every and names == promised:
        return
    new = [name for name in names if name not in promised]
    assert os.environ.get("PIN_NEW_NAMES"), f"{subject} gains {new} for good; set PIN_NEW_NAMES=1"
    every[subject] = names
    FILE.write_text("".join(f"'{key}' = '{' '.join(every[key])}'\n" for key in sorted(every)))


def require_pinned_json(subject, value):
    keys = set(_keys(value, ""))
    assert keys, f"{subject} gave no keys to check"
    require_pinned(f"json {subject}", keys)


def _keys(value, path):
    if isinstance(value, list):
        for item in value:
            yield from _keys(item, path)
    elif isinstance(value, dict):
        for key, item in value.items():
            yield path + key
            if key not in _OPEN_ENDED:
                yield from _keys(item, f"{path}{key}.")
