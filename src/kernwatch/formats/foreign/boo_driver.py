"""Not yet read."""

from kernwatch.formats.foreign.sheet import Format

FORMATS: list[Format] = []
