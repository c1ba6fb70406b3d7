"""`predict --output`: a resumable job, which runs in this process or on a cluster's workers.

The driver reads the inputs twice: to hash and count the batches, and to send those that have no
part yet. It holds only the batches that are in progress.
"""

import hashlib
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from contextlib import closing
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from capsnet.checkpoint import MEMBERS_KEY
from capsnet.serving.images import ImageError, wrap_image_errors
from capsnet.serving.predictor import Predictor
from pipeline.cluster.scoring_device import get_scoring_device
from pipeline.cluster.session import get_cluster_address
from pipeline.console import print_message, track_progress
from pipeline.data.records import InputRow
from pipeline.errors import InputError
from pipeline.inference.inputs import Inputs
from pipeline.inference.model_loading import load_worker_predictor
from pipeline.inference.parquet_output import JobKey, ParquetOutput
from pipeline.inference.prediction import ErrorSummary, build_columns, predict_inputs
from pipeline.inference.results import OutputColumns, Prediction
from pipeline.training.provenance import read_stored_plugins

MAX_BATCH_ROWS = 1000
MAX_BATCH_BYTES = 2**25

Batch = list[InputRow]


def run_batch_job(model: Predictor, inputs: Inputs, output: ParquetOutput, capsules: bool) -> int:
    """Write a row for each of `inputs` to `output`, and return the row count.

    Raises:
        InputError: `output` belongs to another job; or, after it is complete, if rows have errors.
    """
    columns = build_columns(model, inputs, capsules)
    digests, row_count, schema = _scan_inputs(inputs, columns)
    key = JobKey(_hash_model(model, capsules), hashlib.sha256(b"".join(digests)).hexdigest()[:16])
    if not output.is_complete(key):
        stored_indices = output.list_parts(key)
        if stored_indices:
            print_message(f"Resuming: {len(stored_indices):,} of {len(digests):,} batches are done")
        indices = [index for index in range(len(digests)) if index not in stored_indices]
        reader = _BatchReader(inputs, digests, indices)
        with closing(_map_batches(model, capsules, reader.read_batch, len(indices))) as results:
            for task_index, predictions in track_progress(results, "Predicting", len(indices)):
                table = _build_table(reader.pop_batch(task_index), predictions, columns, schema)
                output.write_part(key, indices[task_index], table)
        output.merge_parts(key, len(digests), schema)
    output.delete_parts(key)
    print_message(f"{output.location} has {row_count:,} rows")
    errors = ErrorSummary()
    for message in output.iter_errors():
        errors.add_error(message)
    errors.raise_errors()
    return row_count


def _map_batches(
    model: Predictor, capsules: bool, read_batch: Callable[[int], Batch], batch_count: int
) -> Generator[tuple[int, list[Prediction]], None, None]:
    """Yield each batch's index and predictions: from the cluster if there is one, in any order."""
    if get_cluster_address():
        from pipeline.cluster.batch_inference import map_batches

        device_name = get_scoring_device(model.checkpoint)
        load_model = partial(_load_worker_model, model.checkpoint, capsules)
        yield from map_batches(device_name, load_model, read_batch, batch_count)
    else:
        for index in range(batch_count):
            yield index, _predict_batch(model, capsules, read_batch(index))


def _load_worker_model(
    checkpoint: Mapping[str, Any], capsules: bool, device_name: str, warn: Callable[[str], object]
) -> Callable[[Batch], list[Prediction]]:
    return partial(_predict_batch, load_worker_predictor(checkpoint, device_name, warn), capsules)


def _predict_batch(model: Predictor, capsules: bool, batch: Batch) -> list[Prediction]:
    return list(predict_inputs(model, batch, capsules))


