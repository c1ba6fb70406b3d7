"""A user's `torch.utils.data.Dataset`, from `@part("dataset", NAME)`.

No file tells whether its data has changed. So one pass hashes every item, and that hash is the
snapshot's key. If no snapshot has the key, a second pass supplies the images and must reproduce the
hashes, which exposes random transforms. Neither pass keeps more than one image in memory.
"""

import hashlib
import re
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property
from itertools import islice, zip_longest
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from capsnet.parts import get_catalog
from capsnet.plugins import Plugin
from capsnet.serving.images import remove_alpha_band
from capsnet.slots import Part
from capsnet.validation import validate_value
from pipeline.config.plugins import BUILTIN_DATASETS, format_plugin_error
from pipeline.data import groups
from pipeline.data.cache import compute_key
from pipeline.data.records import SPLIT_NAMES, DataSource, Record, SourceIndex
from pipeline.data.sources import register_source
from pipeline.data.sources.npz import parse_labels
from pipeline.errors import InputError, format_items

PROBE_COUNT = 16  # items that are read twice first, to reject random transforms early
STANDARD_BAND_COUNTS = (1, 3, 4)
FLOAT_TOLERANCE = 1e-3  # of rounding errors beyond 0..1


class _Item(NamedTuple):
    name: str
    digest: str  # of the image
    band_count: int
    label: Any  # a number, a string or a list
    group: str


