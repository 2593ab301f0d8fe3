"""One replay from start to end: input checks, output directory, playback and comparison."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from pathlib import Path

from ce_core.errors import InputError
from ce_core.files import write_atomically
from ce_core.formats.model_file import Model
from ce_core.outputs import claim_run_directory
from ce_fleet.replay.comparison import RunResults, find_differences
from ce_fleet.replay.plan import plan_replay
from ce_fleet.replay.real_time import FleetMonitor, replay_in_real_time
from ce_fleet.replay.recorder import RECORDING_DIRECTORY_NAME, open_recorder
from ce_sources.bags.reader import Bag


@dataclass(frozen=True)
class ReplayOptions:
    bag_path: Path
    fleet_path: Path | None
    model_path: Path | None
    output_directory: Path
    is_lockstep: bool
    expected_run_path: Path | None
    playback_rate: float
    is_looping: bool
    domain_id: int | None

    @property
    def runs_in_lockstep(self) -> bool:
        """A comparison implies lockstep, because only lockstep is deterministic."""
        return self.is_lockstep or self.expected_run_path is not None


@dataclass(frozen=True)
class ReplayResult:
    output_directory: Path
    bag_frame_counts: Counter[str]
    processed_frame_counts: Counter[str]
    differences: list[str]
    """One line of text for each difference from the expected run."""

    @property
    def skipped_frame_count(self) -> int:
        return self.bag_frame_counts.total() - self.processed_frame_counts.total()


@contextmanager
def replay_bag(
    options: ReplayOptions,
    *,
    status_callback: Callable[[str], None],
    open_progress_bar: Callable[[], AbstractContextManager[Callable[[float, str], None]]],
    monitor_fleet: FleetMonitor,
) -> Iterator[ReplayResult]:
    """Run the replay, and keep its output directory locked so that the block can add a report.

    A lockstep replay shows its progress through `open_progress_bar`, and a real-time replay
    through `monitor_fleet`. All inputs are validated before an earlier run is renamed.
    """
    if options.runs_in_lockstep and (
        options.is_looping or options.playback_rate != 1 or options.domain_id is not None
    ):
        raise InputError(
            "--domain, --rate and --loop apply to real-time replay, and cannot be combined with "
            "--lockstep or --expect"
        )
    output_directory = _choose_output_directory(options)
    bag = Bag(options.bag_path)
    plan = plan_replay(
        bag, options.fleet_path, options.model_path, output_directory, status_callback
    )
    expected = RunResults.load(options.expected_run_path) if options.expected_run_path else None
    fleet = plan.fleet
    model_paths = {view.model or fleet.model for view in fleet.views.values()}
    for model_path in filter(None, model_paths):
        Model.load(model_path)
    guard_paths = [view.guard for view in fleet.views.values()]
    input_paths = [options.bag_path, options.fleet_path, *model_paths, *guard_paths]

    with claim_run_directory(output_directory, input_paths, status_callback):
        write_atomically(output_directory / "fleet.yaml", plan.format_fleet_file().encode())
        for view, topics in plan.input_topics.items():
            status_callback(f"view {view}: {', '.join(topics.values())}")
        with open_recorder(output_directory / RECORDING_DIRECTORY_NAME) as recorder:
            if options.runs_in_lockstep:
                # Imported here, because in real time only the node processes load the models.
                from ce_fleet.replay.lockstep import LockstepReplay

                replay = LockstepReplay(plan, recorder, status_callback)
                with open_progress_bar() as show_progress:
                    frame_counts = replay.run(lambda fraction: show_progress(fraction, "replaying"))
            else:
                frame_counts = replay_in_real_time(
                    plan,
                    recorder,
                    playback_rate=options.playback_rate,
                    is_looping=options.is_looping,
                    domain_id=options.domain_id,
                    status_callback=status_callback,
                    monitor_fleet=monitor_fleet,
                )
        differences = []
        if expected:
            min_score = max(fleet.detector.min_score, fleet.fusion.min_score)
            actual = RunResults.load(output_directory)
            differences = list(find_differences(expected, actual, min_score))
        bag_frame_counts = Counter(
            {view: bag.topics[topic].count for view, topic in plan.camera_topics.items()}
        )
        yield ReplayResult(output_directory, bag_frame_counts, frame_counts, differences)


def _choose_output_directory(options: ReplayOptions) -> Path:
    """Return `<output>_check` if the expected run is in `<output>`, so that it is not renamed."""
    directory, expected_path = options.output_directory.resolve(), options.expected_run_path
    if expected_path and expected_path.resolve().is_relative_to(directory):
        return directory.with_name(f"{directory.name}_check")
    return options.output_directory
