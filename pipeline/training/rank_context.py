"""A rank's resources. Imports torch lazily, so that a rank can set its visible GPUs first."""

import socket
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from pipeline.errors import MachineError

if TYPE_CHECKING:
    import torch


@dataclass(frozen=True)
class RankContext:
    """The CPU threads and the GPU of one rank, and its position in the trial's process group."""

    thread_count: int
    gpu_index: int | None = None  # an index among the visible GPUs; None trains on the CPU
    rank: int = 0
    rank_count: int = 1
    location: str = field(default_factory=socket.gethostname)  # node and GPU, for display
    shares_gpu: bool = False  # if true, other attempts may train in the same process

    def activate_device(self) -> "torch.device":
        """Set the calling thread's CPU thread count and current GPU, and return its device.

        Raises:
            MachineError: PyTorch cannot use the GPU.
        """
        import torch

        torch.set_num_threads(self.thread_count)
        if self.gpu_index is None:
            return torch.device("cpu")
        try:
            torch.cuda.set_device(self.gpu_index)
            torch.zeros(1, device=self.gpu_index).item()
        except Exception as error:  # a build without CUDA, an old driver or a faulty GPU
            raise MachineError(
                f"Rank {self.rank} on {self.location} was assigned GPU {self.gpu_index}, which "
                f"PyTorch cannot use: {str(error).strip().splitlines()[0]}. "
                "Set train.gpus_per_worker=0 to train on the CPU."
            ) from error
        return torch.device("cuda", self.gpu_index)
