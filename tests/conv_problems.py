"""Tiny convolutions that vary every parameter."""

from kernwatch.ops import make_problem
from kernwatch.ops.conv_base import ALL_LAYOUTS, IMAGE_LAYOUTS

OPS = ("conv", "conv_backward_data", "conv_backward_weights")


def random_problem(op, chooser, **fixed):
    groups, pick = chooser.randint(1, 3), chooser.randint
    params = {"n": pick(1, 3), "c": groups * pick(1, 3), "f": groups * pick(1, 3), "groups": groups}
    params |= {"layout": chooser.choice(ALL_LAYOUTS), "out_layout": chooser.choice(IMAGE_LAYOUTS)}
    for axis in chooser.choice(["hw", "hw", "dhw"]):
        window, pad = pick(1, 4), pick(0, 3)
        dilation = pick(1, 3) if window > 1 else 1
        least = max(dilation * (window - 1) + 1 - 2 * pad, 1 + (axis == "d"))
        params |= {f"{axis}_in": least + pick(0, 5), f"k{axis}": window}
        own = {"stride": pick(1, 4), "pad": pad, "dilation": dilation}
        params |= {f"{name}_{axis}".removesuffix("_h"): value for name, value in own.items()}
    return make_problem(op, params | fixed)
