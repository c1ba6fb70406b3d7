"""Optimized implementations of the model's operations. None of them changes a formula."""
