"""The Slurm example, with an `sbatch` that runs each job script on this machine."""

import contextlib
import os
import runpy
import signal
from pathlib import Path

import dask.config

EXAMPLE = Path(__file__).parents[2] / "examples/slurm_cluster.py"
# A job's id is that of its process group.
SBATCH = """#!/bin/sh
sed '$s/$/ --host 127.0.0.1 --no-nanny --no-dashboard --dashboard-address 127.0.0.1:0/' "$1" \
    > "$0.$$.job"
setsid bash "$0.$$.job" > /dev/null 2>&1 &
echo $! >> "$0.ids"
echo "Submitted batch job $!"
"""


def test_the_job_scripts_start_the_right_workers(tmp_path, monkeypatch):
    for name, text in {"sbatch": SBATCH, "scancel": '#!/bin/sh\necho "$1" >> "$0.ids"\n'}.items():
        (tmp_path / name).write_text(text)
        (tmp_path / name).chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    start_cluster = runpy.run_path(str(EXAMPLE))["start_cluster"]
    start_cluster.__globals__["BUILD_JOBS"] = 1
    start_cluster.__globals__["SCHEDULER"]["host"] = "127.0.0.1"
    try:
        with dask.config.set(temporary_directory=str(tmp_path)), start_cluster() as cluster:
            cluster.wait_for_workers(2, timeout=180)
            workers = list(cluster.scheduler.workers.values())
            assert sorted(w.resources.get("GPU", 0) for w in workers) == [0, 8]
    finally:
        jobs = (tmp_path / "sbatch.ids").read_text().split()
        for job in jobs:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(int(job), signal.SIGKILL)
    assert set((tmp_path / "scancel.ids").read_text().split()) == set(jobs)
    headers = {
        frozenset(line.removeprefix("#SBATCH ") for line in lines if line.startswith("#SBATCH"))
        for lines in (job.read_text().splitlines() for job in tmp_path.glob("*.job"))
    }
    both = {"-J dask-worker", "-n 1", "--cpus-per-task=16"}
    assert headers == {
        frozenset({*both, "-p cpu", "--mem=64G", "-t 02:00:00"}),
        frozenset({*both, "-p gpu", "--mem=256G", "-t 08:00:00", "--gres=gpu:8", "--exclusive"}),
    }
