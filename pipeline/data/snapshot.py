"""The decoded images of a dataset at one point in time, with their labels and identities."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np

from capsnet.serving.images import Preprocessing
from pipeline.data.copies import find_components


@dataclass(frozen=True)
class Snapshot:
    """Every array and `ids` have one row per image. A snapshot never changes."""

    images: np.ndarray  # uint8 [N, C, H, W], memory-mapped
    ids: list[str]  # paths, or `FILE[ROW]`
    labels: np.ndarray  # int64 [N], or multi-hot bool [N, J]
    source_splits: np.ndarray  # the Split that the source gives; TRAIN if it gives none
    groups: np.ndarray  # str: the patient, lesion or scene, or ""
    identities: np.ndarray  # of IDENTITY_DTYPE
    copy_ids: np.ndarray  # equal for an image and its copies
    pixel_hashes: np.ndarray  # uint8 [N, 16], of the rows of `images`
    sizes: np.ndarray  # [N, 2], before resizing
    classes: list[str]
    source_shape: list[int]  # the band count and the median size
    preprocessing: Preprocessing
    is_official: bool  # see SourceIndex
    is_fixed: bool
    overlay_shift: int  # see DataSource
    notes: list[str]  # for the user, on how the data was read
    cache_key: str

    def count_images_per_class(self, rows: np.ndarray) -> np.ndarray:
        """Return how many of `rows` have each class."""
        labels = self.labels[rows]
        return labels.sum(0) if labels.ndim == 2 else np.bincount(labels, None, len(self.classes))

    def with_labels(self, rows: np.ndarray, labels: np.ndarray, classes: list[str]) -> Self:
        """Return a copy in which `rows` have `labels`, and all other rows have zeros."""
        all_labels = np.zeros((len(self.ids), *labels.shape[1:]), labels.dtype)
        all_labels[rows] = labels
        return replace(self, labels=all_labels, classes=classes)

    @property
    def digests(self) -> np.ndarray:
        return self.identities["digest"]

    @cached_property
    def has_groups(self) -> bool:
        return bool((self.groups != "").any())

    @cached_property
    def unit_ids(self) -> np.ndarray:
        """Each image's unit: a connected component of groups and copies, kept in one split."""
        if not self.has_groups:
            return self.copy_ids
        rows = np.flatnonzero(self.groups != "")
        count = len(self.copy_ids)
        group_ids = np.unique(self.groups[rows], return_inverse=True)[1]
        return find_components(2 * count, self.copy_ids[rows], count + group_ids)[self.copy_ids]

    @cached_property
    def strata(self) -> np.ndarray:
        """From 1, each image's class or the rarest of its classes; 0 if it has none."""
        if self.labels.ndim == 1:
            return self.labels + 1
        rarest_first = np.argsort(self.labels.sum(0), kind="stable")
        return np.where(self.labels.any(1), self.labels[:, rarest_first].argmax(1) + 1, 0)
