"""The arguments of `ce prune`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from ce_cli.arguments.common import JsonOption, NamespaceOption
from ce_core.errors import InputError

OptionalFloat = float | None


def prune(
    model: Annotated[Path | None, Argument(help="A detector or a classifier.")] = None,
    data: Annotated[Path | None, Argument(help="Labelled images, split among the UAVs.")] = None,
    out: Annotated[Path | None, Option(help="The model file to write.")] = None,
    ratio: Annotated[OptionalFloat, Option(help="Goal: fraction of filters to prune.")] = None,
    macs: Annotated[
        OptionalFloat, Option(help="Goal: multiply-adds; a value up to 1 is the fraction to keep.")
    ] = None,
    latency: Annotated[OptionalFloat, Option(help="Goal: ms per frame on this machine.")] = None,
    speedup: Annotated[OptionalFloat, Option(help="Goal: speedup on this machine.")] = None,
    floor: Annotated[
        OptionalFloat, Option(help="Minimum accuracy or mAP50, 0 to 1; overrides the goal.")
    ] = None,
    tolerance: Annotated[
        OptionalFloat, Option(help="Allowed accuracy loss if no goal is set; default: 0.01.")
    ] = None,
    val: Annotated[Path | None, Option(help="Validation data; default: a tenth of DATA.")] = None,
    minutes: Annotated[OptionalFloat, Option(help="Time limit; default: 15.")] = None,
    deadline: Annotated[
        OptionalFloat, Option(help="Round timeout in seconds; default: 120.")
    ] = None,
    tuning: Annotated[bool | None, Option(help="Fine-tune by FedAvg; default: yes.")] = None,
    uavs: Annotated[int | None, Option(help="Number of UAV nodes; default: 10.")] = None,
    edges: Annotated[int | None, Option(help="Number of edge nodes; default: 3.")] = None,
    skew: Annotated[
        OptionalFloat, Option(help="Dirichlet concentration for a non-IID split of DATA.")
    ] = None,
    preset: Annotated[str | None, Option(help="default, or paper.")] = None,
    device: Annotated[str | None, Option(help="auto, cpu, cuda or reference.")] = None,
    seed: Annotated[int | None, Option(help="Seeds splits, samples and batches.")] = None,
    fleet: Annotated[Path | None, Option(help="A fleet file; options override it.")] = None,
    namespace: NamespaceOption = "",
    undo: Annotated[bool, Option("--undo", help="Restore the fleet's previous model.")] = False,
    view: Annotated[list[str] | None, Option(help="For --undo; default: every view.")] = None,
    json: JsonOption = False,
) -> None:
    """Prune a model on UAV, edge and cloud nodes. Without a goal it returns the fastest model
    within --tolerance of the original. With --fleet and no data, the running views prune their
    own detector. After an interruption, the same command resumes from its checkpoint."""
    if undo or view:
        from ce_cli.commands.patch import run_model_rollback

        if not (fleet and undo):
            raise InputError("a rollback requires both --fleet and --undo")
        run_model_rollback(fleet, view or [], namespace)
        return
    from ce_cli.commands.prune import run_prune

    goal = {"ratio": ratio, "macs": macs, "latency": latency, "speedup": speedup}
    for name in (name for name, value in goal.items() if value == 0):
        raise InputError(f"--{name} must be greater than 0, got 0")
    overrides = {"data": data, "val": val, "out": out, "floor": floor, "tolerance": tolerance}
    overrides |= {"minutes": minutes, "tuning": tuning, "uavs": uavs, "edges": edges}
    overrides |= {"skew": skew, "deadline": deadline, "seed": seed, **goal}
    run_prune(fleet, model, preset, device, overrides, namespace, as_json=json)
