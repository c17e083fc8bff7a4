"""A cluster that is set up as the manual says."""

import re
import subprocess

import dask.config
import httpx
import yaml
from distributed import Security

from kernwatch import paths

BUILD = ["--backend", "faulty", "--variant", "fault=build_dump_error"]
BUILD += ["--problem", "gemm-8x8x8-nn-f32-f32-f32"]


def test_only_the_key_gets_in_and_no_secret_gets_out(
    cli, faulty, unstarted, lets_in, tmp_path, monkeypatch
):
    manual = (paths.ROOT / "docs/automation.md").read_text().partition("## TLS")[2]
    blocks = dict(re.findall(r"```(\w+)\n(.*?)```", manual.replace("/etc", str(tmp_path)), re.S))
    subprocess.run(["bash", "-e", "-c", blocks["sh"]], check=True, capture_output=True)
    assert (tmp_path / "dask/tls/key.pem").stat().st_mode & 0o777 == 0o600
    example = (paths.ROOT / "examples/dask-tls.yaml").read_text().replace("/etc", str(tmp_path))
    (tmp_path / "dask/tls.yaml").write_text(example)
    monkeypatch.setenv("DASK_CONFIG", str(tmp_path / "dask"))
    cluster = unstarted.start("--protocol", "tls")
    # The collector's `pass_env` holds, and not the worker's own.
    variables = {"ANY_NAME": "f00dfacef00d", "FAULTY_LICENCE": "c0ffeec0ffee"}
    cluster.add("card", **variables, KERNWATCH_PASS_ENV="ANY_NAME")
    cluster.ready()

    assert "Cannot reach" in cli(*cluster.collect, "--wait", 1, status=3).err
    settings = dask.config.merge(dask.config.config, yaml.safe_load(example))
    with dask.config.set(distributed=settings["distributed"]):
        cli(*cluster.collect, *BUILD, status=3)
        log = (tmp_path / "1.log").read_text()
        for address in (cluster.address, re.search(r"Start worker at: +(\S+)", log)[1]):
            assert lets_in(address, Security()) == {"the key"}
    pages = re.search(r"dashboard at: +(\S+)", log)[1]
    assert httpx.get(f"http://{pages}/metrics", trust_env=False).status_code == 404

    stored = "".join(file.read_text() for file in tmp_path.glob("store.runs/**/*.jsonl"))
    assert "FAULTY_LICENCE=***" in stored
    assert not re.search("ANY_NAME|f00dface|c0ffee", stored)
