"""Logging and deleting the artifacts of MLflow runs. Every function is idempotent."""

import io
import os
import tempfile
import uuid
from contextlib import suppress
from pathlib import Path
from urllib.parse import unquote, urlsplit

from mlflow import MlflowClient
from mlflow.store.artifact.artifact_repository_registry import get_artifact_repository
from PIL import Image

from pipeline.training.messages import Epoch
from pipeline.training.storage import TrialFiles

IMAGE_KEY = "reconstructions"
THUMBNAIL_SIZE = (256, 256)


def log_bytes(client: MlflowClient, run_id: str, path: str, content: bytes) -> None:
    """Log `content` as the run's artifact `path`, replacing an existing one."""
    directory, _, name = path.rpartition("/")
    local_path = _get_local_path(client, run_id, path)
    if local_path and local_path.exists():
        local_path.unlink()  # writing through a hard link would change the checkpoint too
    with tempfile.TemporaryDirectory() as temp_directory:
        temp_file = Path(temp_directory, name)
        temp_file.write_bytes(content)
        client.log_artifact(run_id, temp_file, directory or None)


def log_stored_file(
    client: MlflowClient, run_id: str, path: str, files: TrialFiles, name: str
) -> None:
    """Log the file `name` of `files` as the run's artifact `path`.

    On the same file system the artifact is a hard link, so the content is stored once.
    """
    local_path = None if "://" in files.root else _get_local_path(client, run_id, path)
    if local_path:
        with suppress(OSError):
            local_path.parent.mkdir(parents=True, exist_ok=True)
            temp_link = local_path.with_suffix(".partial")
            temp_link.unlink(missing_ok=True)
            os.link(files.get_path(name), temp_link)
            temp_link.replace(local_path)
            temp_link.unlink(missing_ok=True)  # the rename is a no-op if both share an inode
            return
    log_bytes(client, run_id, path, files.read(name))


def log_epoch_image(client: MlflowClient, run_id: str, epoch: Epoch, png: bytes) -> None:
    """Log `png` for the UI's step slider, as `MlflowClient.log_image` does.

    The file name is derived from `epoch` and not random, so a retry creates no duplicate.
    """
    suffix = f"step+{epoch.step}+timestamp+{int(epoch.time * 1000)}+{uuid.UUID(int=epoch.step)}"
    image = Image.open(io.BytesIO(png))
    image.thumbnail(THUMBNAIL_SIZE)
    thumbnail = io.BytesIO()
    image.save(thumbnail, "webp")
    log_bytes(client, run_id, f"images/{IMAGE_KEY}+{suffix}.png", png)
    log_bytes(client, run_id, f"images/{IMAGE_KEY}+{suffix}+compressed.webp", thumbnail.getvalue())


def delete_artifact(client: MlflowClient, run_id: str, path: str) -> None:
    """Delete the run's artifact `path`, if it exists."""
    directory = path.rpartition("/")[0] or None
    if any(file.path == path for file in client.list_artifacts(run_id, directory)):
        delete_by_uri(client, client.get_run(run_id).info.artifact_uri, path)


def delete_by_uri(client: MlflowClient, uri: str, path: str | None = None) -> None:
    """Delete `path` under the artifact root `uri`, or everything there if `path` is None."""
    get_artifact_repository(uri, tracking_uri=client.tracking_uri).delete_artifacts(path)


def _get_local_path(client: MlflowClient, run_id: str, path: str) -> Path | None:
    """Return the file of the run's artifact `path`, or None unless the store is local."""
    if not client.tracking_uri.startswith("sqlite"):
        return None
    root = urlsplit(client.get_run(run_id).info.artifact_uri)
    return Path(unquote(root.path), path) if root.scheme == "file" else None
