"""A comparison in words."""

from kernwatch.history.compare import Comparison

ComparisonReport = Comparison
