"""Derives view settings from a bag: its camera topics, and each camera's navigation topics."""

import re
from contextlib import suppress
from itertools import islice
from typing import Any

from sensor_msgs.msg import CompressedImage, Image, NavSatFix

from ce_core.config.settings import NavigationSettings
from ce_core.errors import InputError
from ce_ros.images import to_rgb
from ce_ros.messages import get_type_name
from ce_ros.navigation import MESSAGE_TYPES_BY_ROLE, get_navigation_topics, has_fix
from ce_sources.bags.reader import Bag
from ce_sources.bags.static_transforms import find_static_mount

IMAGE_MESSAGE_TYPES = {
    get_type_name(message_type): message_type for message_type in (Image, CompressedImage)
}
_OWN_TOPIC_PATTERN = re.compile(r"/annotated$|/sim/image$")
_SECONDARY_STREAM_PATTERN = re.compile(
    r"^/[^/]+/.*(depth|disparity|confidence|stereo|gray|infra[12])"
)
_FLEET_FILE_HINT = "specify the topics in a fleet file and pass it as --fleet"
_IMAGE_SUFFIX_PATTERN = re.compile(
    r"(/image(_raw|_color|_rect|_rect_color|_mono)?)?(/compressed)?$"
)
_EXCLUDED_TOPIC_PATTERN = re.compile(
    r"setpoint|goal|target|home|initial|cmd|command|waypoint|/sim/"
)
_PREFERRED_SUBSTRINGS_BY_ROLE = {
    "pose": ("local_position/pose", "local_position", "filtered", "odom", "pose"),
    "fix": ("global_position/global", "filtered", "fix"),
    "gimbal": ("attitude", "orientation"),
}
_WORLD_FRAMES = ("map", "odom", "world", "earth")
_MAX_PROBED_FRAMES = 10


def get_message_type(bag: Bag, topic: str, role: str) -> type:
    accepted_types = (
        IMAGE_MESSAGE_TYPES
        if role == "topic"
        else {
            get_type_name(message_type): message_type
            for message_type in MESSAGE_TYPES_BY_ROLE[role]
        }
    )
    if topic not in bag.topics:
        raise InputError(f"{bag.path}: holds no {topic}; `ce inspect` lists its topics")
    if (name := bag.topics[topic].type) not in accepted_types:
        raise InputError(
            f"{bag.path}: {topic} is a {name}, but {role} requires {', '.join(accepted_types)}"
        )
    return accepted_types[name]


def discover_views(bag: Bag) -> tuple[dict[str, dict[str, Any]], list[str]]:
    """The settings of each view by name, and notes on skipped topics and assumptions."""
    notes: list[str] = []
    cameras = _find_camera_topics(bag, notes)
    views: dict[object, dict[str, Any]] = {}
    for topic, frame_id in cameras.items():
        view_notes: list[str] = []
        view = {"topic": topic} | _find_navigation_settings(bag, topic, cameras, view_notes)
        # A driver may publish the same stream on several topics.
        stream_key = (view["pose"], frame_id) if frame_id and "pose" in view else topic
        if views.setdefault(stream_key, view) is view:
            notes += view_notes
    gimbals = [view["gimbal"] for view in views.values() if "gimbal" in view]
    if shared_gimbal := next((topic for topic in gimbals if gimbals.count(topic) > 1), None):
        raise InputError(
            f"{bag.path}: several cameras could be on the gimbal {shared_gimbal}; "
            f"{_FLEET_FILE_HINT}"
        )
    names = _derive_view_names([view["topic"] for view in views.values()])
    return dict(zip(names, views.values(), strict=True)), notes


def _find_camera_topics(bag: Bag, notes: list[str]) -> dict[str, str]:
    """Map camera topics to frame IDs, omitting copies from image_proc and image_transport."""
    image_topics = [
        topic
        for topic in bag.topics
        if bag.topics[topic].type in IMAGE_MESSAGE_TYPES and not _OWN_TOPIC_PATTERN.search(topic)
    ]
    primary_namespaces = {
        topic.split("/")[1] for topic in image_topics if not _SECONDARY_STREAM_PATTERN.search(topic)
    }
    sources: dict[str, tuple[str, str]] = {}
    for topic in sorted(
        image_topics, key=lambda topic: ("compressed" in topic, "raw" not in topic, topic)
    ):
        if _SECONDARY_STREAM_PATTERN.search(topic) and topic.split("/")[1] in primary_namespaces:
            notes.append(f"{topic} is skipped: it is a secondary stream of its camera")
        elif (source := _IMAGE_SUFFIX_PATTERN.sub("", topic)) not in sources:
            try:
                sources[source] = topic, _read_first_valid_frame(bag, topic).header.frame_id
            except InputError as error:
                notes.append(f"{topic} is skipped: {error}")
    return dict(sorted(sources.values()))


