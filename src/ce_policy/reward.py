"""The reward of a transfer, in units of mAP50."""

from ce_core.protocols import PatchReport

COST_PER_CPU_SECOND = 1e-4
"""At this rate, a sensor patch must gain about 0.005 mAP50 to cover its training time."""
COST_PER_BYTE = 1e-8


def compute_cost(cpu_seconds: float, size_bytes: int) -> float:
    return COST_PER_CPU_SECOND * cpu_seconds + COST_PER_BYTE * size_bytes


def compute_reward(report: PatchReport) -> float:
    """The mAP50 gain minus the cost.

    The gain is measured on the same held-out frames before and after the patch, because the metrics
    of later scenes vary more with their content than with one patch.
    """
    gain = report.map50_after - report.map50_before if report.accepted else 0.0
    return gain - compute_cost(report.seconds, report.size)
