"""A collection on Slurm, through dask-jobqueue. Copy it, and edit the three tables.

    python examples/slurm_cluster.py --suite nightly --wait 7200

It starts a scheduler here, submits the jobs, runs `kernwatch collect` with your arguments, and
cancels the jobs. The nodes must see this Python environment at the same path.

It has not run on a real Slurm. Its test runs the job scripts with a stand-in for `sbatch`.
"""

import signal
import subprocess
import sys

from dask_jobqueue import SLURMCluster

BUILD_JOBS, GPU_JOBS, GPUS_IN_A_JOB = 4, 1, 8

# Whoever can reach this port can run code in your jobs. For TLS, see docs/reference/fleet.md.
SCHEDULER = {"dashboard": False, "dashboard_address": "127.0.0.1:0"}
BUILD = {"queue": "cpu", "cores": 16, "memory": "64GiB", "walltime": "02:00:00"}
GPU = {"queue": "gpu", "cores": 16, "memory": "256GiB", "walltime": "08:00:00"}


def start_cluster() -> SLURMCluster:
    cluster = SLURMCluster(scheduler_options=SCHEDULER, processes=1, **BUILD)
    gpu_options = {
        **cluster.new_spec["options"],
        **GPU,
        # Slurm masks the job's cards. Another job on the node would disturb the times.
        "job_extra_directives": [f"--gres=gpu:{GPUS_IN_A_JOB}", "--exclusive"],
        "worker_extra_args": ["--resources", f"GPU={GPUS_IN_A_JOB}"],
    }
    # A cluster object knows one kind of job; these are added beside it.
    for number in range(GPU_JOBS):
        cluster.worker_spec[f"gpu-{number}"] = {"cls": cluster.job_cls, "options": gpu_options}
    cluster.scale(jobs=GPU_JOBS + BUILD_JOBS)
    return cluster


def main() -> int:
    with start_cluster() as cluster:
        command = ["-m", "kernwatch", "collect", "--scheduler", cluster.scheduler_address]
        with subprocess.Popen([sys.executable, *command, *sys.argv[1:]]) as collector:
            signal.signal(signal.SIGTERM, lambda *_: collector.terminate())
            # Ctrl-C reaches the collector too, which needs the scheduler while it winds up.
            signal.signal(signal.SIGINT, signal.SIG_IGN)
            return collector.wait()


if __name__ == "__main__":
    sys.exit(main())
