"""Swapping a view's model for a pruned one: validation, retraining of patches, and undo."""

import itertools
import json
import subprocess
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
from cloud_edge import msg
from cloud_edge.srv import DescribeModel
from sensor_msgs.msg import Image
from vision_msgs.msg import Detection2DArray

from builders import CE_EXECUTABLE, run_ce
from ce_core.detections import Detections
from ce_core.errors import InputError
from ce_core.formats.model_file import CLASS_WEIGHTS_KEY, Model
from ce_core.formats.patch_file import (
    CLASS_SUPPRESSION_KEY,
    STATISTICS_PATCH_TYPE,
    TAUGHT_PATCH_TYPE,
    Patch,
)
from ce_core.images import read_image
from ce_core.protocols import Labels, Transfer
from ce_data.datasets import load_dataset
from ce_detector.adaptive_view import AdaptiveView
from ce_detector.patching import swap_validation
from ce_detector.patching.location_index import Location
from ce_detector.patching.model_history import CANDIDATE_MODEL_FILE, EXPORTED_FRAMES_FILE
from ce_pruning.tasks import load_task
from ce_ros import messages
from ce_ros.images import to_image_message
from ros_harness import Probe

pytestmark = pytest.mark.nodes

FULL_FOOTPRINTS = np.stack([np.diag([1 / 640, 1 / 640, 1])] * 2)
TOLERANCE = 0.25  # These runs are far too short to lose less than 0.01 mAP50.


@pytest.fixture(scope="module")
def scenes(airports):
    dataset = load_dataset(airports)
    one_hot_scores = np.eye(len(dataset.classes), dtype=np.float32)
    return [
        (
            read_image(sample.path),
            Detections(sample.boxes, one_hot_scores[sample.labels], dataset.classes),
        )
        for sample in dataset.samples[:32]
    ]


class FleetRun(NamedTuple):
    output_directory: Path
    result: dict
    observed_model_ids: list[str]
    undo_output: str
    final_model_id: str


@pytest.fixture(scope="module")
def fleet_run(detector, scenes, tmp_path_factory):
    """`ce prune --fleet` prunes the model of a detector node that keeps processing frames, and
    `--undo` then restores it. The probe acts as the camera and as fusion."""
    directory = tmp_path_factory.mktemp("fleet_run")
    (directory / "fleet.yaml").write_text("views:\n  v:\n")
    with Probe(directory) as probe:
        parameters = {"patch_dir": str(directory / "out/patches/v"), "threads": 1}
        probe.start_node("detector", parameters, namespace="v")
        observations = probe.collect_messages(msg.Observation, "v/observation")
        detections = probe.collect_messages(Detection2DArray, "v/detections")
        camera = probe.create_publisher(Image, "v/image")
        label_publisher = probe.create_publisher(msg.Labels, "v/labels")

        def publish_scene(image, objects):
            count = len(observations)
            camera.publish(to_image_message(image, probe.create_header()))
            probe.wait_until(lambda: len(observations) > count)
            frame_id = messages.unpack_observation(observations[-1]).frame_number
            labels = Labels("v", frame_id, objects, FULL_FOOTPRINTS)
            label_publisher.publish(messages.pack_labels(labels))

        for scene in scenes:
            publish_scene(*scene)
        command = ["prune", "--fleet", directory / "fleet.yaml", "--namespace", probe.namespace]
        goal = ["--macs", "0.7", "--minutes", "0.1", "--tolerance", str(TOLERANCE), "--json"]
        with subprocess.Popen([CE_EXECUTABLE, *command, *goal], stdout=subprocess.PIPE) as process:
            for scene in itertools.cycle(scenes):
                has_exited = process.poll() is not None
                publish_scene(*scene)
                probe.spin_for(0.3)
                if has_exited:
                    break
            result = json.load(process.stdout)
        model_ids = [observation.model for observation in observations]
        undo_output = run_ce(*command, "--undo").stdout
        undo_output += run_ce(*command, "--undo", expected_status=1).stderr
        final_model_id = probe.call_service(DescribeModel, "v/detector/describe_model").identity
        assert len(detections) == len(observations)
    return FleetRun(directory / "out", result, model_ids, undo_output, final_model_id)


@pytest.fixture
def pruned_model(fleet_run):
    return Model.load(fleet_run.output_directory / "pruned.safetensors")


def test_running_view_swaps_models_without_losing_frames(detector, fleet_run, pruned_model):
    result, original_id = fleet_run.result, detector.model.identity
    assert result["views"] == {"v": f"runs {pruned_model.identity}"}
    model_ids = [model_id for model_id, _ in itertools.groupby(fleet_run.observed_model_ids)]
    assert model_ids == [original_id, pruned_model.identity]
    assert result["macs"] <= 0.7 * result["original"]["macs"] and result["map50"] > 0.65
    assert fleet_run.final_model_id == original_id
    assert original_id in fleet_run.undo_output
    assert "no pruned model is in use" in fleet_run.undo_output
    assert not (fleet_run.output_directory / "patches/v" / EXPORTED_FRAMES_FILE).exists()


