"""Class names: normalization, `data.label_map`, and encoding as arrays."""

import re
import unicodedata
from collections.abc import Collection, Iterable, Sequence

import numpy as np

from pipeline.config.schema import Data
from pipeline.errors import InputError, format_items


def normalize_class_name(text: str) -> str:
    """Compose accents (NFC), since macOS stores file names decomposed."""
    return unicodedata.normalize("NFC", text).strip()


def normalize_number(text: str) -> str:
    """Return "7" for "007" and "7.0", and any text that is not an integer unchanged."""
    match = re.fullmatch(r"(-?)0*([0-9]+)(\.0*)?", text)
    return match[1] + match[2] if match else text


def match_class_names(names: Iterable[str], classes: Collection[str]) -> dict[str, str]:
    """Map each of `names` to the class with the same integer value, or else to itself."""
    by_value = {normalize_number(name): name for name in classes}
    if len(by_value) < len(classes):  # "1" and "01" are different classes
        by_value = {}
    return {name: by_value.get(normalize_number(name), name) for name in names}


def apply_label_map(names: Iterable[str], data: Data) -> dict[str, str | None]:
    """Map each of `names` to its value in `data.label_map`, or else to itself."""
    label_map = {normalize_class_name(key): value for key, value in data.label_map or ()}
    keys = match_class_names(names, label_map)
    return {name: label_map.get(key, name) for name, key in keys.items()}


def sort_class_names(names: Iterable[str]) -> list[str]:
    """Sort in natural order, in which "class 2" precedes "class 10"."""

    def get_sort_key(name: str) -> tuple[list[str | int], str]:
        tokens = enumerate(re.split("([0-9]+)", name))
        return [int(token) if index % 2 else token for index, token in tokens], name

    return sorted(set(names), key=get_sort_key)


def encode_labels(labels: Sequence[Collection[str]], classes: Sequence[str]) -> np.ndarray:
    """Return int64 [N] if every image has one label, and otherwise multi-hot bool [N, J]."""
    indices = {name: index for index, name in enumerate(classes)}
    if all(len(names) == 1 for names in labels):
        return np.array([indices[name] for names in labels for name in names], np.int64)
    multi_hot = np.zeros((len(labels), len(classes)), bool)
    for row, names in zip(multi_hot, labels, strict=True):
        row[[indices[name] for name in names]] = True
    return multi_hot


def decode_labels(labels: np.ndarray, classes: Sequence[str]) -> list[str | list[str]]:
    """Return a name for each class index, or a list of names for each multi-hot row."""
    names = np.array(classes, object)
    return names[labels].tolist() if labels.ndim == 1 else [names[row].tolist() for row in labels]


def check_case_collisions(classes: Sequence[str], location: str) -> None:
    """Reject `Cat` beside `cat`. Single letters are exempt, since alphabets have both cases."""
    first_spellings: dict[str, str] = {}
    for name in classes:
        first = first_spellings.setdefault(name.casefold(), name)
        if len(name) > 1 and first != name:
            raise InputError(
                f"{location} has the classes {format_items([first, name])}, which differ only in "
                "case. Spell them the same, or merge or rename them with data.label_map."
            )
