"""The checkpoint format, its upgrades, and loading a network from it. Imports no Lightning."""

import io
import re
from collections.abc import Mapping
from typing import Any

import torch

from .network import CapsNet

FORMAT_KEY = "capsnet_format"
CHECKPOINT_FORMAT_VERSION = 3
# Format 3 with a list under MEMBERS_KEY in place of `state_dict`. Only ensembles have it.
ENSEMBLE_FORMAT_VERSION = 4
MEMBERS_KEY = "members"  # for each, its `run_id`, `epoch` and `state_dict`
DEFAULT_METRICS: Mapping[str, Mapping[str, Any]] = {"auc": {}, "f1": {}}
# A checkpoint that omits its frozen weights has the name of their file under this key.
FROZEN_WEIGHTS_KEY = "frozen_weights"
BACKBONE_KEY_PREFIX = "net.conv.backbone.model."  # the prefix of the timm model's `state_dict` keys
FORMAT_2_KEY_RENAMES = {
    r"net\.second\.": r"net.primary.conv.",
    r"net\.head\.3\.": r"net.routed.hidden.",
    r"net\.head\.5\.": r"net.routed.last.",
    r"(net\.routed\.\d+)\.bias": r"\1.routing.bias",
}


def deserialize_checkpoint(content: bytes | memoryview) -> dict[str, Any]:
    """Load the checkpoint in `content` onto the CPU, without executing any code from it."""
    return dict(torch.load(io.BytesIO(content), map_location="cpu", weights_only=True))


def serialize_checkpoint(checkpoint: Mapping[str, Any]) -> memoryview:
    """Return `checkpoint` as the bytes that `deserialize_checkpoint` reads."""
    buffer = io.BytesIO()
    torch.save(checkpoint, buffer)
    return buffer.getbuffer()


def upgrade_checkpoint(checkpoint: dict[str, Any], allow_ensemble: bool = False) -> dict[str, Any]:
    """Convert `checkpoint` from any earlier format to the current one in place, and return it.

    Raises:
        ValueError: Its format is unknown, it omits its frozen backbone weights, or it is an
            ensemble and `allow_ensemble` is false.
    """
    if checkpoint.get(FORMAT_KEY) == 1:
        for state_key in "state_dict", "current_model_state":
            _rename_format_1_keys(checkpoint.get(state_key, {}))
        checkpoint["hyper_parameters"]["metrics"] = dict(DEFAULT_METRICS)
        checkpoint["preprocessing"] = {"ranges": {"integer": (0, 65535)}}
        if "data" in checkpoint:
            checkpoint["data"]["settings"]["version"] = 1
        checkpoint[FORMAT_KEY] = 2
    if checkpoint.get(FORMAT_KEY) == 2:
        if "data" in checkpoint:  # it has no manifest, so its split must be computed again
            checkpoint["data"]["split_version"] = checkpoint["data"]["settings"].pop("version")
        checkpoint[FORMAT_KEY] = 3
    version = checkpoint.get(FORMAT_KEY)
    if version not in (CHECKPOINT_FORMAT_VERSION, ENSEMBLE_FORMAT_VERSION):
        raise ValueError(
            f"its format version is {version}, and this release reads up to "
            f"{ENSEMBLE_FORMAT_VERSION}"
        )
    if version == ENSEMBLE_FORMAT_VERSION and not allow_ensemble:
        raise ValueError("the checkpoint is an ensemble, which only `pipeline.load` can load")
    if FROZEN_WEIGHTS_KEY in checkpoint:
        raise ValueError(
            "it lacks its frozen backbone weights, which all trials share in "
            f"{checkpoint[FROZEN_WEIGHTS_KEY]}. Refer to the model by its run id, or use "
            "`capsnet register` to get a complete checkpoint"
        )
    return checkpoint


def _rename_format_1_keys(weights: dict[str, Any]) -> None:
    for key in list(weights):
        for pattern, replacement in FORMAT_2_KEY_RENAMES.items():
            if re.match(pattern, key):
                weights[re.sub(pattern, replacement, key)] = weights.pop(key)


def get_network_weights(checkpoint: Mapping[str, Any]) -> dict[str, Any]:
    """Return the `state_dict` of `checkpoint` with the keys of a `CapsNet`."""
    return {key.removeprefix("net."): value for key, value in checkpoint["state_dict"].items()}


def load_network(checkpoint: Mapping[str, Any]) -> CapsNet:
    """Return the network of a `CapsNetModule` checkpoint, in eval mode."""
    hparams = checkpoint["hyper_parameters"]
    class_count = len(hparams["classes"])
    several_labels = hparams["labels_per_image"] != 1
    with torch.random.fork_rng(devices=()):  # leaves the caller's random state unchanged
        net = CapsNet(hparams["image_shape"], class_count, several_labels, **hparams["model"])
    net.load_state_dict(get_network_weights(checkpoint))
    return net.eval()


def transfer_weights(checkpoint: Mapping[str, Any], net: CapsNet, classes: list[str]) -> None:
    """Load the weights of `checkpoint` into `net`, whose class names are `classes`.

    Class-specific weights are matched by class name. New classes keep their initial weights.
    """
    old_classes = checkpoint["hyper_parameters"]["classes"]
    new_indices = [index for index, name in enumerate(classes) if name in old_classes]
    old_indices = [old_classes.index(classes[index]) for index in new_indices]
    weights = get_network_weights(checkpoint)
    initial_weights = net.state_dict()
    with torch.device("meta"):  # a class axis is one that grows when a class is added
        larger_weights = CapsNet(net.image_shape, len(classes) + 1, **net.settings).state_dict()
    for key, initial in initial_weights.items():
        larger_shape = larger_weights[key].shape
        class_axes = [axis for axis, size in enumerate(initial.shape) if size != larger_shape[axis]]
        if not class_axes:
            continue
        old_weight = weights[key]
        weights[key] = initial.clone()
        axis = class_axes[0]
        if len(class_axes) == 1 and initial.shape[axis] % len(classes) == 0:
            new_by_class = weights[key].unflatten(axis, (len(classes), -1)).movedim(axis, 0)
            old_by_class = old_weight.unflatten(axis, (len(old_classes), -1)).movedim(axis, 0)
            new_by_class[new_indices] = old_by_class[old_indices]
        elif classes == old_classes:
            weights[key] = old_weight
    net.load_state_dict({key: weights[key] for key in initial_weights})
