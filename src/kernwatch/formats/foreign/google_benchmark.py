"""Google Benchmark's JSON, as named times. `iree` reads what iree-benchmark-module writes in it."""

import contextlib
import re
from typing import Any

from kernwatch.errors import InputError
from kernwatch.formats.foreign.cells import microseconds
from kernwatch.formats.foreign.named import backend_of, clean_text, named_problem
from kernwatch.formats.foreign.sheet import Format, JsonReader, Row, Sheet
from kernwatch.model.run import parse_date

TOOL = "google-benchmark"
# Before version 1.5, only its name marks an aggregate.
_OLD_NAME = re.compile(r"(.*?)(?:_(mean|median|stddev|BigO|RMS))?", re.S)
# The repetitions; an aggregate only where the tool was set to report nothing else.
PREFERRED = (None, "median", "mean")


def fits(_sheet: Sheet, value: Any) -> bool:
    if not (isinstance(value, dict) and isinstance(entries := value.get("benchmarks"), list)):
        return False
    return "context" in value or any(isinstance(e, dict) and "real_time" in e for e in entries)


def context_of(value: dict[str, Any]) -> dict[str, Any]:
    return context if isinstance(context := value.get("context"), dict) else {}


def take_date(sheet: Sheet, value: dict[str, Any]) -> None:
    with contextlib.suppress(InputError):
        sheet.stated = sheet.stated._replace(date=parse_date(str(context_of(value).get("date"))))


def read(sheet: Sheet, value: dict[str, Any]) -> None:
    if context_of(value).get("dry_run") == "true":
        raise InputError("It is of a dry run. Run the benchmarks without --benchmark_dry_run.")
    sheet.written_by(TOOL)
    take_date(sheet, value)
    sheet.counting, sheet.read = "entry", len(value["benchmarks"])
    # By name, and then by aggregate.
    rows: dict[str, dict[str | None, list[Row]]] = {}
    places: dict[str, object] = {}
    for line, entry in enumerate(value["benchmarks"], 1):
        try:
            name, aggregate = _name_and_aggregate(entry)
            if aggregate not in PREFERRED:
                sheet.summaries += 1
                continue
            place = entry.get("family_index"), entry.get("per_family_instance_index")
            if places.setdefault(name, place) != place:
                raise InputError(f"An earlier benchmark is also called {name[:80]!r}. Rename one.")
            row = _row(Row(line, named_problem(name), backend_of(sheet), None), entry)
            rows.setdefault(name, {}).setdefault(aggregate, []).append(row)
        except InputError as error:
            sheet.refuse(line, error)
    for own in rows.values():
        chosen, *others = (own[aggregate] for aggregate in PREFERRED if aggregate in own)
        sheet.rows += chosen
        sheet.summaries += sum(map(len, others))


def _name_and_aggregate(entry: Any) -> tuple[str, str | None]:
    if not isinstance(entry, dict) or not isinstance(entry.get("name"), str):
        raise InputError("It is not a benchmark with a name.")
    if entry.get("run_type") == "iteration":
        return entry["name"], None
    if "run_name" in entry and "aggregate_name" in entry:
        return str(entry["run_name"]), str(entry["aggregate_name"])
    old = _OLD_NAME.fullmatch(entry["name"])
    assert old
    return old[1], old[2]


def _row(row: Row, entry: dict[str, Any]) -> Row:
    """A user's counter, which is a number, may also be called `skipped`."""
    if entry.get("error_occurred") is True:
        reason = entry.get("error_message") or "the benchmark failed"
        return row._replace(status="run_failed", reason=clean_text(reason))
    if entry.get("skipped") is True:
        reason = entry.get("skip_message") or "the benchmark was skipped"
        return row._replace(status="unsupported", reason=clean_text(reason))
    # With manual timing, `real_time` is the manual time.
    time, unit = (str(entry.get(key, "")) for key in ("real_time", "time_unit"))
    return row._replace(time_us=microseconds(time, unit))


FORMATS = [
    Format(
        TOOL,
        about="""JSON. The name is `run_name`, and the time is the median `real_time` of the
        repetitions; without them, the aggregate `median`, or else `mean`. An error is `run_failed`,
        and a skip `unsupported`. A dry run is refused. With a kernel's id in `--problem` or in its
        name, the file is read as `iree-benchmark-module`'s.""",
        json=JsonReader(fits, read),
    ),
]
