"""Routing methods, which map votes to output capsules. Every softmax is over the outputs j.

Each module has the algorithm (`route_votes`), a functional form on plain tensors, and the part that
holds the method's parameters. `builtin_parts.py` declares its settings and their defaults, and
`layers/votes.py` defines the sums over the votes.
"""


def make_iteration_range(iterations: int) -> range:
    """Return the iteration numbers 1 to `iterations`. Raise ValueError if there are none."""
    if iterations < 1:
        raise ValueError(f"iterations must be at least 1, not {iterations}")
    return range(1, iterations + 1)
