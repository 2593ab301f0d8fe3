"""The arguments of `ce bench`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from ce_cli.arguments.common import JsonOption, ModelOption


def bench(
    images: Annotated[
        Path | None, Argument(help="A directory of real frames. Default: generated airports.")
    ] = None,
    model: ModelOption = None,
    only: Annotated[
        list[str] | None,
        Option(help="detect, import, topic, fusion, fleet, patch, scene or start; repeatable."),
    ] = None,
    peers: Annotated[
        Path | None,
        Option(help="Python interpreter with the compared libraries. Default: this one."),
    ] = None,
    checkpoint: Annotated[
        Path | None, Option(help="Weights of fasterrcnn_resnet50_fpn. Default: random.")
    ] = None,
    threads: Annotated[
        int, Option(min=0, max=1024, help="Threads per library. Default: all cores.")
    ] = 0,
    rounds: Annotated[int, Option(min=1, max=100, help="Timed rounds per library.")] = 10,
    json: JsonOption = False,
) -> None:
    """Measure the CPU latency of this package and of comparable libraries."""
    from ce_cli.commands.bench import run_bench

    run_bench(images, model, only or [], peers, checkpoint, threads, rounds, as_json=json)
