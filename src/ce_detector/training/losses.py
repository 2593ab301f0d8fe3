"""The proposal loss and the RoI head's loss, each computed for a whole batch at once."""

import torch
from torch import Tensor, nn
from torch.nn import functional
from torchvision.ops import generalized_box_iou_loss

from ce_detector.box_coding import apply_box_deltas, to_centres_and_sizes
from ce_detector.network.faster_rcnn import FasterRCNN
from ce_detector.network.proposals import MAX_IOU
from ce_detector.training.crops import IGNORED, NO_OBJECT, CropBatch

_CLASS_WEIGHT, _BOX_WEIGHT, _CELL_WEIGHT = 6.0, 5.0, 1.0
_CANDIDATE_COUNT = 200
_JITTERED_COPIES = 4
_MIN_POSITIVE_TARGET = 0.1
_MIN_LOG_TARGET = -20.0  # `exp` is slow where its result is a denormal number


class DetectionLoss(nn.Module):
    """The network, and a classifier on its feature map that only training uses.

    That classifier gives the backbone a class gradient from every cell near an object's centre.
    Similar classes are learnt in far fewer steps with it than through the RoIs alone.
    """

    def __init__(
        self, network: FasterRCNN, roi_count: int, *, use_cell_classifier: bool = True
    ) -> None:
        """Each crop contributes up to `roi_count` RoIs. A network that is already trained does not
        need `use_cell_classifier`."""
        super().__init__()
        self.network, self._roi_count = network, roi_count
        class_count = len(network.spec.classes)
        self.cell_classifier = (
            nn.Linear(network.body.channel_count, class_count) if use_cell_classifier else None
        )

    def forward(self, feature_maps: Tensor, batch: CropBatch) -> Tensor:
        """`feature_maps` are the neck's output for `batch.images`."""
        logits, deltas = self.network.rpn(feature_maps)
        dense_loss = self._compute_dense_loss(feature_maps, logits, deltas, batch)
        with torch.no_grad():
            selected = self._select_proposals(logits, deltas, feature_maps.shape[3])
            jittered = _jitter_boxes(batch, self._roi_count // 2)
            proposals, is_valid = (
                torch.cat(pair, 1) for pair in zip(selected, jittered, strict=True)
            )
            target_rows, target_boxes = _match_proposals(proposals, batch)
            index = is_valid.flatten().nonzero()[:, 0]
        rois = (
            self.network.sample_rois(feature_maps, proposals),
            proposals,
            target_rows,
            target_boxes,
        )
        head_loss = self._compute_head_loss(*(x.flatten(0, 1).index_select(0, index) for x in rois))
        return dense_loss / (batch.labels >= 0).sum().clamp(min=len(logits)) + head_loss

    def _compute_head_loss(
        self, samples: Tensor, proposals: Tensor, target_rows: Tensor, target_boxes: Tensor
    ) -> Tensor:
        refined_boxes, features = self.network.forward_roi_head(samples, proposals)
        logits, is_object = self.network.compute_logits(features), target_rows > 0
        cross_entropy = functional.cross_entropy(
            logits, target_rows, ignore_index=IGNORED, reduction="none"
        )
        box_loss = (generalized_box_iou_loss(refined_boxes, target_boxes) * is_object).sum()
        return (
            _CLASS_WEIGHT * cross_entropy.mean() + _BOX_WEIGHT * box_loss / is_object.sum().clamp(1)
        )

    def _compute_dense_loss(
        self, feature_maps: Tensor, logits: Tensor, deltas: Tensor, batch: CropBatch
    ) -> Tensor:
        rpn, (height, width) = self.network.rpn, feature_maps.shape[2:]
        heatmap, box_index, is_ignored = self._compute_heatmap(batch, height, width)
        is_positive = heatmap > _MIN_POSITIVE_TARGET
        objectness_loss = (_compute_focal_loss(logits, heatmap) * (is_positive | ~is_ignored)).sum()

        # Each object has a total weight of 1, which its positive anchors share.
        crop_indices, cell_indices, anchor_indices = positives = is_positive.nonzero(as_tuple=True)
        target_indices = crop_indices * batch.labels.shape[1] + box_index[positives]
        weights = heatmap[positives]
        totals = heatmap.new_zeros(batch.labels.numel()).index_add_(0, target_indices, weights)
        boxes = rpn.decode_boxes(
            deltas[positives], cell_indices * len(rpn.anchors) + anchor_indices, width
        )
        anchor_losses = _BOX_WEIGHT * generalized_box_iou_loss(
            boxes, batch.boxes.flatten(0, 1)[target_indices]
        )
        if self.cell_classifier is not None:
            cell_logits = self.cell_classifier(
                feature_maps.flatten(2).mT[crop_indices, cell_indices]
            )
            labels = batch.labels.flatten()[target_indices]
            cross_entropy = functional.cross_entropy(cell_logits, labels, reduction="none")
            anchor_losses = anchor_losses + _CELL_WEIGHT * cross_entropy
        return objectness_loss + (weights / totals[target_indices] * anchor_losses).sum()

    @torch.no_grad()
    def _compute_heatmap(self, batch: CropBatch, height: int, width: int) -> tuple[Tensor, ...]:
        """The objectness target: a Gaussian on each centre, in the anchors nearest to its size.

        It regresses each box from many cells, which converges sooner than IoU matching. Returns
        (B, cells, anchors) targets, the index of the box that each belongs to, and a
        (B, cells, 1) mask of the cells inside ignored boxes.
        """
        rpn = self.network.rpn
        centres, sizes = (part[:, None] for part in to_centres_and_sizes(batch.boxes))
        deviations = (sizes / 7).clamp(0.5 * rpn.stride, 1.5 * rpn.stride)
        costs, is_inside = [], []  # for each axis, (B, cells along it, boxes)
        for axis, length in enumerate((width, height)):
            positions = (torch.arange(length, device=sizes.device) + 0.5) * rpn.stride
            offsets = positions[:, None] - centres[..., axis]
            costs.append((offsets / deviations[..., axis]).square() / 2)
            is_inside.append(offsets.abs() < sizes[..., axis] / 2)
        costs.append(4 * (sizes.prod(-1).sqrt() / rpn.anchors[:, None]).log().square())
        x_cost, y_cost, size_cost = (cost - cost.amin(1, keepdim=True) for cost in costs)
        labels = batch.labels[:, None]
        size_cost = size_cost.masked_fill(labels < 0, torch.inf)
        column_cost = (x_cost[:, :, None] + size_cost[:, None]).flatten(1, 2)
        cost, box_index = (y_cost[:, :, None] + column_cost[:, None]).min(-1)
        shape = len(labels), height * width, -1
        ignored_counts = (is_inside[1] & (labels == IGNORED)).float() @ is_inside[0].float().mT
        heatmap = (-cost).clamp(min=_MIN_LOG_TARGET).exp()
        return heatmap.view(shape), box_index.view(shape), ignored_counts.view(shape) > 0

    def _select_proposals(self, logits: Tensor, deltas: Tensor, width: int) -> tuple[Tensor, ...]:
        """Return the (B, N, 4) top proposals, and a (B, N) mask of those that survive fast NMS."""
        index = logits.flatten(1).topk(_CANDIDATE_COUNT).indices
        candidate_deltas = deltas.flatten(1, 2).take_along_dim(index[..., None], 1)
        boxes = self.network.rpn.decode_boxes(candidate_deltas, index, width)
        is_suppressed = _compute_iou(boxes, boxes).triu_(1).amax(1) > MAX_IOU
        order = is_suppressed.byte().argsort(stable=True)[:, : self._roi_count // 2]
        return boxes.take_along_dim(order[..., None], 1), ~is_suppressed.take_along_dim(order, 1)


def _compute_focal_loss(logits: Tensor, heatmap: Tensor) -> Tensor:
    cross_entropy = functional.binary_cross_entropy_with_logits(logits, heatmap, reduction="none")
    return cross_entropy * (logits.sigmoid() - heatmap).square()


def _compute_iou(first: Tensor, second: Tensor) -> Tensor:
    """Return the (B, N, M) pairwise IoU of (B, N, 4) and (B, M, 4) boxes."""
    a, b = first[:, :, None].unbind(-1), second[:, None].unbind(-1)
    width, height = (
        (a[axis + 2].minimum(b[axis + 2]) - a[axis].maximum(b[axis])).relu_() for axis in (0, 1)
    )
    intersection = width * height
    areas = (a[2] - a[0]) * (a[3] - a[1]) + (b[2] - b[0]) * (b[3] - b[1])
    return intersection / (areas - intersection)


def _jitter_boxes(batch: CropBatch, max_count: int) -> tuple[Tensor, Tensor]:
    """Return up to `max_count` jittered copies of each crop's ground-truth boxes, and a validity
    mask.

    They train the RoI head before the proposals are accurate.
    """
    boxes = batch.boxes.repeat(1, _JITTERED_COPIES, 1)
    is_valid = batch.labels.repeat(1, _JITTERED_COPIES) >= 0
    order = (is_valid + torch.rand_like(boxes[..., 0])).argsort(descending=True)[:, :max_count]
    boxes = boxes.take_along_dim(order[..., None], 1)
    noise = torch.randn_like(boxes) * 0.12
    return apply_box_deltas(*to_centres_and_sizes(boxes), noise), is_valid.take_along_dim(order, 1)


def _match_proposals(proposals: Tensor, batch: CropBatch) -> tuple[Tensor, Tensor]:
    """Return each proposal's target class index, where 0 is the background, and its target box."""
    ious = _compute_iou(proposals, batch.boxes) * (batch.labels != NO_OBJECT)[:, None]
    iou, match_indices = ious.max(2)
    labels = batch.labels.take_along_dim(match_indices, 1)
    target_rows = torch.where(iou >= 0.5, labels + 1, 0)
    target_rows.masked_fill_((labels == IGNORED) & (iou >= 0.3), IGNORED)
    return target_rows, batch.boxes.take_along_dim(match_indices[..., None], 1)
