import hashlib
import threading
from collections import Counter
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest
import timm
import torch
import torchvision
from safetensors.torch import save_file

from builders import make_detections, run_ce, save_image
from ce_core.errors import InputError
from ce_core.images import read_image
from ce_core.protocols import Labels, Transfer
from ce_data.datasets import Sample, load_dataset
from ce_detector import Detector
from ce_detector.adaptive_view import AdaptiveView
from ce_detector.network.faster_rcnn import FasterRCNN
from ce_detector.patching.location_index import Location
from ce_detector.training.crops import (
    IGNORED,
    NO_OBJECT,
    Crop,
    CropBatch,
    CropSampler,
    create_lazy_images,
)
from ce_detector.training.loop import train_detector
from ce_detector.training.losses import DetectionLoss
from ce_detector.training.plan import choose_model_spec
from ce_models.mobilenet import MobileNetV4
from ce_models.resnet import RESNET18, RESNET50, ResNet
from ce_models.training.schedule import TrainingConfig, TrainingRun

SMALL_BATCH_CONFIG = TrainingConfig(batch_size=2)


@pytest.fixture(scope="module")
def dataset(airports):
    loaded = load_dataset(airports)
    return replace(loaded, samples=loaded.samples[:6])


def train_model(
    dataset, checkpoint_path, step_count, architecture="mobile", backbone_path=None, **options
):
    return train_detector(
        dataset,
        choose_model_spec(dataset, architecture, None),
        TrainingRun(checkpoint_path, lambda _: 1e6, step_count, **options),
        config=SMALL_BATCH_CONFIG,
        device=torch.device("cpu"),
        backbone_path=backbone_path,
    )


@pytest.mark.parametrize(("config", "name"), [(RESNET18, "resnet18"), (RESNET50, "resnet50")])
@torch.no_grad()
def test_resnet_matches_torchvision(config, name):
    reference, resnet = torchvision.models.get_model(name).eval(), ResNet(config, 4).eval()
    resnet.load_imagenet(reference.state_dict())
    expected = actual = torch.rand(1, 64, 16, 16)
    for index, stage in enumerate(resnet.stages, 1):
        expected, actual = getattr(reference, f"layer{index}")(expected), stage(actual)
    torch.testing.assert_close(actual, expected)


@torch.no_grad()
def test_mobilenet_matches_timm():
    torch.manual_seed(0)
    reference, actual = timm.create_model("mobilenetv4_conv_small"), MobileNetV4().eval()
    images = torch.randn(8, 3, 96, 96)
    # With the default statistics, the activations vanish and every BatchNorm is the identity.
    for norm in reference.modules():
        if isinstance(norm, torch.nn.BatchNorm2d):
            norm.momentum = 1.0
            norm.weight.uniform_(0.5, 1.5)
            norm.bias.normal_(std=0.2)
    reference.forward_features(images)
    actual.load_imagenet(reference.eval().state_dict())
    pixels = 57.6 * images  # ImageNet's standard deviation, on the scale from 0 to 255
    feature_maps = actual.extract_feature_maps(actual.forward_stem(pixels))
    expected = reference.bn1(reference.conv_stem(images))
    for stage, feature_map in zip(reference.blocks[:4], feature_maps, strict=True):
        expected = stage(expected)
        assert expected.std() > 0.1
        torch.testing.assert_close(feature_map, expected, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize(
    ("architecture", "object_side", "scale", "expected_stride", "expected_scale"),
    [
        ("mobile", 12, None, 4, 1.7),
        ("mobile", 24, None, 4, 1.0),
        ("mobile", 40, None, 8, 1.0),
        ("mobile", 80, None, 8, 0.5),
        ("mobile", 24, 2.0, 8, 2.0),
        ("fast", 24, None, 8, 1.7),
    ],
)
def test_plan_selects_stride_4_for_small_objects(
    dataset, architecture, object_side, scale, expected_stride, expected_scale
):
    box = np.float32([0, 0, object_side, object_side])
    samples = [
        replace(sample, boxes=np.tile(box, (len(sample.boxes), 1))) for sample in dataset.samples
    ]
    spec = choose_model_spec(replace(dataset, samples=samples), architecture, scale)
    body = FasterRCNN(spec).body.eval()
    feature_maps = body.compute_feature_map(body.forward_stem(torch.zeros(1, 64, 64, 3)))
    assert (64 / feature_maps.shape[-1], spec.scale) == (expected_stride, expected_scale)


def generate_crop(rng, box_count, class_count):
    """Half of the boxes start at the origin, where they overlap the padding's boxes."""
    corners = rng.uniform(0, 70, (box_count, 2)) * rng.integers(2, size=(box_count, 1))
    boxes = np.hstack([corners, corners + rng.uniform(4, 56, (box_count, 2))]).astype(np.float32)
    labels = rng.integers(IGNORED, class_count, box_count)
    return Crop(np.zeros((128, 128, 3), np.uint8), boxes, labels)


@pytest.mark.parametrize("seed", range(8))
def test_batched_loss_does_not_depend_on_box_padding(dataset, monkeypatch, seed):
    # The random numbers that jitter the boxes depend on the padded shape, so they are constant.
    # With 64 RoIs, every copy of up to 8 boxes is kept, and their order has no effect.
    monkeypatch.setattr(torch, "randn_like", lambda tensor: torch.full_like(tensor, 0.5))
    torch.manual_seed(seed)
    rng, spec = np.random.default_rng(seed), choose_model_spec(dataset, "mobile", None)
    loss_module = DetectionLoss(FasterRCNN(spec), 64)
    body = loss_module.network.body
    batch = CropBatch.from_crops([generate_crop(rng, n, 3) for n in (0, *rng.integers(1, 9, 3))])
    side = 128 // body.stride
    feature_maps = torch.randn(4, body.channel_count, side, side, requires_grad=True)

    def compute_loss_and_gradient(crop_batch):
        loss = loss_module(feature_maps, crop_batch)
        return loss, *torch.autograd.grad(loss, feature_maps)

    expected = compute_loss_and_gradient(batch)
    assert expected[0] > 0 and expected[1].any()
    extra_count = int(rng.integers(1, 20))
    labels = torch.nn.functional.pad(batch.labels, (0, extra_count), value=NO_OBJECT)
    boxes = torch.from_numpy(np.stack([generate_crop(rng, labels.shape[1], 3).boxes] * 4))
    boxes[labels != NO_OBJECT] = batch.boxes[batch.labels != NO_OBJECT]
    actual = compute_loss_and_gradient(CropBatch(batch.images, boxes, labels))
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)


