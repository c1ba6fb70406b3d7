"""Measures a network's size by building and running it on the meta device."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.utils.flop_counter import FlopCounterMode

from .network import CapsNet
from .recording import RoutingRecorder

T = TypeVar("T")

BATCH_SIZES = 2, 3  # the difference between these two batches is the cost of one image


class NetworkSize(NamedTuple):
    """A network's parameter count, and its memory and compute costs per image."""

    parameter_count: int
    activation_bytes: int  # saved for one image's backward pass, in fp32
    flops: int  # of one image's forward pass in plain operations, without the decoder


def measure_network(
    image_shape: tuple[int, int, int], classes: int, **settings: Any
) -> NetworkSize:
    """Return the size of `CapsNet(image_shape, classes, **settings)`."""
    return _run_on_meta_device(lambda: _measure_costs(CapsNet(image_shape, classes, **settings)))


def record_validation_pass(
    image_shape: tuple[int, int, int], classes: int, **settings: Any
) -> RoutingRecorder:
    """Return a recorder with the names that the routings of that network report in eval mode."""

    def record_pass() -> RoutingRecorder:
        net = CapsNet(image_shape, classes, **settings).eval()
        with RoutingRecorder(BATCH_SIZES[0]) as recorder:
            net(torch.rand(recorder.batch_size, *image_shape))
        return recorder

    return _run_on_meta_device(record_pass)


def _run_on_meta_device(function: Callable[[], T]) -> T:
    try:
        with torch.device("meta"):
            return function()
    # A plug-in may read tensor values, which meta tensors lack.
    except (RuntimeError, NotImplementedError):
        return function()


def _measure_costs(net: CapsNet) -> NetworkSize:
    saved_bytes: list[int] = []
    flops = []

    def count_saved_bytes(tensor: Tensor) -> Tensor:
        saved_bytes[-1] += tensor.nbytes
        return tensor

    for batch_size in BATCH_SIZES:
        saved_bytes.append(0)
        with torch.autograd.graph.saved_tensors_hooks(count_saved_bytes, lambda tensor: tensor):
            with FlopCounterMode(display=False) as counter:
                output = net(torch.rand(batch_size, *net.image_shape))
            if net.decoder is not None:
                net.reconstruct(output.capsules, output.lengths.argmax(1))
        flops.append(counter.get_total_flops())
    parameter_count = sum(weight.numel() for weight in net.parameters())
    return NetworkSize(parameter_count, saved_bytes[1] - saved_bytes[0], flops[1] - flops[0])
