"""`kernwatch build`"""

from contextlib import ExitStack
from pathlib import Path
from typing import Annotated

from typer import Option

from kernwatch.cli.options import Db, Naming, Selecting, open_store, require_lasting_store
from kernwatch.cli.output import say
from kernwatch.cli.run_summary import require_results
from kernwatch.cli.running import Building, Working, build_job
from kernwatch.runner import job as folder
from kernwatch.runner.job import built_run


def build(
    target: Annotated[
        str, Option(metavar="ARCH", help="What to build for: gfx942, gfx90a, sm_90, cpu.")
    ],
    selecting: Selecting,
    naming: Naming,
    building: Building,
    working: Working,
    out: Annotated[
        Path | None, Option(metavar="DIR", help="Also write a folder for `kernwatch measure`.")
    ] = None,
    db: Db = None,
) -> None:
    """Build kernels without a GPU, and store their code's hash and statistics."""
    from kernwatch.cli.collecting import store_built

    if not out:
        require_lasting_store(db, "--out DIR")
    target = working.target(target, selecting)
    store = open_store(db)
    store.require_writable()
    if out:
        folder.require_usable(out)
    with ExitStack() as cleanup:
        toolchains = working.toolchains()
        job = build_job(target, selecting, naming, building, toolchains, working.timeout, cleanup)
        if out:
            folder.write_folder(out, job)
            say(f"Wrote {out}; measure it with `kernwatch measure {out} --output FILE`.")
    data = built_run(job)
    # An empty shard is stored all the same, or its run would stay partial.
    if not data.measurements and data.run.shards == 1:
        say("These kernels have nothing to compile, so nothing was stored.")
        return
    store_built(store, data)
    say(f"Stored in {store.path}.")
    require_results(data, "built")
