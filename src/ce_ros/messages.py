"""Converts between the package's dataclasses and ROS messages, and validates received messages.

Outgoing numbers are cast to float, because rclpy silently corrupts an int or a NumPy float in a
float field.
"""

from dataclasses import asdict, fields
from typing import Any

import numpy as np
from builtin_interfaces.msg import Time
from cloud_edge import msg
from std_msgs.msg import Header
from vision_msgs.msg import Detection2D, Detection2DArray, ObjectHypothesisWithPose

from ce_core.detections import Detections
from ce_core.errors import InputError
from ce_core.formats.patch_file import CLASS_PATCH_TYPE
from ce_core.geometry.boxes import compute_centres, compute_sizes
from ce_core.geometry.camera_model import CameraModel
from ce_core.geometry.viewpoint import Viewpoint
from ce_core.image_statistics import IMAGE_STATISTIC_NAMES
from ce_core.protocols import AgreementCounts, Labels, Observation, PatchReport, Transfer

QUEUE_DEPTH = 64
"""QoS history depth of the topics between nodes, which are reliable and have small messages."""
_SCORE_SCALE = 65535
_MAX_POSITION_METRES = 1e8
MAX_OBJECTS, MAX_CLASSES = 100_000, 10_000


def to_nanoseconds(stamp: Time) -> int:
    return int(stamp.sec * 10**9 + stamp.nanosec)


def get_type_name(message_type: type) -> str:
    """Return the ROS type name, such as `sensor_msgs/msg/Image`."""
    return f"{message_type.__module__.partition('.')[0]}/msg/{message_type.__name__}"


