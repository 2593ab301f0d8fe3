"""The AdamW training loop of detectors and classifiers, with a time budget and checkpoints."""

import os
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from torch import Tensor, nn

from ce_core.errors import InputError
from ce_models.backbone import Backbone
from ce_models.training.checkpoint import Checkpoint, TrainingProgress


@dataclass(frozen=True)
class TrainingConfig:
    batch_size: int = 8
    backbone_learning_rate: float = 5e-4
    head_learning_rate: float = 1.5e-3
    weight_decay: float = 0.05
    warm_up_fraction: float = 0.05
    """The fraction of the schedule for warm-up. Then the learning rates decay linearly to zero."""
    zoom_range: float = 0.3
    """Crops are enlarged or reduced by a factor of up to 1 + `zoom_range`."""
    seed: int = 0
    checkpoint_period_seconds: float = 60.0
    cache_bytes: int = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 6
    """The cache size for decoded images: a sixth of the physical memory."""

    def for_fine_tuning(self) -> "TrainingConfig":
        """Halve the learning rates, for a network that is already trained."""
        return self._scale_learning_rates(0.5)

    def with_batch_size(self, batch_size: int) -> "TrainingConfig":
        """The learning rates scale with the square root of the batch size."""
        scaled = self._scale_learning_rates((batch_size / self.batch_size) ** 0.5)
        return replace(scaled, batch_size=batch_size)

    def _scale_learning_rates(self, factor: float) -> "TrainingConfig":
        return replace(
            self,
            backbone_learning_rate=self.backbone_learning_rate * factor,
            head_learning_rate=self.head_learning_rate * factor,
        )


@dataclass(frozen=True)
class TrainingRun:
    checkpoint_path: Path
    """The run resumes from this file, and writes it periodically and on `KeyboardInterrupt`."""
    get_budget_seconds: Callable[[float], float]
    """Maps the completed fraction at the start of the run to its remaining time."""
    step_count: int | None = None
    """Overrides the time budget, and makes the run repeatable."""
    on_step: Callable[[TrainingProgress, float], None] = lambda progress, loss: None
    """Called after each step with the progress and the loss."""


CALIBRATION_BATCHES = 16
# The maximum cost of BatchNorm estimation and int8 calibration, in training steps.
_CALIBRATION_COST_STEPS = 24


class TrainingLoop:
    def __init__(
        self, module: nn.Module, run_hash: str, run: TrainingRun, config: TrainingConfig
    ) -> None:
        self._run, self._config = run, config
        self._optimizer = _create_optimizer(module, config)
        self._checkpoint = Checkpoint(run.checkpoint_path, run_hash, module, self._optimizer)
        self.is_resumed = run.checkpoint_path.exists()
        self.initial_progress = (
            self._checkpoint.restore() if self.is_resumed else TrainingProgress()
        )

    def run_steps(self, losses: Iterable[Tensor]) -> TrainingProgress:
        """`losses` must lazily yield one loss for each step from `initial_progress.step` on."""
        run, initial, progress = self._run, self.initial_progress, self.initial_progress
        budget_seconds = run.get_budget_seconds(initial.fraction)
        start_time = last_save_time = time.monotonic()
        try:
            for loss in losses:
                self._run_step(loss, progress)
                now, step = time.monotonic(), progress.step + 1
                elapsed = now - start_time
                calibration_overhead = _CALIBRATION_COST_STEPS / (step - initial.step + 4)
                remaining = max(budget_seconds - elapsed * (1 + calibration_overhead), 0)
                if run.step_count:
                    fraction = step / run.step_count
                elif remaining:
                    elapsed_fraction = elapsed / (elapsed + remaining)
                    fraction = initial.fraction + (1 - initial.fraction) * elapsed_fraction
                else:
                    fraction = 1.0
                progress = TrainingProgress(step, fraction)
                run.on_step(progress, loss.item())
                if progress.fraction >= 1:
                    break
                if now - last_save_time > self._config.checkpoint_period_seconds:
                    self._checkpoint.save(progress)
                    last_save_time = now
        except KeyboardInterrupt:
            self._checkpoint.save(progress)
            raise
        return progress

    def _run_step(self, loss: Tensor, progress: TrainingProgress) -> None:
        warm_up_factor = (progress.fraction + 1e-3) / self._config.warm_up_fraction
        decay_factor = (1 - progress.fraction) / (1 - self._config.warm_up_fraction)
        for group in self._optimizer.param_groups:
            group["lr"] = group["peak_lr"] * min(warm_up_factor, decay_factor)
        if not apply_gradient_step(self._optimizer, loss):
            raise InputError(f"training diverged at step {progress.step}")


def apply_gradient_step(optimizer: torch.optim.Optimizer, loss: Tensor) -> bool:
    """Apply one step with gradient clipping. Skip it and return False if the gradient is not
    finite."""
    optimizer.zero_grad()
    loss.backward()
    parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    if is_finite := bool(nn.utils.clip_grad_norm_(parameters, 10.0).isfinite()):
        optimizer.step()
    return is_finite


def _create_optimizer(module: nn.Module, config: TrainingConfig) -> torch.optim.Optimizer:
    groups: dict[tuple[bool, bool], list[Tensor]] = {}
    backbones = (child for child in module.modules() if isinstance(child, Backbone))
    backbone_parameters = {parameter for child in backbones for parameter in child.parameters()}
    for parameter in module.parameters():
        if parameter.requires_grad:
            key = parameter in backbone_parameters, parameter.dim() > 1
            groups.setdefault(key, []).append(parameter)
    parameter_groups = [
        {
            "params": parameters,
            "peak_lr": config.backbone_learning_rate if is_backbone else config.head_learning_rate,
            "weight_decay": config.weight_decay if is_matrix else 0.0,
        }
        for (is_backbone, is_matrix), parameters in groups.items()
    ]
    return torch.optim.AdamW(parameter_groups, betas=(0.9, 0.99), fused=True)
