"""Shared by the fast paths: their preconditions, CPU matrix products, a buffer pool, a fallback."""

import ctypes
import math
import threading
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from functools import cache, lru_cache, wraps
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

CPU_CAPABILITY = torch.backends.cpu.get_cpu_capability()
# PyTorch dispatches fp32 products to MKL. On AMD, MKL leaves AVX-512 unused, and a second thread
# slows its products of narrow matrices. oneDNN has neither problem.
HAS_ONEDNN = (
    CPU_CAPABILITY in ("AVX2", "AVX512")
    and torch.backends.mkldnn.is_available()
    and hasattr(torch.ops.mkldnn, "_linear_pointwise")
)
IS_COMPUTE_BOUND = CPU_CAPABILITY == "AVX2"  # fewer products are worth more passes through memory
MIN_ONEDNN_PRODUCTS = 2_000_000  # below this, its overhead of 10 µs per call outweighs the gain
MIN_POOLED_BYTES = 1 << 20
_PRECISION_FLAG_LOCK = threading.Lock()


def can_use_cpu_kernels(*tensors: Tensor) -> bool:
    """Whether `tensors` are on the CPU and pass `are_plain_tensors`, outside `torch.compile`."""
    return (
        not torch.compiler.is_compiling()
        and all(tensor.is_cpu for tensor in tensors)
        and are_plain_tensors(*tensors)
    )


def are_plain_tensors(*tensors: Tensor) -> bool:
    """Whether `tensors` are non-empty, of no subclass and without forward-mode tangents.

    False under `torch.jit.trace` and the transforms of `torch.func`.
    """
    return (
        not torch.jit.is_tracing()
        and not torch._C._are_functorch_transforms_active()
        and all(
            type(tensor) in (Tensor, torch.nn.Parameter)
            and tensor.numel() > 0
            and forward_ad.unpack_dual(tensor).tangent is None
            for tensor in tensors
        )
    )


def is_exporting() -> bool:
    """Whether `torch.export` runs in its default, non-strict mode.

    In torch 2.11, `torch.compiler.is_exporting()` is true under `torch.compile` too.
    """
    return torch.compiler.is_exporting() and not torch.compiler.is_dynamo_compiling()


def has_hooks(layer: torch.nn.Module) -> bool:
    """Whether `layer` has a forward or backward hook, which a fused kernel would skip."""
    forward_hooks = layer._forward_hooks or layer._forward_pre_hooks
    backward_hooks = layer._backward_hooks or layer._backward_pre_hooks
    return bool(forward_hooks or backward_hooks)


def get_compute_dtype(weight: Tensor) -> torch.dtype:
    """The dtype of a product with `weight` under the current CPU autocast state."""
    if weight.dtype != torch.float64 and torch.is_autocast_enabled("cpu"):
        return torch.get_autocast_dtype("cpu")
    return weight.dtype


def run_without_autocast(function: Callable[..., Any]) -> Callable[..., Any]:
    """Decorate `function`, which casts its own operands, to run with CPU autocast disabled.

    `torch.autocast` as a decorator is not thread-safe.
    """

    @wraps(function)
    def wrapper(*args: Any) -> Any:
        with torch.autocast("cpu", enabled=False):
            return function(*args)

    return wrapper


