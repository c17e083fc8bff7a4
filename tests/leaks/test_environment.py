"""Which variables reach a worker, and how those that may be secrets are masked."""

import base64
import json
import os
import re
import string

import pytest
from hypothesis import given
from hypothesis import strategies as st

from kernwatch import paths, secrecy
from kernwatch.cli.options import make_context
from kernwatch.runner.measure.host import MASKS
from kernwatch.runner.variables import _PREFIXES, added_variables, redact_output, worker_variables
from kernwatch.runner.worker import Worker
from kernwatch.workflows.jobs import open_toolchains
from kernwatch.workflows.options import WorkerOptions

# As GPU hosts, their containers and Slurm set them.
FOR_TOOLS = {
    "ROCR_VISIBLE_DEVICES": "0,GPU-4b2c1a9f8d3e6f7a",
    "CUDA_VISIBLE_DEVICES": "",
    "GPU_DEVICE_ORDINAL": "2,3",
    "CUDA_DEVICE_ORDER": "PCI_BUS_ID",
    "LD_LIBRARY_PATH": "/opt/rocm/lib:/usr/local/nvidia/lib64:",
    "ROCM_PATH": "/nowhere/rocm-7.2",
    "HSA_OVERRIDE_GFX_VERSION": "9.4.2",
    "HSA_NO_SCRATCH_RECLAIM": "1",
    "HSA_SCRATCH_SINGLE_LIMIT": "4294967296",
    "HIP_FORCE_DEV_KERNARG": "1",
    "GPU_MAX_HW_QUEUES": "2",
    "AMD_LOG_MASK": "0x7FFFFFFF",
    "MIOPEN_FIND_MODE": "DYNAMIC_HYBRID",
    "MIOPEN_USER_DB_PATH": "/tmp/not-made-yet/miopen",
    "HIPBLASLT_TUNING_OVERRIDE_FILE": __file__,
    "CUDA_CACHE_PATH": "/tmp/not-made-yet/ptx",
    "CUBLAS_WORKSPACE_CONFIG": ":4096:8",
    "PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True",
    "TORCH_BLAS_PREFER_HIPBLASLT": "True",
    "IREE_HIP_DYLIB_PATH": "file:/opt/rocm/lib/libamdhip64.so.7",
    "TRITON_HIP_USE_ASYNC_COPY": "on",
    "TRITON_PTXAS_PATH": "/usr/local/cuda/bin/ptxas",
    "WAVE_USE_SCHED_BARRIERS": "1",
    "OMP_PLACES": "cores",
    "MKL_NUM_THREADS": "8",
    "CC": "ccache gcc",
    "LANG": "C.UTF-8",
}
NOT_FOR_TOOLS = {
    "AZURE_STORAGE_KEY": "/9aB+c3dEf==",
    "PGPASSWORD": "hunter2",
    "HTTPS_PROXY": "http://me:hunter2@proxy.example.com",
    "SLURM_JWT": "eyJhbGci.e30.c2ln",
    "PYTHONANYWHERE": "f00dfacef00d",
    "LC_SMUGGLED": "f00dfacef00d",
    "CUDA_MIRROR_LOGIN": "hunter2",
    "TORCH_HUB_PATH": "/9aB+c3dEf/Zz==",
    "AMD_LICENSE_KEY": "12345678",
    "GPU_ACCOUNT": "4111111111111111",
    "TRITON_WALLET": "0x" + "f00d" * 16,
    "TRITON_INDEX": "https://me:hunter2@example.com/simple",
}


def inherited(variables, pass_env=()):
    with pytest.MonkeyPatch.context() as patch:
        for name, value in variables.items():
            patch.setenv(name, value)
        passed = worker_variables(added_variables(pass_env))
    return {name: passed[name] for name in variables if name in passed}


def test_only_what_tools_read_is_passed():
    assert inherited(FOR_TOOLS | NOT_FOR_TOOLS) == FOR_TOOLS


def test_every_variable_that_a_backend_names_can_be_passed():
    text = "".join(file.read_text() for file in (paths.PACKAGE / "backends").rglob("*.py"))
    read = re.findall(r"""environ(?:ment)?\.get\("(\w+)""", text)
    named = dict.fromkeys([*read, *MASKS], "/usr/lib")
    assert "IREE_TOOL_PATH" in named and inherited(named) == named


