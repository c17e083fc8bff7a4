"""`kernwatch detect`"""

from operator import itemgetter
from pathlib import Path
from typing import Annotated

from typer import Argument

from kernwatch.cli.options import Format
from kernwatch.cli.output import Columns, print_records, say
from kernwatch.errors import InputError
from kernwatch.model.metric import count_of, format_ratio
from kernwatch.settings import load_settings

_COLUMNS: Columns = {
    "series": itemgetter("series"),
    ">position": itemgetter("position"),
    ">change": lambda row: format_ratio(row["ratio"]),
}


def detect(
    file: Annotated[
        Path, Argument(metavar="FILE", help="A CSV of series,position,value[,group,machine].")
    ],
    output_format: Format = "table",
) -> None:
    """Run the alerts' detector on a history of times, with no store."""
    from kernwatch.analysis.detect import DetectorSettings, detect_frame
    from kernwatch.formats.history import read_history
    from kernwatch.report.records import to_records

    history, settings = read_history(file), DetectorSettings(load_settings().alerts.min_change)
    try:
        changes = detect_frame(history, settings)
    except InputError as error:
        raise InputError(f"{file}: {error}") from error
    if output_format == "csv" and changes.empty:
        print(",".join(changes.columns))
    print_records(to_records(changes), output_format, _COLUMNS)
    say(f"{count_of(len(changes), 'change')} in {history['series'].nunique():,} series.")
