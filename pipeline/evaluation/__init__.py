"""Scoring and comparing trained models on images that they were not trained on."""
