"""The Slurm example, with an `sbatch` that runs each job script on this machine."""

import contextlib
import os
import runpy
import signal
from pathlib import Path

import dask.config
import httpx

EXAMPLE = Path(__file__).parents[2] / "examples/slurm_cluster.py"
# A job's id is that of its process group.
SBATCH = """#!/bin/sh
sed '$s/$/ --host 127.0.0.1 --no-nanny/' "$1" > "$0.$$.job"
setsid bash "$0.$$.job" > /dev/null 2>&1 &
echo $! >> "$0.ids"
echo "Submitted batch job $!"
"""


def test_the_job_scripts_start_the_right_workers_behind_tls(
    cli_process, lets_in, tmp_path, monkeypatch
):
    for name, text in {"sbatch": SBATCH, "scancel": '#!/bin/sh\necho "$1" >> "$0.ids"\n'}.items():
        (tmp_path / name).write_text(text)
        (tmp_path / name).chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    example = runpy.run_path(str(EXAMPLE))
    start_cluster = example["start_cluster"]
    start_cluster.__globals__["KEY_FOLDER"] = tmp_path
    start_cluster.__globals__["BUILD_JOBS"] = 1
    start_cluster.__globals__["SCHEDULER"]["host"] = "127.0.0.1"
    try:
        with dask.config.set(temporary_directory=str(tmp_path)), start_cluster() as cluster:
            cluster.wait_for_workers(2, timeout=180)
            workers = list(cluster.scheduler.workers.values())
            assert sorted(w.resources.get("GPU", 0) for w in workers) == [0, 8]

            assert {key.stat().st_mode & 0o777 for key in tmp_path.glob(".dask-job*")} == {0o600}
            for address in (cluster.scheduler_address, *(worker.address for worker in workers)):
                assert lets_in(address, cluster.security) == {"the key"}
            pages = f"http://127.0.0.1:{cluster.scheduler.http_server.port}"
            assert httpx.get(f"{pages}/info/main/logs.html", trust_env=False).status_code == 404

            # It has asked the GPU job for its device.
            collect = ["collect", "--scheduler", cluster.scheduler_address, "--device", "cpu"]
            variables = example["collector_environment"](cluster)
            done = cli_process(*collect, "--model", "none", "--wait", 5, env=variables, status=3)
            assert "Devices seen: '" in done.err
        # dask-jobqueue would delete these only at exit, when the folder is gone.
        for key in (cluster._job_key, cluster._job_cert, cluster._job_ca_file):
            key.close()
    finally:
        jobs = (tmp_path / "sbatch.ids").read_text().split()
        for job in jobs:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(int(job), signal.SIGKILL)
    assert set((tmp_path / "scancel.ids").read_text().split()) == set(jobs)
    assert all(
        "--dashboard-address 127.0.0.1:0" in job.read_text() for job in tmp_path.glob("*.job")
    )
    headers = {
        frozenset(line.removeprefix("#SBATCH ") for line in lines if line.startswith("#SBATCH"))
        for lines in (job.read_text().splitlines() for job in tmp_path.glob("*.job"))
    }
    both = {"-J dask-worker", "-n 1", "--cpus-per-task=16"}
    assert headers == {
        frozenset({*both, "-p cpu", "--mem=64G", "-t 02:00:00"}),
        frozenset({*both, "-p gpu", "--mem=256G", "-t 08:00:00", "--gres=gpu:8", "--exclusive"}),
    }
