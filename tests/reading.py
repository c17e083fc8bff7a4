"""Reading a file's text without a store."""

from kernwatch.formats.foreign import read_sheet
from kernwatch.formats.foreign.checks import checked
from kernwatch.formats.foreign.labels import to_results
from kernwatch.formats.foreign.sheet import Hints


def accounted(sheet):
    """Each row that was read is kept, refused, omitted or a summary."""
    others = len(sheet.refused) + len(sheet.omitted) + sheet.summaries
    assert sheet.read == len({row.line for row in sheet.rows}) + others
    return sheet


def sheet_of(name, *lines, **hints):
    return accounted(read_sheet(name, "\n".join(lines).encode(), Hints(**hints).parsed()))


def results_of(name, *lines, **hints):
    sheet = sheet_of(name, *lines, **hints)
    assert not sheet.refused
    device = sheet.device or "MI300X"
    return to_results([checked(row, device) for row in sheet.rows], sheet.stated.clock)
