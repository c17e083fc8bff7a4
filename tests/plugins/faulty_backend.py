"""A real backend whose GEMMs misbehave as their `fault` variant says."""

import ctypes
import os
import subprocess
import time
from pathlib import Path

from kernwatch.backends import Backend, BuildError, Code, Launch, Source, Unsupported


class Faulty(Backend):
    ops = ("gemm",)
    variant_keys = ("fault",)

    def source(self, kernel, target):
        fault = kernel.params.get("fault", "")
        return Source(fault) if fault.startswith("build_") else None

    def compile(self, kernel, source, target, folder):
        if source.text == "build_error":
            raise BuildError("no such instruction", log="the compiler's log")
        if source.text == "build_dump_error":
            raise BuildError(str(environment()), log=subprocess.check_output(["env"], text=True))
        if source.text == "build_licensed" and "FAULTY_LICENCE" not in os.environ:
            raise BuildError("no licence")
        misbehave(source.text.removeprefix("build_"))
        return Code(hash="0")

    def load(self, kernel, inputs, card, folder):
        fault = kernel.params.get("fault")

        def call():
            misbehave(fault)
            product = inputs[0] @ inputs[1]
            return product * 1.01 if fault == "wrong" else product

        return Launch(call, note=str(environment()) if fault == "dump_note" else None)


def environment():
    """Its own variables come first, where no limit on a reason's length cuts them off."""
    return dict(sorted(os.environ.items(), key=lambda item: not item[0].startswith("FAULTY_")))


def misbehave(fault):
    if fault == "crash":
        ctypes.string_at(0)
    elif fault == "dump_crash":
        subprocess.run(["env"])
        ctypes.string_at(0)
    elif fault == "dump_raise":
        raise RuntimeError(environment())
    elif fault == "dump_unsupported":
        raise Unsupported(str(environment()))
    elif fault == "hang":
        time.sleep(3600)
    elif fault == "raise":
        raise RuntimeError("launch failed")
    elif fault == "oom":
        os.kill(os.getpid(), 9)
    elif fault == "stall":
        # Tells the test its pid, then waits for as long as the test's file is there.
        gate = Path(os.environ["FAULTY_GATE"])
        if gate.exists():
            gate.write_text(str(os.getpid()))
        while gate.exists():
            time.sleep(0.05)
