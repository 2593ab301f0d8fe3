"""`ce detect`: runs a detector on image files, and prints or writes the detections."""

from collections import Counter
from contextlib import ExitStack
from pathlib import Path

import typer

from ce_cli.batch import collect_input_errors, ignore_repeated_interrupts
from ce_cli.output import print_json, print_result, print_status, track_progress
from ce_core.detections import DEFAULT_MIN_SCORE
from ce_core.errors import InputError
from ce_core.output_kinds import DETECTIONS, DRAWING
from ce_core.outputs import (
    check_output_files,
    claim_output_directory,
    claim_output_file,
    rotate_output,
)
from ce_detector import BUNDLED_MODEL, Detector
from ce_detector.file_detection import FileDetector, get_drawing_paths
from ce_sources.image_directories import list_images_by_name


def run_detect(
    model_path: Path | None,
    inputs: list[Path],
    *,
    output_path: Path | None,
    drawing_directory: Path | None,
    min_score: float | None,
    scale: float | None,
    gsd: float | None,
    device: str,
    as_json: bool,
) -> None:
    """An unreadable image is reported and skipped, and sets the exit status to 1. After Ctrl-C,
    the results so far are written and the exit status is 130."""
    images = list_images_by_name(inputs)
    drawing_paths = get_drawing_paths(drawing_directory, images) if drawing_directory else {}
    input_paths = [model_path or BUNDLED_MODEL, *images.values()]
    with ExitStack() as stack:
        check_output_files(drawing_paths.values(), DRAWING, input_paths)
        if output_path:
            stack.enter_context(claim_output_file(output_path, DETECTIONS, input_paths))
        if drawing_directory:
            stack.enter_context(claim_output_directory(drawing_directory))
        file_detector = FileDetector(
            detector=Detector.load(model_path, scale, gsd=gsd, device=device),
            min_score=DEFAULT_MIN_SCORE if min_score is None else min_score,
            use_detector_scale=bool(scale or gsd),
            output_path=output_path,
            drawing_paths=drawing_paths,
        )
        on_error = stack.enter_context(collect_input_errors())
        stack.enter_context(ignore_repeated_interrupts())
        try:
            for name, path in track_progress(list(images.items()), "detecting"):
                try:
                    class_counts = Counter(file_detector.detect_file(name, path).names)
                except InputError as error:
                    on_error(error if str(path) in str(error) else InputError(f"{path}: {error}"))
                    continue
                if not output_path and not as_json:
                    counts = (f"{count} {label}" for label, count in class_counts.most_common())
                    print_result(f"{name}: {', '.join(counts) or 'nothing'}")
            _report_results(file_detector, as_json=as_json)
        except KeyboardInterrupt:
            print_status(f"interrupted after {len(file_detector.results)} of {len(images)} images")
            # A partial result must not replace a complete one.
            if output_path and file_detector.results and (new_path := rotate_output(output_path)):
                print_status(f"note: kept the earlier result as {new_path}")
            _report_results(file_detector, as_json=as_json)
            raise typer.Exit(130) from None


def _report_results(file_detector: FileDetector, *, as_json: bool) -> None:
    document = file_detector.write_results()
    if file_detector.output_path and file_detector.results:
        print_status(
            f"wrote {len(document['annotations'])} objects in {len(file_detector.results)} images "
            f"to {file_detector.output_path}"
        )
    if as_json:
        print_json(document)
