"""Coupled channel groups, Taylor ranks, pruning plans and channel reconstruction."""

import subprocess
import sys
import time
import timeit
from dataclasses import replace
from functools import cache, partial

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from ce_classifier.network import build_classifier_network
from ce_core.config.settings import PruningSettings
from ce_core.formats.classifier_file import ClassifierSpec
from ce_core.formats.model_file import CLASS_WEIGHTS_KEY, Model
from ce_detector import BUNDLED_MODEL, Detector
from ce_detector.network.faster_rcnn import FasterRCNN
from ce_models.layers import BATCH_NORM_TYPES
from ce_models.training.calibration import estimate_norm_statistics
from ce_models.weights import export_weights
from ce_pruning.channel_reconstruction import (
    compute_residual_fractions,
    get_probe_layers,
    reconstruct_pruned_channels,
)
from ce_pruning.groups import NO_GROUP
from ce_pruning.local import create_local_fleet, run_local_round
from ce_pruning.moments import collect_moments
from ce_pruning.planning import plan_by_lowest_rank, plan_by_rank_per_cost
from ce_pruning.scheduler import PruningScheduler
from ce_pruning.session import PruningSession
from ce_pruning.tasks import load_task
from ce_pruning.tasks.classification import ClassificationTask
from ce_pruning.tasks.detection import DetectionTask
from ce_pruning.taylor import compute_taylor_ranks

IMAGES = torch.tensor(np.random.default_rng(0).integers(0, 256, (2, 64, 64, 3), np.uint8))
BOXES = torch.tensor([[4.0, 4, 40, 30], [20, 10, 60, 60]])


@cache
def trace_task(name):
    """Return the task and coupling of a classifier, the bundled "detector" or "mobile<stride>"."""
    torch.manual_seed(0)
    if name == "detector":
        task = load_task(BUNDLED_MODEL, "cpu", 0)
    elif name.startswith("mobile"):
        task = create_mobile_task(int(name.removeprefix("mobile")))
    else:
        spec = ClassifierSpec(name, ("a", "b", "c"), 64)
        task = ClassificationTask(spec, export_weights(build_classifier_network(spec)), "cpu", 0)
    return task, task.trace_coupling()


def create_mobile_task(stride):
    """A MobileNetV4 detector with random weights and non-trivial BatchNorm statistics."""
    spec = replace(Model.load(BUNDLED_MODEL).spec, architecture="mobile", stages=4, stride=stride)
    network = FasterRCNN(spec).requires_grad_(False)
    for layer in network.modules():
        if isinstance(layer, BATCH_NORM_TYPES):
            layer.weight.uniform_(0.5, 1)
            layer.bias.uniform_(-0.2, 1)
    images = torch.randint(256, (1, 256, 256, 3), dtype=torch.uint8)
    estimate_norm_statistics(network, partial(compute_outputs, network), [images])
    for layer in network.modules():
        if isinstance(layer, BATCH_NORM_TYPES):
            layer.running_var += 0.01  # The RoI head's variances come from only two boxes.
    return DetectionTask(spec, export_weights(network), "reference", 0, {})


def compute_outputs(network, images=IMAGES):
    if not hasattr(network, "rpn"):
        return network(images)
    feature_map = network.body.compute_feature_map(network.body.forward_stem(images[:1]))
    boxes, features = network.forward_roi_head(
        network.sample_rois(feature_map, BOXES[None])[0], BOXES
    )
    return *network.rpn(feature_map), boxes, network.compute_logits(features)


@pytest.mark.parametrize("seed", [0, 1])
@pytest.mark.parametrize("name", ["resnet18", "alexnet", "detector", "mobile8", "mobile4"])
def test_pruned_model_equals_masked_model(name, seed):
    task, coupling = trace_task(name)
    first_plan, second_plan = (
        np.random.default_rng(seed).random((2, len(coupling.group_indices))) < 0.8
    )
    plan, masked_tensors = first_plan & second_plan, dict(task.tensors)
    for index, group in enumerate(coupling.groups):
        for key in (f"{norm}.{part}" for norm in group.norms for part in ("weight", "bias")):
            masked_tensors[key] = masked_tensors[key] * plan[coupling.group_indices == index]
    pruned_tensors = coupling.prune_tensors(
        coupling.prune_tensors(task.tensors, plan | True, first_plan), first_plan, plan
    )
    assert sum(t.size for t in pruned_tensors.values()) < 0.5 * sum(
        t.size for t in masked_tensors.values()
    )
    torch.testing.assert_close(
        compute_outputs(task.build_network(pruned_tensors)),
        compute_outputs(task.build_network(masked_tensors)),
        atol=2e-3,
        rtol=1e-3,
    )


