"""Selects Lightning's strategy, precision and execution mode for the ranks' hardware."""

from typing import Any, TypeVar

import torch
from pytorch_lightning import Trainer
from pytorch_lightning.accelerators import CUDAAccelerator
from pytorch_lightning.plugins.environments import LightningEnvironment
from pytorch_lightning.strategies import DDPStrategy, SingleDeviceStrategy, Strategy

from capsnet.kernels.backends.selection import has_c_compiler
from pipeline.training.precision import has_bf16
from pipeline.training.rank_context import RankContext

T = TypeVar("T")

MIN_COMPILED_STEPS = 75_000  # compiling takes 30 s and saves 0.4 ms per replayed step


class _ExternalProcessGroup(LightningEnvironment):
    """Uses an existing process group. Lightning sees each rank as a node with one device."""

    def __init__(self, context: RankContext) -> None:
        super().__init__()
        self.context = context

    @property
    def creates_processes_externally(self) -> bool:
        return True

    def local_rank(self) -> int:
        return 0

    def node_rank(self) -> int:
        return self.context.rank


class _SharedCUDAAccelerator(CUDAAccelerator):
    """Skips the base class's setup and teardown.

    They free all cuBLAS workspaces, which the CUDA graphs of other attempts still write to.
    """

    def setup(self, trainer: Trainer) -> None:
        pass

    def teardown(self) -> None:
        pass


class _UnwrappedDDPStrategy(DDPStrategy):
    """Skips the DDP wrapper, because the module reduces its gradients inside its CUDA graph."""

    @property
    def launcher(self) -> None:
        """None: the ranks already run, and Lightning's launcher would change their thread count."""
        return None

    def configure_ddp(self) -> None:
        pass


def build_trainer_arguments(context: RankContext, device: torch.device) -> dict[str, Any]:
    """Return the `Trainer` arguments for `context` and `device`, ignoring Slurm and torchrun."""
    strategy: Strategy = SingleDeviceStrategy(device)
    if context.rank_count > 1:
        strategy = _UnwrappedDDPStrategy()
    return {
        "accelerator": "cpu" if device.type == "cpu" else _SharedCUDAAccelerator(),
        "devices": 1 if device.type == "cpu" else [device.index],
        "num_nodes": context.rank_count,
        "strategy": strategy,
        "plugins": [_ExternalProcessGroup(context)],
    }


def uses_overlap(context: RankContext) -> bool:
    """Return whether the rank of `context` queues steps ahead and overlaps its host work."""
    return context.gpu_index is not None


def should_compile(step_count: int) -> bool:
    """Return whether `step_count` GPU steps amortize compiling, and Triton has a C compiler."""
    return has_c_compiler() and step_count >= MIN_COMPILED_STEPS


def all_gather_values(value: T, rank_count: int) -> list[T]:
    """Return every rank's `value`, in rank order. All `rank_count` ranks must call this."""
    values = [value] * rank_count
    if rank_count > 1:
        torch.distributed.all_gather_object(values, value)
    return values


def gather_hardware_info(
    context: RankContext, device: torch.device, precision: str
) -> dict[str, str]:
    """Return this rank's device and thread count, all ranks' locations and their shared precision.

    All ranks must call this. A `precision` of `auto` becomes bf16 only if every rank supports it.
    """
    rank_infos = all_gather_values((context.location, has_bf16(device)), context.rank_count)
    if precision == "auto":
        precision = "bf16" if all(supports_bf16 for _, supports_bf16 in rank_infos) else "fp32"
    return {
        "device": torch.cuda.get_device_name(device) if device.type == "cuda" else "cpu",
        "precision": precision,
        "threads": str(context.thread_count),
        "ranks": ", ".join(location for location, _ in rank_infos),
    }
