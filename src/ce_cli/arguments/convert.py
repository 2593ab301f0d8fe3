"""The arguments of `ce import` and `ce export`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option


def import_(
    checkpoint: Annotated[Path, Argument(help="A state dict, alone or in a training checkpoint.")],
    images: Annotated[Path, Argument(help="Directory of images for int8 calibration.")],
    out: Annotated[Path, Option(help="The model file to write.")],
    classes: Annotated[
        str, Option(help="Comma-separated names of labels 1, 2, etc. Default: the numbers.")
    ] = "",
    min_size: Annotated[int, Option(min=32, max=8192, help="torchvision's min_size.")] = 800,
    max_size: Annotated[int, Option(min=32, max=8192, help="torchvision's max_size.")] = 1333,
    anchors: Annotated[str, Option(help="Anchor size per FPN level.")] = "32,64,128,256,512",
    ratios: Annotated[str, Option(help="The anchors' aspect ratios.")] = "0.5,1,2",
    max_detections: Annotated[int, Option(min=1, max=100_000, help="Limit per tile.")] = 100,
    eps: Annotated[float, Option(min=0, max=1, help="BatchNorm epsilon.")] = 1e-5,
) -> None:
    """Convert a torchvision Faster R-CNN with a ResNet and an FPN."""
    from ce_cli.commands.convert import parse_positive_numbers, run_import
    from ce_detector.torchvision_import import ImportSettings

    class_names = tuple(name.strip() for name in classes.split(",") if name.strip())
    anchor_shapes = (
        parse_positive_numbers("--anchors", anchors),
        parse_positive_numbers("--ratios", ratios),
    )
    settings = ImportSettings(
        class_names, (min_size, max_size), *anchor_shapes, max_detections, eps
    )
    run_import(checkpoint, images, out, settings)


def export(
    model: Annotated[Path, Argument(help="A detector's model file.")],
    out: Annotated[Path, Option(help="The .onnx file to write.")],
    scale: Annotated[
        float | None, Option(min=0.01, max=8, help="Input scale; overrides the model's.")
    ] = None,
) -> None:
    """Export a detector as an ONNX graph that maps an image of any size to detections."""
    from ce_cli.commands.convert import run_export

    run_export(model, out, scale)
