"""Metrics, which map the predictions for an entire split to one number."""
