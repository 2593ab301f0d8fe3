"""One drone's detector, and its source node if the view plays an image directory."""

from launch import LaunchDescription

from ce_ros.launching import create_launch_description


def generate_launch_description() -> LaunchDescription:
    return create_launch_description("drone")
