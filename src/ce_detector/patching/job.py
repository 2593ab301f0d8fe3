"""The input of a patch training job, and the candidate patches that it produces."""

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from itertools import combinations
from pathlib import Path

from ce_core.detections import CONFIDENT_SCORE, Detections
from ce_core.formats.patch_file import Patch
from ce_detector.detector import Detector
from ce_detector.patching.cache import Example

FEW_LOCATIONS_THRESHOLD = 12


@dataclass(frozen=True, eq=False)
class PatchJob:
    detector: Detector
    examples: list[Example]
    class_name: str = ""
    guard_path: Path | None = None
    seed: int = 0
    deficit: float = 0.0

    def refresh_examples(self) -> list[Example]:
        """The examples, with features recomputed by the backbone of `detector`."""
        return [
            replace(example, frame_features=self.detector.refresh_features(example.frame_features))
            for example in self.examples
        ]

    def split_by_location(self, holdout_interval: int) -> tuple[list[Example], list[Example]]:
        """Return the training and the validation examples, holding out one location in every
        `holdout_interval`.

        The training list is empty if too few locations contain objects.
        """
        object_ids = {
            example.location_id
            for example in self.examples
            if len(example.labels.objects.filter_by_score(CONFIDENT_SCORE))
        }
        background_ids = {example.location_id for example in self.examples} - object_ids
        held_out_ids = set(sorted(background_ids)[::holdout_interval])
        if 1 < len(object_ids) < FEW_LOCATIONS_THRESHOLD:
            # Frame counts can differ tenfold between locations, so split by frame count.
            frame_counts = Counter(
                example.location_id
                for example in self.examples
                if example.location_id in object_ids
            )
            subsets = (
                subset
                for size in range(1, len(object_ids))
                for subset in combinations(sorted(object_ids), size)
            )
            target_count = frame_counts.total() / min(holdout_interval, 3)
            held_out_ids.update(
                min(
                    subsets,
                    key=lambda ids: abs(sum(map(frame_counts.__getitem__, ids)) - target_count),
                )
            )
        else:
            held_out_ids.update(sorted(object_ids)[::holdout_interval])
        training_examples, validation_examples = split_examples(self.examples, held_out_ids)
        return training_examples if object_ids - held_out_ids else [], validation_examples


@dataclass(frozen=True, eq=False)
class PatchCandidate:
    patches: tuple[Patch, ...]
    examples: list[Example]
    detections: list[Detections]
    """For each of `examples`, the detections of patches that were not trained on its location."""


def split_examples(
    examples: Sequence[Example], held_out_location_ids: Collection[int]
) -> tuple[list[Example], list[Example]]:
    """Return the training examples, and the validation examples at `held_out_location_ids`."""
    return (
        [example for example in examples if example.location_id not in held_out_location_ids],
        [example for example in examples if example.location_id in held_out_location_ids],
    )
