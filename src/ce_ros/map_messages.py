"""Converts the object map to detections in metres, and to markers for RViz and Foxglove."""

import zlib

import numpy as np
from geometry_msgs.msg import Point, Vector3
from std_msgs.msg import ColorRGBA, Header
from vision_msgs.msg import Detection2D, Detection2DArray, ObjectHypothesisWithPose
from visualization_msgs.msg import Marker, MarkerArray

from ce_core.drawing import get_colour
from ce_core.formats.object_map import ObjectMap

_MAX_PATH_POINTS = 500


def pack_object_map(object_map: ObjectMap, header: Header) -> Detection2DArray:
    array = Detection2DArray(header=header)
    for map_object in object_map.objects:
        result = ObjectHypothesisWithPose()
        result.hypothesis.class_id, result.hypothesis.score = (
            map_object.class_name,
            map_object.score,
        )
        result.pose.pose.position = _create_point(*map_object.position)
        result.pose.covariance[[0, 7]] = map_object.error**2
        detection = Detection2D(header=header, results=[result], id=str(map_object.id))
        box = detection.bbox
        box.center.position.x, box.center.position.y = map_object.position
        box.size_x, box.size_y = map_object.size
        array.detections.append(detection)
    return array


def pack_markers(object_map: ObjectMap, header: Header) -> MarkerArray:
    """The array starts with DELETEALL, so that removed objects leave no stale markers."""

    def add_marker(
        namespace: str, marker_id: int, marker_type: int, colour_key: str, opacity: float = 1.0
    ) -> Marker:
        red, green, blue = get_colour(zlib.crc32(colour_key.encode()))
        colour = ColorRGBA(r=red, g=green, b=blue, a=opacity)
        markers.append(
            Marker(header=header, ns=namespace, id=marker_id, type=marker_type, color=colour)
        )
        return markers[-1]

    markers = [Marker(header=header, action=Marker.DELETEALL)]
    for map_object in object_map.objects:
        height = 0.12 * max(map_object.size)
        box = add_marker("objects", map_object.id, Marker.CUBE, map_object.class_name, 0.6)
        box.pose.position = _create_point(*map_object.position, height / 2)
        box.scale = Vector3(x=map_object.size[0], y=map_object.size[1], z=height)
        text = add_marker("names", map_object.id, Marker.TEXT_VIEW_FACING, map_object.class_name)
        text.pose.position, text.scale.z = _create_point(*map_object.position, 2 * height), height
        text.text = f"{map_object.class_name} #{map_object.id}"
    for marker_id, (view, path) in enumerate(object_map.paths.items()):
        if len(path) > 1:
            line = add_marker("paths", marker_id, Marker.LINE_STRIP, view)
            line.points = [
                _create_point(*position) for position in path[:: -1 - len(path) // _MAX_PATH_POINTS]
            ]
            line.scale.x = 0.1 + 0.01 * float(np.abs(path[:, 2]).max())
    return MarkerArray(markers=markers)


def _create_point(east: float, north: float, up: float = 0.0) -> Point:
    return Point(x=float(east), y=float(north), z=float(up))
