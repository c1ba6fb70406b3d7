"""Packaging a checkpoint as a self-contained MLflow model, and registering it."""
