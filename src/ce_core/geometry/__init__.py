"""Boxes, homographies, camera models and poses."""
