"""Every setting, with its default and its limits. docs/configuration.md describes them."""

import math
import posixpath
import re
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    field_serializer,
    field_validator,
    model_validator,
)

from capsnet.optimizer_settings import OptimizerSettings
from capsnet.plugins import Plugin
from capsnet.serving.devices import DeviceError, check_device_name
from capsnet.validation import SECTION_CONFIG, Format
from pipeline.config.locations import normalize_location
from pipeline.config.space import Dimension

MAX_TRIALS = 10_000
MAX_EPOCHS = 100_000
MAX_IMAGE_SIDE = 1024
MAX_FOLDS = 100
# MLflow's limits for a tag key. The characters are the body of a regular expression's class.
MAX_TAG_KEY_LENGTH = 250
TAG_KEY_CHARACTERS = r"\w.:/ -"
MAX_TAG_VALUE_LENGTH = 5000
RESERVED_TAG_PREFIXES = ("mlflow.", "capsnet.", "version.", "data.fingerprint.")
FIXED_METRICS = ("val/accuracy", "val/balanced_accuracy", "val/auc", "val/f1")
LOSS_METRICS = ("val/loss", "val/margin_loss", "val/reconstruction_loss")
# The keys that change the definition of the classification loss.
CLASSIFICATION_KEYS = (
    "model.kind",
    "model.primary",
    "model.layers",
    "model.routing",
    "model.class_scores",
    "train.class_weights",
)
# The keys that change the definition of the reconstruction loss.
RECONSTRUCTION_KEYS = (
    "model.kind",
    "model.decoder",
    "loss.reconstruction_weight",
    "loss.reconstruction_values",
    "data.image_size",
    "data.resize",
    "data.channels",
    "data.pixel_range",
    "data.window",
)
LOCATION_FIELDS = ("path", "val_path", "test_path", "image_folder")
# The fields of `Data` that decide which images and labels are read.
READING_FIELDS = (
    *("name", "viewpoints", *LOCATION_FIELDS, "exclude", "group"),
    *("image_column", "label_columns", "label_separator", "label_map", "table_shape", "axes"),
)
PREPROCESSING_FIELDS = ("extra_band", "pixel_range", "window", "channels", "image_size", "resize")
SECONDS_PER_UNIT = {"s": 1, "m": 60, "min": 60, "h": 3600, "d": 86400}

Count = Annotated[int, Field(ge=1)]
ImageSide = Annotated[int, Field(ge=1, le=MAX_IMAGE_SIDE)]
Text = Annotated[str, Field(min_length=1)]
GpuFraction = Annotated[
    Annotated[float, Field(ge=0, le=1)] | Literal["auto"], Format("a number from 0 to 1, or auto")
]
# "recipe" marks a shipped file's value, and one that is implied by an option or by the data.
Origin = Literal["recipe", "user"]
DataName = Literal[
    "digits",
    "mnist",
    "fashion-mnist",
    "kmnist",
    "cifar10",
    "cifar100",
    "svhn",
    "smallnorb",
    "multimnist",
    "placed-mnist",
    "affine-mnist",
    "affnist",
    "folder",
]


def _is_none(value: Any) -> bool:
    """Treat `null`, `off` and `none` alike, which YAML parses as None, False and a string."""
    return value is None or value is False or str(value).lower() == "none"


NONE_AS_TEXT = BeforeValidator(lambda value: "none" if _is_none(value) else value)


class Section(BaseModel):
    """An immutable group of settings, which rejects unknown keys."""

    model_config = SECTION_CONFIG


