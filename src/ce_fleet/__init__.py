"""Running a fleet, in one process or as node processes."""
