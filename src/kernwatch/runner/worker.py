"""Long-lived worker processes, so that a crash or a hang costs one kernel and not the run.

A worker makes one object and serves calls of its methods. It may run in another Python
environment, where kernwatch is not installed: it loads this package from where the caller has it.

Workers get only the variables that tools read: their output is stored and published, and a tool
that crashes may print its environment.
"""

import contextlib
import ctypes
import faulthandler
import gc
import importlib.util
import os
import pkgutil
import re
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
import traceback
from collections.abc import Callable, Collection, Mapping, Sequence
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from contextvars import ContextVar, copy_context
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from functools import cache, partial
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, Self

from kernwatch import paths, secrecy
from kernwatch.errors import JobError
from kernwatch.model.run import Measurement
from kernwatch.ops.registry import place_in_plugin
from kernwatch.runner import timings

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
def _bytecode_variables() -> dict[str, str]:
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


_LOG_LIMIT = 4000
_REASON_LIMIT = 400
_READ_LIMIT = 1 << 20
_STACK_SECONDS = 2
_START_SECONDS = 300
_PR_SET_PDEATHSIG = 1

_BOOTSTRAP = """
import importlib.util, sys
spec = importlib.util.spec_from_file_location("kernwatch", sys.argv[1])
sys.modules["kernwatch"] = package = importlib.util.module_from_spec(spec)
spec.loader.exec_module(package)
from kernwatch.runner.worker import serve
serve(int(sys.argv[2]), int(sys.argv[3]), *sys.argv[4:])
"""


class WorkerError(Exception):
    """A call did not return. The worker is gone."""

    def __init__(self, reason: str, log: str = "") -> None:
        super().__init__(reason)
        self.log = log


class WorkerTimeout(WorkerError):
    pass


class WorkerCrash(WorkerError):
    """The process ended, where other errors are exceptions in it."""


class WorkerJobError(WorkerError):
    """The call raised a `JobError`, whose message names the cause and the fix."""


class Stopped(Exception):
    """The job was asked to stop."""


@dataclass(frozen=True)
class ParentTask:
    """For the workers of a thread that runs inside another program, such as Dask."""

    # Once true, every call raises `Stopped`.
    abandoned: Callable[[], bool]
    # Variables that the other program set for itself.
    withheld: Collection[str]


parent_task: ContextVar[ParentTask | None] = ContextVar("parent_task", default=None)


class Worker:
    """Use and close it in the thread that made it: Linux ends it when that thread ends.

    `pass_env` is the caller's `Settings.passed_names`, which `Toolchains` carries. An `idle` worker
    only imports its service, and nobody waits for that until `start` gives it its arguments. If
    there is time, it also imports the modules in `ahead`.
    """

    def __init__(
        self,
        service: str,
        *arguments: Any,
        pass_env: Collection[str],
        python: Path | None = None,
        environment: Mapping[str, str] | None = None,
        stop: threading.Event | None = None,
        idle: bool = False,
        ahead: Sequence[str] = (),
    ) -> None:
        self._stop = threading.Event()
        self._parent_task = parent_task.get() or ParentTask(lambda: False, ())
        self._added = added_variables(pass_env)
        inherited = worker_variables(self._added) | _bytecode_variables()
        for name in self._parent_task.withheld:
            inherited.pop(name, None)
        self._log = tempfile.TemporaryFile("a+b")  # noqa: SIM115
        ours, theirs = socket.socketpair()
        self._connection = Connection(ours.detach())
        package = paths.PACKAGE / "__init__.py"
        command = [python or sys.executable, "-P", "-c", _BOOTSTRAP, package]
        with theirs:
            self._process = subprocess.Popen(
                [*command, str(theirs.fileno()), str(os.getpid()), service, *ahead],
                stdin=subprocess.DEVNULL,
                stdout=self._log,
                stderr=self._log,
                pass_fds=[theirs.fileno()],
                env={**inherited, **(environment or {})},
                process_group=0,
            )
        if not idle:
            self.start(*arguments, stop=stop)

    def start(self, *arguments: Any, stop: threading.Event | None = None) -> None:
        self._stop = stop or self._stop
        self.call("__init__", *arguments, timeout=_START_SECONDS)

    def call(self, method: str, *arguments: Any, timeout: float) -> Any:
        started = time.monotonic()
        deadline = started + timeout
        try:
            self._connection.send((method, arguments))
            while not self._connection.poll(0.2):
                if self._stop.is_set() or self._parent_task.abandoned():
                    raise Stopped
                if time.monotonic() > deadline:
                    self._log_stack()
                    timings.add({timings.Part.LOST: time.monotonic() - started})
                    raise WorkerTimeout(f"no answer in {timeout:g} s", self._read_log())
            failure, answer, seconds = self._connection.recv()
            timings.add(seconds)
            if failure:
                raise failure(self._redact(answer), self._read_log())
        except (EOFError, OSError):
            error = WorkerCrash(self._describe_exit(), self._read_log())
            timings.add({timings.Part.LOST: time.monotonic() - started})
            self.close()
            raise error from None
        except BaseException:
            self.close()
            raise
        self._log.truncate(0)
        return self._redact_results(answer)

    def close(self) -> None:
        """End the worker and its children, which are all in a process group of their own."""
        if self._connection.closed:
            return
        self._connection.close()
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        # A process that is stuck in a GPU driver may never end.
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(30)
        self._log.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _log_stack(self) -> None:
        """So that the log says where it hangs."""
        self._process.send_signal(signal.SIGUSR1)
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(_STACK_SECONDS)

    def _describe_exit(self) -> str:
        try:
            status = self._process.wait(10)
        except subprocess.TimeoutExpired:
            return "the worker stopped answering"
        if status == -signal.SIGKILL:
            return "the worker was killed, most likely for lack of memory"
        if status < 0:
            return f"the worker crashed with {signal.Signals(-status).name}"
        last_line = self._read_log().strip().rpartition("\n")[2]
        return f"the worker exited with status {status}" + (f": {last_line}" if last_line else "")

    def _read_log(self) -> str:
        self._log.seek(0)
        log = self._log.read(_READ_LIMIT)
        if len(log) == _READ_LIMIT:
            log = log.rpartition(b"\n")[0]  # Half a secret would not be recognised.
        return shorten(self._redact(log.decode(errors="replace")))

    def _redact(self, text: str) -> str:
        return secrecy.redact(text, self._added)

    def _redact_results(self, answer: Any) -> Any:
        """A backend's messages come back in a result, as well as in a log."""
        if type(answer) is tuple:
            return tuple(map(self._redact_results, answer))
        if not isinstance(answer, Measurement):
            return answer
        texts = answer.reason, answer.note, answer.log
        reason, note, log = (text and self._redact(text) for text in texts)
        return replace(answer, reason=reason, note=note, log=log)