class Augment(Section):
    """The section `data.augment`."""

    model_config = ConfigDict(extra="allow")  # the settings of the `custom` part

    shift: float = Field(0.1, ge=0, le=1)
    rotate: float = Field(0.0, ge=0, le=180)
    rotate_probability: float = Field(1.0, ge=0, le=1)
    scale: float = Field(0.0, ge=0, lt=1)
    shear: float = Field(0.0, ge=0, le=60)
    stretch: float = Field(0.0, ge=0, lt=1)
    squeeze: float = Field(0.0, ge=0, lt=1)
    margin_shift: float = Field(0.0, ge=0, le=1)
    distribution: Literal["uniform", "normal"] = "uniform"
    flip: bool = False
    whole_pixels: bool = False
    erase: float = Field(0.0, ge=0, le=1)
    erase_size: float = Field(0.5, gt=0, le=1)
    cutout: float = Field(0.0, ge=0, le=0.5)
    crop: float = Field(1.0, gt=0, le=1)
    colour: float = Field(0.0, ge=0, le=1)
    hue: float = Field(0.0, ge=0, le=0.5)
    custom: str = "none"


class Data(Section):
    """The section `data`: which images are read, and how they are preprocessed and split."""

    model_config = ConfigDict(extra="allow")  # the settings of a plug-in's dataset

    name: DataName | str = "digits"
    viewpoints: Literal["all", "azimuth", "elevation"] = "all"
    path: str | None = None
    val_path: str | None = None
    test_path: str | None = None
    exclude: tuple[Text, ...] | None = None
    official_split: bool | None = None
    group: Annotated[Text, NONE_AS_TEXT] = "auto"
    image_column: Text | None = None
    label_columns: tuple[Text, ...] | None = None
    label_separator: Text | None = None
    label_map: tuple[tuple[str, Text | None], ...] | None = None  # pairs, so that it is hashable
    image_folder: str | None = None
    axes: Literal["NHW", "NHWC", "NCHW"] | None = None
    table_shape: Annotated[tuple[Count, ...], Field(min_length=2, max_length=3)] | None = None
    extra_band: Literal["alpha", "data"] | None = None
    pixel_range: tuple[float, float] | None = None
    window: tuple[float, float] | None = None
    channels: Count | None = None
    image_size: tuple[ImageSide, ImageSide] | None = None
    resize: Literal["stretch", "pad", "crop"] = "stretch"
    limit: Count | None = None
    validation: float = Field(0.1, gt=0, lt=1)
    split_seed: int = Field(0, ge=0, lt=2**32)
    fold: str | None = None
    augment: Augment | None = Augment()

    @field_validator("label_map", mode="before")
    @classmethod
    def _convert_label_map(cls, mapping: Any) -> Any:
        if mapping is None or isinstance(mapping, tuple):
            return mapping
        if not isinstance(mapping, dict):
            raise ValueError(
                f"write a mapping such as {{kitten: cat, blurry: null}}, not {mapping}"
            )
        if any(isinstance(item, bool) for pair in mapping.items() for item in pair):
            raise ValueError("put yes, no, true, false, on and off in quotes")
        if any(isinstance(item, float) and item % 1 for pair in mapping.items() for item in pair):
            raise ValueError("put names such as 1.10 in quotes")
        return sorted(mapping.items(), key=lambda pair: str(pair[0]))

    @field_serializer("label_map")
    def _serialize_label_map(self, pairs: Any) -> dict[str, str | None] | None:
        return None if pairs is None else dict(pairs)

    @field_validator("label_columns", "exclude", mode="before")
    @classmethod
    def _wrap_single_item(cls, value: Any) -> Any:
        return (value,) if isinstance(value, str | int) else value

    @field_validator("pixel_range")
    @classmethod
    def _check_pixel_range(cls, bounds: tuple[float, float] | None) -> tuple[float, float] | None:
        if bounds and bounds[0] >= bounds[1]:
            raise ValueError(f"black ({bounds[0]:g}) must be less than white ({bounds[1]:g})")
        return bounds

    @field_validator("window")
    @classmethod
    def _check_window(cls, window: tuple[float, float] | None) -> tuple[float, float] | None:
        if window and window[1] <= 0:
            raise ValueError(f"write [center, width] with a positive width, not {window[1]:g}")
        return window

    @field_validator("fold")
    @classmethod
    def _check_fold(cls, fold: str | None) -> str | None:
        match = re.fullmatch(r"(\d+)/(\d+)", fold or "1/2")
        if not match or not 1 <= int(match[1]) <= int(match[2]) or int(match[2]) < 2:
            raise ValueError(
                f"write 2/5 for the second of five folds, not {fold}, or use --folds 5 for all"
            )
        return fold

    @field_validator("limit", "augment", mode="before")
    @classmethod
    def _parse_optional(cls, value: Any) -> Any:
        return None if _is_none(value) else value

    @field_validator("image_size", mode="before")
    @classmethod
    def _parse_image_size(cls, value: Any) -> Any:
        if value == "auto" or _is_none(value):
            return None
        if isinstance(value, str) and (sides := re.fullmatch(r"(\d+) *[x×] *(\d+)", value)):
            return sides.groups()
        return value if isinstance(value, list | tuple) else (value, value)

    @field_validator(*LOCATION_FIELDS)
    @classmethod
    def _resolve_path(cls, path: str | None) -> str | None:
        return path and normalize_location(path)

    @model_validator(mode="after")
    def _check_source_fields(self) -> Self:
        if self.name != "smallnorb" and self.viewpoints != "all":
            raise ValueError(f"data.viewpoints needs data.name=smallnorb, not {self.name}")
        if self.name == "folder" and not self.path:
            raise ValueError("data.name=folder needs the location of your images, as data.path=DIR")
        if self.name != "folder" and self.path:
            raise ValueError(
                f"data.path is for your own images, but data.name is {self.name}. "
                "Use the recipe `folder` or `photos` (in a file: `extends: folder`), or point "
                "CAPSNET_DATA at downloaded sets"
            )
        if self.name != "folder" and self.group not in ("auto", "none"):
            raise ValueError(f"data.group is for your own images, but data.name is {self.name}")
        for name in "val_path", "test_path", "exclude", "axes", "window":
            if self.name != "folder" and getattr(self, name):
                raise ValueError(
                    f"data.{name} is for your own images, but data.name is {self.name}"
                )
        if self.window and self.pixel_range:
            raise ValueError("data.window and data.pixel_range both set black and white. Unset one")
        return self

    @property
    def fold_number_and_count(self) -> tuple[int, int]:
        """The fold's number, from 1, and the fold count."""
        number, _, folds = (self.fold or "1/1").partition("/")
        return int(number), int(folds)

    @property
    def source(self) -> Self:
        """The settings that decide the arrays and their splits, without those applied later."""
        return self.model_copy(update={"limit": None, "augment": None})

    @property
    def without_splits(self) -> Self:
        """The settings that decide the decoded images alone."""
        fields = {*READING_FIELDS, *PREPROCESSING_FIELDS, *(self.model_extra or ())}
        return self.model_validate(self.model_dump(include=fields))


