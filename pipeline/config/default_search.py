"""The search of a sweep whose settings define no `sweep.space`."""

from collections.abc import Collection
from typing import Any

from pipeline.config.effects import count_cached_views, get_effective_settings
from pipeline.config.schema import Config, Sweep

LEARNING_RATE_RANGES = {"adam": [3e-4, 3e-3], "muon": [3e-3, 3e-2], "sgd": [1e-2, 0.3]}
# On cached features a trial takes seconds, so every combination is trained to the end.
HEAD_SEARCH = {"sweep.scheduler": "none", "sweep.min_validation": 300}
HEAD_CHOICES: dict[str, list[Any]] = {
    "model.kind": ["capsnet", "linear"],
    "model.feature_depths": [1, 4],
    "model.pool": [1, 2],
    "optim.weight_decay": [0, 3],
    "train.class_weights": ["none", "balanced"],
}
# The user's other `model.` settings configure a particular head, which is then not varied.
FEATURE_KEYS = ("model.stem", "model.backbone", "model.feature_dropout", *HEAD_CHOICES)


def get_default_search(config: Config) -> dict[str, Any]:
    """Return `sweep.space` and the other `sweep.` settings to use with `config`, by dotted key."""
    has_fixed_architecture = config.train.init_from or config.sweep.scheduler == "pbt"
    can_vary_head = not has_fixed_architecture and count_cached_views(config)
    user_keys = {key for key, origin in config.origins.items() if origin == "user"}
    space = _get_head_space(config, user_keys) if can_vary_head else {}
    if not space:
        return {"sweep.space": _get_training_space(config)}
    values = HEAD_SEARCH | ({} if "sweep.trials" in user_keys else {"sweep.search": "grid"})
    return {key: values[key] for key in values if key not in user_keys} | {"sweep.space": space}


def _get_training_space(config: Config) -> dict[str, Any]:
    """Return the space for training a fixed architecture, without ineffective dimensions."""
    space = {
        "optim.lr": {"loguniform": LEARNING_RATE_RANGES[config.optim.name]},
        "loss.reconstruction_weight": {"loguniform": [1e-4, 2e-3]},
        "model.routing_iterations": {"choice": [1, 2, 3]},
    }
    effective_settings = get_effective_settings(config)
    return {key: dimension for key, dimension in space.items() if key in effective_settings}


def _get_head_space(config: Config, user_keys: Collection[str]) -> dict[str, Any]:
    """Return the dimensions of `HEAD_CHOICES` that are compatible with the user's settings."""
    space: dict[str, Any] = {key: {"choice": values} for key, values in HEAD_CHOICES.items()}
    fixed_keys = set(user_keys)
    if any(key.startswith("model.") and key not in FEATURE_KEYS for key in user_keys):
        fixed_keys |= {"model.kind", "model.pool"}
    if config.optim.name == "sgd":  # its weight decay is an L2 penalty, on another scale
        fixed_keys.add("optim.weight_decay")
    if "sweep.metric" in user_keys:
        fixed_keys.update(Sweep(space=space).list_keys_changing_metric(config.sweep.metric))
    if "sweep.metric" not in user_keys or config.sweep.metric == "val/accuracy":
        fixed_keys.add("train.class_weights")  # they lower the accuracy, which ranks the trials
    return {key: dimension for key, dimension in space.items() if key not in fixed_keys}