class _BatchReader:
    """Reads the batches `indices` in one pass, and keeps each for retries until it is popped."""

    def __init__(self, inputs: Inputs, digests: list[bytes], indices: list[int]) -> None:
        self._batches = _iter_batches(inputs)
        self._digests = digests
        self._task_indices = {index: task_index for task_index, index in enumerate(indices)}
        self._next_index = 0
        self._pending: dict[int, Batch] = {}

    def read_batch(self, task_index: int) -> Batch:
        """Return the batch `indices[task_index]`, without the cells, which no worker needs."""
        while task_index not in self._pending:
            batch = next(self._batches, [])
            if self._next_index in self._task_indices:
                if _hash_batch(batch) != self._digests[self._next_index]:
                    raise InputError("The inputs changed while `predict --output` was running.")
                self._pending[self._task_indices[self._next_index]] = batch
            elif not batch:
                raise KeyError(task_index)
            self._next_index += 1
        return [row._replace(cells=None) for row in self._pending[task_index]]

    def pop_batch(self, task_index: int) -> Batch:
        return self._pending.pop(task_index)


def _iter_batches(rows: Iterable[InputRow]) -> Iterator[Batch]:
    """Yield batches with each file's content, since a worker may have no access to the file."""
    batch, byte_count = [], 0
    for row in rows:
        image = row.image
        if isinstance(image, Path):
            try:
                with wrap_image_errors(row.name):
                    image = image.read_bytes()
            except ImageError as error:
                image = InputError(str(error))
        batch.append(row._replace(image=image))
        if isinstance(image, bytes | np.ndarray):
            byte_count += len(image) if isinstance(image, bytes) else image.nbytes
        if len(batch) == MAX_BATCH_ROWS or byte_count >= MAX_BATCH_BYTES:
            yield batch
            batch, byte_count = [], 0
    if batch:
        yield batch


def _hash_batch(batch: Batch) -> bytes:
    digest = hashlib.sha256()
    for name, image, cells in batch:
        layout = (image.shape, image.dtype.str) if isinstance(image, np.ndarray) else None
        content = image.tobytes() if isinstance(image, np.ndarray) else image
        digest.update(ascii((name, cells and dict(cells), layout)).encode())
        if isinstance(content, bytes):
            digest.update(content)
    return digest.digest()


def _hash_model(model: Predictor, capsules: bool) -> str:
    checkpoint = model.checkpoint
    settings = [checkpoint.get(key) for key in ("hyper_parameters", "calibration", "positive")]
    plugins = [plugin.digest for plugin in read_stored_plugins(checkpoint)]
    digest = hashlib.sha256(ascii((settings, plugins, model.preprocessing, capsules)).encode())
    for member in checkpoint.get(MEMBERS_KEY, [checkpoint]):
        for tensor in member["state_dict"].values():
            digest.update(tensor.detach().cpu().float().numpy().tobytes())
    return digest.hexdigest()[:16]


def _scan_inputs(inputs: Inputs, columns: OutputColumns) -> tuple[list[bytes], int, pa.Schema]:
    """Return each batch's hash, the row count, and the output's schema."""
    digests, row_count = [], 0
    input_schema = pa.schema([])
    for batch in track_progress(_iter_batches(inputs), "Reading the inputs", None):
        digests.append(_hash_batch(batch))
        row_count += len(batch)
        cells = {
            heading: [(row.cells or {}).get(name) for row in batch]
            for name, heading in columns.input_headings.items()
        }
        try:
            schemas = [input_schema, pa.table(cells).schema]
            input_schema = pa.unify_schemas(schemas, promote_options="permissive")
        except (pa.ArrowException, OverflowError) as error:
            raise InputError(f"An input column has no common Parquet type: {error}") from None
    types = dict.fromkeys(("path", "decision_rule", "error"), pa.string())
    types["label"] = pa.list_(pa.string()) if columns.is_multilabel else pa.string()
    types["capsules"] = pa.list_(pa.list_(pa.float32()))
    types = {field.name: field.type for field in input_schema} | types
    schema = pa.schema([(name, types.get(name, pa.float64())) for name in columns.headings])
    return digests, row_count, schema


def _build_table(
    batch: Batch, predictions: list[Prediction], columns: OutputColumns, schema: pa.Schema
) -> pa.Table:
    rows = []
    for input_row, prediction in zip(batch, predictions, strict=True):
        row = columns.build_row(replace(prediction, cells=input_row.cells))
        for name in "path", "error":  # a file name need not be valid Unicode
            row[name] = row[name] and row[name].encode(errors="backslashreplace").decode()
        rows.append(row)
    return pa.Table.from_pylist(rows, schema)
