"""Finds the nights on which kernels changed speed. docs/reference/detector.md states the rule."""

from kernwatch.analysis.detect.frames import detect_frame
from kernwatch.analysis.detect.pipeline import detect
from kernwatch.analysis.detect.types import Change, Detection, History, MachineShift, Settings

__all__ = ["Change", "Detection", "History", "MachineShift", "Settings", "detect", "detect_frame"]
