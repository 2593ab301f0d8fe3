"""Every node of a fleet, on this host."""

from launch import LaunchDescription

from ce_ros.launching import describe


def generate_launch_description() -> LaunchDescription:
    return describe("fleet")
