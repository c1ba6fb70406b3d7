"""Figures and HTML pages that visualize a trained model or a sweep."""
