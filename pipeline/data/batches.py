"""Batches that are gathered and augmented on the training device, independent of the world size.

N is the number of examples in an epoch, and K the number of images per example: 2 if pairs are
overlaid, and otherwise 1.
"""

import math
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from capsnet.objective import Batch
from pipeline.config.schema import Augment
from pipeline.data.augment import (
    apply_crop_and_jitter,
    draw_cutouts,
    draw_fractions,
    draw_patches,
    draw_warps,
    erase_patches,
    shift_within_margins,
    warp_images,
)
from pipeline.data.dataset import Dataset
from pipeline.data.overlay import draw_pairs, overlay_pairs
from pipeline.data.seeding import derive_seed, use_seed

GPU_BLOCK_VALUES = 1 << 22  # input values gathered at once, since kernel launches dominate on a GPU
MAX_GPU_BYTES = 2**32  # larger inputs stay memory-mapped, and each batch is copied to the GPU


class EpochDraws(NamedTuple):
    """The order and the random parameters of one epoch. None disables a transform."""

    rows: Tensor  # [N, K], snapshot rows
    offsets: Tensor | None  # [N, K, 2], of overlaid images
    warps: Tensor | None  # [N, K, 2, 3]
    patches: Tensor | None  # [N, K, 5]
    seeds: Tensor | None  # [N, K], of the crops and the colour jitter; on the CPU
    margin_shifts: Tensor | None  # [N, K, 2]
    cutouts: Tensor | None  # [N, K, 5]


class DeviceData:
    """A dataset's inputs and labels as tensors for `device`. On the CPU they are not copied.

    Cached `features`, one array per view, replace the pixels. Epochs cycle through the views.

    Attributes:
        shape: The channels, height and width of one input.
        block_size: The minimum number of examples that are gathered at once.
    """

    def __init__(
        self, dataset: Dataset, device: torch.device, features: Sequence[np.ndarray] = ()
    ) -> None:
        self.dataset = dataset
        self.device = device
        self.has_pixels = not features
        arrays = features or [dataset.snapshot.images]
        input_bytes = sum(array.nbytes for array in arrays)
        storage_device = device if input_bytes <= MAX_GPU_BYTES else "cpu"
        # torch warns about read-only arrays, but these are never written.
        with warnings.catch_warnings(action="ignore"):
            self.views = [torch.from_numpy(array).to(storage_device) for array in arrays]
            self.labels = torch.from_numpy(dataset.snapshot.labels).to(device)
        self.shape = arrays[0].shape[1:] if features else dataset.image_shape
        self.block_size = GPU_BLOCK_VALUES // math.prod(self.shape) if device.type == "cuda" else 0

    def gather_batch(
        self,
        draws: EpochDraws,
        selection: slice | Tensor,
        augment: Augment | None = None,
        epoch: int = 0,
    ) -> Batch:
        """Return the examples at the indices `selection` of `draws`, with pixels in 0..1.

        `augment` enables crops and colour jitter, and `epoch` selects the view.
        """
        rows = draws.rows[selection].flatten()
        view = self.views[epoch % len(self.views)]
        images = view[rows.to(view.device)].to(self.device)
        if self.has_pixels:
            images = images / 255
        if augment and draws.seeds is not None:
            images = apply_crop_and_jitter(images, draws.seeds[selection].flatten(), augment)
        if draws.warps is not None:
            images = warp_images(images, draws.warps[selection].flatten(0, 1))
        if draws.margin_shifts is not None:
            images = shift_within_margins(images, draws.margin_shifts[selection].flatten(0, 1))
        for patches in draws.patches, draws.cutouts:
            if patches is not None:
                images = erase_patches(images, patches[selection].flatten(0, 1))
        batch = Batch(images, self.labels[rows])
        if draws.offsets is None:
            return batch
        offsets = draws.offsets[selection].flatten(0, 1)
        max_shift = self.dataset.snapshot.overlay_shift
        return overlay_pairs(batch, offsets, max_shift, len(self.dataset.classes))


