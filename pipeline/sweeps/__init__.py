"""Sweep logic: hyperparameter search, scheduling and ranking. Start at `coordinator.py`."""
