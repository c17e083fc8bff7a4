"""An id whose change the results no longer show. Its link still says what it was, and why not."""

from dataclasses import replace

import pandas as pd

from kernwatch.alerts import notices
from kernwatch.alerts.current import CurrentAlerts
from kernwatch.alerts.entries import NEVER
from kernwatch.model.alert import ACTIVE_STATES, Alert, Anchor, AnchorKernel
from kernwatch.model.alert_settings import AlertSettings
from kernwatch.model.metric import TIME
from kernwatch.store.anchors import unpack


def closed_alert(current: CurrentAlerts, anchor: Anchor) -> Alert:
    alert = replace(anchor.shown, id=anchor.alert)
    why, sentences = why_closed(current, anchor, unpack(anchor))
    evidence = [*sentences, *alert.evidence]
    alert = replace(alert, state="recovered", evidence=evidence, blames_commits=False)
    if why == "passed":
        is_noise = alert.verdict in ("slower", "faster") and alert.cause != "machine"
        alert = replace(alert, confirmed=False, cause="noise" if is_noise else alert.cause)
    for decision in (one for one in current.facts.decisions if one.alert == alert.id):
        state = "recovered" if decision.state in ACTIVE_STATES else decision.state
        alert = replace(alert, state=state, note=decision.note, link=decision.link)
    return alert


def why_closed(
    current: CurrentAlerts, anchor: Anchor, kernels: list[AnchorKernel]
) -> tuple[str, list[str]]:
    """For these of its kernels: a key of `notices.CLOSED`, and the sentences that say so."""
    why = _by_runs(current, anchor)
    found = not why and by_settings(current.settings, kernels, anchor.shown.metric, len(kernels))
    why, sentences = found or (why or "passed", [notices.CLOSED[why or "passed"]])
    return why, [*sentences, *elsewhere(current, anchor, kernels)]


def by_settings(
    settings: AlertSettings, gone: list[AnchorKernel], metric: str, total: int
) -> tuple[str, list[str]] | None:
    """As `why_closed`, if the settings hide any of the kernels that are `gone` from an alert."""
    if muted := [one for one in gone if settings.mutes(*one[:2])]:
        mutes = (own for own in settings.mute if any(own.covers(*one[:2]) for one in muted))
        first = notices.CLOSED["muted"]
        if len(muted) < total:
            first = f"Closed: {len(muted):,} of its {total:,} kernels are muted."
        return "muted", [first, *(notices.mute_sentence(own) for own in mutes if not own.has_ended)]
    for one in gone if metric == TIME.name else ():
        least = settings.min_change_of(*one[:2])
        # An anchor's levels are an early estimate, and its threshold is rounded.
        is_raised = least > 1.1 * max(one.threshold or 0, AlertSettings.min_change)
        levels = one.base_us or 0, one.head_us or 0
        if is_raised and max(levels) < min(levels) * (1 + 1.2 * least):
            return "min_change", [notices.CLOSED["min_change"], f"That is now {least:g}."]
    return None


def _by_runs(current: CurrentAlerts, anchor: Anchor) -> str:
    alert, facts = anchor.shown, current.facts
    runs = [alert.base_run, alert.run]
    if facts.hidden["run"].isin(runs).any():
        return "hidden"
    known = facts.runs[facts.runs.index.isin(runs)]
    if (known[["project", "device"]] != [alert.project, alert.device]).any(axis=None) or not (
        alert.run in known.index
        and known.at[alert.run, "branch"] == alert.branch
        and known.at[alert.run, "commit"].startswith(alert.commit)
        and f"{known.at[alert.run, 'date']:%Y-%m-%d}" == alert.date[:10]
    ):
        return "moved"
    if (line := current.lines.get(alert.line)) is None or alert.run not in line.runs["run"].values:
        return "dropped"
    return ""


def elsewhere(current: CurrentAlerts, anchor: Anchor, among: list[AnchorKernel]) -> list[str]:
    """Its link must not pass for an all-clear while its kernels are in another alert."""
    if (line := current.lines.get(current.facts.home(anchor))) is None:
        return []
    own = current.of(line)
    kernels = pd.DataFrame(among, columns=list(AnchorKernel._fields))
    places = set(own.findings.places(kernels).tolist())
    return [
        notices.kernels_elsewhere(entry.alert.id)
        for entry in own.listed
        if entry.alert.state in ACTIVE_STATES
        and entry.alert.kind != "improvement"
        and entry.alert.metric == anchor.shown.metric
        and not places.isdisjoint(entry.rows["series"][entry.rows["back"] == NEVER].tolist())
    ][-1:]


def closed_kernels(current: CurrentAlerts, alert: Alert) -> pd.DataFrame:
    """As `LineAlerts.kernels`, but for `op` and `dtype`."""
    anchor, runs = current.facts.by_id.get(alert.id), current.facts.runs
    rows = pd.DataFrame(unpack(anchor) if anchor else [], None, list(AnchorKernel._fields), object)
    rows = rows.astype(dict.fromkeys(("base_us", "head_us", "noise", "threshold"), float))
    return rows.assign(
        alert=alert.id,
        verdict=alert.verdict,
        cause=alert.cause,
        metric=alert.metric,
        checked=None,
        device=alert.device,
        clock=pd.Series([clock or None for clock in rows["clock"]], dtype=object),
        tags=pd.Series([[] for _ in rows.index], dtype=object),
        explanation=None,
        ratio=rows["head_us"] / rows["base_us"],
        calls=float("nan"),
        recovered=False,
        short_history=False,
        on_cpu=(runs.loc[runs.index == alert.run, "target"] == "cpu").any(),
    )
