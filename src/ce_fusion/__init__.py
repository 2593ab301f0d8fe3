"""Fusing the views' detections, and measuring each view's agreement with the others."""
