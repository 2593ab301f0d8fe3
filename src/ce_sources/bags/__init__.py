"""Reading ROS 2 bags."""
