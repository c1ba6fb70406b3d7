"""Format a plan as the summary that `--dry-run` and the start of training print."""

import math
from collections.abc import Collection, Iterable, Iterator, Sequence

from pipeline.cluster.resources import NodeGroup, compute_trial_resources, describe_node_groups
from pipeline.cluster.scaling import describe_small_batch
from pipeline.commands.plan import Plan
from pipeline.commands.plan_estimate import describe_duration
from pipeline.config.effects import count_cached_views, get_effective_settings, is_pretrained
from pipeline.config.schema import Config, Sweep
from pipeline.data import summary
from pipeline.data.dataset import Dataset
from pipeline.environment import redact_secrets
from pipeline.sweeps.formatting import format_duration

LABEL_WIDTH = 10


def format_plan(plan: Plan, node_groups: Sequence[NodeGroup] | None) -> list[str]:
    """Return the summary's lines. `node_groups` is None if an autoscaler has yet to start them.

    Raises:
        InputError: A model cannot be built, or a trial can never be scheduled on `node_groups`.
    """
    sweep = plan.config.sweep
    lines = _format_section("Data", _describe_data(plan))
    lines += _format_section("Model", [_describe_models(plan)])
    lines += _format_section("Training", _describe_training(plan))
    lines += _format_section("Resources", [_describe_resources(plan, node_groups)])
    if plan.config.storage:
        lines += _format_section("Storage", [redact_secrets(plan.config.storage)])
    if sweep.trial_count > 1 or sweep.space:
        dimensions = [f"{key}: {dimension}" for key, dimension in sweep.space.items()]
        lines += _format_section("Search", [_describe_search(sweep), *dimensions])
    for note in [*_iter_setting_notes(plan), *_list_scaling_notes(plan, node_groups)]:
        lines += _format_section("Note", [note])
    return lines


def format_dry_run(plan: Plan, node_groups: Sequence[NodeGroup] | None) -> list[str]:
    """Return the lines of `format_plan`, followed by a time estimate from a few timed steps."""
    lines = format_plan(plan, node_groups)
    return lines + _format_section("Time", describe_duration(plan, node_groups))


def _format_section(label: str, texts: Iterable[str]) -> list[str]:
    """Indent `texts`, with `label` before the first."""
    lines = []
    for index, text in enumerate(texts):
        prefix = f"{label}:" if index == 0 else ""
        lines.append(f"{prefix:{LABEL_WIDTH}} {text}")
    return lines


def _describe_data(plan: Plan) -> Iterator[str]:
    config = plan.boundary_configs[0]
    dataset = plan.get_dataset(config)
    yield (
        f"{config.data.name}, {'×'.join(map(str, dataset.image_shape))}, "
        f"{len(dataset.classes)} classes; {len(dataset.train[: config.data.limit]):,} "
        f"training and {len(dataset.val):,} validation images"
    )
    yield from summary.iter_notes(dataset, config.data)


def _describe_models(plan: Plan) -> str:
    """Example: capsnet (deep stem, dynamic/em routing) or cnn (deep stem), 9 to 12 parameters."""
    part_names: dict[str, dict[str, list[str]]] = {}  # by model kind and slot
    for settings in map(get_effective_settings, plan.boundary_configs):
        names_by_slot = part_names.setdefault(settings["model.kind"], {})
        for slot in "stem", "routing":
            if f"model.{slot}" in settings:
                names_by_slot.setdefault(slot, []).append(settings[f"model.{slot}"])
    models = []
    for kind, names_by_slot in part_names.items():
        parts = [
            f"{'/'.join(dict.fromkeys(names))} {slot}" for slot, names in names_by_slot.items()
        ]
        models.append(f"{kind} ({', '.join(parts)})")
    parameter_counts = [size.parameter_count for size in plan.sizes]
    return f"{' or '.join(models)}, {_format_range(parameter_counts)} parameters"


def _describe_training(plan: Plan) -> Iterator[str]:
    configs = plan.boundary_configs
    train = plan.config.train
    optimizers = dict.fromkeys(config.optim.name.title() for config in configs)
    epoch_counts = {config.train.epochs for config in configs}
    learning_rates = [config.optim.lr for config in configs]
    yield (
        f"{_format_range(epoch_counts)} {'epoch' if epoch_counts == {1} else 'epochs'} of "
        f"{' or '.join(optimizers)}, at a learning rate of {_format_range(learning_rates)}"
    )
    yield from dict.fromkeys(map(_describe_backbone, filter(is_pretrained, configs)))
    if train.class_weights == "balanced":
        metric = plan.config.sweep.metric
        yield f"The loss weights all classes equally, and {metric} selects the best epoch"
    if train.refit_epoch:
        yield f"On training and validation images together, up to epoch {train.last_epoch}"
    yield from _describe_threshold(configs[0], plan.get_dataset(configs[0]))