def test_pruned_detector_is_faster_and_reloads_identically_in_a_new_process(airport, tmp_path):
    task, coupling = trace_task("detector")
    ranks = np.random.default_rng(0).random(len(coupling.group_indices))
    budget = 0.25 * coupling.count_macs(coupling.original_widths)
    plan = plan_by_rank_per_cost(
        coupling, ranks >= 0, ranks, coupling.count_macs, coupling.count_macs, budget
    )
    models = map(
        task.build_model, (task.tensors, coupling.prune_tensors(task.tensors, plan | True, plan))
    )
    original, pruned = (Detector(model, device="cpu", threads=1) for model in models)
    seconds = [
        min(timeit.repeat(partial(detector, airport.image), number=1, timer=time.process_time))
        for detector in (original, pruned)
    ]
    assert seconds[1] < seconds[0]

    pruned.model.save(tmp_path / "model")
    np.save(tmp_path / "image.npy", airport.image)
    script = (
        "import numpy, ce_detector; detector = ce_detector.Detector.load('model', device='cpu');"
        "image = numpy.load('image.npy');"
        "numpy.save('features', detector.extract_features(image).candidates.features)"
    )
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
    expected = pruned.extract_features(airport.image).candidates.features
    np.testing.assert_allclose(np.load(tmp_path / "features.npy"), expected, atol=1e-4)


def test_resnet18_has_its_published_size_and_residual_groups():
    _, coupling = trace_task("resnet18")
    assert coupling.count_filters(coupling.original_widths) == 4800
    assert coupling.count_macs(coupling.original_widths) * (224 / 64) ** 2 == pytest.approx(
        1.814e9, rel=2e-3
    )
    assert sorted(len(group.norms) for group in coupling.groups) == [1] * 8 + [3] * 4


@given(st.integers(0, 99), st.floats(0.08, 1), st.sampled_from(["count_filters", "count_macs"]))
def test_plan_meets_budget_with_whole_blocks_of_lowest_ranked_channels(
    seed, budget_fraction, metric_name
):
    _, coupling = trace_task("resnet18")
    cost, ranks = getattr(coupling, metric_name), np.random.default_rng(seed).random(2880)
    budget = budget_fraction * cost(coupling.original_widths)
    plan = plan_by_rank_per_cost(coupling, ranks >= 0, ranks, cost, cost, budget)
    widths = coupling.compute_widths(plan)
    assert budget - 0.1 * cost(coupling.original_widths) < cost(widths) <= budget
    assert (widths % 16 == 0).all() and widths.all()
    for in_group in (coupling.group_indices == group for group in range(len(widths))):
        assert ranks[in_group & plan].min() >= ranks[in_group & ~plan].max(initial=0)


def test_paper_plan_removes_lowest_signed_ranks_and_empties_no_layer():
    _, coupling = trace_task("alexnet")
    ranks = np.where(coupling.group_indices == 0, -1.0, np.arange(len(coupling.group_indices)))
    plan = plan_by_lowest_rank(coupling, np.isfinite(ranks), ranks, 1152 - 96)
    assert coupling.compute_widths(plan).tolist() == [1, 192 - 33, 384, 256, 256, 512, 512]


