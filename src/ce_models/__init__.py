"""Layers, backbones, runtimes and training code that all networks share."""
