"""Made-up nights of two kernel files: `scale.py`, which has no reference, and `shift.py`."""

from dataclasses import replace

from kernwatch.model.metric import BUILT_IN_METRICS
from kernwatch.model.problem import ProblemRecord
from made_up import result, run

MARK = "no reference, output unchecked"
SYNTAX_ERROR = "scale.py:6: SyntaxError: invalid syntax"
_FILE = ProblemRecord(id="scale", op="scale", family="other", params={}, file="k/scale.py")
SCALES = [
    replace(_FILE, id=f"scale-n={n}", params={"n": n}, dtype="f32", flops=n, bytes=8 * n)
    for n in (10**6, 2 * 10**6, 4 * 10**6)
]
SHIFT = ProblemRecord(id="shift-n=8", op="shift", family="other", params={"n": 8})


def own_night(day, factor=1, *, checked=False, unreadable=False, **metrics):
    """`factor` is for the times of `scale`, and `metrics` are those of `shift`."""
    common = {"backend": "torch", "toolchain": {"torch": "2.9"}}
    scale = {"checked": checked, "code_hash": f"scale{factor}", **common}
    scale["source_hash"] = scale["code_hash"]
    results = [
        result(own.id, own.flops / 1e4 * factor * (1 + day % 3 / 1000), **scale) for own in SCALES
    ]
    if unreadable:
        results = [result(_FILE.id, status="build_failed", reason=SYNTAX_ERROR, backend="torch")]
    metrics = {"compile_s": 0.5, "binary_bytes": 12_000, "idle_us": 2} | metrics
    shift = {"checked": True, "cached": True, "metrics": metrics, "code_hash": "shift", **common}
    data = run(f"c{day}", [*results, result(SHIFT.id, 406, **shift)], day, metrics=BUILT_IN_METRICS)
    data.problems = {own.id: own for own in (*([_FILE] if unreadable else SCALES), SHIFT)}
    return data
