"""A collection on Slurm, through dask-jobqueue. Copy it, and edit the three tables.

    python examples/slurm_cluster.py --suite nightly --wait 7200

It starts a scheduler here, submits the jobs, runs `kernwatch collect` with your arguments, and
cancels the jobs. The nodes must see this Python environment and KEY_FOLDER at the same paths.

Every connection uses mutual TLS, with a key that is made for this collection, can be read only by
you, and is deleted at its end.

It has not run on a real Slurm. Its test runs the job scripts with a stand-in for `sbatch`.
"""

import os
import signal
import subprocess
import sys
from pathlib import Path

import dask.config
from dask_jobqueue import SLURMCluster

BUILD_JOBS, GPU_JOBS, GPUS_IN_A_JOB = 4, 1, 8
KEY_FOLDER = Path.home()

SCHEDULER = {"dashboard": False, "dashboard_address": "127.0.0.1:0"}
BUILD = {"queue": "cpu", "cores": 16, "memory": "64GiB", "walltime": "02:00:00"}
GPU = {"queue": "gpu", "cores": 16, "memory": "256GiB", "walltime": "08:00:00"}

# Dask's status pages have neither TLS nor a login.
NO_PAGES = ["--no-dashboard", "--dashboard-address", "127.0.0.1:0"]


def start_cluster() -> SLURMCluster:
    with dask.config.set({"distributed.scheduler.http.routes": []}):
        cluster = SLURMCluster(
            security=True,
            shared_temp_directory=str(KEY_FOLDER),
            scheduler_options=SCHEDULER,
            worker_extra_args=NO_PAGES,
            processes=1,
            **BUILD,
        )
    gpu_options = {
        **cluster.new_spec["options"],
        **GPU,
        # Slurm masks the job's cards. Another job on the node would disturb the times.
        "job_extra_directives": [f"--gres=gpu:{GPUS_IN_A_JOB}", "--exclusive"],
        "worker_extra_args": [*NO_PAGES, "--resources", f"GPU={GPUS_IN_A_JOB}"],
    }
    # A cluster object knows one kind of job; these are added beside it.
    for number in range(GPU_JOBS):
        cluster.worker_spec[f"gpu-{number}"] = {"cls": cluster.job_cls, "options": gpu_options}
    cluster.scale(jobs=GPU_JOBS + BUILD_JOBS)
    return cluster


def collector_environment(cluster: SLURMCluster) -> dict[str, str]:
    """The collector shows the scheduler the same certificate as the jobs do."""
    files = cluster.new_spec["options"]["security"].get_tls_config_for_role("worker")
    return os.environ | {
        "DASK_DISTRIBUTED__COMM__TLS__CA_FILE": files["ca_file"],
        "DASK_DISTRIBUTED__COMM__TLS__CLIENT__CERT": files["cert"],
        "DASK_DISTRIBUTED__COMM__TLS__CLIENT__KEY": files["key"],
    }


def main() -> int:
    with start_cluster() as cluster:
        command = ["-m", "kernwatch", "collect", "--scheduler", cluster.scheduler_address]
        command = [sys.executable, *command, *sys.argv[1:]]
        with subprocess.Popen(command, env=collector_environment(cluster)) as collector:
            signal.signal(signal.SIGTERM, lambda *_: collector.terminate())
            # Ctrl-C reaches the collector too, which needs the scheduler while it winds up.
            signal.signal(signal.SIGINT, signal.SIG_IGN)
            return collector.wait()


if __name__ == "__main__":
    sys.exit(main())
