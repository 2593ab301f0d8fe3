"""Training, validation and rollback of patches, with labels from an undegraded view."""

import functools
import itertools
from dataclasses import replace

import numpy as np
import pytest

from ce_core.errors import InputError
from ce_core.formats.patch_file import (
    AUTOMATIC_PATCH_TYPES,
    CLASS_PATCH_TYPE,
    CLASS_ROW_KEY,
    COLOUR_MATRIX_KEY,
    KERNEL_KEY,
    SENSOR_PATCH_TYPE,
    STATISTICS_PATCH_TYPE,
    Patch,
)
from ce_core.images import read_image
from ce_core.protocols import Labels, PatchStatus, Transfer
from ce_data.datasets import load_dataset
from ce_data.metrics import evaluate_detections
from ce_detector.adaptive_view import AdaptiveView
from ce_detector.patching.location_index import Location
from ce_detector.patching.methods import backbone_adaptation
from ce_detector.patching.rollback_monitor import ROLLED_BACK_REASON
from ce_sim import faults
from ce_sim.export import write_airports

FULL_FOOTPRINTS = np.stack([np.diag([1 / 640, 1 / 640, 1])] * 2)
TRAINING_INDICES, TEST_INDICES = range(28), range(28, 48)
FRAME_IDS = itertools.count(1)
FAULTS = {
    "clear": lambda image: image,
    "haze": lambda image: faults.add_haze(image, 0.9),
    "thin haze": lambda image: faults.add_haze(image, 0.85),
    "negative": lambda image: 255 - image,
    "motion blur": lambda image: faults.apply_motion_blur(image, 15, 40),
    "blur": lambda image: faults.apply_gaussian_blur(image, 3),
}


class LabelledScenes:
    """Generated airports, labelled by the bundled detector on the undegraded images."""

    def __init__(self, detector, directory):
        self.samples = load_dataset(directory).samples
        images = [read_image(sample.path) for sample in self.samples]

        @functools.cache
        def get_features(fault, index):
            return detector.extract_features(FAULTS[fault](images[index]))

        self.get_features = get_features
        self.labels = [
            detector.decode_detections(get_features("clear", index)).rescore_for_output(0.05)
            for index in range(len(images))
        ]

    def fill_cache(
        self,
        view,
        fault,
        indices=TRAINING_INDICES,
        labels=None,
        footprints=FULL_FOOTPRINTS,
        location_count=99,
    ):
        """Cache the frames in `view`. With `footprints=None`, their labels never arrive."""
        for index in indices:
            frame_id = next(FRAME_IDS)
            frame_features = view.detector.refresh_features(self.get_features(fault, index))
            view.cache.add_frame(frame_id, Location(index, index % location_count), frame_features)
            if footprints is not None:
                objects = (labels or self.labels)[index]
                view.cache.add_labels(Labels("v", frame_id, objects, footprints))
        return view

    def compute_true_map50(self, detector, fault):
        detections = [
            detector.decode_detections(self.get_features(fault, index)) for index in TEST_INDICES
        ]
        samples = [self.samples[index] for index in TEST_INDICES]
        return evaluate_detections(detections, samples, detector.classes).map50


@pytest.fixture(scope="module")
def scenes(detector, airports):
    return LabelledScenes(detector, airports)


@pytest.fixture
def view(detector, tmp_path):
    return AdaptiveView("v", detector, tmp_path / "patches")


@pytest.fixture(scope="module")
def haze_patch(detector, scenes, tmp_path_factory):
    view = scenes.fill_cache(AdaptiveView("v", detector, tmp_path_factory.mktemp("haze")), "haze")
    assert request_patch(view, STATISTICS_PATCH_TYPE).accepted
    return view.detector.model.patches[0]


@pytest.fixture
def short_search(monkeypatch):
    """Fewer batches in a statistics patch, for tests whose subject is the validation."""
    monkeypatch.setattr(backbone_adaptation, "_EVALUATION_BATCHES", 1)
    monkeypatch.setattr(backbone_adaptation, "_STATISTICS_BATCHES", 4)


def request_patch(view, patch_type, **fields):
    return view.run_transfer(Transfer("v", 7, patch_type, **fields))


def changes_only_class_weights(base, patched):
    return patched.backbone_id == base.backbone_id and not np.array_equal(
        patched.class_weights, base.class_weights
    )


def inverts_brightness(base, patched):
    return bool((patched.image_correction[COLOUR_MATRIX_KEY][:, :3].sum(1) < 0).all())


def has_sharpening_kernel(base, patched):
    kernel = patched.image_correction[KERNEL_KEY]
    return kernel.min() < 0 and kernel.sum() == pytest.approx(1, abs=0.01)


