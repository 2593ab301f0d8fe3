"""The data that detectors, fusion and the policy exchange, in one process or over ROS."""

from dataclasses import dataclass, field, replace
from enum import Enum, auto

import numpy as np

from ce_core.detections import Detections
from ce_core.geometry.boxes import compute_centres
from ce_core.geometry.homography import compute_footprint_mask
from ce_core.geometry.viewpoint import Viewpoint
from ce_core.image_statistics import IMAGE_STATISTIC_NAMES

MIN_REFERENCE_VIEWS = 2
"""The number of other views that must cover a position before a view is evaluated there. With a
single reference view, a disagreement does not show which of the two is wrong."""
UNSUPPORTED_PATCH_TYPE_REASON = "refused: the view has no such remedy"
CANCELLED_REASON = "cancelled: the fault has gone"
"""The reason in the report of a transfer that the policy withdrew before it finished."""
TOO_FEW_LOCATIONS_REASON = "refused: seen in too few places to hold any out"
FAILED_REASON_PREFIX = "failed: "
"""Precedes the error message in the reason of a transfer whose training raised an error."""
MAP_VIEW_NAME = "(map)"
"""The pseudo-view that represents all other evidence in a moving view's `AgreementCounts`."""


@dataclass(frozen=True, eq=False)
class Observation:
    """One view's detections in one frame."""

    view: str
    frame_number: int
    stamp_ns: int
    width: int
    height: int
    detections: Detections
    model_id: str = ""
    image_statistics: np.ndarray = field(
        default_factory=lambda: np.zeros(len(IMAGE_STATISTIC_NAMES), np.float32)
    )
    viewpoint: Viewpoint | None = None
    """The camera pose of a moving view; None for a static camera."""
    is_frame_retained: bool = True
    """Whether the view caches the frame, and can therefore train on its labels."""


@dataclass(frozen=True, eq=False)
class Labels:
    """Pseudo-labels for one view's frame, fused from the other views, in that view's pixels."""

    view: str
    frame_number: int
    objects: Detections
    footprints: np.ndarray
    """(reference views, 3, 3) homographies from these pixels to each reference view's coverage,
    which is normalised to the unit square."""

    def with_classes(self, classes: tuple[str, ...]) -> "Labels":
        return replace(self, objects=self.objects.with_classes(classes))

    def get_coverage_mask(self, boxes: np.ndarray) -> np.ndarray:
        """Return a mask of the boxes whose centres at least `MIN_REFERENCE_VIEWS` views cover."""
        is_covered = compute_footprint_mask(self.footprints, compute_centres(boxes))
        return np.asarray(is_covered.sum(0) >= MIN_REFERENCE_VIEWS)


@dataclass(frozen=True, eq=False)
class AgreementCounts:
    """How each view of one scene compares with the others."""

    stamp_ns: int
    views: tuple[str, ...]
    classes: tuple[str, ...]
    counts: np.ndarray
    """(views, classes, 3): agreed, missed and extra objects."""
    frame_numbers: tuple[int, ...]
    image_statistics: np.ndarray
    """(views, statistics), in the order of `IMAGE_STATISTIC_NAMES`."""
    reliability: np.ndarray
    """(views,) from 0 to 1."""


@dataclass(frozen=True)
class Transfer:
    """The policy's request that one view train a patch of the type named by `remedy`."""

    view: str
    action: int
    remedy: str
    class_name: str = ""
    """The target class of a class patch. Empty selects every class."""
    since: int = 0
    """The number of the first frame under the current conditions. Training ignores earlier ones."""
    deficit: float = 0.0
    """The gap in agreement between this view and the best other view, from 0 to 1."""
    cancel: bool = False
    """True withdraws the earlier request with this `action`. The view still sends its report."""


class PatchStatus(Enum):
    """The result of a patch request or a model change. Programs branch on this, not on `reason`."""

    APPLIED = auto()
    REMOVED = auto()
    """Patches were rolled back, automatically or by an operator."""
    REFUSED = auto()
    """The patch failed validation, or the request was invalid."""
    TOO_FEW_LOCATIONS = auto()
    """The view has cached too few locations to hold any out for validation."""
    UNSUPPORTED = auto()
    """The view's model does not support the patch type."""
    CANCELLED = auto()
    FAILED = auto()
    """Training raised an error."""


@dataclass(frozen=True)
class PatchReport:
    """The result of a transfer, or of a model change that the policy did not request.

    The metrics are measured against the other views' labels, on held-out locations.
    """

    view: str
    action: int
    """0 for a rollback or an operator's change."""
    remedy: str
    class_name: str
    """Multiple class names are separated by commas, as are the IDs in `patch`."""
    accepted: bool
    """Whether patches were applied. If false, `patch` lists any patches that were removed."""
    reason: str
    agreement_before: float = 0.0
    agreement_after: float = 0.0
    map50_before: float = 0.0
    map50_after: float = 0.0
    seconds: float = 0.0
    """CPU time, summed over all cores."""
    size: int = 0
    """The size of the stored patches, in bytes."""
    patch: str = ""
    model: str = ""

    @property
    def status(self) -> PatchStatus:
        """Decoded here only, from the fields that the ROS message and result.xlsx store."""
        if self.accepted:
            return PatchStatus.APPLIED
        if self.patch:
            return PatchStatus.REMOVED
        if self.reason == CANCELLED_REASON:
            return PatchStatus.CANCELLED
        if self.reason == UNSUPPORTED_PATCH_TYPE_REASON:
            return PatchStatus.UNSUPPORTED
        if self.reason == TOO_FEW_LOCATIONS_REASON:
            return PatchStatus.TOO_FEW_LOCATIONS
        if self.reason.startswith(FAILED_REASON_PREFIX):
            return PatchStatus.FAILED
        return PatchStatus.REFUSED
