import argparse
import re

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from torchvision.models.detection.anchor_utils import AnchorGenerator

from builders import run_ce, save_image
from ce_core.config.settings import DetectorSettings, NavigationSettings
from ce_core.errors import InputError
from ce_core.formats.model_file import Model
from ce_core.geometry.boxes import compute_iou
from ce_core.geometry.matching import find_best_overlaps
from ce_core.protocols import UNSUPPORTED_PATCH_TYPE_REASON, Transfer
from ce_detector import Detector
from ce_detector.adaptive_view import AdaptiveView
from ce_detector.frame_processor import FrameProcessor
from ce_detector.torchvision_import import ImportSettings, import_model
from ce_pruning.tasks import load_task
from checkpoints import (
    RESIZE_LIMITS,
    assert_same_detections,
    make_small_network,
    run_torchvision_network,
)


@pytest.fixture(scope="module")
def network(airport):
    return make_small_network(airport.image)


@pytest.fixture
def import_checkpoint(tmp_path, airport):
    def save_and_import(checkpoint, **options):
        torch.save(checkpoint, tmp_path / "checkpoint.pth")
        settings = ImportSettings(size_limits=RESIZE_LIMITS, **options)
        return import_model(tmp_path / "checkpoint.pth", settings, [airport.image])

    return save_and_import


@pytest.mark.parametrize("is_v2", [False, True])
def test_float32_detections_match_torchvision_at_any_shape(import_checkpoint, airport, is_v2):
    network = make_small_network(airport.image, is_v2=is_v2)
    detector = Detector(import_checkpoint(network.state_dict()), device="reference")
    for height, width in (640, 640), (301, 433), (600, 150), (90, 110):
        image = airport.image[:height, :width]
        assert_same_detections(detector(image), *run_torchvision_network(network, image))


def test_import_command_applies_its_network_options(tmp_path, airport):
    anchors = AnchorGenerator([(8,), (16,), (40,), (80,), (160,)], [(1.0, 3.0)] * 5)
    options = {"rpn_anchor_generator": anchors, "box_detections_per_img": 7}
    network = make_small_network(airport.image, aspect_ratio_count=2, **options)
    save_file(network.state_dict(), tmp_path / "checkpoint.safetensors")
    save_image(tmp_path / "images" / "airport.png", airport.image)
    run_ce(
        *(
            "import",
            tmp_path / "checkpoint.safetensors",
            tmp_path / "images",
            "--out",
            tmp_path / "model",
        ),
        *("--classes", "jet, prop plane,glider"),
        *("--min-size", RESIZE_LIMITS[0], "--max-size", RESIZE_LIMITS[1]),
        *("--anchors", "8,16,40,80,160", "--ratios", "1,3", "--max-detections", 7),
    )
    detector = Detector.load(tmp_path / "model", device="reference")
    assert detector.classes == ("jet", "prop plane", "glider")
    assert_same_detections(
        detector(airport.image), *run_torchvision_network(network, airport.image)
    )


def test_int8_approximates_torchvision_and_sensor_patch_is_rejected(
    import_checkpoint, network, airport, tmp_path
):
    detector = Detector(import_checkpoint(network.state_dict()), device="cpu")
    for image in airport.image, airport.image[:40, :300]:
        boxes, scores, _ = run_torchvision_network(network, image)
        detections = detector(image)
        assert (find_best_overlaps(boxes[:20], detections.boxes)[1] > 0.5).mean() >= 0.75
        assert detections.scores[:20] == pytest.approx(scores[:20], abs=0.05)
    report = AdaptiveView("view", detector, tmp_path).run_transfer(Transfer("view", 1, "sensor"))
    assert report.reason == UNSUPPORTED_PATCH_TYPE_REASON


def test_explicit_scale_overrides_the_size_limits(import_checkpoint, network, airport):
    model, image = (
        import_checkpoint(network.state_dict()),
        airport.image[: RESIZE_LIMITS[0], : RESIZE_LIMITS[1]],
    )
    doubled = np.kron(image, np.ones((2, 2, 1), np.uint8))
    boxes, scores, labels = run_torchvision_network(network, image)
    assert_same_detections(
        Detector(model, 0.5, device="reference")(doubled), 2 * boxes, scores, labels
    )
    default_detector, scaled_detector = (
        Detector(model, scale, device="reference") for scale in (None, 1.0)
    )
    assert np.array_equal(
        default_detector.decode_detections(default_detector.extract_features(doubled, 1.0)).boxes,
        scaled_detector(doubled).boxes,
    )
    assert not np.allclose(default_detector(doubled).boxes, scaled_detector(doubled).boxes, atol=1)
    assert len(scaled_detector(np.tile(image, (1, 10, 1)))) == 2 * model.spec.most  # two tiles


