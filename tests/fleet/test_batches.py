"""A time budget on a cluster."""

from kernwatch.runner.build.backlog import Backlog
from kernwatch.runner.fleet.roster import Session
from kernwatch.runner.fleet.services import Service
from kernwatch.runner.progress import Budget
from kernwatch.workflows import jobs
from made_up import gemm


def test_building_and_timing_alternate_on_the_chosen_clock(cli, cluster, monkeypatch):
    # Half of the budget is always over, so each batch ends with its first build.
    monkeypatch.setattr(jobs, "Backlog", lambda *given, **_: Backlog(*given[:2], Budget(0)))
    clocks, start = set(), Session.__init__

    def watched(session, cluster, peer, settings, *more, **named):
        clocks.add(Service(settings)._shared.clock)
        start(session, cluster, peer, settings, *more, **named)

    monkeypatch.setattr(Session, "__init__", watched)
    cluster.add("only")
    cluster.ready()
    kernels = ["--backend", "iree", "--problem", f"{gemm(8, 'f32')},{gemm(9, 'f32')}"]
    done = cli(*cluster.collect, *kernels, "--time-budget", "1h", "--clock", "host")
    assert done.err.count("Building 1 kernel took") == 2 and clocks == {"host"}
    (run,) = cli("runs", "--format", "json").json()
    assert (run["state"], run["ok"], run["planned"]) == ("complete", 2, 2)