@pytest.mark.parametrize("name", ["detector", "mobile8"])
def test_reconstruction_compensates_for_duplicate_channels(airport, name):
    task, coupling = trace_task(name)
    tensors = {name: tensor.copy() for name, tensor in task.tensors.items()}
    plan = np.ones(len(coupling.group_indices), bool)
    images = torch.tensor(airport.image[None, :256, :256])
    group_indices = [
        g for g, group in enumerate(coupling.groups) if "hidden.3" not in group.norms[0]
    ]
    # Make channel 0 a copy of channel 1 in every layer that writes it.
    for index in group_indices:
        plan[np.argmax(coupling.group_indices == index)] = False
        for key in (key for key, axis, _ in coupling.groups[index].axes if not axis):
            tensors[key][0] = tensors[key][1]
    network = task.build_network(tensors)
    widths = {
        name: coupling.original_widths[group] for name, group in get_probe_layers(coupling).items()
    }
    with collect_moments(network, widths) as sums:
        expected = compute_outputs(network, images)
    moments = {name: total.numpy() for name, total in sums.items()}
    assert compute_residual_fractions(coupling, moments)[~plan][:5].max() < 0.05

    def compute_error(changed_tensors):
        return (
            (compute_outputs(task.build_network(changed_tensors), images)[0] - expected[0])
            .abs()
            .mean()
        )

    reconstructed = reconstruct_pruned_channels(coupling, tensors, moments, plan | True, plan)
    assert compute_error(reconstructed) < 0.2 * compute_error(
        coupling.prune_tensors(tensors, plan | True, plan)
    )


@pytest.mark.parametrize("name", ["mobile8", "mobile4"])
def test_predicted_macs_equal_those_of_the_pruned_depthwise_network(name):
    task, coupling = trace_task(name)
    plan = np.random.default_rng(0).random(len(coupling.group_indices)) < 0.6
    tensors = coupling.prune_tensors(task.tensors, plan | True, plan)
    pruned = DetectionTask(task.spec, tensors, "reference", 0, {}).trace_coupling()
    widths = coupling.compute_widths(plan)
    assert pruned.original_widths.tolist() == widths.tolist()
    assert coupling.count_macs(widths) == pytest.approx(sum(x.macs for x in pruned.layers))


@pytest.mark.parametrize("name", ["detector", "mobile8", "mobile4"])
def test_taylor_rank_is_the_first_order_loss_change_from_removing_the_channel(name):
    task, coupling = trace_task(name)
    network = task.build_network(task.tensors)

    def compute_loss(images):
        return sum(output.sin().mean() for output in compute_outputs(network, images))[None]

    ranks = compute_taylor_ranks(network, coupling, compute_loss, [IMAGES])

    # Removing a channel is equivalent to zeroing it at the input of every layer that mixes it.
    gates = [torch.ones(width, requires_grad=True) for width in coupling.original_widths]

    def apply_gate(gate, x):
        return (x.reshape(len(x), len(gate), -1) * gate[:, None]).reshape(x.shape)

    for layer in coupling.layers:
        if layer.source == NO_GROUP:
            continue
        gate = gates[layer.source]
        if layer.weight == CLASS_WEIGHTS_KEY:
            compute_logits = network.compute_logits
            network.compute_logits = lambda x, g=gate, f=compute_logits: f(apply_gate(g, x))
        else:
            network.get_submodule(layer.name).register_forward_pre_hook(
                lambda _, inputs, gate=gate: apply_gate(gate, inputs[0])
            )
    expected = torch.cat(torch.autograd.grad(compute_loss(IMAGES).sum(), gates)).abs().numpy()
    np.testing.assert_allclose(ranks, expected, rtol=1e-2, atol=1e-3 * expected.mean())


def test_in_process_round_prunes_and_fine_tunes_a_mobile_detector(airports, tmp_path):
    task, coupling = trace_task("mobile8")
    data = task.load_data(airports, for_evaluation=False)
    fleet = create_local_fleet(
        data, [np.arange(2), np.arange(2, 4)], 1, tmp_path, device="reference", budget=2
    )
    send_request = partial(run_local_round, fleet)
    settings = PruningSettings(macs=0.8, sample=1)
    session = PruningSession(task, settings, ["uav1", "uav2"], send_request, tmp_path)
    session.register_clients()
    PruningScheduler(session, 0).prune_to_cost(0.8)
    assert coupling.count_macs(session.widths) <= 0.8 * coupling.count_macs(
        coupling.original_widths
    )
    pruned_tensors = session.load_tensors()
    session.run_training_round(60, task.learning_rate)
    session.calibrate_model(4)
    tensors = session.load_tensors()
    depthwise_weight = "body.blend.depthwise.conv.weight"
    assert not np.array_equal(tensors[depthwise_weight], pruned_tensors[depthwise_weight])
    assert not session.record.missed
    assert all(output.isfinite().all() for output in compute_outputs(task.build_network(tensors)))
