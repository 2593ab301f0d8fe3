"""`ce import` and `ce export`: convert a model from torchvision, or to ONNX."""

import math
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path

from ce_cli.batch import collect_input_errors
from ce_cli.output import format_file_size, print_result, track_progress
from ce_core.errors import InputError
from ce_core.files import write_atomically
from ce_core.formats.model_file import Model
from ce_core.images import sample_images
from ce_core.output_kinds import IMPORTED_MODEL, ONNX_EXPORT
from ce_core.outputs import claim_output_file
from ce_detector.torchvision_import import ImportSettings, import_model
from ce_sources.image_directories import read_valid_images

_CALIBRATION_IMAGE_COUNT = 16


def parse_positive_numbers(option_name: str, text: str) -> tuple[float, ...]:
    with suppress(ValueError):
        values = tuple(map(float, text.split(",")))
        if all(0 < value < math.inf for value in values):
            return values
    raise InputError(f"{option_name} {text}: expected comma-separated positive numbers")


def run_import(
    checkpoint_path: Path, image_directory: Path, output_path: Path, settings: ImportSettings
) -> None:
    paths = sample_images(image_directory, _CALIBRATION_IMAGE_COUNT)
    with (
        claim_output_file(output_path, IMPORTED_MODEL, [checkpoint_path]),
        collect_input_errors() as on_error,
    ):
        paths_with_progress = track_progress(paths, "calibrating")
        images = read_valid_images(image_directory, paths_with_progress, on_error)
        model = import_model(checkpoint_path, settings, images)
        model.save(output_path)
        size = format_file_size(output_path)
        print_result(f"wrote {output_path} ({size}), with {', '.join(model.classes)}")


def run_export(model_path: Path, output_path: Path, scale: float | None) -> None:
    if not find_spec("onnxscript"):
        raise InputError("exporting needs the onnxscript package: pip install onnxscript")
    from ce_detector.onnx_export import export_onnx

    with claim_output_file(output_path, ONNX_EXPORT, [model_path]):
        write_atomically(output_path, export_onnx(Model.load(model_path), scale))
    print_result(f"wrote {output_path} ({format_file_size(output_path)})")