class TruncatingHubHandler(BaseHTTPRequestHandler):
    """Announces a file of 1 MB, and closes the connection after 1 kB of it."""

    def do_HEAD(self):
        self.send_response(200)
        self.send_header("X-Repo-Commit", "0" * 40)
        self.send_header("ETag", f'"{hashlib.sha256().hexdigest()}"')
        self.send_header("Content-Length", "1000000")
        self.end_headers()

    def do_GET(self):
        self.server.downloaded_paths.append(self.path)
        self.do_HEAD()
        self.wfile.write(bytes(1000))


@pytest.fixture
def truncating_hub(tmp_path, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), TruncatingHubHandler) as server:
        server.downloaded_paths = []
        monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("HF_HOME", str(tmp_path / "huggingface"))
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        for name in ("HF_HUB_CACHE", "HF_HUB_OFFLINE", "HF_TOKEN"):
            monkeypatch.delenv(name, raising=False)
        threading.Thread(target=server.serve_forever).start()
        yield server
        server.shutdown()


def test_truncated_imagenet_download_gives_one_error_line(airports, truncating_hub, tmp_path):
    result = run_ce("train", airports, "--out", tmp_path / "model", "--steps", 1, expected_status=1)
    assert any(path.endswith("/model.safetensors") for path in truncating_hub.downloaded_paths)
    plan_line, *error_lines = result.stderr.splitlines()
    assert plan_line.startswith("48 images")
    assert len(error_lines) == 1 and "--backbone FILE" in error_lines[0]
    assert not (tmp_path / "model").exists()


def test_model_spec_depends_on_object_size(dataset):
    doubled = replace(
        dataset, samples=[replace(sample, boxes=sample.boxes * 2) for sample in dataset.samples]
    )
    original_spec, doubled_spec = (
        choose_model_spec(dataset, "fast", None),
        choose_model_spec(doubled, "fast", None),
    )
    assert doubled_spec.scale == pytest.approx(original_spec.scale / 2, rel=0.05)
    assert doubled_spec.anchors == pytest.approx(original_spec.anchors, rel=0.05)
    assert (original_spec.stages, choose_model_spec(dataset, "fast", 2.0).stages) == (3, 4)


@pytest.mark.parametrize("scale", [0.4, 1.0])
def test_crop_boxes_match_the_transformed_objects(tmp_path, scale):
    image = np.zeros((500, 700, 3), np.uint8)
    image[100:160, 400:520] = 255
    box = np.array([[400, 100, 520, 160]], np.float32)
    sample = Sample(
        save_image(tmp_path / "a.png", image), 700, 500, box, np.array([0]), np.array([False])
    )
    crops = CropSampler(
        create_lazy_images([sample], scale, 1 << 24),
        scale=scale,
        zoom_range=0.3,
        crop_size=192,
        batch_size=30,
        seed=0,
    )
    object_crops = [crop for crop in crops[0] if len(crop.labels) and crop.labels[0] != IGNORED]
    assert len(object_crops) > 15
    for crop in object_crops:
        rows, columns = (crop.image.min(2) > 185).nonzero()
        bright_box = [columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]
        assert crop.boxes[0] == pytest.approx(bright_box, abs=1.6)


