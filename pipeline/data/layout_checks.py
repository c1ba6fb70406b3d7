"""Detects directory layouts that have two interpretations, and names the setting that decides."""

import json
import re
import shlex
from collections import Counter

from pipeline.data.image_files import DirectoryTree
from pipeline.errors import InputError, format_items

MASK_WORDS = frozenset(
    ["mask", "masks", "seg", "segmentation", "segmentations", "gt", "annotation", "annotations"]
)
IMAGE_WORDS = frozenset(["image", "images", "img", "imgs", "raw"])
# Dates and numbered acquisitions, which are not class names.
BATCH_NAME = re.compile(
    r"(?i)(19|20)\d\d.*|(batch|day|week|month|part|run|session|set|patient|subject)[\W_]*\d+"
)
TOKEN = re.compile(r"[^\W\d_]+|\d+")


def check_mask_files(root: DirectoryTree) -> None:
    """Raise `InputError` if paths under `root` differ only in a word such as `mask`."""
    relative_paths = [str(image)[len(str(root.path)) + 1 :] for image in root.list_images()]
    mask_word = re.compile("|".join(MASK_WORDS), re.IGNORECASE)
    if not any(map(mask_word.search, relative_paths)):
        return
    images: dict[tuple[str, ...], str] = {}
    masks: dict[tuple[str, ...], str] = {}
    for path in relative_paths:
        tokens = TOKEN.findall(path.rpartition(".")[0].lower())
        key = tuple(token for token in tokens if token not in MASK_WORDS | IMAGE_WORDS)
        # A class or split name may contain a mask word too, so compare the counts per key.
        if (other := images.setdefault(key, path)) != path:
            image_path, mask_path = sorted((other, path), key=_count_mask_words)
            if _count_mask_words(image_path) < _count_mask_words(mask_path):
                images[key], masks[key] = image_path, mask_path
    if len(masks) < 2:
        return
    key, mask = next(iter(masks.items()))
    setting = shlex.quote(f"data.exclude=[{_suggest_glob(mask, images[key])}]")
    raise InputError(
        f"{root.path} has {len(masks):,} files that look like segmentation masks, such as {mask!r} "
        f"for {images[key]!r}. Set {setting} to leave them out, or 'data.exclude=[]' to train on "
        "them."
    )


def _count_mask_words(path: str) -> int:
    return sum(token in MASK_WORDS for token in TOKEN.findall(path.lower()))


def _suggest_glob(mask_path: str, image_path: str) -> str:
    *directories, file_name = mask_path.split("/")
    for directory in directories:
        if directory not in image_path.split("/") and _count_mask_words(directory):
            return f"*/{directory}/*"
    words = [word for word in TOKEN.finditer(file_name) if word[0].lower() in MASK_WORDS]
    start, end = words[-1].span() if words else (0, len(file_name))
    return f"*{file_name[start - 1 : end]}*" if start else f"{file_name[: end + 1]}*"


def check_recurring_names(parent: DirectoryTree) -> None:
    """Raise `InputError` if the classes could be the children or the grandchildren of `parent`."""
    candidates = [child for child in parent.children if child.children and not child.images]
    if len(candidates) < 2 or 2 * len(candidates) <= len(parent.children):
        return
    counts = Counter(child.path.name for tree in candidates for child in tree.children)
    recurring = [name for name, count in counts.items() if count > max(len(candidates) / 2, 1)]
    if len(recurring) < 2 or 2 * len(recurring) <= len(counts):
        return
    if all(BATCH_NAME.fullmatch(name) for name in recurring):
        return
    names = [child.path.name for child in parent.children]
    label_map = "data.label_map=" + json.dumps({recurring[0]: recurring[0]}, ensure_ascii=False)
    raise InputError(
        f"The classes of {parent.path} could be {format_items(names)}, or "
        f"{format_items(recurring)}, which "
        f"recur one level down. For the inner names, set {shlex.quote(label_map)} to merge all "
        "outer directories (and 'data.group=^[^/]+' if each is one patient), or "
        f"{shlex.quote(f'data.path={candidates[0].path}')} to use only that one. For the outer "
        "names, set 'data.label_map={}'."
    )
