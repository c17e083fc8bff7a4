"""A large history of made-up times, for the benchmarks that need one.

It has 6,000 series with 1% of noise, canaries, code hashes, and ten commits a night. Every week up
to 300 kernels of one backend and op get new code and move by 5 to 30%, and every month a few fail
for three nights. Nobody triages, so the alerts pile up.
"""

from dataclasses import replace
from datetime import UTC, datetime, timedelta

import numpy as np
import pyarrow as pa

from kernwatch.model.kernel import digest
from kernwatch.model.run import Checkpoint, Measurement, Revision, Run, RunData, iso
from kernwatch.ops import make_problem
from kernwatch.store.ingest import ingest

PROBLEMS, BACKENDS = 2000, ("iree", "triton", "torch")
COMMITS_A_NIGHT, KNOWN_ANCESTORS = 10, 2000
SERIES = PROBLEMS * len(BACKENDS)
_BULK = """
INSERT INTO results BY NAME SELECT
    run_key, kernel_key, [] AS tags, [] AS device_kernels, '{}' AS toolchain, 0.003 AS noise,
    if(failed, 'run_failed', 'ok') AS status, if(failed, NULL, 'profiler') AS clock,
    if(failed, NULL, time_us) AS time_us, if(failed, [], list_resize([time_us], 10, time_us))
    AS samples_us, series || '-' || edits AS code_hash, 'binary' AS code_hash_kind
FROM cells
"""


def problem(index):
    size, dtype = 64 * (1 + index // 12), ("f16", "bf16", "f32", "i8")[index % 4]
    op, columns = (
        ("gemm", {"m": size, "n": 4096, "k": 1024}),
        ("conv", {"h_in": 34, "c": size, "kh": 3, "f": 64}),
        ("attention", {"batch": 1 + index % 4, "seq_q": size, "head_dim_qk": 64}),
    )[index // 4 % 3]
    return make_problem(op, columns | {"dtype": "f16" if op == "attention" else dtype})


class History:
    """Night 0 is the last that is stored, so histories of any length end alike."""

    def __init__(self, nights):
        self.nights = nights
        self.kernels = [(own, name) for own in map(problem, range(PROBLEMS)) for name in BACKENDS]
        usual = [(5 + p.flops / 1e8) * (1.4 - 0.2 * BACKENDS.index(b)) for p, b in self.kernels]
        self.usual = np.array(usual)
        self.families = np.array([f"{name} {own.op}" for own, name in self.kernels])

    def cells(self, first, count):
        """For each night from `first` on: every series' time, count of edits, and failure."""
        level, edits = np.zeros(SERIES), np.zeros(SERIES, int)
        # Levels and code count back from night 0.
        for night in range(min(first, 0) + 1, max(first, 0) + 1):
            self._change(night, level, edits, -1 if night <= 0 else 1)
        for night in range(first, first + count):
            if night > first:
                self._change(night, level, edits, 1)
            noise = np.random.default_rng([0, night + 10**6]).normal(0, 0.01, SERIES)
            failed = np.zeros(SERIES, bool)
            if night % 30 in (10, 11, 12):
                failed[np.random.default_rng([1, night // 30 + 10**6]).choice(SERIES, 5)] = True
            yield self.usual * np.exp(level + noise), edits.copy(), failed

    def _change(self, night, level, edits, sign):
        if night % 7 == 3:
            random = np.random.default_rng([2, night + 10**6])
            family = np.flatnonzero(self.families == random.choice(self.families))
            start = random.integers(len(family) - 300)
            moved = family[start : start + random.integers(5, 300)]
            level[moved] += sign * random.choice([-1, 1]) * np.log(random.uniform(1.05, 1.3))
            edits[moved] += sign

    def run(self, night, ancestors=KNOWN_ANCESTORS):
        """Without results."""
        date, last = iso(datetime.now(UTC) + timedelta(days=min(night, 0))), night * COMMITS_A_NIGHT
        commit, *line = (digest(last - back) for back in range(ancestors + 1))
        revision = Revision(
            project="made-up",
            branch="main",
            commit=commit,
            commit_date=date,
            order_source="git",
            ancestors=line,
        )
        facts = {"kind": "measured", "device": "Made-up device", "planned": SERIES}
        run = Run(id=f"night{night}", revision=revision, date=date, started=date, **facts)
        canaries = {"compute": 30.0, "memory": 50.0, "launch": 2.0}
        checkpoint = Checkpoint(card="0", phase="start", time=date, canaries_us=canaries)
        return RunData(run, checkpoints=[checkpoint], finished=date, complete=True)

    def whole_run(self, night):
        results = []
        for series, (time_us, edits, failed) in enumerate(
            zip(*next(self.cells(night, 1)), strict=True)
        ):
            own, backend = self.kernels[series]
            timed = {"time_us": float(time_us), "samples_us": [float(time_us)] * 10}
            timed |= {"status": "ok", "clock": "profiler", "noise": 0.003}
            outcome = {"status": "run_failed"} if failed else timed
            code = {"code_hash": f"{series}-{edits}", "code_hash_kind": "binary"}
            results.append(Measurement(problem=own.id, backend=backend, **code, **outcome))
        return replace(self.run(night), measurements=results)

    def fill(self, store):
        """The first night is ingested; the results of the others go in as a table."""
        first, *rest = range(1 - self.nights, 1)
        ingest(store, [self.whole_run(first), *(self.run(n, COMMITS_A_NIGHT) for n in rest)])
        with store.write() as connection:
            query = "SELECT kernel_key FROM results ORDER BY rowid"
            keys = connection.execute(query).fetchnumpy()["kernel_key"]
            connection.execute("UPDATE parts SET results = planned, ok = planned")
        nights = self.cells(first + 1, len(rest))
        for start in range(0, len(rest), 100):
            count = min(100, len(rest) - start)
            columns = map(np.concatenate, zip(*(next(nights) for _ in range(count)), strict=True))
            cells = dict(zip(("time_us", "edits", "failed"), columns, strict=True))
            cells["run_key"] = np.repeat(np.arange(count) + start + 2, SERIES)
            cells |= {"kernel_key": np.tile(keys, count), "series": np.tile(range(SERIES), count)}
            with store.write() as connection:
                connection.register("cells", pa.table(cells))
                connection.execute(_BULK)