def split_evenly(length: int, max_size: int) -> list[slice]:
    """Split `length` items into the fewest slices of nearly equal size, up to `max_size` each."""
    count = math.ceil(length / max_size)
    return [slice(length * n // count, length * (n + 1) // count) for n in range(count)]


def to_contiguous(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """`tensor` in `dtype` and contiguous, with at most one copy."""
    return tensor.to(dtype, memory_format=torch.contiguous_format).contiguous()


def allocate_pooled_like(weight: Tensor) -> Tensor:
    """`torch.empty_like(weight)` that reuses the buffer of an earlier large gradient.

    Otherwise malloc returns the gradients to the system at each `zero_grad`, and the page faults
    take a tenth of a step. A buffer returns to the pool when its last view is freed.
    """
    if weight.nbytes < MIN_POOLED_BYTES:
        return torch.empty_like(weight)
    pool = get_buffer_pool(weight.nbytes)
    try:
        buffer = pool.pop()
    except IndexError:
        buffer = weight.new_empty(weight.nbytes, dtype=torch.uint8)
    handle = (ctypes.c_byte * len(buffer)).from_address(buffer.data_ptr())
    weakref.finalize(handle, pool.append, buffer)
    strides = torch.empty_like(weight, device="meta").stride()
    return torch.frombuffer(handle, dtype=weight.dtype).as_strided(weight.shape, strides)


@lru_cache(maxsize=4)
def get_buffer_pool(size_bytes: int) -> deque[Tensor]:
    """At most one idle buffer of `size_bytes`. `get_buffer_pool.cache_clear()` frees all pools."""
    return deque(maxlen=1)


def _should_use_onednn(a: Tensor, column_count: int) -> bool:
    return (
        HAS_ONEDNN
        and a.dtype == torch.float32
        and a.numel() * column_count >= MIN_ONEDNN_PRODUCTS
        and bool(torch.backends.mkldnn.enabled)
    )


def matmul(a: Tensor, b: Tensor) -> Tensor:
    """`a @ b` for two matrices, through oneDNN where that is faster. Not differentiable."""
    if _should_use_onednn(a, b.shape[1]) and (b.is_contiguous() or b.T.is_contiguous()):
        product: Tensor = torch.ops.mkldnn._linear_pointwise(a, b.T, None, "none", [], "")
        return product
    return a @ b


def bmm(a: Tensor, b: Tensor) -> Tensor:
    """`a @ b` for batches of matrices, through oneDNN where that is faster."""
    if CPU_CAPABILITY == "AVX512" and _should_use_onednn(a, b.shape[2]) and _is_bf16_mode_exact():
        return _run_bmm_in_bf16_mode(a, b)
    return a.bmm(b)


def _run_bmm_in_bf16_mode(a: Tensor, b: Tensor) -> Tensor:
    """PyTorch dispatches a batched fp32 product to oneDNN only if rounding to bf16 is allowed."""
    flags: Any = torch.backends.mkldnn.matmul  # type: ignore[attr-defined]
    with _PRECISION_FLAG_LOCK:
        original_precision = flags.fp32_precision
        flags.fp32_precision = "bf16"
        try:
            return a.bmm(b)
        finally:
            flags.fp32_precision = original_precision


@cache
def _is_bf16_mode_exact() -> bool:
    """oneDNN rounds to bf16 only with AMX. Without it, the flag changes no result in any thread."""
    if torch.cpu.get_capabilities().get("amx_bf16", True):
        return False
    ones = torch.ones(4, 128, 128, dtype=torch.float32, device="cpu")
    return bool((_run_bmm_in_bf16_mode(ones + 2**-12, ones) == 128 + 2**-5).all())


def compute_differentiable_gradients(
    ctx: Any, output: Tensor, inputs: Sequence[Tensor], grad: Tensor
) -> Any:
    """A custom function's backward pass through autograd, for `create_graph=True`.

    Args:
        ctx: The custom function's context.
        output: Its result, recomputed from `inputs` with differentiable operations.
        inputs: Its leading arguments.
        grad: The gradient of `output`.

    Returns:
        One entry for each argument: None if it needs no gradient or is not among `inputs`.
    """
    needs_grad = ctx.needs_input_grad
    targets = [tensor for tensor, is_needed in zip(inputs, needs_grad, strict=False) if is_needed]
    gradients = iter(torch.autograd.grad(output, targets, grad.to(output.dtype), create_graph=True))
    return tuple(next(gradients, None) if is_needed else None for is_needed in needs_grad)
