"""Adapt a config to the parent model that `train.init_from` names."""

from typing import TYPE_CHECKING, Any, NamedTuple

from pipeline.config.devices import override_device
from pipeline.config.keys import get_settings
from pipeline.config.resolve import apply_params, iter_boundary_configs
from pipeline.config.schema import Config
from pipeline.console import show_spinner
from pipeline.data.load import inherit_settings
from pipeline.data.manifest import Manifest
from pipeline.errors import InputError, format_items
from pipeline.training.storage import INITIAL_CHECKPOINT_NAME, TrialFiles

if TYPE_CHECKING:
    from capsnet.serving.predictor import Predictor

# These may differ from the parent model's, because they change no weight's shape.
SHAPE_INDEPENDENT_KEYS = (
    "model.routing_iterations",
    "model.init",
    "model.inverse_temperature",
    "model.primary_scale",
    "model.routing_scale",
    "model.vote_gain",
    "model.trained_stages",
    "model.feature_dropout",
)


class FineTuningSetup(NamedTuple):
    """An adapted config, the parent's checkpoint, and the manifests of it and its ancestors."""

    config: Config
    checkpoint: memoryview | None = None
    history: tuple[Manifest, ...] = ()


def prepare_fine_tuning(config: Config, stored_checkpoint: bytes | None = None) -> FineTuningSetup:
    """Load the parent model, if `config` has one, and inherit its architecture and preprocessing.

    `stored_checkpoint` is a copy of the parent's checkpoint, to use instead of `train.init_from`.

    Raises:
        InputError: The parent cannot be loaded, or a user's setting is incompatible with it.
    """
    parent_reference = config.train.init_from
    if parent_reference is None:
        return FineTuningSetup(config)
    with show_spinner("Loading the train.init_from model"), override_device("cpu"):
        from capsnet.checkpoint import serialize_checkpoint
        from pipeline.evaluation import model_data
        from pipeline.inference import model_loading
        from pipeline.training.provenance import pack_manifests

        if stored_checkpoint:
            parent = model_loading.load_predictor(stored_checkpoint, parent_reference)
        else:
            parent = model_loading.open_model(parent_reference)
    if parent.member_run_ids:
        raise InputError(
            f"train.init_from={parent_reference} is an ensemble, and training starts from one "
            f"network. Set it to the run id of a member: {format_items(parent.member_run_ids)}."
        )
    config = _inherit_model_settings(config, parent)
    config = _inherit_data_group(config, parent)
    history = model_data.get_manifests(parent, config.data.source)
    checkpoint = serialize_checkpoint({**parent.checkpoint, "manifests": pack_manifests(history)})
    return FineTuningSetup(config, checkpoint, tuple(history))


def load_parent_history(config: Config, files: TrialFiles) -> tuple[Manifest, ...]:
    """Return the manifests in the sweep's copy of its parent model in `files`, for a resume."""
    if config.train.init_from is None:
        return ()
    from capsnet.checkpoint import deserialize_checkpoint
    from pipeline.training.provenance import read_manifests

    return tuple(read_manifests(deserialize_checkpoint(files.read(INITIAL_CHECKPOINT_NAME))))


def _inherit_model_settings(config: Config, parent: "Predictor") -> Config:
    """Default `model.*` to the values of `parent`, and set its preprocessing."""
    from pipeline.evaluation.model_inputs import get_preprocessing

    channels, *image_size = get_preprocessing(parent, config.data).shape
    preprocessing = {
        "data.channels": channels,
        "data.image_size": image_size,
        "data.resize": parent.preprocessing.resize,
    }
    parent_values = {f"model.{key}": value for key, value in parent.net.settings.items()}
    parent_values |= preprocessing
    defaults = {
        key: value for key, value in parent_values.items() if config.origins.get(key) != "user"
    }
    adapted_config = apply_params(config, defaults, "recipe")
    normalized_values = get_settings(apply_params(config, parent_values))
    required_values = {
        key: value
        for key, value in normalized_values.items()
        if key in parent_values and key not in SHAPE_INDEPENDENT_KEYS
    }
    _check_required_values(adapted_config, required_values)
    return apply_params(adapted_config, preprocessing)


def _check_required_values(config: Config, required_values: dict[str, Any]) -> None:
    for boundary_config in iter_boundary_configs(config):
        for key, value in get_settings(boundary_config).items():
            if key in required_values and value not in (None, required_values[key]):
                raise InputError(
                    f"train.init_from={config.train.init_from} has {key}={required_values[key]}, "
                    f"which conflicts with {key}={value}. Remove that setting."
                )


def _inherit_data_group(config: Config, parent: "Predictor") -> Config:
    """Default `data.group` to the one that `parent` was trained with."""
    from pipeline.evaluation.model_inputs import get_data_settings

    parent_data = get_data_settings(parent)
    if not parent_data:
        return config
    group = inherit_settings(config.data, parent_data.model_dump(), ["group"]).group
    if group in (config.data.group, "none"):
        return config
    return apply_params(config, {"data.group": group}, "recipe")
