"""Checkpoint entries on the data and the code, which allow evaluation without the original run."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict
from typing import Any

import torch

from capsnet.plugins import Plugin
from capsnet.serving.devices import DEVICE_KEY
from pipeline.config.effects import select_parts
from pipeline.config.schema import Config
from pipeline.data.dataset import Dataset
from pipeline.data.manifest import Manifest


def build_provenance(config: Config, dataset: Dataset) -> dict[str, Any]:
    """Return the entries that each checkpoint of a trial stores beside its weights."""
    preprocessing = asdict(dataset.snapshot.preprocessing)
    del preprocessing["shape"]
    # Inference does not use the dataset or the augmentation, so their plug-ins need not be stored.
    needs_plugins = any(
        not part.is_builtin and part.slot not in ("dataset", "augmentation")
        for part in select_parts(config).parts
    )
    is_refit = bool(config.train.refit_epoch)
    manifest = dataset.manifest.apply_training_settings(config.data.limit, is_refit)
    return {
        "data": {
            "settings": config.data.model_dump(mode="json"),
            "fingerprints": dataset.fingerprints,
        },
        "manifests": pack_manifests([*dataset.history, manifest]),
        "preprocessing": preprocessing,
        DEVICE_KEY: "cpu" if config.train.gpus_per_worker == 0 else "auto",
        "plugins": [(plugin.name, plugin.source) for plugin in config.code if needs_plugins],
    }


def pack_manifests(manifests: Sequence[Manifest]) -> list[torch.Tensor]:
    """Serialize `manifests` as uint8 tensors, which load with `weights_only=True`."""
    return [
        torch.frombuffer(bytearray(manifest.to_bytes()), dtype=torch.uint8)
        for manifest in manifests
    ]


def read_manifests(checkpoint: Mapping[str, Any]) -> list[Manifest]:
    """Return the manifest of each run that trained the model in `checkpoint`, oldest first.

    In checkpoint format 2 they contain only image identities. Format 1 has no manifests.
    """
    if "manifests" in checkpoint:
        return [Manifest.from_bytes(packed.numpy().tobytes()) for packed in checkpoint["manifests"]]
    from pipeline.data.migration import convert_seen_list

    runs = checkpoint.get("seen", ())
    return [convert_seen_list(train.numpy(), val.numpy()) for train, val in runs]


def read_stored_plugins(checkpoint: Mapping[str, Any]) -> list[Plugin]:
    """Return the plug-ins whose source is stored in `checkpoint`, without executing them."""
    return [Plugin(*fields) for fields in checkpoint.get("plugins", ())]
