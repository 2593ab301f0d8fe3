"""Replaying a ROS 2 bag through a fleet."""
