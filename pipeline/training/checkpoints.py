"""Stores Lightning's checkpoint as two files: the model, and the state that only a resume needs."""

from typing import Any

from pytorch_lightning.plugins.io import CheckpointIO
from torch import Tensor

from capsnet.checkpoint import (
    FROZEN_WEIGHTS_KEY,
    deserialize_checkpoint,
    serialize_checkpoint,
    upgrade_checkpoint,
)
from pipeline.training.storage import (
    RESUME_SUFFIX,
    WEIGHTS_SUFFIX,
    TrialFiles,
    translate_storage_errors,
)

STATE_DICT_KEYS = {"state_dict", "current_model_state"}
RESUME_KEYS = (
    "optimizer_states",
    "lr_schedulers",
    "loops",
    "callbacks",
    "current_model_state",
    "averaging_state",
)


def copy_to_cpu(value: Any) -> Any:
    """Recursively copy the tensors in `value`, so that further training cannot change them."""
    if isinstance(value, Tensor):
        return value.to("cpu", copy=True)
    if isinstance(value, dict):
        return {key: copy_to_cpu(item) for key, item in value.items()}
    return list(map(copy_to_cpu, value)) if isinstance(value, list) else value


class SplitCheckpointIO(CheckpointIO):
    """Checkpoint I/O in which Lightning's `path` is a checkpoint name, without suffix, in `files`.

    `save_checkpoint` only stages a checkpoint, so that another thread can call `write_checkpoint`.
    Reads and writes raise `MachineError` if the storage fails.

    Args:
        extra_entries: Stored beside the weights in each checkpoint.
        frozen_weights: Omitted on saving and restored on loading.
    """

    def __init__(
        self, files: TrialFiles, extra_entries: dict[str, Any], frozen_weights: dict[str, Tensor]
    ) -> None:
        self.files = files
        self.extra_entries = extra_entries
        self.frozen_weights = frozen_weights
        self._staged: list[dict[str, Any]] = []

    def save_checkpoint(
        self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None
    ) -> None:
        for key in checkpoint.keys() & STATE_DICT_KEYS:
            checkpoint[key] = {
                name: value
                for name, value in checkpoint[key].items()
                if name not in self.frozen_weights
            }
        self._staged.append(checkpoint)

    def pop_staged(self) -> dict[str, Any]:
        """Remove and return the checkpoint of the last `save_checkpoint` call."""
        return self._staged.pop()

    def write_checkpoint(self, name: str, checkpoint: dict[str, Any], is_final: bool) -> None:
        """Write the weights of `checkpoint` and, unless `is_final`, its resume state."""
        resume_state = {key: checkpoint.pop(key) for key in RESUME_KEYS if key in checkpoint}
        with translate_storage_errors():
            self.files.write(
                name + WEIGHTS_SUFFIX, serialize_checkpoint(checkpoint | self.extra_entries)
            )
            if not is_final:
                self.files.write(name + RESUME_SUFFIX, serialize_checkpoint(resume_state))

    def load_checkpoint(self, path: Any, *_: Any, **__: Any) -> dict[str, Any]:
        with translate_storage_errors():
            model_state = deserialize_checkpoint(self.files.read(f"{path}{WEIGHTS_SUFFIX}"))
            resume_state = deserialize_checkpoint(self.files.read(f"{path}{RESUME_SUFFIX}"))
        checkpoint = model_state | resume_state
        checkpoint.pop(FROZEN_WEIGHTS_KEY, None)
        for key in checkpoint.keys() & STATE_DICT_KEYS:
            checkpoint[key] |= self.frozen_weights
        return upgrade_checkpoint(checkpoint)

    def remove_checkpoint(self, path: Any) -> None:
        raise RuntimeError(
            f"Cannot remove {path}: only the driver deletes checkpoints, after a journal update."
        )
