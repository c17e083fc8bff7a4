"""The environment variables that workers and compilers inherit.

They get only those that tools read: their output is stored and published, and a tool that crashes
may print its environment.
"""

import importlib.util
import os
import re
import sys
from collections.abc import Collection, Mapping
from fnmatch import fnmatchcase
from functools import cache
from pathlib import Path

from kernwatch import paths, secrecy

# Workers, and the compilers that they start, inherit these variables with any value.
_NAMES = frozenset(
    """
    PATH HOME USER LOGNAME TMPDIR TMP TEMP TZ XDG_CACHE_HOME XDG_CONFIG_HOME XDG_DATA_HOME
    LANG LANGUAGE LC_ALL LC_COLLATE LC_CTYPE LC_MESSAGES LC_NUMERIC LC_TIME LOCPATH
    LD_LIBRARY_PATH LD_PRELOAD LD_AUDIT GLIBC_TUNABLES MALLOC_CONF ASAN_OPTIONS UBSAN_OPTIONS
    PYTHONPATH PYTHONHOME PYTHONUSERBASE PYTHONNOUSERSITE PYTHONPLATLIBDIR PYTHONPYCACHEPREFIX
    PYTHONDONTWRITEBYTECODE PYTHONHASHSEED PYTHONIOENCODING PYTHONUTF8 PYTHONUNBUFFERED
    PYTHONMALLOC PYTHONWARNINGS VIRTUAL_ENV CONDA_PREFIX
    CC CXX CPATH C_INCLUDE_PATH CPLUS_INCLUDE_PATH LIBRARY_PATH COMPILER_PATH GCC_EXEC_PREFIX
    LD_RUN_PATH CCACHE_DIR

    ROCR_VISIBLE_DEVICES HIP_VISIBLE_DEVICES CUDA_VISIBLE_DEVICES GPU_DEVICE_ORDINAL
    CUDA_DEVICE_ORDER KERNWATCH_TRACER

    ROCM_PATH ROCM_HOME HIP_PATH HIP_PLATFORM HIP_COMPILER HIP_RUNTIME HIPCC_COMPILE_FLAGS_APPEND
    HIPCC_LINK_FLAGS_APPEND HIPRTC_COMPILE_OPTIONS_APPEND HSA_OVERRIDE_GFX_VERSION HSA_CU_MASK
    HSA_TOOLS_LIB ROC_GLOBAL_CU_MASK ROCP_TOOL_LIBRARIES MIOPEN_FIND_MODE MIOPEN_FIND_ENFORCE
    MIOPEN_DEBUG_FIND_ONLY_SOLVER

    CUDA_HOME CUDA_PATH CUDA_MODULE_LOADING CUDA_MODULE_DATA_LOADING CUDA_SCALE_LAUNCH_QUEUES
    CUDA_MPS_PINNED_DEVICE_MEM_LIMIT CUBLAS_WORKSPACE_CONFIG CUBLAS_EMULATION_STRATEGY
    CUDNN_LIB_CONFIG CUDNN_LOGDEST_DBG CUBLAS_LOGDEST_DBG NVIDIA_TF32_OVERRIDE

    PYTORCH_ALLOC_CONF PYTORCH_CUDA_ALLOC_CONF PYTORCH_HIP_ALLOC_CONF PYTORCH_ROCM_ARCH
    TORCH_CUDA_ARCH_LIST TORCH_CPP_LOG_LEVEL TORCH_LOGS ATEN_CPU_CAPABILITY THP_MEM_ALLOC_ENABLE
    DISABLE_ADDMM_CUDA_LT DISABLE_ADDMM_HIP_LT DISABLE_CUPTI_LAZY_REINIT TEARDOWN_CUPTI

    IREE_HIP_DYLIB_PATH IREE_PY_RUNTIME IREE_PY_RUNTIME_FLAGS
    TRITON_DEFAULT_BACKEND TRITON_F32_DEFAULT TRITON_OVERRIDE_ARCH TRITON_MOCK_PTX_VERSION
    PTXAS_OPTIONS DISABLE_LLVM_OPT DISABLE_PTXAS_OPT USE_IR_LOC WAVE_DEFAULT_ARCH

    OMP_NUM_THREADS OMP_PLACES OMP_PROC_BIND OMP_SCHEDULE OMP_STACKSIZE OMP_WAIT_POLICY
    GOMP_CPU_AFFINITY KMP_AFFINITY KMP_BLOCKTIME KMP_HW_SUBSET MKL_CBWR MKL_DOMAIN_NUM_THREADS
    MKL_ENABLE_INSTRUCTIONS MKL_INTERFACE_LAYER MKL_THREADING_LAYER OPENBLAS_CORETYPE
    ONEDNN_MAX_CPU_ISA DNNL_MAX_CPU_ISA ONEDNN_DEFAULT_FPMATH_MODE DNNL_DEFAULT_FPMATH_MODE
    """.split()  # noqa: SIM905
)
# These tools have hundreds more, and each release adds some. By name they look like a team's own
# CUDA_MIRROR_LOGIN, so they are passed only with a switch, a number or paths.
_PREFIXES = tuple(
    f"{prefix}_"
    for prefix in """
    AMD AMDGCN AMDSMI AOTRITON DEBUG_CLR DEBUG_HIP GPU HIP HIPBLAS HIPBLASLT HIPCC HIPRTC HSA HSAKMT
    MIOPEN NCCL RCCL ROC ROCBLAS ROCM ROCP ROCPROFILER ROCR ROCTRACER TENSILE
    CUBLAS CUBLASLT CUDA CUDNN CUPTI NVPTX
    KINETO PYTORCH TORCH IREE LLVM MLIR TRITON WAVE
    DNNL GOMP KMP LD MALLOC MKL OMP ONEDNN OPENBLAS TCMALLOC
    """.split()  # noqa: SIM905
)
_SWITCH_OR_NUMBER = re.compile(
    r"|true|false|on|off|yes|no|enabled?|disabled?|-?\d{1,11}|\d{1,3}\.\d{1,3}|0x[\da-f]{1,8}",
    re.IGNORECASE,
)
# kernwatch's own credentials, which not even `pass_env` passes.
_NEVER = ("KERNWATCH_TOKEN", "KERNWATCH_WEBHOOK", "SLACK_WEBHOOK_URL", "GITHUB_TOKEN", "GH_TOKEN")
# Lists for a worker the names that `pass_env` added.
_ADDED = "_PASS_ENV_NAMES"


