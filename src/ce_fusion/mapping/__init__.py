"""Fusion for moving cameras: objects on the ground, tracked over time."""
