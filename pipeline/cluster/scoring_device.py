"""The device that scores models. On a cluster it is the workers', and the driver uses its CPU."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from capsnet.serving.devices import DEVICE_KEY
from pipeline.cluster.session import get_cluster_address
from pipeline.config.devices import override_device, resolve_device_name
from pipeline.errors import InputError

_worker_device: ContextVar[str | None] = ContextVar("worker_device", default=None)


@contextmanager
def use_scoring_device(name: str | None) -> Iterator[None]:
    """Score the models that the block loads on the device `name`, or else on CAPSNET_DEVICE.

    Raises:
        InputError: The name is invalid, or is cuda:N on a cluster.
    """
    name = resolve_device_name(name)
    is_cluster = bool(get_cluster_address())
    if is_cluster and name:
        check_cluster_device(name)
    token = _worker_device.set(name)
    try:
        with override_device("cpu" if is_cluster else name):
            yield
    finally:
        _worker_device.reset(token)


def get_scoring_device(checkpoint: Mapping[str, Any]) -> str:
    """Return the name that `use_scoring_device` has set, or else the default of `checkpoint`."""
    return _worker_device.get() or str(checkpoint.get(DEVICE_KEY, "auto"))


def check_cluster_device(name: str) -> None:
    """Raise InputError if `name` is cuda:N, which has no meaning on a Ray cluster."""
    if name.startswith("cuda:"):
        raise InputError(
            f"The device {name} is a GPU of this machine, but the cluster at RAY_ADDRESS assigns "
            "the GPUs. Set the device to cuda."
        )
