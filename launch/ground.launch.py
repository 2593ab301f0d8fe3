"""The ground station: fusion and the policy."""

from launch import LaunchDescription

from ce_ros.launching import create_launch_description


def generate_launch_description() -> LaunchDescription:
    return create_launch_description("ground")
