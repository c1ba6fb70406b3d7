"""Looks up timm backbones and downloads their weights. No other module here uses the hub.

A `backbone` is a directory, `hf-hub:OWNER/NAME` or a timm model name. The public functions raise
BackboneError if it is unknown or cannot be loaded.
"""

import json
from difflib import get_close_matches
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

HUB_PREFIX = "hf-hub:"


class BackboneError(ValueError):
    """A backbone is unknown, or its files cannot be loaded."""


class _BackboneSource(NamedTuple):
    model_name: str  # the first argument of `timm.create_model`
    name: str  # of the architecture
    args: dict[str, Any]
    config: dict[str, Any]  # timm's `pretrained_cfg`


def get_input_size(backbone: str) -> tuple[int, int]:
    """Return the height and width of the images that `backbone` was trained on."""
    _, height, width = _resolve_backbone(backbone).config["input_size"]
    return height, width


def describe_architecture(
    backbone: str, image_shape: tuple[int, int, int], is_pretrained: bool = True
) -> str:
    """Return JSON from which `Backbone` builds the model for `image_shape`, without its source.

    Unless `is_pretrained`, `backbone` must be a timm model name, which needs no published weights.
    """
    resolve = _resolve_backbone if is_pretrained else _resolve_untrained_backbone
    _, name, args, config = resolve(backbone)
    band_count = image_shape[0]
    mean, std = config["mean"], config["std"]
    args = args | {"num_classes": 0, "in_chans": config["input_size"][0]}
    if band_count not in (1, args["in_chans"]):  # timm adapts the first filters to the bands
        args["in_chans"] = band_count
        mean = [sum(mean) / len(mean)]
        std = [sum(std) / len(std)]
    if config.get("fixed_input_size"):  # timm resamples the position embeddings
        args["img_size"] = image_shape[1:]
    return json.dumps({"name": name, "args": args, "mean": mean, "std": std})


def fetch_backbone_weights(backbone: str, architecture: str) -> dict[str, Tensor]:
    """Return the weights for the JSON from `describe_architecture`. The hub caches downloads."""
    import timm

    model_name = _resolve_backbone(backbone).model_name
    args = json.loads(architecture)["args"]
    try:
        with torch.random.fork_rng(devices=()):
            return dict(timm.create_model(model_name, pretrained=True, **args).state_dict())
    except Exception as error:  # the hub, safetensors and torch raise unrelated exception types
        raise _make_load_error(backbone, error) from error


def _resolve_backbone(backbone: str) -> _BackboneSource:
    from timm import models
    from timm.models._hub import load_model_config_from_path

    directory = Path(backbone).expanduser()
    if not directory.is_dir() and not backbone.startswith(HUB_PREFIX):
        known_names = models.list_pretrained()
        if backbone not in known_names and not models.is_model_pretrained(backbone):
            matches = get_close_matches(backbone, known_names, 1)
            hint = "timm.list_pretrained() lists the valid names."
            if matches:
                hint = f"Did you mean {matches[0]}?"
            raise BackboneError(
                f"The backbone {backbone!r} is neither a directory nor a pretrained timm model. "
                + hint
            )
        pretrained_config: Any = models.get_pretrained_cfg(backbone)
        return _BackboneSource(
            backbone, backbone.partition(".")[0], {}, pretrained_config.to_dict()
        )
    try:
        if directory.is_dir():
            model_name = f"local-dir:{directory.resolve()}"
            config, name, args = load_model_config_from_path(directory)
        else:
            model_name = backbone
            config, name, args = models.load_model_config_from_hf(backbone.removeprefix(HUB_PREFIX))
    except Exception as error:
        raise _make_load_error(backbone, error) from error
    return _BackboneSource(model_name, name, args, models.PretrainedCfg().to_dict() | config)


def _resolve_untrained_backbone(backbone: str) -> _BackboneSource:
    from timm import models

    name = backbone.partition(".")[0]
    if not models.is_model(name):
        matches = get_close_matches(name, models.list_models(), 1)
        hint = f"Did you mean {matches[0]}?" if matches else "timm.list_models() lists them."
        raise BackboneError(
            "With model.backbone_weights=random, model.backbone must be the name of a timm "
            f"architecture, not {backbone!r}. {hint}"
        )
    config = models.get_pretrained_cfg(name) or models.PretrainedCfg()
    return _BackboneSource(name, name, {}, config.to_dict())


def _make_load_error(backbone: str, error: Exception) -> BackboneError:
    first_line = str(error).strip().partition("\n")[0]
    cause = f"{type(error).__name__}: {first_line}"
    if Path(backbone).expanduser().is_dir():
        return BackboneError(
            f"{backbone} must hold a timm model's config.json and model.safetensors ({cause})."
        )
    name = backbone.removeprefix(HUB_PREFIX)
    if name == backbone:  # `resnet18` is short for timm/resnet18.a1_in1k
        name = _resolve_backbone(backbone).config["hf_hub_id"]
    return BackboneError(
        f"Cannot download the backbone {backbone}. If this machine has no network, run "
        f"`hf download {name} --local-dir DIR` on one that has, copy DIR here, and set "
        f"model.backbone=DIR.\n{cause}"
    )
