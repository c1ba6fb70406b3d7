"""A model's outputs on its validation images, computed once for all visualizations.

Shapes: N images, J classes, O class capsule dimensions, K objects per image.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from capsnet.capsules import to_multi_hot
from capsnet.labels import reconstruct_objects
from capsnet.serving.predictor import Predictor
from pipeline.data.batches import Batches, DeviceData
from pipeline.data.dataset import Dataset
from pipeline.inference.model_loading import add_cpu_fallback

MAX_IMAGES = 10_000


@dataclass(frozen=True)
class ModelSamples:
    """A model on the CPU, with its outputs on the first N validation images."""

    model: Predictor
    validation_batches: Batches
    truth: Tensor  # [N, J] booleans
    predicted: Tensor  # [N, J] booleans
    capsules: Tensor  # [N, J, O]; may be empty if the model has no decoder
    lengths: Tensor  # [N, J] class scores
    paths: list[str]  # empty if the images are composed, and so have no file or table row

    @property
    def is_correct(self) -> Tensor:
        """`[N]` booleans: whether all labels of an image are predicted correctly."""
        return (self.truth == self.predicted).all(1)

    def load_images(self, indices: Tensor) -> Tensor:
        """Load the images at `indices` as `[n, C, H, W]`. All N might not fit in memory."""
        return self.validation_batches.get_examples(indices.reshape(-1)).images

    @torch.no_grad()
    def reconstruct_images(self, indices: Tensor, class_masks: Tensor) -> Tensor:
        """Decode the capsules in `class_masks` `[N, J]` at `indices` `[n]` to `[n, K, C, H, W]`."""
        return reconstruct_objects(
            self.model.net, self.capsules[indices], class_masks[indices], self.model.object_count
        )

    def rank_mistakes(self) -> Tensor:
        """Return the indices of the misclassified images, worst first.

        They are ordered by the highest score of a false class minus the lowest of a true class.
        """
        max_false_scores = self.lengths.masked_fill(self.truth, 0).amax(1)
        min_true_scores = self.lengths.masked_fill(~self.truth, 1).amin(1)
        order = (max_false_scores - min_true_scores).argsort(descending=True)
        return order[~self.is_correct[order]]

    def select_examples(self, max_count: int) -> Tensor:
        """Return up to `max_count` indices, round-robin over the classes, correct ones first."""
        order = self.is_correct.byte().argsort(descending=True, stable=True)
        indices_by_class = [
            order[is_member][:max_count].tolist() for is_member in self.truth[order].T
        ]
        interleaved = []
        for position in range(max_count):
            interleaved += [
                indices[position] for indices in indices_by_class if position < len(indices)
            ]
        unique_indices = list(dict.fromkeys(interleaved))  # an image can have several classes
        return torch.tensor(unique_indices[:max_count])


@add_cpu_fallback
@torch.no_grad()
def collect_samples(
    model: Predictor, dataset: Dataset, max_images: int = MAX_IMAGES
) -> ModelSamples:
    """Run `model` on the first `max_images` validation images of `dataset`.

    This moves `model` to the CPU afterwards, where the visualizations are rendered.
    """
    cpu_data = DeviceData(dataset, torch.device("cpu"))
    validation_batches = Batches(cpu_data, dataset.val, model.batch_size)
    rows = dataset.val[:max_images]
    # Prefer the scores behind the run's metrics: in bf16, a new pass may round differently.
    stored_scores = model.checkpoint.get("validation_scores")
    if stored_scores is not None and len(stored_scores) != len(dataset.val):
        stored_scores = None
    has_paths = dataset.objects_per_image == 1
    if stored_scores is not None and model.net.decoder is None and has_paths:
        capsules = torch.empty(0)
        labels = torch.tensor(dataset.snapshot.labels[rows])
    else:
        outputs = []
        for indices in torch.arange(len(rows)).split(model.batch_size):
            batch = validation_batches.get_examples(indices)
            outputs.append((*model.net(batch.images.to(model.device)), batch.labels))
        capsules, lengths, labels = (
            torch.cat(tensors).cpu() for tensors in zip(*outputs, strict=True)
        )
    if stored_scores is not None:
        lengths = stored_scores[:max_images]
    model.device = torch.device("cpu")
    model.net.cpu()
    truth = to_multi_hot(labels, len(model.classes))
    predicted = model.decide_labels(lengths)
    paths = [dataset.snapshot.ids[row] for row in rows] if has_paths else []
    return ModelSamples(model, validation_batches, truth, predicted, capsules, lengths, paths)
