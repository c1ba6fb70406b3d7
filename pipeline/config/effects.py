"""Which parts and settings of a config affect what is trained."""

from collections.abc import Callable, Mapping
from typing import Any

from capsnet.settings import PartSelection, flatten_sections, get_declared_settings
from pipeline.config.keys import get_settings
from pipeline.config.plugins import load_catalog
from pipeline.config.schema import Config

# For settings of no single part: the condition, on all settings, under which each has an effect.
EFFECT_CONDITIONS: dict[str, Callable[[Mapping[str, Any]], Any]] = {
    "optim.muon_routing": lambda values: (
        values["optim.name"] == "muon" and "model.routing" in values
    ),
    "optim.lr_decay": lambda values: values["optim.schedule"] in ("exponential", "step"),
    "optim.milestones": lambda values: values["optim.schedule"] == "step",
    "optim.momentum": lambda values: values["optim.name"] == "sgd",
    "loss.reconstruction_weight": lambda values: values["model.decoder"] != "none",
    "loss.reconstruction_values": lambda values: values["model.decoder"] != "none",
    "model.trained_stages": lambda values: _has_pretrained_weights(values),
    "optim.backbone_lr": lambda values: (
        _has_pretrained_weights(values) and values["model.trained_stages"]
    ),
    "train.cached_views": lambda values: _can_cache_features(values),
    "data.augment.erase_size": lambda values: values.get("data.augment.erase"),
    "data.augment.rotate_probability": lambda values: values.get("data.augment.rotate"),
    "data.augment.whole_pixels": lambda values: values.get("data.augment.shift"),
}


def select_parts(config: Config) -> PartSelection:
    """Return the parts that `config` selects, with their settings."""
    catalog = load_catalog(config.code)
    declared_settings = get_declared_settings(catalog)
    values = {key: value for key, value in get_settings(config).items() if key in declared_settings}
    return PartSelection(values, catalog, catalog.get(("dataset", config.data.name)))


def get_effective_settings(config: Config) -> dict[str, Any]:
    """Return, by dotted key, the settings of `config` that affect what is trained."""
    inactive_values = select_parts(config).inactive_values
    values = {
        key: value for key, value in get_settings(config).items() if key not in inactive_values
    }
    if count_cached_views(config) == 1:  # the one view is the image without augmentation
        values = {key: value for key, value in values.items() if not key.startswith("data.augment")}
    return {
        key: value
        for key, value in values.items()
        if key not in EFFECT_CONDITIONS or EFFECT_CONDITIONS[key](values)
    }


def is_pretrained(config: Config) -> bool:
    """Return whether the stem of `config` is a backbone with pretrained weights."""
    return _has_pretrained_weights(flatten_sections(model=config.model))


def _has_pretrained_weights(values: Mapping[str, Any]) -> bool:
    has_backbone = values.get("model.stem") == "pretrained"
    return has_backbone and values.get("model.backbone_weights") != "random"


def count_cached_views(config: Config) -> int:
    """Return how many views of each image have cached features. With 0, trials read the images."""
    if not (is_pretrained(config) and _can_cache_features(get_settings(config))):
        return 0
    return config.train.cached_views if config.data.augment else min(config.train.cached_views, 1)


def _can_cache_features(values: Mapping[str, Any]) -> bool:
    """A decoder needs the pixels, and MultiMNIST pairs its images anew in each epoch."""
    is_frozen = _has_pretrained_weights(values) and not values["model.trained_stages"]
    return is_frozen and values["model.decoder"] == "none" and values["data.name"] != "multimnist"
