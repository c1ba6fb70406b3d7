"""`resolve_config`, which merges layers of settings and derives each dependent default.

The defaults of parts and each optimizer's learning rate are declared in `capsnet`, which also
works without the pipeline. Every other rule is in this module.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from capsnet.plugins import Plugin
from capsnet.slots import SLOTS
from pipeline.config.devices import DEVICE_SETTING, GPUS_SETTING
from pipeline.config.keys import flatten, get_settings, unflatten
from pipeline.config.schema import Config, Origin, Sweep
from pipeline.config.space import iter_boundary_points
from pipeline.config.validate import validate_config
from pipeline.errors import InputError

# When one of these keys changes, the defaults in DEPENDENT_SECTIONS are derived again.
SELECTOR_KEYS = {slot.key for slot in SLOTS.values()} | {
    "optim.name",
    "optim.schedule",
    "model.primary_types",
}
DEPENDENT_SECTIONS = ("model.", "loss.", "optim.")
# From this many primary capsule types, Muon's learning rate is too high for routing matrices that
# Adam updates.
MUON_ROUTING_MIN_TYPES = 32
MAX_BACKBONE_SIDE = 384
DEFAULT_BACKBONE_SIDE = 224  # replaces a size above MAX_BACKBONE_SIDE
# DINOv2 specifies 518 pixels, but was trained on crops of 98 and 224 for all but its last steps.
DINOV2_SIZE, DINOV2_DEFAULT_SIDE = (518, 518), 168
CROSS_VALIDATION_FOLDS = 5


class Layer(NamedTuple):
    """Settings by dotted key from one source. Without an origin, they count as defaults."""

    origin: Origin | None
    values: Mapping[str, Any]


def resolve_config(
    base: Config | None,
    layers: Sequence[Layer] = (),
    *,
    plugins: Sequence[Plugin] = (),
    backbone_size: tuple[int, int] | None = None,
    is_imbalanced: bool | None = None,
) -> Config:
    """Apply `layers` in order, derive each default that depends on other values, and validate.

    Args:
        base: The config to start from, or None to start from the defaults.
        layers: Later values replace earlier ones. A value that a layer sets is never derived.
        plugins: The plug-ins of a new config. `base` keeps its own.
        backbone_size: The smallest input size of the pretrained backbones, once it is known.
        is_imbalanced: Whether the classes of the user's data are imbalanced, once it is loaded.

    Raises:
        InputError: A key is unknown, or a value is invalid.
    """
    values, origins = _merge_layers(base, layers)
    input_defaults: dict[str, Any] = {}
    if backbone_size is not None:
        input_defaults |= _derive_preprocessing(values, origins, backbone_size)
    if is_imbalanced is not None:
        input_defaults |= _derive_class_balancing(values, origins, is_imbalanced)
    # These get an origin, so that the command that repeats a trial includes them.
    for key in input_defaults:
        origins.setdefault(key, "recipe")
    config = validate_config(values | input_defaults, origins, base.code if base else plugins)
    if "optim.muon_routing" not in values:
        optim = config.optim.model_copy(update={"muon_routing": _needs_muon_routing(config)})
        config = config.model_copy(update={"optim": optim})
    if base:
        return replace_sweep_fields(config, distinct=base.sweep.distinct)
    if "sweep.asha_grace" not in values:
        return replace_sweep_fields(config, asha_grace=_derive_asha_grace(config))
    return config


def apply_params(config: Config, params: Mapping[str, Any], origin: Origin = "user") -> Config:
    """Return `config` with `params`, such as a trial's, and the defaults that follow from them."""
    return resolve_config(config, [Layer(origin, params)])


def needs_fold_count(config: Config) -> bool:
    """Return whether `sweep.folds` is yet to be derived from `sweep.min_validation`."""
    sweep = config.sweep
    is_decided = "sweep.folds" in config.origins or config.data.fold or sweep.scheduler == "pbt"
    return bool(sweep.min_validation) and not is_decided


def resolve_fold_count(config: Config, validation_count: int, max_fold_count: int) -> Config:
    """Return `config` with cross-validation if `validation_count` is below `sweep.min_validation`.

    `max_fold_count` is the most folds that can each have every class.
    """
    has_few_images = validation_count < config.sweep.min_validation
    is_possible = max_fold_count >= CROSS_VALIDATION_FOLDS
    fold_count = CROSS_VALIDATION_FOLDS if has_few_images and is_possible else 1
    return apply_params(config, {"sweep.folds": fold_count}, "recipe")


def replace_sweep_fields(config: Config, **fields: Any) -> Config:
    """Return `config` with these fields of its `sweep` section replaced, without validation."""
    return config.model_copy(update={"sweep": config.sweep.model_copy(update=fields)})