def changes_one_convolution(base, patched):
    filters = {name: tensor for name, tensor in base.weights.items() if tensor.ndim == 4}
    changed = [
        tensor
        for name, tensor in filters.items()
        if not np.array_equal(tensor, patched.weights[name])
    ]
    return [tensor.shape[1] for tensor in changed] == [3]  # Only the first one has RGB input.


@pytest.mark.parametrize(
    ("fault", "patch_type", "min_recovery", "max_bytes", "has_expected_change"),
    [
        ("thin haze", CLASS_PATCH_TYPE, 0.25, 16_000, changes_only_class_weights),
        ("negative", STATISTICS_PATCH_TYPE, 0.85, 40_000, inverts_brightness),
        ("motion blur", STATISTICS_PATCH_TYPE, 0.5, 40_000, has_sharpening_kernel),
        ("blur", SENSOR_PATCH_TYPE, 0.4, 100_000, changes_one_convolution),
    ],
)
def test_patch_recovers_map50_on_unseen_scenes_and_persists_across_a_restart(
    detector,
    scenes,
    view,
    tmp_path,
    fault,
    patch_type,
    min_recovery,
    max_bytes,
    has_expected_change,
):
    report = request_patch(scenes.fill_cache(view, fault), patch_type)
    assert (report.accepted, report.action, report.remedy) == (True, 7, patch_type), report
    assert report.map50_after > report.map50_before and 0 < report.size < max_bytes
    healthy_map50, degraded_map50 = (
        scenes.compute_true_map50(detector, condition) for condition in ("clear", fault)
    )
    assert (
        scenes.compute_true_map50(view.detector, fault) - degraded_map50
        > min_recovery * (healthy_map50 - degraded_map50)
        > 0.01
    )
    assert has_expected_change(detector.model, view.detector.model)
    assert AdaptiveView("v", detector, tmp_path / "patches").detector.model.identity == report.model


@pytest.mark.parametrize("patch_type", [CLASS_PATCH_TYPE, STATISTICS_PATCH_TYPE])
@pytest.mark.parametrize("label_quality", ["correct", "other scenes", "half missing"])
@pytest.mark.usefixtures("short_search")
def test_healthy_view_rejects_patches_regardless_of_label_quality(
    scenes, view, tmp_path, patch_type, label_quality
):
    labels = {
        "correct": scenes.labels,
        "other scenes": scenes.labels[7:],
        "half missing": [objects[::2] for objects in scenes.labels],
    }[label_quality]
    reason = request_patch(scenes.fill_cache(view, "clear", labels=labels), patch_type).reason
    assert reason.startswith("refused") and reason.endswith("on held-out locations")
    assert view.detector.model.patches == () and not any(tmp_path.iterdir())


@pytest.mark.parametrize("patch_type", AUTOMATIC_PATCH_TYPES)
def test_too_few_locations_since_the_requested_frame_are_reported(scenes, view, patch_type):
    scenes.fill_cache(view, "haze", range(12), location_count=1)
    assert request_patch(view, patch_type).status is PatchStatus.TOO_FEW_LOCATIONS
    scenes.fill_cache(view, "haze", range(12))
    report = request_patch(view, patch_type, since=view.cache.latest_frame_id + 1)
    assert report.status is PatchStatus.TOO_FEW_LOCATIONS


def test_unknown_patch_type_and_class_are_refused(view):
    assert request_patch(view, "unknown").status is PatchStatus.UNSUPPORTED
    assert (
        request_patch(view, CLASS_PATCH_TYPE, class_name="ship").reason
        == "refused: the model has no such class"
    )


@pytest.mark.parametrize("patch_type", [CLASS_PATCH_TYPE, STATISTICS_PATCH_TYPE])
@pytest.mark.usefixtures("short_search")
def test_uncovered_ground_is_not_used_as_background(scenes, view, patch_type):
    left_footprints = np.stack([np.diag([1 / 320, 1 / 640, 1])] * 2)
    left_labels = [
        objects[objects.boxes[:, 0] + objects.boxes[:, 2] < 640] for objects in scenes.labels
    ]
    report = request_patch(
        scenes.fill_cache(view, "haze", range(48), left_labels, left_footprints), patch_type
    )
    assert report.accepted and report.agreement_after > 0.6


@pytest.mark.usefixtures("short_search")
def test_patch_that_lowers_guard_set_map50_is_refused(detector, scenes, tmp_path):
    write_airports(tmp_path / "guard", range(2_000_200, 2_000_204), 640)
    guarded_view = AdaptiveView("v", detector, tmp_path, guard_path=tmp_path / "guard")
    report = request_patch(
        scenes.fill_cache(guarded_view, "negative", range(12)), STATISTICS_PATCH_TYPE
    )
    assert report.reason == "refused: lower mAP50 on the guard set"
    assert report.map50_after > report.map50_before + 0.1
    with pytest.raises(InputError, match="missing"):
        AdaptiveView("v", detector, tmp_path, guard_path=tmp_path / "missing")


