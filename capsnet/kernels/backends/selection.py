"""The public switch between the routing backends, and the rules of `auto`."""

import os
import shutil
from importlib.util import find_spec

import torch
from torch import Tensor

from ..compilation import get_kernel_mode
from ..cpu import are_plain_tensors, can_use_cpu_kernels, is_exporting
from .base import Backend, count_products, get_output_dim
from .numba_backend import NumbaBackend
from .reference import ReferenceBackend

BACKEND_NAMES = "auto", "reference", "numba", "triton"
BACKEND_VARIABLE = "CAPSNET_ROUTING_BACKEND"

# Below these product counts, Numba's kernels do not amortize the 0.5 s that it takes to load them.
NUMBA_MIN_TRAINING_PRODUCTS = 1 << 18
NUMBA_MIN_INFERENCE_PRODUCTS = 1 << 24
# A Triton thread holds a row of an input pose in registers, and a warp holds a vote.
TRITON_MAX_INPUT_DIM = 64
TRITON_MAX_OUTPUT_DIM = 128
# From this size, Triton is so much faster that neither its launch overhead nor bf16 matters.
TRITON_MIN_PRODUCTS = 1 << 30
TRITON_AUTO_CAPABILITY = 9, 0  # H100 and H200, the architecture on which it has been measured

_backend_name: str | None = None


def set_routing_backend(name: str | None) -> None:
    """Choose how this process computes the sums over votes, in every routing and thread.

    Args:
        name: `auto`, `reference`, `numba` or `triton`. Tensors that the named backend does not
            support use `reference`. `None` restores the default, which is the environment variable
            `CAPSNET_ROUTING_BACKEND`, or else `auto`.

    Raises:
        ValueError: If there is no such backend.
    """
    global _backend_name
    _backend_name = None if name is None else _validate_name(name, "the routing backend")


def get_routing_backend() -> str:
    """The name given to `set_routing_backend`, or else `CAPSNET_ROUTING_BACKEND`, or else `auto`.

    Raises:
        ValueError: If the environment variable names no backend.
    """
    name = _backend_name or os.environ.get(BACKEND_VARIABLE) or "auto"
    return _validate_name(name, BACKEND_VARIABLE)


def create_backend(inputs: Tensor, weight: Tensor) -> Backend:
    """The selected backend, or `reference` if that does not support `inputs` and `weight`.

    `inputs` is `[B, I, D]` and `weight` is `[J, T, P, Q]`, as `base.py` describes.
    """
    name = get_routing_backend() if get_kernel_mode() != "off" else "reference"
    if name in ("auto", "numba") and _should_use_numba(inputs, weight, name == "numba"):
        return NumbaBackend(inputs, weight)
    uses_triton = name == "triton" or (name == "auto" and _is_triton_faster(inputs, weight))
    if uses_triton and _can_use_triton(inputs, weight):
        from .triton_backend import TritonBackend

        return TritonBackend(inputs, weight)
    return ReferenceBackend(inputs, weight)


def has_c_compiler() -> bool:
    """Whether Triton would find the C compiler that builds its kernels' launchers."""
    return any(shutil.which(name) for name in (os.environ.get("CC"), "gcc", "clang") if name)


# A constant, because `torch.compile` cannot trace a search of the file system.
_CAN_COMPILE_TRITON = find_spec("triton") is not None and has_c_compiler()


def _is_triton_faster(inputs: Tensor, weight: Tensor) -> bool:
    return (
        _CAN_COMPILE_TRITON
        and weight.is_cuda
        and torch.version.cuda is not None
        and count_products(weight, inputs) >= TRITON_MIN_PRODUCTS
        and torch.cuda.get_device_capability(weight.device) == TRITON_AUTO_CAPABILITY
    )


def _validate_name(name: str, source: str) -> str:
    if name not in BACKEND_NAMES:
        raise ValueError(f"{source} must be one of {', '.join(BACKEND_NAMES)}, not {name!r}")
    return name


def _should_use_numba(inputs: Tensor, weight: Tensor, is_requested: bool) -> bool:
    if not can_use_cpu_kernels(inputs, weight) or weight.dtype != torch.float32:
        return False
    is_training = torch.is_grad_enabled()
    threshold = NUMBA_MIN_TRAINING_PRODUCTS if is_training else NUMBA_MIN_INFERENCE_PRODUCTS
    return is_requested or count_products(weight, inputs) >= threshold


def _can_use_triton(inputs: Tensor, weight: Tensor) -> bool:
    is_interpreted = weight.is_cpu and os.environ.get("TRITON_INTERPRET") == "1"
    return (
        (weight.is_cuda or is_interpreted)
        and inputs.device == weight.device
        and weight.dtype == torch.float32
        and not is_exporting()
        and are_plain_tensors(inputs, weight)
        and weight.shape[3] <= TRITON_MAX_INPUT_DIM
        and get_output_dim(weight, inputs) <= TRITON_MAX_OUTPUT_DIM
    )
