"""`ce replay`: prints the progress and the result of a replay, and sets the exit status."""

from ce_cli.dashboard import show_dashboard
from ce_cli.output import open_progress_bar, print_json, print_result, print_status
from ce_console.flight_report import write_flight_report
from ce_core.errors import InputError
from ce_fleet.replay.runner import ReplayOptions, replay_bag

_MAX_PRINTED_DIFFERENCES = 20


def run_replay(options: ReplayOptions, *, as_json: bool) -> None:
    with replay_bag(
        options,
        status_callback=print_status,
        open_progress_bar=open_progress_bar,
        monitor_fleet=lambda fleet, views, is_done: show_dashboard(fleet, views, is_done, None),
    ) as result:
        object_map = write_flight_report(result.output_directory, options.bag_path.absolute().name)
    object_count = len(object_map.objects) if object_map else 0
    if as_json:
        frames = {
            view: {"in_bag": frame_count, "answered": result.processed_frame_counts[view]}
            for view, frame_count in result.bag_frame_counts.items()
        }
        summary = {"frames": frames, "objects": object_count, "differences": result.differences}
        print_json(summary | {"out": str(result.output_directory)})
    else:
        for view, frame_count in result.bag_frame_counts.items():
            print_result(f"{view}: {result.processed_frame_counts[view]} of {frame_count} frames")
        map_summary = f"{object_count} objects on the map; " if object_map else ""
        print_result(f"{map_summary}results in {result.output_directory}")
        for difference in result.differences[:_MAX_PRINTED_DIFFERENCES]:
            print_result(f"  {difference}")
    if difference_count := len(result.differences):
        raise InputError(
            f"{options.expected_run_path}: this run has {difference_count} differences"
        )
    if options.runs_in_lockstep and (skipped_count := result.skipped_frame_count) > 0:
        raise InputError(f"{options.bag_path}: {skipped_count} of its frames could not be used")
    if options.expected_run_path:
        print_status(f"the run matches {options.expected_run_path}")
