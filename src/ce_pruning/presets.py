"""The factory that maps a preset name to its pruning schedule."""

from ce_pruning.paper import PaperPruningScheduler
from ce_pruning.scheduler import PruningScheduler
from ce_pruning.session import PruningSession


def create_scheduler(
    preset: str, session: PruningSession, reserved_seconds: float
) -> PruningScheduler | PaperPruningScheduler:
    """Return the scheduler for `preset`, which is "default" or "paper".

    The last `reserved_seconds` of the run's time limit are left for the caller.
    """
    scheduler_type = PaperPruningScheduler if preset == "paper" else PruningScheduler
    return scheduler_type(session, reserved_seconds)
