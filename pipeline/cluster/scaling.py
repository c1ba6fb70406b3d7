"""Whether a batch is large enough for several workers to be faster than one.

Workers divide only the part of a step that grows with the batch, which is estimated from the
activations. Each repeats the rest, and the gradient exchange is added.
"""

import math
from typing import TYPE_CHECKING

from pipeline.config.schema import Train

if TYPE_CHECKING:
    from capsnet.sizes import NetworkSize

# The activation bytes at which the two parts are about equal. A GPU's fixed part is the latency of
# its kernels. A CPU's is the passes over the weights.
GPU_ACTIVATION_BYTES = 256e6
CPU_ACTIVATION_BYTES_PER_PARAMETER = 16


def describe_small_batch(train: Train, size: "NetworkSize", on_gpu: bool) -> str | None:
    """Return a note for the plan if `train.batch_size` is too small for `train.workers`, or None.

    `size` is the model's measured size, and `on_gpu` selects the threshold.
    """
    cpu_bytes = CPU_ACTIVATION_BYTES_PER_PARAMETER * size.parameter_count
    threshold = GPU_ACTIVATION_BYTES if on_gpu else cpu_bytes
    min_image_count = math.ceil(threshold / max(size.activation_bytes, 1))
    if train.workers == 1 or train.batch_size >= min_image_count * train.workers:
        return None
    return (
        f"train.batch_size={train.batch_size} is too small to gain much from "
        f"train.workers={train.workers}: this model needs an estimated {min_image_count:,} images "
        f"for each {'GPU' if on_gpu else 'worker'}. Use fewer workers and more trials at once"
    )
