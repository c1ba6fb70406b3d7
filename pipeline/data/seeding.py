"""Per-epoch and per-batch seeds, which make draws independent of resumes and the world size."""

import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch


def derive_seed(*entropy: int) -> int:
    """Hash the non-negative integers `entropy` into one 32-bit seed."""
    return int(np.random.SeedSequence(entropy).generate_state(1).item())


def seed_global_generators(seed: int) -> None:
    """Seed the global generators of torch, Python and NumPy, since plug-ins may use any."""
    torch.manual_seed(seed)
    random.seed(seed)
    np.random.seed(seed)


@contextmanager
def preserve_random_state(device: torch.device) -> Iterator[None]:
    """Restore the global generators on exit, even if the block has used or reseeded them.

    A CUDA graph keeps the generator state object that it was captured with, and writes its seed
    and offset to the device at each replay. So the block gets a copy, not the caller's object.
    """
    torch_state = torch.get_rng_state()
    python_state = random.getstate()
    numpy_state = np.random.get_state()
    is_cuda = device.type == "cuda"
    if is_cuda:
        generator = torch.cuda.default_generators[device.index or 0]
        device_state = generator.graphsafe_get_state()
        generator.graphsafe_set_state(generator.clone_state())
    try:
        yield
    finally:
        torch.set_rng_state(torch_state)
        random.setstate(python_state)
        np.random.set_state(numpy_state)
        if is_cuda:
            generator.graphsafe_set_state(device_state)


@contextmanager
def use_seed(device: torch.device, *entropy: int) -> Iterator[None]:
    """Seed the global generators from `entropy`, and restore only those of torch on exit."""
    with torch.random.fork_rng([device] if device.type == "cuda" else []):
        seed_global_generators(derive_seed(*entropy))
        yield
