"""Made-up nights with planted changes, for tests of comparing and alerting."""

from typing import NamedTuple

import numpy as np

from kernwatch.alerts.listing import anchor_now, list_alerts
from kernwatch.history.runs import Scope
from kernwatch.model.alert import Alert, Anchor
from kernwatch.model.selection import Selection
from kernwatch.settings import load_settings
from kernwatch.store.anchors import pack
from kernwatch.store.events import add_sent
from kernwatch.workflows.compare import compare_commits
from made_up import gemm, result, run, sha


class Made(NamedTuple):
    problem: str
    backend: str
    size: int
    dtype: str

    @property
    def usual_us(self):
        return 4 + (self.size / 100) ** 2

    @property
    def large(self):
        return self.size >= 1024 and self.dtype == "f16" and self.backend == "iree"


def kernels(sizes=24, backends=("iree",)):
    return [
        Made(gemm(64 * step, dtype), backend, 64 * step, dtype)
        for backend in backends
        for dtype in ("f16", "bf16")
        for step in range(1, sizes + 1)
    ]


KERNELS = kernels()
LARGE = {kernel.problem for kernel in KERNELS if kernel.large}


def night(day, factor=None, fields=None, *, of=KERNELS, noise=0.01, commit=None, seed=0, **header):
    """`factor` gives a kernel's time over its usual one, and `fields` its other values.

    `fields` may give None, for a kernel that did not run.
    """
    luck = np.exp(np.random.default_rng([day, seed]).normal(0, noise, len(of)))
    results = []
    for kernel, own_luck in zip(of, luck.tolist(), strict=True):
        if (values := fields(kernel) if fields else {}) is not None:
            time_us = kernel.usual_us * own_luck * (factor(kernel) if factor else 1)
            values = {"time_us": time_us, "backend": kernel.backend} | values
            results.append(result(kernel.problem, **values))
    return run(commit or f"c{day}", results, day, **header)


def large_by(ratio):
    return lambda kernel: ratio if kernel.large else 1


def hashes(changed=lambda kernel: False, **values):
    return lambda kernel: {"code_hash": f"{kernel}{changed(kernel)}", **values}


def alerts(store, **options):
    """Made-up nights lie in the past, so the collector always seems to have stopped."""
    return [
        alert
        for alert in list_alerts(store, Scope(), settings=load_settings(), **options)
        if alert.kind != "stale"
    ]


def mark_sent(store, channel, *sent):
    add_sent(store, channel, [anchor_now(store, one, settings=load_settings()) for one in sent])


def blank_anchor(fact):
    """For a fact about an alert that there never was."""
    shown = Alert(kind="regression", confirmed=True, cause="code", title="", date=fact.time)
    return Anchor(fact.alert, fact.time, shown, "", pack([]))


def compare(store, base, head, metric="time_us", **selection):
    question = Scope(), Selection.parse(**selection), sha(base), sha(head)
    return compare_commits(store, *question, settings=load_settings(), metric=metric)


def with_verdict(comparison, verdict):
    return set(comparison.rows.loc[comparison.rows["verdict"] == verdict, "problem"])
