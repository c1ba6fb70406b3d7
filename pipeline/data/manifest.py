"""The split manifest: which images a run trained, validated and tested on, by content."""

import hashlib
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from capsnet.serving.images import Preprocessing
from pipeline.data.groups import get_group_key
from pipeline.data.identity import IDENTITY_DTYPE
from pipeline.data.records import Split
from pipeline.data.serialization import deserialize_fields, serialize_fields


@dataclass(frozen=True)
class Manifest:
    """One row per image, in the order of training. It holds no file name and no group name."""

    identities: np.ndarray  # of IDENTITY_DTYPE
    labels: np.ndarray
    splits: np.ndarray  # of Split
    group_hashes: np.ndarray  # uint64; 0 without a group
    salt: str
    classes: list[str]
    preprocessing: Preprocessing
    settings: dict[str, Any]  # the `data` section that reads these images
    fingerprints: dict[str, str]
    excluded_count: int  # of test images, as copies or group members of other splits' images

    def select_rows(self, rows: np.ndarray) -> Self:
        return replace(
            self,
            identities=self.identities[rows],
            labels=self.labels[rows],
            splits=self.splits[rows],
            group_hashes=self.group_hashes[rows],
        )

    def apply_training_settings(self, limit: int | None, is_refit: bool) -> Self:
        """Return what one trial saw: `limit` training images and, in a refit, no validation."""
        is_kept = np.ones(len(self.splits), bool)
        is_kept[np.flatnonzero(self.splits == Split.TRAIN)[limit or len(is_kept) :]] = False
        manifest = self.select_rows(is_kept)
        if is_refit:
            manifest.splits[manifest.splits == Split.VAL] = Split.TRAIN
        return manifest

    def to_bytes(self) -> bytes:
        fields = dict(vars(self))
        identities = fields.pop("identities")
        names = [name for name in identities.dtype.names if identities[name].any()]
        return serialize_fields(fields | {f"identity_{name}": identities[name] for name in names})

    @classmethod
    def from_bytes(cls, content: bytes) -> Self:
        fields = deserialize_fields(content)
        identities = np.zeros(len(fields["splits"]), IDENTITY_DTYPE)
        for name in identities.dtype.names or ():
            identities[name] = fields.pop(f"identity_{name}", 0)
        return cls(identities, **fields)


def hash_groups(groups: np.ndarray, salt: str) -> np.ndarray:
    """Return a uint64 for each group name, and 0 for ""."""
    names, indices = np.unique(groups, return_inverse=True)
    texts = (f"{salt}:{get_group_key(name)}" for name in names.tolist())
    digests = b"".join(hashlib.sha256(t.encode(errors="replace")).digest()[:8] for t in texts)
    return np.where(names == "", 0, np.frombuffer(digests, "<u8"))[indices]
