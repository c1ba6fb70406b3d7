"""Traces the couplings of one capsule layer during a forward pass of the network around it.

Shapes: B images, T weighted sums, I input capsules, J output capsules.
"""

import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .capsules import Capsules
from .layers.dense import CapsuleLayer


class LayerTrace(NamedTuple):
    """One call of a capsule layer."""

    inputs: Capsules
    couplings: Tensor  # [T, B, J, I], clipped and normalized so that each sum over J is at most 1
    outputs_classes: bool  # whether the layer's output poses are the network's


def trace_layer(layer: CapsuleLayer, run_network: Callable[[], Capsules]) -> LayerTrace | None:
    """Return the last call of `layer` during `run_network()`, which returns the class capsules.

    Returns None if the layer is not called, or if its routing takes no weighted sum.
    """
    signature = inspect.signature(layer.forward)
    if "trace" not in signature.parameters:  # a subclass may have other parameters
        return None
    last_call: dict[str, Any] = {}
    traces: list[list[Tensor]] = []

    def pass_trace(_: Any, args: Any, kwargs: Any) -> tuple[Any, Any]:
        bound = signature.bind(*args, **kwargs)
        if bound.arguments.get("trace") is None:
            bound.arguments["trace"] = []
        if bound.arguments.get("routing") is None:  # otherwise each call is one iteration
            traces.clear()
        traces.append(bound.arguments["trace"])
        last_call["inputs"] = bound.args[0]
        return bound.args, bound.kwargs

    with (
        layer.register_forward_pre_hook(pass_trace, with_kwargs=True),
        layer.register_forward_hook(lambda _, __, outputs: last_call.update(outputs=outputs)),
    ):
        classes = run_network()
    if not any(traces):
        return None
    couplings = torch.stack([item for trace in traces for item in trace]).float().relu()
    return LayerTrace(
        _to_capsules(last_call["inputs"]),
        couplings / couplings.sum(2, keepdim=True).clamp_min(1),
        _to_capsules(last_call["outputs"]).pose.equal(classes.pose),
    )


def _to_capsules(values: Tensor | Capsules) -> Capsules:
    """Wrap poses [B, I, D] or [B, rows, columns, types, D], and pass `Capsules` through."""
    if not isinstance(values, Tensor):
        return values
    grid = (values.shape[1], values.shape[2]) if values.ndim == 5 else None
    return Capsules(values.flatten(1, -2), grid=grid)
