"""A snapshot with its splits, which all trials of a sweep share."""

import hashlib
import json
import secrets
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np

from pipeline.config.schema import Config, Data
from pipeline.data.manifest import Manifest, hash_groups
from pipeline.data.records import Split
from pipeline.data.snapshot import Snapshot


class PreparedBackbone(NamedTuple):
    """A backbone's weights file and cached features, shared by trials with one feature key."""

    architecture: str
    weights_file: str  # its name; it is stored beside the trials' directories
    features: tuple[np.ndarray, ...] = ()  # per view, float32 [N, C, H, W] by snapshot row
    cache_key: str = ""  # of the backbone


@dataclass(frozen=True)
class Dataset:
    """`train`, `val` and `test` are snapshot rows. Any prefix of one is stratified."""

    snapshot: Snapshot
    data: Data
    train: np.ndarray
    val: np.ndarray
    test: np.ndarray
    notes: tuple[str, ...] = ()  # on the images that are in no split
    excluded_count: int = 0  # of test images that a score may not count
    history: tuple[Manifest, ...] = ()  # of the model that training starts from, oldest first
    stored_manifest: Manifest | None = None  # if the splits are those of a stored run
    pretrained: Mapping[str, PreparedBackbone] = field(default_factory=dict)  # by `get_feature_key`

    @property
    def classes(self) -> list[str]:
        return self.snapshot.classes

    @property
    def splits(self) -> dict[str, np.ndarray]:
        return {"train": self.train, "val": self.val, "test": self.test}

    @property
    def image_shape(self) -> tuple[int, int, int]:
        """The shape of the network's input."""
        return pad_shape(self.snapshot.preprocessing.shape, self.snapshot.overlay_shift)

    @property
    def objects_per_image(self) -> int:
        return 2 if self.snapshot.overlay_shift else 1

    @cached_property
    def labels_per_image(self) -> int | None:
        """None if the number differs between images."""
        if self.snapshot.labels.ndim == 1:
            return self.objects_per_image
        counts = np.unique(self.snapshot.labels[np.concatenate([*self.splits.values()])].sum(1))
        return int(counts[0]) if len(counts) == 1 else None

    @cached_property
    def fingerprints(self) -> dict[str, str]:
        """For each split, a hash of its images, its labels and the class names."""
        if self.stored_manifest:
            return self.stored_manifest.fingerprints
        snapshot = self.snapshot
        channels, height, width = snapshot.source_shape
        shape = pad_shape((channels, height, width), snapshot.overlay_shift)
        header = json.dumps([snapshot.classes, shape]).encode()
        return {
            name: hashlib.sha256(
                header + snapshot.digests[rows].tobytes() + snapshot.labels[rows].tobytes()
            ).hexdigest()[:16]
            for name, rows in self.splits.items()
        }

    @cached_property
    def manifest(self) -> Manifest:
        if self.stored_manifest:
            return self.stored_manifest
        snapshot, salt = self.snapshot, secrets.token_hex(16)
        rows = np.concatenate([self.train, self.val, self.test])
        return Manifest(
            identities=snapshot.identities[rows],
            labels=snapshot.labels[rows],
            splits=np.repeat(np.array(Split, np.int8), list(map(len, self.splits.values()))),
            group_hashes=hash_groups(snapshot.groups[rows], salt),
            salt=salt,
            classes=snapshot.classes,
            preprocessing=snapshot.preprocessing,
            settings=self.data.source.model_dump(mode="json"),
            fingerprints=self.fingerprints,
            excluded_count=self.excluded_count,
        )

    def count_missing_images(self, split: Split) -> int:
        """Return how many images of the stored manifest's `split` were not found."""
        if not self.stored_manifest:
            return 0
        expected_count = np.count_nonzero(self.stored_manifest.splits == split)
        return int(expected_count) - len(self.splits[split.name.lower()])

    def get_training_rows(self, config: Config) -> np.ndarray:
        """Apply `data.limit`, and add the validation rows in a refit."""
        rows = self.train[: config.data.limit]
        return interleave_rows([rows, self.val]) if config.train.refit_epoch else rows


def pad_shape(shape: tuple[int, int, int], margin: int) -> tuple[int, int, int]:
    """Return the [C, H, W] `shape` with `margin` pixels added on each side."""
    channels, height, width = shape
    return channels, height + 2 * margin, width + 2 * margin


def interleave_rows(row_lists: list[np.ndarray]) -> np.ndarray:
    """Merge the lists so that each prefix has their proportions."""
    positions = np.concatenate([np.arange(len(rows)) / max(len(rows), 1) for rows in row_lists])
    return np.concatenate(row_lists)[np.argsort(positions, kind="stable")]