def iter_boundary_configs(config: Config, keys: Sequence[str] | None = None) -> Iterator[Config]:
    """Yield the configs at the boundaries of the search space. If they are valid, all of it is.

    With `keys`, only those dimensions vary.

    Raises:
        InputError: A boundary value is invalid.
    """
    space = config.sweep.space
    if keys is not None:
        space = {key: space[key] for key in keys if key in space}
    for params in iter_boundary_points(space):
        try:
            yield apply_params(config, params)
        except InputError as error:
            raise InputError(f"sweep.space has an invalid value. {error}") from None


def get_explicit_settings(config: Config, params: Mapping[str, Any]) -> dict[str, Any]:
    """Return the settings that have an origin once `params` are applied. Executes no plug-in."""
    values, origins = _merge_layers(config, [Layer("user", params)])
    return {key: value for key, value in values.items() if key in origins}


def _merge_layers(
    base: Config | None, layers: Sequence[Layer]
) -> tuple[dict[str, Any], dict[str, Origin]]:
    """Return the merged values and their origins, without the defaults to derive again."""
    base_values = get_settings(base) if base else {}
    values = base_values
    origins = dict(base.origins) if base else {}
    learning_rate_optimizer = values.get("optim.name")  # the one that optim.lr was chosen for
    for origin, layer_values in layers:
        changes = flatten(layer_values)
        changes |= _derive_gpus_per_worker(changes, values)
        values = flatten(unflatten(values, changes))
        if origin:
            origins |= {key: origin for key in changes if origins.get(key) != "user"}
        if "optim.lr" in changes:
            learning_rate_optimizer = values.get("optim.name", "adam")

    has_other_optimizer = values.get("optim.name", "adam") != learning_rate_optimizer
    if has_other_optimizer and origins.get("optim.lr") == "recipe":
        del origins["optim.lr"]
        values.pop("optim.lr", None)
    if base and any(values[key] != base_values.get(key) for key in SELECTOR_KEYS & values.keys()):
        values = {
            key: value
            for key, value in values.items()
            if key in origins or not key.startswith(DEPENDENT_SECTIONS)
        }
    return values, origins


def _derive_gpus_per_worker(
    changes: Mapping[str, Any], earlier_values: Mapping[str, Any]
) -> dict[str, Any]:
    """Return the `train.gpus_per_worker` that a layer's `train.device` implies, if any.

    A GPU fraction among `earlier_values` is kept when the device becomes `cuda`.
    """
    if DEVICE_SETTING not in changes or GPUS_SETTING in changes:
        return {}
    if changes[DEVICE_SETTING] == "cpu":
        return {GPUS_SETTING: 0}
    if changes[DEVICE_SETTING] == "auto":
        return {GPUS_SETTING: None} if earlier_values.get(DEVICE_SETTING) == "cpu" else {}
    return {GPUS_SETTING: earlier_values.get(GPUS_SETTING) or 1}


def _derive_preprocessing(
    values: Mapping[str, Any], origins: Mapping[str, Origin], backbone_size: tuple[int, int]
) -> dict[str, Any]:
    """Pad the images, and resize them to the backbone's input size."""
    defaults: dict[str, Any] = {}
    if "data.resize" not in origins:
        defaults["data.resize"] = "pad"
    if not values.get("data.image_size"):
        side = DINOV2_DEFAULT_SIDE if tuple(backbone_size) == DINOV2_SIZE else DEFAULT_BACKBONE_SIDE
        is_too_large = max(backbone_size) > MAX_BACKBONE_SIDE
        defaults["data.image_size"] = side if is_too_large else backbone_size
    return defaults


def _derive_class_balancing(
    values: Mapping[str, Any], origins: Mapping[str, Origin], is_imbalanced: bool
) -> dict[str, Any]:
    """Weight imbalanced classes equally, in the loss and in the metric that ranks trials."""
    defaults = {}
    metric = values["sweep.metric"]
    if values["train.class_weights"] == "auto":
        defaults["train.class_weights"] = "balanced" if is_imbalanced else "none"
        metric = Sweep(metric=metric, space=values["sweep.space"]).ranking_metric
    if is_imbalanced and metric == "val/accuracy" and origins.get("sweep.metric") != "user":
        defaults["sweep.metric"] = "val/balanced_accuracy"
    return defaults


def _needs_muon_routing(config: Config) -> bool:
    has_many_types = config.model.get("primary_types", 0) >= MUON_ROUTING_MIN_TYPES
    return config.optim.name == "muon" and "routing" in config.model and has_many_types


def _derive_asha_grace(config: Config) -> int:
    """Return the first epoch after the longest warm-up, before which scores predict little."""
    trials = iter_boundary_configs(config, ["optim.warmup", "train.epochs"])
    warmup_epochs = max(round(trial.optim.warmup * trial.train.epochs, 6) for trial in trials)
    return math.ceil(warmup_epochs) + 1
