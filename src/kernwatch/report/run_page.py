"""One run as an HTML page that needs no other file, no script and no network."""

import base64
import io
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import Any

import jinja2
import pandas as pd
from markupsafe import Markup
from PIL import Image

from kernwatch.alerts.listing import list_alerts
from kernwatch.history.results import reason_patterns
from kernwatch.history.runs import Scope
from kernwatch.model.alert import Alert
from kernwatch.model.metric import count_of, format_noise, format_ratio, format_time
from kernwatch.model.run import FAILURES, now
from kernwatch.model.workload import ONLY_TRACKED
from kernwatch.report import cells
from kernwatch.report.comparison import ComparisonReport
from kernwatch.report.links import alert_url
from kernwatch.report.markdown import left_out_sentence
from kernwatch.report.records import to_records
from kernwatch.report.style import STATUS_NAMES, implementation
from kernwatch.secrecy import redact
from kernwatch.settings import Settings
from kernwatch.store.database import Store

_TEMPLATE = Path(__file__).with_name("run_page.html")
_MOST_ROWS, _MOST_GROUPS, _LONGEST_TEXT = 100, 20, 600
_SIGNS = {
    **dict.fromkeys(("slower", "regression"), "▲"),
    **dict.fromkeys(("faster", "improvement"), "▼"),
    **dict.fromkeys(("broken", "failure"), "✖"),
    **dict.fromkeys(("worse", "codegen"), "◆"),
    "fixed": "✔",
}


@dataclass(frozen=True)
class Chart:
    heading: str
    description: str
    png: bytes

    @property
    def address(self) -> Markup:
        """With fewer colours it takes a third of the bytes."""
        image = Image.open(io.BytesIO(self.png)).convert("RGB")
        image.quantize(128, Image.Quantize.FASTOCTREE).save(small := io.BytesIO(), "png")
        return Markup(f"data:image/png;base64,{base64.b64encode(small.getvalue()).decode()}")


def run_page(
    store: Store,
    own: pd.DataFrame,
    results: pd.DataFrame,
    comparison: ComparisonReport | None,
    charts: Sequence[Chart],
    settings: Settings,
) -> str:
    """`own` is the run's row of `list_runs`."""
    (run,) = to_records(own)
    statuses = results["status"].mask(results["suspect"].notna(), "suspect")
    return _template().render(
        run=run,
        comparison=comparison,
        **_changes(comparison),
        alerts=_alerts(store, run, settings),
        failures=_failures(results),
        statuses=statuses.value_counts().to_dict(),
        charts=charts,
        written=now(),
        most_groups=_MOST_GROUPS,
        signs=_SIGNS,
        status_names=STATUS_NAMES,
        implementation=implementation,
        cells=cells,
        only_tracked=ONLY_TRACKED,
        alert_url=partial(alert_url, settings=settings),
    )


@cache
def _template() -> jinja2.Template:
    environment = jinja2.Environment(
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        finalize=_shown,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"count_of": count_of, "time": format_time, "ratio": format_ratio}
    environment.filters["noise"] = format_noise
    return environment.from_string(_TEMPLATE.read_text(encoding="utf-8"))


def _shown(value: Any) -> Any:
    if type(value) is not str:
        return value
    text = redact(value)
    return text if len(text) <= _LONGEST_TEXT else f"{text[:_LONGEST_TEXT]}…"


def _changes(comparison: ComparisonReport | None) -> dict[str, Any]:
    if comparison is None:
        return {"mood": "unknown", "rows": [], "changed": 0, "notes": []}
    rows = comparison.rows[comparison.notable]
    mood = "good" if comparison.gate == "passed" else "unknown"
    return {
        "mood": "bad" if comparison.has_regression else mood,
        "rows": to_records(rows.head(_MOST_ROWS)),
        "changed": len(rows),
        "notes": list(filter(None, [*comparison.notes, left_out_sentence(comparison)])),
    }


def _alerts(store: Store, run: dict[str, Any], settings: Settings) -> list[Alert] | None:
    """A pull request has none. That the collector is overdue says nothing of this run."""
    if run["pull_request"] is not None:
        return None
    alerts = list_alerts(
        store, Scope(run["project"], run["branch"], run["device"]), settings=settings
    )
    return [alert for alert in alerts if alert.kind != "stale"]


def _failures(results: pd.DataFrame) -> list[dict[str, Any]]:
    """By reason, the commonest first."""
    failed = results[results["status"].isin([*FAILURES, "invalid"])]
    failed = failed.assign(reason=failed["reason"].fillna("").astype(str))
    groups = failed.groupby(["status", reason_patterns(failed["reason"])], sort=False)
    return [
        {
            "status": status,
            "reason": "The first: " * (rows["reason"].nunique() > 1) + rows["reason"].iloc[0],
            "count": len(rows),
            "kernels": to_records(rows[["problem", "backend", "variant"]].head(3)),
        }
        for (status, _), rows in sorted(groups, key=lambda group: -len(group[1]))
    ]
