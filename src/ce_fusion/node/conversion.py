"""Converts the outputs of `FusionService` to ROS messages, for the node and lockstep replay."""

from typing import Any, assert_never

from ce_core.protocols import Labels
from ce_fusion.service import AgreementUpdate, FusedScene, FusionOutput, MapUpdate
from ce_ros import messages
from ce_ros.map_messages import pack_markers, pack_object_map


class FusionOutputPacker:
    def __init__(self, frame_id: str) -> None:
        self._frame_id = frame_id
        self._pack_detections = messages.DetectionPacker()

    def pack_output(self, output: FusionOutput) -> dict[str, Any]:
        """Return the messages by relative topic name.

        Publish them before the next call, which reuses the nested detection messages.
        """
        match output:
            case FusedScene():
                header = messages.make_header(output.vote.stamp_ns, self._frame_id)
                return {"fused": self._pack_detections(output.detections, header)}
            case MapUpdate():
                header = messages.make_header(output.stamp_ns, self._frame_id)
                return {
                    "objects": pack_object_map(output.object_map, header),
                    "markers": pack_markers(output.object_map, header),
                }
            case Labels():
                return {f"{output.view}/labels": messages.pack_labels(output)}
            case AgreementUpdate(counts, recent_agreement):
                header = messages.make_header(counts.stamp_ns, self._frame_id)
                message = messages.pack_agreement_counts(counts, recent_agreement, header)
                return {"agreement": message}
            case _:
                assert_never(output)
