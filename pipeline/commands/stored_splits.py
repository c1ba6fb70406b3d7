"""Store a sweep's split manifests at its start, and load them for a resume or a refit."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from pipeline.config.resolve import apply_params
from pipeline.config.schema import LOCATION_FIELDS, Data
from pipeline.data.dataset import Dataset
from pipeline.data.load import load_dataset, locate_manifest
from pipeline.data.manifest import Manifest
from pipeline.data.records import Split
from pipeline.errors import InputError
from pipeline.journal.store import Journal
from pipeline.tracking import lookup
from pipeline.training.storage import MANIFEST_PREFIX, TrialFiles

# The fields of `Data` that can differ within a sweep. Stored file names depend on this list.
VARYING_FIELDS = (
    *("name", "fold", "validation", "split_seed"),
    *("image_size", "resize", "channels", "pixel_range", "window"),
)


def store_manifests(datasets: Mapping[Data, Dataset], files: TrialFiles) -> None:
    """Write the manifest of each of `datasets` to the sweep's shared `files`."""
    for source, dataset in datasets.items():
        files.write(_get_file_name(source), dataset.manifest.to_bytes())


def load_stored_datasets(
    journal: Journal, history: Sequence[Manifest], sources: Sequence[Data]
) -> dict[Data, Dataset]:
    """Return the datasets that `journal` began with, for each of `sources`.

    Images are matched by content at each source's paths. `history` holds the manifests of the
    `train.init_from` model and its ancestors.

    Raises:
        InputError: A training or validation image is missing or has changed.
    """
    manifests = {}
    for source in sources:
        with suppress(lookup.UnrecoverableFileError):
            content = lookup.read_shared_file(journal, _get_file_name(source))
            manifests[source] = Manifest.from_bytes(content)
    if missing_sources := [source for source in sources if source not in manifests]:
        recomputed = _recompute_datasets(journal, missing_sources, history)
        store_manifests(recomputed, journal.get_trial_files(0).parent)
        manifests |= {source: dataset.manifest for source, dataset in recomputed.items()}
    datasets = {}
    for source in sources:
        paths = source.model_dump(include=set(LOCATION_FIELDS))
        dataset = locate_manifest(manifests[source], Data(**manifests[source].settings | paths))
        missing_count = sum(map(dataset.count_missing_images, (Split.TRAIN, Split.VAL)))
        if missing_count:
            remedy = ", or set data.path to their current location" if source.path else ""
            raise InputError(
                f"The data has changed since {journal.header.id} began: {missing_count:,} of its "
                f"training and validation images are not in {source.path or source.name}. Restore "
                f"them{remedy}."
            )
        datasets[source] = replace(dataset, history=tuple(history))
    return datasets


def _recompute_datasets(
    journal: Journal, sources: Sequence[Data], history: Sequence[Manifest]
) -> dict[Data, Dataset]:
    """Recompute the splits of a sweep without manifests. They must match its fingerprints."""
    from pipeline.data.migration import reconstruct_dataset

    header = journal.header
    datasets = {}
    expected_fingerprints = {
        _get_file_name(apply_params(header.config, trial.params).data): trial.data
        for trial in journal.trials
    }
    # Folds with a fingerprint come first. The others reuse the settings that matched it.
    sources = sorted(sources, key=lambda fold: _get_file_name(fold) not in expected_fingerprints)
    matched_settings: dict[str, Any] = {}
    for source in sources:
        fingerprints = expected_fingerprints.get(_get_file_name(source))
        dataset: Dataset | None
        if header.split_version and expected_fingerprints:
            data = source.model_copy(update=matched_settings)
            dataset = reconstruct_dataset(data, header.split_version, fingerprints, history)
        else:
            dataset = load_dataset(source, history)
        if dataset is None or fingerprints not in (None, dataset.fingerprints):
            raise InputError(
                f"The data in {source.path or source.name} has changed since {header.id} began, "
                "and that run has no manifest. Restore the data, or start a new run."
            )
        datasets[source] = dataset
        matched_settings = dataset.data.model_dump(include={"axes", "group", "label_separator"})
    return datasets


def _get_file_name(source: Data) -> str:
    values = json.dumps([getattr(source, name) for name in VARYING_FIELDS])
    return f"{MANIFEST_PREFIX}{hashlib.sha256(values.encode()).hexdigest()[:16]}.npz"
