"""Three weeks of nights that end today, with one alert of each sort that a report has."""

from datetime import UTC, datetime, timedelta

from kernwatch.alerts.listing import set_triage
from kernwatch.model.workload import Call, Workload
from kernwatch.settings import Settings
from kernwatch.store.ingest import ingest
from kernwatch.store.workloads import add_workloads
from nights import Made, alerts, kernels
from team_project import HOSTILE, TeamRepository

TODAY, SKIPPED = 22, 18
ATTENTION = [
    Made(f"attention-b{n}-h8x2-s128x128-d64x64-f16", "iree", 99 * n, "") for n in range(1, 7)
]
GEMMS = kernels(6, ("iree", "triton"))
PRIVATE_LINK = "https://tracker.corp.example/PERF-1"


def date_of(day):
    return datetime.now(UTC).date() - timedelta(TODAY - day)


def dated(day):
    return dict.fromkeys(("date", "started"), f"{date_of(day)}T00:00:00Z")


def factor(kernel, day):
    """Still open since before the week, recovered in it, and accepted in it."""
    if kernel.backend == "triton":
        return (
            1.2
            if kernel.dtype == "bf16" and day >= 8
            else 1 + 0.4 * (kernel.dtype == "f16" and 12 <= day < 17)
        )
    return 1.3 if kernel in ATTENTION and day >= 19 else 1


def night_of(repository, day, factor, **header):
    def code(kernel):
        return {"code_hash": f"{kernel}{factor(kernel)}"}

    return repository.night(
        day, factor, code, of=[*GEMMS, *ATTENTION], noise=0.004, **dated(day), **header
    )


def fill(store, folder):
    """Returns the id of the accepted alert."""
    repository, runs = TeamRepository(folder), []
    for day in range(1, TODAY + 1):
        repository.land((f"{HOSTILE} (#41)", "Bo Chen") if day == 19 else f"Tidy up for day {day}")
        if day != SKIPPED:
            runs.append(night_of(repository, day, lambda kernel, day=day: factor(kernel, day)))
    ingest(store, runs)
    calls = tuple(Call(kernel.problem, 8) for kernel in (ATTENTION[-1], GEMMS[5]))
    add_workloads(
        store, [Workload(name="tiny-model", time=dated(1)["date"], per="token", problems=calls)]
    )
    newest = max(alerts(store), key=lambda alert: alert.date)
    note = f"for accuracy {HOSTILE}"
    return set_triage(
        store, newest.id, "accepted", note, PRIVATE_LINK, settings=Settings(), by="Cy"
    ).id
