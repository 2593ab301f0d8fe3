"""A generated airport in Gazebo, with quadcopters to survey it."""
