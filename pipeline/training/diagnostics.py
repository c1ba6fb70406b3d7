"""Per-epoch diagnostics: reconstructions, the routing's coupling entropy and system metrics."""

from contextlib import suppress

import psutil
import torch

from capsnet.labels import predict_labels, reconstruct_objects
from capsnet.network import CapsNet

BYTES_PER_MEGABYTE = 1e6


@torch.no_grad()
def reconstruct_images(
    net: CapsNet, images: torch.Tensor, labels_per_image: int | None, object_count: int
) -> torch.Tensor:
    """Decode the predicted classes of `images` [B, C, H, W] to [B, object_count, C, H, W]."""
    output = net(images)
    class_mask = predict_labels(output.lengths, labels_per_image)
    return reconstruct_objects(net, output.capsules, class_mask, object_count)


def compute_coupling_entropy(
    net: CapsNet, images: torch.Tensor, chunk_size: int
) -> dict[str, float]:
    """Return `val/coupling_entropy`, or an empty dict if `net` has no coupling coefficients.

    It is the mean entropy, in nats, of each input's final couplings in the first capsule layer:
    ln J for uniform couplings to J outputs. `images` are processed in chunks of `chunk_size`,
    because this materializes a coefficient for every vote, which routing itself avoids.
    """
    entropy_sum = 0.0
    for chunk in images.split(chunk_size):
        couplings = net.compute_couplings(chunk)
        if couplings is None:
            return {}
        entropy_sum += torch.special.entr(couplings[-1]).sum(1).mean().item() * len(chunk)
    return {"val/coupling_entropy": entropy_sum / len(images)}


class SystemMonitor:
    """Measures the resource usage of one `rank` and its `device`."""

    def __init__(self, rank: int, device: torch.device) -> None:
        self.prefix = f"system/rank_{rank}_"
        self.device = device
        self.process = psutil.Process()
        self.process.cpu_percent()  # starts the first measurement interval
        if device.type == "cuda":
            torch.cuda.reset_peak_memory_stats(device)

    def read_metrics(self) -> dict[str, float]:
        """Return the usage under MLflow's system metric names; CPU use is since the last call."""
        metrics = {
            "cpu_utilization_percentage": self.process.cpu_percent(),
            "memory_usage_megabytes": self.process.memory_info().rss / BYTES_PER_MEGABYTE,
        }
        if self.device.type == "cuda":
            peak_bytes = torch.cuda.max_memory_allocated(self.device)
            metrics["gpu_memory_usage_megabytes"] = peak_bytes / BYTES_PER_MEGABYTE
            with suppress(Exception):  # not every machine with a GPU has NVML
                metrics["gpu_utilization_percentage"] = torch.cuda.utilization(self.device)
        return {self.prefix + name: value for name, value in metrics.items()}
