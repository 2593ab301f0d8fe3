"""Starting and monitoring a fleet's node processes without `ros2 launch`."""
