"""Execution of attempts on Ray Tune, each across its DDP ranks."""