class Train(Section):
    """The section `train`: one trial's duration, resources and decision threshold."""

    epochs: int = Field(50, ge=1, le=MAX_EPOCHS)
    batch_size: Count = 100
    class_weights: Annotated[Literal["auto", "none", "balanced"], NONE_AS_TEXT] = "auto"
    patience: Count | None = None
    precision: Literal["auto", "fp32", "bf16"] = "auto"
    device: str = "auto"
    workers: int = Field(1, ge=1, le=1024)
    cpus_per_worker: Count | None = None
    gpus_per_worker: GpuFraction | None = None
    retries: int = Field(3, ge=0)
    timeout: float = Field(600, ge=1, le=1e6)
    refit_epoch: Count | None = None
    init_from: str | None = None
    cached_views: int = Field(1, ge=0, le=100)
    sensitivity: Annotated[float, Field(gt=0, le=1)] | None = None
    positive: Text | None = None

    @field_validator("patience", "cpus_per_worker", "refit_epoch", "sensitivity", mode="before")
    @classmethod
    def _parse_optional(cls, value: Any) -> Any:
        return None if value == "auto" or _is_none(value) else value

    @field_validator("gpus_per_worker", mode="before")
    @classmethod
    def _parse_gpus_per_worker(cls, value: Any) -> Any:
        return None if _is_none(value) else value

    @field_validator("device", mode="before")
    @classmethod
    def _check_device(cls, value: Any) -> str:
        try:
            return check_device_name(str(value), "the value")
        except DeviceError as error:
            raise ValueError(str(error)) from None

    @model_validator(mode="after")
    def _check_gpus_match_device(self) -> Self:
        if self.device != "auto" and (self.device == "cpu") != (self.gpus_per_worker == 0):
            raise ValueError(
                f"device={self.device} (also set by --device and CAPSNET_DEVICE) contradicts "
                f"gpus_per_worker={self.gpus_per_worker}. Set train.device alone"
            )
        if self.device.startswith("cuda:") and self.workers > 1:
            raise ValueError(
                f"device={self.device} is one GPU, but workers={self.workers} needs one for each. "
                "Set device=cuda, and select the GPUs with CUDA_VISIBLE_DEVICES"
            )
        return self

    @property
    def has_automatic_gpus(self) -> bool:
        """Whether `gpus_per_worker` follows from the hardware."""
        return self.gpus_per_worker in (None, "auto")

    @property
    def last_epoch(self) -> int:
        return min(self.epochs, self.refit_epoch or self.epochs)

    @model_validator(mode="after")
    def _check_workers(self) -> Self:
        if self.workers > self.batch_size:
            raise ValueError(
                f"{self.workers} workers cannot share a batch_size of {self.batch_size}"
            )
        if self.workers > 1 and not self.has_automatic_gpus and self.gpus_per_worker not in (0, 1):
            raise ValueError(
                "the workers of one trial cannot share a GPU. "
                "Set gpus_per_worker=1, or workers=1 to let trials share one"
            )
        return self


