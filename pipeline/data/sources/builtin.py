"""The built-in datasets: scikit-learn's digits, and those that torchvision downloads."""

import contextlib
import io
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from capsnet.serving.images import Preprocessing, to_pixels
from pipeline.data.downloads import handle_download_errors
from pipeline.data.records import DataSource, Record, SourceIndex, Split
from pipeline.data.sources import register_source
from pipeline.environment import get_download_directory

DIGIT_CLASSES = [str(digit) for digit in range(10)]


class DownloadSpec(NamedTuple):
    torchvision_class: str
    directory: str  # of the extracted files, relative to CAPSNET_DATA
    file_pattern: str = "*"


DOWNLOADS = {
    "mnist": DownloadSpec("MNIST", "MNIST/raw"),
    "fashion-mnist": DownloadSpec("FashionMNIST", "FashionMNIST/raw"),
    "kmnist": DownloadSpec("KMNIST", "KMNIST/raw"),
    "cifar10": DownloadSpec("CIFAR10", "cifar-10-batches-py"),
    "cifar100": DownloadSpec("CIFAR100", "cifar-100-python"),
    "svhn": DownloadSpec("SVHN", "", "*_32x32.mat"),
}


@register_source
class DigitsSource(DataSource):
    """scikit-learn's 8×8 digits, enlarged to 28×28."""

    @staticmethod
    def accepts(location: str) -> bool:
        return location == "digits"

    def list_files(self) -> list[Path]:
        return []

    def read_index(self) -> SourceIndex:
        labels = enumerate(read_digits()[1])
        records = [Record(f"digits[{row}]", (str(label),)) for row, label in labels]
        return SourceIndex(records, DIGIT_CLASSES, is_official=True, is_fixed=True)

    def iter_images(self) -> Iterator[np.ndarray]:
        preprocessing = Preprocessing((1, 28, 28))
        return (to_pixels(image[..., None], preprocessing)[0] for image in read_digits()[0])


def read_digits() -> tuple[np.ndarray, np.ndarray]:
    """Return uint8 images of shape [N, 8, 8], and their labels."""
    from sklearn.datasets import load_digits

    digits = load_digits()
    return np.rint(digits.images * 255 / 16).astype(np.uint8), digits.target


@register_source
class TorchvisionSource(DataSource):
    """A dataset in DOWNLOADS, which is downloaded to CAPSNET_DATA on first use."""

    @staticmethod
    def accepts(location: str) -> bool:
        return location in DOWNLOADS

    @property
    def download_name(self) -> str:
        return self.location

    def list_files(self) -> list[Path]:
        download = DOWNLOADS[self.download_name]
        return sorted((get_download_directory() / download.directory).glob(download.file_pattern))

    def read_index(self) -> SourceIndex:
        name = self.download_name
        classes = DIGIT_CLASSES if name in ("mnist", "svhn") else self._splits[Split.TRAIN].classes
        records: list[Record] = []
        for split, dataset in self._splits.items():
            labels = np.asarray(dataset.labels if name == "svhn" else dataset.targets)
            for label in labels.tolist():
                records.append(Record(f"{self.location}[{len(records)}]", (classes[label],), split))
        return SourceIndex(records, classes, is_official=True, is_fixed=True)

    def iter_images(self) -> Iterator[np.ndarray]:
        for dataset in self._splits.values():
            images = np.asarray(dataset.data)
            yield from images.transpose(0, 2, 3, 1) if self.download_name == "svhn" else images

    @cached_property
    def _splits(self) -> dict[Split, Any]:
        return {split: self._download_split(split) for split in (Split.TRAIN, Split.TEST)}

    def _download_split(self, split: Split) -> Any:
        from torchvision import datasets

        name = self.download_name
        root = get_download_directory()
        download = DOWNLOADS[name]
        dataset_class = getattr(datasets, download.torchvision_class)
        options = {"split": split.name.lower()} if name == "svhn" else {"train": not split}
        archive_directory = root
        if name == "svhn":
            urls = [dataset_class.split_list[key][0] for key in ("train", "test")]
        elif issubclass(dataset_class, datasets.CIFAR10):
            urls = [dataset_class.url]
        else:
            urls = [dataset_class.mirrors[0] + filename for filename, _ in dataset_class.resources]
            archive_directory = root / download.directory
        with (
            handle_download_errors(name, urls, archive_directory),
            contextlib.redirect_stdout(io.StringIO()),
        ):
            return dataset_class(root, download=True, **options)
