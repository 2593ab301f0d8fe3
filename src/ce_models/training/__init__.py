"""The training schedule, checkpoints and calibration that all networks share."""
