"""A frozen backbone's features, computed once per image and cached by the hash of its pixels."""

import hashlib
import math
import tempfile
from collections.abc import Callable, Collection, Generator, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from capsnet.ensemble import Ensemble
from capsnet.network import CapsNet
from capsnet.serving.devices import select_device
from capsnet.stems.pretrained import FEATURES_ARCHITECTURE, Backbone, Pooling
from pipeline.config.effects import count_cached_views, select_parts
from pipeline.config.plugins import trust_plugins
from pipeline.config.schema import Augment, Config
from pipeline.console import print_notice_once, track_progress
from pipeline.data import cache
from pipeline.data.batches import Batches, DeviceData
from pipeline.data.dataset import Dataset
from pipeline.data.mapped_arrays import SharedArray, check_disk_space, map_array
from pipeline.data.seeding import derive_seed
from pipeline.environment import get_home_directory
from pipeline.errors import InputError
from pipeline.training.precision import has_bf16

MAX_BATCH_PIXELS = {"cpu": 8 * 224**2, "cuda": 128 * 224**2}
CPU_BATCHES_PER_TASK = 4  # the size of a task on a cluster

# `cluster.batch_inference.map_batches`, bound to a device name.
BatchMapper = Callable[..., Generator[tuple[int, Any], None, None]]


@dataclass(frozen=True)
class View:
    """The pooling and augmentation settings that features depend on.

    Its repr is part of the cache key, so renaming the class or a field invalidates the cache.
    """

    pool: int
    depths: int
    number: int = 0  # the seed of the augmentation; 0 is the unchanged image
    augment: Augment | None = None
    plugins: tuple[str, ...] = ()  # plug-in digests, set only with a `custom` augmentation
    custom: Callable[[Tensor], Tensor] | None = field(default=None, repr=False)


def list_views(config: Config) -> list[View]:
    """Return the views whose features `config` caches. The first is the unaugmented image."""
    unaugmented = View(config.model["pool"], config.model["feature_depths"])
    augment = config.data.augment
    custom = None
    plugins: tuple[str, ...] = ()
    if augment and augment.custom != "none":
        plugins = tuple(plugin.digest for plugin in config.code)
        custom = select_parts(config).bind_part("augmentation")
    augmented = replace(unaugmented, augment=augment, plugins=plugins, custom=custom)
    view_numbers = range(count_cached_views(config))
    return [replace(augmented, number=number) if number else unaugmented for number in view_numbers]


def get_feature_key(config: Config) -> str:
    """Return a string that is equal for the trials of a sweep that use the same features."""
    return repr((config.model["backbone"], config.train.precision, list_views(config)))


