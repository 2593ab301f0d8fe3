"""Three quadcopters over a generated airport in Gazebo, with the fleet's nodes."""

from launch import LaunchDescription

from ce_sim.node.launching import create_flight_launch_description


def generate_launch_description() -> LaunchDescription:
    return create_flight_launch_description()
