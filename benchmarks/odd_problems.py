"""Random problems of every op but the plain GEMM, with sizes, types and layouts that no suite has.

torch's kernels are right, so any that is called `wrong` on them shows a fault of the check.

    python benchmarks/odd_problems.py --count 60 > odd.csv
    kernwatch collect --problems odd.csv --backend torch,triton --db scratch.duckdb
"""

import argparse
import random
from contextlib import suppress

from kernwatch.errors import InputError
from kernwatch.ops import built_in_ops, make_problem
from kernwatch.ops.base import param_rules

SIDES = (1, 7, 16, 48, 128, 200, 384, 1000, 2048, 8192)
HEAD_SIZES = (32, 64, 80, 128, 192)
SIZES = {
    **dict.fromkeys(("m", "k", "tokens", "seq_q", "seq_kv"), SIDES),
    **dict.fromkeys(("n", "model_dim", "inter_dim"), SIDES[:-1]),
    **dict.fromkeys(("c", "f"), (3, 8, 32, 64, 96, 256)),
    **dict.fromkeys(("h_in", "w_in"), (5, 14, 28, 57)),
    **dict.fromkeys(("kh", "kw"), (1, 3, 3, 5, 7)),
    **dict.fromkeys(("stride", "stride_w", "dilation"), (1, 1, 2, 3)),
    **dict.fromkeys(("pad", "pad_w"), (0, 1, 2)),
    **dict.fromkeys(("head_dim_qk", "head_dim_v", "latent_dim"), HEAD_SIZES),
    **dict.fromkeys(("batch", "heads_kv", "topk"), (1, 2, 3, 8)),
    "heads_q": (1, 6, 8, 24),
    "groups": (1, 1, 4, 8, 32),
    "d_in": (0, 0, 0, 6),
    "window": (0, 1, 5, 100, 1000),
    "page_size": (2, 16, 48, 256),
    "experts": (1, 3, 8, 60),
    "dtype": ("f32", "f16", "bf16"),
}
MOST_FLOPS, MOST_BYTES = 2e11, 1e9


def draw(op: str, rng: random.Random) -> str:
    while True:
        values = {}
        for name, rule in param_rules(built_in_ops()[op]).items():
            choices = SIZES.get(name) or range(len(rule.words)) or list(rule.choices)
            if op == "scaled_gemm" and name == "dtype":
                choices = [own for own in rule.choices if "FNUZ" not in own]
            elif name == "out_dtype":
                choices = [values["dtype"], "f32", "bf16"]
            # A parameter that follows another is left so half of the time.
            if choices and not (callable(rule.default) and rng.random() < 0.5):
                values[name] = rng.choice(choices)
        with suppress(InputError):
            problem = make_problem(op, values)
            if problem.flops < MOST_FLOPS and problem.bytes < MOST_BYTES:
                return problem.id


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, default=60, help="for each op")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    rng = random.Random(options.seed)
    ids = (draw(op, rng) for op in built_in_ops() if op != "gemm" for _ in range(options.count))
    print("problem", *dict.fromkeys(ids), sep="\n")


if __name__ == "__main__":
    main()
