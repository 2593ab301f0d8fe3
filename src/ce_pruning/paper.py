"""The paper's pruning schedule (Algorithm 1), in which every round downloads the whole model."""

import math

from ce_core.errors import InputError
from ce_pruning.planning import plan_by_lowest_rank
from ce_pruning.session import PruningSession

DEFAULT_PRUNING_RATIO, FILTERS_PER_ROUND = 0.8, 32


class PaperPruningScheduler:
    def __init__(self, session: PruningSession, reserved_seconds: float) -> None:
        settings = session.settings
        if settings.floor or settings.goal not in ("", "ratio"):
            raise InputError(
                "preset=paper supports only the ratio goal and no floor; "
                f"got goal={settings.goal!r} and floor={settings.floor}"
            )
        self._session, self._end_seconds = session, 60 * settings.minutes - reserved_seconds

    def run_schedule(self) -> None:
        session = self._session
        self.prune_to_ratio(ratio := session.settings.ratio or DEFAULT_PRUNING_RATIO)
        session.calibrate_model(session.task.rank_sample_count, limits_only=True)
        session.finish_stage(1 - session.pruned_filter_fraction, lambda _: 0.0)
        session.record.met = session.pruned_filter_fraction >= ratio - 1e-9

    def prune_to_ratio(self, ratio: float) -> None:
        """In each round, a UAV processes all its batches, or as many as the round's time allows."""
        session, coupling = self._session, self._session.coupling
        target_filter_count = coupling.count_filters(coupling.original_widths) * (1 - ratio + 1e-9)
        while (filter_count := coupling.count_filters(session.widths)) > target_filter_count:
            round_count = math.ceil((filter_count - target_filter_count) / FILTERS_PER_ROUND) * (
                1 + session.settings.tuning
            )
            remaining_seconds = max(
                self._end_seconds - session.task.scoring_seconds - session.elapsed_seconds, 0.01
            )
            # Half of each round is reserved for the downloads.
            round_seconds = remaining_seconds / round_count / 2
            ranks, _ = session.collect_ranks("signed_rank", 0, round_seconds)
            plan = session.state.current.plan
            session.apply_plan(
                plan_by_lowest_rank(coupling, plan, ranks, filter_count - FILTERS_PER_ROUND), {}
            )
            if coupling.count_filters(session.widths) == filter_count:
                break
            if session.settings.tuning:
                session.run_training_round(round_seconds, session.task.learning_rate)
            else:
                session.set_weights(session.load_tensors())
