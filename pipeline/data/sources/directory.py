"""A directory of class directories, with or without `train/`, `val/` and `test/`."""

import re
import shlex
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path

from pipeline.data.image_files import DirectoryTree, scan_directory
from pipeline.data.labels import normalize_class_name
from pipeline.data.layout_checks import check_mask_files, check_recurring_names
from pipeline.data.records import SPLIT_NAMES, DataSource, Record, SourceIndex, Split
from pipeline.data.sources import register_source
from pipeline.data.tables.shards import is_shard_directory
from pipeline.errors import InputError, format_items

# As the only directory in test/, these hold unlabelled images.
PLACEHOLDER_NAMES = ("unknown", "unlabelled", "unlabeled", "images", "test")
SPLIT_KEYS = {Split.TRAIN: "data.path", Split.VAL: "data.val_path", Split.TEST: "data.test_path"}


@register_source
class DirectorySource(DataSource):
    @staticmethod
    def accepts(location: str) -> bool:
        path = Path(location)
        return path.is_absolute() and path.is_dir() and not is_shard_directory(path)

    def list_files(self) -> list[Path]:
        return list(self.iter_images())

    def read_index(self) -> SourceIndex:
        return self._index

    def iter_images(self) -> Iterator[Path]:
        return (Path(record.id) for record in self._index.records)

    @cached_property
    def _index(self) -> SourceIndex:
        root = scan_directory(Path(self.location), self.data.exclude)
        root.report_other_files()
        if not self.strict:
            return SourceIndex([Record(str(image), ()) for image in root.list_images()])
        if self.data.exclude is None:
            check_mask_files(root)
        notes = []
        if self.data.exclude:
            notes.append(f"data.exclude leaves out {root.excluded_count:,} images of {root.path}")
        records = []
        for split, directory in self._find_splits(root):
            if split == Split.TEST and (count := _count_unlabeled_images(directory)):
                notes.append(
                    f"{directory.path.name}/ has {count:,} images without classes, which are not "
                    "used. If a CSV file labels them, set data.test_path=FILE; to predict them: "
                    f"capsnet predict MODEL {shlex.quote(str(directory.path))}"
                )
                continue
            _check_class_directories(directory)
            for class_split, name, tree in self._iter_class_directories(directory, split):
                labels = (normalize_class_name(name),)
                for path in map(str, tree.list_images()):
                    relative_path = path[len(self.location) + 1 :]
                    records.append(Record(path, labels, class_split, "", relative_path))
        return SourceIndex(records, notes=notes)

    def _iter_class_directories(
        self, parent: DirectoryTree, split: Split
    ) -> Iterator[tuple[Split, str, DirectoryTree]]:
        """Yield a split, a class name and its directory, which is one or two levels down."""
        nested = [(outer, inner) for outer in parent.children for inner in outer.children]
        outer_names = {normalize_class_name(outer.path.name) for outer in parent.children}
        inner_names = {normalize_class_name(inner.path.name) for _, inner in nested}
        keys = {normalize_class_name(key) for key, _ in self.data.label_map or ()}
        is_nested = not any(outer.images for outer in parent.children)
        has_inner_splits = all(name.lower() in SPLIT_NAMES for name in inner_names)
        if is_nested and split == Split.TRAIN and has_inner_splits:
            for outer, inner in nested:  # CLASS/train and CLASS/test
                yield SPLIT_NAMES[inner.path.name.lower()], outer.path.name, inner
        elif is_nested and keys & inner_names and not keys & outer_names:
            yield from ((split, inner.path.name, inner) for _, inner in nested)
        else:
            if self.data.label_map is None:
                check_recurring_names(parent)
            yield from ((split, outer.path.name, outer) for outer in parent.children)

    def _find_splits(self, root: DirectoryTree) -> list[tuple[Split, DirectoryTree]]:
        """Return the directories whose children are the classes."""
        explicit_paths = [Path(path) for path in (self.data.val_path, self.data.test_path) if path]
        root.children = [
            child
            for child in root.children
            if not any(path.is_relative_to(child.path) for path in explicit_paths)
        ]
        root = _unwrap_directory(root)
        split_directories = [
            (split, _unwrap_directory(child))
            for child in root.children
            if (split := _parse_split_name(child.path.name)) is not None
        ]
        # A class may be named "train" or "freight train". It then contains images directly.
        names = [directory.path.name.lower() for _, directory in split_directories]
        has_classes = [bool(directory.children) for _, directory in split_directories]
        has_exact_name = any(
            name in SPLIT_NAMES and nested for name, nested in zip(names, has_classes, strict=True)
        )
        splits = {split for split, _ in split_directories}
        is_complete = len(split_directories) == len(root.children)
        if not (has_exact_name or len(splits) > 1 or (is_complete and splits)):
            return [(Split.TRAIN, root)]
        is_labeled = all(tree.children for split, tree in split_directories if split != Split.TEST)
        if is_complete and is_labeled and not root.images:
            return split_directories
        may_be_classes = not has_exact_name and not any(
            _find_table(directory) for _, directory in split_directories
        )
        if may_be_classes and self.data.label_map is not None:
            return [(Split.TRAIN, root)]
        settings = (
            shlex.quote(f"{SPLIT_KEYS[split]}={_find_table(directory) or directory.path}")
            for split, directory in sorted(dict(split_directories).items())
        )
        entries = [path.name for path in (*(child.path for child in root.children), *root.images)]
        raise InputError(
            f"{root.path} has {format_items(entries)}. It should contain either class directories, "
            "or only train, val and test, each with class directories. To use the splits, set "
            + " ".join(settings)
            + (". If these names are classes, set 'data.label_map={}'." if may_be_classes else ".")
        )


def _parse_split_name(name: str) -> Split | None:
    """Return the split that one word of `name` denotes, as in `train` or `seg_train`."""
    words = SPLIT_NAMES.keys() & set(re.split(r"[\W_]+", name.lower()))
    return SPLIT_NAMES[words.pop()] if len(words) == 1 else None


def _unwrap_directory(tree: DirectoryTree) -> DirectoryTree:
    """Descend from `NAME/` to `NAME/NAME/`, which extracting an archive often creates."""
    is_wrapper = [child.path.name for child in tree.children] == [tree.path.name]
    return tree.children[0] if is_wrapper and tree.children[0].children else tree


def _find_table(tree: DirectoryTree) -> Path | None:
    """Return the only CSV file in a directory that has images without class directories."""
    tables = [file for file in tree.other_files if file.suffix.lower() in (".csv", ".tsv")]
    return tables[0] if tree.images and len(tables) == 1 else None


def _count_unlabeled_images(tree: DirectoryTree) -> int:
    if len(tree.children) == 1 and not tree.images:
        child = tree.children[0]
        tree = child if child.path.name.lower() in (*PLACEHOLDER_NAMES, tree.path.name) else tree
    return 0 if tree.children else len(tree.images)


def _check_class_directories(tree: DirectoryTree) -> None:
    if tree.images:
        table = _find_table(tree) or "a CSV file of paths and labels"
        raise InputError(
            f"{tree.path} has images outside any class directory: "
            f"{format_items((image.name for image in tree.images), 3)}. Move each into a directory "
            f"named after its class, leave them out with data.exclude, or pass {table} instead."
        )
    if not tree.children:
        cause = " after data.exclude" if tree.excluded_count else ""
        raise InputError(f"{tree.path} has no class directories{cause}. It needs one per class.")
    for child in tree.children:
        if not child.list_images():
            raise InputError(f"The class directory {child.path} has no images.")