def _changes_metric(key: str, metric: str) -> bool:
    """Return whether trials that differ in the setting `key` define `metric` differently."""
    changes_reconstruction = key in RECONSTRUCTION_KEYS
    is_loss_setting = key.startswith("loss.") and not changes_reconstruction
    changes_classification = key in CLASSIFICATION_KEYS or is_loss_setting
    if metric == "val/loss":
        return changes_classification or changes_reconstruction
    if metric == "val/margin_loss":
        return changes_classification
    if metric == "val/reconstruction_loss":
        return changes_reconstruction
    return key.startswith("metric.") and metric not in FIXED_METRICS


class Sweep(Section):
    """The section `sweep`: the search, its scheduler and its budget."""

    trials: Count = 8
    search: Literal["random", "grid", "optuna"] = "optuna"
    scheduler: Annotated[Literal["none", "asha", "pbt"], NONE_AS_TEXT] = "asha"
    metric: str = "val/accuracy"
    repeats: Count = 1
    folds: int = Field(1, ge=1, le=MAX_FOLDS)
    min_validation: int = Field(0, ge=0)
    concurrency: Count | None = None
    time_budget: Annotated[float, Field(gt=0, le=1e9)] | None = None
    keep: Count | None = None
    asha_grace: Count = 1
    asha_reduction: int = Field(3, ge=2)
    pbt_interval: Count = 1
    space: dict[str, Dimension] = {}
    # Not a setting: the number of points that train different models, if the trials cover them all.
    distinct: int | None = None

    @field_validator("time_budget", mode="before")
    @classmethod
    def _parse_duration(cls, value: Any) -> Any:
        if _is_none(value):
            return None
        if not isinstance(value, str):
            return value
        if not (match := re.fullmatch(r"(\d+\.?\d*) *(s|m|min|h|d)?", value.strip().lower())):
            raise ValueError(f"write a duration such as 90s, 45m or 1.5h, not {value!r}")
        return float(match[1]) * SECONDS_PER_UNIT[match[2] or "s"]

    @property
    def grid_size(self) -> int:
        """How many points the space has, or 0 if a dimension is continuous."""
        return math.prod(len(dimension.values or ()) for dimension in self.space.values())

    @property
    def point_count(self) -> int:
        """How many points of the space are tried."""
        requested_count = self.grid_size if self.search == "grid" else self.trials
        return min(requested_count, self.distinct or requested_count)

    @property
    def runs_per_point(self) -> int:
        return self.repeats * self.folds

    @property
    def trial_count(self) -> int:
        return self.point_count * self.runs_per_point

    @property
    def uses_pruning(self) -> bool:
        """Whether ASHA stops trials early.

        A mean over seeds or folds needs every run complete, and only points with the same
        `data.limit` are compared.
        """
        varies_only_limit = self.space.keys() == {"data.limit"}
        return self.scheduler == "asha" and self.runs_per_point == 1 and not varies_only_limit

    def list_keys_changing_metric(self, metric: str) -> list[str]:
        """Return the keys of the search space that change the definition of `metric`."""
        return [key for key in self.space if _changes_metric(key, metric)]

    @property
    def ranking_metric(self) -> str:
        """The metric that ranks trials: accuracy, if they define `metric` differently."""
        return "val/accuracy" if self.list_keys_changing_metric(self.metric) else self.metric


