"""The `fusion` node: subscribes to observations; publishes fused objects, labels and agreement."""

from ce_fusion.node.fusion_node import main

__all__ = ["main"]
