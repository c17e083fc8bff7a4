"""Workers that are forked from a server which has imported their service, and so torch, once.

The process that `Worker` starts stays, as a proxy. The fork takes over its files and variables and
joins its process group, and each ends when and how the other does. A server is itself a fork of the
first proxy, and serves only workers that were started alike. If it fails, the proxy is the worker.
"""

import contextlib
import ctypes
import gc
import hashlib
import importlib.machinery
import marshal
import os
import resource
import select
import signal
import socket
import sys
import time

# Names the folder of the servers' sockets. They end when it is removed.
FOLDER_VARIABLE = "TEST_FORK_SERVERS"
# No import reads these, so workers that differ in them can share a server.
_READ_LATER = (
    *("ROCR_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES"),
    *("STAND_IN_FOLDER", "STAND_IN_CRASH", "STAND_IN_FATAL", "STAND_IN_IDLE", "STAND_IN_UNPLUG"),
    *("FAULTY_", "KERNWATCH_DB", "PYTEST_CURRENT_TEST", "_PASS_ENV_NAMES"),
    *("XDG_CACHE_HOME", "TRITON_CACHE_DIR", "TRITON_DISABLE_LINE_INFO", "PYTHONPATH"),
)
# A folder on PYTHONPATH needs a server of its own only if it has one of these.
_IMPORTED = ("sitecustomize", "kernwatch", "torch", "numpy", "iree", "triton")
# What a service goes on to import for nearly every kernel.
_NEEDED_NEXT = {"Bench": ["iree.runtime"], "ScriptReader": ["torch"]}
# A server holds hundreds of megabytes, and many are needed only once.
_IDLE_SECONDS_PER_FORK = 20
_MAX_IDLE_SECONDS = 600
_MESSAGE_BYTES = 1 << 17
_PR_SET_PDEATHSIG = 1

_IMPORT = "\nfrom kernwatch.runner.worker import "
_HAND_OVER = """
spec = importlib.util.spec_from_file_location("forked_workers", {file!r})
spec.loader.exec_module(forked_workers := importlib.util.module_from_spec(spec))
forked_workers.hand_over({folder!r})"""


def forking(bootstrap):
    """The workers' `bootstrap`, with the step that hands over to a fork."""
    assert _IMPORT in bootstrap
    if sys.platform != "linux":
        return bootstrap
    step = _HAND_OVER.format(file=__file__, folder=os.environ[FOLDER_VARIABLE])
    return bootstrap.replace(_IMPORT, step + _IMPORT, 1)


def hand_over(folder):
    """Returns only in the process that is to be the worker."""
    _, _, descriptor, parent, service, *_ = sys.argv
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != int(parent):
        return
    address = f"{folder}/{_key(service)}"
    if listener := _listen(address):
        if _fork_daemon():
            _become_worker(*_serve(listener, address, service))
            return
        listener.close()
    with _socket() as server:
        try:
            server.connect(address)
            here = os.getcwd()  # noqa: PTH109
            request = marshal.dumps((sys.argv, sys.path, dict(os.environ), here, os.getpid()))
            socket.send_fds(server, [request], [0, 1, 2, int(descriptor)])
            worker = int(server.recv(_MESSAGE_BYTES))
        except (OSError, ValueError):
            return
        os.close(int(descriptor))
        signal.signal(signal.SIGUSR1, lambda number, _: os.kill(worker, number))
        _end_with(int(server.recv(_MESSAGE_BYTES) or -signal.SIGKILL))


def _key(service):
    variables = sorted(item for item in os.environ.items() if not item[0].startswith(_READ_LATER))
    # A process can join a group only in its own session.
    process = os.getsid(0), os.sched_getaffinity(0)
    folders = list(filter(_changes_imports, os.environ.get("PYTHONPATH", "").split(os.pathsep)))
    alike = service, sys.orig_argv[:5], folders, variables, process
    return hashlib.sha256(ascii(alike).encode()).hexdigest()[:16]


def _changes_imports(folder):
    is_ours = __file__.rpartition("/")[0] == folder
    find = importlib.machinery.PathFinder.find_spec
    return folder and not is_ours and any(find(name, [folder]) for name in _IMPORTED)


def _socket():
    return socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)


def _listen(address):
    """None if there is a server already."""
    listener = _socket()
    try:
        listener.bind(address)
    except OSError:
        listener.close()
        return None
    listener.listen()
    return listener


def _fork_daemon():
    """True in the new process, which is nobody's child and holds none of this worker's files."""
    if child := os.fork():
        os.waitpid(child, 0)
        return False
    os.setpgid(0, 0)
    if os.fork():
        os._exit(0)
    os.close(int(sys.argv[2]))
    with open(os.devnull, "r+") as nothing:  # noqa: PTH123
        for standard in range(3):
            os.dup2(nothing.fileno(), standard)
    return True


def _serve(listener, address, service):
    """Returns only in a fork, with its proxy's request and files."""
    gc.disable()
    module, _, name = service.partition(":")
    try:
        importlib.import_module("kernwatch.runner.worker")
        importlib.import_module(module)
    except BaseException:
        _stop_serving(address)
    for module in _NEEDED_NEXT.get(name, ()):
        with contextlib.suppress(Exception):
            importlib.import_module(module)
    gc.freeze()
    proxies, used, patience = {}, time.monotonic(), _IDLE_SECONDS_PER_FORK
    while os.path.exists(address) and time.monotonic() < used + patience:  # noqa: PTH110
        ready, _, _ = select.select([listener, *proxies], [], [], 0.05 if proxies else 0.5)
        for proxy, worker in list(proxies.items()):
            used = time.monotonic()
            if proxy in ready:  # It sends nothing after its request, so it has ended.
                os.kill(worker, signal.SIGKILL)
            ended, status = os.waitpid(worker, 0 if proxy in ready else os.WNOHANG)
            if ended:
                _send(proxy, os.waitstatus_to_exitcode(status))
                proxy.close()
                del proxies[proxy]
        if listener in ready:
            proxy, _ = listener.accept()
            request, files, *_ = socket.recv_fds(proxy, _MESSAGE_BYTES, 4)
            if not request:
                proxy.close()
                continue
            if not (worker := os.fork()):
                for own in (listener, proxy, *proxies):
                    own.close()
                return marshal.loads(request), files
            proxies[proxy] = worker
            patience = min(patience + _IDLE_SECONDS_PER_FORK, _MAX_IDLE_SECONDS)
            for file in files:
                os.close(file)
            _send(proxy, worker)
    return _stop_serving(address)


def _send(proxy, number):
    with contextlib.suppress(OSError):
        proxy.send(b"%d" % number)


def _stop_serving(address):
    with contextlib.suppress(OSError):
        os.unlink(address)  # noqa: PTH108
    os._exit(0)


def _become_worker(request, files):
    arguments, sys.path[:], variables, folder, proxy = request
    importlib.invalidate_caches()
    *standard, connection = files
    for number, file in enumerate(standard):
        os.dup2(file, number)
        os.close(file)
    os.setpgid(0, proxy)
    os.chdir(folder)
    for name in [name for name in os.environ if name.startswith(_READ_LATER)]:
        del os.environ[name]
    os.environ.update(item for item in variables.items() if item[0].startswith(_READ_LATER))
    sys.argv[:] = [*arguments[:2], str(connection), str(os.getppid()), *arguments[4:]]


def _end_with(status):
    if status < 0:
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        with contextlib.suppress(OSError):  # SIGKILL has no handler.
            signal.signal(-status, signal.SIG_DFL)
        os.kill(os.getpid(), -status)
    os._exit(status)