@register_source
class PluginDatasetSource(DataSource):
    @staticmethod
    def accepts(location: str) -> bool:
        return location not in BUILTIN_DATASETS and bool(re.fullmatch(r"[\w-]+", location))

    def list_files(self) -> list[Path]:
        return []

    def hash_content(self) -> str:
        return compute_key(self._items, self.read_index())

    def read_index(self) -> SourceIndex:
        return self._index

    def iter_images(self) -> Iterator[np.ndarray]:
        # The preprocessing takes the band count from the first array.
        has_color = any(item.band_count == 3 for items in self._items.values() for item in items)
        for split_name, items in self._items.items():
            for expected, pair in zip_longest(items, self._iter_items(split_name)):
                self._check_repeatable(expected, pair and pair[0])
                image = pair[1]
                yield image.repeat(3, 2) if has_color and image.shape[2] == 1 else image

    @cached_property
    def _part(self) -> Part:
        if not (part := get_catalog().get(("dataset", self.location))):
            raise InputError(
                f"The dataset {self.location} is defined by a plug-in, and code runs only when you "
                "pass it: add --plugin FILE (from Python, plugins=[...]). The original file is "
                "among its MLflow run's artifacts, under plugins/."
            )
        return part

    @cached_property
    def _datasets(self) -> dict[str, Any]:
        """The user's datasets by split name, which is "" if the part returns only one."""
        from torch.utils.data import DataLoader

        part, values = self._part, self.data.model_extra or {}
        with self._wrap_plugin_errors(self.location):
            settings = {
                name: validate_value(f"data.{name}", values.get(name, default), annotation)
                for name, (annotation, default) in part.settings.items()
            }
            result = part.load_implementation()(**settings)
        if isinstance(result, Mapping) and not (result and result.keys() <= SPLIT_NAMES.keys()):
            raise InputError(
                f"The dataset {self.location} returns a dict with the keys {format_items(result)}, "
                "but only train, val and test are splits."
            )
        datasets = dict(result) if isinstance(result, Mapping) else {"": result}
        for dataset in datasets.values():
            is_iterable = hasattr(dataset, "__getitem__") or hasattr(dataset, "__iter__")
            if not is_iterable or isinstance(dataset, DataLoader | Iterator | tuple):
                raise InputError(
                    f"The dataset {self.location} must return a Dataset that can be read "
                    f"repeatedly, or a dict of them by split, not a {type(dataset).__name__}."
                )
        return datasets

    @cached_property
    def _items(self) -> dict[str, list[_Item]]:
        items: dict[str, list[_Item]] = {}
        for split_name in self._datasets:
            probed = [item for item, _ in islice(self._iter_items(split_name), PROBE_COUNT)]
            items[split_name] = []
            for index, (item, _) in enumerate(self._iter_items(split_name)):
                if index < len(probed):
                    self._check_repeatable(probed[index], item)
                items[split_name].append(item)
            if not items[split_name]:
                self._check_repeatable(probed[0] if probed else None, None)
                raise InputError(f"The dataset {self._get_name(split_name)} has no items.")
        return items

    @cached_property
    def _index(self) -> SourceIndex:
        class_lists = {name: _get_classes(dataset) for name, dataset in self._datasets.items()}
        shared_classes = next(filter(None, class_lists.values()), None)
        records, all_classes = [], []
        for split_name, items in self._items.items():
            names = class_lists[split_name] or shared_classes
            try:
                labels, classes = parse_labels(
                    _stack_labels(items), np.array(names) if names else None
                )
            except ValueError as error:
                raise InputError(f"The dataset {self._get_name(split_name)}: {error}.") from None
            all_classes += classes
            split = SPLIT_NAMES[split_name or "train"]
            for item, item_labels in zip(items, labels, strict=True):
                records.append(Record(item.name, item_labels, split, item.group))
        has_groups = any(record.group for record in records)
        origin = "the group key of the dataset's items" if has_groups else ""
        return SourceIndex(records, list(dict.fromkeys(all_classes)), origin)

    def _get_name(self, split_name: str) -> str:
        return f"{self.location}/{split_name}" if split_name else self.location

    def _iter_items(self, split_name: str) -> Iterator[tuple[_Item, np.ndarray]]:
        """Yield the description and the [H, W, C] image of each item of one split."""
        name = self._get_name(split_name)
        for index, value in enumerate(self._iter_values(split_name)):
            item_name = f"{name}[{index}]"
            try:
                image, label, group = _unpack_item(value, self.data.group)
                array = _convert_image(image)
                if array.dtype.kind == "f" and not self.data.pixel_range:
                    array = _quantize_image(array)
            except (ValueError, OSError) as error:  # Pillow decodes lazily
                raise InputError(f"{item_name}: {error}.") from None
            digest = hashlib.sha256(f"{array.dtype}{array.shape}".encode() + array.tobytes())
            yield _Item(item_name, digest.hexdigest(), array.shape[2], label, group), array

    def _iter_values(self, split_name: str) -> Iterator[Any]:
        from torch.utils.data import IterableDataset

        dataset, name = self._datasets[split_name], self._get_name(split_name)
        with self._wrap_plugin_errors(name):
            if isinstance(dataset, IterableDataset) or not hasattr(dataset, "__getitem__"):
                yield from dataset
                return
            item_count = len(dataset)
        for index in range(item_count):
            with self._wrap_plugin_errors(f"{name}[{index}]"):
                value = dataset[index]
            yield value

    def _check_repeatable(self, first: _Item | None, second: _Item | None) -> None:
        # Compared as text, in which a NaN label equals itself.
        if (item := first or second) and repr(first) != repr(second):
            raise InputError(
                f"{item.name} differs between two reads of the dataset. Remove random transforms "
                "and shuffling: each image is stored once, and identified by its pixels. "
                'Augment with data.augment, or with a @part("augmentation", NAME).'
            )

    @contextmanager
    def _wrap_plugin_errors(self, name: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            module = sys.modules[self._part.load_implementation().__module__]
            plugin = Plugin(module.__name__, "", getattr(module, "__file__", ""))
            trace = format_plugin_error(error, [plugin])
            raise InputError(f"The dataset {name} failed:\n{trace}") from None


def _get_classes(dataset: Any) -> list[str]:
    from torch.utils.data import Subset

    while isinstance(dataset, Subset) and not hasattr(dataset, "classes"):
        dataset = dataset.dataset
    classes = getattr(dataset, "classes", None)
    if isinstance(classes, Mapping | set | str | int):
        raise InputError(
            "A dataset's `classes` must be a list of names in the order of the labels, not a "
            f"{type(classes).__name__}."
        )
    return [] if classes is None else [str(name) for name in classes]


def _unpack_item(value: Any, group_setting: str) -> tuple[Any, Any, str]:
    """Return the image, the label as Python values, and the group."""
    if isinstance(value, tuple | list) and len(value) == 2:
        value = {"image": value[0], "label": value[1]}
    if not isinstance(value, Mapping) or not {"image", "label"} <= value.keys():
        raise ValueError(
            'an item must be (image, label), or a dict with "image", "label" and optionally "group"'
        )
    other_keys = [str(key) for key in value if key not in ("image", "label")]
    group_key = groups.find_group_column(other_keys, group_setting, "the item")
    group = _convert_to_python(value[group_key]) if group_key else None
    return value["image"], _convert_to_python(value["label"]), "" if group is None else str(group)


def _convert_to_python(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [_convert_to_python(item) for item in value]
    return value.tolist() if hasattr(value, "tolist") else value


def _stack_labels(items: list[_Item]) -> np.ndarray:
    """Return [N] numbers or strings, or [N, J] numbers. Raise ValueError for any other labels."""
    first = np.array(items[0].label)
    for item in items:
        label = np.array(item.label)
        is_text = label.dtype.kind == "U"
        is_valid = label.size == 1 if is_text else label.dtype.kind in "buif" and label.ndim < 2
        if not is_valid or (label.shape, is_text) != (first.shape, first.dtype.kind == "U"):
            raise ValueError(
                f"{item.name} has the label {str(item.label)[:80]}, but the labels must be all "
                "integers, all strings, or all multi-hot vectors of one length"
            )
    return np.array([item.label for item in items])


def _convert_image(image: Any) -> np.ndarray:
    """Return a copy as [H, W, C]. If the shape allows both, a tensor has its bands first."""
    import torch

    if isinstance(image, Image.Image):
        if image.mode[0] not in "IF" and image.has_transparency_data:
            return remove_alpha_band(np.array(image.convert("RGBA")), "alpha")
        is_plain = image.mode[0] in "IF" or image.mode in ("L", "RGB")
        return np.atleast_3d(np.array(image if is_plain else image.convert("RGB")))
    is_tensor = isinstance(image, torch.Tensor)
    if is_tensor:
        image = (image.float() if image.is_floating_point() else image).numpy(force=True)
    if not isinstance(image, np.ndarray) or image.dtype.kind not in "buif":
        raise ValueError(
            f"the image is a {type(image).__name__}, not a PIL image or a numeric array or tensor"
        )
    if image.ndim not in (2, 3) or not image.size:
        raise ValueError(
            f"the image has the shape {list(image.shape)}. The network is 2-D, and needs [H, W], "
            "[H, W, C] or [C, H, W]; return each slice of a volume as an item"
        )
    if image.ndim == 3:
        is_first, is_last = (image.shape[axis] in STANDARD_BAND_COUNTS for axis in (0, 2))
        if is_tensor if is_first == is_last else is_first:
            image = image.transpose(1, 2, 0)
    return np.atleast_3d(image).copy()  # the dataset may reuse its buffer


def _quantize_image(array: np.ndarray) -> np.ndarray:
    """Invert `ToTensor`, so that the image equals the 8-bit file that a served model receives."""
    low, high = array.min(), array.max()
    if not -FLOAT_TOLERANCE <= low <= high <= 1 + FLOAT_TOLERANCE:
        raise ValueError(
            f"the image has values from {low:g} to {high:g}, but floats must be in 0..1. Remove "
            "any normalization, which a served model would not apply to its input. For raw "
            "measurements, set data.pixel_range=[BLACK,WHITE]"
        )
    return np.rint(array.clip(0, 1) * 255).astype(np.uint8)
