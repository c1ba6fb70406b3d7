"""Inference on image files and arrays. This is the entry point of a registered model."""
