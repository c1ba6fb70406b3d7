"""A training step as one CUDA graph. Launching its kernels one by one leaves a GPU mostly idle."""

import gc
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor
from torch.optim import Optimizer

T = TypeVar("T")

WARM_UP_STEPS = 2  # for torch.compile, cuDNN's choice of kernels and the optimizer's state


class CudaGraphStep(Generic[T]):
    """Captures `step`, which ends in `optimizer.step()`, and replays it for each later batch.

    Only the batch and the learning rate can change, and each replay overwrites the last result.
    A batch whose shape differs from the first one's, such as an epoch's last, runs eagerly.
    """

    def __init__(self, step: Callable[[Sequence[Any]], T], optimizer: Optimizer) -> None:
        self.step = step
        self.param_groups = optimizer.param_groups
        # cuBLAS has a workspace for each stream, so graphs that run concurrently must each be
        # captured on the stream that replays them. The default stream cannot capture.
        self.stream = torch.cuda.current_stream()
        if self.stream == torch.cuda.default_stream():
            self.stream = torch.cuda.Stream()
        self.graph = torch.cuda.CUDAGraph()
        self.step_count = 0
        self.static_batch: list[Tensor | None] = []  # the graph's input tensors
        self.learning_rates = [torch.zeros((), device="cuda") for _ in self.param_groups]

    def __call__(self, batch: Sequence[Tensor | None]) -> T:
        """Run one step on `batch`, and return the result of `step`."""
        if not self.static_batch:
            self.static_batch = [None if tensor is None else tensor.clone() for tensor in batch]
        copies = []
        for static, tensor in zip(self.static_batch, batch, strict=True):
            if static is None:
                continue
            if tensor is None or tensor.shape != static.shape:
                return self.run_eagerly(batch)
            copies.append((static, tensor))
        for static, tensor in copies:
            static.copy_(tensor)
        self._copy_learning_rates()
        self.step_count += 1
        if self.step_count <= WARM_UP_STEPS:
            return self._run_on_stream(self.static_batch)
        if self.step_count == WARM_UP_STEPS + 1:
            self._capture_graph()
        self.graph.replay()
        return self.result

    def run_eagerly(self, batch: Sequence[Tensor | None]) -> T:
        """Run one step on `batch` without the CUDA graph and without `torch.compile`."""
        self._copy_learning_rates()
        with torch.compiler.set_stance("force_eager"):
            return self._run_on_stream(batch)

    def _copy_learning_rates(self) -> None:
        for rate, group in zip(self.learning_rates, self.param_groups, strict=True):
            rate.fill_(group["lr"])

    def _run_on_stream(self, batch: Sequence[Tensor | None]) -> T:
        """Call `step` on the graph's stream, because autograd and cuBLAS keep state per stream."""
        self.stream.wait_stream(torch.cuda.current_stream())
        with self._use_device_learning_rates(), torch.cuda.stream(self.stream):
            result = self.step(batch)
        torch.cuda.current_stream().wait_stream(self.stream)
        return result

    def _capture_graph(self) -> None:
        gc.collect()  # freeing an earlier graph during the capture would invalidate it
        capture = torch.cuda.graph(
            self.graph, stream=self.stream, capture_error_mode="thread_local"
        )
        with self._use_device_learning_rates(capturable=True), capture:
            self.result = self.step(self.static_batch)

    @contextmanager
    def _use_device_learning_rates(self, **options: Any) -> Iterator[None]:
        """Make the optimizer read its learning rates from GPU tensors, and set `options`.

        Eager steps do so too, so that the warm-up after a resume rounds as a replay does.
        The optimizer's settings are restored, so that a checkpoint resumes on any device.
        """
        original = [dict(group) for group in self.param_groups]
        for rate, group in zip(self.learning_rates, self.param_groups, strict=True):
            group.update(lr=rate, **options)
        try:
            yield
        finally:
            for settings, group in zip(original, self.param_groups, strict=True):
                group.update(settings)
