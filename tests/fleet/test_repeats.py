"""`--resume --repeat N` makes only the runs that are still missing."""

from dataclasses import replace

import pytest

from kernwatch.formats.runfile import RunWriter
from kernwatch.model.device import Card
from kernwatch.model.run import Revision, RunData, now
from kernwatch.runner.build.pool import Build
from kernwatch.runner.job import Job, repeat_of
from kernwatch.runner.site import Machine
from kernwatch.settings import Settings
from kernwatch.store.database import Store
from kernwatch.store.journal import close_journal, open_journal
from kernwatch.workflows.context import Context
from kernwatch.workflows.jobs import runs_to_measure
from kernwatch.workflows.recording import Recorder

MACHINE = Machine("gfx942", None, 1, [Card("MI300X", "gfx942")])
CONTEXT = Context(Settings())


@pytest.mark.parametrize(
    ("stored", "expected"),
    [
        ([True, False], [(1, True), (2, False)]),
        ([True, True], [(2, False)]),
        ([True, True, False], [(2, True)]),
        ([True, True, True], [(0, False), (1, False), (2, False)]),
    ],
)
def test_finished_repeats_count(db, stored, expected):
    revision = Revision(
        project="iree", branch="main", commit="abcd1234", commit_date=now(), order_source="date"
    )
    store, job = Store(db), Job(Build("gfx942", [], db.parent), revision, "plan")
    for repeat, complete in enumerate(stored):
        run = job.new_run(MACHINE, repeat)
        # All start within one second here, so their ids need help to sort by age.
        run = replace(run, id=f"{repeat}{run.id}")
        with RunWriter(open_journal(store, run.id)) as writer:
            writer.write(run)
            writer.end(complete=complete)
            close_journal(store, writer.path)

    earlier = Recorder(store, CONTEXT).run_to_resume(job, MACHINE, 3)
    runs = runs_to_measure(
        lambda repeat: RunData(job.new_run(MACHINE, repeat)), 3, earlier, CONTEXT
    )
    assert [(repeat_of(data.run), resumed) for data, resumed in runs] == expected
