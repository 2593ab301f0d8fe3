"""The report's images of one scene: each view before and after patching, and the fused result."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from ce_core.config.settings import ViewFusionSettings
from ce_core.detections import DEFAULT_MIN_SCORE, Detections
from ce_core.drawing import draw_detections
from ce_core.images import encode_image, read_image, read_image_size
from ce_core.protocols import Observation
from ce_detector.tiling import resize_by_scale
from ce_fusion.static_cameras.voting import SceneVote, ViewEvidence

_MAX_SIDE_PIXELS = 900


@dataclass(frozen=True)
class ViewComparison:
    view: str
    fusion_settings: ViewFusionSettings
    image_path: Path
    detections_before: Detections
    detections_after: Detections

    @property
    def is_patched(self) -> bool:
        return not np.array_equal(
            self.detections_before.class_scores, self.detections_after.class_scores
        )


@dataclass(frozen=True)
class ReportImage:
    caption: str
    description: str
    jpeg: bytes


def select_report_scene(scenes: Iterable[list[ViewComparison]]) -> list[ViewComparison]:
    """Return the scene whose agreement the patches raise most. Ties go to the most detections."""

    def compute_rank(comparisons: list[ViewComparison]) -> tuple[int, int]:
        before, after = (
            _fuse_views(comparisons, use_patches).compute_agreement()[1].counts
            for use_patches in (False, True)
        )
        return int((after - before)[..., 0].sum()), sum(
            len(comparison.detections_after.filter_by_score(DEFAULT_MIN_SCORE))
            for comparison in comparisons
        )

    return max(scenes, key=compute_rank)


def render_scene_images(
    comparisons: list[ViewComparison],
) -> tuple[list[ReportImage], list[ReportImage]]:
    """Return two lists: all unpatched views; and patched views before and after, then fusion."""
    vote = _fuse_views(comparisons, use_patches=True)
    descriptions_before = _describe_agreement(_fuse_views(comparisons, use_patches=False))
    descriptions_after = _describe_agreement(vote)
    view_images, patched_images = [], []
    for comparison in comparisons:
        view, rotation = comparison.view, comparison.fusion_settings.rotation
        caption = f"{view}, rotated {rotation:g}°" if rotation else view
        view_images.append(
            render_report_image(
                caption,
                descriptions_before.get(view),
                comparison.image_path,
                comparison.detections_before,
            )
        )
        if comparison.is_patched:
            patched_images.append(replace(view_images[-1], caption=f"{view}, before"))
            patched_images.append(
                render_report_image(
                    f"{view}, patched",
                    descriptions_after.get(view),
                    comparison.image_path,
                    comparison.detections_after,
                )
            )
    first_view = comparisons[0]
    to_shared_frame = first_view.fusion_settings.view_transform.compute_homography(
        *read_image_size(first_view.image_path)
    )
    fused = vote.fused_detections.apply_homography(np.linalg.inv(to_shared_frame))
    return view_images, [
        *patched_images,
        render_report_image(
            f"fused, drawn on {first_view.view}", None, first_view.image_path, fused
        ),
    ]


def _fuse_views(comparisons: list[ViewComparison], use_patches: bool) -> SceneVote:
    evidence = []
    for comparison in comparisons:
        detections = comparison.detections_after if use_patches else comparison.detections_before
        observation = Observation(
            comparison.view, 0, 0, *read_image_size(comparison.image_path), detections
        )
        evidence.append(ViewEvidence.from_static_camera(observation, comparison.fusion_settings))
    return SceneVote(evidence)


def _describe_agreement(vote: SceneVote) -> dict[str, str]:
    agreement_counts = vote.compute_agreement()[1]
    return {
        view: f"agrees on {agreed} of {agreed + missed}"
        for view, (agreed, missed, _) in zip(
            agreement_counts.views, agreement_counts.counts.sum(1), strict=True
        )
    }


def render_report_image(
    caption: str, description: str | None, image_path: Path, detections: Detections
) -> ReportImage:
    image = read_image(image_path)
    scale = min(_MAX_SIDE_PIXELS / max(image.shape), 1)
    drawn_detections = detections.filter_by_score(DEFAULT_MIN_SCORE).apply_homography(
        np.diag([scale, scale, 1])
    )
    jpeg = encode_image(draw_detections(resize_by_scale(image, scale), drawn_detections), ".jpg")
    return ReportImage(caption, description or f"{len(drawn_detections)} detections", jpeg)