class FeatureExtractor:
    """Computes and caches one backbone's features for the snapshot `rows` of `dataset`.

    Args:
        architecture: The backbone's architecture, as `Backbone` takes it.
        state: The backbone's `state_dict`.
        device: Where the backbone runs for the images that are not cached.
        map_batches: If given, the backbone runs on a cluster's workers instead.
        poolings: Each forward pass also caches these, so that they need no pass of their own.
    """

    def __init__(
        self,
        architecture: str,
        state: Mapping[str, Tensor],
        dataset: Dataset,
        rows: np.ndarray,
        device: torch.device,
        map_batches: BatchMapper | None = None,
        poolings: Collection[Pooling] = (),
    ) -> None:
        self.architecture = architecture
        self.state = state
        self.dataset = dataset
        self.rows = rows
        self.device = device
        self.map_batches = map_batches
        self.poolings = poolings
        self._arrays: dict[Path, np.ndarray] = {}  # so that trials share one array

    @cached_property
    def cache_key(self) -> str:
        """A hash of the architecture, the image shape and the weights."""
        digest = hashlib.sha256()
        for name in sorted(self.state):
            digest.update(self.state[name].cpu().numpy().tobytes())
        return cache.compute_key(self.architecture, self.dataset.image_shape, digest.hexdigest())

    def get_features(self, view: View, precision: str) -> np.ndarray:
        """Return `view` as float32 [N, C, H, W] by snapshot row, with zeros outside `rows`.

        `precision` is `auto`, `bf16` or `fp32`. The array maps an anonymous temporary file, so
        neither another run nor the deletion of the cache can affect it.
        """
        use_bf16 = self._uses_bf16(precision)
        directory = self._get_directory(view, use_bf16)
        if directory not in self._arrays:
            get_home_directory().mkdir(parents=True, exist_ok=True)
            file = tempfile.TemporaryFile(dir=get_home_directory())  # noqa: SIM115 - the array owns it
            for row, features in self._iter_with_progress(view, use_bf16):
                file.seek(row * features.nbytes)
                file.write(features.tobytes())
            row_count = len(self.dataset.snapshot.ids)
            file.truncate(row_count * features.nbytes)
            self._arrays[directory] = map_array(file, (row_count, *features.shape), np.float32)
        return self._arrays[directory]

    def fill_cache_in_child(
        self, call: Callable[..., Any], config: Config, device_name: str
    ) -> str:
        """Cache the views of `config` on `device_name`, in the child process that `call` runs in.

        Returns the precision to pass to `get_features`, which computes whatever is still missing.
        """
        extractor = self._copy_without_images()
        images = SharedArray(self.dataset.snapshot.images)
        return str(call(FeatureExtractor._fill_cache, extractor, images, config, device_name))

    def _copy_without_images(self) -> "FeatureExtractor":
        """Return a copy that is small enough to send to another process."""
        snapshot = self.dataset.snapshot
        dataset = replace(self.dataset, snapshot=replace(snapshot, images=snapshot.images[:0]))
        return FeatureExtractor(
            self.architecture, self.state, dataset, self.rows, self.device, poolings=self.poolings
        )

    def _fill_cache(self, images: SharedArray, config: Config, device_name: str) -> str:
        """Run in the child process, on a copy whose dataset lacks its `images`."""
        trust_plugins(plugin.digest for plugin in config.code)
        snapshot = replace(self.dataset.snapshot, images=images.open_array())
        self.dataset = replace(self.dataset, snapshot=snapshot)
        self.device = select_device(device_name, print_notice_once)
        use_bf16 = self._uses_bf16(config.train.precision)
        try:
            for view in list_views(config):
                for _ in self._iter_with_progress(view, use_bf16):
                    pass
        except torch.OutOfMemoryError:
            problem = f"{self.device} ran out of memory for the backbone's features"
            if device_name != "auto":
                raise InputError(f"{problem}. Set train.device to cpu or auto.") from None
            print_notice_once(f"Using the CPU, because {problem}.")
            return config.train.precision
        return "bf16" if use_bf16 else "fp32"

    def _uses_bf16(self, precision: str) -> bool:
        return has_bf16(self.device) if precision == "auto" else precision == "bf16"

    def _get_directory(self, view: View, use_bf16: bool) -> Path:
        view_key = cache.compute_key(repr(view), use_bf16)
        return cache.get_cache_directory(cache.FEATURES, self.cache_key, view_key)

    def _iter_with_progress(self, view: View, use_bf16: bool) -> Iterator[tuple[int, np.ndarray]]:
        """As `_iter_features`, with a progress bar and a check of the disk space."""
        title = f"Computing augmented view {view.number}" if view.number else "Computing features"
        with closing(self._iter_features(view, use_bf16)) as results:
            for index, (row, features) in enumerate(track_progress(results, title, len(self.rows))):
                if index == 0:
                    description = f"The features of {len(self.rows):,} images"
                    byte_count = len(self.rows) * features.nbytes
                    check_disk_space(get_home_directory(), byte_count, description, "model.pool")
                yield row, features

    def _iter_features(
        self, view: View, use_bf16: bool
    ) -> Generator[tuple[int, np.ndarray], None, None]:
        """Yield each row with its features. A batch is cached as soon as it is computed."""
        directory = self._get_directory(view, use_bf16)
        missing_rows: dict[str, list[int]] = {}  # by pixel hash, which identical images share
        for row in self.rows.tolist():
            name = self.dataset.snapshot.pixel_hashes[row].tobytes().hex()
            cached_features = cache.read_features(directory / name)
            if cached_features is not None:
                yield row, cached_features
            else:
                missing_rows.setdefault(name, []).append(row)
        if not missing_rows:
            return
        names = list(missing_rows)
        size = self._get_batch_size(self.device.type)
        if self.map_batches:
            size = CPU_BATCHES_PER_TASK * self._get_batch_size("cpu")
        name_batches = [names[start : start + size] for start in range(0, len(names), size)]

        def read_batch(index: int) -> Tensor:
            rows = np.array([missing_rows[name][0] for name in name_batches[index]])
            return self._read_images(rows, view)

        poolings = list(dict.fromkeys([Pooling(view.pool, view.depths), *self.poolings]))
        directories = [
            self._get_directory(replace(view, pool=pool, depths=depths), use_bf16)
            for pool, depths in poolings
        ]
        if self.map_batches:
            load = partial(self._copy_without_images()._load_in_worker, poolings, use_bf16)
            results = self.map_batches(load, read_batch, len(name_batches))
        else:
            compute = partial(self._run_backbone, self._build_backbone(), poolings, use_bf16)
            results = ((index, compute(read_batch(index))) for index in range(len(name_batches)))
        with closing(results):
            for index, batches in results:
                for pooling_directory, batch in zip(directories, batches, strict=True):
                    for name, features in zip(name_batches[index], batch, strict=True):
                        cache.write_features(pooling_directory / name, features)
                for name, features in zip(name_batches[index], batches[0], strict=True):
                    yield from ((row, features) for row in missing_rows[name])

    def _load_in_worker(
        self,
        poolings: list[Pooling],
        use_bf16: bool,
        device_name: str,
        warn: Callable[[str], object],
    ) -> Callable[[Tensor], list[np.ndarray]]:
        self.device = select_device(device_name, warn)
        return partial(self._run_backbone, self._build_backbone(), poolings, use_bf16)

    def _get_batch_size(self, device_type: str) -> int:
        return max(MAX_BATCH_PIXELS[device_type] // math.prod(self.dataset.image_shape[1:]), 1)

    def _run_backbone(
        self, backbone: Backbone, poolings: list[Pooling], use_bf16: bool, images: Tensor
    ) -> list[np.ndarray]:
        """Return the features of `images` for each of `poolings`."""
        outputs = []
        with torch.no_grad(), torch.autocast(self.device.type, torch.bfloat16, use_bf16):
            for batch in images.split(self._get_batch_size(self.device.type)):
                pooled = backbone.compute_features(batch.to(self.device), poolings)
                outputs.append([features.float().cpu() for features in pooled])
        return [torch.cat(batches).numpy() for batches in zip(*outputs, strict=True)]

    def _build_backbone(self) -> Backbone:
        backbone = Backbone(self.architecture, self.dataset.image_shape, pool=0)
        backbone.model.load_state_dict(self.state)
        return backbone.to(self.device)

    def _read_images(self, rows: np.ndarray, view: View) -> Tensor:
        """An augmentation is seeded by the image's pixels, so other images do not change it."""
        data = DeviceData(self.dataset, torch.device("cpu"))
        if not view.number:
            return Batches(data, rows, len(rows)).get_first_examples(len(rows)).images
        images = []
        for row in rows:
            seed = derive_seed(view.number, *self.dataset.snapshot.pixel_hashes[row].tolist())
            batches = Batches(
                data, row[None], 1, seed=seed, augment=view.augment, custom_augmentation=view.custom
            )
            images.append(next(iter(batches)).images)
        return torch.cat(images)


def get_native_precision(device_name: str) -> str:
    """Return the precision that `auto` means on this machine's device `device_name`."""
    return "bf16" if has_bf16(select_device(device_name, print_notice_once)) else "fp32"


def load_scoring_inputs(
    net: CapsNet,
    dataset: Dataset,
    rows: np.ndarray,
    device: torch.device,
    map_batches: BatchMapper | None,
) -> DeviceData:
    """Return the backbone's features for `rows` if they can be cached, and otherwise the images.

    Features are the input of `build_head(net, ...)`. `map_batches` is as in `FeatureExtractor`.
    """
    settings = net.settings
    needs_pixels = net.decoder or dataset.objects_per_image > 1
    if not net.backbone or settings["trained_stages"] or needs_pixels:
        return DeviceData(dataset, device)
    state = net.backbone.model.state_dict()
    architecture = settings["architecture"]
    extractor = FeatureExtractor(architecture, state, dataset, rows, device, map_batches)
    features = extractor.get_features(View(settings["pool"], settings["feature_depths"]), "fp32")
    return DeviceData(dataset, device, [features])


def build_head(net: CapsNet, feature_shape: Sequence[int]) -> CapsNet:
    """Return a copy of the layers after the backbone of `net`, for features [C, H, W]."""
    if isinstance(net, Ensemble):  # its members already take the shared backbone's features
        return Ensemble(net.members).eval()
    channels, height, width = feature_shape
    settings = net.settings | {"architecture": FEATURES_ARCHITECTURE}
    head = CapsNet((channels, height, width), net.classes, net.task.several_labels, **settings)
    weights = net.state_dict()
    head.load_state_dict({name: weights[name] for name in head.state_dict()})
    return head.eval()
