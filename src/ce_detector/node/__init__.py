"""The `detector` lifecycle node: detects objects in one view and trains requested patches."""

from ce_detector.node.lifecycle import main

__all__ = ["main"]
