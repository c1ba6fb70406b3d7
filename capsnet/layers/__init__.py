"""Layers of capsules, and the votes between them."""
