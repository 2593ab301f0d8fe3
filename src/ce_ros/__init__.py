"""ROS utilities for all nodes: conversions, authentication, transport and diagnostics."""
