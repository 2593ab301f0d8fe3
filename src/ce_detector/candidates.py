"""The RoIs of one frame, which can be classified again without running the network."""

import numpy as np

from ce_core.detections import Detections
from ce_core.formats.model_file import Model
from ce_detector.backends import create_backend
from ce_detector.backends.base import NetworkOutputs


class Candidates(NetworkOutputs):
    """Network outputs that any model with the same backbone and graph can decode."""

    def compute_detections(self, model: Model, class_rows: np.ndarray | None = None) -> Detections:
        """Return detections by descending score. `class_rows` overrides `model.class_weights`."""
        class_weights = model.class_weights if class_rows is None else class_rows
        return create_backend(model).decode_outputs(self, class_weights)