@given(
    st.sampled_from(["", "PYTHON", "LC_", *_PREFIXES]),
    st.text(string.ascii_uppercase, min_size=9, max_size=9),
    st.sampled_from(["", "_PATH", "_DIR"]),
    st.binary(min_size=12, max_size=30).map(lambda key: base64.b64encode(b"%b." % key).decode()),
)
def test_a_secret_is_withheld_whatever_its_name(prefix, name, suffix, value):
    assert not inherited({prefix + name + suffix: value})


def test_pass_env_adds_names_and_patterns_but_never_our_own_credentials():
    ours = dict.fromkeys(["KERNWATCH_TOKEN", "KERNWATCH_WEBHOOK", "GITHUB_TOKEN"], "f00dfacef00d")
    asked = {"MY_TOOL_MODE": "fast", "LM_LICENSE_FILE": "27000@licences"}
    assert inherited(asked | {"MY_OTHER": "1"}, ["MY_TOOL_*", "LM_LICENSE_FILE"]) == asked
    assert inherited(asked | ours, ["*", *ours]) == asked


def test_the_setting_and_its_variable_reach_a_worker(tmp_path, monkeypatch):
    (tmp_path / "settings.toml").write_text('pass_env = ["FROM_FILE"]')
    monkeypatch.setenv("KERNWATCH_CONFIG", str(tmp_path / "settings.toml"))
    names = ["FROM_FILE", "FIRST", "SECOND"]
    for name in names:
        monkeypatch.setenv(name, "1")

    def seen():
        toolchains = open_toolchains(WorkerOptions(), make_context())
        with Worker("os:environ.copy", pass_env=toolchains.pass_env) as worker:
            return [name for name in names if worker.call("get", name, timeout=60)]

    assert seen() == ["FROM_FILE"]
    monkeypatch.setenv("KERNWATCH_PASS_ENV", "FIRST, SECOND")
    assert seen() == ["FIRST", "SECOND"]
    with Worker("os:environ.copy", pass_env=["FROM_FILE"]) as other:  # A second caller's own list.
        assert [name for name in names if other.call("get", name, timeout=60)] == ["FROM_FILE"]


@pytest.mark.parametrize(
    "value", ["hunter2", "long enough", "a'b\"c\\hunter2", "é hunter2\nhunter2 b"]
)
@pytest.mark.parametrize("dump", [repr, json.dumps, lambda d: f"LICENCE={d['LICENCE']}"])
def test_a_value_is_masked_however_it_is_printed(value, dump):
    variables = {"LICENCE": value}
    assert secrecy.redact(dump(variables), variables) == dump({"LICENCE": "***"})


def test_a_short_value_stays_in_other_text():
    assert secrecy.redact("line 1: MODE=1", {"MODE": "1"}) == "line 1: MODE=***"


def test_a_build_commands_output_keeps_its_paths(tmp_path, monkeypatch):
    monkeypatch.setenv("WORKSPACE", str(tmp_path))
    monkeypatch.setenv("ANY_NAME", "f00dfacef00d")
    said = f"{tmp_path}/a.cc: f00dfacef00d is not in {os.environ['PATH']}"
    assert redact_output(said) == said.replace("f00dfacef00d", "***")


def test_a_withheld_variable_that_looks_meant_for_a_tool_is_named(monkeypatch, capsys):
    given = {"HSA_NEW_MODE": "eager", "HSA_NEW_SWITCH": "1", "CUDA_VERSION": "12.8.1", "OTHER": "a"}
    monkeypatch.setattr(os, "environ", given | {"KERNWATCH_CONFIG": os.environ["KERNWATCH_CONFIG"]})
    open_toolchains(WorkerOptions(), make_context())
    assert capsys.readouterr().err.startswith("Workers do not get HSA_NEW_MODE. Add to pass_env")
    os.environ.update(HSA_NEWER_MODE="eager", KERNWATCH_PASS_ENV="HSA_NEW*")
    open_toolchains(WorkerOptions(), make_context())
    assert not capsys.readouterr().err
