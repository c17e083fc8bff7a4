"""Made-up workloads, and nights of their kernels."""

from kernwatch.model.workload import Call, Workload
from kernwatch.store.ingest import ingest
from kernwatch.store.workloads import add_workloads
from made_up import gemm, result, run

QKV, MLP, HEAD, UNCALLED = (
    f"gemm-{shape}-nt-bf16-f32-bf16"
    for shape in ("1x10240x8192", "1x28672x8192", "1x128256x8192", "4096x4096x4096")
)
NAME = "llama3-70b decode"
CALLS = {QKV: 80, MLP: 80, HEAD: 1}
USUAL_US = {QKV: 74, MLP: 300, HEAD: 1280, UNCALLED: 900} | {gemm(64 * n): 50 for n in range(1, 9)}
USUAL_COST = 31_200
STEP, NIGHTS = 9, 14


def add(store, calls=CALLS, name=NAME, per="token"):
    problems = tuple(Call(*pair) for pair in calls.items())
    workload = Workload(name=name, time="2025-01-01T00:00:00Z", problems=problems, per=per)
    add_workloads(store, [workload])
    return workload


def night(day, changed=None, **header):
    """`changed` has IREE's times that differ from the usual, a result's values, or None."""
    results = []
    for place, (problem, usual) in enumerate(USUAL_US.items()):
        own = (changed or {}).get(problem, usual)
        luck = 1 + 0.002 * ((day + place) % 3 - 1) * (problem not in CALLS)
        if isinstance(own, dict):
            results.append(result(problem, **own))
        elif own:
            results.append(result(problem, own * luck, code_hash=f"{problem}{own}"))
        results.append(result(problem, 0.8 * usual, backend="torch"))
    return run(f"c{day}", results, day, device="MI300X", **header)


def slowed_store(store):
    """A projection goes from 74 µs to 1.05 ms; later, a kernel that no model calls goes 30×."""
    changes = {STEP: {QKV: 1050}, STEP + 2: {UNCALLED: 27_000}}

    def so_far(day):
        return {key: us for since in changes if since <= day for key, us in changes[since].items()}

    ingest(store, [night(day, so_far(day)) for day in range(1, NIGHTS + 1)])
    return store