def make_header(stamp_ns: int, frame_id: str) -> Header:
    return Header(stamp=Time(sec=stamp_ns // 10**9, nanosec=stamp_ns % 10**9), frame_id=frame_id)


class DetectionPacker:
    """Packs detections into a Detection2DArray, which stays valid only until the next call.

    Detection2D messages are pooled, since constructing the ten nested messages of one detection
    takes longer than publishing them.
    """

    def __init__(self) -> None:
        self._message_pool: list[Detection2D] = []

    def __call__(self, detections: Detections, header: Header) -> Detection2DArray:
        while len(self._message_pool) < len(detections):
            self._message_pool.append(Detection2D(results=[ObjectHypothesisWithPose()]))
        rows = np.column_stack(
            [compute_centres(detections.boxes), compute_sizes(detections.boxes), detections.scores]
        ).tolist()
        for message, name, row in zip(self._message_pool, detections.names, rows, strict=False):
            box, centre, hypothesis = (
                message.bbox,
                message.bbox.center.position,
                message.results[0].hypothesis,
            )
            centre.x, centre.y, box.size_x, box.size_y, hypothesis.score = row
            message.header, hypothesis.class_id = header, name
        array = Detection2DArray(header=header)
        array.detections.extend(self._message_pool[: len(detections)])
        return array


def pack_observation(observation: Observation, header: Header) -> msg.Observation:
    return msg.Observation(
        viewpoint=[_pack_viewpoint(observation.viewpoint)] if observation.viewpoint else [],
        kept=observation.is_frame_retained,
        header=header,
        view=observation.view,
        frame=observation.frame_number,
        model=observation.model_id,
        width=observation.width,
        height=observation.height,
        objects=_pack_objects(observation.detections),
        signs=observation.image_statistics.astype(np.float32),
    )


def unpack_observation(message: msg.Observation) -> Observation:
    if not message.width or not message.height:
        raise InputError(f"image size {message.width}x{message.height} is empty")
    stamp, detections = to_nanoseconds(message.header.stamp), _unpack_objects(message.objects)
    width, height, image_statistics = (
        message.width,
        message.height,
        _require_finite(message.signs, "signs"),
    )
    viewpoint = (
        _unpack_viewpoint(message.viewpoint[0], width, height) if message.viewpoint else None
    )
    other_fields = message.model, image_statistics, viewpoint, message.kept
    return Observation(message.view, message.frame, stamp, width, height, detections, *other_fields)


def pack_labels(labels: Labels) -> msg.Labels:
    message = msg.Labels(view=labels.view, frame=labels.frame_number)
    message.objects = _pack_objects(labels.objects)
    message.footprints.frombytes(labels.footprints.astype(np.float32).tobytes())
    return message


def unpack_labels(message: msg.Labels) -> Labels:
    if len(message.footprints) % 9:
        raise InputError(
            f"footprints has {len(message.footprints)} values; expected 9 per 3x3 matrix"
        )
    footprints = np.array(message.footprints).reshape(-1, 3, 3)
    return Labels(message.view, message.frame, _unpack_objects(message.objects), footprints)


def pack_agreement_counts(
    agreement_counts: AgreementCounts, recent_agreement: np.ndarray, header: Header
) -> msg.Agreement:
    message = msg.Agreement(
        header=header, views=list(agreement_counts.views), classes=list(agreement_counts.classes)
    )
    for index, field in enumerate((message.agreed, message.missed, message.extra)):
        field.frombytes(agreement_counts.counts[..., index].astype(np.uint32).tobytes())
    message.agreement.frombytes(recent_agreement.astype(np.float32).tobytes())
    message.frames.extend(agreement_counts.frame_numbers)
    message.signs.frombytes(agreement_counts.image_statistics.astype(np.float32).tobytes())
    message.reliability.frombytes(agreement_counts.reliability.astype(np.float32).tobytes())
    return message


def unpack_agreement_counts(message: msg.Agreement) -> AgreementCounts:
    views, classes = tuple(message.views), tuple(message.classes)
    columns = message.agreed, message.missed, message.extra
    if any(len(column) != len(views) * len(classes) for column in columns):
        raise InputError(
            f"agreed, missed and extra have lengths {[len(column) for column in columns]}; "
            f"expected {len(views)} views x {len(classes)} classes"
        )
    counts = np.array(columns, np.int64).T.reshape(len(views), len(classes), 3)
    statistics = _require_finite(message.signs, "signs")
    reliability = _require_finite(message.reliability, "reliability")
    statistic_count = len(IMAGE_STATISTIC_NAMES)
    lengths = len(message.frames), len(statistics), len(reliability)
    expected_lengths = len(views), len(views) * statistic_count, len(views)
    if lengths != expected_lengths:
        raise InputError(
            f"frames, signs and reliability have lengths {lengths}; expected {expected_lengths}"
        )
    stamp = to_nanoseconds(message.header.stamp)
    statistics = statistics.reshape(len(views), statistic_count)
    return AgreementCounts(
        stamp, views, classes, counts, tuple(message.frames), statistics, reliability
    )


def pack_transfer(transfer_request: Transfer) -> msg.Transfer:
    return msg.Transfer(**asdict(transfer_request))


def unpack_transfer(message: msg.Transfer) -> Transfer:
    values = {field.name: getattr(message, field.name) for field in fields(Transfer)}
    values["remedy"] = message.remedy or CLASS_PATCH_TYPE
    return Transfer(**values)


def pack_report(report: PatchReport) -> msg.PatchReport:
    return msg.PatchReport(**asdict(report))


def unpack_report(message: msg.PatchReport) -> PatchReport:
    for field_name in ("map50_before", "map50_after", "seconds"):
        _require_finite(getattr(message, field_name), field_name)
    return PatchReport(*(getattr(message, field.name) for field in fields(PatchReport)))


def _require_finite(field: Any, field_name: str) -> np.ndarray:
    values = np.array(field, np.float32)
    if not np.isfinite(values).all():
        raise InputError(f"{field_name} contains a value that is not finite")
    return values


def _pack_viewpoint(viewpoint: Viewpoint) -> msg.Viewpoint:
    # Imported here, so that the policy node does not load SciPy into its memory.
    from scipy.spatial.transform import Rotation

    camera_model = viewpoint.camera_model
    return msg.Viewpoint(
        position=viewpoint.position.astype(np.float64),
        orientation=Rotation.from_matrix(viewpoint.rotation).as_quat().astype(np.float32),
        origin=list(map(float, viewpoint.origin)),
        intrinsics=np.array(camera_model.intrinsics, np.float32),
        distortion_model=camera_model.distortion_model,
        distortion=list(map(float, camera_model.distortion)),
    )


def _unpack_viewpoint(message: msg.Viewpoint, width: int, height: int) -> Viewpoint:
    # Imported here, so that the policy node does not load SciPy into its memory.
    from scipy.spatial.transform import Rotation

    calibration = (
        tuple(message.intrinsics.tolist()),
        message.distortion_model,
        tuple(message.distortion),
    )
    position, origin = np.array(message.position), tuple(message.origin)
    is_valid = (np.abs(position) < _MAX_POSITION_METRES).all() and len(origin) != 1
    is_valid &= all(abs(angle) <= limit for angle, limit in zip(origin, (90, 180), strict=False))
    if not (is_valid and 0.9 < np.linalg.norm(message.orientation) < 1.1):
        raise InputError(
            f"invalid viewpoint: position={position.tolist()}, origin={origin}, "
            f"orientation={message.orientation.tolist()}"
        )
    rotation = Rotation.from_quat(message.orientation).as_matrix()
    return Viewpoint(CameraModel(width, height, *calibration), position, rotation, origin)


def _pack_objects(detections: Detections) -> msg.Objects:
    objects = msg.Objects(classes=list(detections.classes))
    objects.boxes.frombytes(detections.boxes.astype(np.float32).tobytes())
    scores = np.rint(detections.class_scores * _SCORE_SCALE).astype(np.uint16)
    objects.class_scores.frombytes(scores.tobytes())
    return objects


def _unpack_objects(objects: msg.Objects) -> Detections:
    count, remainder = divmod(len(objects.boxes), 4)
    if count > MAX_OBJECTS or len(objects.classes) > MAX_CLASSES:
        raise InputError(
            f"{count:,} objects and {len(objects.classes):,} classes are over the limit of "
            f"{MAX_OBJECTS:,} objects or {MAX_CLASSES:,} classes"
        )
    if (
        remainder
        or not objects.classes
        or len(objects.class_scores) != count * len(objects.classes)
    ):
        raise InputError(
            f"boxes, classes and class_scores have inconsistent lengths: {len(objects.boxes)}, "
            f"{len(objects.classes)} and {len(objects.class_scores)}"
        )
    boxes = np.array(objects.boxes, np.float32).reshape(count, 4)
    if not (np.isfinite(boxes).all() and (compute_sizes(boxes) >= 0).all()):
        raise InputError("boxes contains a box that is not finite, or has x2 < x1 or y2 < y1")
    scores = np.array(objects.class_scores, np.float32).reshape(count, len(objects.classes))
    return Detections(boxes, scores / _SCORE_SCALE, tuple(objects.classes))
