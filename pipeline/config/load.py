"""Load a command's config: what its file extends, the file, and then the overrides."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from pipeline.config.default_search import get_default_search
from pipeline.config.devices import DEVICE_SETTING, GPUS_SETTING, resolve_device_name
from pipeline.config.keys import check_key, flatten, get_defaults, is_in_section, is_run_metadata
from pipeline.config.overrides import Overrides, list_plugin_entries, parse_overrides
from pipeline.config.plugins import load_catalog, read_plugins, reject_local_parts
from pipeline.config.points import set_distinct_count
from pipeline.config.resolve import Layer, resolve_config
from pipeline.config.schema import READING_FIELDS, Config, Data
from pipeline.config.sweep_checks import check_sweep
from pipeline.config.validate import validate_config
from pipeline.config.yaml_files import iter_file_layers
from pipeline.errors import InputError

SPACE_KEY = "sweep.space"
SINGLE_POINT = {SPACE_KEY: {}, "sweep.search": "grid", "sweep.scheduler": "none"}
SINGLE_RUN = {"sweep.repeats": 1, "sweep.folds": 1}
EVALUATION_KEYS = [
    f"data.{name}" for name in READING_FIELDS if name not in ("val_path", "test_path")
]


def load_config(
    source: str | Path,
    overrides: Overrides = (),
    *,
    sweep: bool = False,
    seeds: int | None = None,
    folds: int | None = None,
    base: Mapping[str, Any] | None = None,
) -> Config:
    """Return the validated config for a shipped name or a YAML file.

    Args:
        source: The name or the path.
        overrides: The user's settings, which replace those of the file.
        sweep: Whether to keep the search space. A sweep without one gets the default space,
            unless it has `seeds` or `folds`.
        seeds: The option `--seeds`.
        folds: The option `--folds`.
        base: Settings that apply after the file and before `overrides`.

    Raises:
        InputError: The file, a plug-in or a setting is invalid.
    """
    file_layers = list(iter_file_layers(str(source), Path.cwd()))
    user_layers = parse_overrides(overrides)
    file_layers += parse_overrides(base or {}) + _get_environment_layers()
    has_space = sweep and any(map(_defines_space, file_layers + user_layers))
    option_values = _get_option_values(seeds, folds, has_space, user_layers)
    if not sweep:
        option_values = SINGLE_POINT | SINGLE_RUN | option_values
    elif not option_values and not has_space:
        single_point = _resolve_layers([*file_layers, *user_layers, Layer(None, {SPACE_KEY: {}})])
        file_layers.append(Layer("recipe", get_default_search(single_point)))
    config = _resolve_layers([*file_layers, *user_layers, Layer("recipe", option_values)])
    check_sweep(config)
    return set_distinct_count(config)


def amend_config(config: Config, overrides: Overrides) -> Config:
    """Return a stored `config` with `overrides`. Its plug-ins stay, and must be passed again."""
    layers = _get_environment_layers() + parse_overrides(overrides)
    return _resolve_layers(layers, config)


def parse_data_overrides(overrides: Overrides) -> Data | None:
    """Return the dataset to evaluate on that `overrides` describe, or None if they describe none.

    Raises:
        InputError: A key is not among `EVALUATION_KEYS`, or a value is invalid.
    """
    values: dict[str, Any] = {}
    for layer in parse_overrides(overrides):
        values |= layer.values
    plugins = read_plugins(list_plugin_entries(values.pop("plugins", ())))
    values.pop(DEVICE_SETTING, None)
    catalog = load_catalog(plugins)
    defaults = get_defaults(catalog)
    dataset = catalog.get(("dataset", str(values.get("data.name"))))
    for key in values:
        check_key(key, defaults)
        if key not in EVALUATION_KEYS and not (dataset and key in dataset.settings_by_key):
            raise InputError(f"{key} has no effect here. Set {', '.join(EVALUATION_KEYS)}.")
    return validate_config({"data.name": "folder"} | values, None, plugins).data if values else None


def _get_environment_layers() -> list[Layer]:
    device = resolve_device_name()
    return [Layer("user", {DEVICE_SETTING: device})] if device else []


def _defines_space(layer: Layer) -> bool:
    return any(
        is_in_section(key, SPACE_KEY) and value is not None for key, value in layer.values.items()
    )


def _get_option_values(
    seeds: int | None, folds: int | None, has_space: bool, user_layers: Sequence[Layer]
) -> dict[str, Any]:
    """Return the settings that `--seeds` and `--folds` imply, which no override may contradict."""
    options = {"sweep.repeats": seeds, "sweep.folds": folds}
    values: dict[str, Any] = {key: value for key, value in options.items() if value is not None}
    if values and not has_space:
        values |= SINGLE_POINT | {"sweep.trials": 1}
    for layer in user_layers:
        for key, value in layer.values.items():
            if values.get(key, value) != value:
                option = "--seeds" if folds is None else "--folds"
                raise InputError(
                    f"{option} and {key}={value} contradict each other. To search with several "
                    "seeds or folds for each point, use sweep.repeats=N or sweep.folds=K instead."
                )
    return values


def _resolve_layers(layers: Sequence[Layer], base: Config | None = None) -> Config:
    """Execute the plug-ins that `layers` name, merge their search spaces, and resolve the rest."""
    plugin_values = [layer.values["plugins"] for layer in layers if "plugins" in layer.values]
    plugins = read_plugins(list_plugin_entries(plugin_values[-1] if plugin_values else ()))
    if base:
        plugins = base.code
    reject_local_parts(layers, plugins)
    defaults = get_defaults(load_catalog(plugins))
    space: dict[str, Any] = base.to_nested_dict()["sweep"]["space"] if base else {}
    tags = base.tags if base else {}
    fixed_layers = []
    for origin, values in layers:
        space = _update_space(space, values, defaults)
        tags = _update_tags(tags, values)
        fixed_values = {
            key: value
            for key, value in values.items()
            if not (is_in_section(key, SPACE_KEY) or is_in_section(key, "tags"))
        }
        fixed_layers.append(Layer(origin, fixed_values))
    plugin_paths = [plugin.path for plugin in plugins]
    merged = Layer(None, {SPACE_KEY: space, "tags": tags, "plugins": plugin_paths})
    return resolve_config(base, [*fixed_layers, merged], plugins=plugins)


def _update_tags(tags: Mapping[str, str], values: Mapping[str, Any]) -> dict[str, str]:
    """Return `tags` with those of one layer's `values`. A null value removes a tag."""
    layer_tags = values.get("tags") or {}
    if not isinstance(layer_tags, Mapping):
        raise InputError(f"Set tags as tags.KEY=VALUE, not tags={layer_tags}.")
    dotted_values = flatten(layer_tags, "tags.") | dict(values)
    merged_tags = dict(tags) | {
        key.removeprefix("tags."): value
        for key, value in dotted_values.items()
        if key.startswith("tags.")
    }
    return {key: str(value) for key, value in merged_tags.items() if value is not None}


