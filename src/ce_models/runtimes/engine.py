"""OpenVINO, imported so that it sends no telemetry. Import it from here and nowhere else."""

import sys

# On import, OpenVINO sends a telemetry event unless this package is missing.
sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]

import openvino  # noqa: E402

__all__ = ["openvino"]
