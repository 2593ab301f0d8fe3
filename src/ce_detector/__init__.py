"""The detector: its network, training, runtimes, patches and node."""

from ce_detector.detector import BUNDLED_MODEL, Detector

__all__ = ["BUNDLED_MODEL", "Detector"]
