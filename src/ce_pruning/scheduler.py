"""The default pruning schedule: stages of small pruning steps, interleaved with fine-tuning.

A stage is divided into ticks. Each tick is a pruning step, a fine-tuning round, or both.
"""

import math
from collections.abc import Callable
from functools import cached_property

import numpy as np

from ce_core.errors import InputError
from ce_pruning.channel_reconstruction import compute_residual_fractions
from ce_pruning.planning import MIN_WIDTH, get_min_widths, plan_by_rank_per_cost
from ce_pruning.session import PruningSession
from ce_pruning.state import Stage

# Ranks are valid only close to the network that they were computed on, so steps are small.
_STEPS_PER_STAGE = 12
_MIN_STEP_COST_RATIO = 0.75
_ROUND_SECONDS, _MAX_TICKS = 6.0, 160
# The first steps cost little accuracy, and the model is still expensive to send.
_TICKS_BEFORE_FINE_TUNING = 3
_MAX_STAGES, _STAGE_COST_RATIO = 4, 0.6
_RETRY_SCORE_MARGIN = 0.015
# Latency falls more slowly than MACs do.
_LATENCY_EXPONENT = 1.3
# Samples for the final calibration, as a multiple of those in a ranking round.
_FINAL_SAMPLE_MULTIPLIER = 4


