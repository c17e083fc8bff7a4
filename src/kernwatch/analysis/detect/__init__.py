"""Finds the nights on which kernels changed speed. docs/reference/thresholds.md states the rule."""

from kernwatch.analysis.detect.pipeline import detect, detect_frame
from kernwatch.analysis.detect.types import (
    Change,
    Detection,
    DetectorSettings,
    History,
    MachineShift,
)

__all__ = [
    "Change",
    "Detection",
    "DetectorSettings",
    "History",
    "MachineShift",
    "detect",
    "detect_frame",
]
