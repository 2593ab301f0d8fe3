"""The cloud, edge and UAV nodes that prune a fleet's model, or this host's part of them."""

from launch import LaunchDescription

from ce_ros.launching import create_launch_description


def generate_launch_description() -> LaunchDescription:
    return create_launch_description("prune")
