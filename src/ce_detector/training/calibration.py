"""Measures the int8 activation ranges of a detector."""

from collections.abc import Iterable

from torch import Tensor

from ce_detector.network.faster_rcnn import FasterRCNN
from ce_models.training.calibration import measure_activation_limits

_ROIS_PER_BATCH = 16


def calibrate_detector(network: FasterRCNN, batches: Iterable[Tensor]) -> None:
    """Set the activation limits of `network` from (B, H, W, 3) uint8 `batches`."""

    def run_network(images: Tensor) -> None:
        feature_maps = network.body.compute_feature_map(network.body.forward_stem(images))
        logits, deltas = network.rpn(feature_maps)
        proposals, _ = network.rpn.select_proposals(logits[0], deltas[0], feature_maps.shape[3])
        proposals = proposals[:_ROIS_PER_BATCH]
        rois = network.sample_rois(feature_maps[:1], proposals[None])[0]
        network.forward_roi_head(rois, proposals)

    measure_activation_limits(network, run_network, batches)
