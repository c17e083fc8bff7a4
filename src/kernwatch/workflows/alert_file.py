"""Saving one alert as an HTML file."""

from kernwatch.alerts.listing import alert_kernels, get_alert, kernel_history, triage_history
from kernwatch.history.runs import Scope
from kernwatch.model.metric import TIME
from kernwatch.report.documents import alert_document
from kernwatch.report.offline import offline_html
from kernwatch.workflows.context import Context


def alert_html(alert_id: str, context: Context) -> str:
    store, settings = context.open_store(for_reading=True), context.settings
    store.require_history()
    alert = get_alert(store, alert_id, settings=settings)
    kernels, worst = alert_kernels(store, [alert], settings=settings), None
    if alert.metric == TIME.name and len(kernels):
        first, scope = kernels.iloc[0], Scope(alert.project, alert.branch, alert.device)
        every = kernel_history(
            store,
            scope,
            first["problem"],
            settings=settings,
            around=(alert.base_commit, alert.commit),
        )
        wanted = first["backend"], first["variant"], first["clock"]
        own = (one for one in every if (one.backend, one.variant, one.clock) == wanted)
        worst = next((one for one in own if alert.commit in set(one.points["commit"])), None)
    decisions = triage_history(store, alert, settings=settings)
    return offline_html(alert_document(alert, kernels, decisions, worst))