def shorten(log: str) -> str:
    """Keep both ends: a compiler names the cause first, a traceback last."""
    log = secrecy.redact(log)
    if len(log) <= _LOG_LIMIT:
        return log
    return f"{log[: _LOG_LIMIT // 2]}\n[…]\n{log[-_LOG_LIMIT // 2 :]}"


def shorten_reason(reason: str) -> str:
    return secrecy.redact(reason)[:_REASON_LIMIT]


def describe(error: BaseException) -> str:
    first_line = str(error).strip().partition("\n")[0]
    reason = shorten_reason(f"{type(error).__name__}: {first_line}".removesuffix(": "))
    return reason + place_in_plugin(error)


def serve(descriptor: int, parent: int, service_name: str, *ahead: str) -> None:
    """The worker's side. The first request has the arguments that the service is made with.

    Each answer is None and the value, or the class of `WorkerError` to raise and its reason. Then
    comes where the call's time went.
    """
    faulthandler.enable()
    faulthandler.register(signal.SIGUSR1, chain=True)  # It then ends.
    secrecy.hide_variables(added_to_this_worker())
    _die_with_parent(parent)
    os.set_inheritable(descriptor, False)
    connection = Connection(descriptor)
    gc.disable()  # Collecting garbage would take a third of the time that importing torch does.
    make, service = _imported(service_name), None
    for module in ahead:
        if not connection.poll():
            _imported(module)
    while True:
        try:
            name, arguments = connection.recv()
        except EOFError:
            return
        try:
            if service is None:
                service, answer = make(*arguments), None
                gc.freeze()
                gc.enable()
            else:
                answer = getattr(service, name)(*arguments)
            connection.send((None, answer, timings.take()))
        except Exception as error:
            traceback.print_exc()
            if isinstance(error, JobError):
                connection.send((WorkerJobError, shorten_reason(str(error)), timings.take()))
            else:
                connection.send((WorkerError, describe(error), timings.take()))


def _imported(name: str) -> Callable[..., Any]:
    """An error waits for the first request, which it answers."""

    def fail(error: Exception, *_: object) -> None:
        raise error

    try:
        found: Callable[..., Any] = pkgutil.resolve_name(name)
    except Exception as error:
        return partial(fail, error)
    return found


def _die_with_parent(parent: int) -> None:
    """End with the collector, even one that is killed, and go first when memory runs out."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        with contextlib.suppress(OSError):
            Path("/proc/self/oom_score_adj").write_text("1000")
    if os.getppid() != parent:
        sys.exit("the collector is gone")


Tasks = Sequence[Callable[[], None]]

# Threads are made only as tasks need them.
_MAX_THREADS = 4096
_POLL_SECONDS = 0.2


def run_parallel(tasks: Tasks, stop: threading.Event) -> None:
    """Runs each task in a thread, until all have ended. A signal or an error in one stops them all.

    Tasks watch `stop`, and raise `Stopped` once it is set.
    """
    run_parallel_polling(iter([tasks, None]).__next__, stop)


def run_parallel_polling(more: Callable[[], Tasks | None], stop: threading.Event) -> None:
    """The same for tasks that arrive over time. `more` is asked for them until it gives None."""
    with ThreadPoolExecutor(_MAX_THREADS) as pool:
        futures = []
        try:
            while (tasks := more()) is not None:
                futures += [pool.submit(copy_context().run, task) for task in tasks]
                if not tasks:
                    time.sleep(_POLL_SECONDS)
                if any(future.done() and future.exception() for future in futures):
                    break
            wait(futures, return_when=FIRST_EXCEPTION)
        finally:
            stop.set()
    for future in futures:
        if not isinstance(future.exception(), Stopped):
            future.result()
