"""Collects the losses and metrics that routings report through `Votes` in a forward pass.

The active recorder is thread-local, so it reaches every `Votes` without passing through the layers
between, and `torch.compile` traces it, which it cannot do with a context variable.

Shapes: B images, P windows per image.
"""

import threading
from typing import Any

import torch
from torch import Tensor

from .builtin_parts import BUILTIN_PARTS
from .parts import USER_PARTS

# The names that are logged under train/ or val/, besides those of the metric parts.
RESERVED_NAMES = (
    *("loss", "margin_loss", "reconstruction_loss"),
    *("accuracy", "balanced_accuracy", "label_accuracy", "coupling_entropy"),
    *("learning_rate", "seconds", "images_per_second"),
)
RESERVED_PREFIX = "best_"  # of a metric's value in the best epoch


class _ThreadState(threading.local):
    def __init__(self) -> None:
        self.recorder: RoutingRecorder | None = None


_thread_state = _ThreadState()


def get_active_recorder() -> "RoutingRecorder | None":
    """Return the recorder of the innermost `with` block of this thread, if there is one."""
    return _thread_state.recorder


class RoutingRecorder:
    """A context manager that records this thread's `Votes.add_loss` and `Votes.log_metric` calls.

    Args:
        batch_size: B. The B * P rows of a convolutional layer are averaged over each image's P.

    Attributes:
        losses: Each loss [B] by name, summed over the calls, with gradients.
    """

    def __init__(self, batch_size: int) -> None:
        self.batch_size = batch_size
        self.losses: dict[str, Tensor] = {}
        self._metric_values: dict[str, list[Tensor]] = {}
        self._outer_recorder: RoutingRecorder | None = None

    def __enter__(self) -> "RoutingRecorder":
        self._outer_recorder = _thread_state.recorder
        _thread_state.recorder = self
        return self

    def __exit__(self, *_: Any) -> None:
        _thread_state.recorder = self._outer_recorder

    @property
    def metrics(self) -> dict[str, Tensor]:
        """Each metric [B] by name, averaged over the calls, without gradients."""
        return {name: torch.stack(values).mean(0) for name, values in self._metric_values.items()}

    def add_loss(self, name: str, value: Tensor, row_count: int) -> None:
        """Add `value` [`row_count`] to the loss `name`."""
        _check_name(name, self._metric_values)
        value = self._reduce_to_images(name, value, row_count)
        self.losses[name] = self.losses[name] + value if name in self.losses else value

    def log_metric(self, name: str, value: Tensor, row_count: int) -> None:
        """Include `value` [`row_count`] in the metric `name`."""
        _check_name(name, self.losses)
        value = self._reduce_to_images(name, value, row_count)
        self._metric_values.setdefault(name, []).append(value.detach())

    def _reduce_to_images(self, name: str, value: Tensor, row_count: int) -> Tensor:
        """Map `value` [B * P] to [B], in at least fp32."""
        if not isinstance(value, Tensor) or value.shape != (row_count,):
            actual = list(value.shape) if isinstance(value, Tensor) else type(value).__name__
            raise ValueError(
                f"the value of {name!r} must be a tensor [B], here [{row_count}], not {actual}. "
                "Reduce the other axes, or expand a scalar with value.expand(len(votes.inputs))"
            )
        if row_count % self.batch_size:
            raise ValueError(
                f"the value of {name!r} has {row_count} rows, which is not a multiple of the "
                f"recorder's batch_size={self.batch_size}"
            )
        dtype = torch.promote_types(value.dtype, torch.float32)
        return value.to(dtype).reshape(self.batch_size, -1).mean(1)


def _check_name(name: str, other_kind: dict[str, Any]) -> None:
    """Raise ValueError if `name` is malformed, is reserved, or is a key of `other_kind`."""
    if not (isinstance(name, str) and name.isidentifier()):
        raise ValueError(
            "the name of a routing's loss or metric must be an identifier, such as "
            f"'entropy_loss', not {name!r}"
        )
    is_metric_part = ("metric", name) in BUILTIN_PARTS or ("metric", name) in USER_PARTS
    if is_metric_part or name in RESERVED_NAMES or name.startswith(RESERVED_PREFIX):
        raise ValueError(
            f"the name {name!r} is reserved for a built-in metric or a metric part; "
            "give the routing's loss or metric another name"
        )
    if name in other_kind:
        raise ValueError(f"add_loss and log_metric cannot share the name {name!r}")