def _describe_backbone(config: Config) -> str:
    trained_stages = config.model["trained_stages"]
    view_count = count_cached_views(config)
    if trained_stages == "all":
        usage = "training all stages at optim.backbone_lr"
    elif trained_stages:
        usage = f"training the last {trained_stages} stage(s) at optim.backbone_lr"
    elif view_count > 1:
        usage = f"frozen, and run once on each image and {view_count - 1} augmented view(s)"
    elif view_count:
        usage = "frozen, and run once on each image, without augmentation"
    else:
        usage = "frozen, and run in each step"
    return f"Backbone {config.model['backbone']}: {usage}"


def _describe_threshold(config: Config, dataset: Dataset) -> Iterator[str]:
    train = config.train
    if train.refit_epoch:
        yield "Without validation images, the model has no calibration and no threshold"
    elif sensitivity := train.sensitivity:
        positive = train.positive or dataset.classes[1]
        class_counts = dataset.snapshot.count_images_per_class(dataset.val)
        positive_count = class_counts[dataset.classes.index(positive)]
        percent = sensitivity * 100
        yield f"The threshold targets a recall of {percent:g}% of {positive!r} (train.positive)"
        max_sensitivity = positive_count / (positive_count + 1)
        if sensitivity > max_sensitivity:
            warning = (
                f"Its {positive_count:,} validation images (data.validation) support only "
                f"{max_sensitivity:.1%}"
            )
            if sensitivity < 1:
                required_count = math.ceil(round(sensitivity / (1 - sensitivity), 6))
                warning += f"; the target needs {required_count}"
            yield warning


def _describe_resources(plan: Plan, node_groups: Sequence[NodeGroup] | None) -> str:
    if node_groups is None:
        return "the autoscaler will be asked for nodes"
    resources = plan.compute_resources(node_groups)
    per_worker = f"{resources.cpus_per_worker} CPU, {resources.gpus_per_worker:g} GPU"
    text = f"{resources.worker_count} × ({per_worker})"
    if plan.config.sweep.trial_count > 1:
        text += f" a trial, {resources.concurrency} at once"
    return f"{text}; {describe_node_groups(node_groups)}"


def _describe_search(sweep: Sweep) -> str:
    counts = {"trials": sweep.point_count, "seeds": sweep.repeats, "folds": sweep.folds}
    factors = [f"{count} {noun}" for noun, count in counts.items() if count > 1]
    if sweep.uses_pruning:
        scheduler = f"ASHA from epoch {sweep.asha_grace}"
        if "data.limit" in sweep.space:
            scheduler += " within each data.limit"
    else:
        scheduler = "PBT" if sweep.scheduler == "pbt" else "no pruning"
    phrases = [
        " × ".join(factors) or "1 trial",
        sweep.search,
        scheduler,
        f"by {sweep.ranking_metric}"
        + (f" (epochs by {sweep.metric})" if sweep.ranking_metric != sweep.metric else ""),
    ]
    if sweep.time_budget:
        phrases.append(f"for {format_duration(sweep.time_budget)}")
    return ", ".join(phrases)


def _iter_setting_notes(plan: Plan) -> Iterator[str]:
    """Yield a note for each setting that probably does not do what the user expects."""
    sweep = plan.config.sweep
    user_keys = [key for key, origin in plan.config.origins.items() if origin == "user"]
    effective_keys = {
        key for config in plan.boundary_configs for key in get_effective_settings(config)
    }
    has_one_cached_view = set(map(count_cached_views, plan.boundary_configs)) == {1}
    for key in dict.fromkeys([*user_keys, *sweep.space]):
        if key not in effective_keys and key.startswith(("model.", "loss.", "optim.")):
            yield f"{key} has no effect on this model"
        elif key.startswith("data.augment.") and has_one_cached_view:
            yield f"{key} has no effect, since train.cached_views is 1"
    requested_count = sweep.grid_size if sweep.search == "grid" else sweep.trials
    if sweep.point_count < requested_count:
        yield f"only {sweep.point_count} points of the space are distinct, and each is trained once"


def _list_scaling_notes(plan: Plan, node_groups: Sequence[NodeGroup] | None) -> list[str]:
    """Return at most one note, about a batch that is too small for `train.workers`."""
    if node_groups is None:
        return []
    for config, size in zip(plan.boundary_configs, plan.sizes, strict=True):
        if is_pretrained(config):
            continue  # a backbone's frozen stages save no activations to estimate from
        resources = compute_trial_resources(config, node_groups, plan.peak_memory_bytes)
        uses_gpu = resources.gpus_per_worker > 0
        if note := describe_small_batch(config.train, size, uses_gpu):
            return [note]
    return []


def _format_range(values: Collection[float]) -> str:
    return " to ".join(f"{value:,}" for value in sorted({min(values), max(values)}))
