"""`train.device`, `--device` and CAPSNET_DEVICE in the pipeline's settings and errors."""

from collections.abc import Iterator
from contextlib import contextmanager

from capsnet.serving.devices import DEVICE_VARIABLE, DeviceError, get_requested_device
from pipeline.environment import override_environment
from pipeline.errors import InputError

DEVICE_SETTING = "train.device"
GPUS_SETTING = "train.gpus_per_worker"


@contextmanager
def convert_device_errors() -> Iterator[None]:
    """Re-raise a DeviceError in the block as an InputError."""
    try:
        yield
    except DeviceError as error:
        raise InputError(str(error)) from None


def resolve_device_name(name: str | None = None) -> str | None:
    """Return `name`, or else the value of CAPSNET_DEVICE. Raise InputError if it is invalid."""
    with convert_device_errors():
        return get_requested_device(name)


@contextmanager
def override_device(name: str | None) -> Iterator[None]:
    """Load each model in the block on the device `name`, those that MLflow loads too."""
    with override_environment(**{DEVICE_VARIABLE: resolve_device_name(name) or ""}):
        yield
