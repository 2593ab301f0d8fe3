"""A training job: the user's options, the time budget and the checkpoint file."""

import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from ce_core.formats.classifier_file import ClassifierModel
from ce_core.formats.model_file import Model
from ce_models.training.checkpoint import TrainingProgress
from ce_models.training.schedule import TrainingRun

_EXIT_RESERVE_SECONDS = 3.0  # starting Python, saving the model and unloading torch
_LOSS_SMOOTHING = 0.05  # weight of the latest step in the reported moving average


@dataclass(frozen=True, kw_only=True)
class TrainingOptions:
    """The options of `ce train`. None selects the default for the data set."""

    dataset_path: Path
    output_path: Path
    validation_path: Path | None
    time_limit_minutes: float
    step_count: int | None
    """Overrides the time limit, which makes the run repeatable."""
    batch_size: int | None
    architecture: str | None
    scale: float | None
    gsd: float
    zoom_range: float
    backbone_path: Path | None
    initial_model_path: Path | None
    device: str
    seed: int
    start_time_seconds: float
    """When the time limit began to count, on the monotonic clock."""

    @property
    def checkpoint_path(self) -> Path:
        return self.output_path.with_name(f"{self.output_path.name}.checkpoint")

    @property
    def elapsed_seconds(self) -> float:
        return time.monotonic() - self.start_time_seconds

    def iterate_until_deadline[T](self, items: Iterable[T]) -> Iterator[T]:
        """Raises `TimeoutError` one second before the time limit, unless `step_count` is set."""
        for item in items:
            if not self.step_count and self.elapsed_seconds > 60 * self.time_limit_minutes - 1:
                raise TimeoutError
            yield item


@dataclass(frozen=True)
class TrainingJob[AnyModel: (Model, ClassifierModel)]:
    options: TrainingOptions
    description: str
    """One line on the data set and the network."""
    train_model: Callable[[TrainingRun], AnyModel]
    evaluation_seconds: float
    """The estimated duration of the evaluation. At most half of the time limit is reserved."""

    def train_and_save(
        self,
        report_callback: Callable[[str], None],
        progress_callback: Callable[[float, str], None],
    ) -> AnyModel:
        """Resumes from the checkpoint if it exists, and deletes it once the model is saved."""
        options, checkpoint_path = self.options, self.options.checkpoint_path
        limit_seconds = 60 * options.time_limit_minutes
        reserve_seconds = _EXIT_RESERVE_SECONDS + min(self.evaluation_seconds, limit_seconds / 2)
        mean_loss = 0.0

        def get_budget_seconds(completed_fraction: float) -> float:
            if completed_fraction:
                report_callback(f"resuming from {checkpoint_path}, at {completed_fraction:.0%}")
            budget_seconds = (limit_seconds - reserve_seconds) * (1 - completed_fraction)
            return budget_seconds - options.elapsed_seconds

        def report_step(progress: TrainingProgress, loss: float) -> None:
            nonlocal mean_loss
            mean_loss += (loss - mean_loss) * (_LOSS_SMOOTHING if mean_loss else 1)
            progress_callback(progress.fraction, f"step {progress.step}, loss {mean_loss:.2f}")

        model = self.train_model(
            TrainingRun(checkpoint_path, get_budget_seconds, options.step_count, report_step)
        )
        model.save(options.output_path)
        checkpoint_path.unlink(missing_ok=True)
        return model