def test_observation_has_no_duplicates_across_classes(
    import_checkpoint, network, airport, tmp_path
):
    view = AdaptiveView(
        "view", Detector(import_checkpoint(network.state_dict()), device="reference"), tmp_path
    )
    processor = FrameProcessor(view, DetectorSettings(), NavigationSettings(), 1)
    result = processor.detect_frame(airport.image, 0)
    for detections, has_duplicates in (
        (result.detections, True),
        (processor.create_observation(result).detections, False),
    ):
        assert (
            np.triu(compute_iou(detections.boxes[:, None], detections.boxes), 1) > 0.5
        ).any() == has_duplicates


def test_nested_checkpoints_and_legacy_names_give_the_same_model(import_checkpoint, network):
    state = network.state_dict()
    legacy_state = {
        re.sub(r"(_blocks\.\d)\.0|(conv)\.0\.0", r"\1\2", name): tensor
        for name, tensor in state.items()
    }
    checkpoints = [
        {"model": state, "args": argparse.Namespace(lr=0.1), "optimizer": {"state": {}}},
        {
            "state_dict": {f"net.module.{name}": tensor for name, tensor in state.items()},
            "epoch": 3,
        },
        legacy_state | {"roi_heads.mask_head.0.0.weight": torch.ones(1)},
    ]
    assert legacy_state.keys() != state.keys()
    assert {import_checkpoint(checkpoint).identity for checkpoint in checkpoints} == {
        import_checkpoint(state).identity
    }


def test_invalid_checkpoint_error_names_the_cause(import_checkpoint, network, tmp_path):
    state, stem_name = network.state_dict(), "backbone.body.conv1.weight"
    incomplete_state = {name: tensor for name, tensor in state.items() if "cls_score" not in name}
    for checkpoint, options, message in [
        (network, {}, "could run code"),
        ({"backbone.body.0.0.weight": torch.ones(1)}, {}, "is not a torchvision Faster R-CNN"),
        ([1, 2], {}, "is not a torchvision Faster R-CNN"),
        (incomplete_state, {}, "lacks roi_heads.box_predictor.cls_score.weight"),
        (
            state | {"rpn.attention.weight": torch.ones(1)},
            {},
            "unexpected tensor rpn.attention.weight",
        ),
        ({"model": state, "ema": state}, {}, r"several networks \(model and ema\)"),
        (state | {stem_name: state[stem_name] * torch.nan}, {}, "not finite"),
        (state | {stem_name: state[stem_name][:, :1]}, {}, "tensor shapes do not match"),
        (state, {"classes": ("a", "b")}, "has 3 classes besides the background, not 2"),
        (state, {"aspect_ratios": (1.0,)}, "3 aspect ratios"),
    ]:
        with pytest.raises(InputError, match=f"checkpoint.pth: .*{message}"):
            import_checkpoint(checkpoint, **options)
    file_bytes = (tmp_path / "checkpoint.pth").read_bytes()
    for corrupt_bytes in file_bytes[: len(file_bytes) // 2], b"", b"some text", b"version https://":
        (tmp_path / "checkpoint.pth").write_bytes(corrupt_bytes)
        with pytest.raises(InputError, match=r"checkpoint\.pth: is not a complete"):
            import_model(tmp_path / "checkpoint.pth", ImportSettings(), [])


def test_imported_model_round_trips_and_cannot_be_pruned(import_checkpoint, network, tmp_path):
    model = import_checkpoint(network.state_dict(), classes=("N/A", "jet", "N/A"))
    assert model.classes == ("N/A 1", "jet", "N/A 3")
    model.save(tmp_path / "model")
    assert Model.load(tmp_path / "model").spec == model.spec
    with pytest.raises(InputError, match="class patches, and no other training"):
        load_task(tmp_path / "model", "cpu", 1)