def added_variables(pass_env: Collection[str]) -> dict[str, str]:
    return {
        name: value
        for name, value in _other_variables().items()
        if name not in _NEVER and any(fnmatchcase(name, pattern) for pattern in pass_env)
    }


def worker_variables(added: Mapping[str, str]) -> dict[str, str]:
    tools = {name: value for name, value in os.environ.items() if _read_by_tools(name, value)}
    return {**tools, **added, _ADDED: ",".join(added)}


@cache
def bytecode_variables() -> dict[str, str]:
    """Many images have torch without its bytecode, and each worker would compile it for seconds."""
    torch = importlib.util.find_spec("torch")
    if not (torch and torch.origin and torch.cached) or Path(torch.cached).exists():
        return {}
    if not sys.dont_write_bytecode and os.access(Path(torch.origin).parent, os.W_OK):
        return {}
    folder = paths.cache_folder() / "bytecode"
    return {"PYTHONPYCACHEPREFIX": str(folder), "PYTHONDONTWRITEBYTECODE": ""}


def added_to_this_worker() -> dict[str, str]:
    names = os.environ.get(_ADDED, "").split(",")
    return {name: os.environ[name] for name in names if name in os.environ}


def withheld_tool_names(pass_env: Collection[str]) -> list[str]:
    """Variables that look meant for a tool, and do not reach it. Containers set many versions."""
    return sorted(
        name
        for name in _other_variables().keys() - added_variables(pass_env).keys()
        if name.startswith(_PREFIXES) and not (name.endswith("_VERSION") or secrecy.is_secret(name))
    )


def redact_output(text: str) -> str:
    """For pip and a user's build command, which need credentials and so get every variable."""
    unknown = _other_variables().items()
    return secrecy.redact(text, {name: value for name, value in unknown if not _exist(value)})


def _other_variables() -> dict[str, str]:
    """Any of these may be a secret."""
    return {name: value for name, value in os.environ.items() if not _read_by_tools(name, value)}


def _read_by_tools(name: str, value: str) -> bool:
    if name in _NAMES:
        return True
    if not name.startswith(_PREFIXES) or secrecy.is_secret(name):
        return False
    return bool(_SWITCH_OR_NUMBER.fullmatch(value)) or _exist(value) or _is_new_path(name, value)


def _exist(paths: str) -> bool:
    return all(map(os.path.exists, filter(None, paths.split(os.pathsep))))


def _is_new_path(name: str, value: str) -> bool:
    """A tool may make its own folder or log. But a key in base64 may start with a slash too."""
    top = "/".join(value.split("/")[:2])
    named_so = name.endswith(("_PATH", "_DIR", "_DIRECTORY", "_FILE", "_HOME"))
    return named_so and value.startswith("/") and top != "/" and os.path.isdir(top)  # noqa: PTH112