class PruningScheduler:
    def __init__(
        self,
        session: PruningSession,
        reserved_seconds: float,
        rank_function: Callable[[], np.ndarray] | None = None,
    ) -> None:
        """The last `reserved_seconds` of the time limit are left for the caller.

        `rank_function`, if given, replaces the ranks that the UAVs compute.
        """
        self._session = session
        self._settings = session.settings
        self._rank_function = rank_function
        coupling, goal = session.coupling, session.settings.goal
        self._goal_metric = coupling.count_filters if goal == "ratio" else coupling.count_macs
        self._selection_metric = coupling.count_neurons if goal == "ratio" else coupling.count_macs
        self._original_cost = self._goal_metric(coupling.original_widths)
        self._min_cost = self._compute_relative_cost(get_min_widths(coupling))
        self._end_seconds = 60 * self._settings.minutes - reserved_seconds
        if goal in ("latency", "speedup") and not session.record.speedup:
            session.record.speedup = self._compute_target_speedup()
        if (
            goal in ("ratio", "macs")
            and self._goal_cost < self._min_cost
            and not self._settings.floor
        ):
            limit_text = (
                f"{1 - self._min_cost:.3f}"
                if goal == "ratio"
                else f"{self._min_cost * self._original_cost:.3g}"
            )
            raise InputError(
                f"{goal}={getattr(self._settings, goal):g} is unreachable: "
                f"the narrowest model has {limit_text}"
            )

    def run_schedule(self) -> None:
        """Run stages until the goal is met or none remain. The result is `session.state.best`."""
        session, record = self._session, self._session.record
        while not record.met and (stage := record.stage or self._plan_next_stage()):
            self._run_stage(stage)
            session.calibrate_model(
                _FINAL_SAMPLE_MULTIPLIER * session.task.rank_sample_count, use_all_clients=True
            )
            passed = session.finish_stage(
                self._compute_relative_cost(session.widths), self._get_min_score
            )
            is_goal_reached = stage.target <= self._goal_cost + 1e-9 and stage.timed
            record.stage, record.met = None, passed and is_goal_reached
        record.met |= not self._settings.goal or self._goal_cost >= 1

    def _compute_relative_cost(self, widths: np.ndarray) -> float:
        return self._goal_metric(widths) / self._original_cost

    def _compute_target_speedup(self) -> float:
        session, settings, task = self._session, self._settings, self._session.task
        group_indices, full_plan = session.coupling.group_indices, session.state.best.plan | True
        narrowest_plan = (
            np.arange(len(group_indices)) - np.searchsorted(group_indices, group_indices)
            < MIN_WIDTH
        )
        narrowest_tensors = session.coupling.prune_tensors(task.tensors, full_plan, narrowest_plan)
        original_ms, narrowest_ms = (
            1000 * seconds for seconds in task.measure_latencies(task.tensors, narrowest_tensors)
        )
        speedup = settings.speedup or original_ms / settings.latency
        if speedup > original_ms / narrowest_ms and not settings.floor:
            raise InputError(
                f"{settings.goal}={settings.speedup or settings.latency:g} is unreachable: "
                f"the narrowest model takes {narrowest_ms:.2f} ms, "
                f"and the original {original_ms:.2f} ms"
            )
        return speedup

    @cached_property
    def _goal_cost(self) -> float:
        """The goal as a fraction of the original cost. For a latency goal, an initial estimate."""
        settings = self._settings
        if settings.macs:
            return settings.macs / (self._original_cost if settings.macs > 1 else 1)
        if settings.ratio:
            return 1 - settings.ratio
        speedup = self._session.record.speedup
        return max(speedup**-_LATENCY_EXPONENT, self._min_cost) if speedup else 0.0

    def _plan_next_stage(self) -> Stage | None:
        """Return the next stage, or None if the run is over.

        Pruning continues while stages pass. A stage that narrowly fails is fine-tuned once more.
        After any other failure, pruning restarts from the best model with half the step, on a log
        scale.
        """
        session, settings, stage_results = self._session, self._settings, self._session.record.marks
        remaining_stages = (1 if settings.goal and not settings.floor else _MAX_STAGES) - len(
            stage_results
        )
        best_cost = self._compute_relative_cost(
            session.coupling.compute_widths(session.state.best.plan)
        )
        if (
            not remaining_stages
            or self._goal_cost >= 1
            or (stage_results and session.elapsed_seconds > self._end_seconds)
        ):
            return None
        target = max(self._goal_cost or best_cost * _STAGE_COST_RATIO, self._min_cost)
        failed_costs = [
            result.cost for result in stage_results if not result.passed and result.cost < best_cost
        ]
        is_near_miss = (
            failed_costs
            and stage_results[-1].score
            > self._get_min_score(stage_results[-1].original) - _RETRY_SCORE_MARGIN
        )
        if (
            is_near_miss
            and settings.tuning
            and not stage_results[-1].passed
            and failed_costs.count(stage_results[-1].cost) == 1
        ):
            target = stage_results[-1].cost
        else:
            session.state.current = session.state.best
            target = math.sqrt(best_cost * max(failed_costs)) if failed_costs else target
        if target >= best_cost:
            return None
        seconds = max(self._end_seconds - session.elapsed_seconds, 1) / remaining_stages
        tick_count = min(max(int(seconds / _ROUND_SECONDS), 2 * _STEPS_PER_STAGE), _MAX_TICKS)
        session.record.stage = Stage(
            start=self._compute_relative_cost(session.widths),
            target=target,
            seconds=seconds,
            began=session.elapsed_seconds,
            ticks=tick_count if settings.tuning else 2 * _STEPS_PER_STAGE,
            timed=not session.record.speedup or target > self._goal_cost,
        )
        return session.record.stage

    def _run_stage(self, stage: Stage) -> None:
        """A stage that is behind schedule skips ticks, and so takes larger pruning steps."""
        session, tuning = self._session, self._settings.tuning
        step_count = _STEPS_PER_STAGE if tuning else stage.ticks
        duration_seconds = max(min(stage.seconds, self._end_seconds - stage.began), 1)
        end_seconds = (
            stage.began + duration_seconds - min(session.task.scoring_seconds, duration_seconds / 4)
        )
        while stage.tick < stage.ticks:
            scheduled_tick = int(
                stage.ticks * (session.elapsed_seconds - stage.began) / (end_seconds - stage.began)
            )
            tick = min(max(stage.tick, scheduled_tick - step_count // 2), stage.ticks - 1)
            if session.elapsed_seconds > end_seconds:
                tick = stage.ticks - 1
            tick_seconds = max(end_seconds - session.elapsed_seconds, 0.01) / (stage.ticks - tick)
            progress = 1 - max(1 - (tick + 1) / step_count, 0) ** 1.5
            self.prune_to_cost(stage.start * (stage.target / stage.start) ** progress)
            while progress == 1 and not stage.timed and self._adjust_target_for_latency(stage):
                self.prune_to_cost(stage.target)
            if progress == 1 and not stage.timed:
                # Even the narrowest model misses the latency goal.
                return
            if tuning and tick >= _TICKS_BEFORE_FINE_TUNING:
                training_seconds = max(tick_seconds - stage.overhead, tick_seconds / 4)
                start_seconds = session.elapsed_seconds
                decay_factor = (stage.ticks - tick) / (stage.ticks - step_count)
                session.run_training_round(
                    training_seconds, session.task.learning_rate * min(decay_factor, 1)
                )
                stage.overhead += (
                    max(session.elapsed_seconds - start_seconds - training_seconds, 0)
                    - stage.overhead
                ) / 4
            stage.tick = tick + 1

    def prune_to_cost(self, target_cost: float) -> None:
        """Prune to `target_cost` in steps of bounded size, since large steps destroy accuracy."""
        while (cost := self._compute_relative_cost(self._session.widths)) > target_cost + 1e-9:
            self._run_pruning_step(max(target_cost, _MIN_STEP_COST_RATIO * cost))

    def _run_pruning_step(self, target_cost: float) -> None:
        session, sample_count = self._session, self._session.task.rank_sample_count
        if not session.record.fresh:
            session.calibrate_model(sample_count // 2)
        ranks, moments = (
            (self._rank_function(), {})
            if self._rank_function
            else session.collect_ranks("rank", sample_count)
        )
        # The loss grows with the square of a change, and reconstruction leaves only a channel's
        # residual as the change.
        loss_increase = ranks**2 * (
            compute_residual_fractions(session.coupling, moments) if moments else 1
        )
        plan, budget = session.state.current.plan, (target_cost + 1e-9) * self._original_cost
        plan = plan_by_rank_per_cost(
            session.coupling, plan, loss_increase, self._selection_metric, self._goal_metric, budget
        )
        session.apply_plan(plan, moments)

    def _adjust_target_for_latency(self, stage: Stage) -> bool:
        """Measure the latency. Return True if it misses the goal and the target was lowered."""
        session, cost = self._session, self._compute_relative_cost(self._session.widths)
        session.calibrate_model(session.task.rank_sample_count // 2)
        original_seconds, current_seconds = session.task.measure_latencies(
            session.task.tensors, session.load_tensors()
        )
        session.log(
            f"{original_seconds / current_seconds:.2f} times as fast, "
            f"at {cost:.0%} of the multiply-adds"
        )
        latency_ratio = session.record.speedup * current_seconds / original_seconds
        stage.timed = latency_ratio <= 1
        if not stage.timed:
            stage.target = max(0.97 * cost * latency_ratio**-_LATENCY_EXPONENT, self._min_cost)
        return not stage.timed and cost > self._min_cost

    def _get_min_score(self, original_score: float) -> float:
        settings = self._settings
        return settings.floor or (0.0 if settings.goal else original_score - settings.tolerance)
