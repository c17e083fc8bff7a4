"""Workloads: the problems of a model, each with how often it is called."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Step:
    """What a model's `config.json` leaves open. Each field is named as its flag."""

    # "prefill" or "decode".
    phase: str | None = None
    batch: int | None = None
    seq: int | None = None
    tp: int | None = None
