"""A complete pruning run, from client registration to the saved model and its report."""

from pathlib import Path
from typing import Any

from ce_core.outputs import rotate_output
from ce_pruning.presets import create_scheduler
from ce_pruning.rounds import ResourceUsage
from ce_pruning.session import PruningSession
from ce_pruning.state import StageResult

# Reserved for measuring the result's latency and stopping the nodes.
_SHUTDOWN_SECONDS = 12.0


def run_pruning(
    session: PruningSession, output_path: Path, *, preset: str = "default", deploy: bool = False
) -> dict[str, Any]:
    """Prune, save to `output_path` and return the report. `deploy` offers it to the views."""
    scheduler = create_scheduler(preset, session, _SHUTDOWN_SECONDS)
    session.register_clients()
    scheduler.run_schedule()
    # The original model already met the goal.
    if not session.record.marks:
        session.finish_stage(1.0, lambda _: 0.0)
    state, record, task, coupling = session.state, session.record, session.task, session.coupling
    state.current, widths = state.best, coupling.compute_widths(state.best.plan)
    session.save_checkpoint()
    model = task.build_model(session.load_tensors())
    if deploy:
        rotate_output(output_path)
    model.save(output_path, pruned=True)
    best_result = next((result for result in reversed(record.marks) if result.passed), None)
    original_score = (best_result or record.marks[0]).original
    original_seconds, pruned_seconds = task.measure_latencies(task.tensors, session.load_tensors())
    views = _deploy_if_accurate(session, best_result) if deploy else {}
    usage_by_uav = {
        name: record.efforts.get(name, ResourceUsage()) for name in session.client_sampler.uav_names
    }
    later_download_bytes = (
        e.bytes_down - record.first_download.get(name, 0) for name, e in usage_by_uav.items()
    )
    return {
        "model": model.identity,
        "goal_met": record.met,
        "filters_pruned": session.pruned_filter_fraction,
        task.metric_name: best_result.score if best_result else original_score,
        "macs": coupling.count_macs(widths),
        "latency_ms": 1000 * pruned_seconds,
        "original": {
            task.metric_name: original_score,
            "macs": coupling.count_macs(coupling.original_widths),
            "latency_ms": 1000 * original_seconds,
        },
        "bytes_up": max(usage.bytes_up for usage in usage_by_uav.values()),
        "bytes_down": max(usage.bytes_down for usage in usage_by_uav.values()),
        "bytes_down_after_first": max(later_download_bytes),
        "rounds": record.round,
        "seconds": session.elapsed_seconds,
        "stages": [result.model_dump(exclude={"cost"}) for result in record.marks],
        "nodes": {name: usage.model_dump() for name, usage in sorted(record.efforts.items())},
        "missed": record.missed,
        "views": views,
    }


def _deploy_if_accurate(session: PruningSession, best_result: StageResult | None) -> dict[str, str]:
    """Require the pooled score to pass first, since one view's few frames can pass by chance."""
    if best_result is None or best_result.cost >= 1:
        reason = "no smaller model was good enough"
    elif best_result.score < best_result.original - session.settings.tolerance:
        reason = (
            f"mAP50 {100 * best_result.score:.1f} against {100 * best_result.original:.1f} "
            "over all views"
        )
    else:
        return session.deploy_model()
    return dict.fromkeys(session.client_sampler.uav_names, f"not offered: {reason}")
