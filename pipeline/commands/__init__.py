"""The implementation of each command, which the CLI and the Python API both call."""
