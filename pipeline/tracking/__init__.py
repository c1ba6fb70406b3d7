"""Mirroring the journal into MLflow. Only the driver does this."""
