"""A 1×1 NCHW convolution that IREE 3.14 gets wrong on CUDA, shown without kernwatch or torch.

    python examples/iree_faults/conv_1x1.py cuda

It needs numpy, `iree-compile` and `iree-run-module`. The inputs are small integers, so every sum is
exact. The same bytes are also multiplied as matrices, which is the same computation. The exit
status is 1 if any value is wrong.
"""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

# For each device: the compiler's flags, and the runtime's driver.
DEVICES = {
    "cuda": (["--iree-hal-target-device=cuda", "--iree-cuda-target=sm_80"], "cuda"),
    "gfx942": (["--iree-hal-target-device=hip", "--iree-rocm-target=gfx942"], "hip"),
    "cpu": (
        [
            "--iree-hal-target-device=local",
            "--iree-hal-local-target-device-backends=llvm-cpu",
            "--iree-llvmcpu-target-cpu=host",
        ],
        "local-task",
    ),
}
TYPES = {"float16": "f16", "float32": "f32"}
PROGRAM = """
func.func @main(%a: {a}, %b: {b}) -> {out} {{
  %zero = arith.constant 0.0 : f32
  %empty = tensor.empty() : {out}
  %init = linalg.fill ins(%zero : f32) outs(%empty : {out}) -> {out}
  %sum = linalg.{op} ins(%a, %b : {a}, {b}) outs(%init : {out}) -> {out}
  return %sum : {out}
}}
"""


def count_wrong(op: str, a: np.ndarray, b: np.ndarray, right: np.ndarray, device: str) -> int:
    flags, driver = DEVICES[device]
    types = {
        name: f"tensor<{'x'.join(map(str, array.shape))}x{TYPES[array.dtype.name]}>"
        for name, array in {"a": a, "b": b, "out": right}.items()
    }
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "main.mlir").write_text(PROGRAM.format(op=op, **types))
        np.save(folder / "a.npy", a)
        np.save(folder / "b.npy", b)
        build = ["iree-compile", "main.mlir", *flags, "-o=main.vmfb"]
        run = ["iree-run-module", "--module=main.vmfb", f"--device={driver}", "--function=main"]
        for command in build, [*run, "--input=@a.npy", "--input=@b.npy", "--output=@out.npy"]:
            subprocess.run(command, cwd=folder, check=True, stdout=subprocess.DEVNULL)
        return int((np.load(folder / "out.npy") != right).sum())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("device", choices=DEVICES)
    parser.add_argument("--size", type=int, default=16, help="the image's height and width")
    parser.add_argument("--channels", type=int, default=64, help="of the image and of the result")
    given = parser.parse_args()
    size, channels, rng = given.size, given.channels, np.random.default_rng(0)
    wrong = 0
    for dtype in TYPES:
        image = rng.integers(-4, 5, (channels, size * size)).astype(dtype)
        filters = rng.integers(-4, 5, (channels, channels)).astype(dtype)
        right = filters.astype("float32") @ image.astype("float32")
        nchw = 1, channels, size, size
        cases = {
            "conv_2d_nchw_fchw": (
                image.reshape(nchw),
                filters[:, :, None, None],
                right.reshape(nchw),
            ),
            "matmul": (filters, image, right),
        }
        for op, arrays in cases.items():
            count = count_wrong(op, *arrays, given.device)
            print(f"{op}, {dtype}: {count:,} of {right.size:,} values are wrong")
            wrong += count
    sys.exit(1 if wrong else 0)


if __name__ == "__main__":
    main()