@dataclass
class Batches:
    """One rank's shard of each global batch of the snapshot rows `rows`.

    Every rank draws the parameters of the entire epoch from `seed` and the epoch index, and then
    takes its shard. So neither the world size nor an interruption changes the training data.
    """

    data: DeviceData
    rows: np.ndarray
    batch_size: int  # summed over all ranks
    rank: int = 0
    world_size: int = 1
    seed: int | None = None  # None disables shuffling, and gives the same pairs in every epoch
    augment: Augment | None = None
    get_epoch: Callable[[], int] = lambda: 0
    custom_augmentation: Callable[[Tensor], Tensor] | None = None  # from a plug-in
    row_weights: Tensor | None = None  # the loss weight of each snapshot row

    def __len__(self) -> int:
        return math.ceil(len(self.rows) / self.batch_size)

    def __iter__(self) -> Iterator[Batch]:
        draws = self._draw_epoch()
        gather = partial(
            self.data.gather_batch, draws, augment=self.augment, epoch=self.get_epoch()
        )
        block_slice = slice(0, 0)  # the examples in `block`, which may span several batches
        for batch_start in range(0, len(self.rows), self.batch_size):
            batch_size = min(self.batch_size, len(self.rows) - batch_start)
            start = batch_start + batch_size * self.rank // self.world_size
            stop = batch_start + batch_size * (self.rank + 1) // self.world_size
            # DDP averages over ranks. A rank with an empty shard must still run the step, so it
            # gets one example with weight 0.
            loss_weight = self.world_size / batch_size if stop > start else 0.0
            stop = max(stop, start + 1)
            if self.custom_augmentation:
                block_slice = slice(batch_start, batch_start + batch_size)
                block = self._apply_custom_augmentation(gather(block_slice), batch_start)
            elif stop > block_slice.stop:
                block_slice = slice(start, max(stop, start + self.data.block_size))
                block = gather(block_slice)
            shard = slice(start - block_slice.start, stop - block_slice.start)
            objects = None if block.objects is None else block.objects[shard]
            loss_weights = block.images.new_full((stop - start,), loss_weight)
            if self.row_weights is not None:
                loss_weights *= self.row_weights[draws.rows[start:stop, 0]]
            yield Batch(block.images[shard], block.labels[shard], loss_weights, objects)

    def _apply_custom_augmentation(self, batch: Batch, batch_start: int) -> Batch:
        """Augment a global batch. All ranks seed the global generators equally for the plug-in."""
        assert self.custom_augmentation is not None
        with use_seed(self.data.device, self.seed or 0, self.get_epoch(), batch_start):
            images = self.custom_augmentation(batch.images)
        if images.shape != batch.images.shape:
            raise ValueError(
                f"data.augment.custom returned the shape {list(images.shape)}. It must keep the "
                f"shape of its input, {list(batch.images.shape)}."
            )
        return batch._replace(images=images)

    def get_first_examples(self, count: int) -> Batch:
        """Return the first `count` examples of the epoch, regardless of `rank`."""
        return self.data.gather_batch(self._draw_epoch(), slice(count), self.augment)

    def get_examples(self, indices: Tensor) -> Batch:
        """Return the examples at `indices` of the epoch, for batches without augmentation."""
        return self.data.gather_batch(self._draw_epoch(), indices)

    def _draw_epoch(self) -> EpochDraws:
        """The order of these draws determines the result of every seeded run."""
        snapshot = self.data.dataset.snapshot
        device = self.data.device
        seed = 0 if self.seed is None else derive_seed(self.seed, self.get_epoch())
        generator = torch.Generator().manual_seed(seed)
        order = self.rows
        if self.seed is not None:
            order = order[torch.randperm(len(order), generator=generator).tolist()]
        rows = torch.tensor(order).unsqueeze(1)
        offsets = warps = patches = seeds = margin_shifts = cutouts = None
        if snapshot.overlay_shift:
            rows, offsets = draw_pairs(order, snapshot.labels, snapshot.overlay_shift, seed)
            offsets = offsets.to(device)
        if augment := self.augment:
            height, width = snapshot.images.shape[2:]
            warps = draw_warps(rows.numel(), augment, (height, width), generator)
            warps = warps.unflatten(0, rows.shape).to(device)
            if augment.erase:
                patches = draw_patches(rows.numel(), augment, generator)
                patches = patches.unflatten(0, rows.shape).to(device)
            if augment.crop < 1 or augment.colour or augment.hue:
                seeds = torch.randint(2**31, rows.shape, generator=generator)
            if augment.margin_shift:
                margin_shifts = draw_fractions((*rows.shape, 2), augment, generator)
                margin_shifts = (margin_shifts * augment.margin_shift).to(device)
            if augment.cutout:
                cutouts = draw_cutouts(rows.numel(), augment, (height, width), generator)
                cutouts = cutouts.unflatten(0, rows.shape).to(device)
        return EpochDraws(rows.to(device), offsets, warps, patches, seeds, margin_shifts, cutouts)


def compute_class_weights(dataset: Dataset, rows: np.ndarray) -> Tensor:
    """Return a loss weight per snapshot row, which gives each class of `rows` the same total."""
    strata = dataset.snapshot.strata
    counts = np.bincount(strata[rows], minlength=strata.max() + 1)
    return torch.tensor(len(rows) / np.count_nonzero(counts) / counts.clip(1)[strata]).float()


def get_first_batch(dataset: Dataset, rows: np.ndarray, count: int) -> Batch:
    """Return the first `count` examples of `rows`, on the CPU."""
    return Batches(DeviceData(dataset, torch.device("cpu")), rows, count).get_first_examples(count)