def test_truncated_image_is_logged_once_and_skipped(dataset, tmp_path, caplog):
    (tmp_path / "truncated.jpg").write_bytes(dataset.samples[0].path.read_bytes()[:5000])
    truncated = replace(dataset.samples[0], path=tmp_path / "truncated.jpg")
    settings = {"scale": 0.5, "zoom_range": 0, "crop_size": 64, "batch_size": 60, "seed": 0}
    assert (
        len(
            CropSampler(
                create_lazy_images([truncated, *dataset.samples], 0.5, 1 << 24), **settings
            )[0]
        )
        == 60
    )
    assert caplog.text.count("truncated.jpg") == 1
    with pytest.raises(InputError, match=r"truncated\.jpg"):
        CropSampler(create_lazy_images([truncated], 0.5, 1 << 24), **settings)[0]


def test_resumed_run_gives_the_same_model(dataset, tmp_path):
    def interrupt(progress, _loss):
        if progress.step == 3:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        train_model(dataset, tmp_path / "checkpoint", 6, on_step=interrupt)
    with pytest.raises(InputError, match="other data or settings"):
        train_model(replace(dataset, samples=dataset.samples[:3]), tmp_path / "checkpoint", 6)
    steps = []
    resumed = train_model(
        dataset, tmp_path / "checkpoint", 6, on_step=lambda progress, _: steps.append(progress.step)
    )
    assert steps == [4, 5, 6]
    assert resumed.identity == train_model(dataset, tmp_path / "other", 6).identity


def test_fine_tuning_matches_classes_by_name(dataset, detector, airport, tmp_path):
    class_count = len(dataset.classes)
    samples = [replace(sample, labels=class_count - sample.labels) for sample in dataset.samples]
    reordered = replace(dataset, classes=("balloon", *dataset.classes[::-1]), samples=samples)
    spec = replace(detector.model.spec, classes=reordered.classes)
    training_run = TrainingRun(tmp_path / "checkpoint", lambda _: 60, 12)
    config, cpu = (
        TrainingConfig(zoom_range=0.05, warm_up_fraction=0.5).with_batch_size(4).for_fine_tuning(),
        torch.device("cpu"),
    )
    model = train_detector(
        reordered, spec, training_run, config=config, device=cpu, initial_model=detector.model
    )
    before, after = (
        detect(airport.image, 0.3) for detect in (detector, Detector(model, device="reference"))
    )
    assert model.base_backbone_id != detector.model.base_backbone_id
    assert (Counter(before.names) & Counter(after.names)).total() >= 0.7 * len(before) > 0


def test_loss_is_finite_on_images_without_objects(dataset, tmp_path):
    def remove_objects(sample):
        return replace(
            sample, **{field: getattr(sample, field)[:0] for field in ("boxes", "labels", "crowd")}
        )

    mostly_empty = replace(
        dataset, samples=(dataset.samples[0], *map(remove_objects, dataset.samples))
    )
    losses = []
    train_model(
        mostly_empty, tmp_path / "checkpoint", 12, on_step=lambda _, loss: losses.append(loss)
    )
    assert np.isfinite(losses).all() and len(losses) == 12


def test_paper_architecture_trains_compiles_and_accepts_a_paper_patch(dataset, tmp_path):
    save_file(torchvision.models.resnet50().state_dict(), tmp_path / "weights")
    model = train_model(
        dataset, tmp_path / "checkpoint", 2, "paper", backbone_path=tmp_path / "weights"
    )
    assert model.class_weights.shape == (12, 2048 + 1)
    view = AdaptiveView("v", Detector(model, device="cpu"), tmp_path, preset="paper")
    image, name = read_image(dataset.samples[0].path)[:192, :192], model.classes[0]
    frame_features = view.detector.extract_features(image)
    labels = make_detections((frame_features.candidates.boxes[0], name, 0.9), classes=model.classes)
    view.cache.add_frame(1, Location(0, 0), frame_features)
    view.cache.add_labels(Labels("v", 1, labels, np.stack([np.diag([1 / 640, 1 / 640, 1])] * 2)))
    assert view.run_transfer(Transfer("v", 1, "class", name)).accepted
    is_row_changed = (view.detector.model.class_weights != model.class_weights).any(1)
    assert is_row_changed.tolist() == [False, True] + [False] * 10
    with pytest.raises(InputError, match="do not have the layers"):
        train_model(dataset, tmp_path / "checkpoint", 2, backbone_path=tmp_path / "weights")
