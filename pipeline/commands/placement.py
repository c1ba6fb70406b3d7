"""Select the local GPUs that a run uses, according to `train.device`."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

from capsnet.serving.devices import describe_skipped_gpus, find_usable_gpus
from pipeline.cluster.resources import NodeGroup, detect_local_node_groups
from pipeline.commands.child_process import open_child_process
from pipeline.config.devices import convert_device_errors
from pipeline.config.schema import Train
from pipeline.console import print_notice_once, show_spinner
from pipeline.environment import override_environment


def get_driver_device(train: Train) -> str:
    """Return the device name for features, figures and registration.

    `cuda` becomes `auto`, since the head of a GPU cluster may have no GPU.
    """
    if train.gpus_per_worker == 0:
        return "cpu"
    return "auto" if train.device == "cuda" else train.device


def select_local_gpus(train: Train, in_driver: bool) -> tuple[NodeGroup, list[int] | None]:
    """Return this machine with the GPUs to train on, and their indices if others are excluded.

    `in_driver` means that the driver trains on one GPU itself, and so may hold a CUDA context.

    Raises:
        InputError: `train.device` requires a GPU that is missing or unusable.
    """
    (machine,) = detect_local_node_groups()
    is_automatic = train.has_automatic_gpus and machine.gpu_count > 0
    if not (train.device.startswith("cuda") or is_automatic):
        return machine, None
    with (
        show_spinner("Checking the GPUs"),
        convert_device_errors(),
        open_child_process() as call_in_child,
    ):
        if in_driver or not machine.gpu_count:
            indices, problems = find_usable_gpus(train.device, max_count=1)
        else:
            indices, problems = call_in_child(find_usable_gpus, train.device)
    if problems:
        print_notice_once(describe_skipped_gpus(indices, problems))
    if not problems and not train.device.startswith("cuda:"):
        return machine, None
    return replace(machine, gpu_count=len(indices)), indices or None


@contextmanager
def restrict_visible_gpus(indices: Sequence[int] | None) -> Iterator[None]:
    """Restrict processes started in the block to `indices` of the visible GPUs, unless None."""
    if indices is None:
        yield
        return
    import torch

    torch.cuda.is_available()  # fixes this process's numbering, without creating a context
    variable = "HIP_VISIBLE_DEVICES" if torch.version.hip else "CUDA_VISIBLE_DEVICES"
    visible_ids = os.environ[variable].split(",") if variable in os.environ else None
    gpu_ids = [visible_ids[index] if visible_ids else str(index) for index in indices]
    with override_environment(**{variable: ",".join(gpu_ids)}):
        yield