def create_view(detector, scenes, directory, fault=lambda image: image):
    view = AdaptiveView("v", detector, directory)
    for frame_id, (image, objects) in enumerate(scenes, 1):
        frame_features = detector.extract_features(fault(image))
        view.cache.add_frame(frame_id, Location(frame_id, frame_id), frame_features)
        view.cache.add_labels(Labels("v", frame_id, objects, FULL_FOOTPRINTS))
    return view


def swap_model(view, model):
    model.save(view.active_model.patch_directory / CANDIDATE_MODEL_FILE)
    return view.model_swapper.swap_model(model.identity, TOLERANCE)


def test_patches_are_retrained_on_swap_and_restored_on_undo(
    detector, scenes, pruned_model, tmp_path
):
    view = create_view(detector, scenes[:20], tmp_path, lambda image: 255 - image)
    assert view.run_transfer(Transfer("v", 1, STATISTICS_PATCH_TYPE)).accepted
    before = view.detector.model
    before.save(tmp_path / "patched")
    rebuilt_model = load_task(tmp_path / "patched", "cpu", 0).build_model(pruned_model.tensors)
    assert rebuilt_model.image_correction.keys() == before.image_correction.keys()

    report, after = swap_model(view, pruned_model), view.detector.model
    assert report.accepted and report.map50_after > 0.6
    assert [(patch.patch_type, patch.base_id) for patch in after.patches] == [
        (STATISTICS_PATCH_TYPE, pruned_model.base_id)
    ]
    with pytest.raises(InputError, match=before.base_id):
        view.active_model.apply_patch(before.patches[0])
    assert AdaptiveView("v", detector, tmp_path).detector.model.identity == after.identity
    assert view.active_model.restore_previous_model().model == before.identity
    assert AdaptiveView("v", detector, tmp_path).detector.model.identity == before.identity


def test_worse_model_is_refused_and_exported_locations_are_not_used_for_validation(
    detector, scenes, pruned_model, tmp_path
):
    view = create_view(detector, scenes[:12], tmp_path)
    permuted_weights = pruned_model.class_weights[[0, *range(11, 0, -1)]]
    permuted_model = Model.create(
        pruned_model.spec, {**pruned_model.tensors, CLASS_WEIGHTS_KEY: permuted_weights}
    )
    with pytest.raises(InputError, match=r"refused: mAP50 .* on held-out locations"):
        swap_model(view, permuted_model)
    assert view.detector.model.identity == detector.model.identity
    job = view.patch_trainer.create_job(Transfer("v", 0, ""))
    with pytest.raises(InputError, match="not learnt from"):
        swap_validation.validate_swap(job, pruned_model, range(99), 1)
    training_examples, validation_examples = swap_validation.split_by_time(job.examples, {12})
    assert [example.location_id for example in validation_examples] == [9, 10, 11]
    assert len(training_examples) == 9


def test_taught_class_is_retrained_or_the_swap_is_refused(
    detector, scenes, pruned_model, tmp_path, monkeypatch
):
    monkeypatch.setattr(swap_validation, "_TEACHING_STEPS", 4)
    base, class_name = detector.model, detector.classes[0]
    tensors = {
        CLASS_WEIGHTS_KEY: base.class_weights,
        CLASS_SUPPRESSION_KEY: np.zeros(len(base.classes), np.float32),
    }
    class_scenes = [scene for scene in scenes if class_name in scene[1].names]
    other_scenes = [scene for scene in scenes if class_name not in scene[1].names]
    view = create_view(detector, class_scenes[:5] + other_scenes[:3], tmp_path)
    patch = Patch(TAUGHT_PATCH_TYPE, base.base_id, base.base_backbone_id, tensors, class_name)
    taught_model = base.with_patch(patch)
    job = view.patch_trainer.create_job(Transfer("v", 0, ""))
    retrained = swap_validation._retrain_patches(
        replace(job, detector=detector.with_model(pruned_model)), taught_model
    )
    assert [(patch.class_name, patch.base_id) for patch in retrained.model.patches] == [
        (class_name, pruned_model.base_id)
    ]
    assert len(retrained(scenes[0][0], 0.5)) > 0
    small_job = replace(job, detector=detector.with_model(taught_model), examples=job.examples[:4])
    with pytest.raises(InputError, match=f"too few frames show {class_name}"):
        swap_validation.validate_swap(small_job, pruned_model, (), 1)