def _read_first_valid_frame(bag: Bag, topic: str) -> Any:
    """A camera's first frames may be empty or truncated. If all are, the first error is raised."""
    message_type = get_message_type(bag, topic, "topic")
    for _, _, data in islice(bag.read_messages([topic]), _MAX_PROBED_FRAMES):
        with suppress(InputError):
            to_rgb(message := bag.decode_message(topic, data, message_type))
            return message
    to_rgb(message := bag.read_first_message(topic, message_type)[1])
    return message


def _derive_view_names(camera_topics: list[str]) -> list[str]:
    """Name each view by the shortest topic prefix that makes all names unique."""
    for depth in range(1, 9):
        prefix_tokens = (
            re.findall("[A-Za-z0-9]+", "_".join(topic.split("/")[1 : 1 + depth]))
            for topic in camera_topics
        )
        names = [re.sub("^(?![A-Za-z])", "v", "_".join(tokens)) for tokens in prefix_tokens]
        if len(set(names)) == len(names):
            return names
    return [f"camera{number}" for number in range(1, len(camera_topics) + 1)]


def _find_navigation_settings(
    bag: Bag, camera_topic: str, camera_frame_ids: dict[str, str], notes: list[str]
) -> dict[str, Any]:
    topics_by_role = {
        role: _find_topic_for_role(bag, role, camera_topic, list(camera_frame_ids))
        for role in _PREFERRED_SUBSTRINGS_BY_ROLE
    }
    camera_info_topic = get_navigation_topics(NavigationSettings(), camera_topic)["camera_info"]
    if not topics_by_role["pose"] or camera_info_topic not in bag.topics:
        missing = camera_info_topic if topics_by_role["pose"] else "pose for it"
        notes.append(f"{camera_topic} cannot be mapped: the bag has no {missing}")
        return {}
    fixes = (
        bag.decode_message(topic, data, NavSatFix)
        for topic, _, data in bag.read_messages([topics_by_role["fix"]])
    )
    if topics_by_role["fix"] and not any(map(has_fix, fixes)):
        notes.append(f"{topics_by_role.pop('fix')} never has a fix, so the map is in local metres")
    view: dict[str, Any] = {role: topic for role, topic in topics_by_role.items() if topic}
    first_messages = {
        role: bag.read_first_message(topic, get_message_type(bag, topic, role))[1]
        for role, topic in view.items()
    }
    if view.get("gimbal", "").endswith("/mount_control/orientation"):
        view |= {"gimbal_frame": "level", "gimbal_axes": "frd"}  # MAVROS uses MAVLink's axes
    elif "gimbal" in view:
        frame_id = (
            first_messages["gimbal"].header.frame_id
            if hasattr(first_messages["gimbal"], "header")
            else ""
        )
        view["gimbal_frame"] = "world" if frame_id.rpartition("/")[2] in _WORLD_FRAMES else "body"
    elif mount := find_static_mount(
        bag, getattr(first_messages["pose"], "child_frame_id", ""), camera_frame_ids[camera_topic]
    ):
        view |= mount
    else:
        notes.append(
            f"{camera_topic} is assumed to point straight down, with the top of its image forward"
        )
    return view | {"camera_info": camera_info_topic}


def _find_topic_for_role(bag: Bag, role: str, camera_topic: str, camera_topics: list[str]) -> str:
    """Prefer the autopilot's topic, then the longest namespace prefix shared with the camera.

    Topics that share a longer prefix with another camera are excluded. Empty if none remains.
    """

    def count_shared_segments(topic: str, other_topic: str) -> int:
        segment_pairs = zip(topic.split("/")[1:-1], other_topic.split("/")[1:-1], strict=False)
        return [*(a == b for a, b in segment_pairs), False].index(False)

    def rank_topic(topic: str) -> tuple[bool, int, int]:
        is_autopilot = camera_topic.startswith(topic.partition("/mavros/")[0] + "/")
        substring_matches = [*(hint in topic for hint in _PREFERRED_SUBSTRINGS_BY_ROLE[role]), True]
        return (
            not is_autopilot,
            -count_shared_segments(topic, camera_topic),
            substring_matches.index(True),
        )

    type_names = set(map(get_type_name, MESSAGE_TYPES_BY_ROLE[role]))
    candidates = [
        topic
        for topic in bag.topics
        if bag.topics[topic].type in type_names and not _EXCLUDED_TOPIC_PATTERN.search(topic)
    ]
    if role == "gimbal":
        candidates = [topic for topic in candidates if re.search("gimbal|mount", topic)]
    candidates = [
        topic
        for topic in candidates
        if count_shared_segments(topic, camera_topic)
        == max(count_shared_segments(topic, camera) for camera in camera_topics)
    ]
    best_topics = sorted(
        topic for topic in candidates if rank_topic(topic) == min(map(rank_topic, candidates))
    )
    if len({topic.split("/")[1] for topic in best_topics if topic.count("/") > 1}) > 1:
        raise InputError(
            f"{bag.path}: {camera_topic} matches either {' or '.join(best_topics)}; "
            f"{_FLEET_FILE_HINT}"
        )
    return best_topics[0] if best_topics else ""
