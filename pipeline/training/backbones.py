"""Pretrained backbone weights. A sweep stores them once; its checkpoints omit the frozen ones."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from torch import Tensor

from capsnet.checkpoint import (
    BACKBONE_KEY_PREFIX,
    FROZEN_WEIGHTS_KEY,
    deserialize_checkpoint,
    serialize_checkpoint,
)
from pipeline.data.dataset import PreparedBackbone
from pipeline.training.storage import TrialFiles, translate_storage_errors

if TYPE_CHECKING:
    from capsnet.module import CapsNetModule


def load_backbone_weights(
    module: "CapsNetModule", files: TrialFiles, filename: str
) -> dict[str, Tensor]:
    """Load `filename` from `files` into the backbone of `module`, if it has one.

    Returns:
        The frozen weights, which checkpoints omit, by their key in the module's `state_dict`.

    Raises:
        MachineError: The file cannot be read.
    """
    if module.net.backbone is None:
        return {}
    model = module.net.backbone.model
    with translate_storage_errors():
        model.load_state_dict(deserialize_checkpoint(files.read(filename))["state"])
    if module.net.settings["trained_stages"] == "all":
        return {}
    state = model.state_dict(prefix=BACKBONE_KEY_PREFIX, keep_vars=True)
    return {key: value.detach() for key, value in state.items() if not value.requires_grad}


def build_checkpoint_entries(
    module: "CapsNetModule", pretrained: PreparedBackbone, image_shape: tuple[int, int, int]
) -> dict[str, Any]:
    """Return checkpoint entries that describe the complete network for `image_shape` (C, H, W).

    `module` itself has only the layers after the backbone if it trains on cached features.
    """
    model_settings = module.net.settings | {"architecture": pretrained.architecture}
    hyperparameters = {**module.hparams, "image_shape": image_shape, "model": model_settings}
    entries: dict[str, Any] = {"hyper_parameters": hyperparameters}
    if model_settings["trained_stages"] != "all":
        entries[FROZEN_WEIGHTS_KEY] = pretrained.weights_file
    return entries


def restore_frozen_weights(content: bytes, read_file: Callable[[str], bytes]) -> bytes:
    """Return the serialized checkpoint `content` with its omitted backbone weights added.

    `read_file` returns the content of a backbone file, given its name.
    """
    if FROZEN_WEIGHTS_KEY.encode() not in content:  # skips the deserialization
        return content
    checkpoint = deserialize_checkpoint(content)
    if FROZEN_WEIGHTS_KEY in checkpoint:
        backbone_filename = checkpoint.pop(FROZEN_WEIGHTS_KEY)
        state = deserialize_checkpoint(read_file(backbone_filename))["state"]
        frozen_weights = {BACKBONE_KEY_PREFIX + key: value for key, value in state.items()}
        checkpoint["state_dict"] = frozen_weights | checkpoint["state_dict"]
    return bytes(serialize_checkpoint(checkpoint))