class Config(Section):
    """All settings of a run or a sweep. `resolve_config` creates it."""

    seed: int = Field(0, ge=0, lt=2**31)
    experiment: Annotated[str, Field(min_length=1, max_length=200)] | None = None
    name: Annotated[str, Field(min_length=1, max_length=200)] | None = None
    tags: dict[str, Annotated[str, Field(max_length=MAX_TAG_VALUE_LENGTH)]] = {}
    storage: str | None = None
    pictures: bool = True
    plugins: tuple[str, ...] = ()
    data: Data = Data()
    model: dict[str, Any] = {}  # model, loss and metric hold the settings of parts
    loss: dict[str, Any] = {}
    metric: dict[str, Any] = {}
    optim: OptimizerSettings = OptimizerSettings()
    train: Train = Train()
    sweep: Sweep = Sweep()
    origins: dict[str, Origin] = {}  # not a setting: who set each value that is not a default
    code: tuple[Plugin, ...] = ()  # not a setting: the source code of the plug-ins

    def to_nested_dict(self) -> dict[str, Any]:
        """Return the settings as a nested mapping of JSON values."""
        excluded: Any = {"origins": True, "code": True, "sweep": {"distinct"}}
        return self.model_dump(mode="json", exclude=excluded)

    @field_validator("tags")
    @classmethod
    def _check_tag_keys(cls, tags: dict[str, str]) -> dict[str, str]:
        for key in tags:
            if key.startswith(RESERVED_TAG_PREFIXES):
                prefixes = ", ".join(RESERVED_TAG_PREFIXES)
                raise ValueError(f"the key {key!r} has a reserved prefix ({prefixes})")
            is_normal_path = posixpath.normpath(key) == key and not key.startswith((".", "/"))
            pattern = f"[{TAG_KEY_CHARACTERS}]{{1,{MAX_TAG_KEY_LENGTH}}}"
            if not (re.fullmatch(pattern, key) and is_normal_path):
                raise ValueError(
                    f"the key {key!r} must be 1 to {MAX_TAG_KEY_LENGTH} letters, digits, spaces or "
                    "characters of _-.:/ that form a normalized relative path"
                )
        return tags

    @field_validator("storage")
    @classmethod
    def _resolve_storage(cls, location: str | None) -> str | None:
        if location is None or "://" not in location:
            return location and str(Path(location).expanduser().resolve())
        scheme = location.partition("://")[0]
        if scheme != "s3":
            raise ValueError(f"set a directory or s3://BUCKET/PREFIX, not a {scheme}:// URI")
        return location
