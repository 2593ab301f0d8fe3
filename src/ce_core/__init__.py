"""Protocols, geometry, file formats and configuration. It imports neither ROS nor torch."""
