"""`ce teach`: trains a patch that adds or corrects one class, and prints the change in AP50."""

from pathlib import Path

from ce_cli.batch import collect_input_errors
from ce_cli.commands.evaluate import track_scoring
from ce_cli.output import create_table, print_result, print_status, stdout_console
from ce_core.output_kinds import TAUGHT_PATCH
from ce_core.outputs import claim_output_file
from ce_data.datasets.labelled_splits import SplitLoader
from ce_detector import Detector
from ce_detector.evaluation import compare_ap50, detect_dataset
from ce_detector.training.teaching_job import TeachingJob, TeachingOptions


def run_teach(model_path: Path, output_path: Path, device: str, options: TeachingOptions) -> None:
    inputs = (
        model_path,
        options.dataset_path,
        options.old_class_dataset_path,
        options.validation_path,
    )
    with claim_output_file(output_path, TAUGHT_PATCH, inputs), collect_input_errors() as on_error:
        detector = Detector.load(model_path, device=device)
        job = TeachingJob(detector, options, SplitLoader(on_error, print_status))
        action = "correcting" if job.class_name in detector.classes else "adding"
        box_count = job.dataset.count_objects_by_class()[job.class_name]
        print_status(f"{action} {job.class_name}, from {box_count} boxes")
        patch = job.train_patch()
        patch.save(output_path)
        size_kilobytes = output_path.stat().st_size / 1e3
        print_result(f"wrote patch {patch.id} to {output_path} ({size_kilobytes:.0f} kB)")
        if dataset := job.validation_dataset:
            before, after = (
                detect_dataset(variant, dataset, on_error, track_scoring).compute_metrics()
                for variant in (detector, detector.with_model(detector.model.with_patch(patch)))
            )
            rows = [
                (name, f"{100 * old:.1f}", f"{100 * new:.1f}", f"{100 * (new - old):+.1f}")
                for name, (old, new) in compare_ap50(before, after, job.class_name).items()
            ]
            stdout_console.print(create_table(["AP50", "before", "after", "change"], rows))
