"""Device names, and the selection of a usable GPU. Checking a name imports no torch."""

import os
import re
from collections.abc import Callable
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import torch

DEVICE_VARIABLE = "CAPSNET_DEVICE"
DEVICE_KEY = "default_device"  # checkpoint key; "cpu" if the run forced the CPU
MIN_FREE_BYTES = 2**30  # `auto` skips a GPU with less free memory


class DeviceError(RuntimeError):
    """A device name is invalid, or the device cannot be used."""


def check_device_name(name: str, source: str) -> str:
    """Return `name` if it is valid. `source` names its origin in the DeviceError."""
    if not re.fullmatch(r"auto|cpu|cuda(:(0|[1-9][0-9]*))?", name):
        raise DeviceError(f"{source} must be auto, cpu, cuda or cuda:N, not {name!r}.")
    return name


def get_requested_device(name: str | None = None) -> str | None:
    """Return `name`, or else the value of CAPSNET_DEVICE, or else None."""
    if name is not None:
        return check_device_name(str(name), "The device")
    value = os.environ.get(DEVICE_VARIABLE)
    return check_device_name(value, DEVICE_VARIABLE) if value else None


def measure_free_memory(index: int) -> int:
    """Run a kernel on GPU `index`, and return its free bytes. This creates a CUDA context."""
    import torch

    torch.ones(1, device=torch.device("cuda", index)).add(1).item()
    return torch.cuda.mem_get_info(index)[0]


def find_usable_gpus(name: str, max_count: int | None = None) -> tuple[list[int], list[str]]:
    """Return the indices of the working GPUs that `name` allows, and why others were skipped.

    Raises:
        DeviceError: `name` is `cuda` or `cuda:N`, and no such GPU works.
    """
    import torch

    gpu_count = torch.cuda.device_count()
    requested_index = name.partition(":")[2]
    indices: list[int] = []
    problems: list[str] = []
    for index in range(gpu_count):
        if len(indices) == max_count or requested_index not in ("", str(index)):
            continue
        try:
            free_bytes = measure_free_memory(index)
        except Exception as error:  # an unsupported architecture, an old driver, no free memory
            cause = str(error).strip().partition("\n")[0].removesuffix(".")
            problems.append(f"cuda:{index} failed ({cause})")
            continue
        if name == "auto" and free_bytes < MIN_FREE_BYTES:
            problems.append(f"cuda:{index} has only {free_bytes >> 20} MiB free")
        else:
            indices.append(index)
    if name != "auto" and not indices:
        cause = "; ".join(problems) or f"PyTorch finds {gpu_count} GPU(s)"
        raise DeviceError(f"Cannot use the device {name}: {cause}. Set the device to cpu or auto.")
    return indices, problems


def describe_skipped_gpus(indices: list[int], problems: list[str]) -> str:
    """Return a warning for the result of `find_usable_gpus`."""
    device_names = ", ".join(f"cuda:{index}" for index in indices) or "the CPU"
    return f"Using {device_names}, because {'; '.join(problems)}."


def select_device(name: str, warn: Callable[[str], object]) -> "torch.device":
    """Return the first usable GPU that `name` allows, or the CPU for `cpu` or `auto` without one.

    `warn` gets a message if a GPU is skipped. Raises DeviceError as `find_usable_gpus` does.
    """
    import torch

    indices, problems = ([], []) if name == "cpu" else find_usable_gpus(name, max_count=1)
    if problems:
        warn(describe_skipped_gpus(indices, problems))
    return torch.device("cuda", indices[0]) if indices else torch.device("cpu")
