"""A camera's mount, from the static transforms in a bag."""

import warnings
from typing import Any

import numpy as np
from rosbags.serde import SerdeError
from rosbags.typesys import Stores, get_typestore
from scipy.spatial.transform import Rotation

from ce_core.errors import InputError
from ce_core.geometry.viewpoint import OPTICAL_TO_BODY
from ce_sources.bags.reader import Bag

_TF_MESSAGE_TYPE = "tf2_msgs/msg/TFMessage"


def find_static_mount(bag: Bag, body_frame_id: str, camera_frame_id: str) -> dict[str, Any]:
    """The view settings `mount` (roll, pitch and yaw in degrees) and `mount_offset` (metres).

    Empty unless the body frame is an ancestor of `camera_frame_id` in /tf_static. If
    `body_frame_id` is empty, it is the nearest ancestor whose name ends in `base_link`.
    """
    try:
        camera_to_body = _look_up_transform(
            bag, body_frame_id.lstrip("/"), camera_frame_id.lstrip("/")
        )
    except (SerdeError, ValueError) as error:
        raise InputError(f"{bag.path}: a static transform is invalid: {error}") from error
    if camera_to_body is None:
        return {}
    rotation = Rotation.from_matrix(camera_to_body[:3, :3])
    # An image's frame should use optical axes, but simulators often use the camera's body axes.
    # Unless the name says which, choose the interpretation that points further down.
    candidates = [rotation * Rotation.from_matrix(OPTICAL_TO_BODY.T)]
    if "optical" not in camera_frame_id:
        candidates.append(rotation)
    mount = min(candidates, key=lambda candidate: candidate.apply([1, 0, 0])[2])
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # gimbal lock, for a camera that points straight down
        angles = mount.as_euler("xyz", degrees=True)
    offset = camera_to_body[:3, 3]
    return {"mount": angles.round(4).tolist(), "mount_offset": offset.round(4).tolist()}


def _look_up_transform(bag: Bag, body_frame_id: str, camera_frame_id: str) -> np.ndarray | None:
    """The (4, 4) transform from the camera frame to the body frame, if there is one."""
    transforms = _read_static_transforms(bag)
    if camera_frame_id not in transforms:
        return None
    # Imported here because it loads matplotlib, which most bags do not need.
    from pytransform3d.transform_manager import TransformManager
    from pytransform3d.transformations import transform_from

    # Only the camera's ancestors are added, so an invalid transform elsewhere is harmless.
    manager, frame_id = TransformManager(), camera_frame_id
    while message := transforms.pop(frame_id, None):
        parent_id = message.header.frame_id.lstrip("/")
        t, q = message.transform.translation, message.transform.rotation
        rotation = Rotation.from_quat([q.x, q.y, q.z, q.w]).as_matrix()
        manager.add_transform(frame_id, parent_id, transform_from(rotation, [t.x, t.y, t.z]))
        if parent_id == body_frame_id or (not body_frame_id and parent_id.endswith("base_link")):
            return manager.get_transform(camera_frame_id, parent_id)
        frame_id = parent_id
    return None


def _read_static_transforms(bag: Bag) -> dict[str, Any]:
    """The latest TransformStamped for each child frame."""
    topics = [
        topic
        for topic, info in bag.topics.items()
        if topic.endswith("/tf_static") and info.type == _TF_MESSAGE_TYPE
    ]
    typestore: Any = get_typestore(Stores.ROS2_JAZZY)  # tf2_msgs is not available as a wheel
    return {
        message.child_frame_id.lstrip("/"): message
        for _, _, data in bag.read_messages(topics)
        for message in typestore.deserialize_cdr(data, _TF_MESSAGE_TYPE).transforms
    }
