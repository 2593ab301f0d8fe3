"""Fusion for static cameras that see one scene."""