def _update_space(
    space: Mapping[str, Any], values: Mapping[str, Any], defaults: Mapping[str, Any]
) -> dict[str, Any]:
    """Return `space` after one layer's `values`.

    `sweep.space` replaces it, and `sweep.space.KEY` sets one dimension or, with null, removes it.
    A fixed value for a key removes that key's dimension.
    """
    fixed_keys = list(values)
    if values.get(DEVICE_SETTING, "auto") != "auto":  # the device implies a GPU count
        fixed_keys.append(GPUS_SETTING)
    if SPACE_KEY in values:
        dimensions = _parse_dimensions(values[SPACE_KEY] or {}, defaults)
    else:
        dimensions = {
            key: dimension
            for key, dimension in space.items()
            if not any(is_in_section(key, fixed_key) for fixed_key in fixed_keys)
        }
    prefix = f"{SPACE_KEY}."
    added = {key.removeprefix(prefix): values[key] for key in values if key.startswith(prefix)}
    dimensions |= _parse_dimensions(added, defaults)
    return {key: dimension for key, dimension in dimensions.items() if dimension is not None}


def _parse_dimensions(space: Any, defaults: Mapping[str, Any]) -> dict[str, Any]:
    """Return `{key: {distribution: values}}`, whether `space` has nested or dotted keys."""
    if not isinstance(space, Mapping):
        raise InputError(
            f"{SPACE_KEY} must map keys to values, as in optim.lr: {{choice: [0.001, 0.01]}}, "
            f"not {space!r}."
        )
    dimensions: dict[str, Any] = {}
    for path, values in flatten(space).items():
        key, _, distribution = path.rpartition(".")
        if is_run_metadata(path) or is_run_metadata(key):
            raise InputError(f"{SPACE_KEY} cannot vary name or tags: they label the whole sweep.")
        if path in defaults or path == "data.augment" or not key:
            check_key(path, defaults)
            dimensions[path] = values
        else:
            check_key(key if key in defaults or "." in key else path, defaults)
            dimensions[key] = (dimensions.get(key) or {}) | {distribution: values}
    return dimensions
