"""Which patient, lesion, scene or original photo each image belongs to."""

import base64
import hashlib
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence

import numpy as np

from pipeline.data.copies import find_components
from pipeline.data.labels import normalize_number
from pipeline.data.records import Record
from pipeline.errors import InputError, format_items, format_suggestion

# In order of preference, the coarsest first: a patient has several lesions.
COLUMN_PATTERNS = [
    re.compile(rf"({words})s?(id|uid|no|nr|num|number|name|code)?s?")
    for words in (
        "patient|subject|participant|person|individual|donor|volunteer|animal|mrn|pid|pat",
        "case|group|scene",
        "study|exam|studyinstance",
        "lesion|specimen|slide|series|video",
    )
]
PATH_PATTERN = re.compile(
    r"(?i)(?<![a-z])(?:patient|subject|participant|lesion|sub(?=-))[\W_]*(?:id)?[\W_]*(\d+)"
)
# Export tools name each augmented variant ORIGINAL.TAG.HASH.EXTENSION.
VARIANT_PATTERN = re.compile(r"([^/]+)\.[a-z]{2,3}\.[0-9a-f]{32}\.\w+\Z")
MISSING_VALUES = frozenset(
    ["", "na", "n/a", "#n/a", "nan", "none", "null", "unknown", "?", "-", "-1"]
)
PATIENT_TAG = "PatientID"
# What de-identification tools write in place of every PatientID.
PLACEHOLDER_PATTERN = re.compile(r"anon(ym(ous|i[sz]ed)?)?|de-?identified|removed|redacted")


def normalize_column_name(name: str) -> str:
    """`Subject ID` → `subjectid`."""
    return re.sub(r"[\W_]", "", name).lower()


def is_group_column(name: str) -> bool:
    """Return whether `data.group=auto` recognizes the column `name`."""
    return any(pattern.fullmatch(normalize_column_name(name)) for pattern in COLUMN_PATTERNS)


def is_regex(group_setting: str) -> bool:
    """Return whether `group_setting` has metacharacters that a column name rarely has."""
    return bool(re.search(r"[(\[\\^$*+]", group_setting))


def find_group_column(names: Sequence[str], group_setting: str, location: object) -> str | None:
    """Return the one of `names` that `group_setting`, the value of `data.group`, selects."""
    if group_setting == "none":
        return None
    patterns = COLUMN_PATTERNS
    if group_setting != "auto":
        patterns = [re.compile(re.escape(normalize_column_name(group_setting)))]
    for pattern in patterns:
        for name in names:
            if pattern.fullmatch(normalize_column_name(name)):
                return name
    if group_setting == "auto":
        return None
    hint = format_suggestion(group_setting, names)
    raise InputError(f"data.group is {group_setting}, which {location} lacks. {hint}")


def get_group_key(group: str) -> str:
    """Return the text that is hashed: equal for `7`, `007`, `7.0` and `Patient_7`."""
    match = PATH_PATTERN.fullmatch(group)
    return normalize_number(match[1] if match else group.casefold())


def unify_spellings(values: Iterable[str]) -> list[str]:
    """Replace each value by the first one with the same key, and a missing value by ""."""
    values = [value.strip() for value in values]
    first_spellings: dict[str, str] = dict.fromkeys(MISSING_VALUES, "")
    spellings = {
        value: first_spellings.setdefault(get_group_key(value), value)
        for value in dict.fromkeys(values)
    }
    return [spellings[value] for value in values]


def fill_missing_groups(groups: Sequence[str], subgroups: Sequence[str]) -> list[str]:
    """Replace each empty group by another image's in the same subgroup, or by the subgroup."""
    pairs = list(zip(groups, subgroups, strict=True))
    parents = {subgroup: group for group, subgroup in pairs if group and subgroup}
    fallbacks = {subgroup: f"({subgroup})" for subgroup in subgroups if subgroup} | parents
    return [group or fallbacks.get(subgroup, "") for group, subgroup in pairs]


def compute_patient_pseudonym(patient_id: str) -> str:
    """Return the group name for a DICOM PatientID, or "". Notes and errors quote group names."""
    key = get_group_key(patient_id.strip())
    if key in MISSING_VALUES or PLACEHOLDER_PATTERN.fullmatch(key):
        return ""
    digest = hashlib.sha256(key.encode(errors="replace")).digest()
    return f"dicom-{base64.b32encode(digest[:10]).decode().lower()}"


def merge_groups(groups: Sequence[str], other_groups: Sequence[str]) -> list[str]:
    """Return one name for all images that either list connects, preferably from `groups`."""
    count = len(groups)
    names = np.array([*groups, *other_groups])
    indices = np.flatnonzero(names != "")
    # The nodes are the images, the names in `groups`, and the names in `other_groups`.
    name_nodes = (
        count + np.unique(names, return_inverse=True)[1] * 2 + (np.arange(2 * count) >= count)
    )
    components = find_components(
        name_nodes.max() + 1, indices % count, name_nodes[indices]
    ).tolist()
    merged_names: dict[int, str] = {}
    for column in groups, other_groups:
        for name, component in sorted(zip(column, components[:count], strict=True)):
            if name:
                merged_names.setdefault(component, name)
    return [merged_names.get(component, "") for component in components[:count]]


def match_path_groups(records: Sequence[Record], pattern: str) -> list[str]:
    """Return the capture groups of `pattern` in each path or, without any, the full match."""
    try:
        regex = re.compile(pattern)
    except re.error as error:
        raise InputError(f"data.group is not a valid regular expression: {error}.") from None
    matches = {record.relative_path: regex.search(record.relative_path) for record in records}
    if unmatched := [path for path, match in matches.items() if not match]:
        raise InputError(
            f"data.group is {pattern}, which does not match {format_items(unmatched, 3)}. "
            r"For files it is a regular expression on the path, as in 'data.group=(patient\d+)'."
        )
    names = {path: "/".join(m.groups("") or [m[0]]) for path, m in matches.items() if m}
    return [names[record.relative_path] for record in records]


def detect_path_groups(records: Sequence[Record]) -> list[str]:
    """Return the patient, subject or lesion number in each path, or "" where it has none."""
    matches = (PATH_PATTERN.search(record.relative_path) for record in records)
    groups = [match[1] if match else "" for match in matches]
    groups_by_label = defaultdict(set)
    for record, group in zip(records, groups, strict=True):
        groups_by_label[record.labels].add(group)
    # With one number per class, as in face recognition, the numbers name the classes.
    if all(len(numbers) == 1 for numbers in groups_by_label.values()):
        return [""] * len(records)
    # Numbers that only some paths have, and that never repeat in a split, only count the files.
    numbered = [(r.split, group) for r, group in zip(records, groups, strict=True) if group]
    if len(set(numbered)) == len(numbered) < len(records) / 2 + 1:
        return [""] * len(records)
    return groups


def detect_variant_group(record: Record) -> str:
    """Return the original of an augmented variant, or "". Classes may reuse file names."""
    match = VARIANT_PATTERN.search(record.relative_path)
    return f"{match[1]} ({';'.join(sorted(record.labels))})" if match else ""


def describe_groups(groups: Sequence[str], ids: Sequence[str], origin: str) -> str:
    """Return a note with the number of `groups`, their `origin`, and the `ids` without one."""
    group_count = len(set(groups) - {""})
    text = f"Grouped by {origin}: each of the {group_count:,} groups stays within one split"
    if ungrouped := [name for name, group in zip(ids, groups, strict=True) if not group]:
        text += f"; {len(ungrouped):,} image(s) have no group: {format_items(ungrouped, 3)}"
    return text