def test_a_patch_that_cannot_be_stored_is_not_applied(detector, scenes, tmp_path):
    (tmp_path / "file").touch()
    view = scenes.fill_cache(AdaptiveView("v", detector, tmp_path / "file"), "thin haze")
    assert request_patch(view, CLASS_PATCH_TYPE).status is PatchStatus.FAILED
    assert view.detector.model.patches == ()


@pytest.mark.parametrize(
    "footprints",
    [FULL_FOOTPRINTS, None, FULL_FOOTPRINTS[:0]],
    ids=["labelled", "unlabelled", "no coverage"],
)
def test_patch_is_rolled_back_only_after_the_fault_ends(
    detector, scenes, view, haze_patch, tmp_path, footprints
):
    view.active_model.apply_patch(haze_patch)
    labels = None if footprints is FULL_FOOTPRINTS else [objects[:0] for objects in scenes.labels]
    for start in (0, 16, 32):
        scenes.fill_cache(view, "haze", range(start, start + 16), labels, footprints)
        assert view.review_patches() is None
    report = scenes.fill_cache(view, "clear", range(12), labels, footprints).review_patches()
    assert (report.reason, report.patch, report.accepted) == (
        ROLLED_BACK_REASON,
        haze_patch.id,
        False,
    )
    restarted_view = AdaptiveView("v", detector, tmp_path / "patches")
    assert restarted_view.detector.model.identity == detector.model.identity
    assert restarted_view.active_model.store.find_patch(haze_patch.id).id == haze_patch.id


def test_hovering_view_without_labels_rolls_back(scenes, view, haze_patch):
    view.active_model.apply_patch(haze_patch)
    lost_object_counts = []
    for index, objects in enumerate(scenes.labels[:12]):
        detections = view.detector.decode_detections(scenes.get_features("clear", index))
        lost_object_counts.append(
            len(objects.filter_by_score(0.8)) - len(detections.filter_by_score(0.8))
        )
    hover_indices = [int(np.argmax(lost_object_counts))] * 5
    reports = [
        scenes.fill_cache(view, "clear", hover_indices, footprints=None).review_patches()
        for _ in range(6)
    ]
    assert [report.reason for report in reports if report] == [ROLLED_BACK_REASON]


def test_harmful_class_patches_are_rolled_back_without_the_backbone_patch(scenes, view, haze_patch):
    view.active_model.apply_patch(haze_patch)
    model = view.detector.model
    row = np.append(np.zeros(model.class_weights.shape[1] - 1), -99).astype(np.float32)
    suppressing_tensors = {CLASS_ROW_KEY: row}
    for name in model.classes[:4]:
        view.active_model.apply_patch(
            Patch(CLASS_PATCH_TYPE, model.base_id, model.backbone_id, suppressing_tensors, name)
        )
    assert scenes.fill_cache(view, "haze", range(16)).review_patches().remedy == CLASS_PATCH_TYPE
    assert view.detector.model.identity == model.identity


def test_revert_restores_a_superseded_patch_embedded_in_the_model_file(detector, tmp_path):
    base = detector.model
    first = Patch(
        STATISTICS_PATCH_TYPE, base.base_id, base.backbone_id, {COLOUR_MATRIX_KEY: np.eye(3, 4)}
    )
    second = replace(first, tensors={COLOUR_MATRIX_KEY: 2 * np.eye(3, 4)})
    patched_detector = detector.with_model(base.with_patch(first))
    view = AdaptiveView("v", patched_detector, tmp_path)
    view.active_model.apply_patch(second)
    assert view.active_model.revert_patch(second.id).model == patched_detector.model.identity
    assert view.active_model.revert_patch("").patch == first.id
    assert AdaptiveView("v", patched_detector, tmp_path).detector.model.identity == base.identity
    view.active_model.apply_patch(first)
    assert (
        AdaptiveView("v", patched_detector, tmp_path).detector.model.identity
        == patched_detector.model.identity
    )


def test_patch_is_refused_if_the_model_changed_during_training(
    detector, scenes, haze_patch, tmp_path
):
    def run_and_change_model(function, *arguments, cancellation):
        result = function(*arguments)
        view.active_model.apply_patch(haze_patch)
        return result

    view = AdaptiveView("v", detector, tmp_path, training_executor=run_and_change_model)
    report = request_patch(scenes.fill_cache(view, "thin haze"), CLASS_PATCH_TYPE)
    assert report.reason == "refused: the model changed meanwhile"
