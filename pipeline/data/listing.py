"""Merges the sources of `data.path`, `data.val_path` and `data.test_path` into one listing."""

from collections.abc import Iterator, Sequence
from difflib import get_close_matches
from itertools import chain, compress
from pathlib import Path
from typing import NamedTuple

import numpy as np

from pipeline.config.schema import Data
from pipeline.data import groups
from pipeline.data.image_files import check_no_nifti_files
from pipeline.data.labels import (
    apply_label_map,
    check_case_collisions,
    encode_labels,
    match_class_names,
    normalize_class_name,
    sort_class_names,
)
from pipeline.data.records import DataSource, RawImage, Record, SourceIndex, Split
from pipeline.data.sources import open_source
from pipeline.errors import InputError, format_items


class Listing(NamedTuple):
    """The selected records of all sources, as columns. The fields are those of `Snapshot`."""

    ids: list[str]
    labels: np.ndarray
    source_splits: np.ndarray
    groups: list[str]
    classes: list[str]
    notes: list[str]
    is_official: bool
    is_fixed: bool
    sources: list[DataSource]
    selection: list[bool]  # for each record of the sources
    group_origin: str

    def iter_images(self) -> Iterator[RawImage]:
        images = chain.from_iterable(source.iter_images() for source in self.sources)
        return compress(images, self.selection)


def open_sources(data: Data, strict: bool = True) -> dict[Split, DataSource]:
    """Return the main source under `Split.TRAIN`, and those of the explicit split paths."""
    locations = {
        Split.TRAIN: ("data.path", data.path or data.name),
        Split.VAL: ("data.val_path", data.val_path),
        Split.TEST: ("data.test_path", data.test_path),
    }
    check_no_nifti_files(path for _, path in locations.values() if path and Path(path).is_file())
    return {
        split: open_source(key, location, data, strict)
        for split, (key, location) in locations.items()
        if location
    }


def create_listing(sources: dict[Split, DataSource]) -> Listing:
    """Apply `data.label_map` and `data.group` to the records of `sources`."""
    main_source = sources[Split.TRAIN]
    data = main_source.data
    strict = main_source.strict
    indices = {split: source.read_index() for split, source in sources.items()}
    main_index = indices[Split.TRAIN]
    main_names = {name for record in main_index.records for name in record.labels}
    selection: list[bool] = []
    records: list[Record] = []
    notes = list(dict.fromkeys(note for index in indices.values() for note in index.notes))
    group_origins: dict[str, None] = {}
    all_names = set(main_index.classes)
    dropped_count = 0
    for split, index in indices.items():
        if strict and split != Split.TRAIN and any(r.split == split for r in main_index.records):
            raise InputError(
                f"data.{split.name.lower()}_path is set, but {main_source.location} has its own "
                f"{split.name.lower()} split. Unset it, or point data.path at training images only."
            )
        names = {name for record in index.records for name in record.labels}
        all_names |= names
        spellings = match_class_names(names, main_names)
        label_map = apply_label_map(spellings.values(), data)
        # A file with several splits contributes only the one that its setting names.
        has_split = split != Split.TRAIN and any(r.split == split for r in index.records)
        selected = []
        for record in index.records:
            mapped = [label_map[spellings[name]] for name in record.labels]
            dropped_count += None in mapped
            selection.append(None not in mapped and (not has_split or record.split == split))
            if selection[-1]:
                labels = tuple(dict.fromkeys(filter(None, mapped)))
                selected.append(Record(record.id, labels, split or record.split, *record[3:]))
        records += _assign_groups(selected, index, data, group_origins) if strict else selected
    if not records:
        cause = " after data.label_map" if dropped_count else ""
        raise InputError(f"{main_source.location} has no images{cause}.")

    declared = list(dict.fromkeys(filter(None, apply_label_map(main_index.classes, data).values())))
    used_names = {name for record in records for name in record.labels}
    classes = declared + sort_class_names(used_names - set(declared))
    ids = [record.id for record in records]
    group_names = groups.unify_spellings(record.group for record in records)
    if dropped_count:
        notes.append(f"data.label_map drops {dropped_count:,} images")
    if strict:
        check_no_nifti_files(ids)
        check_case_collisions(classes if not declared else (), main_source.location)
        notes += _check_label_map_keys(data, sorted(all_names))
    return Listing(
        ids,
        encode_labels([record.labels for record in records], classes),
        np.array([record.split for record in records], np.int8),
        group_names,
        classes,
        notes,
        main_index.is_official,
        main_index.is_fixed,
        list(sources.values()),
        selection,
        " or else ".join(group_origins),
    )


def finalize_groups(listing: Listing, patient_groups: Sequence[str]) -> Listing:
    """Return `listing` with the DICOM patients merged into its groups, and a note on the groups.

    `patient_groups` has a pseudonym or "" for each image. The decoder supplies them, so that no
    source is read a second time.
    """
    setting = listing.sources[0].data.group
    names, origin = listing.groups, listing.group_origin
    if setting in ("auto", groups.PATIENT_TAG) and any(patient_groups):
        names = groups.merge_groups(patient_groups, names)
        origin = " and by ".join(filter(None, [f"the DICOM tag {groups.PATIENT_TAG}", origin]))
    if any(names):
        note = groups.describe_groups(names, listing.ids, origin)
        return listing._replace(groups=names, notes=[*listing.notes, note])
    if setting == groups.PATIENT_TAG and listing.sources[0].strict:
        raise InputError(f"data.group is {setting}, but no image is a DICOM file with that tag.")
    return listing


def _assign_groups(
    records: list[Record], index: SourceIndex, data: Data, origins: dict[str, None]
) -> list[Record]:
    """Return `records` with groups from their paths, and add each origin to `origins`."""
    if data.group == "none":
        return [record._replace(group="") for record in records] if index.group_origin else records
    if index.is_fixed:
        origins[index.group_origin] = None
        return records
    if index.group_origin:
        names, origin = [record.group for record in records], index.group_origin
    elif data.group == "auto":
        names = groups.detect_path_groups(records)
        origin = "the patient, subject or lesion in the path"
    elif data.group == groups.PATIENT_TAG:
        return records
    else:
        names, origin = groups.match_path_groups(records, data.group), f"the pattern {data.group}"
    if any(names):
        origins[origin] = None
    pairs = zip(records, names, strict=True)
    filled = [name or groups.detect_variant_group(record) for record, name in pairs]
    if filled != names:
        origins["the original's name in each augmented file's name"] = None
    return [record._replace(group=name) for record, name in zip(records, filled, strict=True)]


def _check_label_map_keys(data: Data, names: Sequence[str]) -> list[str]:
    """Reject a misspelled key, and return a note on other unused keys that are not cell values."""
    keys = [normalize_class_name(key) for key, _ in data.label_map or ()]
    unused = [key for key in keys if key not in names and any(map(str.isalpha, key))]
    unmapped = {name.casefold(): name for name in names if name not in keys}
    for key in unused:
        if matches := get_close_matches(key.casefold(), unmapped, 1, 0.85):
            raise InputError(
                f"data.label_map has {key!r}, which is not a label. "
                f"Did you mean {unmapped[matches[0]]!r}?"
            )
    return [f"No class is named {format_items(unused)} (data.label_map)"] if unused else []
